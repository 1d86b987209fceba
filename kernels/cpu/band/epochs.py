"""The exponent that each block of states has during an epoch."""

import math

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.band.memory import EPOCH, LANES, Memory
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.exponential import power_of_two
from lattice.kernels.cpu.simd.memory import load, read, store, write
from lattice.kernels.cpu.sweep.window import Bounds

FLOOR = 2.0**-970
"""A sum stays below 2^48 within an epoch. So this is more than it loses if its score underflows."""

_STEEPEST = 300.0
"""The most by which an exponent falls along an arc, so that no scaled weight overflows."""


@inline
def reach_of(bounds: Bounds, steps: int) -> tuple[int, int]:
    """Return how many blocks a path can fall, and rise, in so many steps."""
    return (LANES - 1 - steps * bounds.least) >> 3, (LANES - 1 + steps * bounds.most) >> 3


@inline
def of_epoch(memory: Memory, epoch: int) -> slice:
    """Return its part of `memory.exponents`, which has `-inf` for a block that it cannot reach."""
    blocks = (memory.line - 2 * memory.margin) >> 3
    return slice((epoch + 1) * blocks, (epoch + 2) * blocks)


@inline
def begin_epoch(
    memory: Memory, bounds: Bounds, epoch: int, row: int, low: int, high: int
) -> tuple[int, int]:
    """Choose the exponents, and convert the blocks `low` to `high` of alpha's `row` to them.

    Each is that of the largest alpha that can reach the block. Returns the range of such blocks.
    """
    old, new = (
        memory.exponents[of_epoch(memory, epoch - 1)],
        memory.exponents[of_epoch(memory, epoch)],
    )
    (fall, rise), (down, up) = reach_of(bounds, EPOCH), reach_of(bounds, 1)
    first, last = max(low - fall, 0), min(high + rise, (bounds.size + LANES - 1) >> 3)
    for block in range(len(new)):
        write(new, block, -math.inf)
    for block in range(low, high):
        largest = simd.splat(simd.largest_lane(load(memory.rows, row + block * LANES, LANES)), 1)
        own = read(old, block) + (simd.lane(simd.reinterpret(largest, np.int64) >> 52, 0) - 1022)
        for other in range(max(block - fall, first), min(block + rise + 1, last)):
            simd.keep_rolled()
            write(new, other, max(read(new, other), own))
    for block in range(first + 1, last if up else 0):
        write(new, block, max(read(new, block), read(new, block - 1) - _STEEPEST / up))
    for block in range(last - 2 if down else -1, first - 1, -1):
        write(new, block, max(read(new, block), read(new, block + 1) - _STEEPEST / down))
    for block in range(low, high):
        factor = power_of_two(simd.splat(read(old, block) - read(new, block), LANES))
        at = row + block * LANES
        store(memory.rows, at, load(memory.rows, at, LANES) * factor + FLOOR)
    return first, last


@inline
def scale_weights(memory: Memory, offsets: Array, epoch: int, low: int, high: int) -> None:
    """Put the weights of the arcs into the blocks `low` to `high` in the epoch's units."""
    exponents, margin = memory.exponents[of_epoch(memory, epoch)], memory.margin
    for block in range(low - (margin >> 3), high + (margin >> 3)):
        own = read(exponents, block) if 0 <= block < len(exponents) else -math.inf
        store(memory.exponent, margin + block * LANES, simd.splat(own, LANES))
    for k in range(len(offsets)):
        for at in range(margin + low * LANES, margin + high * LANES, LANES):
            simd.keep_rolled()
            source = load(memory.exponent, at - read(offsets, k), LANES)
            factor = power_of_two(source - load(memory.exponent, at, LANES))
            place = k * memory.line + at
            store(memory.scaled, place, load(memory.weights, place, LANES) * factor)
