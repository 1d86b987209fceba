"""The semirings' values: a float64 mantissa m and its own exponent e, in one of four formats.

| `FORMAT` | A value | In memory |
|---|---|---|
| split | (m, e) is m * 2^e, with a whole float32 e. A sweep needs no `exp` or `log` | one word |
| logs | (m, e) is m * exp(e), with a float64 e. For float64 scores | its log |
| tropical | the same, but m stays 1 and a sum is a maximum | its log |
| dual | as logs, with a third part: the derivative of m | its log, then that log's derivative |

A word is an int64, so that it takes one load or one gather.

Zero has the exponent `-inf`. A score of NaN or `+inf` gets a huge exponent, which outweighs every
path without it and vanishes with every impossible one. So no maximum ever sees a NaN.
"""

import math
from typing import Any

import triton.language as tl
from lattice.kernels.interface import LARGEST_CHANGE
from lattice.kernels.triton.jit import helper

INFINITY = tl.constexpr(math.inf)
_LN2 = tl.constexpr(math.log(2))
_SPOILED_SPLIT = tl.constexpr(2.0**110)
_SPOILED = tl.constexpr(1e250)
_LARGEST_CHANGE = tl.constexpr(LARGEST_CHANGE)


@helper
def double(value: tl.constexpr) -> Any:
    """Return a float64 constant. A bare one would be rounded to float32."""
    return tl.full((), value, tl.float64)


@helper
def from_log(x: tl.tensor, FORMAT: tl.constexpr) -> Any:
    """In the dual format, `directed` must follow."""
    wide = x.to(tl.float64)
    if FORMAT == "split":
        exponent = tl.floor(x.to(tl.float32) * (1 / _LN2) + 0.5)
        r = wide - exponent.to(tl.float64) * double(_LN2)
        r = tl.where(tl.abs(r) < 1, r, 0)
        # exp(r), within 1e-9. The small terms need only float32.
        s = r.to(tl.float32)
        tail = (
            (((s * (1 / 362880) + 1 / 40320) * s + 1 / 5040) * s + 1 / 720) * s + 1 / 120
        ) * s + 1 / 24
        mantissa = (((tail.to(tl.float64) * r + double(1 / 6)) * r + 0.5) * r + 1) * r + 1
        exponent = tl.where(exponent < _SPOILED_SPLIT, exponent, _SPOILED_SPLIT)
    else:
        mantissa = tl.full(x.shape, 1, tl.float64)
        exponent = tl.where(wide < double(_SPOILED), wide, double(_SPOILED))
    return mantissa, exponent


@helper
def directed(value: tl.tuple, change: tl.tensor) -> Any:
    """Give the result of `from_log` the derivative `change`. One that is not finite spoils it."""
    wide, largest = change.to(tl.float64), double(_LARGEST_CHANGE)
    is_finite = tl.abs(wide) < INFINITY
    exponent = tl.where(is_finite | (value[1] == -INFINITY), value[1], double(_SPOILED))
    return (
        value[0],
        exponent,
        tl.where(is_finite, tl.minimum(tl.maximum(wide, -largest), largest), 0),
    )


@helper
def to_log(value: tl.tuple, FORMAT: tl.constexpr) -> Any:
    if FORMAT == "split":
        is_spoiled = value[1] > _SPOILED_SPLIT / 2
        result = tl.log(value[0]) + value[1].to(tl.float64) * double(_LN2)
    else:
        is_spoiled = value[1] > double(_SPOILED / 2)
        result = value[1] if FORMAT == "tropical" else tl.log(value[0]) + value[1]
    return tl.where(is_spoiled, float("nan"), result)


@helper
def derivative(value: tl.tuple) -> Any:
    """Return the derivative of a dual value's log."""
    return tl.where(value[1] > -INFINITY, value[2] / value[0], 0)


