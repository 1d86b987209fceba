"""How a `Graph` enters an operator when traced: as a handle, and a mask of what it learns."""

import torch

from lattice.graphs.core.learned import FIELDS, Learned
from lattice.graphs.graph import Graph


def handle_of(graph: Graph) -> torch.Tensor:
    """Return the tensor that stands for `graph` in a traced program."""
    return graph._handle


def learned_mask(graph: Graph) -> int:
    """Return which of `FIELDS` are learned, as bits."""
    return sum([2**bit for bit, name in enumerate(FIELDS) if name in graph._learned])


def with_learned_mask(graph: Graph, mask: int) -> Graph:
    """Return the graph that a traced `replace` made of `graph`, as far as an operator needs it.

    The operator gets the learned values as an argument, so they are left out here.
    """
    if mask == learned_mask(graph):
        return graph
    if ("learned", mask) not in graph._memo:
        twin = graph._memo["learned", mask] = graph.replace()
        twin._of_arcs = graph._of_arcs.setdefault(("learned", mask), {})
        twin._learned = {name: Learned([]) for bit, name in enumerate(FIELDS) if mask >> bit & 1}
    result: Graph = graph._memo["learned", mask]
    return result
