"""Regrouping a batch's arcs for vectors of `span` states.

A state's rank is its place in a row of alpha or beta. The sparse layout sorts states by degree, so
a state has one rank for each direction; if `span` is 1, both are the same. In a band, a state's
rank is its own number.

A block is `span` consecutive ranks, and a slot holds one arc for each rank of a block. The G graphs
count as 2G, first all forward and then all backward, and ranks, blocks and slots are numbered
through them all. An entry that nothing fills is -1, or `-inf` for a weight.
"""

from typing import Any, NamedTuple

import numpy as np

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiler import Layout
from lattice.graphs.layouts.sparse import SLICE, Slices, Sparse
from lattice.kernels.cpu.arrays import Array, borrowed, constant, filled, packed
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.simd.memory import read, write

_NO_RANKS = np.zeros(0, np.int32)

_NEIGHBOURS = 2048
"""States are sorted within runs of this many. A run's sources tend to stay in the cache."""


class Slots(NamedTuple):
    """Regrouped arcs. A site is what has a label: a state if labels go by state, else an arc."""

    first: Array  # [blocks + 1] each block's first slot; every block has one at least
    state: Array  # [ranks]
    source: Array  # [slots * span] the other end's rank within its graph; empty for a band
    twin: Array  # [ranks / 2] the forward rank of each backward rank; empty for a band
    weight: Array  # [slots * span] a band's are `borrowed`, so they must be encoded at once
    label: Array  # [sites]
    classes_needed: int  # with this many columns or more, no arc is left out for its label


def regroup(layout: Layout, num_states: Array, span: int, classes: int) -> Slots:
    """Return the arcs in the order in which a sweep reads them.

    An arc whose label is not one of `classes` columns is left out.
    """
    if isinstance(layout, Band):
        return _from_band(layout, num_states, span, classes)
    assert isinstance(layout, Sparse)
    return _from_slices(layout, span, classes)


