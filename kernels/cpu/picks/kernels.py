"""The kernels that pick log-probabilities from one tile of logits, and take the gradient back."""

import math
from typing import NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.picks import short, softmax
from lattice.kernels.cpu.picks.tiles import LogitTile
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.exponential import log_double
from lattice.kernels.cpu.simd.memory import read, write
from lattice.kernels.interface.sweeps import TOP_LOGIT

_MOST_PREFETCHED = 2**16
"""A frame's picks lie along a diagonal, which the processor does not foresee. This many picks of a
sequence stay in its cache."""


class PickArrays(NamedTuple):
    """The fields of `Pick` as arrays, and the results."""

    columns: Array  # [B, U, K]
    each: tuple[int, ...]  # K zeros: a tuple's length is known when compiling, so loops unroll
    lengths: Array  # [B]
    last_positions: Array  # [B]
    firsts: Array  # [B, T], or empty
    skew: int
    normalise: bool
    apart: tuple[int, int]
    classes: int
    picked: Array  # [B, T + skew * (U - 1), K * U], or their gradient
    normalisers: Array  # [B, T, U, 2]


@inline
def _frame(
    tile: LogitTile, given: PickArrays, frame: int
) -> tuple[int, softmax.Nodes, short.Picks]:
    """Locate frame `b * T + t`. Returns b, the frame's nodes and their picks."""
    sequence, step = divmod(frame, given.normalisers.shape[1])
    width = given.columns.shape[1]
    first = min(read(given.firsts, frame), width) if len(given.firsts) else 0
    last = min(read(given.last_positions, sequence), width - 1) if first >= 0 else first - 1
    count = max(min(last - first + 1, given.normalisers.shape[2]), 0)
    batch_stride, step_stride, position_stride = tile.strides
    nodes = softmax.Nodes(
        logits=tile.logits,
        begin=tile.origin + sequence * batch_stride + step * step_stride,
        stride=position_stride,
        size=count if step < read(given.lengths, sequence) else 0,
        classes=given.classes,
        apart=given.apart,
        normalisers=given.normalisers[sequence, step],
    )
    _, steps, size = given.picked.shape
    if steps * size <= _MOST_PREFETCHED:  # Each frame fetches a part of the next sequence's picks.
        part = steps * size // given.normalisers.shape[1] + 1
        for at in range(step * part, (step + 1) * part, 8):
            memory.prefetch(given.picked, (sequence + 1) * steps * size + at)
    picks = short.Picks(
        each=given.each,
        columns=given.columns,
        first_column=(sequence * width + first) * len(given.each),
        values=given.picked,
        first=(sequence * steps + step) * size + first * (given.skew * size + 1),
        position_stride=given.skew * size + 1,
        pick_stride=width,
    )
    return sequence, nodes, picks


@inline
def _column(picks: short.Picks, u: int, k: int) -> int:
    column: int = read(picks.columns, picks.first_column + u * len(picks.each) + k)
    return column


@inline
def _place(picks: short.Picks, u: int, k: int) -> int:
    return picks.first + u * picks.position_stride + k * picks.pick_stride


@Launcher
@kernel
def pick_tile(tile: LogitTile, given: PickArrays, log_mass: Array) -> None:
    """Fill the tile's part of `given.picked` and `given.normalisers`.

    `log_mass` [U + 8] float64 is scratch, and zeros at first.
    """
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    for frame in range(tile.begin, tile.end):
        _, nodes, picks = _frame(tile, given, frame)
        logits, begin, stride, size, classes, apart, normalisers = nodes
        if given.normalise:
            if short.are_short(nodes):
                short.normalise(nodes)
            else:
                for u in range(size):
                    top, mass = softmax.normaliser(
                        logits, begin + u * stride, classes, stride, apart
                    )
                    write(normalisers, 2 * u, top)
                    write(normalisers, 2 * u + 1, mass)
            for u in range(0, size, 8):
                pairs = memory.load_part(normalisers, 2 * u, 2 * min(size - u, 8), 1.0, 16)
                memory.store(log_mass, u, log_double(simd.unzip(pairs)[1]))
        for u in range(size):
            top, log = read(normalisers, 2 * u), read(log_mass, u)
            for k in range(len(picks.each)):
                column = _column(picks, u, k)
                if 0 <= column < classes:
                    logit = read(logits, begin + u * stride + column)
                    value = logit if softmax.is_apart(nodes, column) else logit - top - log
                    write(picks.values, _place(picks, u, k), value)
                elif column == TOP_LOGIT:
                    write(picks.values, _place(picks, u, k), top - top - log)
    simd.set_float_mode(mode)


@Launcher
@kernel
def unpick_tile(
    tile: LogitTile, given: PickArrays, limits: Array, tiny: float, scratch: Array, out: Array
) -> None:
    """Write the gradient by the tile's logits to `out` [frames * U * V], which holds zeros.

    It is clipped to `limits` [B]. A node whose gradient is below `tiny` need not even be read.
    `scratch` is for `short.unpick`.
    """
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    for frame in range(tile.begin, tile.end):
        sequence, nodes, picks = _frame(tile, given, frame)
        own = out[(frame - tile.begin) * given.normalisers.shape[2] * nodes.classes :]
        if short.are_short(nodes):
            short.unpick(nodes, picks, given.normalise, tiny, scratch, own)
        else:
            for u in range(nodes.size):
                _unpick_node(nodes, picks, u, given.normalise, tiny, own)
        limit = read(limits, sequence)
        if limit < math.inf:
            for place in range(nodes.size * nodes.classes):
                entry = read(own, place)
                write(own, place, limit if entry > limit else -limit if entry < -limit else entry)
    simd.set_float_mode(mode)


@inline
def _unpick_node(
    nodes: softmax.Nodes, picks: short.Picks, u: int, normalised: bool, tiny: float, out: Array
) -> None:
    count, node, target = len(picks.each), nodes.begin + u * nodes.stride, u * nodes.classes
    by_node = size = factor = 0.0
    for k in range(count):
        by_pick = read(picks.values, _place(picks, u, k))
        by_node += 0.0 if softmax.is_apart(nodes, _column(picks, u, k)) else by_pick
        size += abs(by_pick)
    if size < tiny:
        return
    top = read(nodes.normalisers, 2 * u)
    if normalised and by_node != 0:
        factor = -by_node / read(nodes.normalisers, 2 * u + 1)
        softmax.write_exponentials(nodes.logits, node, nodes.classes, top, factor, out, target)
        for column in range(nodes.apart[0], nodes.apart[1]):
            simd.keep_rolled()
            write(out, target + column, 0.0)
    for k in range(count):
        column = _column(picks, u, k)
        if 0 <= column < nodes.classes:
            entry = 0.0  # In float64, as the likeliest class's terms may nearly cancel.
            if factor != 0 and not softmax.is_apart(nodes, column):
                share = softmax.exp(memory.load(nodes.logits, node + column, 1) - top)
                entry = factor * simd.lane(share, 0)
            for other in range(count):
                by_other = read(picks.values, _place(picks, u, other))
                entry += simd.either(_column(picks, u, other) == column, by_other, 0.0)
            write(out, target + column, entry)
