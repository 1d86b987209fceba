"""The fused log-softmax-and-pick as an operator."""

import math
from typing import Any

import torch

from lattice.engine.backends import backend_for, kernels
from lattice.engine.library import operator
from lattice.kernels.interface import Pick

Tensor = torch.Tensor


def pick_log_probs(job: Pick, clamp: float = -1.0) -> tuple[Tensor, Tensor, Tensor]:
    """Return the picks that `Pick` describes, [B] zeros (the gate), and each row's maximum.

    With `clamp > 0`, add the gate to each sequence's result. Its gradient is then that sequence's
    upstream gradient, and the gradient by the logits is clipped to `clamp` times that.
    """
    picked, gate, normalisers = _pick(*job, clamp, backend_for(job.logits))
    return picked, gate, normalisers[..., 0]


def _empty_picks(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    job = Pick(*arguments[:6])
    shapes = job.picked_shape(), job.logits.shape[:1], (*job.logits.shape[:3], 2)
    picked, gate, normalisers = (job.logits.new_empty(each, dtype=torch.float64) for each in shapes)
    return picked, gate, normalisers


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.skew, ctx.normalise, ctx.clamp, ctx.backend = inputs[4:]
    ctx.mark_non_differentiable(output[2])
    ctx.save_for_backward(*inputs[:4], output[2])


def _backward(ctx: Any, by_pick: Tensor, by_gate: Tensor, _: Any) -> Tensor:
    if 0 < ctx.clamp < math.inf:
        limit = by_gate.abs() * ctx.clamp
    else:
        limit = by_pick.new_full(by_pick.shape[:1], math.inf)
    logits, columns, lengths, last_rows, normalisers = ctx.saved_tensors
    return _unpick(
        logits,
        columns,
        lengths,
        last_rows,
        normalisers,
        by_pick,
        limit,
        ctx.skew,
        ctx.normalise,
        ctx.backend,
    )


@operator(_empty_picks, _backward, _save)
def _pick(
    logits: Tensor,
    columns: Tensor,
    lengths: Tensor,
    last_rows: Tensor,
    skew: bool,
    normalise: bool,
    clamp: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    job = Pick(logits.detach(), columns, lengths, last_rows, skew, normalise)
    picked, normalisers = kernels(backend).pick(job)
    return picked, picked.new_zeros(len(picked)), normalisers


def _save_unpick(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.skew, ctx.normalise = inputs[7:9]


def _unpick_backward(ctx: Any, by_result: Tensor) -> tuple[Tensor | None, ...]:
    """A second derivative is rare enough to be left to autograd, on the reference's plain torch."""
    logits, columns, lengths, last_rows, normalisers, gradient, limit = ctx.saved_tensors

    def unpick(logits: Tensor, gradient: Tensor, limit: Tensor) -> Tensor:
        job = Pick(logits, columns, lengths, last_rows, ctx.skew, ctx.normalise)
        return kernels("reference").unpick(job, normalisers, gradient, limit)

    by_logits, by_gradient, by_limit = torch.func.vjp(unpick, logits, gradient, limit)[1](by_result)
    return by_logits, None, None, None, None, by_gradient, by_limit


@operator(lambda logits, *_: logits.new_empty(logits.shape), _unpick_backward, _save_unpick)
def _unpick(
    logits: Tensor,
    columns: Tensor,
    lengths: Tensor,
    last_rows: Tensor,
    normalisers: Tensor,
    gradient: Tensor,
    limit: Tensor,
    skew: bool,
    normalise: bool,
    backend: str,
) -> Tensor:
    job = Pick(logits.detach(), columns, lengths, last_rows, skew, normalise)
    return kernels(backend).unpick(job, normalisers, gradient.detach(), limit.detach())
