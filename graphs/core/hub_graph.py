"""Reading a best path through a graph with hubs as a path through the graph with epsilons."""

import functools
from typing import Any

import numpy as np
from scipy.sparse.csgraph import breadth_first_order

from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray, links, ranges
from lattice.graphs.core.epsilon import Folded, fold
from lattice.graphs.core.routes import Best
from lattice.graphs.graph import Graph
from lattice.semirings import Selective


class HubGraph(Graph):
    """The result of `fold_through_hubs` in a `Selective` semiring.

    Attributes:
        unfolded: the graph with its epsilons.
        origin: [A] the arc of `unfolded` that each arc is a copy of.
    """

    def __init__(self, unfolded: Arcs, folded: Folded, semiring: Selective) -> None:
        super().__init__(**folded.arcs._asdict())
        assert folded.into_hubs is not None
        self.unfolded, self.origin, self._semiring = unfolded, folded.origin, semiring
        self._arrivals, self._route_weights = folded.into_hubs.src, folded.into_hubs.weight
        self._first_route = folded.into_hubs.dst.searchsorted(np.arange(self.num_states + 1))

    def state_before(self, best: IntArray, row: FloatArray) -> int:
        """Return the state of `unfolded` from which a best path takes its next step.

        `best` are the equally good arcs for that step, in rising order, and `row` is alpha before
        it. The first arc counts, with its other copies. Of the equally good states that lead to it,
        its own source wins, and otherwise the lowest: the order in which `fold` lists them.
        """
        arc = self.origin[best[0]]
        states = []
        for state in self._given.src[best[self.origin[best] == arc]].tolist():
            if state < len(self.unfolded.start):
                states.append(np.array([state]))
            else:
                routes = slice(self._first_route[state], self._first_route[state + 1])
                values = row[self._arrivals[routes]] + self._route_weights[routes]
                states.append(self._arrivals[routes][highest(values, self._semiring)])
        tied, source = np.concatenate(states), self.unfolded.src[arc]
        return int(source if source in tied else tied.min())

    def with_epsilons(self, first_state: int, arcs: IntArray) -> IntArray:
        """Return a path's `arcs` of `unfolded`, with the best epsilons before and after each."""
        unfolded, route = self.unfolded, functools.cache(self._best_route)
        states = [first_state, *unfolded.dst[arcs].tolist()]
        taken = []
        for state, source, arc in zip(states, unfolded.src[arcs].tolist(), arcs, strict=False):
            taken += [arc] if state == source else [*route(state, source), arc]
        return np.array(taken + route(states[-1], None), np.int64)

    def _best_route(self, begin: int, end: int | None) -> list[int]:
        """Return the epsilons from state `begin` to `end`, or to the best final weight.

        Only the epsilons that lie between the two are folded.
        """
        epsilon, forward, backward = self._remember("epsilons", self._index_epsilons)
        unfolded = self.unfolded
        states = np.sort(breadth_first_order(forward, begin, return_predecessors=False))
        final = unfolded.final[states]
        if end is not None:
            earlier = breadth_first_order(backward, end, return_predecessors=False)
            states = states[np.isin(states, earlier)]
            final = np.where(states == end, 0.0, -np.inf)
        sources = unfolded.src[epsilon]
        first = sources.searchsorted(states)
        src, place = ranges(first, sources.searchsorted(states, "right") - first)
        is_between = np.isin(unfolded.dst[epsilon[place]], states)
        between = epsilon[place[is_between]]
        part = unfolded.select(between)._replace(
            src=src[is_between],
            dst=states.searchsorted(unfolded.dst[between]),
            start=np.zeros(len(states)),
            final=final,
        )
        best = Best(len(between), self._semiring)
        note = fold(part, best).final_notes[states.searchsorted(begin)]
        return [int(between[arc]) for arc in best.arcs_of(int(note))]

    def _index_epsilons(self) -> tuple[IntArray, Any, Any]:
        """Return the possible epsilons sorted by source, and their matrix in both directions."""
        arcs, size = self.unfolded, len(self.unfolded.start)
        epsilon = np.flatnonzero((arcs.label == EPSILON) & (arcs.weight > -np.inf))
        epsilon = epsilon[np.argsort(arcs.src[epsilon], kind="stable")]
        src, dst = arcs.src[epsilon], arcs.dst[epsilon]
        return epsilon, links(src, dst, size), links(dst, src, size)


def highest(values: FloatArray, semiring: Selective) -> IntArray:
    """Return the places of all the values that `semiring` likes best, leaving out NaN."""
    rank = semiring.rank(values)
    return np.flatnonzero(rank == np.fmax.reduce(rank, initial=-np.inf))
