"""The format for `Expectation`: the numbers of `split.py`, each with its derivative.

Derivatives enter through `directed`. They leave as the imaginary part of `to_log`, and in place of
posteriors and counts.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array, Values
from lattice.kernels.cpu.formats import _single, split
from lattice.kernels.cpu.formats._poison import POISON
from lattice.kernels.cpu.formats.split import Split, plain_exponent, plain_weights
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.exponential import power_of_two
from lattice.kernels.interface.sweeps import LARGEST_CHANGE
from lattice.semirings import Expectation

__all__ = ["plain_exponent", "plain_weights"]

LANES = 8
SEMIRINGS = Expectation
DTYPE = np.float64
LOG = np.complex128
PARTS = 3
PLAIN_PARTS = 2
NEEDS_TIDYING = True


class SplitDual(NamedTuple):
    """The probabilities `mantissa * 2^exponent`, whose derivatives are `change * 2^exponent`."""

    mantissa: Any  # [LANES] float64
    exponent: Any  # [LANES] float64: whole numbers
    change: Any  # [LANES] float64


@inline
def load(values: Values, at: int) -> SplitDual:
    mantissas, exponents, changes = values
    return SplitDual(
        memory.load(mantissas, at, LANES),
        memory.load(exponents, at, LANES),
        memory.load(changes, at, LANES),
    )


@inline
def broadcast(values: Values, at: int) -> SplitDual:
    mantissas, exponents, changes = values
    return SplitDual(
        simd.splat(memory.read(mantissas, at), LANES),
        simd.splat(memory.read(exponents, at), LANES),
        simd.splat(memory.read(changes, at), LANES),
    )


@inline
def gather(values: Values, base: int, index: Array, at: int) -> SplitDual:
    mantissas, exponents, changes = values
    return SplitDual(
        memory.gather(mantissas, base, index, at, LANES, 1),
        memory.gather(exponents, base, index, at, LANES, 1),
        memory.gather(changes, base, index, at, LANES, 1),
    )


@inline
def store(values: Values, at: int, value: SplitDual) -> None:
    mantissas, exponents, changes = values
    memory.store(mantissas, at, value.mantissa)
    memory.store(exponents, at, value.exponent)
    memory.store(changes, at, value.change)


@inline
def shifted_up(lower: SplitDual, upper: SplitDual) -> tuple[SplitDual, SplitDual]:
    mantissas = _single.shifted_up(lower.mantissa, upper.mantissa)
    exponents = _single.shifted_up(lower.exponent, upper.exponent)
    changes = _single.shifted_up(lower.change, upper.change)
    by_one = SplitDual(mantissas[0], exponents[0], changes[0])
    return by_one, SplitDual(mantissas[1], exponents[1], changes[1])


@inline
def shifted_down(lower: SplitDual, upper: SplitDual) -> tuple[SplitDual, SplitDual]:
    mantissas = _single.shifted_down(lower.mantissa, upper.mantissa)
    exponents = _single.shifted_down(lower.exponent, upper.exponent)
    changes = _single.shifted_down(lower.change, upper.change)
    by_one = SplitDual(mantissas[0], exponents[0], changes[0])
    return by_one, SplitDual(mantissas[1], exponents[1], changes[1])


@inline
def select(mask: Any, a: SplitDual, b: SplitDual) -> SplitDual:
    return SplitDual(
        simd.select(mask, a.mantissa, b.mantissa),
        simd.select(mask, a.exponent, b.exponent),
        simd.select(mask, a.change, b.change),
    )


@inline
def zero() -> SplitDual:
    mantissa, exponent = split.zero()
    return SplitDual(mantissa, exponent, mantissa)


@inline
def times(a: SplitDual, b: SplitDual) -> SplitDual:
    mantissa, exponent = a.mantissa * b.mantissa, a.exponent + b.exponent
    return SplitDual(mantissa, exponent, a.mantissa * b.change + a.change * b.mantissa)


# A derivative adds up as a mantissa does, and the compiler finds what the two sums have in common.


@inline
def _value(a: SplitDual) -> Split:
    return Split(a.mantissa, a.exponent)


@inline
def _derivative(a: SplitDual) -> Split:
    return Split(a.change, a.exponent)


@inline
def plus(a: SplitDual, b: SplitDual) -> SplitDual:
    mantissa, exponent = split.plus(_value(a), _value(b))
    return SplitDual(mantissa, exponent, split.plus(_derivative(a), _derivative(b)).mantissa)


@inline
def plus_two(a: SplitDual, b: SplitDual, c: SplitDual) -> SplitDual:
    mantissa, exponent = split.plus_two(_value(a), _value(b), _value(c))
    change = split.plus_two(_derivative(a), _derivative(b), _derivative(c)).mantissa
    return SplitDual(mantissa, exponent, change)


@inline
def plus_lanes(a: SplitDual) -> SplitDual:
    mantissa, exponent = split.plus_lanes(_value(a))
    return SplitDual(mantissa, exponent, split.plus_lanes(_derivative(a)).mantissa)


@inline
def tidy(a: SplitDual) -> SplitDual:
    mantissa, moved = split.tidy(Split(a.mantissa, simd.splat(0.0, LANES)))
    return SplitDual(mantissa, a.exponent + moved, a.change * power_of_two(0.0 - moved))


@inline
def from_log(x: Any, precise: bool) -> SplitDual:
    """Return constants. They are always precise: an entropy is a small difference of large sums."""
    mantissa, exponent = split.from_log(x, True)
    return SplitDual(mantissa, exponent, simd.splat(0.0, LANES))


@inline
def directed(a: SplitDual, change: Any) -> SplitDual:
    """Give the log of the constant `a` the derivative `change`.

    A change that is not finite poisons `a` like a score of NaN, unless `a` is zero.
    """
    bounded = simd.smaller(simd.larger(change, -LARGEST_CHANGE), LARGEST_CHANGE)
    is_sound = (change * 0.0 == 0.0) | (a.exponent == -math.inf)
    return SplitDual(a.mantissa, simd.select(is_sound, a.exponent, POISON), a.mantissa * bounded)


@inline
def to_log(a: SplitDual, lane: int) -> complex:
    """Return the log of one lane, with the log's derivative as the imaginary part."""
    is_zero = simd.lane(a.exponent, lane) == -math.inf
    derivative = 0.0 if is_zero else simd.lane(a.change, lane) / simd.lane(a.mantissa, lane)
    return complex(split.to_log(_value(a), lane), derivative)


