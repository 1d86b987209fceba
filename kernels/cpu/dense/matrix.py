"""A graph's weights as the matrices that products take."""

import math

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.dense.product import panel_place
from lattice.kernels.cpu.dense.task import LANES, PANEL, Scratch, Task, load_logs
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.exponential import exp_double
from lattice.kernels.cpu.simd.memory import load, read, store, write


@inline
def pack_weights(task: Task, graph: int, matrix: Array) -> None:
    """Put a graph's weights in `matrix`, in panels, as `load_logs` gives them."""
    _, states, entered = task.weight.shape
    for state in range(states):
        begin = (graph * states + state) * entered
        for column in range(0, states + -states % PANEL, LANES):
            weight = load_logs(task.weight, begin + column, entered - column)
            store(matrix, panel_place(column, states) + state * PANEL, weight)


@inline
def prepare(task: Task, scratch: Scratch, graph: int) -> None:
    """Fill `shift` and `matrix`, and `transposed` unless it is empty.

    A column with NaN or `+inf` becomes zeros, so its state is always done in logs.
    """
    _, states, entered = task.weight.shape
    pack_weights(task, graph, scratch.matrix)
    for column in range(0, scratch.width, LANES):
        top, at = simd.splat(-math.inf, LANES), panel_place(column, states)
        for place in range(at, at + states * PANEL, PANEL):
            top = simd.larger(load(scratch.matrix, place, LANES), top)
        store(scratch.shift, column, top)
        is_finite = (top > -math.inf) & (top < math.inf)
        for place in range(at, at + states * PANEL, PANEL):
            logs = simd.select(is_finite, load(scratch.matrix, place, LANES) - top, -math.inf)
            store(scratch.matrix, place, exp_double(logs))
    for first in range(0, scratch.width if len(scratch.transposed) else 0, PANEL):
        for column in range(entered):
            source, target = panel_place(column, states), first * entered + column * PANEL
            for state in range(first, first + PANEL):
                value = read(scratch.matrix, source + state * PANEL) if state < states else 0.0
                write(scratch.transposed, target + state - first, value)


@inline
def add_weighted(
    task: Task, scratch: Scratch, src: int, values: Array, at: int, out: Array, out_at: int
) -> None:
    """Add the E `values` from `at` on, times the row `src` of the matrix, to `out`."""
    _, states, entered = task.weight.shape
    whole = entered - entered % LANES
    for dst in range(0, whole, LANES):
        weight = load(scratch.matrix, panel_place(dst, states) + src * PANEL, LANES)
        found = weight * simd.convert(load(values, at + dst, LANES), np.float64)
        store(out, out_at + dst, load(out, out_at + dst, LANES) + found)
    for dst in range(whole, entered):
        simd.keep_rolled()
        weight = read(scratch.matrix, panel_place(dst, states) + src * PANEL)
        write(out, out_at + dst, read(out, out_at + dst) + weight * read(values, at + dst))
