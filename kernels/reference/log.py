"""The log semiring, in float64."""

import math

import torch

ZERO = -math.inf


def times(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """An impossible factor wins even over NaN, so NaN counts only on a path."""
    return torch.where((a == ZERO) | (b == ZERO), ZERO, a + b)


def plus(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.logaddexp(a, b)


def plus_all(values: torch.Tensor) -> torch.Tensor:
    """Add up [B, N] into [B, 1]."""
    return values.logsumexp(1, keepdim=True)


def plus_by(values: torch.Tensor, group: torch.Tensor, size: int) -> torch.Tensor:
    """Add up [B, N] into [B, size], each value at its `group`."""
    top = values.new_full((len(values), size), ZERO).scatter_reduce(1, group, values, "amax")
    top = torch.where(top == ZERO, 0.0, top)
    shares = (values - top.gather(1, group)).exp()
    return top + torch.zeros_like(top).scatter_add(1, group, shares).log()
