"""Sums of posteriors as integers, so that the order of atomic additions cannot change a bit.

In a sum of n bits, 1 stands for `2 ** (2 - n)`: one bit is the sign, and one is room to pass 1.
"""

from collections.abc import Callable
from typing import Any

import torch

import triton
import triton.language as tl
from lattice.kernels.interface import Sweep
from lattice.kernels.triton.convert import BLOCK, THREADS, own_tile
from lattice.kernels.triton.jit import INFINITY, double, helper, kernel, launch

WIDE_RESOLUTION = 2.0**-62
"""What 1 stands for in a sum of 64 bits."""


@helper
def collect(sums: tl.tensor, share: tl.tensor, mask: tl.tensor) -> None:
    """Add each `share`, from 0 to 1, to the sum at its address."""
    whole = _before_rounding(share, sums).to(sums.dtype.element_ty)
    tl.atomic_add(sums, whole, mask & (whole > 0), sem="relaxed")


@helper
def collect_signed(sums: tl.tensor, share: tl.tensor, mask: tl.tensor) -> None:
    """Add each `share`, from -1 to 1, to the sum at its address."""
    kind: tl.constexpr = sums.dtype.element_ty
    scaled = _before_rounding(share, sums)
    whole = tl.floor(tl.maximum(scaled, double(-(2.0 ** (kind.primitive_bitwidth - 2))))).to(kind)
    tl.atomic_add(sums, whole, mask & (whole != 0), sem="relaxed")


@helper
def _before_rounding(share: tl.tensor, sums: tl.tensor) -> Any:
    """Return `share` on the scale of `sums`, plus a half, so that its floor is the nearest."""
    kind: tl.constexpr = sums.dtype.element_ty
    return tl.minimum(share, 1) * double(2.0 ** (kind.primitive_bitwidth - 2)) + 0.5


def no_units(sweep: Sweep, total: Callable[[Sweep], torch.Tensor]) -> None:
    """The `units` of a format whose posteriors are probabilities, which fit as they are."""


def to_counts(sweep: Sweep, sums: torch.Tensor, units: None) -> torch.Tensor:
    """Return [B, N] float64 counts from sums of 64 bits, which hold each count divided by T."""
    return sums.double() * (sweep.scores.shape[1] * WIDE_RESOLUTION)


def to_posteriors(
    sweep: Sweep, sums: torch.Tensor, totals: torch.Tensor, units: None
) -> torch.Tensor:
    """Return [B, T, C] sums in the scores' type, and NaN where their sequence's total is."""
    posteriors = sums.new_empty(sums.shape, dtype=sweep.scores.dtype)
    size, steps, classes = sums.shape
    launch(
        finish,
        programs=size * triton.cdiv(steps * classes, BLOCK.value),
        threads=THREADS,
        sums=sums,
        posteriors=posteriors,
        totals=totals,
        lengths=sweep.lengths.contiguous(),
        steps=steps,
        classes=classes,
    )
    return posteriors


@kernel
def finish(
    sums: tl.tensor,  # [B, T, C] fixed point
    posteriors: tl.tensor,  # [B, T, C]: the result
    totals: tl.tensor,  # [B] float64
    lengths: tl.tensor,  # [B]
    steps: tl.int64,
    classes: tl.int64,
) -> None:
    sequence, at = own_tile(steps * classes)
    begin, is_inside = sequence * steps * classes, at < steps * classes
    whole = tl.load(sums + begin + at, is_inside, other=0).to(posteriors.dtype.element_ty)
    # With scores far outside the range in which results are accurate, a sum may pass 1 or wrap.
    share = tl.minimum(tl.abs(whole) * 2.0 ** (2 - sums.dtype.element_ty.primitive_bitwidth), 1)
    total = tl.load(totals + sequence)
    nan_steps = tl.where(total < INFINITY, 0, tl.minimum(tl.load(lengths + sequence), steps))
    share = tl.where(at < nan_steps * classes, float("nan"), share)
    tl.store(posteriors + begin + at, share, is_inside)
