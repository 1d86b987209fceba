"""The tropical semiring, in float64: `log.py` with a maximum for a sum."""

import torch

from lattice.kernels.reference.log import ZERO, number, times

__all__ = ["number", "plus_by", "times"]


def plus_by(values: torch.Tensor, group: torch.Tensor, size: int) -> torch.Tensor:
    """See `log.plus_by`."""
    return values.new_full((len(values), size), ZERO).scatter_reduce(1, group, values, "amax")
