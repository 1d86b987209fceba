"""The sparse layout, sliced ELL: rows sorted by degree, and padded only within a slice."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lattice.graphs.arcs import Arcs, Integers, rank_within

SLICE = 32
"""Rows in a slice."""


class Slices(NamedTuple):
    """The arcs of one direction. A row is a state, and rows are sorted by falling degree.

    Arc k of row r is in slot `first[r // SLICE] + k * SLICE + r % SLICE`, so neighbouring rows
    read neighbouring memory. A graph's own states come first; spare rows have state -1.
    """

    state: torch.Tensor  # [G, R] int32
    degree: torch.Tensor  # [G, R] int32
    first: torch.Tensor  # [G, R / SLICE + 1] int64
    other: torch.Tensor  # [G, N] int32: the state at the arc's other end
    label: torch.Tensor  # [G, N] int32
    weight: torch.Tensor  # [G, N] float64, -inf in an empty slot


class Sparse(NamedTuple):
    """Arcs grouped by `dst` for the forward sweep, and by `src` for the backward sweep."""

    incoming: Slices
    outgoing: Slices
    state_label: torch.Tensor | None  # [G, S] int64, if all arcs into a state have one label

    @property
    def by_state(self) -> bool:
        return self.state_label is not None

    @property
    def num_slots(self) -> int:
        return self.outgoing.weight.shape[1]

    def by_arc(self) -> "Sparse":
        return self._replace(state_label=None)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Sparse":
        incoming, outgoing = (Slices(*map(change, rows)) for rows in self[:2])
        state_label = None if self.state_label is None else change(self.state_label)
        return Sparse(incoming, outgoing, state_label)

    def reweighted(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Sparse":
        incoming, outgoing = (rows._replace(weight=change(rows.weight)) for rows in self[:2])
        return Sparse(incoming, outgoing, self.state_label)

    def arc_list(self) -> tuple[torch.Tensor, ...]:
        """Return src, dst, label and weight, each [G, N], in the order of the outgoing slots."""
        rows = self.outgoing
        slot = torch.arange(rows.other.shape[1], device=rows.other.device)
        slot = slot.expand(rows.other.shape).contiguous()
        row = (torch.searchsorted(rows.first, slot, right=True) - 1) * SLICE + slot % SLICE
        src = rows.state.gather(1, row.clamp(max=rows.state.shape[1] - 1))
        return src.long(), rows.other.long(), rows.label.long(), rows.weight


HostSlices = tuple[NDArray[Any], ...]
"""The fields of `Slices` for one graph."""

_PADDING = (-1, 0, 2**62, 0, -1, -np.inf)


def slice_arcs(arcs: Arcs) -> tuple[HostSlices, HostSlices]:
    """Return one graph's incoming and outgoing arcs."""
    return _slice(arcs, arcs.dst, arcs.src), _slice(arcs, arcs.src, arcs.dst)


def make_sparse(
    graphs: Sequence[tuple[HostSlices, HostSlices]], state_label: torch.Tensor | None
) -> Sparse:
    """Stack the results of `slice_arcs`."""
    incoming, outgoing = (
        Slices(*map(stack, zip(*direction, strict=True), _PADDING))
        for direction in zip(*graphs, strict=True)
    )
    return Sparse(incoming, outgoing, state_label)


def stack(rows: Sequence[NDArray[Any]], padding: float) -> torch.Tensor:
    """Return vectors of different lengths as one padded matrix, at least one column wide."""
    width = max(1, *map(len, rows)) if rows else 1
    result = np.full((len(rows), width), padding, dtype=rows[0].dtype if rows else None)
    for at, row in enumerate(rows):
        result[at, : len(row)] = row
    return torch.from_numpy(result)


def _slice(arcs: Arcs, own: Integers, other: Integers) -> HostSlices:
    size = len(arcs.start)
    rows = max(1, -(-size // SLICE)) * SLICE
    degree = np.bincount(own, minlength=rows)
    state = np.argsort(-degree, kind="stable")
    degree, row = degree[state], np.argsort(state)[own]
    state[size:] = -1
    first = np.concatenate([[0], np.cumsum(degree[::SLICE] * SLICE)])
    slot = first[row // SLICE] + rank_within(row) * SLICE + row % SLICE
    slots = []
    sources = (other, np.int32), (arcs.label, np.int32), (arcs.weight, np.float64)
    for (source, dtype), padding in zip(sources, _PADDING[3:], strict=True):
        slots.append(np.full(first[-1], padding, dtype=dtype))
        slots[-1][slot] = source
    return state.astype(np.int32), degree.astype(np.int32), first, *slots
