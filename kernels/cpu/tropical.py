"""float64 logs, with a maximum for a sum. The names are those of `split.py`.

A score of NaN or `+inf` becomes a huge number, which outweighs every path without it and vanishes
with every impossible one.
"""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu import memory, simd
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.split import SPOILED, log_scale, rescale

__all__ = ["log_scale", "rescale"]

LANES = 8
DTYPE = np.float64
PARTS = 1
SHARES_A_SCALE = IN_PAIRS = NEEDS_TIDYING = False


@inline
def load(values: Any, at: int) -> Any:
    return memory.load(values[0], at, LANES)


@inline
def broadcast(values: Any, at: int) -> Any:
    return simd.splat(memory.read(values[0], at), LANES)


@inline
def gather(values: Any, base: int, index: Any, at: int) -> Any:
    return memory.gather(values[0], base, index, at, LANES, 1)


@inline
def store(values: Any, at: int, value: Any) -> None:
    memory.store(values[0], at, value)


@inline
def shifted_up(lower: Any, upper: Any) -> Any:
    return simd.slide(lower, upper, 7), simd.slide(lower, upper, 6)


@inline
def shifted_down(lower: Any, upper: Any) -> Any:
    return simd.slide(lower, upper, 1), simd.slide(lower, upper, 2)


@inline
def select(mask: Any, a: Any, b: Any) -> Any:
    return simd.select(mask, a, b)


@inline
def zero() -> Any:
    return simd.splat(-math.inf, LANES)


@inline
def times(a: Any, b: Any) -> Any:
    return a + b


@inline
def plus(a: Any, b: Any) -> Any:
    return simd.larger(a, b)


@inline
def plus_two(a: Any, b: Any, c: Any) -> Any:
    return simd.larger(a, simd.larger(b, c))


@inline
def plus_lanes(a: Any) -> Any:
    return simd.splat(simd.largest_lane(a), LANES)


@inline
def tidy(a: Any) -> Any:
    return a


@inline
def from_log(x: Any, precise: bool) -> Any:
    return simd.smaller(x, SPOILED)


@inline
def to_log(a: Any, lane: int) -> float:
    value: float = simd.lane(a, lane)
    return math.nan if value > 0.5 * SPOILED else value
