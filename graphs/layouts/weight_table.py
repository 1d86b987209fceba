"""Filling learned values, which change at every call, into a layout, which is compiled once.

Operators take the learned values as one matrix, [G, L]. For each graph they are scattered into a
table of all its weights: S start weights, S final weights, and then the arcs'. The layout was
compiled with each arc's index as its weight, so one gather from the table fills it.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from lattice._tensors import for_stream, moved
from lattice._torch import any_requires_grad, refuse_tangent
from lattice.graphs.core.learned import FIELDS
from lattice.graphs.core.occupancy import mean_occupancy
from lattice.graphs.core.stand_ins import for_sums
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.compiled import CompiledBatch, compile_structure
from lattice.graphs.layouts.compiler import GraphTensors, Layout
from lattice.graphs.layouts.incoming import Incoming, incoming_arcs
from lattice.graphs.layouts.listed import Listed
from lattice.graphs.layouts.placement import Placement
from lattice.graphs.layouts.sparse import Sparse, stack

Tensor = torch.Tensor


def learned_values(graphs: Sequence[Graph]) -> Tensor | None:
    """Return [G, L] float64, differentiably, or None if nothing is learned."""
    by_graph = [
        [graph._learned[name].read() for name in _learned_fields(graph)] for graph in graphs
    ]
    parts = [part for own in by_graph for part in own]
    if not parts:
        return None
    for part in parts:
        refuse_tangent(part, "a weight")
    nothing = parts[0].new_zeros(0)
    joined = [
        torch.cat([nothing, *[moved(part, nothing.device) for part in own]]) for own in by_graph
    ]
    longest = max([1] + [own.shape[0] for own in joined])
    return torch.stack([pad(own, (0, longest - own.shape[0])) for own in joined])


def _learned_fields(graph: Graph) -> list[str]:
    return [name for name in FIELDS if name in graph._learned]


def learned_band_values(tensors: GraphTensors) -> Tensor | None:
    """The same for a batch that tensor operations built, all of whose weights are learned."""
    assert not isinstance(tensors.arcs, Sparse)
    parts = tensors.start, tensors.final, tensors.arcs.weight
    refuse_tangent(tensors.arcs.weight, "a weight")
    return _all_values(tensors) if any_requires_grad(*parts) else None


def _all_values(tensors: GraphTensors) -> Tensor:
    assert not isinstance(tensors.arcs, Sparse)
    parts = tensors.start, tensors.final, tensors.arcs.weight
    size = tensors.num_states.shape[0]
    return torch.cat([part.double().flatten(1).expand(size, -1) for part in parts], 1)


class WeightTable:
    """Puts the `learned` values [G, L] into the layout of `batch`, and takes counts back out.

    A band that tensor operations built is its own table: all its weights are learned values.
    """

    def __init__(self, batch: CompiledBatch, learned: Tensor) -> None:
        self._batch, self._is_band = batch, batch.graphs is None
        structure = (
            (batch if batch.structure is None else batch.structure).to(learned.device).tensors
        )
        self._structure = structure.repeated(len(learned))
        self._states = structure.start.shape[1]
        arcs = structure.arcs
        self._placement = Placement(arcs, self._states) if isinstance(arcs, Listed) else None
        self._is_repeated = learned.stride(0) == 0  # One graph's values, for every sequence.
        graphs = () if self._is_band else batch.distinct_graphs()
        self._has_fixed_arcs = len(graphs) == len(learned) and not any(
            "weight" in graph._learned for graph in graphs
        )
        self.table = learned
        if not self._is_band:
            constants, places = _table(batch, learned.device)
            self._places = places.expand(len(learned), -1)
            self.table = constants.expand(len(learned), -1).scatter(1, self._places, learned)

    def batch(self, *, by_arc: bool, with_leak: bool = False) -> CompiledBatch:
        """Return the batch with the table's weights."""
        arcs_memo: dict[Hashable, Any] = {}
        if self._has_fixed_arcs:  # They are laid out once, and so is a kernel's plan of them.
            arcs, arcs_memo = for_stream(
                self._batch.remember_for_arcs(("filled", by_arc, self.table.device), dict),
                self.table.device,
                lambda: (self._laid_out(self.table, by_arc).arcs, arcs_memo),
            )
            tensors = self._with_ends(self.table, arcs)
        else:
            tensors = self._laid_out(self.table, by_arc)
        known: dict[Hashable, Any] = {}
        if with_leak and not self._is_band:
            known["leak"] = self._leak()
        size = max(self._batch.size, len(self.table))
        graphs, most_labels = self._batch.graphs, self._batch._most_labels
        if self._placement is not None:
            most_labels = self._batch.most_labels()
        return CompiledBatch(size, tensors, graphs, None, known, arcs_memo, most_labels)

    def _leak(self) -> Tensor:
        """Return the leak for the table's weights. The user's tensors may have changed since."""
        graphs, states = self._batch.distinct_graphs(), self._states
        leaks = []
        for at in range(1 if self._is_repeated else len(self.table)):
            graph = graphs[at % len(graphs)]
            if graph._leak is not None or not graph._is_learned:
                leaks.append(graph._leak_array())
                continue
            arcs, own = for_sums(graph)._given, self.table[at].numpy(force=True)
            start, final, weight = np.split(own, [states, 2 * states])
            size, count = len(arcs.start), len(arcs.weight)
            arcs = arcs._replace(weight=weight[:count], start=start[:size], final=final[:size])
            leaks.append(mean_occupancy(arcs.select(arcs.weight > -np.inf)))
        leak = stack(leaks, 0.0)
        return moved(pad(leak, (0, states - leak.shape[1])), self.table.device)

    def direction(self, change: Tensor, *, by_arc: bool) -> GraphTensors:
        """Return a change [G, L] of the learned values, laid out like the weights."""
        if not self._is_band:
            change = torch.zeros_like(self.table).scatter(1, self._places, change)
        return self._laid_out(change, by_arc)

    def incoming(self) -> Incoming:
        """Return `incoming_arcs`, with the present weights."""
        arcs = incoming_arcs(self._batch, self.table.device)
        if self._is_band:
            return arcs
        arcs = Incoming(*(part.expand(len(self.table), -1).contiguous() for part in arcs))
        return arcs._replace(weight=self.table.gather(1, self._arc_places(arcs.number)))

    def counts(self, start: Tensor, final: Tensor, by_slot: Tensor) -> Tensor:
        """Return [B, L], given counts [B, S] of the ends and [B, N] in the order of `arc_list`."""
        if self._placement is not None:
            by_slot = self._placement.of_slots(by_slot)
        if self._is_band:
            return torch.cat([start, final, by_slot], 1)
        places = self._arc_places(self._structure.arcs.arc_list().weight).expand_as(by_slot)
        table = pad(torch.cat([start, final], 1), (0, self.table.shape[1] - 2 * self._states))
        return self._learned_of(table.scatter_(1, places, by_slot))

    def learned_counts(self, all_counts: Tensor) -> Tensor:
        """As `counts`, given its arguments side by side."""
        if self._is_band and self._placement is None:
            return all_counts
        return self.counts(*all_counts.tensor_split([self._states, 2 * self._states], 1))

    def path_counts(self, first: Tensor, last: Tensor, arcs: Tensor) -> Tensor:
        """Return [B, L] for paths from the states `first` to `last` along `arcs`; -1 is none."""
        taken = torch.cat([first[:, None], last[:, None], arcs], 1)
        begins = torch.arange(taken.shape[1], device=taken.device).clamp(max=2) * self._states
        table = self.table.new_zeros(len(arcs), self.table.shape[1])
        table.scatter_add_(1, (taken + begins).clamp(min=0), (taken >= 0).double())
        return table if self._is_band else self._learned_of(table)

    def path_places(self, first: Tensor, last: Tensor, arcs: Tensor) -> Tensor:
        """Return [B, K, T + 2]: where the weights of K such paths are among the L values, or -1."""
        taken = torch.cat([first[:, :, None], last[:, :, None], arcs], 2)
        begins = torch.arange(taken.shape[2], device=taken.device).clamp(max=2) * self._states
        places = taken + begins
        if not self._is_band:
            own = torch.arange(self._places.shape[1], device=taken.device).expand_as(self._places)
            inverse = own.new_full(self.table.shape, -1).scatter_(1, self._places, own)
            places = inverse.expand(len(taken), -1).gather(1, places.clamp(min=0).flatten(1))
        return places.view(taken.shape).masked_fill_(taken < 0, -1)

    def _learned_of(self, table: Tensor) -> Tensor:
        table[:, -1] = 0
        return table.gather(1, self._places.expand(len(table), -1))

    def _arc_places(self, numbers: Tensor) -> Tensor:
        return torch.where(numbers < 0, self.table.shape[1] - 1, numbers + 2 * self._states).long()

    def _laid_out(self, table: Tensor, by_arc: bool) -> GraphTensors:
        arcs, states = self._structure.arcs, self._states
        if self._placement is not None:
            layout = self._placement.laid_out(table[:, 2 * states :])
            return self._with_ends(table, layout.by_arc() if by_arc else layout)

        def weights(numbers: Tensor) -> Tensor:
            if self._is_band:
                return table[:, 2 * states :].view(len(table), *numbers.shape[1:])
            places = self._arc_places(numbers.flatten(1))
            return table.gather(1, places).view(numbers.shape).masked_fill_(numbers < 0, -math.inf)

        return self._with_ends(table, (arcs.by_arc() if by_arc else arcs).reweighted(weights))

    def _with_ends(self, table: Tensor, arcs: Layout) -> GraphTensors:
        num_states, states = self._structure.num_states, self._states
        return GraphTensors(num_states, table[:, :states], table[:, states : 2 * states], arcs)


