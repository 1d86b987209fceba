"""The sparse layout, sliced ELL: states sorted by degree, and padded only within a slice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lattice.graphs.core.arcs import (
    ArcList,
    Arcs,
    FloatArray,
    IntArray,
    inverse,
    side_by_side,
    stable_order,
    stack,
)
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.layouts.layout import Change, Layout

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


@dataclass
class Sparse(Layout):
    """Arcs grouped by `dst` for the forward sweep, and by `src` for the backward sweep."""

    incoming: Slices
    outgoing: Slices
    state_label: torch.Tensor | None  # [G, S] int64, if all arcs into a state have one label

    def __post_init__(self) -> None:
        graphs, self.num_slots = self.outgoing.weight.shape
        self.name = "shared" if graphs == 1 else "sparse"
        self.by_state = self.state_label is not None

    @classmethod
    def fit(
        cls, graphs: Sequence[PlainGraph], states: int, state_label: torch.Tensor | None
    ) -> "Sparse":
        """It suits any graphs. Each is sliced once, and small ones are far quicker together."""
        new = {id(each.arcs_cache): each for each in graphs if Sparse not in each.arcs_cache}
        if new:
            possible = [graph.without_epsilons() for graph in new.values()]
            sizes = np.array([graph.num_states for graph in new.values()])
            sides = slice_union(side_by_side(possible), sizes)
            for at, graph in enumerate(new.values()):
                graph.arcs_cache[Sparse] = [_row(side, at, graph.num_states) for side in sides]
        incoming, outgoing = (
            Slices(*map(stack, zip(*direction, strict=True), _PADDING.values()))
            for direction in zip(*(graph.arcs_cache[Sparse] for graph in graphs), strict=True)
        )
        return Sparse(incoming, outgoing, state_label)

    def map(self, weight: Change, label: Change, other: Change) -> "Sparse":
        incoming, outgoing = (
            Slices._make([*map(other, side[:4]), label(side.label).int(), weight(side.weight)])
            for side in (self.incoming, self.outgoing)
        )
        state_label = None if self.state_label is None else label(self.state_label)
        return Sparse(incoming, outgoing, state_label)

    def by_arc(self) -> "Sparse":
        return Sparse(self.incoming, self.outgoing, None)

    def reversed(self) -> "Sparse":
        return Sparse(self.outgoing, self.incoming, None)

    def arc_list(self) -> ArcList:
        """Return the outgoing slots in order. An empty one has the weight `-inf`."""
        side = self.outgoing
        slot = torch.arange(side.other.shape[1], device=side.other.device)
        slot = slot.expand(side.other.shape).contiguous()
        rank = (torch.searchsorted(side.first, slot, right=True) - 1) * SLICE + slot % SLICE
        src = side.state.gather(1, rank.clamp(max=side.state.shape[1] - 1))
        return ArcList(src.long(), side.other.long(), side.label.long(), side.weight)


class HostSlices(NamedTuple):
    """The fields of `Slices`, as arrays. For one graph, they lack the first axis."""

    state: NDArray[np.int32]
    degree: NDArray[np.int32]
    first: IntArray
    other: NDArray[np.int32]
    label: NDArray[np.int32]
    weight: FloatArray


class _Union(NamedTuple):
    """G graphs with A arcs in all. Each has a place for every rank: its states, then spare ones."""

    ranks: IntArray  # [G]
    state: NDArray[np.int32]  # [places] its number in its graph, or -1
    label: NDArray[np.int32]  # [A]
    weight: FloatArray  # [A]


_PADDING = {"state": -1, "degree": 0, "first": 2**62, "other": 0, "label": -1, "weight": -np.inf}


def _row(side: HostSlices, at: int, states: int) -> HostSlices:
    """Return one graph without its padding. It is a copy, so that it keeps no other alive."""
    slices = max(1, -(-states // SLICE))
    slots = side.first[at, slices]

    def cut(matrix: NDArray[Any], end: int) -> NDArray[Any]:
        return matrix[at, :end] if len(matrix) == 1 else matrix[at, :end].copy()

    return HostSlices(
        state=cut(side.state, slices * SLICE),
        degree=cut(side.degree, slices * SLICE),
        first=cut(side.first, slices + 1),
        other=cut(side.other, slots),
        label=cut(side.label, slots),
        weight=cut(side.weight, slots),
    )


def slice_union(arcs: Arcs, sizes: IntArray) -> tuple[HostSlices, HostSlices]:
    """Return the incoming and outgoing arcs of G graphs side by side, with `sizes` states each."""
    ranks = np.maximum(1, -(-sizes // SLICE)) * SLICE
    number = np.arange(len(arcs.start)) - (sizes.cumsum() - sizes).repeat(sizes)
    place = number + (ranks.cumsum() - ranks).repeat(sizes)
    state = np.full(ranks.sum(), -1, np.int32)
    state[place] = number
    src, dst = place[arcs.src], place[arcs.dst]
    union = _Union(ranks, state, arcs.label.astype(np.int32), arcs.weight)
    return _slice(union, dst, src), _slice(union, src, dst)


def _slice(union: _Union, own: IntArray, other: IntArray) -> HostSlices:
    """Group the arcs by the place at their `own` end."""
    count, slices = len(union.ranks), union.ranks // SLICE
    degree = np.bincount(own, minlength=len(union.state))
    ranked = stable_order(
        (np.arange(1, count + 1) * degree.max(initial=1) * 2).repeat(union.ranks) - degree
    )
    is_slice = np.arange(slices.max()) < slices[:, None]
    first = np.zeros((count, slices.max() + 1), np.int64)
    first[:, 1:][is_slice] = degree[ranked[::SLICE]] * SLICE
    first = first.cumsum(1)
    slots = max(1, first.max())
    # Sorted by place, an arc lies `SLICE` slots after the one before it, unless it is the first.
    begin = (first[:, :-1] + slots * np.arange(count)[:, None])[is_slice]
    origin = (begin[:, None] + np.arange(SLICE)).ravel()[inverse(ranked)]
    origin -= (degree.cumsum() - degree) * SLICE
    slot = np.empty_like(own)
    slot[stable_order(own)] = origin.repeat(degree) + np.arange(0, len(own) * SLICE, SLICE)
    first[:, 1:][~is_slice] = _PADDING["first"]

    def by_rank(name: str, values: NDArray[Any]) -> NDArray[np.int32]:
        matrix = np.full((*is_slice.shape, SLICE), _PADDING[name], np.int32)
        matrix[is_slice] = values[ranked].reshape(-1, SLICE)
        return matrix.reshape(count, -1)

    def by_slot(name: str, values: NDArray[Any]) -> NDArray[Any]:
        vector = np.full(count * slots, _PADDING[name], values.dtype)
        vector[slot] = values
        return vector.reshape(count, slots)

    return HostSlices(
        state=by_rank("state", union.state),
        degree=by_rank("degree", degree),
        first=first,
        other=by_slot("other", union.state[other]),
        label=by_slot("label", union.label),
        weight=by_slot("weight", union.weight),
    )
