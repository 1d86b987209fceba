"""Alpha and beta at every step. Beta is the forward sweep over reversed graphs and scores."""

import math
from functools import partial

import torch
from torch import Tensor

from lattice._tensors import Cache, kept
from lattice.engine.call import Call, Query
from lattice.engine.operators.operator import operator
from lattice.engine.operators.refusal import refuse, save_shapes
from lattice.engine.prepared import Prepared
from lattice.engine.queries.epsilon_paths import stand_ins
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.layout import CompiledBatch, GraphTensors
from lattice.graphs.layouts.sparse import Sparse
from lattice.kernels.reference.formats import format_for
from lattice.kernels.reference.sweeps import betas as plain_betas


def alphas(query: Query, states: int) -> Tensor:
    """Return [B, T + 1, `states`]."""
    return _alphas(*query, states)


def betas(query: Query, states: int) -> Tensor:
    """Return [B, T + 1, `states`]."""
    return _betas(*query, states)


def _empty(scores: Tensor, weights: Tensor | None, call: Call, states: int) -> Tensor:
    return scores.new_empty(scores.shape[0], scores.shape[1] + 1, states, dtype=torch.float64)


@operator(_empty, partial(refuse, what="derivative of forward_scores"), save_shapes)
def _alphas(scores: Tensor, weights: Tensor | None, call: Call, states: int) -> Tensor:
    if states == 0:
        return _empty(scores, weights, call, states)
    prepared = Prepared(scores, weights, call)
    return _without_hubs(prepared.sweeps.alphas(prepared.sweep), prepared, states, False)


@operator(_empty, partial(refuse, what="derivative of backward_scores"), save_shapes)
def _betas(scores: Tensor, weights: Tensor | None, call: Call, states: int) -> Tensor:
    if states == 0:
        return _empty(scores, weights, call, states)
    folding = call.semiring.folding._replace(every_state=True)
    prepared = Prepared(scores, weights, call, folding=folding, layouts=(Band, Sparse))
    sweep, (num_states, start, final, arcs) = prepared.sweep, prepared.tensors
    if call.semiring.leak:
        # The kernels add up a row, and spread that by the leak's distribution. Beta needs the
        # opposite: to weigh a row by the distribution, and spread that evenly.
        return _without_hubs(plain_betas(sweep), prepared, states, True)
    turned, cache = kept(sweep.graphs.arcs_cache, "reversed", lambda: (arcs.reversed(), Cache()))
    tensors = GraphTensors(num_states, final, start, turned)
    graphs = CompiledBatch(tensors, sweep.graphs.most_labels, None, {}, cache)
    lengths = sweep.lengths.clamp(0, scores.shape[1])
    sweep = sweep._replace(
        scores=_flipped(scores, lengths), graphs=graphs, start=final, final=start
    )
    return _without_hubs(
        _flipped(prepared.sweeps.alphas(sweep), lengths + 1), prepared, states, True
    )


def _without_hubs(rows: Tensor, prepared: Prepared, states: int, are_betas: bool) -> Tensor:
    """Return the first `states` of `rows`. A state's beta gains those of the hubs it enters."""
    numbers = format_for(prepared.call.semiring)
    for at, graph in stand_ins(prepared).items():
        if graph.folded.entries is not None:
            size = len(graph.unfolded.start)
            if are_betas:  # On the host, where sums have a fixed order.
                owner, place, weight = map(torch.from_numpy, graph.folded.entries[:3])
                terms = numbers.times(rows[at].cpu()[:, place], weight)
                rows[at, :, :size] = numbers.plus_by(terms, owner.expand_as(terms), size)
            rows[at, :, size:] = -math.inf
    return rows[:, :, :states].contiguous()


def _flipped(rows: Tensor, lengths: Tensor) -> Tensor:
    """Reverse the first `lengths` [B] of each sequence's `rows` [B, R, N]. Padding stays."""
    size, count, _ = rows.shape
    step, end = torch.arange(count, device=rows.device), lengths[:, None]
    source = torch.where(step < end, end - 1 - step, step)
    source = source + count * torch.arange(size, device=rows.device)[:, None]
    return rows.flatten(0, 1).index_select(0, source.flatten()).view(rows.shape)
