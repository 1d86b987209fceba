"""The leak: its distribution, and the graphs that are made from it."""

import numpy as np
import torch

from lattice._checks import instance
from lattice.graphs.core.arcs import EPSILON
from lattice.graphs.core.building import untraced
from lattice.graphs.graph import Graph, builds_graph


@untraced
def leak_distribution(graph: Graph) -> torch.Tensor:
    """Return [S] float64 probabilities: where the graph spends its first 100 steps.

    Epsilons are removed, and each state's outgoing probabilities are divided by their sum, its
    final probability included. The result is the mean of the start distribution and its 99
    successors, each rescaled to sum to 1 (fewer, if every path ends sooner).

    >>> leak_distribution(Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1))
    tensor([0.0100, 0.9900], dtype=torch.float64)
    """
    instance(graph, Graph, "graph")
    return graph._tensor(graph._default_leak())


@builds_graph
def for_chunks(graph: Graph) -> Graph:
    """Return the denominator for chunks that are cut from the middle of utterances.

    Paths start according to `graph.leak`, which stays the leak, and may end in any state.
    Epsilons, if there are any, are removed first, and output labels with them.

    >>> for_chunks(Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)).final
    tensor([0., 0.], dtype=torch.float64)
    """
    instance(graph, Graph, "graph")
    leak = graph._leak_array()
    if graph._plain.has_epsilons:
        graph = Graph(**graph._now().without_epsilons()._asdict(), symbols=graph.symbols).to(
            graph._device
        )
    with np.errstate(divide="ignore"):
        return graph.replace(start=np.log(leak), final=np.zeros(len(leak)), leak=leak)


@builds_graph
def with_jumps(graph: Graph, coefficient: float) -> Graph:
    """Return a graph whose paths are those of `graph` in `Leaky`, with their jumps as epsilons.

    A path arrives in one of the first S states, and goes on from one of the next S: its own twin,
    or by way of the last state any other. Learned weights are copied.
    """

    def compute() -> Graph:
        arcs, size = graph._arcs, graph.num_states
        state, between = np.arange(size), np.full(size, 2 * size)
        with np.errstate(divide="ignore"):
            jumps = np.log([np.ones(size), np.full(size, coefficient), graph._leak_array()])
        never = np.full(size + 1, -np.inf)
        return Graph(
            src=np.concatenate([arcs.src + size, state, state, between]),
            dst=np.concatenate(
                [arcs.dst + size * (arcs.label == EPSILON), state + size, between, state + size]
            ),
            label=np.append(arcs.label, np.full(3 * size, EPSILON)),
            weight=np.append(arcs.weight, jumps),
            start=np.append(arcs.start, never),
            final=np.insert(never, size, arcs.final),
        )

    return graph._remember((with_jumps, coefficient), compute)
