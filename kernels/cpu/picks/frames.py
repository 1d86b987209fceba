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
from lattice.kernels.interface.sweeps import LARGE_LOGIT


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
def normalise_tile(tile: LogitTile, frames: Frames, lengths: Array) -> None:
    """Fill the tile's part of `frames.normalisers`, and of the scores `frames.narrow`."""
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    logits, classes, columns, scores = tile.logits, frames.classes, frames.columns, frames.narrow
    width = columns.shape[1]
    for frame in range(tile.begin, tile.end):
        sequence, step, begin = _locate(tile, frames, frame)
        top, mass = 0.0, 1.0
        if step < read(lengths, sequence):
            top, mass = softmax.normaliser(logits, begin, classes, tile.strides[1])
            offset = (top if abs(top) > LARGE_LOGIT else 0.0) + 0 * mass  # NaN if the sum is.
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
def add_up_shifts(normalisers: Array, shifts: Array) -> None:
    """Fill `shifts` [B] from `normalisers` [B, T, 2]. A product of many sums needs only one log."""
    for sequence in range(len(shifts)):
        shift, product = 0.0, 1.0
        for step in range(normalisers.shape[1]):
            top, mass = normalisers[sequence, step, 0], normalisers[sequence, step, 1]
            if not math.isnan(mass):
                shift -= 0.0 if abs(top) > LARGE_LOGIT else top
                product *= mass
            if product > 1e250:
                shift, product = shift - math.log(product), 1.0
        shifts[sequence] = shift - math.log(product)


@Launcher
@kernel
def gradient_tile(
    tile: LogitTile, frames: Frames, origin: int, upstream: Array, out: Array, first: int
) -> None:
    """Write the gradient by the tile's logits to `out`, from frame `first` on. It may be those.

    If all columns are in use, `out` may be their posteriors instead. The posteriors are
    `frames.narrow`, where those of the very first frame would be at `origin`.
    """
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    logits = tile.logits
    classes = frames.classes
    columns = frames.columns
    posteriors = frames.narrow
    width = columns.shape[1]
    for frame in range(tile.begin, tile.end):
        sequence, step, begin = _locate(tile, frames, frame)
        own = origin + sequence * frames.batch_stride + step * frames.step_stride
        scale, target = read(upstream, sequence), (frame - first) * classes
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
        for at in range(width):
            column = read(columns, sequence * width + at)
            if column < 0:
                break
            share, term = memory.load(posteriors, own + at, 1), memory.load(out, target + column, 1)
            memory.store(out, target + column, simd.multiply_add(share, scale, term))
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
    rest = classes % LANES
    whole = classes - rest
    for at in range(0, whole, LANES):
        terms = softmax.exp(memory.load(logits, begin + at, LANES) - top) * factor
        shares = memory.load(posteriors, own + at, LANES)
        memory.store(out, target + at, simd.multiply_add(shares, scale, terms))
    if rest:
        terms = softmax.exp(memory.load_part(logits, begin + whole, rest, 0.0, LANES) - top)
        shares = memory.load_part(posteriors, own + whole, rest, 0.0, LANES)
        memory.store_part(
            out, target + whole, rest, simd.multiply_add(shares, scale, terms * factor)
        )


@inline
def _are_zeros(values: Array, begin: int, count: int) -> bool:
    for at in range(begin, begin + count, LANES):
        part = memory.load_part(values, at, min(begin + count - at, LANES), 0.0, LANES)
        if simd.sum_of_lanes(part) != 0:
            return False
    return True
