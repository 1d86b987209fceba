"""The fused log-softmax-and-pick as an operator. `Pick` says what it computes."""

import math
from typing import Any, NamedTuple

import torch

from lattice._tensors import constant
from lattice.engine.backends import backend_for, kernels
from lattice.engine.operator import Gradients, operator
from lattice.kernels.interface import Pick

Tensor = torch.Tensor


class Picked(NamedTuple):
    """What is picked from [B, T, U, V] logits, in float64."""

    log_probs: Tensor  # laid out as `Pick` says
    gate: Tensor  # [B] zeros, or [B, 0] without a clamp: see `pick_log_probs`
    normalisers: Tensor  # [B, T, U, 2] each node's maximum and sum of exponentials; constants


def pick_log_probs(logits: Tensor, pick: Pick, clamp: float = -1.0) -> Picked:
    """Return some log-probabilities of each node, without storing the others.

    With `clamp > 0`, the gradient by a sequence's logits is clipped to `clamp` times its upstream
    gradient. The caller must then add `gate` to each sequence's result: that changes no value, and
    tells the backward pass what the upstream gradient is.
    """
    return _pick(logits, pick, clamp, backend_for(logits))


def _save_with_pick(ctx: Any, pick: Pick, *tensors: Tensor) -> None:
    ctx.save_for_backward(pick.columns, pick.lengths, pick.last_positions, *tensors)
    ctx.skew, ctx.normalise = pick.skew, pick.normalise


def _saved_with_pick(ctx: Any) -> tuple[Pick, list[Tensor]]:
    columns, lengths, last_positions, *tensors = ctx.saved_tensors
    return Pick(columns, lengths, last_positions, ctx.skew, ctx.normalise), tensors


def _empty_picks(logits: Tensor, pick: Pick, clamp: float, **_: object) -> Picked:
    gate = logits.shape[:1] if clamp > 0 else (logits.shape[0], 0)
    shapes = pick.picked_shape(logits), gate, (*logits.shape[:3], 2)
    return Picked(*(logits.new_empty(each, dtype=torch.float64) for each in shapes))


def _save(ctx: Any, result: Picked, logits: Tensor, pick: Pick, clamp: float, backend: str) -> None:
    ctx.clamp, ctx.backend = clamp, backend
    ctx.mark_non_differentiable(result.normalisers)
    _save_with_pick(ctx, pick, logits, result.normalisers)


def _backward(ctx: Any, by: Picked) -> Gradients:
    if 0 < ctx.clamp < math.inf:
        limit = by.gate.abs() * ctx.clamp
    else:
        limit = constant((math.inf,), torch.float64, by.log_probs.device).expand(
            by.log_probs.shape[0]
        )
    pick, (logits, normalisers) = _saved_with_pick(ctx)
    return {"logits": unpick(logits, by.log_probs, limit, normalisers, pick, ctx.backend)}


@operator(_empty_picks, _backward, _save)
def _pick(logits: Tensor, pick: Pick, clamp: float, backend: str) -> Picked:
    log_probs, normalisers = kernels(backend).pick(logits.detach(), pick)
    gate = log_probs.new_zeros(len(logits)) if clamp > 0 else log_probs.new_empty(len(logits), 0)
    return Picked(log_probs, gate, normalisers)


def _save_unpick(
    ctx: Any,
    _: Tensor,
    logits: Tensor,
    gradient: Tensor,
    limit: Tensor,
    normalisers: Tensor,
    pick: Pick,
    backend: str,
) -> None:
    _save_with_pick(ctx, pick, logits, gradient, limit, normalisers)


def _unpick_backward(ctx: Any, by_result: Tensor) -> Gradients:
    """A second derivative is rare enough to be left to autograd, on the reference's plain torch."""
    pick, (logits, gradient, limit, normalisers) = _saved_with_pick(ctx)

    def plainly(logits: Tensor, gradient: Tensor, limit: Tensor) -> Tensor:
        return kernels("reference").unpick(logits, pick, normalisers, gradient, limit)

    by_logits, by_gradient, by_limit = torch.func.vjp(plainly, logits, gradient, limit)[1](
        by_result
    )
    return {"logits": by_logits, "gradient": by_gradient, "limit": by_limit}


@operator(lambda logits, **_: logits.new_empty(logits.shape), _unpick_backward, _save_unpick)
def unpick(
    logits: Tensor, gradient: Tensor, limit: Tensor, normalisers: Tensor, pick: Pick, backend: str
) -> Tensor:
    """Return the gradient by the logits, given the `gradient` by their picks."""
    return kernels(backend).unpick(
        logits.detach(), pick, normalisers, gradient.detach(), limit.detach()
    )
