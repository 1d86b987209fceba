"""Graphs as an operator's argument.

An eager call passes a `CompiledBatch` as it is. Where a program is traced, that becomes tensors:
a band that tensor operations built gives its own, and any other graph gives a handle, so that it
is compiled when the operator runs and a new graph needs no new trace.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lattice._torch import has_modes
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch, as_graph_batch, compiled_of, serves_all
from lattice.graphs.core.handles import owners_of
from lattice.graphs.core.stand_ins import for_selection
from lattice.graphs.core.traced import handle_of, learned_mask, with_learned_mask
from lattice.graphs.graph import Graph, require_graph
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiled import CompiledBatch, compile_batch, compile_shared
from lattice.graphs.layouts.compiler import GraphTensors
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.listed import Listed
from lattice.graphs.layouts.sparse import Sparse
from lattice.semirings import Selective, Semiring

Graphs = Graph | GraphBatch | Sequence[Graph]
"""One graph for the whole batch, or one for each sequence."""


class PackedGraphs(NamedTuple):
    """Graphs as tensors: handles of `Graph`s or of a batch, or else a band's own tensors.

    The fields of the other kind are None. They are separate fields rather than one list, because
    `is_grads_batched` cannot run an operator that takes a list of tensors.
    """

    handles: torch.Tensor | None = None  # of one `CompiledBatch`, or of some `Graph`s
    learned: list[int] | None = None  # for each `Graph`, its `learned_mask`
    copies: int = 1  # how often `vmap` repeats the graphs of the handles
    num_states: torch.Tensor | None = None  # this and the rest are a band's `GraphTensors`
    start: torch.Tensor | None = None
    final: torch.Tensor | None = None
    label: torch.Tensor | None = None
    weight: torch.Tensor | None = None
    offsets: list[int] | None = None  # None for the dense layout, which has the other five too
    src: torch.Tensor | None = None  # `Listed` arcs have those five, and these two
    dst: torch.Tensor | None = None

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: each for name, each in self._asdict().items() if torch.is_tensor(each)}


OperatorGraphs = CompiledBatch | PackedGraphs


def read_graphs(graphs: Graphs, name: str, size: int, semiring: Semiring) -> Graphs:
    """Check that `graphs` suits a batch of `size`. Unless traced, a list comes back compiled."""
    if isinstance(graphs, Graph) or serves_all(graphs):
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
    if isinstance(graphs, Graph):
        if torch.compiler.is_compiling() or has_modes():  # A mode's tensors must not be cached.
            return PackedGraphs(handles=handle_of(graphs), learned=[learned_mask(graphs)])
        return compile_shared(_for_semiring(graphs, semiring))
    handles = [handle_of(graph) for graph in graphs]
    return PackedGraphs(
        handles=torch.stack(handles) if handles else torch.zeros(0, device="cpu"),
        learned=[learned_mask(graph) for graph in graphs],
    )


def pack(batch: CompiledBatch) -> PackedGraphs:
    """Return `batch` as tensors."""
    if batch.graphs is not None:
        if not torch.compiler.is_compiling() and len(batch.graphs) == 1:
            (graph,) = batch.graphs  # It outlives the batch that `compile_shared` made for a call.
            return PackedGraphs(handles=handle_of(graph), learned=[learned_mask(graph)])
        return PackedGraphs(handles=batch.handle())
    num_states, start, final, band = batch.tensors
    assert not isinstance(band, Sparse)
    return PackedGraphs(
        num_states=num_states,
        start=start,
        final=final,
        label=band.label,
        weight=band.weight,
        offsets=list(band.offsets) if isinstance(band, Band) else None,
        src=band.src if isinstance(band, Listed) else None,
        dst=band.dst if isinstance(band, Listed) else None,
    )


def unpack(graphs: OperatorGraphs, semiring: Semiring) -> CompiledBatch:
    """Return the batch, with its epsilons folded by `semiring`, but no learned weight filled in."""
    if isinstance(graphs, CompiledBatch):
        return graphs.for_semiring(semiring)
    if graphs.handles is None:
        given = graphs.tensors()
        if graphs.offsets is None:  # `vmap` may have repeated some of the tensors, but not all.
            size = max(map(len, given.values()))
            given = {name: each.expand(size, *each.shape[1:]) for name, each in given.items()}
            label, weight = given.pop("label"), given.pop("weight")
            arcs: Dense | Listed = Dense(label, weight)
            if "src" in given:
                arcs = Listed(given.pop("src")[:1], given.pop("dst")[:1], label, weight)
            return CompiledBatch(size, GraphTensors(**given, arcs=arcs))
        band = Band(tuple(graphs.offsets), given.pop("label"), given.pop("weight"))
        return CompiledBatch(len(given["num_states"]), GraphTensors(**given, arcs=band))
    owners = owners_of(graphs.handles)
    if graphs.learned is None:
        batch: CompiledBatch = owners[0]
        return batch.for_semiring(semiring).repeated(graphs.copies)
    pairs = zip(owners, graphs.learned, strict=True)
    listed = [_for_semiring(with_learned_mask(graph, mask), semiring) for graph, mask in pairs]
    batch = compile_shared(listed[0]) if len(listed) == 1 else compile_batch(listed * graphs.copies)
    return batch.for_semiring(semiring)


def _for_semiring(graph: Graph, semiring: Semiring) -> Graph:
    """Fold a best path's epsilons before compiling adds them up, since that sum may diverge."""
    return for_selection(graph, semiring) if isinstance(semiring, Selective) else graph
