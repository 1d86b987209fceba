"""Alpha and beta of one sequence."""

import math
from typing import Any, NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.band.epochs import FLOOR, begin_epoch, of_epoch, reach_of, scale_weights
from lattice.kernels.cpu.band.frames import (
    Frames,
    collect,
    fetch,
    read_frames,
    table_size,
    write_frames,
)
from lattice.kernels.cpu.band.memory import EPOCH, LANES, Memory
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.exponential import LN2, power_of_two
from lattice.kernels.cpu.simd.memory import load, read, store, write
from lattice.kernels.cpu.sweep.window import Bounds, sources, window
from lattice.kernels.cpu.threads import is_stopped


class Form(NamedTuple):
    """What the innermost loops depend on. For the commonest forms, these are constants."""

    slots: int
    by_state: bool
    is_near: bool  # whether the offsets are 0, 1 and perhaps 2


class Work(NamedTuple):
    """One sequence's sweeps."""

    frames: Frames
    memory: Memory
    bounds: Bounds
    offsets: Array
    form: Form
    counts: Array  # [2 S + S * K] zeros, as in `Posteriors.all_counts`; empty if not wanted
    counter: Array


@inline
def _across(work: Work, values: Array, at: int, k: int, sign: int) -> Any:
    """Return the values at the other end of the arcs of slot k: their sources if `sign` is -1.

    A load that straddles two recent stores must wait for them, so near values are shuffled.
    """
    if not work.form.is_near or k == 0:
        return load(values, at + (0 if work.form.is_near else sign * read(work.offsets, k)), LANES)
    own, other = load(values, at, LANES), load(values, at + sign * LANES, LANES)
    if sign < 0:
        return simd.slide(other, own, -1) if k == 1 else simd.slide(other, own, -2)
    return simd.slide(own, other, 1) if k == 1 else simd.slide(own, other, 2)


@inline
def _clear(values: Array, begin: int, count: int) -> None:
    for at in range(0, count, LANES):
        simd.keep_rolled()
        store(values, begin + at, simd.splat(0.0, LANES))


@inline
def _advance(work: Work, begin: int, end: int, high: int) -> tuple[int, int]:
    """Take an epoch's steps from a window that ends at `high`. Returns the last window."""
    memory, size, low = work.memory, table_size(work.frames), 0
    rows, margin = memory.rows, LANES if work.form.is_near else memory.margin
    after = read(memory.begins, begin)
    for step in range(begin, end):
        simd.keep_rolled()
        before, free, (low, high) = after, after + high * LANES, window(work.bounds, step + 1)
        after = free + margin - low * LANES
        for block in range(low, high):
            simd.keep_rolled()
            at, mass = block * LANES, simd.splat(FLOOR, LANES)
            for k in range(work.form.slots):
                weight = load(memory.scaled, k * memory.line + margin + at, LANES)
                term = _across(work, rows, before + at, k, -1) * weight
                if work.form.by_state:
                    mass = term if k == 0 else term + mass
                else:  # The score comes last, as only its product may underflow.
                    mass = term * fetch(memory, step * size, block * work.form.slots + k) + mass
            if work.form.by_state:
                mass = mass * fetch(memory, step * size, block) + FLOOR
            store(rows, after + at, mass)
        _clear(rows, after + high * LANES, margin)  # It is also the next row's lower margin.
        write(memory.begins, step + 1, after)
    return low, high


