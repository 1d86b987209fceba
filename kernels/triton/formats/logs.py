"""`Log` and `Leaky` at float64's precision.

A value is `mantissa * exp(exponent)`, both float64, so that a sum of many terms takes only one
`log`. Its word holds its log.
"""

from typing import Any

import torch

import triton.language as tl
from lattice.kernels.triton import fixed_point
from lattice.kernels.triton.formats import _shared
from lattice.kernels.triton.formats._shared import Divisor, Scaled
from lattice.kernels.triton.jit import INFINITY, helper
from lattice.semirings import Leaky, Log, Semiring

WORDS = 1
ARCS_AT_ONCE = 1
SUM_TYPE = torch.int64

times = _shared.times
reshape = _shared.reshape
with_change = _shared.without_change
as_divisor = _shared.as_divisor
units = fixed_point.no_units
collect = fixed_point.collect
to_posteriors = fixed_point.to_posteriors
to_counts = fixed_point.to_counts


def serves(semiring: Semiring, precise: bool) -> bool:
    return isinstance(semiring, Log | Leaky) and precise


@helper
def zeros(SIZE: tl.constexpr) -> Any:
    return Scaled(tl.zeros((SIZE,), tl.float64), tl.full((SIZE,), -INFINITY, tl.float64))


@helper
def from_log(log: tl.tensor) -> Any:
    return Scaled(tl.full(log.shape, 1, tl.float64), _shared.nan_to_poison(log))


@helper
def to_log(value: Scaled) -> Any:
    is_poisoned = _shared.is_poisoned(value.exponent)
    return tl.where(is_poisoned, float("nan"), tl.log(value.mantissa) + value.exponent)


@helper
def factor_of(exponent: tl.tensor) -> Any:
    """Return `exp(exponent)`, for an exponent below 700. NaN gives 0."""
    return tl.exp(tl.where(exponent > -1023, exponent, -1023))


@helper
def plus(a: Scaled, b: Scaled) -> Any:
    return _shared.plus(a, b, factor_of)


@helper
def plus_along(value: Scaled) -> Any:
    return _shared.plus_along(value, factor_of)


@helper
def posterior(paths: Scaled, divisor: Divisor) -> Any:
    return _shared.posterior(paths, divisor, factor_of)


@helper
def pack(value: Scaled) -> Any:
    return (value.exponent + tl.log(value.mantissa)).to(tl.int64, bitcast=True)


@helper
def unpack(word: tl.tensor, mask: tl.tensor) -> Any:
    mantissa = tl.full(word.shape, 1, tl.float64)
    return Scaled(mantissa, tl.where(mask, word.to(tl.float64, bitcast=True), -INFINITY))


@helper
def load(words: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Any:
    return unpack(tl.load(words + index, mask, other=0), mask)


@helper
def store(words: tl.tensor, index: tl.tensor, value: Scaled, mask: tl.tensor) -> None:
    tl.store(words + index, pack(value), mask)


@helper
def load_log(logs: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Any:
    return from_log(tl.load(logs + index, mask, other=-INFINITY))


@helper
def store_log(logs: tl.tensor, index: tl.tensor, value: Scaled, mask: tl.tensor) -> None:
    tl.store(logs + index, to_log(value), mask)
