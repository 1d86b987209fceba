"""One step of the recursion: from one row to the next, along the arcs.

`sweep.py` says what the constants mean. A row is named by where it begins in `rows`, the storage
of them all. A pass visits the blocks `low` to `high` of the graph whose first block is `base`.
"""

from typing import Any, NamedTuple

from lattice.kernels.cpu import memory, simd
from lattice.kernels.cpu import split as numbers
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.indices import Index
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.memory import read
from lattice.kernels.cpu.plan import Arcs, Values

BAND = ACROSS = DUAL = False
CAN_COUNT = True
LANES = 8

_BLOCKS_AHEAD = 24


class Step(NamedTuple):
    """Where a step reads and writes."""

    origin: int  # the row that it reads
    row: int  # the row that it fills
    margin: int
    base: int
    low: int
    high: int
    forward: bool


class Shares(NamedTuple):
    """What turns a step's beta into posteriors."""

    sums: Array
    sink: Array
    twin: Index
    twin_base: int
    alpha: int  # that step's row
    total: Any
    negligible: float
    counts: Array  # by slot from `first_slot` on, and lane; empty if arcs are not counted
    first_slot: int
    is_running: Any  # the lanes whose sequences take this step


@inline
def fetch(values: Values, origin: int, index: Index, at: int) -> Any:
    """Return the vector that entry `at` of `index` names."""
    run = read(index.run, at)
    if ACROSS or run >= 0:
        return numbers.load(values, origin + run)
    return numbers.gather(values, origin, index.lanes, at * LANES)


@inline
def constant(values: Values, at: int) -> Any:
    """Return a vector of the graph's own numbers, which are the same for every sequence."""
    simd.keep_rolled()
    return numbers.broadcast(values, at) if ACROSS else numbers.load(values, at * LANES)


@inline
def along(rows: Values, arcs: Arcs, step: Step, block: int, slot: int, k: int) -> Any:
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
def pull(rows: Values, arcs: Arcs, step: Step, table: Values, column: Index) -> None:
    """Step where labels go by state. Going backward, the origin has its scores already."""
    if BAND:
        if arcs.neighbours == 2:
            pull_neighbours(rows, arcs.weight, step, table, column, 2)
            return
        if arcs.neighbours == 3:
            pull_neighbours(rows, arcs.weight, step, table, column, 3)
            return
    for block in range(step.low, step.high):
        begin, end = read(arcs.first, step.base + block), read(arcs.first, step.base + block + 1)
        value = along(rows, arcs, step, block, begin, 0)
        # Two arcs at a time, so that the sum does not wait for itself at every arc.
        for slot in range(begin + 1, end - 1, 2):
            one = along(rows, arcs, step, block, slot, slot - begin)
            other = along(rows, arcs, step, block, slot + 1, slot + 1 - begin)
            value = numbers.plus_two(value, one, other)
        if (end - begin) & 1 == 0:
            value = numbers.plus(value, along(rows, arcs, step, block, end - 1, end - 1 - begin))
        if step.forward:
            value = numbers.times(value, fetch(table, 0, column, step.base + block))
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
            value = numbers.times(value, fetch(table, 0, column, step.base + block))
        numbers.store(rows, step.row + block * LANES, value)


@inline
def pull_by_arc(rows: Values, arcs: Arcs, step: Step, table: Values, column: Index) -> None:
    """Step forward where each arc has its own label."""
    for block in range(step.low, step.high):
        begin = read(arcs.first, step.base + block)
        value = along(rows, arcs, step, block, begin, 0)
        value = numbers.times(value, fetch(table, 0, column, begin))
        for slot in range(begin + 1, read(arcs.first, step.base + block + 1)):
            term = along(rows, arcs, step, block, slot, slot - begin)
            value = numbers.plus(value, numbers.times(term, fetch(table, 0, column, slot)))
        numbers.store(rows, step.row + block * LANES, value)


@inline
def alpha_of(rows: Values, shares: Shares, margin: int, block: int) -> Any:
    """Return alpha for the states of a backward block."""
    if BAND:
        return numbers.load(rows, shares.alpha + block * LANES)
    if ACROSS:  # The row has left the cache by now, and is read out of order.
        later = read(shares.twin.run, min(block + _BLOCKS_AHEAD, len(shares.twin.run) - 1))
        memory.prefetch(rows[0], shares.alpha - margin + later)
        memory.prefetch(rows[-1], shares.alpha - margin + later)
    return fetch(rows, shares.alpha - margin, shares.twin, shares.twin_base + block)


@inline
def collect(shares: Shares, column: Index, site: int, paths: Any) -> bool:
    """Add the posteriors of `paths` to their columns' sums, and return whether any matters."""
    share = numbers.share(paths, shares.total)
    if not (ACROSS or numbers.SHARES_A_SCALE or simd.any_lane(share > shares.negligible)):
        return False
    if DUAL:
        share = numbers.posterior(paths, shares.total)
    run = read(column.run, site)
    if ACROSS or run >= 0:
        memory.store(shares.sums, run, memory.load(shares.sums, run, LANES) + share)
    else:
        memory.scatter_add(shares.sums, 0, shares.sink, site * LANES, share)
    return True


@inline
def count(shares: Shares, slot: int, paths: Any) -> None:
    if CAN_COUNT:  # noqa: SIM102 (Numba drops a branch only if its test is one constant.)
        if len(shares.counts):
            at = (slot - shares.first_slot) * LANES
            share = simd.select(shares.is_running, numbers.posterior(paths, shares.total), 0.0)
            memory.store(shares.counts, at, memory.load(shares.counts, at, LANES) + share)


@inline
def weigh_states(
    rows: Values, step: Step, table: Values, column: Index, shares: Shares
) -> tuple[int, int]:
    """Collect the posteriors of the origin's states, and multiply it by their scores.

    Returns the range of blocks whose posteriors matter.
    """
    low, high = step.high, step.low
    for block in range(step.low, step.high):
        beta = numbers.load(rows, step.origin + block * LANES)
        paths = numbers.times(alpha_of(rows, shares, step.margin, block), beta)
        if collect(shares, column, step.base + block, paths):
            low, high = min(low, block), block + 1
        scored = numbers.times(beta, fetch(table, 0, column, step.base + block))
        numbers.store(rows, step.origin + block * LANES, scored)
    return low, high


@inline
def weigh_arcs(
    rows: Values, arcs: Arcs, step: Step, table: Values, column: Index, shares: Shares
) -> tuple[int, int]:
    """Step backward, and collect each arc's posterior. Returns as `weigh_states` does."""
    low, high = step.high, step.low
    for block in range(step.low, step.high):
        alpha, beta = alpha_of(rows, shares, step.margin, block), numbers.zero()
        begin = read(arcs.first, step.base + block)
        for slot in range(begin, read(arcs.first, step.base + block + 1)):
            term = along(rows, arcs, step, block, slot, slot - begin)
            term = numbers.times(term, fetch(table, 0, column, slot))
            beta = numbers.plus(beta, term)
            paths = numbers.times(alpha, term)
            if collect(shares, column, slot, paths):
                count(shares, slot, paths)
                low, high = min(low, block), block + 1
        numbers.store(rows, step.row + block * LANES, beta)
    return low, high
