"""The sparse layout, sliced ELL: states sorted by degree, and padded only within a slice."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lattice.graphs.core.arcs import ArcList, Arcs, FloatArray, IntArray, rank_within

SLICE = 32
"""States in a slice."""


class Slices(NamedTuple):
    """The arcs of one direction. A state's rank is its place in the order of falling degree.

    Arc k of rank r is in slot `first[r // SLICE] + k * SLICE + r % SLICE`, so neighbouring ranks
    read neighbouring memory. A graph's own states come first; spare ranks have state -1.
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
        incoming, outgoing = (Slices(*map(change, side)) for side in (self.incoming, self.outgoing))
        state_label = None if self.state_label is None else change(self.state_label)
        return Sparse(incoming, outgoing, state_label)

    def reweighted(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Sparse":
        incoming, outgoing = (
            side._replace(weight=change(side.weight)) for side in (self.incoming, self.outgoing)
        )
        return Sparse(incoming, outgoing, self.state_label)

    def arc_list(self) -> ArcList:
        """Return the outgoing slots in order. An empty one has the weight `-inf`."""
        side = self.outgoing
        slot = torch.arange(side.other.shape[1], device=side.other.device)
        slot = slot.expand(side.other.shape).contiguous()
        rank = (torch.searchsorted(side.first, slot, right=True) - 1) * SLICE + slot % SLICE
        src = side.state.gather(1, rank.clamp(max=side.state.shape[1] - 1))
        return ArcList(src.long(), side.other.long(), side.label.long(), side.weight)


class HostSlices(NamedTuple):
    """The fields of `Slices` for one graph."""

    state: NDArray[np.int32]
    degree: NDArray[np.int32]
    first: IntArray
    other: NDArray[np.int32]
    label: NDArray[np.int32]
    weight: FloatArray


_PADDING = {"state": -1, "degree": 0, "first": 2**62, "other": 0, "label": -1, "weight": -np.inf}


def slice_arcs(arcs: Arcs) -> tuple[HostSlices, HostSlices]:
    """Return one graph's incoming and outgoing arcs."""
    return _slice(arcs, arcs.dst, arcs.src), _slice(arcs, arcs.src, arcs.dst)


def make_sparse(
    graphs: Sequence[tuple[HostSlices, HostSlices]], state_label: torch.Tensor | None
) -> Sparse:
    """Stack the results of `slice_arcs`."""
    incoming, outgoing = (
        Slices(*map(stack, zip(*direction, strict=True), _PADDING.values()))
        for direction in zip(*graphs, strict=True)
    )
    return Sparse(incoming, outgoing, state_label)


def stack(vectors: Sequence[NDArray[Any]], padding: float) -> torch.Tensor:
    """Return vectors of different lengths as one padded matrix, at least one column wide."""
    width = max(1, *map(len, vectors)) if vectors else 1
    result = np.full((len(vectors), width), padding, dtype=vectors[0].dtype if vectors else None)
    for at, vector in enumerate(vectors):
        result[at, : len(vector)] = vector
    return torch.from_numpy(result)


def _slice(arcs: Arcs, own: IntArray, other: IntArray) -> HostSlices:
    """Group the arcs by the state at their `own` end."""
    size = len(arcs.start)
    ranks = max(1, -(-size // SLICE)) * SLICE
    degree = np.bincount(own, minlength=ranks)
    state = np.argsort(-degree, kind="stable")
    degree, rank = degree[state], np.argsort(state)[own]
    state[size:] = -1
    first = np.concatenate([[0], np.cumsum(degree[::SLICE] * SLICE)])
    slot = first[rank // SLICE] + rank_within(rank) * SLICE + rank % SLICE

    def by_slot(name: str, values: NDArray[Any], dtype: Any) -> NDArray[Any]:
        slots = np.full(first[-1], _PADDING[name], dtype=dtype)
        slots[slot] = values
        return slots

    return HostSlices(
        state=state.astype(np.int32),
        degree=degree.astype(np.int32),
        first=first,
        other=by_slot("other", other, np.int32),
        label=by_slot("label", arcs.label, np.int32),
        weight=by_slot("weight", arcs.weight, np.float64),
    )
