"""The fused log-softmax-and-pick as an operator. `Pick` says what it computes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice.engine.backends import kernels
from lattice.engine.call import backend_for
from lattice.engine.operators.operator import Gradients, operator
from lattice.kernels.interface.sweeps import Pick


class _Picked(NamedTuple):
    log_probs: Tensor  # float64
    gate: Tensor | None  # [B] float64 zeros
    normalisers: Tensor  # [B, T, U, 2] each node's maximum and sum of exponentials


def pick_log_probs(logits: Tensor, pick: Pick, clamp: float = -1.0) -> tuple[Tensor, Tensor | None]:
    """Return some log-probabilities of each node, laid out as `pick` says, and a gate.

    With `clamp > 0`, the gradient by a sequence's logits is clipped to `clamp` times its upstream
    gradient. The caller must then add the gate to each sequence's total: that changes no value, and
    tells the backward pass what the upstream gradient is.
    """
    return _pick(logits, pick, clamp if clamp < math.inf else -1.0, backend_for(logits))[:2]


def _empty(logits: Tensor, pick: Pick, clamp: float, _: str) -> _Picked:
    log_probs = logits.new_empty(pick.picked_shape(logits), dtype=torch.float64)
    gate = log_probs.new_empty(logits.shape[0]) if clamp > 0 else None
    return _Picked(log_probs, gate, log_probs.new_empty(*logits.shape[:3], 2))


def _save(ctx: Any, result: _Picked, logits: Tensor, pick: Pick, *options: Any) -> None:
    ctx.save_for_backward(logits, result.normalisers, *pick[:3], pick.firsts)
    ctx.options = pick[3:-1], *options


def _restored(tensors: list[Any], flags: tuple[Any, ...]) -> Pick:
    return Pick._make([*tensors[:3], *flags, tensors[3]])


def _backward(ctx: Any, by_log_probs: Tensor, by_gate: Any) -> Gradients:
    (logits, normalisers, *tensors), (flags, clamp, backend) = ctx.saved_tensors, ctx.options
    limit = by_gate.abs() * clamp if clamp > 0 else None
    return (unpick(logits, by_log_probs, limit, normalisers, _restored(tensors, flags), backend),)


@operator(_empty, _backward, _save, outputs=2)
def _pick(logits: Tensor, pick: Pick, clamp: float, backend: str) -> _Picked:
    gate = logits.new_zeros(len(logits), dtype=torch.float64) if clamp > 0 else None
    log_probs, normalisers = kernels(backend).pick(logits, pick)
    return _Picked(log_probs, gate, normalisers)


def _save_unpick(ctx: Any, _: Tensor, *arguments: Any) -> None:
    *tensors, pick, _backend = arguments
    ctx.save_for_backward(*tensors, *pick[:3], pick.firsts)
    ctx.flags = pick[3:-1]


def _unpick_backward(ctx: Any, by_result: Tensor) -> Gradients:
    """A second derivative is rare enough to be left to autograd, on the reference's plain torch."""
    logits, gradient, limit, normalisers, *tensors = ctx.saved_tensors
    pick = _restored(tensors, ctx.flags)

    def plainly(logits: Tensor, gradient: Tensor, limit: Tensor | None = None) -> Tensor:
        return kernels("reference").unpick(logits, pick, normalisers, gradient, limit)

    given = (logits, gradient) if limit is None else (logits, gradient, limit)
    return tuple(torch.func.vjp(plainly, *given)[1](by_result))


@operator(lambda logits, *_: logits.new_empty(logits.shape), _unpick_backward, _save_unpick)
def unpick(
    logits: Tensor,
    gradient: Tensor,
    limit: Tensor | None,
    normalisers: Tensor,
    pick: Pick,
    backend: str,
) -> Tensor:
    """Return the gradient by the logits, given the `gradient` by their picks, 0 in padding."""
    return kernels(backend).unpick(logits, pick, normalisers, gradient, limit)
