"""From what a sweep found for each sequence to the gradients by its arguments."""

import math
from typing import Any, NamedTuple

import torch

from lattice._torch import (
    has_batched_gradient,
    has_saved_tensor_hooks,
    is_plain,
    is_transformed,
    retains_graph,
)
from lattice.engine.backends import fusing_kernels, kernels
from lattice.engine.call import Call
from lattice.engine.checkpoints import chosen_budget
from lattice.engine.logits import minus_softmax
from lattice.engine.operator import Gradients, needs_gradient_by, operator
from lattice.engine.packing import PackedGraphs
from lattice.engine.sweeper import Totals
from lattice.graphs.core.handles import owners_if_known
from lattice.kernels.interface import GradientShape

Tensor = torch.Tensor

_WORTH_OVERWRITING = 2**17
"""The fewest posteriors for which scaling them in place beats writing a new tensor."""


class SavedSweep(NamedTuple):
    """What a backward pass has: the operator's arguments, and the derivatives in `Totals`."""

    scores: Tensor
    learned: Tensor | None
    values: Tensor
    columns: Tensor
    counts: Tensor
    normalisers: Tensor
    call: Call


def save_sweep(
    ctx: Any,
    result: Totals,
    scores: Tensor,
    learned: Tensor | None,
    call: Call,
    counts: bool,
    hidden: bool = False,
    **_: object,
) -> None:
    """Keep what `gradients` needs, and what it takes to sweep again for a second derivative."""
    tensors = [scores, learned, result.values, result.columns, result.counts, result.normalisers]
    ctx.mark_non_differentiable(result.normalisers)
    ctx.call = call
    ctx.has_saved_call = is_transformed() and isinstance(call.graphs, PackedGraphs)
    if isinstance(call.graphs, PackedGraphs):
        if call.graphs.handles is not None:  # A handle does not keep its graph alive.
            ctx.owners = owners_if_known(call.graphs.handles)
        if ctx.has_saved_call:  # Only what is saved outlives a transform such as vmap.
            tensors += [call.lengths, *call.graphs.tensors().values()]
    ctx.save_for_backward(*tensors)
    # A hook may keep what it is given, so the posteriors are then not ours to overwrite.
    ctx.counts, ctx.owns_values = counts, hidden and not has_saved_tensor_hooks()
    time_major = bool(scores.stride(0) < scores.stride(1))
    ctx.gradient_shape = GradientShape(list(scores.shape), result.values.dtype, time_major)
    ctx.budget = chosen_budget()  # On a GPU, the backward pass runs in another thread.


def saved_sweep(ctx: Any) -> SavedSweep:
    """Return what `save_sweep` kept."""
    scores, learned, values, columns, counts, normalisers, *of_call = ctx.saved_tensors
    call = ctx.call
    if ctx.has_saved_call:
        lengths, *graphs = of_call
        named = dict(zip(call.graphs.tensors(), graphs, strict=True))
        call = call._replace(lengths=lengths, graphs=call.graphs._replace(**named))
    return SavedSweep(scores, learned, values, columns, counts, normalisers, call)


def gradients(ctx: Any, sweep: SavedSweep, upstream: Tensor) -> Gradients:
    """Return those by the scores and by the learned weights, given [B] `upstream`."""
    found: Gradients = {}
    if needs_gradient_by(ctx, "scores"):
        found["scores"] = (_by_logits if sweep.call.normalise else _by_scores)(ctx, sweep, upstream)
    if sweep.learned is not None and needs_gradient_by(ctx, "learned"):
        found["learned"] = _by_learned(sweep.counts, upstream, sweep.learned.shape[0] == 1)
    return found


def _by_learned(counts: Tensor, upstream: Tensor, is_shared: bool) -> Tensor:
    """Return the [B, L] counts times `upstream`, added up if the weights are shared."""
    is_traced = torch.compiler.is_compiling() or is_transformed() or not is_plain(upstream)
    is_readable = upstream.is_cpu and not (is_traced or has_batched_gradient([upstream]))
    if is_readable and upstream.all():  # There is nothing to mask, so one pass will do.
        return upstream[None] @ counts if is_shared else upstream[:, None] * counts
    is_unused_nan = (upstream == 0)[:, None] & counts.isnan()
    by_learned = upstream[:, None] * torch.where(is_unused_nan, 0.0, counts)
    return by_learned.sum(0, keepdim=True) if is_shared else by_learned


