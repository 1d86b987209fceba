"""The back end's sweeps for the dense layout in `Tropical`. See `Sweeps` for what each returns.

Alpha is float64 logs, with `+inf` for NaN, and a step is a product with maxima for its sums.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from lattice.graphs.layouts.layout import Incoming
from lattice.kernels.cpu import paths, threads
from lattice.kernels.cpu.arrays import Array, aligned
from lattice.kernels.cpu.dense import pointers
from lattice.kernels.cpu.dense.logs import times
from lattice.kernels.cpu.dense.matrix import pack_weights
from lattice.kernels.cpu.dense.product import Rows, multiply
from lattice.kernels.cpu.dense.task import (
    LANES,
    Task,
    load_logs,
    make_task,
    matrix_size,
    own,
    padded,
    read_frame,
    run_in_groups,
)
from lattice.kernels.cpu.formats import FORMATS
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.simd.memory import load, read, store, take_ticket
from lattice.kernels.cpu.sweep.driver import NO_TRACE
from lattice.kernels.cpu.sweep.task import TraceTask
from lattice.kernels.cpu.sweep.trace import Tracer
from lattice.kernels.cpu.sweep.variants import variant_for
from lattice.kernels.interface.sweeps import Backtrace, Sweep


class _Scratch(NamedTuple):
    """One thread's memory, with fields as in `Scratch`."""

    counter: Array
    group: int
    kept: int
    row_mask: int
    matrix: Array  # logs
    alpha: Array  # logs
    frame: Array  # [P]


_step_back = variant_for(FORMATS["tropical"], "band", True).step_back
"""As on a band, a row holds one sequence's states in their own order."""


def total(sweep: Sweep) -> torch.Tensor:
    return torch.from_numpy(_run(make_task(sweep)).total)


def alphas(sweep: Sweep) -> torch.Tensor:
    return torch.from_numpy(_run(make_task(sweep, alphas=True)).alphas)


def advance(sweep: Sweep, later_steps: int) -> torch.Tensor:
    return torch.from_numpy(_run(make_task(sweep, last_alpha=True)).last_alpha)


def row_bytes(sweep: Sweep) -> int:
    return 8 * padded(sweep.start.shape[1])


def best_path(sweep: Sweep, incoming: Incoming | None, budget: float) -> Backtrace:
    trace, fields = paths.make_trace(sweep, incoming)
    run = _run_few if sweep.start.shape[1] <= pointers.MOST_STATES else _run
    task = run(make_task(sweep), trace, budget / row_bytes(sweep))
    return paths.read_out(task.total, trace, fields)


def _run_few(task: Task, trace: TraceTask, affordable_rows: float) -> Task:
    steps = int(task.lengths[task.order[0]]) + 1

    def work(counter: Array, _: int) -> None:
        noted = np.empty(pointers.ROOM + steps * task.weight.shape[2] + LANES, np.int32)
        weights, rows = np.empty((2, pointers.ROOM))
        _work_on_few[task.scores.itemsize](task, trace, weights, noted, rows, counter)

    run_in_groups(task, work, affordable_rows / steps)
    return task


@Launcher
@kernel
def _work_on_few(
    task: Task, trace: TraceTask, weights: Array, noted: Array, rows: Array, counter: Array
) -> None:
    while True:
        sequence = take_ticket(counter)
        if sequence >= len(task.order):
            return
        pointers.list_arcs(task, trace, sequence, weights, noted)
        at = pointers.forward(task, sequence, weights, noted, rows, counter)
        last = _end(task, rows, sequence, at)
        if math.isfinite(task.total[sequence]) and not threads.is_stopped(counter):
            pointers.trace_back(task, trace, sequence, noted, last)


def _run(task: Task, trace: TraceTask = NO_TRACE, affordable_rows: float = math.inf) -> Task:
    states, keeps_rows = task.weight.shape[1], trace is not NO_TRACE
    width, kept = padded(states), int(task.lengths[task.order[0]]) + 1 if keeps_rows else 2

    def work(counter: Array, group: int) -> None:
        scratch = _Scratch(
            counter=counter,
            group=group,
            kept=kept,
            row_mask=-1 if keeps_rows else 1,
            matrix=aligned(1, matrix_size(states, states), np.float64)[0],
            alpha=aligned(1, group * kept * width, np.float64)[0],
            frame=np.empty(width),
        )
        _work_on_groups[task.scores.itemsize](task, trace, scratch)

    run_in_groups(task, work, affordable_rows / kept)
    return task


