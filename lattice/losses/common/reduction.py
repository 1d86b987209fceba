"""From each sequence's total to what a loss returns."""

import math

import torch

from lattice._checks import flag, one_of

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
) -> torch.Tensor:
    """Return the loss, minus the [B] totals, reduced.

    The mean first divides each by max(`per`, 1), and is 0 for an empty batch. `zero_infinity`
    zeroes the sequences without a path, but never a NaN.
    """
    if flag(zero_infinity, "zero_infinity"):
        totals = totals.masked_fill(totals == -math.inf, 0.0)
    if reduction == "mean":
        return (totals / ((1 if per is None else per.clamp(min=1)) * -totals.shape[0])).sum()
    return 0.0 - (totals if reduction == "none" else totals.sum())
