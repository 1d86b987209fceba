"""Graphs as an operator's argument.

An eager call passes a `CompiledBatch` as it is. Where a program is traced, that becomes tensors:
a band that tensor operations built gives its own, and any other graph gives a handle, so that it
is compiled when the operator runs and a new graph needs no new trace.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch, as_graph_batch, compiled_of
from lattice.graphs.core.handles import owner_of
from lattice.graphs.core.stand_ins import for_selection
from lattice.graphs.graph import Graph, handle_of, require_graph
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiled import CompiledBatch, compile_batch, compile_shared
from lattice.graphs.layouts.compiler import GraphTensors
from lattice.semirings import Selective, Semiring

Graphs = Graph | GraphBatch | Sequence[Graph]
"""One graph for the whole batch, or one for each sequence."""


class PackedGraphs(NamedTuple):
    """A band's tensors and offsets, or else the handles of one batch or of some graphs."""

    tensors: list[torch.Tensor]
    offsets: list[int] | None  # None for handles


OperatorGraphs = CompiledBatch | PackedGraphs


def read_graphs(graphs: Graphs, name: str, size: int, semiring: Semiring) -> Graphs:
    """Check that `graphs` suits a batch of `size`. Unless traced, a list comes back compiled."""
    if isinstance(graphs, Graph):
        return graphs
    if not isinstance(graphs, (GraphBatch, list, tuple)):
        raise InputError(
            f"{name} must be a Graph, a list of Graphs or a GraphBatch, "
            f"but is {type(graphs).__name__}"
        )
    if len(graphs) != size:
        raise InputError(f"{name} has {len(graphs)} graphs, but the batch has {size} sequences")
    if isinstance(graphs, GraphBatch):
        return graphs
    for at, graph in enumerate(graphs):
        require_graph(graph, f"{name}[{at}]")
    if torch.compiler.is_compiling():
        return graphs
    return as_graph_batch(compile_batch([_for_semiring(graph, semiring) for graph in graphs]))


def for_operator(graphs: Graphs, semiring: Semiring) -> OperatorGraphs:
    """Return what `read_graphs` gave as an operator's argument."""
    if isinstance(graphs, GraphBatch):
        return compiled_of(graphs)
    if isinstance(graphs, Graph) and not torch.compiler.is_compiling():
        return compile_shared(_for_semiring(graphs, semiring))
    listed = [graphs] if isinstance(graphs, Graph) else graphs
    return PackedGraphs([handle_of(graph) for graph in listed], None)


def pack(batch: CompiledBatch) -> PackedGraphs:
    """Return `batch` as tensors."""
    if batch.handle is not None:
        return PackedGraphs([batch.handle], None)
    num_states, start, final, band = batch.tensors
    assert isinstance(band, Band)
    return PackedGraphs([num_states, start, final, band.label, band.weight], list(band.offsets))


def unpack(graphs: OperatorGraphs, semiring: Semiring) -> CompiledBatch:
    """Return the batch, with its epsilons folded by `semiring`, but no learned weight filled in."""
    if isinstance(graphs, CompiledBatch):
        return graphs.for_semiring(semiring)
    if graphs.offsets is not None:
        num_states, start, final, label, weight = graphs.tensors
        band = Band(tuple(graphs.offsets), label, weight)
        return CompiledBatch(len(num_states), GraphTensors(num_states, start, final, band))
    owners = owners_of(graphs)
    if owners and isinstance(owners[0], CompiledBatch):
        return owners[0].for_semiring(semiring)
    listed = [_for_semiring(graph, semiring) for graph in owners]
    return compile_shared(listed[0]) if len(listed) == 1 else compile_batch(listed)


def owners_of(graphs: PackedGraphs) -> list[Any]:
    """Return the objects that the handles stand for. A handle does not keep its object alive."""
    return [owner_of(handle) for handle in graphs.tensors] if graphs.offsets is None else []


def _for_semiring(graph: Graph, semiring: Semiring) -> Graph:
    """Fold a best path's epsilons before compiling adds them up, since that sum may diverge."""
    return for_selection(graph, semiring) if isinstance(semiring, Selective) else graph
