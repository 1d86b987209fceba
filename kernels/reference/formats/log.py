"""The log semiring, in float64."""

import math

import torch

from lattice.semirings import Leaky, Log

SEMIRINGS = (Log, Leaky)
ZERO = -math.inf


def from_log(log: torch.Tensor, change: torch.Tensor | None) -> torch.Tensor:
    """Return a score or a weight as a value. `+inf` makes a path NaN, as NaN does."""
    return torch.where(log == math.inf, math.nan, log.double())


def times(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """An impossible factor wins even over NaN, so NaN counts only on a path."""
    return torch.where((a == ZERO) | (b == ZERO), ZERO, a + b)


def plus_by(values: torch.Tensor, group: torch.Tensor, size: int) -> torch.Tensor:
    """Add up [B, N] into [B, size], each value at its `group`."""
    top = values.new_full((len(values), size), ZERO).scatter_reduce(1, group, values, "amax")
    top = torch.where(top == ZERO, 0.0, top)
    shares = (values - top.gather(1, group)).exp()
    return top + sums_by(shares, group, size).log()


def sums_by(numbers: torch.Tensor, group: torch.Tensor, size: int) -> torch.Tensor:
    """As `plus_by`, for plain numbers."""
    if size == 1:  # On a GPU, a scatter adds in no fixed order. A leak's gradient comes this way.
        return numbers.sum(1, keepdim=True)
    return numbers.new_zeros(len(numbers), size).scatter_add(1, group, numbers)


def share(paths: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Return the probability of `paths`."""
    return torch.where(paths == ZERO, 0.0, (paths - total).exp())
