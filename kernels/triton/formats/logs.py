"""`Log` and `Leaky` at float64's precision.

A value is `mantissa * exp(exponent)`, both float64, so that a sum of many terms takes only one
`log`. Its word holds its log.
"""

from typing import Any, NamedTuple

import torch

import triton.language as tl
from lattice.kernels.triton.formats import _shared
from lattice.kernels.triton.formats._shared import Scaled
from lattice.kernels.triton.jit import INFINITY, helper
from lattice.semirings import Leaky, Log, Semiring

WORDS = 1
ARCS_AT_ONCE = 1
SUM_TYPE = torch.int64
ZERO_WORD = tl.constexpr(_shared.ZERO_LOG_WORD)

times = _shared.times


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


class Divisor(NamedTuple):
    """A total, ready to be divided by at every step."""

    inverse: tl.tensor  # 1 / mantissa
    exponent: tl.tensor


@helper
def as_divisor(total: Scaled, units: tl.tensor, sequence: tl.tensor) -> Any:
    return Divisor(1 / total.mantissa, total.exponent)


@helper
def posterior(own: Scaled, opposite: Scaled, divisor: Divisor) -> Any:
    paths = times(own, opposite)
    factor = factor_of(tl.minimum(paths.exponent - divisor.exponent, 200))
    return paths.mantissa * divisor.inverse * factor


@helper
def pack(value: Scaled) -> Any:
    return (value.exponent + tl.log(value.mantissa)).to(tl.int64, bitcast=True)


@helper
def unpack(word: tl.tensor) -> Any:
    return Scaled(tl.full(word.shape, 1, tl.float64), word.to(tl.float64, bitcast=True))
