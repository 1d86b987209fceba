"""Regrouping one graph's arcs into fans, for sweeps whose lanes are states.

A fan is a slot whose arcs all come from one state, so that one load serves every lane. In a
language model, the states that follow one history have much the same sources. Ranked side by side,
they take most of their arcs in fans, and gather only the rest.

Going forward, a fan has two sources, which are added up first. The states of one phone often have
the same outgoing arcs, so this halves the weights to be read.
"""

import math
from typing import NamedTuple

import numpy as np

from lattice.graphs.core.arcs import rank_within
from lattice.kernels.cpu.arrays import Array, filled
from lattice.kernels.cpu.plan.slots import Slots

_FANS_A_GATHER = 4
"""This many fans take as long as one slot that is gathered."""

_FEWEST_ARCS = 4
"""A state with fewer arcs than this would only thin out its neighbours' fans."""


class Fans(NamedTuple):
    """The fans among some `Slots`. A block's fans come first, and their number is even."""

    in_block: Array  # [blocks] how many each has
    partner: Array  # [slots] int32: a forward fan's second source; -1 for a slot that is no fan


def with_fans(slots: Slots, span: int) -> tuple[Slots, Fans]:
    """Regroup the slots of a graph whose labels go by state, unless fans gain too little."""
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
        return slots, Fans(np.zeros(blocks, np.int64), filled(slots.first[-1], -1, np.int32))

    is_rest = ~is_used[fan]
    shares = filled((int(is_used.sum()), span), -np.inf, np.float64)
    in_fan = is_used.cumsum()[fan[~is_rest]] - 1, own[~is_rest] % span
    shares[in_fan] = slots.weight[entry[~is_rest]]
    fan_block, fan_source = fan_block[is_used], other[example[is_used]] % ranks
    kept, second = _pairs(shares, fan_block, fan_block < blocks // 2)
    fan_block = fan_block[kept]
    shares = shares[kept] - math.log(2) * ((kept == second) & (fan_block < blocks // 2))[:, None]
    fans = (np.bincount(fan_block, minlength=blocks) + 1) // 2 * 2

    first = np.concatenate([[0], np.cumsum(fans + gathers)])
    source = filled((first[-1], span), -1, np.int32)
    weight = filled(source.shape, -np.inf, np.float64)
    is_fan = np.arange(first[-1]) < (first[:-1] + fans).repeat(fans + gathers)
    partner, slot = is_fan.astype(np.int32) - 1, first[fan_block] + rank_within(fan_block)
    source[slot], partner[slot], weight[slot] = fan_source[kept, None], fan_source[second], shares
    own = own[is_rest]
    place = (first[:-1] + fans)[own // span] + rank_within(own), own % span
    source[place], weight[place] = other[is_rest] % ranks, slots.weight[entry[is_rest]]
    twin = rank_of[slots.twin[order[ranks:] - ranks]].astype(np.int32)
    state, label = slots.state[order], slots.label[order]
    regrouped = Slots(
        first, state, source.ravel(), twin, weight.ravel(), label, slots.classes_needed
    )
    return regrouped, Fans(fans, partner)


def _pairs(weight: Array, block: Array, may_pair: Array) -> tuple[Array, Array]:
    """Pair fans of one block whose [fans, span] weights are equal, and return the two of each pair.

    A fan that stays alone is paired with itself.
    """
    order = np.lexsort((*weight.T, block))
    weight, block = weight[order], block[order]
    is_repeat = np.zeros(len(order), bool)
    is_repeat[1:] = (weight[1:] == weight[:-1]).all(1) & (block[1:] == block[:-1])
    is_second = rank_within((~(is_repeat & may_pair[order])).cumsum()) % 2 == 1
    first = np.flatnonzero(~is_second)
    return order[first], order[first + np.append(is_second[1:], False)[first]]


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
