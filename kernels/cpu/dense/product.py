"""The product of two matrices.

The second is stored in panels: `PANEL` columns at a time, row after row. Each result is
one chain of multiply-adds in a fixed order, so it does not depend on which rows are done together.
"""

import math
from typing import Any, NamedTuple

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.dense.task import PANEL, REGISTER, TILE
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.memory import load, read, store


class Rows(NamedTuple):
    """Where some rows of numbers lie."""

    array: Array
    at: int
    stride: int


@inline
def panel_place(column: int, depth: int) -> int:
    """Return where the first row of a matrix with `depth` rows has `column`."""
    return (column - column % PANEL) * depth + column % PANEL


@inline
def multiply(
    left: Rows,
    pitch: int,  # from one of its columns to the next
    right: Array,  # in panels
    out: Rows,
    shape: tuple[int, int, int],  # the rows of `left`, its columns, and those of `right`
    of_logs: bool,  # whether to add in place of multiplying, and take maxima in place of sums
) -> None:
    """Write the product of `left` and `right` to `out`, whose rows hold whole registers."""
    (rows, depth, columns), values, stride = shape, left.array, left.stride
    nothing = simd.convert(simd.splat(-math.inf if of_logs else 0.0, REGISTER), right.dtype)
    zeros = nothing, nothing, nothing
    for column in range(0, columns, PANEL):
        panel = column * depth
        for row in range(0, rows - TILE + 1, TILE):
            first = second = third = fourth = zeros
            for inner in range(depth):
                simd.keep_rolled()
                weights = _load_panel(right, panel + inner * PANEL)
                at = left.at + row * stride + inner * pitch
                first = _plus_times(first, read(values, at), weights, of_logs)
                second = _plus_times(second, read(values, at + stride), weights, of_logs)
                third = _plus_times(third, read(values, at + 2 * stride), weights, of_logs)
                fourth = _plus_times(fourth, read(values, at + 3 * stride), weights, of_logs)
            _store_panel(out, row, column, columns, first)
            _store_panel(out, row + 1, column, columns, second)
            _store_panel(out, row + 2, column, columns, third)
            _store_panel(out, row + 3, column, columns, fourth)
        for row in range(rows - rows % TILE, rows):
            sums = zeros
            for inner in range(depth):
                simd.keep_rolled()
                factor = read(values, left.at + row * stride + inner * pitch)
                sums = _plus_times(sums, factor, _load_panel(right, panel + inner * PANEL), of_logs)
            _store_panel(out, row, column, columns, sums)


@inline
def _load_panel(array: Array, at: int) -> tuple[Any, Any, Any]:
    return (
        load(array, at, REGISTER),
        load(array, at + REGISTER, REGISTER),
        load(array, at + 2 * REGISTER, REGISTER),
    )


@inline
def _store_panel(out: Rows, row: int, column: int, columns: int, values: Any) -> None:
    at = out.at + row * out.stride + column
    store(out.array, at, values[0])
    if column + REGISTER < columns:
        store(out.array, at + REGISTER, values[1])
    if column + 2 * REGISTER < columns:
        store(out.array, at + 2 * REGISTER, values[2])


@inline
def _plus_times(sums: Any, factor: float, values: Any, of_logs: bool) -> tuple[Any, Any, Any]:
    if of_logs:  # `-inf + inf` is NaN, which `larger` drops: an impossible factor wins.
        return (
            simd.larger(values[0] + factor, sums[0]),
            simd.larger(values[1] + factor, sums[1]),
            simd.larger(values[2] + factor, sums[2]),
        )
    return sums[0] + values[0] * factor, sums[1] + values[1] * factor, sums[2] + values[2] * factor
