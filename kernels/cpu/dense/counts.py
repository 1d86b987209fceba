"""The arcs' counts over a block of steps: alpha, transposed, times the backward sweep's ratios.

No later step reads this product, so its rounding does not add up, and float32 will do for results
that need no more. `backward.py` has a copy of this module for that, with twice the lanes.
"""

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.dense.matrix import add_weighted
from lattice.kernels.cpu.dense.product import Rows, multiply, panel_place
from lattice.kernels.cpu.dense.task import PANEL, TILE, Scratch, Task
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.memory import load, store
from lattice.kernels.cpu.threads import is_stopped

BLOCK = 128
"""The most steps whose counts are made by one product."""


def block_size(width: int, steps: int) -> int:
    """Return the numbers in `Scratch.block`: both factors and a tile of results, of either type."""
    return (2 * min(steps, BLOCK) + TILE) * (width + PANEL)


@inline
def pack_block(task: Task, scratch: Scratch, block: Array, first_row: int, depth: int) -> float:
    """Put the ratios of `depth` steps in `block` as panels, and after them alpha as tiles.

    Each row of alpha is scaled to add up to 1. Returns the largest ratio after the opposite change.
    """
    states, width = task.weight.shape[1], scratch.width
    columns, nothing = width + -width % PANEL, simd.splat(0.0, TILE)
    largest = nothing
    for step in range(depth):
        at, masses = (first_row + step) * width, nothing
        for state in range(0, states, TILE):
            masses = masses + load(scratch.alpha, at + state, TILE)
        mass = simd.sum_of_lanes(masses)
        for state in range(0, states, TILE):
            alpha = simd.convert(load(scratch.alpha, at + state, TILE) * (1 / mass), block.dtype)
            store(block, (columns + state) * depth + step * TILE, alpha)
        for state in range(0, columns, TILE):
            ratio = (
                load(scratch.sums, at + width + state, TILE) * mass if state < width else nothing
            )
            store(block, panel_place(state, depth) + step * PANEL, simd.convert(ratio, block.dtype))
            largest = simd.larger(ratio, largest)
    result: float = simd.largest_lane(largest)
    return result


@inline
def count_block(
    task: Task, scratch: Scratch, block: Array, depth: int, counts: Array, at: int
) -> None:
    """Add the product of what `pack_block` left, times the matrix, to `counts` from `at` on."""
    (_, states, entered), columns = task.weight.shape, scratch.width + -scratch.width % PANEL
    out = Rows(block, 2 * columns * depth, columns)
    for first in range(0, states, TILE):
        if is_stopped(scratch.counter):
            return
        alphas, rows = Rows(block, (columns + first) * depth, 1), min(states - first, TILE)
        multiply(alphas, TILE, block, out, (rows, depth, entered), False)
        for row in range(rows):
            src = first + row
            add_weighted(
                task, scratch, src, block, out.at + row * columns, counts, at + src * entered
            )
