"""The kernels that pick log-probabilities from one tile of logits, and take the gradient back."""

import math
from typing import NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.picks import softmax
from lattice.kernels.cpu.picks.tiles import LogitTile
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.exponential import log_double
from lattice.kernels.cpu.simd.memory import read, write
from lattice.kernels.interface import TOP_LOGIT


class PickArrays(NamedTuple):
    """The fields of `Pick` as arrays, and the results."""

    columns: Array  # [B, U, K]
    each: tuple[int, ...]  # K zeros: a tuple's length is known when compiling, so loops unroll
    lengths: Array  # [B]
    last_positions: Array  # [B]
    skew: int
    normalise: bool
    classes: int
    picked: Array  # [B, T + skew * (U - 1), K * U], or their gradient
    normalisers: Array  # [B, T, U, 2]
    by_position: Array  # [U + LANES] float64 scratch, for one tile
    scratch: Array  # likewise: see `softmax.Nodes`


@inline
def _frame(tile: LogitTile, picks: PickArrays, frame: int) -> tuple[int, softmax.Nodes, int, int]:
    """Locate frame `b * T + t`.

    Returns b, the frame's nodes, where its picks begin in `picks.picked`, and the distance there
    from one position's picks to the next one's.
    """
    sequence, step = divmod(frame, picks.normalisers.shape[1])
    count = max(min(picks.last_positions[sequence], picks.columns.shape[1] - 1) + 1, 0)
    batch_stride, step_stride, position_stride = tile.strides
    nodes = softmax.Nodes(
        logits=tile.logits,
        begin=tile.origin + sequence * batch_stride + step * step_stride,
        stride=position_stride,
        size=count if step < picks.lengths[sequence] else 0,
        classes=picks.classes,
        normalisers=picks.normalisers[sequence, step],
        scratch=picks.scratch,
    )
    _, steps, size = picks.picked.shape
    return sequence, nodes, (sequence * steps + step) * size, picks.skew * size + 1


@kernel
def pick_tile(tile: LogitTile, picks: PickArrays) -> None:
    """Fill the tile's part of `picks.picked` and `picks.normalisers`."""
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    log_mass, width, count = picks.by_position, picks.columns.shape[1], len(picks.each)
    log_mass[:] = 0
    for frame in range(tile.begin, tile.end):
        sequence, nodes, first_pick, pick_stride = _frame(tile, picks, frame)
        if picks.normalise:
            softmax.normalise(nodes)
            for u in range(0, nodes.size, 8):
                pairs = memory.load_part(
                    nodes.normalisers, 2 * u, 2 * min(nodes.size - u, 8), 1.0, 16
                )
                memory.store(log_mass, u, log_double(simd.unzip(pairs)[1]))
        for u in range(nodes.size):
            for k in range(count):
                column = read(picks.columns, (sequence * width + u) * count + k)
                if 0 <= column < nodes.classes or column == TOP_LOGIT:
                    logit = top = read(nodes.normalisers, 2 * u)
                    if column >= 0:
                        logit = read(nodes.logits, nodes.begin + u * nodes.stride + column)
                    value = logit - top - read(log_mass, u)
                    write(picks.picked, first_pick + u * pick_stride + k * width, value)
    simd.set_float_mode(mode)


@kernel
def unpick_tile(tile: LogitTile, picks: PickArrays, limits: Array, tiny: float, out: Array) -> None:
    """Write the gradient by the tile's logits to `out` [frames * U * V], which holds zeros.

    It is clipped to `limits` [B]. A long node whose gradient is below `tiny` is not even read.
    """
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    factors, width, count = picks.by_position, picks.columns.shape[1], len(picks.each)
    for frame in range(tile.begin, tile.end):
        sequence, nodes, first_pick, pick_stride = _frame(tile, picks, frame)
        target = (frame - tile.begin) * width * nodes.classes
        low, high = nodes.size, 0
        for u in range(nodes.size):
            by_node = size = 0.0
            for k in range(count):
                by_pick = read(picks.picked, first_pick + u * pick_stride + k * width)
                by_node, size = by_node + by_pick, size + abs(by_pick)
            write(factors, u, 0.0)
            if not size < tiny:
                low, high = min(low, u), u + 1
                if picks.normalise:
                    write(factors, u, -by_node / read(nodes.normalisers, 2 * u + 1))
        if picks.normalise:
            softmax.scaled_exponentials(nodes, low, high, factors, out, target)
        for u in range(low, high):
            for k in range(count):
                columns, at = (sequence * width + u) * count, first_pick + u * pick_stride
                column = read(picks.columns, columns + k)
                if 0 <= column < nodes.classes:
                    place = target + u * nodes.classes + column
                    entry = read(out, place) + read(picks.picked, at + k * width)
                    # The likeliest class's terms may nearly cancel, so they are added in float64.
                    exact = read(factors, u)
                    for other in range(count):
                        is_same = read(picks.columns, columns + other) == column
                        exact += simd.either(is_same, read(picks.picked, at + other * width), 0.0)
                    logit = read(nodes.logits, nodes.begin + u * nodes.stride + column)
                    write(
                        out,
                        place,
                        simd.either(logit == read(nodes.normalisers, 2 * u), exact, entry),
                    )
        limit = limits[sequence]
        if limit < math.inf:
            for place in range(target + low * nodes.classes, target + high * nodes.classes):
                entry = read(out, place)
                write(out, place, limit if entry > limit else -limit if entry < -limit else entry)
    simd.set_float_mode(mode)
