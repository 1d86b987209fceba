"""Probabilities as a float64 mantissa m and their own exponent e.

By default the value is m * 2^e, with a whole float32 e, and a sweep needs no `exp` or `log`. With
`PRECISE`, for float64 scores, it is m * exp(e) with a float64 e. Either packs into one 64-bit word,
so that it takes one load or one gather.

Zero has the exponent `-inf`. A score of NaN or `+inf` gets a huge exponent, which outweighs every
path without it and vanishes with every impossible one. So no maximum ever sees a NaN.
"""

import math
from typing import Any

import triton.language as tl
from lattice.kernels.triton.jit import helper

INFINITY = tl.constexpr(math.inf)
_LN2 = tl.constexpr(math.log(2))
_SPOILED = tl.constexpr(2.0**110)
_SPOILED_PRECISE = tl.constexpr(1e250)


@helper
def double(value: tl.constexpr) -> Any:
    """Return a float64 constant. A bare one would be rounded to float32."""
    return tl.full((), value, tl.float64)


@helper
def from_log(x: tl.tensor, PRECISE: tl.constexpr) -> Any:
    wide = x.to(tl.float64)
    if PRECISE:
        mantissa = tl.full(x.shape, 1, tl.float64)
        exponent = tl.where(wide < double(_SPOILED_PRECISE), wide, double(_SPOILED_PRECISE))
    else:
        exponent = tl.floor(x.to(tl.float32) * (1 / _LN2) + 0.5)
        r = wide - exponent.to(tl.float64) * double(_LN2)
        r = tl.where(tl.abs(r) < 1, r, 0)
        # exp(r), within 1e-9. The small terms need only float32.
        s = r.to(tl.float32)
        tail = (
            (((s * (1 / 362880) + 1 / 40320) * s + 1 / 5040) * s + 1 / 720) * s + 1 / 120
        ) * s + 1 / 24
        mantissa = (((tail.to(tl.float64) * r + double(1 / 6)) * r + 0.5) * r + 1) * r + 1
        exponent = tl.where(exponent < _SPOILED, exponent, _SPOILED)
    return mantissa, exponent


@helper
def to_log(mantissa: tl.tensor, exponent: tl.tensor, PRECISE: tl.constexpr) -> Any:
    if PRECISE:
        is_spoiled = exponent > double(_SPOILED_PRECISE / 2)
        result = tl.log(mantissa) + exponent
    else:
        is_spoiled = exponent > _SPOILED / 2
        result = tl.log(mantissa) + exponent.to(tl.float64) * double(_LN2)
    return tl.where(is_spoiled, float("nan"), result)


@helper
def scale(exponent: tl.tensor, PRECISE: tl.constexpr) -> Any:
    """Return the float64 factor that an exponent below 700 stands for; 0 for NaN."""
    bounded = tl.where(exponent > -1023, exponent, -1023)
    if PRECISE:
        factor = tl.exp(bounded)
    else:
        factor = ((bounded.to(tl.int32) + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    return factor


@helper
def pack(mantissa: tl.tensor, exponent: tl.tensor, PRECISE: tl.constexpr) -> Any:
    """Return one int64 word: a log if `PRECISE`, else the exponent and 32 bits of mantissa."""
    if PRECISE:
        word = (exponent + tl.log(mantissa)).to(tl.int64, bitcast=True)
    else:
        bits = mantissa.to(tl.int64, bitcast=True) + (1 << 19)
        whole = tl.minimum(exponent + ((bits >> 52).to(tl.int32) - 1023).to(tl.float32), _SPOILED)
        word = (whole.to(tl.int32, bitcast=True).to(tl.int64) << 32) | ((bits >> 20) & 0xFFFFFFFF)
    return word


@helper
def unpack(word: tl.tensor, is_real: tl.tensor, PRECISE: tl.constexpr) -> Any:
    """Return a word's value where `is_real`, and zero elsewhere."""
    if PRECISE:
        mantissa = tl.full(word.shape, 1, tl.float64)
        exponent = word.to(tl.float64, bitcast=True)
    else:
        mantissa = (((word & 0xFFFFFFFF) << 20) | (1023 << 52)).to(tl.float64, bitcast=True)
        exponent = (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    return mantissa, tl.where(is_real, exponent, -INFINITY)


@helper
def load(words: tl.tensor, mask: tl.tensor, PRECISE: tl.constexpr) -> Any:
    return unpack(tl.load(words, mask, other=0), mask, PRECISE)


@helper
def load_log(logs: tl.tensor, mask: tl.tensor, PRECISE: tl.constexpr) -> Any:
    return from_log(tl.load(logs, mask, other=-INFINITY), PRECISE)


@helper
def zeros(SIZE: tl.constexpr, PRECISE: tl.constexpr) -> Any:
    exponent = tl.full((SIZE,), -INFINITY, tl.float64 if PRECISE else tl.float32)
    return tl.zeros((SIZE,), tl.float64), exponent


@helper
def plus(
    m: tl.tensor, e: tl.tensor, other_m: tl.tensor, other_e: tl.tensor, PRECISE: tl.constexpr
) -> Any:
    is_larger = other_e > e
    small = tl.where(is_larger, m, other_m) * scale(-tl.abs(e - other_e), PRECISE)
    return tl.where(is_larger, other_m, m) + small, tl.maximum(e, other_e)


@helper
def plus_along(mantissa: tl.tensor, exponent: tl.tensor, PRECISE: tl.constexpr) -> Any:
    """Add up the first axis."""
    top = tl.max(exponent, 0)
    return tl.sum(mantissa * scale(exponent - top, PRECISE), 0), top


@helper
def collect(
    sums: tl.tensor,
    m: tl.tensor,
    e: tl.tensor,
    total: tl.tuple,
    mask: tl.tensor,
    PRECISE: tl.constexpr,
) -> None:
    """Add the paths (m, e), as a share of `total`, to fixed-point `sums`, in any order alike.

    `total` is the exponent of all paths and the inverse of their mantissa.
    """
    excess = e - total[1]
    share = tl.minimum(m * total[0] * scale(tl.where(excess > 200, 200, excess), PRECISE), 1)
    kind: tl.constexpr = sums.dtype.element_ty
    units = (share * double(2.0 ** (kind.primitive_bitwidth - 2)) + 0.5).to(kind)
    tl.atomic_add(sums, units, mask & (units > 0), sem="relaxed")
