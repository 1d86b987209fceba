"""Graphs without epsilons that stand in for a graph in one kind of query. Each is made once.

A stand-in has the graph's own states if that folding is small, and otherwise hubs as well.
"""

import numpy as np

from lattice.graphs.core.arcs import EPSILON, Arcs, IntArray
from lattice.graphs.core.detours import Epsilons
from lattice.graphs.core.epsilon import (
    Folded,
    fold,
    fold_by_doubling,
    fold_if_small,
    fold_through_hubs,
)
from lattice.graphs.core.hub_graph import HubGraph
from lattice.graphs.core.routes import Best, BestWeight, Sum, require_foldable
from lattice.graphs.core.tape import TapedGraph
from lattice.graphs.graph import Graph
from lattice.semirings import Selective, Semiring, Tropical


class RoutedGraph(Graph):
    """The result of a small `fold` in a `Selective` semiring. Its attributes are `HubGraph`'s."""

    def __init__(self, unfolded: Arcs, folded: Folded, routes: Best) -> None:
        super().__init__(**folded.arcs._asdict())
        self.unfolded, self.origin = unfolded, folded.origin
        self._folding = folded, routes


StandIn = RoutedGraph | HubGraph | TapedGraph
"""The stand-ins that know the arcs of their graph."""


def summed_arcs(graph: Graph) -> Arcs:
    """Return possible arcs, none of them epsilons, with the same totals in `Log`."""
    return _summed(graph).arcs if graph._has_epsilons else graph._folded()


def for_sums(graph: Graph) -> Graph:
    """Return a graph with the same totals in `Log`."""
    if not graph._has_epsilons:
        return graph
    return graph._remember(for_sums, lambda: Graph(**summed_arcs(graph)._asdict()))


def for_selection(graph: Graph, semiring: Selective) -> Graph:
    """Return a graph with the same best paths in `semiring`."""
    return _best_routes(graph, semiring) if graph._has_epsilons else graph


def with_tape(graph: Graph, *, hubs: bool) -> Graph:
    """Return a graph with the same totals in `Log`: a `TapedGraph`, if there are epsilons."""
    if not graph._has_epsilons:
        return graph
    arcs, leak = graph._given, graph._leak
    return graph._remember((with_tape, hubs), lambda: TapedGraph(arcs, leak, hubs=hubs))


def for_entropy(graph: Graph) -> Graph:
    """Return `for_sums(graph)`, where each weight is the mean over the routes that it stands for.

    The mean log weight of some routes is their total less the entropy of the choice among them.
    """

    def compute() -> Graph:
        folded = _summed(graph)
        means = folded.arcs._replace(
            weight=folded.arcs.weight - folded.arc_notes,
            start=folded.arcs.start - folded.start_notes,
            final=folded.arcs.final - folded.final_notes,
        )
        return Graph(**means._asdict())

    return graph._remember(for_entropy, compute) if graph._has_epsilons else graph


def has_hubs(graph: Graph) -> bool:
    """Return whether `graph` would be compiled with hubs."""
    if graph._has_epsilons:
        return _summed(graph).into_hubs is not None
    return isinstance(graph, HubGraph)


def without_hubs(graph: Graph, semiring: Semiring) -> Graph:
    """Return a graph with the user's states alone, which a leak and `forward_scores` refer to.

    In a `Selective` semiring, `graph` comes from `for_selection`.
    """

    def compute() -> Graph:
        if isinstance(graph, HubGraph):
            assert isinstance(semiring, Selective)
            return Graph(**fold(graph.unfolded, BestWeight(semiring)).arcs._asdict())
        return Graph(**graph._folded()._asdict(), leak=graph._leak)

    return graph._remember(without_hubs, compute) if has_hubs(graph) else graph


def num_own_states(graph: Graph) -> int:
    """Return the number of states that are not hubs."""
    return len(graph.unfolded.start) if isinstance(graph, HubGraph) else graph.num_states


