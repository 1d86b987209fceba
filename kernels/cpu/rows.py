"""Passes over one row of alpha or beta, besides the step itself.

`sweep.py` says what the constants mean, and `pull.py` how rows and blocks are named.
"""

import math
from typing import Any

from lattice.kernels.cpu import memory, simd
from lattice.kernels.cpu import split as numbers
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.memory import read
from lattice.kernels.cpu.plan import Values
from lattice.kernels.cpu.pull import constant

ACROSS = False
LANES = 8
SPAN = 8

_PARTIAL_SUM = 32
"""Blocks that are added up on their own, so that small terms are not lost in a large sum."""


@kernel
def encode(logs: Array, values: Values) -> None:
    """Convert float64 logs to the number format."""
    for at in range(0, len(logs), LANES):
        used = min(LANES, len(logs) - at)
        part = memory.load_part(logs, at, used, 0.0, LANES)
        numbers.store(values, at, numbers.from_log(part, True))


@inline
def clear(rows: Values, row: int, low: int, high: int) -> None:
    for block in range(low, high):
        numbers.store(rows, row + block * LANES, numbers.zero())


@inline
def tidy(rows: Values, row: int, low: int, high: int) -> None:
    for at in range(row + low * LANES, row + high * LANES, LANES):
        numbers.store(rows, at, numbers.tidy(numbers.load(rows, at)))


@inline
def mass_of(rows: Values, row: int, low: int, high: int, by: Values, base: int, weigh: bool) -> Any:
    """Return each sequence's sum over `row`, times the constants `by` if `weigh`."""
    mass = numbers.zero()
    for begin in range(low, high, _PARTIAL_SUM):
        part = numbers.zero()
        for block in range(begin, min(begin + _PARTIAL_SUM, high)):
            value = numbers.load(rows, row + block * LANES)
            if weigh:
                value = numbers.times(value, constant(by, base + block))
            part = numbers.plus(part, value)
        mass = numbers.plus(mass, part)
    return numbers.tidy(mass if ACROSS else numbers.plus_lanes(mass))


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
def leak(
    rows: Values,
    row: int,
    out: int,
    high: int,
    into: Values,
    support: int,
    base: int,
    forward: bool,
    coefficient: float,
    log_scale: Array,
    least_mass: float,
) -> None:
    """Write `row` to `out` with the leak added: from all states to `into`, or the reverse.

    `into` is zero from block `support` on.
    """
    support = min(support, high)
    mass = mass_of(rows, row, 0, high if forward else support, into, base, not forward)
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


@inline
def lay_out(
    logs: Array, members: Array, state: Array, base: int, blocks: int, raw: Array
) -> tuple[int, int]:
    """Copy each member's `logs` [B or 1, S] to `raw`, in a row's order.

    Returns the range of states that are not `-inf`.
    """
    low, high = logs.shape[1], 0
    for member in range(LANES // SPAN):
        own = logs[members[member] % len(logs)]
        for place in range(blocks * SPAN):
            number = read(state, base * SPAN + place)
            value = own[number] if number >= 0 else -math.inf
            raw[place * (LANES // SPAN) + member] = value
            if value != -math.inf:
                low, high = min(low, number), max(high, number + 1)
    return low, high


@inline
def load_logs(
    logs: Array,
    members: Array,
    state: Array,
    base: int,
    blocks: int,
    raw: Array,
    rows: Values,
    row: int,
) -> tuple[Any, int, int]:
    """Fill `row` from each member's `logs` [B or 1, S], with `raw` as scratch.

    Returns the log of the scale that was taken out, and the range of states that are not zero.
    """
    low, high = lay_out(logs, members, state, base, blocks, raw)
    shift = simd.splat(0.0, LANES)
    if numbers.SHARES_A_SCALE:
        shift = simd.splat(-math.inf, LANES)
        for block in range(blocks):
            shift = simd.larger(memory.load(raw, block * LANES, LANES), shift)
        shift = shift if ACROSS else simd.splat(simd.largest_lane(shift), LANES)
    for at in range(0, blocks * LANES, LANES):
        numbers.store(rows, row + at, numbers.from_log(memory.load(raw, at, LANES) - shift, True))
    return shift, low, high


@inline
def store_logs(
    rows: Values,
    row: int,
    low: int,
    high: int,
    state: Array,
    base: int,
    member: int,
    log_scale: float,
    out: Array,
) -> None:
    """Write one member's part of `row` to `out` [S], by state."""
    for block in range(low, high):
        value = numbers.load(rows, row + block * LANES)
        for place in range(SPAN):
            number = read(state, (base + block) * SPAN + place)
            if number >= 0:
                out[number] = numbers.to_log(value, member + place) + log_scale