@helper
def scale(exponent: tl.tensor, FORMAT: tl.constexpr) -> Any:
    """Return the float64 factor that an exponent below 700 stands for; 0 for NaN."""
    bounded = tl.where(exponent > -1023, exponent, -1023)
    if FORMAT == "split":
        factor = ((bounded.to(tl.int32) + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
    else:
        factor = tl.exp(bounded)
    return factor


@helper
def pack(value: tl.tuple, FORMAT: tl.constexpr) -> Any:
    """Return a value's first word. In the split format: the exponent and 32 bits of mantissa."""
    if FORMAT == "split":
        bits = value[0].to(tl.int64, bitcast=True) + (1 << 19)
        own = ((bits >> 52).to(tl.int32) - 1023).to(tl.float32)
        whole = tl.minimum(value[1] + own, _SPOILED_SPLIT)
        word = (whole.to(tl.int32, bitcast=True).to(tl.int64) << 32) | ((bits >> 20) & 0xFFFFFFFF)
    else:
        log = value[1] if FORMAT == "tropical" else value[1] + tl.log(value[0])
        word = log.to(tl.int64, bitcast=True)
    return word


@helper
def unpack(word: tl.tensor, is_real: tl.tensor, FORMAT: tl.constexpr) -> Any:
    """Return (m, e) of a first word where `is_real`, and zero elsewhere."""
    if FORMAT == "split":
        mantissa = (((word & 0xFFFFFFFF) << 20) | (1023 << 52)).to(tl.float64, bitcast=True)
        exponent = (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    else:
        mantissa = tl.full(word.shape, 1, tl.float64)
        exponent = word.to(tl.float64, bitcast=True)
    return mantissa, tl.where(is_real, exponent, -INFINITY)


@helper
def at(pointer: tl.tensor, index: tl.tensor, FORMAT: tl.constexpr) -> Any:
    """Return where value `index` lies, among words or logs."""
    return pointer + index.to(tl.int64) * 2 if FORMAT == "dual" else pointer + index


@helper
def load(words: tl.tensor, index: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> Any:
    place = at(words, index, FORMAT)
    m, e = unpack(tl.load(place, mask, other=0), mask, FORMAT)
    if FORMAT == "dual":
        return m, e, tl.load(place + 1, mask, other=0).to(tl.float64, bitcast=True)
    else:
        return m, e


@helper
def store(
    words: tl.tensor, index: tl.tensor, value: tl.tuple, mask: tl.tensor, FORMAT: tl.constexpr
) -> None:
    place = at(words, index, FORMAT)
    tl.store(place, pack(value, FORMAT), mask)
    if FORMAT == "dual":
        tl.store(place + 1, derivative(value).to(tl.int64, bitcast=True), mask)


@helper
def load_log(logs: tl.tensor, index: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> Any:
    place = at(logs, index, FORMAT)
    value = from_log(tl.load(place, mask, other=-INFINITY), FORMAT)
    if FORMAT == "dual":
        return directed(value, tl.load(place + 1, mask, other=0))
    else:
        return value


@helper
def store_log(
    logs: tl.tensor, index: tl.tensor, value: tl.tuple, mask: tl.tensor, FORMAT: tl.constexpr
) -> None:
    place = at(logs, index, FORMAT)
    tl.store(place, to_log(value, FORMAT), mask)
    if FORMAT == "dual":
        tl.store(place + 1, derivative(value), mask)


@helper
def zeros(SIZE: tl.constexpr, FORMAT: tl.constexpr) -> Any:
    exponent = tl.full((SIZE,), -INFINITY, tl.float32 if FORMAT == "split" else tl.float64)
    if FORMAT == "dual":
        return tl.zeros((SIZE,), tl.float64), exponent, tl.zeros((SIZE,), tl.float64)
    else:
        return tl.zeros((SIZE,), tl.float64), exponent


@helper
def times(a: tl.tuple, b: tl.tuple, FORMAT: tl.constexpr) -> Any:
    if FORMAT == "dual":
        return a[0] * b[0], a[1] + b[1], a[0] * b[2] + a[2] * b[0]
    else:
        return a[0] * b[0], a[1] + b[1]


@helper
def plus(a: tl.tuple, b: tl.tuple, FORMAT: tl.constexpr) -> Any:
    top = tl.maximum(a[1], b[1])
    if FORMAT == "tropical":
        return a[0], top
    else:
        is_larger, factor = b[1] > a[1], scale(-tl.abs(a[1] - b[1]), FORMAT)
        mantissa = _add(a[0], b[0], is_larger, factor)
        if FORMAT == "dual":
            return mantissa, top, _add(a[2], b[2], is_larger, factor)
        else:
            return mantissa, top


@helper
def _add(a: tl.tensor, b: tl.tensor, b_is_larger: tl.tensor, factor: tl.tensor) -> Any:
    return tl.where(b_is_larger, b, a) + tl.where(b_is_larger, a, b) * factor


@helper
def plus_along(value: tl.tuple, FORMAT: tl.constexpr) -> Any:
    """Add up the first axis."""
    top = tl.max(value[1], 0)
    if FORMAT == "tropical":
        return tl.full(top.shape, 1, tl.float64), top
    else:
        factor = scale(value[1] - top, FORMAT)
        if FORMAT == "dual":
            return tl.sum(value[0] * factor, 0), top, tl.sum(value[2] * factor, 0)
        else:
            return tl.sum(value[0] * factor, 0), top


@helper
def as_divisor(total: tl.tuple, FORMAT: tl.constexpr) -> Any:
    """Return what `posterior` needs of the total."""
    if FORMAT == "dual":
        return 1 / total[0], total[1], derivative(total)
    else:
        return 1 / total[0], total[1]


@helper
def posterior(paths: tl.tuple, divisor: tl.tuple, FORMAT: tl.constexpr) -> Any:
    """Return the share of the total that `paths` have; in the dual format, its derivative."""
    excess = paths[1] - divisor[1]
    factor = scale(tl.where(excess > 200, 200, excess), FORMAT)
    if FORMAT == "dual":
        share = (paths[2] - paths[0] * divisor[2]) * divisor[0] * factor
    else:
        share = paths[0] * divisor[0] * factor
    return share


@helper
def collect(sums: tl.tensor, share: tl.tensor, mask: tl.tensor, SIGNED: tl.constexpr) -> None:
    """Add a `share` of size up to 1 to fixed-point `sums`, in any order alike."""
    kind: tl.constexpr = sums.dtype.element_ty
    units = tl.minimum(share, 1) * double(2.0 ** (kind.primitive_bitwidth - 2)) + 0.5
    if SIGNED:
        units = tl.floor(tl.maximum(units, double(-(2.0 ** (kind.primitive_bitwidth - 2)))))
    whole = units.to(kind)
    tl.atomic_add(sums, whole, mask & (whole != 0 if SIGNED else whole > 0), sem="relaxed")
