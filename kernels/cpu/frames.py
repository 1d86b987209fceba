"""One frame's scores on their way in, and its posteriors on their way out.

`sweep.py` says what the constants mean. Each column is converted once a frame, however many arcs
read it, and only if some block from `low` to `high` does.
"""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu import memory, simd
from lattice.kernels.cpu import split as numbers
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.indices import Index
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.memory import read
from lattice.kernels.cpu.plan import Values

ACROSS = DUAL = False
LANES = 8
SPAN = 8


@inline
def is_used(users: Array, at: int, low: int, high: int) -> bool:
    used: bool = (read(users, 2 * at) < high) & (read(users, 2 * at + 1) > low)
    return used


@inline
def raw_scores(scores: Array, frames: Array, columns: Index, at: int, ahead: int) -> Any:
    """Return a block of columns in float64, and start loading what lies `ahead` of it.

    `frames` is where each member's frame begins.
    """
    run = read(columns.run, at)
    if ACROSS:
        raw = memory.gather(scores, read(columns.lanes, at), frames, 0, LANES, 1)
    elif run >= 0:
        raw = memory.load(scores, read(frames, 0) + run, LANES)
        memory.prefetch(scores, read(frames, 0) + run + ahead)
    else:
        raw = memory.gather(scores, read(frames, 0), columns.lanes, at * LANES, LANES, 1)
        for lane in range(LANES):
            memory.prefetch(
                scores, read(frames, 0) + ahead + read(columns.lanes, at * LANES + lane)
            )
    return simd.convert(raw, np.float64)


@inline
def read_frame(
    scores: Array,
    frames: Array,
    ahead: int,
    columns: Index,
    graph: int,
    users: Array,
    low: int,
    high: int,
    table: Values,
    log_scale: Array,
    precise: bool,
) -> None:
    """Fill `table` with a graph's columns."""
    count = len(users)
    base = graph * count
    shift = simd.splat(0.0, LANES)
    if numbers.SHARES_A_SCALE:
        shift = simd.splat(-math.inf, LANES)
        for block in range(count):
            if is_used(users, block, low, high):
                shift = simd.larger(raw_scores(scores, frames, columns, base + block, ahead), shift)
        shift = shift if ACROSS else simd.splat(simd.largest_lane(shift), LANES)
        memory.store(log_scale, 0, memory.load(log_scale, 0, LANES) + shift)
    for block in range(count):
        if is_used(users, block, low, high):
            raw = raw_scores(scores, frames, columns, base + block, ahead) - shift
            numbers.store(table, (block + 1) * LANES, numbers.from_log(raw, precise))


@inline
def write_frame(
    sums: Array,
    busiest: int,
    users: Array,
    low: int,
    high: int,
    out: Array,
    frames: Array,
    width: int,
) -> None:
    """Move `sums` to `out`. A member whose frame is -1 gets nothing.

    They are scaled to add up to 1, unless they are derivatives.
    """
    count, zero = len(users), simd.splat(numbers.DTYPE(0), LANES)
    if not ACROSS:
        sums[LANES + busiest] += simd.sum_of_lanes(memory.load(sums, 0, LANES))
        memory.store(sums, 0, zero)
    mass = simd.splat(0.0, LANES)
    for block in range(count):
        if is_used(users, block, low, high):
            mass = mass + simd.convert(memory.load(sums, (block + 1) * LANES, LANES), np.float64)
    mass = mass if ACROSS else simd.splat(simd.sum_of_lanes(mass), LANES)
    scale = simd.select(mass > 1e-300, 1.0 / mass, 0.0)
    for block in range(count):
        if is_used(users, block, low, high):
            share = simd.convert(memory.load(sums, (block + 1) * LANES, LANES), np.float64)
            memory.store(sums, (block + 1) * LANES, zero)
            posterior = simd.convert(share if DUAL else simd.smaller(share * scale, 1.0), out.dtype)
            if ACROSS:
                for member in range(LANES):
                    if read(frames, member) >= 0:
                        out[read(frames, member) + block] = simd.lane(posterior, member)
            elif (block + 1) * LANES <= width:
                memory.store(out, read(frames, 0) + block * LANES, posterior)
            else:
                used = width - block * LANES
                memory.store_part(out, read(frames, 0) + block * LANES, used, posterior)
