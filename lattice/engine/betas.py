"""Beta as an operator: the forward sweep over reversed graphs and reversed scores."""

from functools import partial

import torch

from lattice.engine.backends import kernels
from lattice.engine.call import Call, Query
from lattice.engine.operator import operator
from lattice.engine.packing import unpack
from lattice.engine.refusal import refuse, save_shapes
from lattice.engine.sweeper import Sweeper
from lattice.engine.sweeps import empty_rows
from lattice.graphs.layouts.reversal import reversed_batch
from lattice.kernels.reference.sweeps import betas as plain_betas

Tensor = torch.Tensor


def betas(query: Query) -> Tensor:
    """Return [B, T + 1, S]."""
    return _betas(query.scores, query.learned, query.call, query.most_states)


@operator(empty_rows, partial(refuse, what="derivative of backward_scores"), save_shapes)
def _betas(scores: Tensor, learned: Tensor | None, call: Call, states: int) -> Tensor:
    if len(scores) == 0 or states == 0:
        return empty_rows(scores, states)
    graphs = unpack(call.graphs, call.semiring).without_hubs(call.semiring)
    sweep = Sweeper(scores, learned, call._replace(graphs=graphs)).sweep
    if call.semiring.leak:  # Turned around, the leak is of a kind that no forward sweep has.
        return plain_betas(sweep)
    lengths = sweep.lengths.clamp(0, scores.shape[1])
    turned = sweep._replace(
        scores=_flipped(sweep.scores, lengths),
        graphs=reversed_batch(sweep.graphs),
        start=sweep.final,
        final=sweep.start,
    )
    return _flipped(kernels(call.backend).alphas(turned), lengths + 1)


def _flipped(rows: Tensor, lengths: Tensor) -> Tensor:
    """Reverse the first `lengths` [B] of each sequence's `rows` [B, R, N]. Padding stays."""
    size, count, _ = rows.shape
    step, end = torch.arange(count, device=rows.device), lengths[:, None]
    source = torch.where(step < end, end - 1 - step, step)
    source = source + count * torch.arange(size, device=rows.device)[:, None]
    return rows.flatten(0, 1).index_select(0, source.flatten()).view(rows.shape)
