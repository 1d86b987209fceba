"""Regrouping a batch's arcs for vectors of `span` states.

A state's rank is its place in a row of alpha or beta. The sparse layout sorts states by degree, so
a state has one rank for each direction. In a band, a state's rank is its own number.

A block is `span` consecutive ranks, and a slot holds one arc for each rank of a block. The G graphs
count as 2G, first all forward and then all backward, and ranks, blocks and slots are numbered
through them all. An entry that nothing fills is -1, or `-inf` for a weight.
"""

from typing import NamedTuple

import numpy as np

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.sparse import SLICE, Sparse
from lattice.kernels.cpu.arrays import Array, packed
from lattice.kernels.cpu.jit import allocating_kernel, inline

_NO_LABELS = np.zeros((0, 0), np.int64)


class Slots(NamedTuple):
    """Regrouped arcs. A site is what has a label: a state if labels go by state, else an arc."""

    first: Array  # [blocks + 1] each block's first slot; every block has one at least
    state: Array  # [ranks]
    source: Array  # [slots * span] the other end's rank within its graph; empty for a band
    twin: Array  # [ranks / 2] the forward rank of each backward rank; empty for a band
    weight: Array  # [slots * span]
    label: Array  # [sites]
    classes_needed: int  # with this many columns or more, no arc is left out for its label


class _SliceArrays(NamedTuple):
    """The fields of `Slices`, as arrays."""

    state: Array  # [G, R]
    degree: Array  # [G, R]
    first: Array  # [G, R / SLICE + 1]
    other: Array  # [G, N]
    label: Array  # [G, N]
    weight: Array  # [G, N]


def regroup(layout: Band | Sparse, num_states: Array, span: int, classes: int) -> Slots:
    """Return the arcs in the order in which a sweep reads them.

    An arc whose label is not one of `classes` columns is left out.
    """
    if isinstance(layout, Band):
        band = np.array(layout.offsets), packed(layout.label), packed(layout.weight)
        return _from_band(num_states, *band, layout.by_state, span, classes)
    incoming = _SliceArrays(*map(packed, layout.incoming))
    outgoing = _SliceArrays(*map(packed, layout.outgoing))
    labels = _NO_LABELS if layout.state_label is None else packed(layout.state_label)
    return _from_slices(incoming, outgoing, labels, span, classes)


@allocating_kernel
def _from_band(
    num_states: Array,  # [G]
    offsets: Array,  # [K]
    label: Array,  # [G or 1, S, K or 1]
    weight: Array,  # [G or 1, S, K]
    by_state: bool,
    span: int,
    classes: int,
) -> Slots:
    """Regroup a band. Its states keep their own order in both directions."""
    count, width = len(num_states), len(offsets)
    ranks = span
    for size in num_states:
        ranks = max(ranks, -(-min(max(size, 0), weight.shape[1]) // span) * span)
    first = np.arange(2 * count * ranks // span + 1) * width
    state = np.full(2 * count * ranks, -1, np.int32)
    weights = np.full(len(state) * width, -np.inf)
    labels = np.full(len(state) if by_state else len(weights), -1, np.int32)
    largest = -1
    for graph in range(count):
        size = min(max(num_states[graph], 0), weight.shape[1])
        own_label, own_weight = label[graph % len(label)], weight[graph % len(weight)]
        forward, backward = graph * ranks, (count + graph) * ranks
        for dst in range(size):
            state[forward + dst] = state[backward + dst] = dst
            largest = max(largest, own_label[dst, 0])
            if by_state and 0 <= own_label[dst, 0] < classes:
                labels[forward + dst] = labels[backward + dst] = own_label[dst, 0]
        for k in range(width):
            for dst in range(max(offsets[k], 0), size + min(offsets[k], 0)):
                column = own_label[dst, 0 if by_state else k]
                largest = max(largest, column)
                if 0 <= column < classes:
                    into = _band_entry(forward + dst, k, width, span)
                    out_of = _band_entry(backward + dst - offsets[k], k, width, span)
                    weights[into] = weights[out_of] = own_weight[dst, k]
                    if not by_state:
                        labels[into] = labels[out_of] = column
    return Slots(first, state, state[:0], state[:0], weights, labels, _needed(largest))


@inline
def _needed(largest: int) -> int:
    """Return the columns that the `largest` label needs. A garbage label must not overflow."""
    return min(largest, 2**62) + 1


@inline
def _band_entry(rank: int, k: int, width: int, span: int) -> int:
    lane = rank & (span - 1)
    return (rank - lane) * width + k * span + lane


@allocating_kernel
def _from_slices(
    incoming: _SliceArrays, outgoing: _SliceArrays, state_label: Array, span: int, classes: int
) -> Slots:
    """Regroup the sparse layout, keeping its ranks. `state_label` is [G, S], or else empty."""
    count, ranks = incoming.state.shape
    first = np.zeros(2 * count * ranks // span + 1, np.int64)
    state = np.empty(2 * count * ranks, np.int32)
    rank_of = np.empty(len(state), np.int32)
    for graph in range(2 * count):
        slices = incoming if graph < count else outgoing
        own_state, degree = slices.state[graph % count], slices.degree
        for rank in range(ranks):
            state[graph * ranks + rank] = own_state[rank]
            rank_of[graph * ranks + (rank if own_state[rank] < 0 else own_state[rank])] = rank
        for block in range(ranks // span):
            at = graph * ranks // span + block
            first[at + 1] = first[at] + max(degree[graph % count, block * span], 1)
    source = np.full(first[-1] * span, -1, np.int32)
    weights = np.full(len(source), -np.inf)
    labels = np.full(len(state) if state_label.size else len(source), -1, np.int32)
    twin, largest = np.empty(count * ranks, np.int32), -1
    for graph in range(2 * count):
        _, degree, begin, other, label, weight = incoming if graph < count else outgoing
        own = graph % count
        for rank in range(ranks):
            number = state[graph * ranks + rank]
            twin[own * ranks + rank] = rank if number < 0 else rank_of[own * ranks + number]
            if state_label.size and number >= 0:
                largest = max(largest, state_label[own, number])
                if state_label[own, number] < classes:
                    labels[graph * ranks + rank] = state_label[own, number]
            entry = first[(graph * ranks + rank) // span] * span + rank % span
            for k in range(degree[own, rank]):
                slot = begin[own, rank // SLICE] + k * SLICE + rank % SLICE
                largest = max(largest, label[own, slot])
                if label[own, slot] < classes:
                    source[entry + k * span] = rank_of[graph * ranks + other[own, slot]]
                    weights[entry + k * span] = weight[own, slot]
                    if not state_label.size:
                        labels[entry + k * span] = label[own, slot]
    return Slots(first, state, source, twin, weights, labels, _needed(largest))
