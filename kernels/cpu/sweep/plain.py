"""A step by state in plain float64, for graphs with many arcs into a state.

The origin's row is written once as plain numbers, relative to each sequence's largest exponent, so
that an arc costs one multiply-add. What underflows there is far below any sum that is accepted, and
a state whose sum is too small is done again in the full format.
"""

import math
from typing import Any

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Values
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.indices import Index
from lattice.kernels.cpu.plan.plan import SlotArcs
from lattice.kernels.cpu.simd.memory import read
from lattice.kernels.cpu.sweep.constants import ACROSS, LANES, numbers
from lattice.kernels.cpu.sweep.pull import Step, along, fetch, pull

_LEAST_SUM = 2.0**-600
"""The smallest sum that is accepted.

A term that underflows has one factor below 2^-1022. Its other factors are mantissas and a weight
that `plain_weights` bounds, so it is far below this.
"""


@inline
def pull_by_state(
    rows: Values, plain: Values | None, arcs: SlotArcs, step: Step, table: Values, column: Index
) -> None:
    """Do what `pull` does, in plain numbers if there is a row `plain` for them."""
    if plain is None:
        pull(rows, arcs, step, table, column)
    else:
        pull_plainly(rows, plain, arcs, step, table, column)


@inline
def flatten(rows: Values, plain: Values, step: Step) -> Any:
    """Fill `plain` from the origin, and return the exponent that was taken out."""
    top = simd.splat(-math.inf, LANES)
    for at in range(step.low * LANES, step.high * LANES, LANES):
        top = simd.larger(numbers.plain_exponent(numbers.load(rows, step.origin + at)), top)
    top = top if ACROSS else simd.splat(simd.largest_lane(top), LANES)
    for at in range(step.low * LANES, step.high * LANES, LANES):
        numbers.store_plain(plain, step.margin + at, numbers.load(rows, step.origin + at), top)
    return top


@inline
def add_slot(sums: Any, plain: Values, weights: Values, index: Index, slot: int) -> Any:
    """Return `sums` plus what arrives along the arcs of `slot`."""
    simd.keep_rolled()
    if ACROSS:
        weight = numbers.broadcast_plain(weights, slot)
        source = numbers.load_plain(plain, read(index.run, slot))
    else:
        run = read(index.run, slot)
        if run >= 0:
            source = numbers.load_plain(plain, run)
        else:
            source = numbers.gather_plain(plain, 0, index.lanes, slot * LANES)
        weight = numbers.load_plain(weights, slot * LANES)
    return numbers.plain_multiply_add(sums, source, weight)


@inline
def pull_plainly(
    rows: Values, plain: Values, arcs: SlotArcs, step: Step, table: Values, column: Index
) -> None:
    top = flatten(rows, plain, step)
    for block in range(step.low, step.high):
        begin, end = read(arcs.first, step.base + block), read(arcs.first, step.base + block + 1)
        sums = numbers.plain_zero()
        for slot in range(begin, end):
            sums = add_slot(sums, plain, arcs.plain, arcs.source, slot)
        value, mass = numbers.from_plain(sums, top)
        is_doubtful = (mass < _LEAST_SUM) & (top > -math.inf)
        if simd.any_lane(is_doubtful):
            exact = numbers.zero()
            for slot in range(begin, end):
                exact = numbers.plus(exact, along(rows, arcs, step, block, slot, 0))
            value = numbers.select(is_doubtful, exact, value)
        if step.forward:
            value = numbers.times(value, fetch(table, step.frame, column, step.base + block))
        numbers.store(rows, step.row + block * LANES, value)
