"""One frame's scores on their way in, and its posteriors on their way out.

Each column is converted once a frame, however many arcs read it, and only if some block that the
step visits does. `users` [blocks of columns, 2] is one graph and direction of `Columns.users`.
"""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.indices import Index
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.memory import read
from lattice.kernels.cpu.sweep.constants import ACROSS, FANS, LANES, SPAN, numbers
from lattice.kernels.cpu.sweep.pull import Step
from lattice.kernels.cpu.sweep.task import Frame, Scores

_STEPS_AHEAD = 2
"""Scores are prefetched this many steps before they are read."""

_STEPS_IN_A_LINE = 8


@inline
def point_at_frames(
    scores: Scores, lengths: Array, sequences: Array, step: int, begins: Array
) -> None:
    """Set `begins` to where each sequence's frame `step` begins in the scores.

    A sequence that has ended reads the longest one's scores, and never its own padding.
    """
    for lane in range(LANES // SPAN):
        sequence = sequences[lane] if step < lengths[sequences[lane]] else sequences[0]
        begins[lane] = sequence * scores.batch_stride + step * scores.step_stride


@inline
def is_used(users: Array, block: int, low: int, high: int) -> bool:
    """Return whether any block of states from `low` to `high` reads this block of columns."""
    used: bool = (read(users, 2 * block) < high) & (read(users, 2 * block + 1) > low)
    return used


@inline
def raw_scores(scores: Array, begins: Array, columns: Index, at: int, ahead: int) -> Any:
    """Read block `at` of the columns from the flat `scores`, as float64.

    Both sweeps read every score here. It also prefetches what lies `ahead` of them.
    """
    run = read(columns.run, at)
    if ACROSS:
        raw = memory.gather(scores, read(columns.lanes, at), begins, 0, LANES, 1)
    elif run >= 0:
        raw = memory.load(scores, read(begins, 0) + run, LANES)
        memory.prefetch(scores, read(begins, 0) + run + ahead)
    else:
        raw = memory.gather(scores, read(begins, 0), columns.lanes, at * LANES, LANES, 1)
        if abs(ahead) == _STEPS_AHEAD:  # Time runs along a cache line, which serves many steps.
            ahead = (
                2 * _STEPS_IN_A_LINE * ahead
                if (read(begins, 0) + at) % _STEPS_IN_A_LINE == 0
                else 0
            )
        if ahead != 0:
            for lane in range(LANES):
                place = read(columns.lanes, at * LANES + lane)
                memory.prefetch(scores, read(begins, 0) + ahead + place)
    return simd.convert(raw, np.float64)


@inline
def read_frame(
    scores: Scores, changes: Array | None, graph: int, users: Array, step: Step, frame: Frame
) -> None:
    """Fill `frame.table` with the scores that `step` reads, and their derivatives `changes`."""
    flat, columns, begins, log_scale = scores.flat, scores.in_frame, frame.begins, frame.log_scale
    count, low, high = len(users), step.low, step.high
    base = graph * count
    ahead = _STEPS_AHEAD * (scores.step_stride if step.forward else -scores.step_stride)
    shift = simd.splat(0.0, LANES)
    if numbers.SHARES_A_SCALE:
        shift = simd.splat(-math.inf, LANES)
        for block in range(count):
            if is_used(users, block, low, high):
                shift = simd.larger(raw_scores(flat, begins, columns, base + block, ahead), shift)
        # Dither, or else a constant score would always round alike. The fraction of a large
        # multiple of the running scale is as good as random.
        noise = memory.load(log_scale, 0, LANES) * 997.0
        shift = shift + (noise - simd.nearest(noise))
        shift = shift if ACROSS else simd.splat(simd.largest_lane(shift), LANES)
        memory.store(log_scale, 0, memory.load(log_scale, 0, LANES) + shift)
    for block in range(count):
        if is_used(users, block, low, high):
            raw = raw_scores(flat, begins, columns, base + block, ahead) - shift
            value = numbers.from_log(raw, scores.precise)
            if changes is not None:
                change = raw_scores(changes, begins, columns, base + block, ahead)
                value = numbers.directed(value, change)
            numbers.store(frame.table, step.frame + (block + 1) * LANES, value)


@inline
def write_frame(
    frame: Frame, busiest: int, users: Array, step: Step, out: Array, width: int
) -> None:
    """Normalise `frame.sums`, move them to the flat posteriors `out`, and leave zeros behind.

    Each sequence's `width` posteriors go to `frame.begins`, or nowhere if that is -1.
    """
    sums, begins, low, high = frame.sums, frame.begins, step.low, step.high
    count, zero = len(users), simd.splat(numbers.DTYPE(0), LANES)
    if FANS:
        size = (count + 2) * LANES
        for copy in range(size, len(sums), size):
            for at in range(LANES, size - LANES, LANES):
                both = memory.load(sums, at, LANES) + memory.load(sums, copy + at, LANES)
                memory.store(sums, at, both)
                memory.store(sums, copy + at, zero)
    if not ACROSS:  # The busiest column was added up in the margin, with a sum for each lane.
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
            posterior = simd.convert(numbers.normalised(share, scale), out.dtype)
            if ACROSS:
                for lane in range(LANES):
                    if read(begins, lane) >= 0:
                        out[read(begins, lane) + block] = simd.lane(posterior, lane)
            elif (block + 1) * LANES <= width:
                memory.store(out, read(begins, 0) + block * LANES, posterior)
            else:
                used = width - block * LANES
                memory.store_part(out, read(begins, 0) + block * LANES, used, posterior)
