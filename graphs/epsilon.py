"""Folding epsilon arcs away without losing probability mass."""

from typing import NamedTuple

import numpy as np

from lattice.errors import InputError
from lattice.graphs.arcs import EPSILON, Arcs, Floats, Integers, log_sum_by

_DOUBLINGS = 40
"""A cycle that still matters after 2^40 turns counts as divergent."""


class _Paths(NamedTuple):
    """A sparse matrix of log weights: the summed epsilon paths from `src` to `dst`."""

    src: Integers
    dst: Integers
    weight: Floats


def fold_epsilons(arcs: Arcs) -> Arcs:
    """Return an equivalent graph on the same states, with no epsilons and no impossible arcs.

    Every run of epsilons joins the arc or the final weight that follows it.
    """
    arcs = arcs.select(arcs.weight > -np.inf)
    is_epsilon = arcs.label == EPSILON
    if not is_epsilon.any():
        return arcs
    size = len(arcs.start)
    epsilons, real = arcs.select(is_epsilon), arcs.select(~is_epsilon)
    paths = _closure(_merge(size, _Paths(epsilons.src, epsilons.dst, epsilons.weight)), size)
    path, arc = _join(paths.dst, real.src)
    by_epsilons = log_sum_by(paths.src, paths.weight + arcs.final[paths.dst], size)
    return Arcs(
        src=np.concatenate([real.src, paths.src[path]]),
        dst=np.concatenate([real.dst, real.dst[arc]]),
        label=np.concatenate([real.label, real.label[arc]]),
        weight=np.concatenate([real.weight, paths.weight[path] + real.weight[arc]]),
        start=arcs.start,
        final=np.logaddexp(arcs.final, by_epsilons),
    )


def _closure(step: _Paths, size: int) -> _Paths:
    """Sum the paths of one step or more. Each round doubles the longest length covered."""
    total = power = step
    for _ in range(_DOUBLINGS):
        longer = _product(power, total, size)
        before, total = total, _merge(size, total, longer)
        if len(total.src) == len(before.src) and np.array_equal(total.weight, before.weight):
            return total
        power = _product(power, power, size)
    loops = np.flatnonzero(total.src == total.dst)
    state = total.src[loops[np.argmax(total.weight[loops])]]
    raise InputError(
        f"the epsilon cycles through state {state} have a total probability of 1 or more, "
        "so the sum over paths diverges"
    )


def _product(first: _Paths, second: _Paths, size: int) -> _Paths:
    left, right = _join(first.dst, second.src)
    weight = first.weight[left] + second.weight[right]
    return _merge(size, _Paths(first.src[left], second.dst[right], weight))


def _merge(size: int, *terms: _Paths) -> _Paths:
    """Add matrices, leaving one entry for each pair of states, in sorted order."""
    src, dst, weight = (np.concatenate(part) for part in zip(*terms, strict=True))
    pairs, pair = np.unique(src * size + dst, return_inverse=True)
    return _Paths(pairs // size, pairs % size, log_sum_by(pair, weight, len(pairs)))


def _join(left: Integers, right: Integers) -> tuple[Integers, Integers]:
    """Return every (i, j) with left[i] == right[j]."""
    order = np.argsort(right, kind="stable")
    begin = np.searchsorted(right[order], left, side="left")
    count = np.searchsorted(right[order], left, side="right") - begin
    i = np.repeat(np.arange(len(left)), count)
    return i, order[np.arange(len(i)) + (begin - np.cumsum(count) + count)[i]]
