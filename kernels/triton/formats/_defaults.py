"""What a format has unless it defines its own."""

from collections.abc import Callable
from typing import Any

import torch

import triton.language as tl
from lattice.kernels.interface import Sweep
from lattice.kernels.triton import fixed_point
from lattice.kernels.triton.jit import Opaque, helper

CONVERTS_SLOWLY = False
SHARES_A_SCALE = False

collect = fixed_point.collect


def tries(sweep: Sweep) -> bool:
    return False


def units(sweep: Sweep, total: Callable[[Sweep], torch.Tensor]) -> None:
    """Probabilities fit a fixed-point sum as they are."""


def to_counts(sweep: Sweep, sums: torch.Tensor, units: None) -> torch.Tensor:
    """Return [B, N] float64 counts from sums of 64 bits, which hold each count divided by T."""
    return sums.double() * (sweep.scores.shape[1] * fixed_point.WIDE_RESOLUTION)


@helper
def with_change(value: Opaque, changes: tl.tensor, place: tl.tensor, mask: tl.tensor) -> Any:
    """The value carries no derivative."""
    return value


@helper
def from_sum(whole: tl.tensor, kind: tl.constexpr, divisor: Opaque) -> Any:
    # With scores far outside the range in which results are accurate, a sum may pass 1 or wrap.
    return tl.minimum(tl.abs(fixed_point.as_fraction(whole, kind)), 1)
