"""One step of the recursion: from one row to the next, along the arcs.

`table` holds the frame's scores, and `column` says where each vector of sites finds its own there.
"""

from typing import Any, NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Values
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.indices import EVEN_ALIKE, Index
from lattice.kernels.cpu.plan.plan import SLOTS_AHEAD, SlotArcs
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.memory import EvenAlike, read
from lattice.kernels.cpu.sweep.constants import ACROSS, BAND, FANS, LANES, numbers


class Step(NamedTuple):
    """Where a step reads and writes."""

    origin: int  # the row that it reads
    row: int  # the row that it fills
    margin: int  # `Plan.margin`, which both rows and the places of an `Index` include
    base: int
    low: int  # the range of blocks that it fills
    high: int
    forward: bool
    frame: int  # where its scores begin in the table


@inline
def fetch(values: Values, origin: int, index: Index, at: int) -> Any:
    """Return the vector that entry `at` of `index` names."""
    run = read(index.run, at)
    if ACROSS or run >= 0:
        return numbers.load(values, origin + run)
    if BAND and run == EVEN_ALIKE:
        return numbers.gather(values, origin, EvenAlike(index.lanes), at * LANES)
    return numbers.gather(values, origin, index.lanes, at * LANES)


@inline
def constant(values: Values, at: int) -> Any:
    """Return a vector of the graph's own numbers, which are the same for every sequence."""
    simd.keep_rolled()
    return numbers.broadcast(values, at) if ACROSS else numbers.load(values, at * LANES)


@inline
def along(rows: Values, arcs: SlotArcs, step: Step, block: int, slot: int, k: int) -> Any:
    """Return what arrives along the arcs of `slot`, the block's k-th, before any score."""
    if BAND:
        offset = read(arcs.offsets, k)
        value = numbers.load(
            rows, step.origin + block * LANES + (-offset if step.forward else offset)
        )
    else:
        value = fetch(rows, step.origin - step.margin, arcs.source, slot)
    return numbers.times(value, constant(arcs.weight, slot))


@inline
def prefetch_source(rows: Values, arcs: SlotArcs, step: Step, slot: int) -> None:
    later = read(arcs.source.run, slot + SLOTS_AHEAD)
    for part in range(len(rows)):
        memory.prefetch(rows[part], step.origin - step.margin + later)


@inline
def along_fan(rows: Values, arcs: SlotArcs, step: Step, slot: int) -> Any:
    origin = step.origin - step.margin
    value = numbers.broadcast(rows, origin + read(arcs.source.run, slot))
    if step.forward:
        partner = numbers.broadcast(rows, origin + read(arcs.fans.partner, slot))
        value = numbers.plus(value, partner)
    return numbers.times(value, constant(arcs.weight, slot))


@inline
def along_fans(rows: Values, arcs: SlotArcs, step: Step, begin: int, end: int) -> Any:
    """Return the sum of what arrives along an even number of fans."""
    value = numbers.zero()
    for slot in range(begin, end, 2):
        one, other = along_fan(rows, arcs, step, slot), along_fan(rows, arcs, step, slot + 1)
        value = numbers.plus_two(value, one, other)
    return value


@inline
def pull(rows: Values, arcs: SlotArcs, step: Step, table: Values, column: Index) -> None:
    """Take a step where labels go by state. Going backward, the origin has its scores already."""
    if BAND:
        if arcs.neighbours == 2:
            pull_neighbours(rows, arcs.weight, step, table, column, 2)
            return
        if arcs.neighbours == 3:
            pull_neighbours(rows, arcs.weight, step, table, column, 3)
            return
    if ACROSS:  # noqa: SIM102 (Numba drops the branch only if this test stands alone.)
        if arcs.prefetches:
            pull_slots(rows, arcs, step, table, column, True)
            return
    pull_slots(rows, arcs, step, table, column, False)


@inline
def pull_slots(
    rows: Values, arcs: SlotArcs, step: Step, table: Values, column: Index, prefetches: bool
) -> None:
    """`pull` for any layout. `prefetches` is a constant, so that small graphs do not test it."""
    for block in range(step.low, step.high):
        begin, end = read(arcs.first, step.base + block), read(arcs.first, step.base + block + 1)
        if FANS:
            fans = read(arcs.fans.in_block, step.base + block)
            begin += fans
        if prefetches:
            prefetch_source(rows, arcs, step, begin)
            prefetch_source(rows, arcs, step, end - 1)
            for part in range(len(rows)):
                memory.prefetch(rows[part], step.row + (block + SLOTS_AHEAD) * LANES)
        value = along(rows, arcs, step, block, begin, 0)
        if FANS:
            value = numbers.plus(value, along_fans(rows, arcs, step, begin - fans, begin))
        # Two arcs at a time, so that each addition does not depend on the one before it.
        for slot in range(begin + 1, end - 1, 2):
            if prefetches:
                prefetch_source(rows, arcs, step, slot)
                prefetch_source(rows, arcs, step, slot + 1)
            one = along(rows, arcs, step, block, slot, slot - begin)
            other = along(rows, arcs, step, block, slot + 1, slot + 1 - begin)
            value = numbers.plus_two(value, one, other)
        if (end - begin) & 1 == 0:
            value = numbers.plus(value, along(rows, arcs, step, block, end - 1, end - 1 - begin))
        if step.forward:
            value = numbers.times(value, fetch(table, step.frame, column, step.base + block))
        numbers.store(rows, step.row + block * LANES, value)


@inline
def pull_neighbours(
    rows: Values, weight: Values, step: Step, table: Values, column: Index, slots: int
) -> None:
    """`pull` for a band of the offsets 0 to `slots` - 1, which shifts lanes instead of loading."""
    ahead = 0 if step.forward else LANES
    upper = numbers.load(rows, step.origin + (step.low - 1) * LANES + ahead)
    for block in range(step.low, step.high):
        lower, upper = upper, numbers.load(rows, step.origin + block * LANES + ahead)
        if step.forward:
            stay, (one, two) = upper, numbers.shifted_up(lower, upper)
        else:
            stay, (one, two) = lower, numbers.shifted_down(lower, upper)
        slot = (step.base + block) * slots
        stay = numbers.times(stay, constant(weight, slot))
        one = numbers.times(one, constant(weight, slot + 1))
        if slots == 2:
            value = numbers.plus(stay, one)
        else:
            value = numbers.plus_two(stay, one, numbers.times(two, constant(weight, slot + 2)))
        if step.forward:
            value = numbers.times(value, fetch(table, step.frame, column, step.base + block))
        numbers.store(rows, step.row + block * LANES, value)


@inline
def pull_by_arc(rows: Values, arcs: SlotArcs, step: Step, table: Values, column: Index) -> None:
    """Take a forward step where each arc has its own label."""
    for block in range(step.low, step.high):
        begin = read(arcs.first, step.base + block)
        value = along(rows, arcs, step, block, begin, 0)
        value = numbers.times(value, fetch(table, step.frame, column, begin))
        for slot in range(begin + 1, read(arcs.first, step.base + block + 1)):
            term = along(rows, arcs, step, block, slot, slot - begin)
            value = numbers.plus(value, numbers.times(term, fetch(table, step.frame, column, slot)))
        numbers.store(rows, step.row + block * LANES, value)
