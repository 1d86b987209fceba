"""The arcs into each state, in the order that breaks ties: what tracing a best path back reads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from lattice._tensors import for_stream, moved
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.listed import Listed
from lattice.graphs.layouts.sparse import stack


class Incoming(NamedTuple):
    """The arcs into state s of graph g are at `first[g, s]` up to `first[g, s + 1]`.

    All are contiguous. An impossible arc has the weight `-inf`, and every `src` is a state.
    """

    first: torch.Tensor  # [G, S + 1] int64
    src: torch.Tensor  # [G, A] int64
    dst: torch.Tensor  # [G, A] int64
    label: torch.Tensor  # [G, A] int64
    number: torch.Tensor  # [G, A] int64: in the graph's own list of arcs, or its slot
    weight: torch.Tensor  # [G, A] float64


def incoming_arcs(batch: CompiledBatch, device: torch.device) -> Incoming:
    """Return the arcs of graphs without epsilons. Learned weights are not filled in."""
    if batch.graphs is None:
        batch = batch.to(device)
        arcs = batch.tensors.arcs
        if isinstance(arcs, Listed):
            return _of_list(arcs, batch.most_states)
        return _of_matrix(arcs) if isinstance(arcs, Dense) else _of_band(batch)
    kept: dict[int, Incoming] = batch.remember_for_arcs((Incoming, device), dict)
    return for_stream(kept, device, lambda: _of_graphs(batch, device))


def _of_band(batch: CompiledBatch) -> Incoming:
    band = batch.tensors.arcs
    assert isinstance(band, Band)
    src, dst, label, weight = batch.arc_list()
    slot = torch.arange(src.shape[1] + 1, device=src.device).expand(len(src), -1).contiguous()
    first, number = slot[:, :: len(band.offsets)], slot[:, :-1]
    return Incoming(*(part.contiguous() for part in (first, src, dst, label, number, weight)))


def _of_matrix(dense: Dense) -> Incoming:
    (count, states, entered), device = dense.weight.shape, dense.weight.device
    state = torch.arange(states + 1, device=device)
    src, dst = state[:states], state[:entered, None]
    parts = src, dst, dense.label[:, :, None], src * entered + dst, dense.weight.mT
    by_arc = [part.contiguous().flatten(1) for part in torch.broadcast_tensors(*parts)]
    return Incoming((state.clamp(max=entered) * states).repeat(count, 1), *by_arc)


def _of_list(arcs: Listed, states: int) -> Incoming:
    (size, count), device = arcs.weight.shape, arcs.weight.device
    dst, order = arcs.dst[0].sort(stable=True)
    first = moved(torch.searchsorted(dst, torch.arange(states + 1, device="cpu")), device)
    order = moved(order, device)
    src, dst, label, weight = (part[:, order] for part in arcs.arc_list())
    parts = src, dst, label, order.expand(size, -1), weight.detach()
    # Without any arc, there must still be a column to read.
    padded = (pad(part, (0, int(count == 0))).contiguous() for part in parts)
    return Incoming(first.repeat(size, 1), *padded)


def _of_graphs(batch: CompiledBatch, device: torch.device) -> Incoming:
    by_graph = [_sorted(graph, batch.tensors.start.shape[1]) for graph in batch.distinct_graphs()]
    parts = map(stack, zip(*by_graph, strict=True), (0, 0, 0, -1, -1, -np.inf))
    return Incoming(*(moved(part, device) for part in parts))


def _sorted(graph: Graph, states: int) -> Iterator[NDArray[Any]]:
    """Yield the fields of `Incoming`, one at a time so that they are not all held twice."""
    arcs = graph._given
    if _sorted not in graph._of_structure:
        graph._of_structure[_sorted] = np.argsort(arcs.dst, kind="stable")
    order = graph._of_structure[_sorted]
    yield np.concatenate([[0], np.bincount(arcs.dst, minlength=states).cumsum()])
    for field in arcs.src, arcs.dst, arcs.label:
        yield field[order]
    yield order
    yield arcs.weight[order]
