"""Totals and posteriors, and the losses that are made of totals."""

import math
from typing import Any

import torch
from torch import Tensor

from lattice._torch import has_saved_tensor_hooks, is_eager, is_transformed, retains_graph
from lattice.engine.call import Call, Query, needs_gradient, pinned_kernels, posteriors_width
from lattice.engine.gradients import SavedSweep, gradients, save_sweep, saved_sweep, weighted_counts
from lattice.engine.operators.operator import Gradients, operator
from lattice.engine.operators.refusal import refuse, save_shapes
from lattice.engine.prepared import Prepared, Totals, empty_totals
from lattice.engine.queries.expectations import second_derivatives
from lattice.kernels.interface.jobs import NO_REDUCTION, Reduction
from lattice.kernels.interface.sweeps import Upstream

_MOST_COUNTS = 2**20
"""How many `_by_shared_weights` holds at a time."""


def totals(
    query: Query,
    reduction: Reduction = NO_REDUCTION,
    offsets: Tensor | None = None,
    with_posteriors: bool = False,
    tags: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """Return the [B] float64 totals or their loss, and the [B, T, C] posteriors if they are wanted.

    Both are differentiable. Where a gradient may be wanted, both sweeps run at once. `offsets` [B]
    are added to the totals. On a `markov_chain`, the score of the path `tags` [B, T] is subtracted.
    """
    scores, weights, call = query
    if reduction.kind and (is_transformed() or scores.shape[0] == 0):
        # `vmap` joins its batches into one, so their sums must be taken outside the operator.
        total, posteriors = totals(query, NO_REDUCTION, offsets, with_posteriors, tags)
        total = total if tags is None else total.masked_fill(total == math.inf, math.inf)
        return reduction.loss(total), posteriors
    counts = weights is not None and needs_gradient(weights)
    if with_posteriors:
        width = scores.shape[2]
    else:
        width = posteriors_width(query) if counts or needs_gradient(scores) else 0
    if counts and _are_counts_too_many(scores, weights, call.graphs):
        # The backward pass reads the lengths again, and by then the caller may have changed them.
        counts, call = False, call._replace(lengths=call.lengths.clone())
        tags = None if tags is None else tags.clone()
    options = reduction, width, counts, not with_posteriors
    return _totals(scores, weights, offsets, tags, call, *options)[:2]


def _are_counts_too_many(scores: Tensor, weights: Any, batch: Any) -> bool:
    """Whether a shared graph's counts for every sequence would far outweigh all rows of alpha.

    The backward pass then counts a few sequences at a time, and adds them up as it goes.
    """
    if not is_eager(scores, weights) or weights.numel() * scores.shape[0] <= 4 * _MOST_COUNTS:
        return False
    rows = [
        len(each) for each in (weights, batch.structure.graphs, *batch[1:3]) if each is not None
    ]
    cells: int = scores.shape[1] * batch.structure.most_states
    return max(rows) == 1 and 8 * cells < len(weights[0])


def _by_shared_weights(saved: SavedSweep, upstream: Tensor, tags: Tensor | None) -> Tensor:
    weights: Any = saved.weights
    by_weights, span = torch.zeros_like(weights), max(_MOST_COUNTS // weights.numel(), 1)
    for first in range(0, len(upstream), span):
        part, options = slice(first, first + span), (saved.values.shape[2], True, False)
        call = saved.call._replace(lengths=saved.call.lengths[part])
        given = saved.scores[part], weights, None, None if tags is None else tags[part]
        counts: Any = _totals(*given, call, NO_REDUCTION, *options)[2]
        by_weights = by_weights + weighted_counts(counts, upstream[part], is_shared=True)
    return by_weights


def _empty(scores: Tensor, weights: Tensor | None, *given: Any) -> Totals:
    _, _, call, reduction, *sizes = given
    found = empty_totals(scores, weights, call, *sizes[:2])
    if not reduction.kind:
        return found
    shape = found.total.shape if reduction.kind == "none" else ()
    return found._replace(total=scores.new_empty(shape, dtype=reduction.dtype), factors=found.total)


def _save(ctx: Any, result: Totals, scores: Tensor, weights: Tensor | None, *given: Any) -> None:
    ctx.has_posteriors = result.values is not None
    if ctx.has_posteriors:
        save_sweep(ctx, result, scores, weights, given[2], given[-1])
        ctx.tags = given[1] if result.counts is None else None
    else:
        save_shapes(ctx, None, scores, weights, given[0])


def _backward(ctx: Any, by_total: Any, by_values: Any, by_counts: Any) -> Gradients:
    """The gradient by the total is saved. One by the posteriors or counts needs another sweep."""
    if not ctx.has_posteriors:
        return refuse(ctx, by_total, what="posteriors saved for this total")
    is_first_order = by_values is None and by_counts is None
    is_read_again = not is_first_order or (ctx.call.normalise and torch.is_grad_enabled())
    saved = saved_sweep(ctx, to_sweep_again=is_read_again)
    first: Any = (None, None, None)
    if by_total is not None:
        upstream = Upstream(by_total, saved.factors)
        by_scores, by_weights = gradients(ctx, saved, upstream)
        if by_weights is None and ctx.needs_input_grad[1]:
            by_weights = _by_shared_weights(saved, upstream.whole(), ctx.tags)
        first = by_scores, by_weights, upstream.whole() if ctx.needs_input_grad[2] else None
    if is_first_order:
        return tuple(first)
    counts = saved.counts is not None or ctx.needs_input_grad[1]
    second = gradients(ctx, *second_derivatives(saved, by_values, by_counts, counts))
    return (*[b if a is None else a + b for a, b in zip(first, second, strict=False)], first[2])


@operator(_empty, _backward, _save, outputs=3)
def _totals(
    scores: Tensor,
    weights: Tensor | None,
    offsets: Tensor | None,
    tags: Tensor | None,
    call: Call,
    reduction: Reduction,
    width: int,
    counts: bool,
    hidden: bool,
) -> Totals:
    """If the posteriors are `hidden` from the caller, the backward pass may overwrite them."""
    prepared = Prepared(scores, weights, call, counts)
    # A tracer takes each result for a new tensor of exactly the shape that `_empty` gives.
    hidden = hidden and prepared.batch is call.graphs
    return prepared.totals(width, hidden, offsets, reduction, tags=tags)


class Shortcut(torch.autograd.Function):
    """Stands for `slow(*inputs)`, given as `known`: its result, and perhaps [B] totals' gradients.
    `quick(upstream, *inputs)` may give the gradients instead. All other derivatives run `slow`."""

    @staticmethod
    def forward(ctx: Any, slow: Any, quick: Any, known: Any, *inputs: Tensor) -> Any:
        ctx.save_for_backward(*inputs, *known[1:])
        ctx.slow, ctx.count, ctx.kernels = slow, len(inputs), pinned_kernels(inputs[0])
        ctx.quick, ctx.is_owner = quick, not has_saved_tensor_hooks()  # Hooks may keep tensors.
        return known[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        saved, is_recorded = ctx.saved_tensors, torch.is_grad_enabled()
        if ctx.quick and not is_recorded and is_eager(upstream):
            return None, None, None, *ctx.quick(upstream, *saved)
        if is_recorded or len(saved) == ctx.count:
            with ctx.kernels(), torch.enable_grad():  # As views, no input depends on another.
                own = [each.view_as(each).requires_grad_() for each in saved[: ctx.count]]
                found = torch.autograd.grad(ctx.slow(*own), own, upstream, create_graph=is_recorded)
            return None, None, None, *found
        shares, is_free = [], ctx.is_owner and is_eager(upstream) and not retains_graph()
        for each in saved[ctx.count :]:
            factors = upstream.to(each.dtype).view(-1, *[1] * (each.dim() - 1))
            scaled = each.mul_(factors) if is_free else each * factors
            shares.append(scaled if is_free and factors.all() else scaled.where(factors != 0, 0))
        return None, None, None, *shares
