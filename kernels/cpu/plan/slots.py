"""Regrouping the sparse layout's arcs for vectors of `span` states.

A state's rank is its place in a row of alpha or beta. The sparse layout sorts states by degree, so
a state has one rank for each direction; if `span` is 1, both are the same. In a band, a state's
rank is its own number.

A block is `span` consecutive ranks, and a slot holds one arc for each rank of a block. The G graphs
count as 2G, first all forward and then all backward, and ranks, blocks and slots are numbered
through them all. An entry that nothing fills is -1, or `-inf` for a weight.
"""

from typing import Any, NamedTuple

import numpy as np

from lattice.graphs.layouts.sparse import SLICE, Slices
from lattice.kernels.cpu.arrays import Array, filled, packed
from lattice.kernels.cpu.jit import kernel
from lattice.kernels.cpu.simd.memory import read, write

_NO_RANKS = np.zeros(0, np.int32)

_NEIGHBOURS = 2048
"""States are sorted within runs of this many. A run's sources tend to stay in the cache."""


class Slots(NamedTuple):
    """Regrouped arcs. A site is what has a label: a state if labels go by state, else an arc."""

    first: Array  # [blocks + 1] each block's first slot; every block has one at least
    state: Array  # [ranks]
    source: Array  # [slots * span] the other end's rank within its graph
    twin: Array  # [ranks / 2] the forward rank of each backward rank
    weight: Array  # [slots * span]
    label: Array  # [sites]
    classes_needed: int  # with this many columns or more, no arc is left out for its label


def regroup(layout: Any, span: int, classes: int) -> Slots:
    """Return the sparse layout's arcs in the order in which a sweep reads them.

    Vectors of several states keep its ranks. An arc whose label is no column is left out.
    """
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
