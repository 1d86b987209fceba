"""Routes, which are paths of epsilons, and how all those between two states become one."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lattice.errors import InputError
from lattice.graphs.core.arcs import FloatArray, IntArray, join, log_sum_by
from lattice.limits import limit_on, require_within
from lattice.semirings import Selective

_DOUBLINGS = 40
"""A cycle that still matters after 2^40 turns counts as divergent."""

Notes = NDArray[Any]
"""What a way of folding keeps about each route, besides its weight."""

SizeCheck = Callable[[int], None]
"""Is told how many routes or arcs are about to be made, and raises if they are too many."""


class Arithmetic(Protocol):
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
        self._num_arcs, self.semiring = num_arcs, semiring
        self._halves = np.zeros((0, 2), np.int64)  # of the routes from `num_arcs` on
        self._used = 0  # The rest of `_halves` is room to grow.

    def single(self, arc: IntArray) -> Notes:
        return arc

    def times(self, first: Notes, second: Notes) -> Notes:
        begin, self._used = self._used, self._used + len(first)
        if self._used > len(self._halves):
            room = np.empty((max(len(first), begin // 2), 2), np.int64)
            self._halves = np.concatenate([self._halves[:begin], room])
        self._halves[begin : self._used] = np.stack([first, second], 1)
        return self._num_arcs + np.arange(begin, self._used)

    def plus(
        self, group: IntArray, weight: FloatArray, notes: Notes, size: int
    ) -> tuple[FloatArray, Notes]:
        order = np.lexsort((-self.semiring.key(weight), group))
        best = order[np.searchsorted(group[order], np.arange(size))]
        return weight[best], notes[best]

    def arcs_of(self, note: int) -> list[int]:
        """Return the epsilon arcs of a route, in order."""
        arcs, pending = [], [note]
        while pending:
            note = pending.pop()
            if note >= self._num_arcs:
                pending += reversed(self._halves[note - self._num_arcs].tolist())
            elif note >= 0:
                arcs.append(note)
        return arcs


class BestWeight(Best):
    """Keeps the best route's weight alone, which takes less memory. Its notes mean nothing."""

    def __init__(self, semiring: Selective) -> None:
        super().__init__(0, semiring)

    def times(self, first: Notes, second: Notes) -> Notes:
        return first


class Routes(NamedTuple):
    """R routes."""

    src: IntArray  # [R]
    dst: IntArray  # [R]
    weight: FloatArray  # [R]
    notes: Notes  # [R]

    def select(self, which: NDArray[Any]) -> "Routes":
        return Routes(*(part[which] for part in self))


def most_foldable() -> float:
    """Return the most arcs that `require_foldable` allows."""
    return min(limit_on("arcs"), limit_on("folded_arcs"))


def require_foldable(count: int) -> None:
    """The `SizeCheck` of the limits on arcs."""
    for limit in "arcs", "folded_arcs":
        require_within(limit, count, "folding the epsilons would make {} arcs")


def empty_routes(src: IntArray, dst: IntArray, how: Arithmetic) -> Routes:
    """Return routes that take no epsilon."""
    return Routes(src, dst, np.zeros(len(src)), np.full(len(src), how.nothing))


def concatenated(*parts: Routes) -> Routes:
    return Routes(*(np.concatenate(field) for field in zip(*parts, strict=True)))


def merged(routes: Routes, how: Arithmetic) -> Routes:
    """Leave one route for each pair of states, in sorted order."""
    size = int(routes.dst.max(initial=0)) + 1
    pairs, pair = np.unique(routes.src * size + routes.dst, return_inverse=True)
    weight, notes = how.plus(pair, routes.weight, routes.notes, len(pairs))
    return Routes(pairs // size, pairs % size, weight, notes)


def followed(first: Routes, second: Routes, how: Arithmetic, check: SizeCheck) -> Routes:
    """Return each of `first` followed by each of `second` that begins where it ends."""
    left, right = join(first.dst, second.src, check)
    weight = first.weight[left] + second.weight[right]
    notes = how.times(first.notes[left], second.notes[right])
    return Routes(first.src[left], second.dst[right], weight, notes)


def repeated(step: Routes, how: Arithmetic, check: SizeCheck) -> Routes:
    """Combine the routes of one `step` or more. Each round doubles the longest length covered."""
    total = power = step
    for _ in range(_DOUBLINGS):
        longer = merged(followed(power, total, how, check), how)
        check(len(total.src) + len(longer.src))
        before, total = total, merged(concatenated(total, longer), how)
        if len(total.src) == len(before.src) and np.array_equal(total.weight, before.weight):
            return total
        power = merged(followed(power, power, how, check), how)
    loops = np.flatnonzero(total.src == total.dst)
    state = total.src[loops[np.argmax(total.weight[loops])]]
    raise InputError(f"the epsilon cycles through state {state} {how.divergent}")
