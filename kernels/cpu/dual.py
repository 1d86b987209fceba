"""The expectation semiring: the numbers of `split.py`, each with its derivative.

A value (m, e, d) is the probability m * 2^e, which changes by d * 2^e along the direction.
"""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu import memory, simd, split
from lattice.kernels.cpu.exponential import power_of_two
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.split import log_scale, rescale, share, to_log
from lattice.kernels.interface import LARGEST_CHANGE

__all__ = ["log_scale", "rescale", "share", "to_log"]

LANES = 8
DTYPE = np.float64
PARTS = 3
SHARES_A_SCALE = IN_PAIRS = False
NEEDS_TIDYING = True


@inline
def load(values: Any, at: int) -> Any:
    m, e, d = values
    return memory.load(m, at, LANES), memory.load(e, at, LANES), memory.load(d, at, LANES)


@inline
def broadcast(values: Any, at: int) -> Any:
    m, e = split.broadcast(values, at)
    return m, e, simd.splat(memory.read(values[2], at), LANES)


@inline
def gather(values: Any, base: int, index: Any, at: int) -> Any:
    return (
        memory.gather(values[0], base, index, at, LANES, 1),
        memory.gather(values[1], base, index, at, LANES, 1),
        memory.gather(values[2], base, index, at, LANES, 1),
    )


@inline
def store(values: Any, at: int, value: Any) -> None:
    memory.store(values[0], at, value[0])
    memory.store(values[1], at, value[1])
    memory.store(values[2], at, value[2])


@inline
def shifted_up(lower: Any, upper: Any) -> Any:
    one, two = split.shifted_up(lower, upper)
    by_one, by_two = simd.slide(lower[2], upper[2], 7), simd.slide(lower[2], upper[2], 6)
    return (one[0], one[1], by_one), (two[0], two[1], by_two)


@inline
def shifted_down(lower: Any, upper: Any) -> Any:
    one, two = split.shifted_down(lower, upper)
    by_one, by_two = simd.slide(lower[2], upper[2], 1), simd.slide(lower[2], upper[2], 2)
    return (one[0], one[1], by_one), (two[0], two[1], by_two)


@inline
def select(mask: Any, a: Any, b: Any) -> Any:
    m, e = split.select(mask, a, b)
    return m, e, simd.select(mask, a[2], b[2])


@inline
def zero() -> Any:
    m, e = split.zero()
    return m, e, m


@inline
def times(a: Any, b: Any) -> Any:
    return a[0] * b[0], a[1] + b[1], a[0] * b[2] + a[2] * b[0]


# A derivative adds up as a mantissa does, and the compiler finds what the two have in common.


@inline
def plus(a: Any, b: Any) -> Any:
    m, e = split.plus(a, b)
    return m, e, split.plus((a[2], a[1]), (b[2], b[1]))[0]


@inline
def plus_two(a: Any, b: Any, c: Any) -> Any:
    m, e = split.plus_two(a, b, c)
    return m, e, split.plus_two((a[2], a[1]), (b[2], b[1]), (c[2], c[1]))[0]


@inline
def plus_lanes(a: Any) -> Any:
    m, e = split.plus_lanes(a)
    return m, e, split.plus_lanes((a[2], a[1]))[0]


@inline
def tidy(a: Any) -> Any:
    m, moved = split.tidy((a[0], simd.splat(0.0, LANES)))
    return m, a[1] + moved, a[2] * power_of_two(0.0 - moved)


@inline
def from_log(x: Any, precise: bool) -> Any:
    """Always precisely, because an entropy is the small difference of two large sums."""
    m, e = split.from_log(x, True)
    return m, e, simd.splat(0.0, LANES)


@inline
def directed(a: Any, change: Any) -> Any:
    """Give the constant `a`'s log the derivative `change`. One that is not finite spoils it."""
    bounded = simd.smaller(simd.larger(change, -LARGEST_CHANGE), LARGEST_CHANGE)
    is_sound = (change * 0.0 == 0.0) | (a[1] == -math.inf)
    return a[0], simd.select(is_sound, a[1], split.SPOILED), a[0] * bounded


@inline
def derivative(a: Any, lane: int) -> float:
    """Return the derivative of one lane's log."""
    is_zero = simd.lane(a[1], lane) == -math.inf
    result: float = 0.0 if is_zero else simd.lane(a[2], lane) / simd.lane(a[0], lane)
    return result


@inline
def posterior(a: Any, total: Any) -> Any:
    """Return the derivative of `a / total`."""
    return split.posterior((a[2] - a[0] * (total[2] / total[0]), a[1]), total)
