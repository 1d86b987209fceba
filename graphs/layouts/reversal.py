"""Turning a compiled batch's arcs around. Its forward sweep is then the original's backward one."""

from collections.abc import Hashable
from typing import Any

import torch

from lattice._tensors import constant, for_stream
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.compiler import GraphTensors
from lattice.graphs.layouts.sparse import Sparse


def reversed_batch(batch: CompiledBatch) -> CompiledBatch:
    """Return the same paths, read from their ends. Only sweeps may use it: `graphs` do not turn."""
    batch = batch.as_sparse()
    num_states, start, final, own = batch.tensors
    assert isinstance(own, (Band, Sparse))
    arcs, memo = for_stream(
        batch.remember_for_arcs(reversed_batch, dict),
        batch.device,
        lambda: (_reversed(own), dict[Hashable, Any]()),
    )
    tensors = GraphTensors(num_states, final, start, arcs)
    most_labels = batch.most_labels()
    return CompiledBatch(batch.size, tensors, batch.graphs, arcs_memo=memo, most_labels=most_labels)


def _reversed(arcs: Band | Sparse) -> Band | Sparse:
    """The arcs out of a state have different labels, so the result's labels go by arc."""
    if isinstance(arcs, Sparse):
        return Sparse(arcs.outgoing, arcs.incoming, None)
    states, device = arcs.weight.shape[1], arcs.weight.device
    dst = torch.arange(states, device=device)[:, None] + constant(arcs.offsets, torch.int64, device)
    dst = dst.clamp(0, states - 1)  # [S, K]: a slot whose other end is no state is empty anyway.
    turned = arcs.by_arc().map(lambda part: part.gather(1, dst.expand_as(part)).flip(2))
    return turned._replace(offsets=tuple(-offset for offset in reversed(arcs.offsets)))
