"""`Log` and `Leaky` at float32's precision, with no `exp` or `log` in a step.

A value is `mantissa * 2 ** exponent`, and its exponent is a whole float32. Its word holds the
exponent in the upper half, and 32 bits of the mantissa in the lower.
"""

import math
from typing import Any

import torch

import triton.language as tl
from lattice.kernels.triton import fixed_point
from lattice.kernels.triton.formats import _shared
from lattice.kernels.triton.formats._shared import Divisor, Scaled
from lattice.kernels.triton.jit import INFINITY, double, helper
from lattice.semirings import Leaky, Log, Semiring

WORDS = 1
ARCS_AT_ONCE = 4
SUM_TYPE = torch.int32

_LN2 = tl.constexpr(math.log(2))
_POISON = tl.constexpr(2.0**110)  # The exponent that stands for NaN and `+inf`.

times = _shared.times
reshape = _shared.reshape
with_change = _shared.without_change
as_divisor = _shared.as_divisor
units = fixed_point.no_units
collect = fixed_point.collect
to_posteriors = fixed_point.to_posteriors
to_counts = fixed_point.to_counts


def serves(semiring: Semiring, precise: bool) -> bool:
    return isinstance(semiring, Log | Leaky) and not precise


@helper
def zeros(SIZE: tl.constexpr) -> Any:
    return Scaled(tl.zeros((SIZE,), tl.float64), tl.full((SIZE,), -INFINITY, tl.float32))


@helper
def from_log(log: tl.tensor) -> Any:
    wide = log.to(tl.float64)
    exponent = tl.floor(log.to(tl.float32) * (1 / _LN2) + 0.5)
    r = wide - exponent.to(tl.float64) * double(_LN2)
    r = tl.where(tl.abs(r) < 1, r, 0)
    # The series of exp(r), within 1e-9. Its small terms need only float32.
    s = r.to(tl.float32)
    tail = (
        (((s * (1 / 362880) + 1 / 40320) * s + 1 / 5040) * s + 1 / 720) * s + 1 / 120
    ) * s + 1 / 24
    mantissa = (((tail.to(tl.float64) * r + double(1 / 6)) * r + 0.5) * r + 1) * r + 1
    return Scaled(mantissa, tl.where(exponent < _POISON, exponent, _POISON))


@helper
def to_log(value: Scaled) -> Any:
    is_poisoned = value.exponent > _POISON / 2
    log = tl.log(value.mantissa) + value.exponent.to(tl.float64) * double(_LN2)
    return tl.where(is_poisoned, float("nan"), log)


@helper
def factor_of(exponent: tl.tensor) -> Any:
    """Return `2 ** exponent` as a float64, for an exponent below 700. NaN gives 0."""
    bounded = tl.where(exponent > -1023, exponent, -1023)
    return ((bounded.to(tl.int32) + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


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
    """Round the mantissa to 32 bits, and move its own binary exponent into the value's."""
    bits = value.mantissa.to(tl.int64, bitcast=True) + (1 << 19)
    own = ((bits >> 52).to(tl.int32) - 1023).to(tl.float32)
    exponent = tl.minimum(value.exponent + own, _POISON)
    return (exponent.to(tl.int32, bitcast=True).to(tl.int64) << 32) | ((bits >> 20) & 0xFFFFFFFF)


@helper
def unpack(word: tl.tensor, mask: tl.tensor) -> Any:
    mantissa = (((word & 0xFFFFFFFF) << 20) | (1023 << 52)).to(tl.float64, bitcast=True)
    exponent = (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return Scaled(mantissa, tl.where(mask, exponent, -INFINITY))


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
