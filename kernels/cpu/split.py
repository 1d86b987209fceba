"""Probabilities as a float64 mantissa and their own exponent: m * 2^e.

They have the range of logs and the relative precision of probabilities, and the sweeps need no
`exp` or `log`. Zero has the exponent `-inf`. A score of NaN or `+inf` gets a huge exponent, which
outweighs every path without it and vanishes with every impossible one.

`scaled.py`, `tropical.py` and `dual.py` offer the same names, as far as their sweeps need them.
A value is one vector's worth of numbers; `values` is storage.
"""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu import memory, simd
from lattice.kernels.cpu.exponential import LN2, power_of_two, split_exp
from lattice.kernels.cpu.jit import inline

LANES = 8
DTYPE = np.float64
PARTS = 2
SHARES_A_SCALE = False
"""Whether a whole row has one scale, kept apart as a log."""
IN_PAIRS = True
"""Whether storage that is gathered from keeps each number's parts together."""
NEEDS_TIDYING = True
SPOILED = 1e250

_PAIRS = 2 * LANES


@inline
def load(values: Any, at: int) -> Any:
    """`values` is two arrays, or one array of pairs, which takes half the loads to gather."""
    if len(values) == 1:
        return simd.unzip(memory.load(values[0], 2 * at, _PAIRS))
    return memory.load(values[0], at, LANES), memory.load(values[-1], at, LANES)


@inline
def broadcast(values: Any, at: int) -> Any:
    mantissa, exponent = memory.read(values[0], at), memory.read(values[1], at)
    return simd.splat(mantissa, LANES), simd.splat(exponent, LANES)


@inline
def gather(values: Any, base: int, index: Any, at: int) -> Any:
    (pairs,) = values
    return simd.unzip(memory.gather(pairs, base, index, at, LANES, 2))


@inline
def store(values: Any, at: int, value: Any) -> None:
    if len(values) == 1:
        memory.store(values[0], 2 * at, simd.zip_lanes(value[0], value[1]))
    else:
        memory.store(values[0], at, value[0])
        memory.store(values[-1], at, value[1])


@inline
def shifted_up(lower: Any, upper: Any) -> Any:
    """Return `upper` moved up by one lane and by two, with lanes from `lower` moving in."""
    one = simd.slide(lower[0], upper[0], 7), simd.slide(lower[1], upper[1], 7)
    return one, (simd.slide(lower[0], upper[0], 6), simd.slide(lower[1], upper[1], 6))


@inline
def shifted_down(lower: Any, upper: Any) -> Any:
    """Return `lower` moved down by one lane and by two, with lanes from `upper` moving in."""
    one = simd.slide(lower[0], upper[0], 1), simd.slide(lower[1], upper[1], 1)
    return one, (simd.slide(lower[0], upper[0], 2), simd.slide(lower[1], upper[1], 2))


@inline
def select(mask: Any, a: Any, b: Any) -> Any:
    return simd.select(mask, a[0], b[0]), simd.select(mask, a[1], b[1])


@inline
def zero() -> Any:
    return simd.splat(0.0, LANES), simd.splat(-math.inf, LANES)


@inline
def times(a: Any, b: Any) -> Any:
    return a[0] * b[0], a[1] + b[1]


@inline
def plus(a: Any, b: Any) -> Any:
    exponent = simd.larger(a[1], b[1])
    return a[0] * power_of_two(a[1] - exponent) + b[0] * power_of_two(b[1] - exponent), exponent


@inline
def plus_two(a: Any, b: Any, c: Any) -> Any:
    exponent = simd.larger(a[1], simd.larger(b[1], c[1]))
    rest = b[0] * power_of_two(b[1] - exponent) + c[0] * power_of_two(c[1] - exponent)
    return a[0] * power_of_two(a[1] - exponent) + rest, exponent


@inline
def plus_lanes(a: Any) -> Any:
    """Return the sum of all lanes, in every lane."""
    exponent = simd.splat(simd.largest_lane(a[1]), LANES)
    return simd.splat(simd.sum_of_lanes(a[0] * power_of_two(a[1] - exponent)), LANES), exponent


@inline
def tidy(a: Any) -> Any:
    """Move the mantissa's own exponent into `e`. Every few steps is often enough."""
    bits = simd.reinterpret(a[0], np.int64)
    mantissa = simd.reinterpret((bits & (2**52 - 1)) | (1023 << 52), np.float64)
    own = simd.reinterpret((bits >> 52) | (1075 << 52), np.float64) - (2.0**52 + 1023)
    return mantissa, a[1] + own


@inline
def from_log(x: Any, precise: bool) -> Any:
    """Return exp of float64 lanes."""
    mantissa, exponent = split_exp(x, precise)
    return mantissa, simd.smaller(exponent, SPOILED)


@inline
def to_log(a: Any, lane: int) -> float:
    """Return the log of one lane."""
    exponent = simd.lane(a[1], lane)
    if exponent > 0.5 * SPOILED:
        return math.nan
    result: float = math.log(simd.lane(a[0], lane)) + exponent * LN2
    return result


@inline
def share(a: Any, total: Any) -> Any:
    """Return plain numbers proportional to `a`, near 1 where `a` is near `total`."""
    return a[0] * power_of_two(simd.smaller(simd.larger(a[1] - total[1], -1023.0), 400.0))


@inline
def posterior(a: Any, total: Any) -> Any:
    """Return `a / total` as plain numbers."""
    return share(a, total) * (1.0 / total[0])


@inline
def rescale(a: Any, mass: Any) -> Any:
    """Return `a` in the scale that follows from its row's `mass`."""
    return a


@inline
def log_scale(mass: Any, lane: int, least: float) -> float:
    """Return the log of the factor that `rescale` takes out."""
    return 0.0
