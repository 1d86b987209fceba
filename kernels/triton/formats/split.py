"""`Log` and `Leaky` at float32's precision, with no `exp` or `log` in a step.

A value is `mantissa * 2 ** exponent`, and its exponent is a whole float32. Its word holds the
exponent in the upper half, and 32 bits of the mantissa in the lower. A path whose exponent leaves
the range in which a float32 counts exactly either is negligible, or makes the total fail
`is_in_range`: no score may be large enough to bring it back, and no finite one becomes zero.

Most GPUs are slow at float64, so that serves only to multiply and add mantissas. Shifting them is
integer arithmetic on their bits, and a posterior, whose error does not add up, is float32.
"""

import math
from typing import Any, NamedTuple

import torch

import triton.language as tl
from lattice.kernels.triton.formats import _shared
from lattice.kernels.triton.formats._shared import Scaled
from lattice.kernels.triton.jit import INFINITY, double, helper
from lattice.semirings import Leaky, Log, Semiring

WORDS = 1
ARCS_AT_ONCE = 4
SUM_TYPE = torch.int32
CONVERTS_SLOWLY = True
ZERO_WORD = tl.constexpr(-1 << 55)  # The upper half is the float32 `-inf`.

_LN2 = tl.constexpr(math.log(2))
_POISON = tl.constexpr(2.0**110)  # The exponent that stands for NaN, and for a log that is large.
_LARGE, _LEAST = tl.constexpr(2.0**11), tl.constexpr(-(2.0**60))  # Of a log's exponent.
_LEAST_FINITE = tl.constexpr(-3.4e38)
_NEGLIGIBLE = tl.constexpr(-64)  # A term with this factor changes no bit of a sum.
_ROUNDER = tl.constexpr(
    1.5 * 2**23
)  # Added to a float32, it leaves a whole number in the low bits.

times = _shared.times


def serves(semiring: Semiring, precise: bool) -> bool:
    return isinstance(semiring, Log | Leaky) and not precise


@helper
def zeros(SIZE: tl.constexpr) -> Any:
    return Scaled(tl.zeros((SIZE,), tl.float64), tl.full((SIZE,), -INFINITY, tl.float32))


@helper
def from_log(log: tl.tensor) -> Any:
    exponent = tl.floor(tl.fma(log.to(tl.float32), 1 / _LN2, 0.5))
    r = tl.fma(exponent.to(tl.float64), double(-_LN2), log.to(tl.float64))
    # The series of exp(r), within 1e-9. Its small terms need only float32.
    s = r.to(tl.float32)
    tail = tl.fma(tl.fma(tl.fma(s, 1 / 362880, 1 / 40320), s, 1 / 5040), s, 1 / 720)
    tail = tl.fma(tl.fma(tail, s, 1 / 120), s, 1 / 24).to(tl.float64)
    mantissa = tl.fma(tl.fma(tail, r, double(1 / 6)), r, double(0.5))
    mantissa = tl.fma(tl.fma(mantissa, r, double(1)), r, double(1))
    mantissa = tl.where(tl.abs(s) < 1, mantissa, 1)
    bounded = tl.where(log == -INFINITY, exponent, tl.maximum(exponent, _LEAST))
    return Scaled(mantissa, tl.where(exponent < _LARGE, bounded, _POISON))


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
def _as_exponent_bits(exponent: tl.tensor, MANTISSA_BITS: tl.constexpr) -> Any:
    """Return the int32 that, added to a float's upper bits, multiplies it by `2 ** exponent`."""
    return (exponent + _ROUNDER).to(tl.int32, bitcast=True) << MANTISSA_BITS


@helper
def shifted(mantissa: tl.tensor, exponent: tl.tensor) -> Any:
    """Return `mantissa * 2 ** exponent`, which must lie in float64's normal range."""
    change = _as_exponent_bits(exponent, 20).to(tl.int64) << 32
    return (mantissa.to(tl.int64, bitcast=True) + change).to(tl.float64, bitcast=True)


@helper
def dot(values: tl.tuple, weights: tl.tuple) -> Any:
    top = times(values[0], weights[0]).exponent
    for k in tl.static_range(1, len(values)):
        top = tl.maximum(top, times(values[k], weights[k]).exponent)
    finite_top = tl.maximum(top, _LEAST_FINITE)
    mantissa = None  # type: Any
    for k in tl.static_range(len(values)):
        below = tl.maximum(times(values[k], weights[k]).exponent - finite_top, _NEGLIGIBLE)
        term, weight = shifted(Scaled(*values[k]).mantissa, below), Scaled(*weights[k]).mantissa
        mantissa = term * weight if k == 0 else tl.fma(term, weight, mantissa)
    return Scaled(mantissa, top)


@helper
def _narrowed(mantissa: tl.tensor) -> Any:
    """Round a mantissa to float32 with integer arithmetic. It must lie in float32's range."""
    bits = ((mantissa.to(tl.int64, bitcast=True) + (1 << 28)) >> 29).to(tl.int32)
    # The exponent's nine low bits are left, and they lose the difference of the two biases.
    return (bits + ((127 - 1023) % 512 << 23)).to(tl.float32, bitcast=True)


class _Divisor(NamedTuple):
    """A total, ready to be divided by at every step. All are float32."""

    inverse: tl.tensor  # 1 / mantissa
    remainder: tl.tensor  # what rounding took from that
    exponent: tl.tensor


@helper
def as_divisor(total: Scaled, units: tl.tensor, sequence: tl.tensor) -> Any:
    inverse = (1 / total.mantissa).to(tl.float32)
    return _Divisor(inverse, (1 / total.mantissa - inverse).to(tl.float32), total.exponent)


@helper
def posterior(own: Scaled, opposite: Scaled, divisor: _Divisor) -> Any:
    paths = times(own, opposite)
    excess = tl.minimum(tl.maximum(paths.exponent - divisor.exponent, -126), 64)
    factor = _as_exponent_bits(excess + 127, 23).to(tl.float32, bitcast=True)
    mantissa = _narrowed(paths.mantissa)
    return tl.fma(mantissa, divisor.inverse, mantissa * divisor.remainder) * factor


@helper
def pack(value: Scaled) -> Any:
    """Round the mantissa to 32 bits, and move its own binary exponent into the value's."""
    bits = value.mantissa.to(tl.int64, bitcast=True) + (1 << 19)
    own = ((bits >> 52).to(tl.int32) - 1023).to(tl.float32)
    exponent = tl.minimum(value.exponent + own, _POISON)
    return (exponent.to(tl.int32, bitcast=True).to(tl.int64) << 32) | ((bits >> 20) & 0xFFFFFFFF)


@helper
def unpack(word: tl.tensor) -> Any:
    mantissa = (((word & 0xFFFFFFFF) << 20) | (1023 << 52)).to(tl.float64, bitcast=True)
    return Scaled(mantissa, (word >> 32).to(tl.int32).to(tl.float32, bitcast=True))
