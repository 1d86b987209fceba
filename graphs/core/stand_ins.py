"""Graphs without epsilons that stand in for a graph in one kind of query. Each is made once."""

from typing import NamedTuple

import numpy as np

from lattice.graphs.core.arcs import EPSILON, IntArray
from lattice.graphs.core.epsilon import Best, Folded, Sum, fold
from lattice.graphs.graph import Graph
from lattice.semirings import Selective, Tropical


def for_sums(graph: Graph) -> Graph:
    """Return a graph with the same totals."""
    if not graph._has_epsilons:
        return graph
    return graph._remember(for_sums, lambda: Graph(**graph._folded()._asdict()))


def for_selection(graph: Graph, semiring: Selective) -> Graph:
    """Return a graph with the same best paths in `semiring`."""
    return _best_routes(graph, semiring).graph if graph._has_epsilons else graph


def for_entropy(graph: Graph) -> Graph:
    """Return `for_sums(graph)`, where each weight is the mean over the routes that it stands for.

    The mean log weight of some routes is their total less the entropy of the choice among them.
    """

    def compute() -> Graph:
        arcs, _, before_arc, before_final = fold(graph._arcs, Sum())
        means = arcs._replace(weight=arcs.weight - before_arc, final=arcs.final - before_final)
        return Graph(**means._asdict())

    return graph._remember(for_entropy, compute) if graph._has_epsilons else graph


def numbered(graph: Graph) -> Graph:
    """Return `for_sums(graph)` with each arc's index as its weight, whatever weights it has now."""
    graph = for_sums(graph)
    if numbered not in graph._of_structure:
        numbers = np.arange(graph.num_arcs, dtype=np.float64)
        graph._of_structure[numbered] = Graph(**graph._given._replace(weight=numbers)._asdict())
    result: Graph = graph._of_structure[numbered]
    return result


def outputs_along(graph: Graph, arcs: IntArray, last_state: int) -> list[int]:
    """Return the output labels of a `Tropical` path through `for_selection`, with its epsilons'."""
    if graph._has_epsilons:
        _, folded, routes = _best_routes(graph, Tropical())
        steps = zip(folded.before_arc[arcs].tolist(), folded.origin[arcs].tolist(), strict=True)
        taken = [arc for route, real in steps for arc in (*routes.arcs_of(route), real)]
        arcs = np.array(taken + routes.arcs_of(int(folded.before_final[last_state])), np.int64)
    labels = (graph._given.label if graph._output_labels is None else graph._output_labels)[arcs]
    return [int(label) for label in labels[labels != EPSILON]]


class _BestRoutes(NamedTuple):
    graph: Graph
    folded: Folded
    routes: Best


def _best_routes(graph: Graph, semiring: Selective) -> _BestRoutes:
    def compute() -> _BestRoutes:
        routes = Best(graph.num_arcs, semiring)
        folded = fold(graph._arcs, routes)
        return _BestRoutes(Graph(**folded.arcs._asdict()), folded, routes)

    return graph._remember(semiring, compute)
