"""The posteriors and counts of one backward step: each site's share of the total."""

from typing import Any, NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array, Values
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.indices import EVEN_ALIKE, Index
from lattice.kernels.cpu.plan.plan import SlotArcs
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.memory import EvenAlike, read
from lattice.kernels.cpu.sweep.constants import ACROSS, BAND, LANES, numbers
from lattice.kernels.cpu.sweep.pull import Step, along, fetch

_BLOCKS_AHEAD = 64
"""Alpha is prefetched this many blocks before it is read."""


class Shares(NamedTuple):
    """What turns a step's beta into posteriors."""

    sums: Array  # `Frame.sums`
    sink: Array  # [sites] `Columns.sink`
    twin: Index  # `Plan.twin`
    twin_base: int  # the graph's first block in `twin`
    alpha: int  # the row of alpha that goes with this step's sites
    total: Any  # a value of the number format
    negligible: float
    counts: Array  # [slots * LANES] from `first_slot` on; empty if arcs are not counted
    first_slot: int
    is_running: Any  # the lanes whose sequences take this step


@inline
def alpha_of(rows: Values, shares: Shares, margin: int, block: int) -> Any:
    """Return alpha for the states of a backward block."""
    if ACROSS:  # The row has left the cache by now.
        memory.prefetch(rows[0], shares.alpha + (block + _BLOCKS_AHEAD) * LANES)
        memory.prefetch(rows[-1], shares.alpha + (block + _BLOCKS_AHEAD) * LANES)
        return numbers.load(rows, shares.alpha + block * LANES)
    if BAND:
        return numbers.load(rows, shares.alpha + block * LANES)
    return fetch(rows, shares.alpha - margin, shares.twin, shares.twin_base + block)


@inline
def collect(shares: Shares, column: Index, site: int, paths: Any) -> bool:
    """Add the posteriors of `paths` to their columns' sums, and return whether any matters."""
    share = numbers.share(paths, shares.total)
    if not (ACROSS or numbers.SHARES_A_SCALE or simd.any_lane(share > shares.negligible)):
        return False
    summand = numbers.summand(paths, shares.total)
    run = read(column.run, site)
    if ACROSS or run >= 0:
        memory.store(shares.sums, run, memory.load(shares.sums, run, LANES) + summand)
    elif BAND and run == EVEN_ALIKE:
        memory.scatter_add(shares.sums, 0, EvenAlike(shares.sink), site * LANES, summand)
    else:
        memory.scatter_add(shares.sums, 0, shares.sink, site * LANES, summand)
    return True


@inline
def weigh_states(
    rows: Values, step: Step, table: Values, column: Index, shares: Shares
) -> tuple[int, int]:
    """Collect the posteriors of the origin's states, and multiply the origin by their scores.

    Returns the range of blocks whose posteriors matter.
    """
    low, high = step.high, step.low
    for block in range(step.low, step.high):
        beta = numbers.load(rows, step.origin + block * LANES)
        paths = numbers.times(alpha_of(rows, shares, step.margin, block), beta)
        if collect(shares, column, step.base + block, paths):
            low, high = min(low, block), block + 1
        scored = numbers.times(beta, fetch(table, step.frame, column, step.base + block))
        numbers.store(rows, step.origin + block * LANES, scored)
    return low, high


@inline
def weigh_arcs(
    rows: Values, arcs: SlotArcs, step: Step, table: Values, column: Index, shares: Shares
) -> tuple[int, int]:
    """Take a backward step, and collect each arc's posterior. Returns as `weigh_states` does."""
    low, high = step.high, step.low
    for block in range(step.low, step.high):
        alpha, beta = alpha_of(rows, shares, step.margin, block), numbers.zero()
        begin = read(arcs.first, step.base + block)
        for slot in range(begin, read(arcs.first, step.base + block + 1)):
            term = along(rows, arcs, step, block, slot, slot - begin)
            term = numbers.times(term, fetch(table, step.frame, column, slot))
            beta = numbers.plus(beta, term)
            paths = numbers.times(alpha, term)
            if collect(shares, column, slot, paths):
                if len(shares.counts):
                    at = (slot - shares.first_slot) * LANES
                    numbers.count(shares.counts, at, shares.is_running, paths, shares.total)
                low, high = min(low, block), block + 1
        numbers.store(rows, step.row + block * LANES, beta)
    return low, high
