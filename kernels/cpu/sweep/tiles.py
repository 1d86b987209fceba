"""Reading several frames at once where steps lie side by side, as in a transposed [B, C, T].

One frame would need a load for each score. Here a load takes four steps of a column, and the
vectors are then transposed.
"""

from typing import Any

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.memory import read
from lattice.kernels.cpu.sweep.constants import LANES, numbers
from lattice.kernels.cpu.sweep.frames import is_used
from lattice.kernels.cpu.sweep.task import TILE_STEPS, Frame, Scores
from lattice.kernels.cpu.sweep.window import Bounds, window

_TILES_AHEAD = 4
"""Scores are prefetched this many tiles before they are read."""


@inline
def four_steps(scores: Array, begin: int, places: Array, at: int) -> Any:
    """Return a vector for each step from `begin` on, of the columns `places[at : at + 8]`."""
    by_column = (
        memory.load(scores, begin + read(places, at), 4),
        memory.load(scores, begin + read(places, at + 1), 4),
        memory.load(scores, begin + read(places, at + 2), 4),
        memory.load(scores, begin + read(places, at + 3), 4),
        memory.load(scores, begin + read(places, at + 4), 4),
        memory.load(scores, begin + read(places, at + 5), 4),
        memory.load(scores, begin + read(places, at + 6), 4),
        memory.load(scores, begin + read(places, at + 7), 4),
    )
    return simd.transposed(by_column)


@inline
def read_tile(
    scores: Scores, graph: int, users: Array, bounds: Bounds, step: int, frame: Frame
) -> None:
    """Do what `read_frame` does for each of the `TILE_STEPS` steps from `step` on."""
    low, high = window(bounds, step + 1)
    for later in range(step + 2, step + TILE_STEPS + 1):
        own_low, own_high = window(bounds, later)
        low, high = min(low, own_low), max(high, own_high)
    flat, places, begin = scores.flat, scores.in_frame.lanes, read(frame.begins, 0)
    for block in range(len(users)):
        if is_used(users, block, low, high):
            at = (graph * len(users) + block) * LANES
            for lane in range(LANES):
                memory.prefetch(flat, begin + _TILES_AHEAD * TILE_STEPS + read(places, at + lane))
            for first in range(0, TILE_STEPS, 4):
                by_step = four_steps(flat, begin + first, places, at)
                for each in range(4):
                    value = numbers.from_log(
                        simd.convert(by_step[each], np.float64), scores.precise
                    )
                    table = (first + each) * frame.tile_stride
                    numbers.store(frame.table, table + (block + 1) * LANES, value)
