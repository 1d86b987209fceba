"""What a format has unless it defines its own. Its copy of a helper sees its other names."""

from collections.abc import Callable
from typing import Any, cast

import torch

import triton.language as tl
from lattice.kernels.interface.sweeps import Sweep
from lattice.kernels.triton import fixed_point
from lattice.kernels.triton.jit import INFINITY, Opaque, helper

CONVERTS_SLOWLY = False
SHARES_A_SCALE = False

collect = fixed_point.collect

ZERO_WORD = times = plus = from_log = to_log = cast(Any, None)  # Each format has its own.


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


@helper
def dot(values: tl.tuple, weights: tl.tuple) -> Any:
    result = times(values[0], weights[0])
    for k in tl.static_range(1, len(values)):
        result = plus(result, times(values[k], weights[k]))
    return result


@helper
def pack(value: Opaque) -> Any:
    return value.to(tl.int64, bitcast=True)


@helper
def unpack(word: tl.tensor) -> Any:
    return word.to(tl.float64, bitcast=True)


@helper
def load(words: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Any:
    return unpack(tl.load(words + index, mask, other=ZERO_WORD))


@helper
def store(words: tl.tensor, index: tl.tensor, value: Opaque, mask: tl.tensor) -> None:
    tl.store(words + index, pack(value), mask)


@helper
def load_log(logs: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Any:
    return from_log(tl.load(logs + index, mask, other=-INFINITY))


@helper
def store_log(logs: tl.tensor, index: tl.tensor, value: Opaque, mask: tl.tensor) -> None:
    tl.store(logs + index, to_log(value), mask)