class AllLearned(NamedTuple):
    """A batch whose whole table counts as learned, so that a sweep counts every weight."""

    batch: CompiledBatch
    values: Tensor  # [G, P]
    places: Tensor | None  # [G, L] those that are really learned; None if all are, or none


def all_learned(batch: CompiledBatch, learned: Tensor | None, device: torch.device) -> AllLearned:
    """`batch` has no epsilons, and `learned` are its learned values, if it has any."""
    if batch.graphs is None:
        values = moved(_all_values(batch.tensors), device) if learned is None else learned
        return AllLearned(batch, values, None)
    empty = dict[Hashable, Any]
    structure, arcs_memo = batch.remember_for_arcs(
        all_learned,
        lambda: (batch.structure or compile_structure(batch.distinct_graphs()), empty()),
    )
    values, places = _table(batch, device)
    everywhere = torch.arange(values.shape[1], device=device)[None]
    memo: dict[Hashable, Any] = {"given table": (values, everywhere)}
    labels = structure.most_labels()  # An impossible arc has a slot here, and so a label.
    whole = CompiledBatch(
        batch.size, structure.tensors, batch.graphs, structure, memo, arcs_memo, labels
    )
    if learned is None:
        return AllLearned(whole, values, None)
    return AllLearned(whole, WeightTable(batch, learned.detach()).table, places)


def _table(batch: CompiledBatch, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `_table_of`, cached, unless `all_learned` has given the batch a table of its own."""
    given: tuple[Tensor, Tensor] | None = batch.remember("given table", lambda: None)
    kept: dict[int, Any] = batch.remember(("table", device), dict)
    return given or for_stream(kept, device, lambda: _table_of(batch, device))


def _table_of(batch: CompiledBatch, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the table's constants, and [G, L] places in it. Its last place takes all padding."""
    states = batch.tensors.start.shape[1]
    begins = {"start": 0, "final": states, "weight": 2 * states}
    by_graph, places = [], []
    for graph in batch.distinct_graphs():
        arcs = for_sums(graph)._given
        by_graph.append(np.full(2 * states + len(arcs.weight) + 1, -np.inf))
        spans = {name: at + np.arange(len(getattr(arcs, name))) for name, at in begins.items()}
        for name, span in spans.items():
            by_graph[-1][span] = getattr(arcs, name)
        places.append(
            np.concatenate([np.zeros(0, np.int64), *map(spans.get, _learned_fields(graph))])
        )
    constants = stack(by_graph, -np.inf)
    return moved(constants, device), moved(stack(places, constants.shape[1] - 1), device)
