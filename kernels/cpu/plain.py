"""A step by state in plain float64, for graphs with many arcs into a state.

The origin's row is written once as plain numbers, relative to each sequence's largest exponent, so
that an arc costs one multiply-add. What underflows there is far below any sum that is accepted, and
a state whose sum is too small is done again in the full format. `sweep.py` says what the constants
mean.
"""

import math
from typing import Any

from lattice.kernels.cpu import memory, simd
from lattice.kernels.cpu import split as numbers
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.exponential import power_of_two
from lattice.kernels.cpu.indices import Index
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.memory import read
from lattice.kernels.cpu.plan import Arcs, Values
from lattice.kernels.cpu.pull import Step, along, fetch, pull

ACROSS = DUAL = False
HAS_PLAIN = True
LANES = 8

_LEAST_SUM = 2.0**-600
"""A lost term has a factor below 2^-1022. The others are mantissas, and a bounded weight."""


@inline
def pull_by_state(
    rows: Values, plain: Values, arcs: Arcs, step: Step, table: Values, column: Index
) -> None:
    """Do what `pull` does, in plain numbers if the plan has weights for that."""
    if HAS_PLAIN:  # noqa: SIM102 (Numba drops a branch only if its test is one constant.)
        if len(arcs.plain[0]):
            pull_plainly(rows, plain, arcs, step, table, column)
            return
    pull(rows, arcs, step, table, column)


@inline
def flatten(rows: Values, plain: Values, step: Step) -> Any:
    """Fill `plain` from the origin, and return the exponent that was taken out."""
    top = simd.splat(-math.inf, LANES)
    for at in range(step.low * LANES, step.high * LANES, LANES):
        top = simd.larger(numbers.load(rows, step.origin + at)[1], top)
    top = top if ACROSS else simd.splat(simd.largest_lane(top), LANES)
    for at in range(step.low * LANES, step.high * LANES, LANES):
        value = numbers.load(rows, step.origin + at)
        factor = power_of_two(value[1] - top)
        memory.store(plain[0], step.margin + at, value[0] * factor)
        if DUAL:
            memory.store(plain[1], step.margin + at, value[2] * factor)
    return top


@inline
def source_of(row: Array, index: Index, slot: int) -> Any:
    run = read(index.run, slot)
    if ACROSS or run >= 0:
        return memory.load(row, run, LANES)
    return memory.gather(row, 0, index.lanes, slot * LANES, LANES, 1)


@inline
def weight_of(weights: Array, slot: int) -> Any:
    simd.keep_rolled()
    if ACROSS:
        return simd.splat(read(weights, slot), LANES)
    return memory.load(weights, slot * LANES, LANES)


@inline
def pull_plainly(
    rows: Values, plain: Values, arcs: Arcs, step: Step, table: Values, column: Index
) -> None:
    top = flatten(rows, plain, step)
    for block in range(step.low, step.high):
        begin, end = read(arcs.first, step.base + block), read(arcs.first, step.base + block + 1)
        mass = change = simd.splat(0.0, LANES)
        for slot in range(begin, end):
            source, weight = source_of(plain[0], arcs.source, slot), weight_of(arcs.plain[0], slot)
            mass = mass + source * weight
            if DUAL:
                own = source * weight_of(arcs.plain[1], slot)
                change = change + (source_of(plain[1], arcs.source, slot) * weight + own)
        value = numbers.tidy((mass, top, change) if DUAL else (mass, top))
        is_doubtful = (mass < _LEAST_SUM) & (top > -math.inf)
        if simd.any_lane(is_doubtful):
            exact = numbers.zero()
            for slot in range(begin, end):
                exact = numbers.plus(exact, along(rows, arcs, step, block, slot, 0))
            value = numbers.select(is_doubtful, exact, value)
        if step.forward:
            value = numbers.times(value, fetch(table, 0, column, step.base + block))
        numbers.store(rows, step.row + block * LANES, value)
