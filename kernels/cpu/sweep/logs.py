"""Converting float64 logs to the number format, and rows back to logs."""

import math
from typing import Any, NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array, Values
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.memory import read
from lattice.kernels.cpu.sweep.constants import ACROSS, BAND, HAS_TO_LOGS, LANES, SPAN, numbers


class Order(NamedTuple):
    """The order of one graph's states in a row, for one direction."""

    state: Array  # [ranks] `Plan.state`
    base: int
    blocks: int  # those that hold any of its states


@kernel
def encode(logs: Array, values: Values) -> None:
    """Convert `logs` [N] to `values` [N + LANES]."""
    for at in range(0, len(logs), LANES):
        part = memory.load_part(logs, at, min(LANES, len(logs) - at), 0.0, LANES)
        numbers.store(values, at, numbers.from_log(part, True))


@kernel
def encode_changes(values: Values, changes: Array, out: Values) -> None:
    """Copy `values` [N + LANES] to `out`, with `changes` [N] as the derivatives of their logs."""
    for at in range(0, len(changes), LANES):
        part = memory.load_part(changes, at, min(LANES, len(changes) - at), 0.0, LANES)
        numbers.store(out, at, numbers.directed(numbers.load(values, at), part))


@inline
def lay_out(logs: Array, sequences: Array, order: Order, raw: Array) -> tuple[int, int]:
    """Copy each sequence's `logs` [B or 1, S] to `raw`, in a row's order.

    Returns the range of states that are not `-inf`.
    """
    low, high = logs.shape[1], 0
    for lane in range(LANES // SPAN):
        own = logs[sequences[lane] % len(logs)]
        for rank in range(order.blocks * SPAN):
            state = read(order.state, order.base * SPAN + rank)
            value = own[state] if state >= 0 else -math.inf
            raw[rank * (LANES // SPAN) + lane] = value
            if value != -math.inf:
                low, high = min(low, state), max(high, state + 1)
    return low, high


@inline
def load_logs(
    logs: Array,
    changes: Array | None,
    sequences: Array,
    order: Order,
    raw: Array,
    rows: Values,
    row: int,
) -> tuple[Any, int, int]:
    """Fill `row` from each sequence's `logs` [B or 1, S] and their derivatives `changes`.

    `raw` is scratch. Returns the log of the scale that was taken out, and the range of states that
    are not zero.
    """
    low, high = lay_out(logs, sequences, order, raw)
    shift = simd.splat(0.0, LANES)
    if numbers.SHARES_A_SCALE:
        shift = simd.splat(-math.inf, LANES)
        for block in range(order.blocks):
            shift = simd.larger(memory.load(raw, block * LANES, LANES), shift)
        shift = shift if ACROSS else simd.splat(simd.largest_lane(shift), LANES)
    for at in range(0, order.blocks * LANES, LANES):
        numbers.store(rows, row + at, numbers.from_log(memory.load(raw, at, LANES) - shift, True))
    if changes is not None:
        lay_out(changes, sequences, order, raw)
        for at in range(0, order.blocks * LANES, LANES):
            value = numbers.directed(numbers.load(rows, row + at), memory.load(raw, at, LANES))
            numbers.store(rows, row + at, value)
    return shift, low, high


@inline
def store_logs(
    rows: Values,
    row: int,
    blocks: tuple[int, int],
    order: Order,
    lane: int,
    log_scale: float,
    out: Array,
    precise: bool,
) -> None:
    """Write a range of `blocks` of `row` to `out` [S], for the sequence that begins in `lane`."""
    low, high = blocks
    for block in range(low, high):
        value = numbers.load(rows, row + block * LANES)
        if HAS_TO_LOGS:
            logs = numbers.to_logs(value, precise) + log_scale
            # A band's states are in their own order, and those past a graph's last are zero.
            if BAND and (block + 1) * SPAN <= len(out):
                memory.store(out, block * SPAN, logs)
                continue
        for place in range(SPAN):
            state = read(order.state, (order.base + block) * SPAN + place)
            if state >= 0:
                if HAS_TO_LOGS:
                    out[state] = simd.lane(logs, lane + place)
                else:
                    out[state] = numbers.to_log(value, lane + place) + log_scale