def num_own_arcs(graph: Graph) -> int:
    """Return the number of arcs of the user's graph, for which `graph` may stand."""
    return len(graph.unfolded.src) if isinstance(graph, StandIn) else graph._num_arcs


def epsilons_of(graph: StandIn) -> Epsilons:
    """Return the epsilons that were folded away, indexed for searching."""
    return graph._remember(Epsilons, lambda: Epsilons(graph.unfolded))


def numbered(graph: Graph) -> Graph:
    """Return `for_sums(graph)` with each arc's index as its weight, whatever weights it has now."""
    graph = for_sums(graph)
    if numbered not in graph._of_structure:
        numbers = np.arange(graph.num_arcs, dtype=np.float64)
        graph._of_structure[numbered] = Graph(**graph._given._replace(weight=numbers)._asdict())
    result: Graph = graph._of_structure[numbered]
    return result


def outputs_along(graph: Graph, arcs: IntArray, first_state: int) -> list[int]:
    """Return the output labels of a `Tropical` path through `for_selection`, with its epsilons'."""
    found, written = for_selection(graph, Tropical()), _written(graph)
    if isinstance(found, HubGraph) and (written[graph._given.label == EPSILON] == EPSILON).all():
        arcs = found.origin[arcs]  # Finding its epsilons is slow, and they would write nothing.
    else:
        arcs = arcs_along(found, arcs, first_state)
    return [label for label in written[arcs].tolist() if label != EPSILON]


def arcs_along(graph: Graph, arcs: IntArray, first_state: int) -> IntArray:
    """Return the user's arcs, with the epsilons, of a path through a result of `for_selection`."""
    if isinstance(graph, HubGraph):
        return graph.with_epsilons(first_state, graph.origin[arcs])
    if isinstance(graph, RoutedGraph):
        last_state = graph._given.dst[arcs[-1]] if len(arcs) else first_state
        return _with_epsilons(*graph._folding, arcs, last_state)
    return arcs


def outputs_along_stored(graph: Graph, arcs: IntArray, last_state: int) -> list[int]:
    """The same for a path stored by its arcs, which are numbered as `fold_by_doubling` does."""

    def compute() -> tuple[Folded, Best]:
        routes = Best(graph.num_arcs, Tropical())
        return fold_by_doubling(graph._given, routes, require_foldable), routes

    if graph._has_epsilons:
        arcs = _with_epsilons(*graph._remember(fold_by_doubling, compute), arcs, last_state)
    return [label for label in _written(graph)[arcs].tolist() if label != EPSILON]


def _written(graph: Graph) -> IntArray:
    return graph._given.label if graph._output_labels is None else graph._output_labels


def _with_epsilons(folded: Folded, routes: Best, arcs: IntArray, last_state: int) -> IntArray:
    """Return the arcs of the graph with epsilons that a path's `arcs` of `folded` stand for."""
    steps = zip(folded.arc_notes[arcs].tolist(), folded.origin[arcs].tolist(), strict=True)
    taken = [arc for route, real in steps for arc in (*routes.arcs_of(route), real)]
    return np.array(taken + routes.arcs_of(int(folded.final_notes[last_state])), np.int64)


def _summed(graph: Graph) -> Folded:
    arcs = graph._given
    return graph._remember(
        _summed, lambda: fold_if_small(arcs, Sum()) or fold_through_hubs(arcs, Sum())
    )


def _best_routes(graph: Graph, semiring: Selective) -> RoutedGraph | HubGraph:
    def compute() -> RoutedGraph | HubGraph:
        arcs, routes = graph._given, Best(graph.num_arcs, semiring)
        if (folded := fold_if_small(arcs, routes)) is not None:
            return RoutedGraph(arcs, folded, routes)
        return HubGraph(arcs, fold_through_hubs(arcs, BestWeight(semiring)), semiring)

    return graph._remember(semiring, compute)
