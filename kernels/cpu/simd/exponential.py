"""Exponentials and logs of whole vectors. libm's are scalar, and ten times slower."""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.operations import larger, nearest, reinterpret, select, smaller

LN2 = math.log(2)
_LOG2E, _SQRT2 = 1 / LN2, math.sqrt(2)
# ln 2 in two parts. The first is short, so that its product with a whole number is exact.
_LN2_HIGH = round(LN2 * 2**28) / 2**28
_LN2_LOW = 1.8206359985041462e-09
_LN2_HIGH_SINGLE = round(LN2 * 2**12) / 2**12
_LN2_LOW_SINGLE = LN2 - _LN2_HIGH_SINGLE
_ONE_BITS, _HALF_SQRT2_BITS = np.array([1.0, _SQRT2 / 2]).view(np.int64).tolist()
_TAYLOR = tuple(1 / math.factorial(n) for n in range(14))


@inline
def split_exp(x: Any, precise: bool) -> tuple[Any, Any]:
    """Return float64 (m, e) with exp(x) = m * 2^e, for a whole e and m near 1.

    The relative error is 3e-10, or 2e-16 if `precise`. Whatever x is, m is finite.
    """
    exponent = nearest(x * _LOG2E)
    r = smaller(larger(x - exponent * _LN2_HIGH - exponent * _LN2_LOW, -0.5), 0.5)
    c = _TAYLOR
    tail = r * c[8] + c[7]
    if precise:
        tail = (((((r * c[13] + c[12]) * r + c[11]) * r + c[10]) * r + c[9]) * r + c[8]) * r + c[7]
    tail = (((tail * r + c[6]) * r + c[5]) * r + c[4]) * r + c[3]
    return ((tail * r + c[2]) * r + 1.0) * r + 1.0, exponent


@inline
def power_of_two(exponent: Any) -> Any:
    """Return float64 2^exponent for a whole exponent up to 1023; 0 below -1022 and for NaN."""
    biased = larger(exponent, -1023.0) + (2.0**52 + 1023)
    return reinterpret(reinterpret(biased, np.int64) << 52, np.float64)


@inline
def exp_double(x: Any) -> Any:
    """Return float64 exp(x) for x <= 0. NaN stays NaN."""
    mantissa, exponent = split_exp(x, True)
    return select(x == x, mantissa * power_of_two(exponent), x)  # noqa: PLR0124


@inline
def exp_single(x: Any) -> Any:
    """Return float32 exp(x) for x <= 0, within 1e-7. NaN stays NaN."""
    x = select(x < -88.0, -88.0, x)  # Its exponent is -127, which is encoded as the number 0.
    biased = x * _LOG2E + (1.5 * 2**23 + 127)
    exponent = biased - (1.5 * 2**23 + 127)
    r = x - exponent * _LN2_HIGH_SINGLE - exponent * _LN2_LOW_SINGLE
    c = _TAYLOR
    tail = ((((r * c[7] + c[6]) * r + c[5]) * r + c[4]) * r + c[3]) * r + c[2]
    scale = reinterpret(reinterpret(biased, np.int32) << 23, np.float32)
    return ((tail * r + 1.0) * r + 1.0) * scale


@inline
def log_double(x: Any) -> Any:
    """Return float64 log(x) for x from 1e-300 to 1e300. NaN stays NaN."""
    bits = reinterpret(x * _SQRT2, np.int64)
    exponent = reinterpret((bits >> 52) | (1075 << 52), np.float64) - (2.0**52 + 1023)
    mantissa = x * power_of_two(0.0 - exponent)
    # log(m) = 2 atanh(s), where s is at most 0.172.
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    series = square * (1 / 21) + 1 / 19
    for odd in range(17, 0, -2):
        series = series * square + 1 / odd
    return 2.0 * s * series + exponent * LN2


@inline
def rough_log(x: Any, exponent: Any) -> Any:
    """Return float64 log(x * 2^exponent) within 2e-9, sooner than `log_double`."""
    bits = reinterpret(x, np.int64) + (_ONE_BITS - _HALF_SQRT2_BITS)
    exponent = exponent + (reinterpret((bits >> 52) | (1075 << 52), np.float64) - (2.0**52 + 1023))
    mantissa = reinterpret((bits & (2**52 - 1)) + _HALF_SQRT2_BITS, np.float64)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    high = (square * (2 / 9) + 2 / 7) * square + 2 / 5
    return (high * (square * square) + (square * (2 / 3) + 2.0)) * s + exponent * LN2
