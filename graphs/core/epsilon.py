"""Folding epsilon arcs away: adding up their routes, or keeping the best one.

Every run of epsilons joins the arc or the final weight that follows it, so states keep their
numbers. A route is a path of epsilons, and all those between two states become one.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lattice.errors import InputError
from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray, join, log_sum_by
from lattice.semirings import Selective

_DOUBLINGS = 40
"""A cycle that still matters after 2^40 turns counts as divergent."""

Notes = NDArray[Any]
"""What a way of folding keeps about each route, besides its weight."""


class Folding(Protocol):
    """How routes combine."""

    nothing: float  # the note on taking no epsilon
    divergent: str

    def single(self, arc: IntArray) -> Notes:
        """Return the notes on routes of one arc."""

    def times(self, first: Notes, second: Notes) -> Notes:
        """Return the notes on one route followed by another."""

    def plus(
        self, group: IntArray, weight: FloatArray, notes: Notes, size: int
    ) -> tuple[FloatArray, Notes]:
        """Make one route of each of `size` groups, none of which is empty."""


class Sum:
    """Keeps all probability mass. A note is the entropy of the choice among the routes."""

    nothing = 0.0
    divergent = "have a total probability of 1 or more, so the sum over paths diverges"

    def single(self, arc: IntArray) -> Notes:
        return np.zeros(len(arc))

    def times(self, first: Notes, second: Notes) -> Notes:
        both: Notes = first + second
        return both

    def plus(
        self, group: IntArray, weight: FloatArray, notes: Notes, size: int
    ) -> tuple[FloatArray, Notes]:
        total = log_sum_by(group, weight, size)
        possible = weight > -np.inf
        share = weight[possible] - total[group[possible]]
        return total, np.bincount(group[possible], np.exp(share) * (notes[possible] - share), size)


class Best:
    """Keeps the best route, or the first of equals. A note names it, for `arcs_of`."""

    nothing: float = -1
    divergent = "have a probability above 1, so there is no best path"

    def __init__(self, num_arcs: int, semiring: Selective) -> None:
        self._num_arcs, self._semiring = num_arcs, semiring
        self._halves = np.zeros((0, 2), np.int64)  # of the routes from `num_arcs` on

    def single(self, arc: IntArray) -> Notes:
        return arc

    def times(self, first: Notes, second: Notes) -> Notes:
        begin = self._num_arcs + len(self._halves)
        self._halves = np.concatenate([self._halves, np.stack([first, second], 1)])
        return begin + np.arange(len(first))

    def plus(
        self, group: IntArray, weight: FloatArray, notes: Notes, size: int
    ) -> tuple[FloatArray, Notes]:
        order = np.lexsort((-self._semiring.rank(weight), group))
        best = order[np.searchsorted(group[order], np.arange(size))]
        return weight[best], notes[best]

    def arcs_of(self, note: int) -> list[int]:
        """Return the epsilon arcs of a route, in order."""
        if note < self._num_arcs:
            return [note] if note >= 0 else []
        first, second = self._halves[note - self._num_arcs].tolist()
        return self.arcs_of(first) + self.arcs_of(second)


class Folded(NamedTuple):
    """A graph without epsilons and impossible arcs, and where its parts came from."""

    arcs: Arcs
    origin: IntArray  # [A] rising: the arc that consumes the step
    before_arc: Notes  # [A] on the route that leads to it
    before_final: Notes  # [S]


class _Routes(NamedTuple):
    src: IntArray
    dst: IntArray
    weight: FloatArray
    notes: Notes


def fold_epsilons(arcs: Arcs) -> Arcs:
    """Return a graph on the same states and with the same totals, but no epsilons."""
    if (arcs.label == EPSILON).any():
        return fold(arcs, Sum()).arcs
    possible = arcs.weight > -np.inf
    return arcs if possible.all() else arcs.select(possible)


def fold(arcs: Arcs, how: Folding) -> Folded:
    """Fold the epsilons of `arcs`."""
    size, possible = len(arcs.start), arcs.weight > -np.inf
    real = np.flatnonzero(possible & (arcs.label != EPSILON))
    epsilon = np.flatnonzero(possible & (arcs.label == EPSILON))
    step = _Routes(arcs.src[epsilon], arcs.dst[epsilon], arcs.weight[epsilon], how.single(epsilon))
    states = np.arange(size)
    stay = _Routes(states, states, np.zeros(size), np.full(size, how.nothing))
    routes = _concatenate(stay, _closure(_merge(how, size, step), how, size))
    arc, route = join(arcs.src[real], routes.dst)
    origin = real[arc]
    ending = routes.weight + arcs.final[routes.dst]
    final, before_final = how.plus(routes.src, ending, routes.notes, size)
    weight = routes.weight[route] + arcs.weight[origin]
    folded = Arcs(
        routes.src[route], arcs.dst[origin], arcs.label[origin], weight, arcs.start, final
    )
    return Folded(folded, origin, routes.notes[route], before_final)


def _closure(step: _Routes, how: Folding, size: int) -> _Routes:
    """Combine the routes of one arc or more. Each round doubles the longest length covered."""
    total = power = step
    for _ in range(_DOUBLINGS):
        longer = _product(power, total, how, size)
        before, total = total, _merge(how, size, _concatenate(total, longer))
        if len(total.src) == len(before.src) and np.array_equal(total.weight, before.weight):
            return total
        power = _product(power, power, how, size)
    loops = np.flatnonzero(total.src == total.dst)
    state = total.src[loops[np.argmax(total.weight[loops])]]
    raise InputError(f"the epsilon cycles through state {state} {how.divergent}")


def _product(first: _Routes, second: _Routes, how: Folding, size: int) -> _Routes:
    left, right = join(first.dst, second.src)
    weight = first.weight[left] + second.weight[right]
    notes = how.times(first.notes[left], second.notes[right])
    return _merge(how, size, _Routes(first.src[left], second.dst[right], weight, notes))


def _concatenate(first: _Routes, second: _Routes) -> _Routes:
    return _Routes(*(np.concatenate(part) for part in zip(first, second, strict=True)))


def _merge(how: Folding, size: int, routes: _Routes) -> _Routes:
    """Leave one route for each pair of states, in sorted order."""
    pairs, pair = np.unique(routes.src * size + routes.dst, return_inverse=True)
    merged = how.plus(pair, routes.weight, routes.notes, len(pairs))
    return _Routes(pairs // size, pairs % size, *merged)
