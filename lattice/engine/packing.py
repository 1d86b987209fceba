"""Carrying graphs into an operator, which takes only tensors and numbers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lattice.errors import InputError
from lattice.graphs.band import Band
from lattice.graphs.batch import GraphBatch, batch_of_one, from_compiled
from lattice.graphs.compiler import Compiled
from lattice.graphs.graph import Graph, require_graph
from lattice.graphs.handles import owner_of

Graphs = Graph | GraphBatch | Sequence[Graph]
"""One graph for the whole batch, or one for each sequence."""


class Packed(NamedTuple):
    """A band that tensor operations built, or else the handles of objects."""

    tensors: list[torch.Tensor]
    offsets: list[int] | None  # None for handles
    num_states: int
    most_labels: int | None  # a bound on any one graph's distinct labels, if one is known
    owner: object  # keeps the handles valid


def pack(graphs: Graphs, name: str, size: int) -> Packed:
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
            return Packed([graph._handle for graph in listed], None, states, None, graphs)
        graphs = batch_of_one(graphs) if isinstance(graphs, Graph) else GraphBatch(graphs)
    if graphs._handle is not None:
        most_labels = None if torch.compiler.is_compiling() else graphs._most_labels()
        return Packed([graphs._handle], None, graphs._num_states, most_labels, graphs)
    num_states, start, final, band = graphs._compiled
    assert isinstance(band, Band)
    tensors = [num_states, start, final, band.label, band.weight]
    return Packed(tensors, list(band.offsets), start.shape[1], graphs._most_labels(), graphs)


def unpack(tensors: list[torch.Tensor], offsets: list[int] | None) -> GraphBatch:
    """Return the batch that `pack` was given."""
    if offsets is not None:
        num_states, start, final, label, weight = tensors
        band = Band(tuple(offsets), label, weight)
        return from_compiled(len(num_states), Compiled(num_states, start, final, band))
    owners = [owner_of(handle) for handle in tensors]
    if len(owners) != 1:
        return GraphBatch(owners)
    return owners[0] if isinstance(owners[0], GraphBatch) else batch_of_one(owners[0])
