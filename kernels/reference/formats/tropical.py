"""The tropical semiring, in float64: `log.py` with a maximum for a sum."""

import torch

from lattice.kernels.reference.formats.log import ZERO, from_log, times
from lattice.semirings import Tropical

__all__ = ["from_log", "key", "plus_by", "times"]

SEMIRINGS = (Tropical,)


def plus_by(values: torch.Tensor, group: torch.Tensor, size: int) -> torch.Tensor:
    """See `log.plus_by`."""
    return values.new_full((len(values), size), ZERO).scatter_reduce(1, group, values, "amax")


def key(values: torch.Tensor) -> torch.Tensor:
    """Return keys by which the highest value wins."""
    return values
