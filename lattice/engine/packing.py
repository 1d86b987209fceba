"""Carrying graphs into an operator, which takes only tensors and numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lattice.errors import InputError
from lattice.graphs.band import Band
from lattice.graphs.batch import GraphBatch, batch_of, batch_of_one, from_compiled
from lattice.graphs.compiler import Compiled
from lattice.graphs.graph import Graph, require_graph
from lattice.graphs.handles import owner_of
from lattice.graphs.stand_ins import for_maxima
from lattice.graphs.weighing import learned_band_values, learned_values

Graphs = Graph | GraphBatch | Sequence[Graph]
"""One graph for the whole batch, or one for each sequence."""


class Packed(NamedTuple):
    """A band that tensor operations built, or else the handles of objects."""

    tensors: list[torch.Tensor]
    offsets: list[int] | None  # None for handles
    num_states: int
    most_labels: int | None  # a bound on any one graph's distinct labels, if one is known
    owner: object  # keeps the handles valid
    learned: torch.Tensor | None  # see `graphs/weighing.py`
    tropical: bool  # whether epsilons fold into their best route, rather than into their sum


def pack(graphs: Graphs, name: str, size: int, *, tropical: bool = False) -> Packed:
    """Check that `graphs` suits a batch of `size`, and pack it."""
    if not isinstance(graphs, (Graph, GraphBatch, list, tuple)):
        raise InputError(
            f"{name} must be a Graph, a list of Graphs or a GraphBatch, "
            f"but is {type(graphs).__name__}"
        )
    if not isinstance(graphs, Graph) and len(graphs) != size:
        raise InputError(f"{name} has {len(graphs)} graphs, but the batch has {size} sequences")
    if not isinstance(graphs, GraphBatch):
        listed = [graphs] if isinstance(graphs, Graph) else graphs
        for at, graph in enumerate(listed):
            require_graph(graph, f"{name}[{at}]")
        if torch.compiler.is_compiling():
            states = max([0] + [graph.num_states for graph in listed])
            handles = [graph._handle for graph in listed]
            return Packed(handles, None, states, None, graphs, learned_values(listed), tropical)
        listed = [for_maxima(graph) for graph in listed] if tropical else listed
        graphs = batch_of_one(listed[0]) if isinstance(graphs, Graph) else GraphBatch(listed)
    if graphs._handle is not None:
        most_labels = None if torch.compiler.is_compiling() else graphs._most_labels()
        learned = None if graphs._numbered is None else learned_values(graphs._distinct_graphs())
        sizes = graphs._num_states, most_labels
        return Packed([graphs._handle], None, *sizes, graphs, learned, tropical)
    num_states, start, final, band = graphs._compiled
    assert isinstance(band, Band)
    tensors = [num_states, start, final, band.label, band.weight]
    learned = learned_band_values(graphs._compiled)
    if learned is not None:
        tensors = [each.detach() for each in tensors]
    sizes = start.shape[1], graphs._most_labels()
    return Packed(tensors, list(band.offsets), *sizes, graphs, learned, tropical)


def unpack(
    tensors: list[torch.Tensor], offsets: list[int] | None, tropical: bool = False
) -> GraphBatch:
    """Return the batch that `pack` was given. Its learned weights are not filled in."""
    if offsets is not None:
        num_states, start, final, label, weight = tensors
        band = Band(tuple(offsets), label, weight)
        return from_compiled(len(num_states), Compiled(num_states, start, final, band))
    owners = [owner_of(handle) for handle in tensors]
    if owners and isinstance(owners[0], GraphBatch):
        return owners[0]._mapped(for_maxima) if tropical else owners[0]
    return batch_of([for_maxima(graph) for graph in owners] if tropical else owners)