def _from_band(band: Band, num_states: Array, span: int, classes: int) -> Slots:
    """Regroup a band. Its states keep their own order in both directions."""
    label, weight, width = packed(band.label), packed(band.weight), len(band.offsets)
    blocks = max(-(-min(max(num_states.tolist()), weight.shape[1]) // span), 1)
    ranks = 2 * len(num_states) * blocks * span
    by_state, weights = band.by_state, borrowed(ranks * width, np.float64)
    weights.fill(-np.inf)
    state = filled(ranks, -1, np.int32)
    labels = state.copy() if by_state else filled(ranks * width, -1, np.int32)
    given = num_states, constant(band.offsets), label, weight, by_state
    largest = _fill_from_band(*given, span, classes, state, weights, labels)
    first = np.arange(0, ranks // span * width + 1, width)
    return Slots(first, state, _NO_RANKS, _NO_RANKS, weights, labels, largest + 1)


@kernel
def _fill_from_band(
    num_states: Array,  # [G]
    offsets: Array,  # [K]
    label: Array,  # [G or 1, S, K or 1]
    weight: Array,  # [G or 1, S, K]
    by_state: bool,
    span: int,
    classes: int,
    state: Array,  # this and the rest are the fields of `Slots`, empty at first
    weights: Array,
    labels: Array,
) -> int:
    """Returns the largest label."""
    count, width, label_width = len(num_states), len(offsets), label.shape[2]
    ranks, largest = len(state) // (2 * count), -1
    for graph in range(count):
        size = min(max(read(num_states, graph), 0), weight.shape[1])
        own_label = graph % len(label) * label.shape[1] * label_width
        own_weight = graph % len(weight) * weight.shape[1] * width
        forward, backward = graph * ranks, (count + graph) * ranks
        for dst in range(size):
            write(state, forward + dst, dst)
            write(state, backward + dst, dst)
            for k in range(width):
                src = dst - read(offsets, k)
                column = read(label, own_label + dst * label_width + (0 if by_state else k))
                is_arc = (src >= 0) & (src < size)
                largest = max(largest, column if is_arc | by_state else -1)
                if (column < 0) | (column >= classes):
                    continue
                into, out_of = forward + dst, backward + dst
                if is_arc:
                    entry = _band_entry(forward + dst, k, width, span)
                    twin = _band_entry(backward + src, k, width, span)
                    write(weights, entry, read(weight, own_weight + dst * width + k))
                    write(weights, twin, read(weight, own_weight + dst * width + k))
                    if not by_state:
                        into, out_of = entry, twin
                if is_arc | by_state:
                    write(labels, into, column)
                    write(labels, out_of, column)
    return largest


@inline
def _band_entry(rank: int, k: int, width: int, span: int) -> int:
    lane = rank & (span - 1)
    return (rank - lane) * width + k * span + lane


def _from_slices(layout: Sparse, span: int, classes: int) -> Slots:
    """Regroup the sparse layout. Vectors of several states keep its ranks."""
    sides: list[Any] = [
        Slices._make(map(packed, side)) for side in (layout.incoming, layout.outgoing)
    ]
    state = np.concatenate([side.state for side in sides])  # [2G, R], as are `degree` and `rank_of`
    degree = np.concatenate([side.degree for side in sides])
    count, ranks = len(state) // 2, np.arange(state.shape[1], dtype=np.int32)
    own = np.where(state < 0, ranks, state)  # A spare rank stands for the number that it has.
    if span == 1:
        own, degree = _in_one_order(own, degree, state[0] < 0)
        state = np.where(state < 0, state, own)
    rank_of = np.empty_like(state)
    np.put_along_axis(rank_of, own, ranks, 1)
    first = np.concatenate([[0], np.maximum(degree[:, ::span], 1).cumsum(dtype=np.int64)])
    source = filled(first[-1] * span, -1, np.int32)
    weights = filled(len(source), -np.inf, np.float64)
    labels = _NO_RANKS if layout.by_state else source.copy()
    largest = max(int(side.label.max()) for side in sides)
    for at, side in enumerate(sides):
        given = side.state, side.degree, side.first, side.other, side.label, side.weight
        places = rank_of[at * count :], first[at * count * len(ranks) // span :]
        _fill_from_slices(*given, *places, span, classes, source, weights, labels)
    if layout.state_label is not None:
        state_label = np.tile(packed(layout.state_label), (2, 1))
        labels = np.take_along_axis(state_label, np.maximum(state, 0), 1)
        largest = max(largest, int(labels.max()))
        labels = np.where((state >= 0) & (labels < classes), labels, -1).astype(np.int32)
    twin = np.take_along_axis(rank_of[:count], own[count:], 1)
    return Slots(first, state.ravel(), source, twin.ravel(), weights, labels.ravel(), largest + 1)


def _in_one_order(state: Array, degree: Array, is_spare: Array) -> tuple[Array, Array]:
    """Return one graph's [2, R] states and degrees, ranked alike in both directions.

    The backward sweep then reads alpha in order. States of equal degrees still lie together, so
    that the processor foresees where each loop over arcs ends.
    """
    by_state = np.empty_like(degree)
    np.put_along_axis(by_state, state, degree, 1)
    order = np.lexsort((*by_state[::-1], np.arange(len(is_spare)) // _NEIGHBOURS, is_spare))
    return np.tile(order.astype(np.int32), (2, 1)), by_state[:, order]


@kernel
def _fill_from_slices(
    state: Array,  # this and the next five are one direction's `Slices`
    degree: Array,
    begin: Array,
    other: Array,
    label: Array,
    weight: Array,
    rank_of: Array,  # [G or more, R] each state's rank in this direction
    first: Array,  # `Slots.first`, from this direction's first block on
    span: int,
    classes: int,
    source: Array,  # this and the rest are the fields of `Slots`, empty at first
    weights: Array,
    labels: Array,  # [0] if labels go by state
) -> None:
    count, ranks = degree.shape
    for graph in range(count):
        for rank in range(ranks):
            own = read(rank_of, graph * ranks + max(read(state, graph * ranks + rank), 0))
            entry = read(first, (graph * ranks + own) // span) * span + (own & (span - 1))
            slot = read(begin, graph * begin.shape[1] + rank // SLICE) + rank % SLICE
            slot += graph * other.shape[1]
            for _ in range(read(degree, graph * ranks + rank)):
                if read(label, slot) < classes:
                    write(source, entry, read(rank_of, graph * ranks + read(other, slot)))
                    write(weights, entry, read(weight, slot))
                    if len(labels):
                        write(labels, entry, read(label, slot))
                entry, slot = entry + span, slot + SLICE
