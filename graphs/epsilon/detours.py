"""The k best paths of a graph with epsilons, given the k best of its stand-in.

The stand-in keeps one route, the best, for each gap between two steps of a path. Every other path
of the graph is one of the stand-in's with worse routes in some gaps: with detours.
"""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
from scipy.sparse.csgraph import breadth_first_order

from lattice.graphs.core.arcs import EPSILON, Arcs, IntArray, links, ranges, stable_order
from lattice.graphs.epsilon.folding import fold
from lattice.graphs.epsilon.routes import Best
from lattice.semirings import Selective

_Edge = tuple[int, int, float]
"""An epsilon's source, destination and weight."""

_ROUNDING = 1e-12
"""A gain below this share of a weight is taken for rounding, as around a cycle of weight 0."""


class Epsilons:
    """A graph's epsilons, with two more states: its starts leave S, and its finals enter S + 1."""

    def __init__(self, arcs: Arcs) -> None:
        size, epsilon = len(arcs.start), np.flatnonzero(arcs.label == EPSILON)
        state, own = np.arange(size), arcs.select(epsilon)
        src = np.concatenate([own.src, np.full(size, size), state])
        dst = np.concatenate([own.dst, state, np.full(size, size + 1)])
        weight = np.concatenate([own.weight, arcs.start, arcs.final])
        kept = np.flatnonzero(weight > -np.inf)
        kept = kept[stable_order(src[kept])]
        self._src, self._dst, self._weight = src[kept], dst[kept], weight[kept]
        self._number = np.append(epsilon, np.full(2 * size, -1))[kept]  # in `arcs`, or -1
        self._first = self._src.searchsorted(np.arange(size + 3))
        self._forward = links(self._src, self._dst, size + 2)
        self._backward = links(self._dst, self._src, size + 2)
        self._in_degree = np.bincount(self._dst, minlength=size + 2)
        self._arcs, self._size = arcs, size

    def gaps(self, path: IntArray) -> list[tuple[int, int]]:
        """Return where each gap begins and ends, given the arcs that consume a path's steps."""
        begin = np.concatenate([[self._size], self._arcs.dst[path]])
        end = np.concatenate([self._arcs.src[path], [self._size + 1]])
        return list(zip(begin.tolist(), end.tolist(), strict=True))

    def losses(self, begin: int, end: int, count: int) -> list[float]:
        """Return, rising, how much worse than the best route each of the next `count` is."""
        between = self._between(begin, end)
        fields = (each[between].tolist() for each in (self._src, self._dst, self._weight))
        edges: list[_Edge] = list(zip(*fields, strict=True))
        if len(edges) < len({begin, end, *(dst for _, dst, _ in edges)}):  # They form one line.
            return []
        best, into = _best_weights(edges, begin), defaultdict(list)
        for src, dst, weight in edges:
            into[dst].append((max(best[dst] - best[src] - weight, 0.0), src))
        # Dijkstra's search, backwards. The n-th visit of a state is its n-th best way to the end.
        found: list[float] = []
        queue, visits = [(0.0, end)], defaultdict[int, int](int)
        while queue and len(found) <= count:
            loss, state = heapq.heappop(queue)
            visits[state] += 1
            if visits[state] > count + 1:
                continue
            if state == begin:
                found.append(loss)
            for extra, src in into[state]:
                heapq.heappush(queue, (loss + extra, src))
        return [loss - found[0] for loss in found[1:]]

    def best_route(self, begin: int, end: int, semiring: Selective) -> list[int]:
        """Return the best epsilons from `begin` to `end`. Only those between the two are folded."""
        between = self._between(begin, end) if begin != end else np.zeros(0, np.int64)
        if not len(between):
            return []
        states = np.union1d(self._src[between], self._dst[between])
        src, dst = (states.searchsorted(each[between]) for each in (self._src, self._dst))
        final, best = np.where(states == end, 0.0, -np.inf), Best(len(between), semiring)
        part = Arcs(src, dst, np.full_like(src, EPSILON), self._weight[between], final, final)
        note = fold(part, best).final_notes[states.searchsorted(begin)]
        return [arc for arc in self._number[between][best.arcs_of(int(note))].tolist() if arc >= 0]

    def _between(self, begin: int, end: int) -> IntArray:
        """Return the places of the epsilons that lie on a route from `begin` to `end`."""
        if self._first[begin] == self._first[begin + 1] or self._in_degree[end] == 0:
            return np.zeros(0, np.int64)
        later = breadth_first_order(self._forward, begin, return_predecessors=False)
        earlier = breadth_first_order(self._backward, end, return_predecessors=False)
        states = np.intersect1d(later, earlier, assume_unique=True)
        _, out = ranges(self._first[states], self._first[states + 1] - self._first[states])
        return out[np.isin(self._dst[out], states)]


def _best_weights(edges: list[_Edge], begin: int) -> dict[int, float]:
    """Return the best weight from `begin` to each state, by Bellman and Ford's method."""
    out = defaultdict(list)
    for src, dst, weight in edges:
        out[src].append((dst, weight))
    best, queue, queued = {begin: 0.0}, deque([begin]), {begin}
    while queue:
        src = queue.popleft()
        queued.remove(src)
        for dst, weight in out[src]:
            gain = best[src] + weight - best.get(dst, -math.inf)
            if gain > _ROUNDING * (abs(best[src]) + abs(weight)):
                best[dst] = best[src] + weight
                if dst not in queued:
                    queue.append(dst)
                    queued.add(dst)
    return best


class Detours:
    """Ranks paths with their detours, and remembers the losses of each gap that it meets."""

    def __init__(self, epsilons: Epsilons, count: int) -> None:
        self._epsilons, self._count = epsilons, count
        self._losses: dict[tuple[int, int], list[float]] = {}

    def ranked(self, paths: Sequence[IntArray], scores: Sequence[float]) -> list[tuple[int, float]]:
        """Return the best `count` paths, each as an index into `paths` and its own score.

        `paths` are the arcs that consume the steps, best first, and may repeat.
        """
        distinct = {path.tobytes(): at for at, path in reversed(list(enumerate(paths)))}.values()
        # An entry is a path whose last detour is number `rank` of the gap `gap`, or -1 for none.
        # `before` is its score without that detour. Of equals, the oldest entry comes first.
        age = itertools.count()
        queue = [(-scores[at], next(age), at, -1, 0, scores[at]) for at in sorted(distinct)]
        heapq.heapify(queue)
        gaps_of: dict[int, list[list[float]]] = {}
        found: list[tuple[int, float]] = []
        while queue and len(found) < self._count:
            cost, _, at, gap, rank, before = heapq.heappop(queue)
            found.append((at, -cost))
            if at not in gaps_of:
                gaps_of[at] = sorted(
                    filter(None, map(self._of_gap, self._epsilons.gaps(paths[at])))
                )
            gaps = gaps_of[at]
            # As the gaps are sorted, these moves reach each set of detours once, and never gain.
            moves = [(gap + 1, 0, -cost)]
            if gap >= 0:
                moves.append((gap, rank + 1, before))
            if gap >= 0 and rank == 0:
                moves.append((gap + 1, 0, before))
            for gap, rank, before in moves:
                if gap < len(gaps) and rank < len(gaps[gap]):
                    entry = gaps[gap][rank] - before, next(age), at, gap, rank, before
                    heapq.heappush(queue, entry)
        return found

    def _of_gap(self, gap: tuple[int, int]) -> list[float]:
        if gap not in self._losses:
            self._losses[gap] = self._epsilons.losses(*gap, self._count - 1)
        return self._losses[gap]
