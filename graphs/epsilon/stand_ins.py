"""Graphs without epsilons that stand in for a graph in one kind of query. Each is made once.

A stand-in has the graph's own states if that folding is small, and otherwise hubs as well.
"""

import functools

import numpy as np

from lattice._tensors import kept
from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray
from lattice.graphs.core.occupancy import mean_occupancy
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.epsilon.detours import Epsilons
from lattice.graphs.epsilon.folding import (
    Folded,
    fold,
    fold_by_doubling,
    fold_if_small,
    fold_through_hubs,
    folded_size,
)
from lattice.graphs.epsilon.routes import Best, BestWeight, Sum, require_foldable
from lattice.graphs.epsilon.tape import Tape, Unfolding
from lattice.limits import require_within
from lattice.semirings import Folding, Tropical

_TAPED_ROOM = 3
"""An arc that is folded with a record of its epsilons takes this many times the memory."""


class StandIn(PlainGraph):
    """A graph with its epsilons folded away.

    Attributes:
        unfolded: the graph with its epsilons.
        folded: how each part came about. Its `origin` is each arc's own in `unfolded`.
        how: what made the notes of `folded`, and can read them.
    """

    def __init__(
        self, unfolded: Arcs, folded: Folded, how: Sum | Best | Tape, leak: FloatArray | None = None
    ) -> None:
        super().__init__(folded.arcs)
        self.unfolded, self.folded, self.how, self._own_leak = unfolded, folded, how, leak

    def occupancy(self) -> FloatArray:
        """Return the graph's leak, given or not, and what that brings to each hub."""
        leak, entries = self._own_leak, self.folded.entries
        if leak is None:
            leak = kept(self.cache, "occupancy", lambda: mean_occupancy(self.arcs, entries))
        if entries is None:
            return leak
        return np.asarray(
            np.bincount(entries.dst, leak[entries.src] * np.exp(entries.weight)), float
        )

    @functools.cached_property
    def epsilons(self) -> Epsilons:
        """The epsilons that were folded away, indexed for searching."""
        return Epsilons(self.unfolded)

    @functools.cached_property
    def unfolding(self) -> Unfolding:
        """The way from its weights back to the user's arcs, if the folding was taped."""
        assert isinstance(self.how, Tape)
        return Unfolding(self.folded, self.how)

    def with_epsilons(self, arcs: IntArray, first_state: int) -> IntArray:
        """Return a best path's `arcs` as those of `unfolded`, with the epsilons between them."""
        assert isinstance(self.how, Best)
        real = self.folded.origin[arcs]
        if isinstance(self.how, BestWeight):  # Its notes name no routes, so those are searched for.
            search = functools.cache(self.epsilons.best_route)
            routes = [search(*gap, self.how.semiring) for gap in self.epsilons.gaps(real)]
        else:
            last_state = self.arcs.dst[arcs[-1]] if len(arcs) else first_state
            notes = [
                *self.folded.arc_notes[arcs].tolist(),
                int(self.folded.final_notes[last_state]),
            ]
            routes = [self.how.arcs_of(note) for note in notes]
        steps = zip(routes, real.tolist(), strict=False)
        return np.array(
            [arc for route, own in steps for arc in (*route, own)] + routes[-1], np.int64
        )


def stand_in(graph: PlainGraph, folding: Folding) -> PlainGraph:
    """Return a graph without epsilons that has the same totals: itself, if it has none."""
    if not graph.has_epsilons:
        return graph
    return kept(graph.cache, folding, lambda: _fold(graph, folding))


def _fold(graph: PlainGraph, folding: Folding) -> PlainGraph:
    arcs, semiring = graph.arcs, folding.selective

    def arithmetic(*, is_small: bool) -> Sum | Best | Tape:
        if semiring is None:
            return Tape(graph.num_arcs) if folding.taped else Sum()
        return Best(graph.num_arcs, semiring) if is_small else BestWeight(semiring)

    if folding.means:
        usual = stand_in(graph, folding._replace(means=False))
        assert isinstance(usual, StandIn)
        return PlainGraph(_mean_weights(usual.folded))
    if (folded := fold_if_small(arcs, how := arithmetic(is_small=True))) is None:
        how = arithmetic(is_small=False)
        if folding.taped and folding.every_state:
            # A leak into a hub would skip its epsilons' counts, so there are no hubs.
            room = _TAPED_ROOM * folded_size(arcs)
            require_within("folded_arcs", room, "counting would take the room of {} folded arcs")
            folded = fold(arcs, how)
        else:
            folded = fold_through_hubs(arcs, how, folding.every_state)
    return StandIn(arcs, folded, how, graph.leak)


def _mean_weights(folded: Folded) -> Arcs:
    """Some routes' mean log weight is their total less the entropy of the choice among them."""
    return folded.arcs._replace(
        weight=folded.arcs.weight - folded.arc_notes,
        start=folded.arcs.start - folded.start_notes,
        final=folded.arcs.final - folded.final_notes,
    )


def outputs_along(graph: PlainGraph, arcs: IntArray, first_state: int) -> list[int]:
    """Return the output labels of a best path in `Tropical`, with those of its epsilons."""
    found = stand_in(graph, Tropical().folding)
    written = graph.arcs.label if graph.output_labels is None else graph.output_labels
    if isinstance(found, StandIn):  # Finding the epsilons is slow, so only if some write a label.
        is_silent = (written[graph.arcs.label == EPSILON] == EPSILON).all()
        arcs = found.folded.origin[arcs] if is_silent else found.with_epsilons(arcs, first_state)
    return [label for label in written[arcs].tolist() if label != EPSILON]


def as_first_stored(graph: PlainGraph) -> PlainGraph:
    """Return a twin whose stand-in numbers its arcs as the pickled paths of format 1 do."""
    twin, how = graph.replaced(None), Best(graph.num_arcs, Tropical())
    if graph.has_epsilons:
        folded = fold_by_doubling(graph.arcs, how, require_foldable)
        twin.cache[Tropical().folding] = StandIn(graph.arcs, folded, how)
    return twin
