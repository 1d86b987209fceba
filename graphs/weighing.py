"""Between learned values, which change at every call, and a layout, which does not.

Operators take the learned values as one matrix, with a row for each distinct graph. Inside, a row
is spread over a table of all that graph's weights: S start, S final, and then the arcs'.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from lattice.graphs.band import Band
from lattice.graphs.batch import GraphBatch, from_compiled
from lattice.graphs.compiler import Compiled
from lattice.graphs.constants import moved
from lattice.graphs.graph import Graph
from lattice.graphs.incoming import Incoming, incoming_arcs
from lattice.graphs.sparse import stack
from lattice.graphs.stand_ins import for_sums
from lattice.graphs.transforms import refuse_tangent, requires_grad

Tensor = torch.Tensor


def learned_values(graphs: Sequence[Graph]) -> Tensor | None:
    """Return [G, L] float64, differentiably, or None if nothing is learned."""
    rows = [[each.read() for each in graph._learned.values()] for graph in graphs]
    parts = [part for row in rows for part in row]
    if not parts:
        return None
    for part in parts:
        refuse_tangent(part, "a weight")
    nothing = parts[0].new_zeros(0)
    joined = [torch.cat([nothing, *[moved(part, nothing.device) for part in row]]) for row in rows]
    longest = max([1] + [row.shape[0] for row in joined])
    return torch.stack([pad(row, (0, longest - row.shape[0])) for row in joined])


def learned_band_values(compiled: Compiled) -> Tensor | None:
    """The same for a band that tensor operations built, all of whose weights count as learned."""
    assert isinstance(compiled.arcs, Band)
    parts = compiled.start, compiled.final, compiled.arcs.weight
    refuse_tangent(parts[2], "a weight")
    if not any(map(requires_grad, parts)):
        return None
    size = compiled.num_states.shape[0]
    return torch.cat([part.flatten(1).expand(size, -1) for part in parts], 1)


class Weighing:
    """Lays out `learned` [G, L] for `batch`, and takes counts back the same way."""

    def __init__(self, batch: GraphBatch, learned: Tensor) -> None:
        self._batch, self._is_band = batch, batch._graphs is None
        structure = (
            (batch if batch._numbered is None else batch._numbered).to(learned.device)._compiled
        )
        self._structure = structure.repeated(len(learned))
        self._states = structure.start.shape[1]
        self.table = learned
        if not self._is_band:
            key = "table", learned.device
            constants, places = batch._remember(key, lambda: _table_of(batch, learned.device))
            self._places = places.expand(len(learned), -1)
            self.table = constants.expand(len(learned), -1).scatter(1, self._places, learned)

    def batch(self, *, by_arc: bool) -> GraphBatch:
        """Return the batch with its present weights."""
        compiled = self._laid_out(self.table, by_arc)
        return from_compiled(len(self._batch), compiled, self._batch._graphs)

    def direction(self, change: Tensor, *, by_arc: bool) -> Compiled:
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
        if self._is_band:
            return torch.cat([start, final, by_slot], 1)
        places = self._arc_places(self._structure.arcs.arc_list()[3]).expand_as(by_slot)
        table = pad(torch.cat([start, final], 1), (0, self.table.shape[1] - 2 * self._states))
        return self._learned_of(table.scatter_(1, places, by_slot))

    def path_counts(self, first: Tensor, last: Tensor, arcs: Tensor) -> Tensor:
        """Return [B, L] for paths from the states `first` to `last` along `arcs`; -1 is none."""
        taken = torch.cat([first[:, None], last[:, None], arcs], 1)
        begins = torch.arange(taken.shape[1], device=taken.device).clamp(max=2) * self._states
        table = self.table.new_zeros(len(arcs), self.table.shape[1])
        table.scatter_add_(1, (taken + begins).clamp(min=0), (taken >= 0).double())
        return table if self._is_band else self._learned_of(table)

    def _learned_of(self, table: Tensor) -> Tensor:
        table[:, -1] = 0
        return table.gather(1, self._places.expand(len(table), -1))

    def _arc_places(self, numbers: Tensor) -> Tensor:
        return torch.where(numbers < 0, self.table.shape[1] - 1, numbers + 2 * self._states).long()

    def _laid_out(self, table: Tensor, by_arc: bool) -> Compiled:
        num_states, _, _, arcs = self._structure
        states = self._states

        def weights(numbers: Tensor) -> Tensor:
            if self._is_band:
                return table[:, 2 * states :].view(len(table), *numbers.shape[1:])
            places = self._arc_places(numbers.flatten(1))
            return table.gather(1, places).view(numbers.shape).masked_fill_(numbers < 0, -math.inf)

        arcs = (arcs.by_arc() if by_arc else arcs).reweighted(weights)
        return Compiled(num_states, table[:, :states], table[:, states : 2 * states], arcs)


def _table_of(batch: GraphBatch, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the table's constants, and [G, L] places in it. Its last place takes all padding."""
    states = batch._compiled.start.shape[1]
    begins = {"start": 0, "final": states, "weight": 2 * states}
    rows, places = [], []
    for graph in batch._distinct_graphs():
        arcs = for_sums(graph)._given
        rows.append(np.full(2 * states + len(arcs.weight) + 1, -np.inf))
        spans = {name: at + np.arange(len(getattr(arcs, name))) for name, at in begins.items()}
        for name, span in spans.items():
            rows[-1][span] = getattr(arcs, name)
        places.append(np.concatenate([np.zeros(0, np.int64), *map(spans.get, graph._learned)]))
    constants = stack(rows, -np.inf)
    return moved(constants, device), moved(stack(places, constants.shape[1] - 1), device)
