"""Alpha as logs: slower than probabilities, but with no limit to its range.

Here `+inf` stands for NaN, as it does after `load_logs`.
"""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.dense.task import LANES, Scratch, Task, load_logs, read_frame, row_of
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.exponential import exp_double, log_double
from lattice.kernels.cpu.simd.memory import load, read, store, write

TRUSTED = 2.0**-450
"""A state's sum is exact to rounding from this size on: see `forward.py`."""

_UNSEEN = -50.0
"""A term this far below the largest changes no float64 sum."""


@inline
def times(a: Any, b: Any) -> Any:
    """An impossible factor wins even over NaN."""
    return simd.larger(a + b, -math.inf)


@inline
def fill_logs(task: Task, scratch: Scratch, member: int, sequence: int, step: int) -> int:
    """Give a row its logs, if it has none yet. Returns their place."""
    row = row_of(scratch, member, step)
    at = row * scratch.width
    if not read(scratch.has_logs, row):
        read_frame(task, scratch.frame, sequence, step - 1)
        for state in range(0, task.weight.shape[1], LANES):
            score = times(load(scratch.frame, state, LANES), load(scratch.shift, state, LANES))
            sums = log_double(load(scratch.sums, at + state, LANES))
            store(scratch.logs, at + state, (score - read(scratch.drop, row)) + sums)
        write(scratch.has_logs, row, 1.0)
    return at


@inline
def set_from_logs(task: Task, scratch: Scratch, member: int, step: int) -> None:
    """Finish a row whose logs are relative to the offset of the row before."""
    row, states = row_of(scratch, member, step), task.weight.shape[1]
    begin = row * scratch.width
    top = simd.splat(-math.inf, LANES)
    for at in range(begin, begin + states, LANES):
        top = simd.larger(load(scratch.logs, at, LANES), top)
    drop = np.ceil(simd.largest_lane(top))
    for at in range(begin, begin + states, LANES):
        logs = load(scratch.logs, at, LANES) - drop
        store(scratch.logs, at, logs)
        store(scratch.alpha, at, exp_double(logs))
    write(scratch.has_logs, row, 1.0)
    offset = read(scratch.offset, member) + drop
    write(scratch.offset, member, offset if offset < math.inf else math.nan)


@inline
def arrivals(task: Task, scratch: Scratch, graph: int, before: int, src: int, dst: int) -> Any:
    """Return the logs that go from `src` to the states from `dst` on, out of the row `before`."""
    _, states, entered = task.weight.shape
    weight = load_logs(task.weight, (graph * states + src) * entered + dst, entered - dst)
    return times(weight, read(scratch.logs, before + src))


@inline
def sum_arrivals(
    task: Task, scratch: Scratch, graph: int, before: int, dst: int, wanted: Any
) -> tuple[Any, Any]:
    """Add up `arrivals` for the lanes `wanted`. Returns the largest, and the sum relative to it."""
    top, mass = simd.splat(-math.inf, LANES), simd.splat(0.0, LANES)
    for src in range(task.weight.shape[1]):
        top = simd.larger(arrivals(task, scratch, graph, before, src, dst), top)
    is_open = wanted & (top > -math.inf) & (top < math.inf)
    if simd.any_lane(is_open):
        for src in range(task.weight.shape[1]):
            logs = arrivals(task, scratch, graph, before, src, dst) - top
            if simd.any_lane(is_open & (logs > _UNSEEN)):
                mass = mass + exp_double(logs)
    return top, simd.select(is_open, mass, 1.0)