@Launcher
@kernel
def _work_on_groups(task: Task, trace: TraceTask, scratch: _Scratch) -> None:
    prepared = -1
    while True:
        ticket = take_ticket(scratch.counter)
        if ticket >= -(-len(task.order) // scratch.group):
            return
        sequences = task.order[ticket * scratch.group : (ticket + 1) * scratch.group]
        if prepared != own(task.weight, sequences[0]):
            prepared = own(task.weight, sequences[0])
            pack_weights(task, prepared, scratch.matrix)
        _forward(task, trace, scratch, sequences)


@inline
def _forward(task: Task, trace: TraceTask, scratch: _Scratch, sequences: Array) -> None:
    states, width, running = task.weight.shape[1], len(scratch.frame), len(sequences)
    stride = scratch.kept * width
    for step in range(task.lengths[sequences[0]] + 1):
        if threads.is_stopped(scratch.counter):
            return
        while task.lengths[sequences[running - 1]] < step:
            running -= 1
        after = Rows(scratch.alpha, (step & scratch.row_mask) * width, stride)
        if step > 0:
            before = Rows(scratch.alpha, (step - 1 & scratch.row_mask) * width, stride)
            multiply(before, 1, scratch.matrix, after, (running, states, width), True)
        for member in range(running):
            sequence, at = sequences[member], after.at + member * stride
            _finish_step(task, scratch, sequence, step, at)
            if step == task.lengths[sequence]:
                last = _end(task, scratch.alpha, sequence, at)
                if len(trace.first) and math.isfinite(task.total[sequence]):
                    _trace_back(task, trace, scratch, sequence, at, last)


@inline
def _finish_step(task: Task, scratch: _Scratch, sequence: int, step: int, at: int) -> None:
    """Apply the scores to the row at `at`, or make it the start."""
    states = task.weight.shape[1]
    if step == 0:
        for state in range(0, states, LANES):
            place = own(task.start, sequence) * states + state
            store(scratch.alpha, at + state, load_logs(task.start, place, states - state))
    else:
        read_frame(task, scratch.frame, sequence, step - 1)
        for state in range(0, states, LANES):
            alpha = times(load(scratch.alpha, at + state, LANES), load(scratch.frame, state, LANES))
            store(scratch.alpha, at + state, alpha)
    for state in range(states if len(task.alphas) else 0):
        task.alphas[sequence, step, state] = _with_nan(read(scratch.alpha, at + state))


@inline
def _end(task: Task, rows: Array, sequence: int, at: int) -> int:
    """Write the total, given the last row's place. Returns the lowest best final state."""
    top, best = -math.inf, 0
    for state in range(task.weight.shape[1]):
        alpha, final = read(rows, at + state), task.final[own(task.final, sequence), state]
        value = alpha + (final if final < math.inf else math.inf)
        if value > top:
            top, best = value, state
        if len(task.last_alpha):
            task.last_alpha[sequence, state] = _with_nan(alpha)
    task.total[sequence] = _with_nan(top)
    return best


@inline
def _trace_back(
    task: Task, trace: TraceTask, scratch: _Scratch, sequence: int, at: int, state: int
) -> None:
    """Walk back from `state`, in the last row at `at`, along the first best arcs."""
    begin = sequence * task.batch_stride
    tracer = Tracer(trace, sequence, own(trace.src, sequence), task.scores, begin, task.step_stride)
    for step in range(task.lengths[sequence] - 1, -1, -1):
        at -= len(scratch.frame)
        if state >= 0:  # There is no arc only if the scores have changed under the sweep.
            state = _step_back(tracer, step, state, scratch.alpha, at)
    trace.first[sequence] = state


@inline
def _with_nan(log: float) -> float:
    return log if log < math.inf else math.nan
