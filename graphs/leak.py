"""What LF-MMI needs from a denominator besides its arcs."""

import numpy as np
import torch

from lattice.graphs.core.building import untraced
from lattice.graphs.graph import Graph, builds_graph, require_graph


@untraced
def leak_distribution(graph: Graph) -> torch.Tensor:
    """Return [S] float64 probabilities: where the graph spends its first 100 steps.

    Epsilons are removed, and each state's outgoing probabilities are divided by their sum, its
    final probability included. The result is the mean of the start distribution and its 99
    successors, each rescaled to sum to 1 (fewer, if every path ends sooner).

    >>> leak_distribution(Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1))
    tensor([0.0100, 0.9900], dtype=torch.float64)
    """
    require_graph(graph, "graph")
    return graph._tensor(graph._occupancy())


@builds_graph
def for_chunks(graph: Graph) -> Graph:
    """Return the denominator for chunks that are cut from the middle of utterances.

    Paths start according to `graph.leak`, which stays the leak, and may end in any state.
    Epsilons, if there are any, are removed first, and output labels with them.

    >>> for_chunks(Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)).final
    tensor([0., 0.], dtype=torch.float64)
    """
    require_graph(graph, "graph")
    leak = graph._leak_array()
    if graph._has_epsilons:
        graph = Graph(**graph._folded()._asdict(), symbols=graph.symbols).to(graph._device)
    with np.errstate(divide="ignore"):
        return graph.replace(start=np.log(leak), final=np.zeros(len(leak)), leak=leak)
