"""The kernels that normalise one tile of logits, and that write its gradient."""

import math
from typing import NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.picks import softmax
from lattice.kernels.cpu.picks.softmax import LANES
from lattice.kernels.cpu.picks.tiles import LogitTile
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.memory import read, write


class Frames(NamedTuple):
    """What belongs to the frames of [B, T, C] logits. A tile counts them in memory's order."""

    time_major: bool
    classes: int
    columns: Array  # [G, W] those in use, padded with -1; [G, 0] if W is C
    normalisers: Array  # [B, T, 2]
    narrow: Array  # flat: the scores or the posteriors of each frame's W columns
    batch_stride: int  # of `narrow`
    step_stride: int


@inline
def _locate(tile: LogitTile, frames: Frames, frame: int) -> tuple[int, int, int]:
    """Return a frame's sequence, its step, and where its logits begin."""
    size, steps, _ = frames.normalisers.shape
    outer, inner = divmod(frame, size if frames.time_major else steps)
    begin = tile.origin + outer * tile.strides[0] + inner * tile.strides[1]
    return (inner, outer, begin) if frames.time_major else (outer, inner, begin)


@Launcher
@kernel
def normalise_tile(tile: LogitTile, frames: Frames, lengths: Array, large: float) -> None:
    """Fill the tile's part of `frames.normalisers`, and of the scores `frames.narrow`."""
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    logits, classes, columns, scores = tile.logits, frames.classes, frames.columns, frames.narrow
    width = columns.shape[1]
    for frame in range(tile.begin, tile.end):
        sequence, step, begin = _locate(tile, frames, frame)
        top, mass = 0.0, 1.0
        if step < read(lengths, sequence):
            top, mass = softmax.normaliser(logits, begin, classes, tile.strides[1])
            offset = (top if abs(top) > large else 0.0) + 0 * mass  # NaN if the sum is.
            out = sequence * frames.batch_stride + step * frames.step_stride
            if frames.time_major:  # The next frames' scores lie far apart.
                for at in range(0, frames.step_stride, LANES):
                    memory.prefetch(scores, out + 4 * frames.batch_stride + at)
            used = 0 if width else classes
            for at in range(0, used - used % 8, 8):
                memory.store(scores, out + at, memory.load(logits, begin + at, 8) - offset)
            for at in range(used - used % 8, used):
                write(scores, out + at, read(logits, begin + at) - offset)
            own = sequence * width if len(columns) > 1 else 0
            while used < width and read(columns, own + used) >= 0:
                write(scores, out + used, read(logits, begin + read(columns, own + used)) - offset)
                used += 1
            for at in range(used, frames.step_stride):
                write(scores, out + at, -math.inf)
        pair = 2 * (sequence * frames.normalisers.shape[1] + step)
        write(frames.normalisers, pair, top)
        write(frames.normalisers, pair + 1, mass)
    simd.set_float_mode(mode)


@Launcher
@kernel
def add_up_shifts(normalisers: Array, large: float, shifts: Array) -> None:
    """Fill `shifts` [B] from `normalisers` [B, T, 2]. A product of many sums needs only one log."""
    for sequence in range(len(shifts)):
        shift, product = 0.0, 1.0
        for step in range(normalisers.shape[1]):
            top, mass = normalisers[sequence, step, 0], normalisers[sequence, step, 1]
            if not math.isnan(mass):
                shift -= 0.0 if abs(top) > large else top
                product *= mass
            if product > 1e250:
                shift, product = shift - math.log(product), 1.0
        shifts[sequence] = shift - math.log(product)


@Launcher
@kernel
def gradient_tile(
    tile: LogitTile, frames: Frames, origin: int, upstream: Array, out: Array
) -> None:
    """Write the gradient by the tile's logits to their frames of `out`.

    If all columns are in use, `out` may be their posteriors instead. The posteriors are
    `frames.narrow`, where those of the very first frame would be at `origin`.
    """
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    logits, classes, columns, posteriors = (
        tile.logits,
        frames.classes,
        frames.columns,
        frames.narrow,
    )
    width = columns.shape[1]
    for frame in range(tile.begin, tile.end):
        sequence, step, begin = _locate(tile, frames, frame)
        own = origin + sequence * frames.batch_stride + step * frames.step_stride
        scale, target = read(upstream, sequence), frame * classes
        if scale == 0 or _are_zeros(posteriors, own, width if width else classes):
            for at in range(target, target + classes):
                write(out, at, 0.0)
            continue
        pair = 2 * (sequence * frames.normalisers.shape[1] + step)
        top, mass = read(frames.normalisers, pair), read(frames.normalisers, pair + 1)
        factor = -scale / mass
        if width == 0:
            _write_all(logits, begin, classes, top, factor, posteriors, own, scale, out, target)
            continue
        softmax.write_exponentials(logits, begin, classes, top, factor, out, target)
        # The columns in use are written again. Adding to them would round a half type twice.
        first, used = sequence * width, width
        while read(columns, first + used - 1) < 0 and used > 1:
            used -= 1
        for at in range(used - used % 8, used if read(columns, first) >= 0 else 0):
            simd.keep_rolled()
            column = read(columns, first + at)
            term = softmax.exp(memory.load(logits, begin + column, 1) - top) * factor
            share = memory.load(posteriors, own + at, 1)
            memory.store(out, target + column, simd.multiply_add(share, scale, term))
        for at in range(0, used - 7, 8):
            terms = softmax.exp(memory.gather(logits, begin, columns, first + at, 8, 1) - top)
            terms = simd.multiply_add(memory.load(posteriors, own + at, 8), scale, terms * factor)
            memory.scatter(out, target, columns, first + at, terms)
    simd.set_float_mode(mode)


@inline
def _write_all(
    logits: Array,
    begin: int,
    classes: int,
    top: float,
    factor: float,
    posteriors: Array,
    own: int,
    scale: float,
    out: Array,
    target: int,
) -> None:
    """Write a frame's gradient, where each class has a posterior, to the same bits as otherwise."""
    if classes < LANES:
        terms = softmax.exp(memory.load_part(logits, begin, classes, 0.0, LANES) - top) * factor
        shares = memory.load_part(posteriors, own, classes, 0.0, LANES)
        memory.store_part(out, target, classes, simd.multiply_add(shares, scale, terms))
        return
    last = classes - LANES  # An overlap is cheaper than a masked store.
    tail = softmax.exp(memory.load(logits, begin + last, LANES) - top) * factor
    tail = simd.multiply_add(memory.load(posteriors, own + last, LANES), scale, tail)
    for at in range(0, last, LANES):
        simd.keep_rolled()
        terms = softmax.exp(memory.load(logits, begin + at, LANES) - top) * factor
        shares = memory.load(posteriors, own + at, LANES)
        memory.store(out, target + at, simd.multiply_add(shares, scale, terms))
    memory.store(out, target + last, tail)


@inline
def _are_zeros(values: Array, begin: int, count: int) -> bool:
    for at in range(begin, begin + count, LANES):
        part = memory.load_part(values, at, min(begin + count - at, LANES), 0.0, LANES)
        if simd.any_lane(part != 0.0):
            return False
    return True
