"""float32 probabilities with one scale for a whole row: the fast format for `Leaky`.

After the leak, every state holds at least `coefficient * leak[state]` of its row's mass. While
that is far above float32's smallest number, underflow loses nothing. A step where it is not turns
the scale into NaN, and the caller repeats that sequence in the format of `split.py`, whose names
these are.
"""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu import memory, simd
from lattice.kernels.cpu.exponential import power_of_two, split_exp
from lattice.kernels.cpu.jit import inline

LANES = 16
DTYPE = np.float32
PARTS = 1
SHARES_A_SCALE = True
IN_PAIRS = NEEDS_TIDYING = False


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
def select(mask: Any, a: Any, b: Any) -> Any:
    return simd.select(mask, a, b)


@inline
def zero() -> Any:
    return simd.splat(np.float32(0), LANES)


@inline
def times(a: Any, b: Any) -> Any:
    return a * b


@inline
def plus(a: Any, b: Any) -> Any:
    return a + b


@inline
def plus_two(a: Any, b: Any, c: Any) -> Any:
    return a + (b + c)


@inline
def plus_lanes(a: Any) -> Any:
    return simd.splat(simd.sum_of_lanes(a), LANES)


@inline
def tidy(a: Any) -> Any:
    return a


@inline
def from_log(x: Any, precise: bool) -> Any:
    mantissa, exponent = split_exp(x, False)
    return simd.convert(mantissa * power_of_two(simd.smaller(exponent, 1000.0)), np.float32)


@inline
def to_log(a: Any, lane: int) -> float:
    return math.log(np.float64(simd.lane(a, lane)))


@inline
def share(a: Any, total: Any) -> Any:
    return a


@inline
def rescale(a: Any, mass: Any) -> Any:
    return a * (1.0 / mass)


@inline
def log_scale(mass: Any, lane: int, least: float) -> float:
    # The factor as it was rounded, so that its rounding adds no error.
    is_safe = least < simd.lane(mass, lane) < 1e30
    return -to_log(1.0 / mass, lane) if is_safe else math.nan