@inline
def forward(work: Work) -> float:
    """Fill the rows of alpha, and the tables. Returns the log that the rows lack."""
    frames, memory, bounds, offsets, _, _, counter = work
    (low, high), margin, shift, excess = window(bounds, 0), memory.margin, 0.0, 1.0
    _clear(memory.rows, 0, (high - low) * LANES + 2 * margin)
    write(memory.begins, 0, margin - low * LANES)
    for block in range(low, high):
        write(memory.exponents[of_epoch(memory, -1)], block, 0.0)
        start = load(memory.ends, margin + block * LANES, LANES)
        store(memory.rows, margin + (block - low) * LANES, start)
    for begin in range(0, bounds.steps, EPOCH):
        if is_stopped(counter) or not shift < math.inf or low == high:
            return math.nan
        end, row = min(begin + EPOCH, bounds.steps), read(memory.begins, begin)
        first, last = begin_epoch(memory, bounds, begin // EPOCH, row, low, high)
        scale_weights(memory, offsets, begin // EPOCH, first, last)
        log, factor = read_frames(frames, memory, begin, end, first, last)
        shift, excess = shift + log, excess * factor
        if not excess < 1e200:  # A product of many needs only one log.
            shift, excess = shift - math.log(excess), 1.0
        low, high = _advance(work, begin, end, high)
    return shift - math.log(excess)


@inline
def finish(work: Work) -> float:
    """Turn the final weights into beta at the last step, and return the log of the total."""
    memory, steps = work.memory, work.bounds.steps
    (low, high), row = window(work.bounds, steps), read(memory.begins, steps)
    exponents = memory.exponents[of_epoch(memory, (steps - 1) // EPOCH)]
    final, top, total = memory.line + memory.margin, -math.inf, 0.0
    for is_found in False, True:
        for block in range(low, high):
            at, own = block * LANES, read(exponents, block)
            ends = load(memory.ends, final + at, LANES)
            if is_found:
                ends = ends * power_of_two(simd.splat(min(own - top, 1023.0), LANES))
                store(memory.ends, final + at, ends)
            mass = simd.sum_of_lanes(load(memory.rows, row + at, LANES) * ends)
            if is_found:
                total += mass
            elif mass > 0:
                top = max(top, own + math.floor(math.log2(mass)))
    for at in range(final + low * LANES, final + high * LANES):
        write(memory.ends, at, read(memory.ends, at) / total)
    return math.log(total) + top * LN2


@inline
def _count(work: Work, first: int, stride: int, block: int, shares: Any) -> None:
    """Add `shares` to the counts of a block's states, of which state 0 has its at `first`."""
    for lane in range(min(work.bounds.size - block * LANES, LANES)):
        at, share = first + (block * LANES + lane) * stride, simd.lane(shares, lane)
        if share > work.frames.negligible:
            write(work.counts, at, read(work.counts, at) + share)


@inline
def _flows_of(memory: Memory, slots: int, step: int) -> int:
    return memory.margin + (step & 1) * slots * memory.line


@inline
def _beta(work: Work, step: int, at: int) -> Any:
    """Return beta of a block before `step`, from that step's flows."""
    flows, line = work.memory.flows, work.memory.line
    at += _flows_of(work.memory, work.form.slots, step)
    beta = _across(work, flows, at, 0, 1)
    for k in range(1, work.form.slots):
        beta = beta + _across(work, flows, at + k * line, k, 1)
    return beta


@inline
def _retreat(work: Work, begin: int, end: int, low: int, high: int) -> tuple[Any, int, int]:
    """Take an epoch's steps backward. Beta comes in `memory.ends`, and is left there.

    Blocks whose posteriors are negligible are dropped, with all paths through them. Returns the
    sum of beta, and the range of blocks that remain.
    """
    frames, memory, bounds, _, _, counts, _ = work
    (slots, by_state, _), size, line = work.form, table_size(frames), memory.line
    margin, betas = LANES if work.form.is_near else memory.margin, simd.splat(0.0, LANES)
    own = memory.exponents[of_epoch(memory, begin // EPOCH)]
    later = memory.exponents[of_epoch(memory, min(end, bounds.steps - 1) // EPOCH)]
    for step in range(end - 1, begin - 1, -1):
        simd.keep_rolled()
        before, after = read(memory.begins, step), read(memory.begins, step + 1)
        flows, table, sums = _flows_of(memory, slots, step), step * size, (step - begin) * size
        kept_low, kept_high = high, low
        for block in range(low, high):
            simd.keep_rolled()
            at, alpha = block * LANES, load(memory.rows, after + block * LANES, LANES)
            if step == end - 1:  # That row is in the units of the next epoch.
                beta = load(memory.ends, line + margin + at, LANES)
                shares, betas = beta * alpha, betas + beta
                beta = beta * power_of_two(simd.splat(read(own, block) - read(later, block), LANES))
            else:
                beta = _beta(work, step + 1, at)
                shares = beta * alpha
            betas = betas + beta
            if not simd.any_lane(shares > frames.negligible):
                for k in range(slots):
                    store(memory.flows, flows + k * line + at, simd.splat(0.0, LANES))
                continue
            kept_low, kept_high = min(kept_low, block), block + 1
            if by_state:
                collect(memory, sums, block, shares)
                beta = beta * fetch(memory, table, block)
            for k in range(slots):
                flow = beta if by_state else beta * fetch(memory, table, block * slots + k)
                flow = flow * load(memory.scaled, k * line + margin + at, LANES)
                store(memory.flows, flows + k * line + at, flow)
                if not by_state:
                    shares = flow * _across(work, memory.rows, before + at, k, -1)
                    collect(memory, sums, block * slots + k, shares)
                    if len(counts):
                        _count(work, 2 * (len(counts) // (2 + slots)) + k, slots, block, shares)
        for k in range(slots):
            _clear(memory.flows, flows + k * line + low * LANES - margin, margin)
            _clear(memory.flows, flows + k * line + high * LANES, margin)
        low, high = sources(bounds, step + 1, kept_low, kept_high)
    for at in range(low * LANES, high * LANES, LANES):
        store(memory.ends, line + margin + at, _beta(work, begin, at))
    return betas, low, high


@inline
def _count_ends(work: Work, step: int, is_final: bool, low: int, high: int) -> Any:
    """Count the start or the final states. Returns the sum of their beta."""
    memory, states = work.memory, len(work.counts) // (2 + len(work.offsets))
    betas = simd.splat(0.0, LANES)
    for block in range(low, high):
        beta = load(memory.ends, memory.line + memory.margin + block * LANES, LANES)
        alpha = load(memory.rows, read(memory.begins, step) + block * LANES, LANES)
        betas = betas + beta
        if states:
            _count(work, states * is_final, 1, block, alpha * beta)
    return betas


@inline
def backward(work: Work) -> bool:
    """Write the posteriors and the counts. Returns whether the made-up paths are negligible."""
    frames, memory, bounds, offsets, _, _, counter = work
    (low, high), (fall, rise) = window(bounds, bounds.steps), reach_of(bounds, EPOCH)
    betas, blocks = _count_ends(work, bounds.steps, True, low, high), (bounds.size + LANES - 1) >> 3
    _clear(memory.sums, 0, EPOCH * table_size(frames))
    for begin in range((bounds.steps - 1) & -EPOCH, -1, -EPOCH):
        if is_stopped(counter) or low == high:
            return False
        end, first, last = (
            min(begin + EPOCH, bounds.steps),
            max(low - rise, 0),
            min(high + fall, blocks),
        )
        scale_weights(memory, offsets, begin // EPOCH, first, last)
        own, low, high = _retreat(work, begin, end, low, high)
        betas = betas + own
        write_frames(frames, memory, begin, end if len(frames.posteriors) else 0, first, last)
    betas = betas + _count_ends(work, 0, False, low, high)
    return low < high and bool(FLOOR * simd.sum_of_lanes(betas) < frames.negligible)