def _by_scores(ctx: Any, sweep: SavedSweep, upstream: Tensor) -> Tensor:
    values, shape = sweep.values, ctx.gradient_shape
    is_alike = not shape.time_major and list(values.shape) == shape.sizes
    if not (is_alike and _may_overwrite(ctx, values, upstream)):
        return spread(ctx, values, sweep.columns, upstream)
    values = values.detach()
    if (upstream != 1).any():
        values.mul_(upstream.to(values.dtype)[:, None, None])
        values.index_fill_(0, (upstream == 0).nonzero().flatten(), 0)
    return values


def _by_logits(ctx: Any, sweep: SavedSweep, upstream: Tensor) -> Tensor:
    """Return the posteriors less the softmax: in one pass, unless autograd records it."""
    logits, values, call = sweep.scores, sweep.values, sweep.call
    if torch.is_grad_enabled() or fusing_kernels(call.backend) is None:
        factors = torch.where(values.detach().sum(2) == 0, 0.0, upstream[:, None])
        softmax = minus_softmax(call.backend, logits, call.lengths, sweep.normalisers, factors)
        return (spread(ctx, values, sweep.columns, upstream) + softmax).to(logits.dtype)
    shape = ctx.gradient_shape._replace(dtype=logits.dtype)
    overwrite = _may_overwrite(ctx, values, upstream)
    return _spread_less_softmax(
        logits, sweep.normalisers, values, sweep.columns, upstream, shape, overwrite, call.backend
    )


@operator(lambda logits, shape, **_: shape.empty(logits))
def _spread_less_softmax(
    logits: Tensor,
    normalisers: Tensor,
    values: Tensor,
    columns: Tensor,
    upstream: Tensor,
    shape: GradientShape,
    overwrite: bool,
    backend: str,
) -> Tensor:
    fusing = fusing_kernels(backend)
    assert fusing is not None
    return fusing.spread_less_softmax(
        logits, normalisers, values, columns, upstream, shape, overwrite
    )


def _may_overwrite(ctx: Any, values: Tensor, upstream: Tensor) -> bool:
    """Whether the gradient can take the place of `values`, which saves touching fresh memory."""
    return (
        ctx.owns_values
        and is_plain(values)
        and values.is_cpu
        and math.prod(ctx.gradient_shape.sizes) >= _WORTH_OVERWRITING
        and not (torch.is_grad_enabled() or retains_graph())
        and not (is_transformed() or has_batched_gradient([upstream]))
    )


def spread(ctx: Any, values: Tensor, columns: Tensor, upstream: Tensor) -> Tensor:
    """Return `values` times `upstream`, each in its own column of a tensor like the scores."""
    return _spread(values, upstream, columns, ctx.gradient_shape, ctx.call.backend)


def _spread_backward(ctx: Any, by_result: Tensor) -> Gradients:
    values, upstream, columns = ctx.saved_tensors
    if columns.shape[1] > 0:
        chosen = columns[:, None].expand(values.shape)
        by_result = torch.where(chosen < 0, 0.0, by_result.gather(2, chosen.clamp(min=0)))
    is_void = (values == 0) & ~by_result.isfinite()  # Zero times infinity counts as 0.
    return {
        "values": (by_result * upstream[:, None, None]).to(values.dtype),
        "upstream": (by_result.masked_fill(is_void, 0).double() * values).sum((1, 2)),
    }


def _save_spread(
    ctx: Any, _: Tensor, values: Tensor, upstream: Tensor, columns: Tensor, **__: object
) -> None:
    ctx.save_for_backward(values, upstream, columns)


@operator(lambda values, shape, **_: shape.empty(values), _spread_backward, _save_spread)
def _spread(
    values: Tensor, upstream: Tensor, columns: Tensor, shape: GradientShape, backend: str
) -> Tensor:
    return kernels(backend).spread(values.detach(), columns, upstream.detach(), shape)
