"""From each sequence's total to what a loss returns."""

import math
from typing import Any, NamedTuple

import torch

from lattice._checks import flag, one_of
from lattice.engine.launches import saves_launches, triton_kernels
from lattice.engine.operator import Gradients, operator

REDUCTIONS = ("none", "mean", "sum")


def read_reduction(reduction: object) -> str:
    """Return the reduction's name. As in torch's C++ operators, it may be given as 0, 1 or 2."""
    if type(reduction) is int and 0 <= reduction < len(REDUCTIONS):
        return REDUCTIONS[reduction]
    return one_of(reduction, "reduction", REDUCTIONS)


def reduce(
    totals: torch.Tensor,
    reduction: str,
    zero_infinity: bool = False,
    per: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return the loss, minus the [B] totals, reduced, as `dtype` if that is given.

    The mean first divides each by max(`per`, 1), and is 0 for an empty batch. `zero_infinity`
    zeroes the sequences without a path, but never a NaN.
    """
    zero_infinity = flag(zero_infinity, "zero_infinity")
    if saves_launches(totals):
        return _reduce(totals, per, reduction, zero_infinity, dtype or totals.dtype).loss
    if zero_infinity:
        totals = totals.masked_fill(totals == -math.inf, 0.0)
    if reduction == "mean":
        loss = (totals / ((1 if per is None else per.clamp(min=1)) * -totals.shape[0])).sum()
    else:
        loss = 0.0 - (totals if reduction == "none" else totals.sum())
    return loss if dtype is None else loss.to(dtype)


class _Reduced(NamedTuple):
    loss: torch.Tensor
    factors: torch.Tensor  # [B]: its derivative by each total


def _empty(totals: torch.Tensor, reduction: str, dtype: torch.dtype, **_: object) -> _Reduced:
    loss = totals.new_empty(totals.shape if reduction == "none" else (), dtype=dtype)
    return _Reduced(loss, totals.new_empty(totals.shape))


def _save(ctx: Any, result: _Reduced, **_: object) -> None:
    ctx.mark_non_differentiable(result.factors)
    ctx.save_for_backward(result.factors)


def _backward(ctx: Any, by: _Reduced) -> Gradients:
    (factors,) = ctx.saved_tensors
    return {"totals": factors * by.loss}


@operator(_empty, _backward, _save)
def _reduce(
    totals: torch.Tensor,
    per: torch.Tensor | None,
    reduction: str,
    zero_infinity: bool,
    dtype: torch.dtype,
) -> _Reduced:
    result, is_mean = _empty(totals, reduction, dtype), reduction == "mean"
    triton_kernels("reduction").reduce(
        totals.detach(),
        per if is_mean else None,
        is_mean=is_mean,
        zero_infinity=zero_infinity,
        **result._asdict(),
    )
    return result
