"""An epoch's scores on their way into the tables, and its posteriors on their way out.

Each loop here runs over the epoch's frames, which are independent, so the processor overlaps them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.band.memory import EPOCH, LANES, Memory
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.picks import softmax
from lattice.kernels.cpu.plan.indices import EVEN_ALIKE
from lattice.kernels.cpu.simd.exponential import power_of_two, split_exp
from lattice.kernels.cpu.simd.memory import (
    EvenAlike,
    gather,
    load,
    prefetch,
    read,
    scatter_add,
    store,
    store_part,
    write,
)


class Frames(NamedTuple):
    """One sequence's scores and posteriors, in flat arrays."""

    scores: Array
    begin: int
    step_stride: int
    normalisers: Array  # [T, 2] if the scores are logits, and else empty
    precise: bool
    width: int  # W
    posteriors: Array  # zeros; empty if they are not wanted
    first: int
    posteriors_stride: int
    is_narrow: bool  # whether they have the table's columns, and not all C
    negligible: float  # A smaller posterior may be dropped.


@inline
def table_size(frames: Frames) -> int:
    """Return W in whole vectors. Even a graph without labels has one."""
    return (max(frames.width, 1) + LANES - 1) & -LANES


@inline
def _list_blocks(frames: Frames, memory: Memory, low: int, high: int) -> int:
    """List the table's blocks that the states' blocks `low` to `high` read. Returns how many."""
    count = 0
    for block in range(table_size(frames) >> 3):
        simd.keep_rolled()
        write(memory.listed, count, block * LANES)
        count += read(memory.users, 2 * block) < high and read(memory.users, 2 * block + 1) > low
    return count


@inline
def read_frames(
    frames: Frames, memory: Memory, begin: int, end: int, low: int, high: int
) -> tuple[float, float]:
    """Fill the steps' tables for the blocks `low` to `high`.

    Each is scaled to at most 1. Returns the sum of those scales' logs, and the product of the
    softmaxes' denominators, by which the total must still be divided.
    """
    scores, tables, size, stride = (
        frames.scores,
        memory.tables,
        table_size(frames),
        frames.step_stride,
    )
    count, shift, product = _list_blocks(frames, memory, low, high), 0.0, 1.0
    pairs, classes = frames.normalisers, len(memory.place)
    for step in range(begin, end if len(pairs) else 0):
        simd.keep_rolled()
        write(pairs, 2 * step, softmax.largest(scores, frames.begin + step * stride, classes))
    for step in range(begin, end if len(pairs) else 0):  # A frame that is all `-inf` gives NaN.
        simd.keep_rolled()
        frame, top = frames.begin + step * stride, read(pairs, 2 * step)
        write(pairs, 2 * step + 1, softmax.mass_below(scores, frame, classes, top, EPOCH * stride))
        product *= read(pairs, 2 * step + 1)
    for step in range(begin, end):
        simd.keep_rolled()
        frame, tops = frames.begin + step * stride, simd.splat(-math.inf, LANES)
        for entry in range(count):
            simd.keep_rolled()
            at = read(memory.listed, entry)
            first = read(memory.spans, at >> 3)
            if first >= 0:
                raw = load(scores, frame + first, LANES)
                prefetch(scores, frame + first + EPOCH * stride)
            else:
                raw = gather(scores, frame, memory.spaced, at, LANES, 1)
            # The ceiling also turns NaN into `inf`, which fails the sequence.
            logs = simd.smaller(simd.convert(raw, np.float64), load(memory.ceilings, at, LANES))
            tops = simd.larger(logs, tops)
            store(tables, step * size + at, logs)
        write(memory.tops, step - begin, simd.largest_lane(tops))
    for step in range(begin, end):
        simd.keep_rolled()
        top = read(memory.tops, step - begin)
        shift += top - (read(pairs, 2 * step) if len(pairs) else 0.0)
        for entry in range(count):
            simd.keep_rolled()
            at = step * size + read(memory.listed, entry)
            mantissa, exponent = split_exp(load(tables, at, LANES) - top, frames.precise)
            store(tables, at, mantissa * power_of_two(exponent))
    return shift, product


@inline
def fetch(memory: Memory, table: int, vector: int) -> Any:
    """Return the scores of a vector of sites."""
    run = read(memory.runs, vector)
    if run == EVEN_ALIKE:
        return gather(memory.tables, table, EvenAlike(memory.sites), vector * LANES, LANES, 1)
    if run >= 0:
        return load(memory.tables, table + run, LANES)
    return gather(memory.tables, table, memory.sites, vector * LANES, LANES, 1)


@inline
def collect(memory: Memory, sums: int, vector: int, shares: Any) -> None:
    """Add the posteriors of a vector of sites to their columns' sums, which begin at `sums`."""
    run = read(memory.runs, vector)
    if run == EVEN_ALIKE:
        scatter_add(memory.sums, sums, EvenAlike(memory.sites), vector * LANES, shares)
    elif run >= 0:
        store(memory.sums, sums + run, load(memory.sums, sums + run, LANES) + shares)
    else:
        scatter_add(memory.sums, sums, memory.sites, vector * LANES, shares)


@inline
def write_frames(frames: Frames, memory: Memory, begin: int, end: int, low: int, high: int) -> None:
    """Move the sums of the blocks `low` to `high` to the posteriors, and leave zeros behind."""
    out, size = frames.posteriors, table_size(frames)
    for entry in range(_list_blocks(frames, memory, low, high)):
        at = read(memory.listed, entry)
        count, first = (
            min(frames.width - at, LANES),
            at if frames.is_narrow else read(memory.used, at),
        )
        is_run = frames.is_narrow or read(memory.used, at + count - 1) == first + count - 1
        for step in range(begin, end):
            simd.keep_rolled()
            sums = load(memory.sums, (step - begin) * size + at, LANES)
            store(memory.sums, (step - begin) * size + at, simd.splat(0.0, LANES))
            shares = simd.select(sums > frames.negligible, simd.smaller(sums, 1.0), 0.0)
            shares = simd.convert(shares, out.dtype)
            frame = frames.first + step * frames.posteriors_stride
            if is_run and count == LANES:
                store(out, frame + first, shares)
            elif is_run:
                store_part(out, frame + first, count, shares)
            else:
                for lane in range(count):
                    write(out, frame + read(memory.used, at + lane), simd.lane(shares, lane))