@inline
def share(a: SplitDual, total: SplitDual) -> Any:
    return split.share(_value(a), _value(total))


@inline
def summand(a: SplitDual, total: SplitDual) -> Any:
    """Return the derivative of the posterior `a / total`."""
    change = a.change - a.mantissa * (total.change / total.mantissa)
    return split.share(Split(change, a.exponent), _value(total)) * (1.0 / total.mantissa)


@inline
def normalised(sums: Any, scale: Any) -> Any:
    """Return `sums` as they are, since the derivatives of a frame's posteriors add up to 0."""
    return sums


@inline
def count(counts: Array, at: int, mask: Any, a: SplitDual, total: SplitDual) -> None:
    change = simd.select(mask, summand(a, total), 0.0)
    memory.store(counts, at, memory.load(counts, at, LANES) + change)


# A plain value is a pair of vectors: probabilities, and their derivatives.


@inline
def load_plain(plain: Values, at: int) -> Any:
    return memory.load(plain[0], at, LANES), memory.load(plain[1], at, LANES)


@inline
def gather_plain(plain: Values, base: int, index: Array, at: int) -> Any:
    mass = memory.gather(plain[0], base, index, at, LANES, 1)
    return mass, memory.gather(plain[1], base, index, at, LANES, 1)


@inline
def broadcast_plain(plain: Values, at: int) -> Any:
    mass, change = memory.read(plain[0], at), memory.read(plain[1], at)
    return simd.splat(mass, LANES), simd.splat(change, LANES)


@inline
def store_plain(plain: Values, at: int, a: SplitDual, top: Any) -> None:
    factor = power_of_two(a.exponent - top)
    memory.store(plain[0], at, a.mantissa * factor)
    memory.store(plain[1], at, a.change * factor)


@inline
def plain_zero() -> Any:
    return simd.splat(0.0, LANES), simd.splat(0.0, LANES)


@inline
def plain_multiply_add(sums: Any, source: Any, weight: Any) -> Any:
    mass, change = sums
    by_weight = source[0] * weight[1]
    return mass + source[0] * weight[0], change + (source[1] * weight[0] + by_weight)


@inline
def from_plain(sums: Any, top: Any) -> tuple[SplitDual, Any]:
    mass, change = sums
    return tidy(SplitDual(mass, top, change)), mass
