"""The format for `Tropical`: float64 logs, with a maximum for a sum."""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.formats._poison import POISON
from lattice.kernels.cpu.formats._single import (
    broadcast,
    gather,
    load,
    select,
    shifted_down,
    shifted_up,
    store,
)
from lattice.kernels.cpu.jit import inline
from lattice.semirings import Tropical

__all__ = ["broadcast", "gather", "load", "select", "shifted_down", "shifted_up", "store"]

LANES = 8
SEMIRINGS = Tropical
DTYPE = np.float64
PARTS = 1
TAKES_TILES = True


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
def from_log(x: Any, precise: bool) -> Any:
    return simd.smaller(x, POISON)


@inline
def to_log(a: Any, lane: int) -> float:
    value: float = simd.lane(a, lane)
    return math.nan if value > 0.5 * POISON else value


@inline
def to_logs(a: Any, precise: bool) -> Any:
    return simd.select(a > 0.5 * POISON, math.nan, a)


@inline
def key_of_log(log: float) -> float:
    """`from_log` of one number, for the trace back, except that NaN stays NaN.

    Keys add up along a path. The highest key is the best, and `-inf` is impossible.
    """
    return log
