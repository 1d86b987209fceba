"""The weights as a matrix of probabilities, and products with it.

A matrix is stored in panels: `PANEL` columns at a time, row after row. Each element of a product is
one chain of multiply-adds in a fixed order, so it does not depend on which rows are done together.
"""

import math
from typing import Any

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.dense.task import LANES, PANEL, Scratch, Task, load_logs
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.exponential import exp_double
from lattice.kernels.cpu.simd.memory import load, read, store, write

TILE = 4
"""The rows that are multiplied together. Their sums fill 12 of AVX2's 16 registers."""


@inline
def prepare(task: Task, scratch: Scratch, graph: int) -> None:
    """Fill `shift` and `matrix`, and `transposed` unless it is empty.

    A column with NaN or `+inf` becomes zeros, so its state is always done in logs.
    """
    _, states, entered = task.weight.shape
    begin = graph * states * entered
    for column in range(0, scratch.width, LANES):
        top, at = simd.splat(-math.inf, LANES), panel_place(column, states)
        for state in range(states):
            weight = load_logs(task.weight, begin + state * entered + column, entered - column)
            store(scratch.matrix, at + state * PANEL, weight)
            top = simd.larger(weight, top)
        store(scratch.shift, column, top)
        is_finite = (top > -math.inf) & (top < math.inf)
        for place in range(at, at + states * PANEL, PANEL):
            logs = simd.select(is_finite, load(scratch.matrix, place, LANES) - top, -math.inf)
            store(scratch.matrix, place, exp_double(logs))
    for state in range(scratch.width if len(scratch.transposed) else 0):
        at = panel_place(state, entered)
        for column in range(entered):
            place = panel_place(column, states) + state * PANEL
            value = read(scratch.matrix, place) if state < states else 0.0
            write(scratch.transposed, at + column * PANEL, value)


@inline
def panel_place(column: int, depth: int) -> int:
    """Return where the first row of a matrix with `depth` rows has `column`."""
    return column // PANEL * (depth - 1) * PANEL + column


@inline
def multiply(
    left: Array,
    left_at: int,
    left_strides: tuple[int, int],  # from row to row, and from column to column
    shape: tuple[int, int, int],  # rows, depth and columns
    right: Array,  # [depth, columns] in panels
    out: Array,
    out_at: int,
    out_stride: int,
) -> None:
    """Write the product of `left` [rows, depth] and `right` to the rows of `out`."""
    (rows, depth, columns), (stride, pitch) = shape, left_strides
    nothing = simd.splat(0.0, LANES)
    zeros = nothing, nothing, nothing
    for column in range(0, columns, PANEL):
        panel = column * depth
        for row in range(0, rows - TILE + 1, TILE):
            first = second = third = fourth = zeros
            for inner in range(depth):
                simd.keep_rolled()
                weights = _load_panel(right, panel + inner * PANEL)
                at = left_at + row * stride + inner * pitch
                first = _plus_times(first, read(left, at), weights)
                second = _plus_times(second, read(left, at + stride), weights)
                third = _plus_times(third, read(left, at + 2 * stride), weights)
                fourth = _plus_times(fourth, read(left, at + 3 * stride), weights)
            at = out_at + row * out_stride + column
            _store_panel(out, at, first)
            _store_panel(out, at + out_stride, second)
            _store_panel(out, at + 2 * out_stride, third)
            _store_panel(out, at + 3 * out_stride, fourth)
        for row in range(rows - rows % TILE, rows):
            sums = zeros
            for inner in range(depth):
                simd.keep_rolled()
                factor = read(left, left_at + row * stride + inner * pitch)
                sums = _plus_times(sums, factor, _load_panel(right, panel + inner * PANEL))
            _store_panel(out, out_at + row * out_stride + column, sums)


@inline
def _load_panel(array: Array, at: int) -> tuple[Any, Any, Any]:
    return (
        load(array, at, LANES),
        load(array, at + LANES, LANES),
        load(array, at + 2 * LANES, LANES),
    )


@inline
def _store_panel(array: Array, at: int, values: tuple[Any, Any, Any]) -> None:
    store(array, at, values[0])
    store(array, at + LANES, values[1])
    store(array, at + 2 * LANES, values[2])


@inline
def _plus_times(sums: Any, factor: float, values: Any) -> tuple[Any, Any, Any]:
    return sums[0] + values[0] * factor, sums[1] + values[1] * factor, sums[2] + values[2] * factor
