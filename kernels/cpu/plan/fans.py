"""Regrouping one graph's arcs into fans, for sweeps whose lanes are states.

A fan is a slot whose arcs all come from one state, so that one load serves every lane. In a
language model, the states that follow one history have much the same sources. Ranked side by side,
they take most of their arcs in fans, and gather only the rest.
"""

import numpy as np

from lattice.graphs.core.arcs import rank_within
from lattice.kernels.cpu.arrays import Array, filled
from lattice.kernels.cpu.plan.slots import Slots

_FANS_A_GATHER = 7
"""This many fans take as long as one slot that is gathered."""

_FEWEST_ARCS = 4
"""A state with fewer arcs than this would only thin out its neighbours' fans."""


def with_fans(slots: Slots, span: int) -> tuple[Slots, Array]:
    """Return the slots of a graph whose labels go by state, and how many of each block's are fans.

    A block's fans come first, and their number is even. If fans gain too little, there are none.
    """
    ranks, blocks = len(slots.state) // 2, len(slots.first) - 1
    entry = np.flatnonzero(slots.source >= 0)
    own = np.arange(blocks).repeat(np.diff(slots.first))[entry // span] * span + entry % span
    other = slots.source[entry] + own // ranks * ranks  # Both number the ranks of both directions.
    order = _by_sources(own, other, slots.state)
    rank_of = np.argsort(order)
    own, other = rank_of[own], rank_of[other]

    # Arcs into one block from one state could share a fan, unless they are parallel.
    parallel = rank_within(own * ranks + other % ranks)
    key = (own // span * ranks + other % ranks) * (parallel.max(initial=0) + 1) + parallel
    _, example, fan, size = np.unique(key, True, True, True)
    fan_block = own[example] // span
    is_used = _worthwhile(size, fan_block, fan, own, blocks, span)
    fans, gathers = _slot_counts(is_used, fan_block, fan, own, blocks, span)
    if fans.sum() + _FANS_A_GATHER * gathers.sum() > 0.8 * _FANS_A_GATHER * slots.first[-1]:
        return slots, np.zeros(blocks, np.int64)

    first = np.concatenate([[0], np.cumsum(fans + gathers)])
    fan_slot, is_rest = np.zeros(len(size), np.int64), ~is_used[fan]
    fan_slot[is_used] = first[fan_block[is_used]] + rank_within(fan_block[is_used])
    slot = fan_slot[fan]
    slot[is_rest] = (first[:-1] + fans)[own[is_rest] // span] + rank_within(own[is_rest])
    source = filled(first[-1] * span, -1, np.int32)
    weight = filled(len(source), -np.inf, np.float64)
    source.reshape(-1, span)[fan_slot[is_used]] = other[example[is_used], None] % ranks
    source[slot * span + own % span] = other % ranks
    weight[slot * span + own % span] = slots.weight[entry]
    twin = rank_of[slots.twin[order[ranks:] - ranks]].astype(np.int32)
    state, label = slots.state[order], slots.label[order]
    return Slots(first, state, source, twin, weight, label, slots.classes_needed), fans


def _by_sources(own: Array, other: Array, state: Array) -> Array:
    """Return the ranks in their new order: by the source of theirs that has the most arcs."""
    size = len(state)
    degree, key = np.bincount(own, minlength=size), np.zeros(size, np.int64)
    np.maximum.at(key, own, np.bincount(other, minlength=size)[other] * size + other)
    key[degree < _FEWEST_ARCS] = 0
    return np.lexsort((-degree, -key, state < 0, np.arange(size) >= size // 2))


def _worthwhile(
    size: Array, fan_block: Array, fan: Array, own: Array, blocks: int, span: int
) -> Array:
    """Return which fans to use: in each block, those from the `size` on that makes it fastest."""
    choices = np.array([1, 2, 3, span + 1])
    counts = (_slot_counts(size >= least, fan_block, fan, own, blocks, span) for least in choices)
    best = np.argmin([fans + _FANS_A_GATHER * gathers for fans, gathers in counts], 0)
    is_used: Array = size >= choices[best][fan_block]
    return is_used


def _slot_counts(
    is_used: Array, fan_block: Array, fan: Array, own: Array, blocks: int, span: int
) -> tuple[Array, Array]:
    """Return [blocks] each: the fans, and the other slots, of which a block has one at least."""
    fans = np.bincount(fan_block[is_used], minlength=blocks)
    rest = np.bincount(own[~is_used[fan]], minlength=blocks * span)
    return fans + fans % 2, rest.reshape(blocks, span).max(1, initial=1)
