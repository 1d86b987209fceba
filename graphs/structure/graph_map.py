"""The arc map of graphs on the host, whose arcs a layout reorders."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lattice._tensors import Cache, Result, kept_on, moved, tensor_on
from lattice.graphs.core.arcs import stack
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.epsilon.stand_ins import StandIn
from lattice.graphs.layouts.compiler import compile_graphs
from lattice.graphs.layouts.layout import CompiledBatch, GraphTensors, Incoming
from lattice.graphs.structure.arc_map import ArcMap, default_leaks
from lattice.graphs.structure.base import Target
from lattice.graphs.weights import FIELDS, LEARNED_ARCS

if TYPE_CHECKING:
    from lattice.graphs.structure.of_graphs import OfGraphs


class GraphMap(ArcMap):
    """The layout is compiled once with each arc's place as its weight, so one gather fills it.

    The table has two more places: one is `-inf`, for empty slots, and the last takes all padding.
    """

    def __init__(self, structure: "OfGraphs", labels: Tensor | None, target: Target) -> None:
        self._of, self._labels, self._target = structure, labels, target
        self.graphs = structure.graphs

    def _kept(self, cache: Cache, key: Any, compute: Callable[[], Result]) -> Result:
        return kept_on(self._target.device, cache, key, compute)

    def _moved(self, tensor: Tensor) -> Tensor:
        return moved(tensor, self._target.device)

    @functools.cached_property
    def _sizes(self) -> tuple[int, int]:
        """S, and the place that is `-inf`."""
        states = max(self._of.most_states, 1)
        return states, 2 * states + self._of.most_arcs

    def compiled(self, weights: Tensor | None = None) -> CompiledBatch:
        structure, target, moved = self._of, self._target, self._moved
        is_reweighted = len(self.graphs) == 1 and self.graphs[0].is_reweighted
        if weights is None and not (target.counts or is_reweighted):
            *ends, own = structure.laid_out(target.layouts)
            make: Any = lambda: (own.map(moved, moved, moved), {})  # noqa: E731
            arcs, arcs_cache = self._kept(structure.arcs_cache, (type(own), "own"), make)
            tensors = GraphTensors._make([*map(moved, ends), arcs])
        elif len(table := self._table(weights)) > len(self.graphs) or any(
            mask & LEARNED_ARCS for mask in structure.learned
        ):
            tensors, arcs_cache = self.gather(table), {}
        else:  # The arcs' weights never change, so their layout and its plans are kept.
            key = type(self._numbered.arcs), target.counts
            make = lambda: (self.gather(table).arcs, {})  # noqa: E731
            arcs, arcs_cache = self._kept(structure.arcs_cache, key, make)
            tensors = GraphTensors(self._numbered.num_states, *self._ends(table), arcs)
        leak = default_leaks(tensors, self._known_leaks(weights)) if target.leaks else None
        return CompiledBatch(tensors, structure.facts()[0], leak, {}, arcs_cache)

    def _known_leaks(self, weights: Tensor | None) -> list[Any]:
        pairs = zip(self.graphs, self._of.learned or [0] * len(self.graphs), strict=True)
        leaks = [
            each.leak if mask or each.leak is not None else each.occupancy() for each, mask in pairs
        ]
        has_more_rows = weights is not None and weights.stride(0) != 0 and len(leaks) == 1
        return leaks * (len(weights) if weights is not None and has_more_rows else 1)

    @functools.cached_property
    def _numbered(self) -> GraphTensors:
        (states, empty), layouts = self._sizes, self._target.layouts

        def compute() -> GraphTensors:
            numbered = compile_graphs([graph.numbered() for graph in self.graphs], layouts, {})
            arcs = numbered.arcs.reweighted(lambda n: (n + 2 * states).where(n >= 0, empty).long())
            return numbered._replace(arcs=arcs).map(self._moved)

        return self._kept(self._of.shape_cache, ("arc map", layouts), compute)

    @functools.cached_property
    def _constants(self) -> tuple[Tensor, Tensor]:
        """The table of the graphs' own weights, and [G, L] the places of the learned ones."""

        def compute() -> tuple[Tensor, Tensor]:
            (states, empty), places = self._sizes, []
            table = np.full((len(self.graphs), empty + 2), -np.inf)
            masks = self._of.learned or [0] * len(self.graphs)
            for row, graph, mask in zip(table, self.graphs, masks, strict=True):
                learned = [np.zeros(0, np.int64)]
                for bit, name in enumerate(FIELDS):
                    own, begin = getattr(graph.arcs, name), bit * states
                    row[begin : begin + len(own)] = own
                    learned += [begin + np.arange(len(own))] * (mask >> bit & 1)
                places.append(np.concatenate(learned))
            return self._moved(torch.from_numpy(table)), self._moved(stack(places, empty + 1))

        return self._kept(self._of.cache, ("table", self._of.learned), compute)

    def _table(self, weights: Tensor | None) -> Tensor:
        constants, places = self._constants
        if weights is None:
            return constants
        rows = len(weights)
        return constants.expand(rows, -1).scatter(1, places.expand(rows, -1), weights)

    def _ends(self, table: Tensor) -> tuple[Tensor, Tensor]:
        states = self._sizes[0]
        return table[:, :states], table[:, states : 2 * states]

    def _relabelled(self, own: Tensor, rows: int) -> Tensor:
        if self._labels is None:
            return _repeated(own, rows)
        return _taken(pad(self._labels, (1, 0), value=-1), own + 1, rows)

    def gather(self, table: Tensor, tensors: GraphTensors | None = None) -> GraphTensors:
        numbered, rows = self._numbered, len(table)
        arcs = numbered.arcs.map(
            weight=functools.partial(_taken, table, rows=rows),
            label=functools.partial(self._relabelled, rows=rows),
            other=functools.partial(_repeated, rows=rows),
        )
        arcs = arcs.by_arc() if self._target.counts else arcs
        return GraphTensors(_repeated(numbered.num_states, rows), *self._ends(table), arcs)

    def scatter(self, by_slot: Tensor) -> Tensor:
        (states, empty), numbered = self._sizes, self._numbered

        def compute() -> Tensor:
            ends = torch.arange(2 * states, device=by_slot.device).expand(len(self.graphs), -1)
            return torch.cat([ends, numbered.arcs.arc_list().weight], 1)

        places = self._kept(self._of.shape_cache, ("slots", type(numbered.arcs)), compute)
        table = by_slot.new_zeros(len(by_slot), empty + 2)
        return table.scatter_(1, places.expand_as(by_slot), by_slot)

    def table_of(self, change: Tensor) -> Tensor:
        table = change.new_zeros(len(change), self._sizes[1] + 2)
        return table.scatter_(1, self._constants[1].expand_as(change), change)

    def weights_of(self, table: Tensor) -> Tensor:
        return _taken(table, self._constants[1], len(table))

    def weight_numbers(self, places: Tensor) -> Tensor:
        constants, learned = self._constants
        number = torch.arange(learned.shape[1], device=places.device).expand_as(learned)
        inverse = learned.new_full(constants.shape, -1).scatter_(1, learned, number)
        return _taken(inverse, places, len(places))

    def incoming(self, tensors: GraphTensors, weights: Tensor | None) -> Incoming:
        states = tensors.start.shape[1]

        def compute() -> Incoming:
            by_graph = zip(*(_by_destination(graph, states) for graph in self.graphs), strict=True)
            return Incoming(*map(self._moved, map(stack, by_graph, (0, 0, 0, -1, -1, -np.inf))))

        arcs: Incoming = self._kept(self._of.arcs_cache, Incoming, compute)
        if weights is None:
            return arcs
        rows = len(weights)
        places = (arcs.number + 2 * states).where(arcs.number >= 0, self._sizes[1])
        first, src, dst, _, number, _ = (_repeated(part, rows) for part in arcs)
        weight = _taken(self._table(weights), places, rows)
        return Incoming(first, src, dst, self._relabelled(arcs.label, rows), number, weight)

    def own_arcs(self, table: Tensor, tensors: GraphTensors, count: int) -> Tensor:
        found = super().own_arcs(table, tensors, count)
        for rows, graph, places in self._stand_ins():
            own = graph.unfolding.unfold_counts(table[rows].cpu()[:, places].numpy())
            found[rows, : own.shape[1]] = self._moved(torch.from_numpy(own))
        return found

    def table_of_own_arcs(self, values: Tensor, tensors: GraphTensors) -> Tensor:
        states, empty = self._sizes
        table = pad(values, (2 * states, empty + 2 - 2 * states - values.shape[1]))
        for rows, graph, places in self._stand_ins():
            own = values[rows, : graph.unfolding.num_arcs].numpy(force=True)
            table[rows, places] = self._moved(torch.from_numpy(graph.unfolding.fold_values(own)))
        return table

    def is_own_arc(self, tensors: GraphTensors, count: int) -> Tensor:
        own = [each.unfolded if isinstance(each, StandIn) else each.arcs for each in self.graphs]
        ends = tensor_on([len(arcs.src) for arcs in own], torch.int64, self._target.device)
        return torch.arange(count, device=ends.device) < ends[:, None]

    def _stand_ins(self) -> Iterator[tuple[slice, StandIn, Tensor]]:
        """Yield each graph that had epsilons, after its sequences and before its places."""
        states = self._sizes[0]
        for at, graph in enumerate(self.graphs):
            if isinstance(graph, StandIn):
                state, arc = np.arange(graph.num_states), np.arange(graph.num_arcs)
                places = np.concatenate([state, states + state, 2 * states + arc])
                yield slice(at, None, len(self.graphs)), graph, torch.from_numpy(places)


def _taken(table: Tensor, places: Tensor, rows: int) -> Tensor:
    """Return [rows, ...]: `table` [rows or 1, P] at `places` [rows or 1, ...]."""
    taken = table.expand(rows, -1).gather(1, places.flatten(1).long().expand(rows, -1))
    return taken.view(rows, *places.shape[1:])


def _repeated(part: Tensor, rows: int) -> Tensor:
    return part if len(part) == rows else part.expand(rows, *part.shape[1:]).contiguous()


def _by_destination(graph: PlainGraph, states: int) -> Iterator[NDArray[Any]]:
    """Yield the fields of `Incoming`, one at a time so that they are not all held twice."""
    arcs = graph.arcs
    order = np.argsort(arcs.dst, kind="stable")
    yield np.concatenate([[0], np.bincount(arcs.dst, minlength=states).cumsum()])
    for field in arcs.src, arcs.dst, arcs.label:
        yield field[order]
    yield order
    yield arcs.weight[order]
