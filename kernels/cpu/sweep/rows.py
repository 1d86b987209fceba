"""Passes over one row of alpha or beta, besides the step itself."""

import math
from typing import Any, NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array, Values
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.sweep.constants import ACROSS, LANES, SPAN, numbers
from lattice.kernels.cpu.sweep.pull import constant

TIDY_EVERY = 8
"""The steps from one call of `tidy` to the next."""

_PARTIAL_SUM = 32
"""This many blocks are added up on their own, so that small terms are not lost in a large sum."""


class Leak(NamedTuple):
    """The leak of one graph, in the order of one direction."""

    coefficient: float
    into: Values  # [ranks] `Plan.leak`
    base: int
    support: int  # from this block on, `into` is zero
    least_mass: float  # for the format's `log_scale`
    log_scale: Array  # [LANES] `Frame.log_scale`


@inline
def clear_around(
    rows: Values, row: int, low: int, high: int, wanted_low: int, wanted_high: int
) -> None:
    """Zero the wanted blocks outside `low` to `high`, which hold what earlier steps left there."""
    for block in range(wanted_low, min(low, wanted_high)):
        numbers.store(rows, row + block * LANES, numbers.zero())
    for block in range(max(high, wanted_low), wanted_high):
        numbers.store(rows, row + block * LANES, numbers.zero())


@inline
def tidy(rows: Values, row: int, low: int, high: int) -> None:
    for at in range(row + low * LANES, row + high * LANES, LANES):
        numbers.store(rows, at, numbers.tidy(numbers.load(rows, at)))


@inline
def dot(rows: Values, row: int, other: int, low: int, high: int) -> Any:
    """Return each sequence's sum of the products of two rows."""
    mass = numbers.zero()
    for at in range(low * LANES, high * LANES, LANES):
        product = numbers.times(numbers.load(rows, row + at), numbers.load(rows, other + at))
        mass = numbers.plus(mass, product)
    return numbers.tidy(mass if ACROSS else numbers.plus_lanes(mass))


@inline
def overwrite(rows: Values, row: int, other: int, low: int, high: int, mask: Any) -> None:
    """Copy the lanes of `mask` from the row `other`."""
    for at in range(low * LANES, high * LANES, LANES):
        value = numbers.select(mask, numbers.load(rows, other + at), numbers.load(rows, row + at))
        numbers.store(rows, row + at, value)


@inline
def mass_of(rows: Values, row: int, high: int, by: Values, base: int, weigh: bool) -> Any:
    """Return each sequence's sum over the blocks below `high`, weighted `by` if `weigh`."""
    mass = numbers.zero()
    for begin in range(0, high, _PARTIAL_SUM):
        part = numbers.zero()
        for block in range(begin, min(begin + _PARTIAL_SUM, high)):
            value = numbers.load(rows, row + block * LANES)
            if weigh:
                value = numbers.times(value, constant(by, base + block))
            part = numbers.plus(part, value)
        mass = numbers.plus(mass, part)
    return numbers.tidy(mass if ACROSS else numbers.plus_lanes(mass))


@inline
def add_leak(rows: Values, row: int, out: int, high: int, leak: Leak, forward: bool) -> None:
    """Write the blocks of `row` below `high` to the row `out`, with the leak added.

    Going forward, all states leak into `leak.into`. Going backward, it is the reverse. A format
    whose rows share a scale is rescaled here, where the row's mass is known.
    """
    coefficient, into, base, support, least_mass, log_scale = leak
    support = min(support, high)
    mass = mass_of(rows, row, high if forward else support, into, base, not forward)
    leaked = numbers.times(mass, numbers.from_log(simd.splat(math.log(coefficient), LANES), True))
    leaked = numbers.rescale(leaked, mass)
    for block in range(high):
        value = numbers.rescale(numbers.load(rows, row + block * LANES), mass)
        if not forward:
            value = numbers.plus(value, leaked)
        elif block < support:
            value = numbers.plus(value, numbers.times(leaked, constant(into, base + block)))
        numbers.store(rows, out + block * LANES, value)
    for lane in range(LANES // SPAN):
        log_scale[lane] += numbers.log_scale(mass, lane, least_mass)
