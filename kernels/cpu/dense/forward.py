"""The forward sweep of `Log`: a row of float64 probabilities times the matrix, times the scores.

A row has one scale, so a state far below the others underflows. That costs nothing as long as
every state that it feeds gets more from elsewhere, which each step checks:

- A row's mass stays within 2^-100 to 2^100, and is raised by at most 2^400 at a time. So underflow
  leaves each of its probabilities wrong by less than 2^-520.
- The matrix is at most 1, so a state's sum is exact to rounding if it is `TRUSTED`, 2^-450 or more.
- A smaller sum is made again from the logs of the row before, which do not underflow.
"""

import math

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.dense.logs import TRUSTED, fill_logs, set_from_logs, sum_arrivals, times
from lattice.kernels.cpu.dense.product import Rows, multiply
from lattice.kernels.cpu.dense.task import LANES, Scratch, Task, load_logs, own, read_frame, row_of
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.exponential import exp_double, log_double, power_of_two, split_exp
from lattice.kernels.cpu.simd.memory import load, read, store, write
from lattice.kernels.cpu.threads import is_stopped

_USUAL_MASS = 2.0**100
_LEAST_MASS = 2.0**-400


@inline
def forward(task: Task, scratch: Scratch, sequences: Array) -> None:
    """Sweep a group of sequences, longest first. Their last states' posteriors go to `extra`."""
    states, width, running = task.weight.shape[1], scratch.width, len(sequences)
    stride = scratch.kept * width
    for step in range(task.lengths[sequences[0]] + 1):
        if is_stopped(scratch.counter):
            return
        while task.lengths[sequences[running - 1]] < step:
            running -= 1
        if step > 0:
            before = Rows(scratch.alpha, row_of(scratch, 0, step - 1) * width, stride)
            after = Rows(scratch.sums, row_of(scratch, 0, step) * width, stride)
            multiply(before, 1, scratch.matrix, after, (running, states, width), False)
        for member in range(running):
            _finish_step(task, scratch, member, sequences[member], step)


@inline
def _finish_step(task: Task, scratch: Scratch, member: int, sequence: int, step: int) -> None:
    if step == 0:
        _start(task, scratch, member, sequence)
    is_alive = step == 0 or math.isfinite(read(scratch.offset, member))
    if is_alive and (step == 0 or not _apply_scores(task, scratch, member, sequence, step)):
        if step > 0:
            _step_in_logs(task, scratch, member, sequence, step)
        set_from_logs(task, scratch, member, step)
    if step == task.lengths[sequence] or len(task.alphas):
        _report(task, scratch, member, sequence, step)


@inline
def _start(task: Task, scratch: Scratch, member: int, sequence: int) -> None:
    states, at = task.weight.shape[1], row_of(scratch, member, 0) * scratch.width
    begin = own(task.start, sequence) * states
    for state in range(0, states, LANES):
        store(scratch.logs, at + state, load_logs(task.start, begin + state, states - state))
    write(scratch.offset, member, 0.0)


@inline
def _apply_scores(task: Task, scratch: Scratch, member: int, sequence: int, step: int) -> bool:
    """Turn a row's sums into alpha. Returns False if probabilities cannot hold it."""
    row, states = row_of(scratch, member, step), task.weight.shape[1]
    at = row * scratch.width
    read_frame(task, scratch.frame, sequence, step - 1)
    top = simd.splat(-math.inf, LANES)
    for state in range(0, states, LANES):
        score = times(load(scratch.frame, state, LANES), load(scratch.shift, state, LANES))
        store(scratch.frame, state, score)
        top = simd.larger(score, top)
    drop = np.rint(simd.largest_lane(top))
    masses, least = simd.splat(0.0, LANES), simd.splat(1.0, LANES)
    for state in range(0, states, LANES):
        score, sums = load(scratch.frame, state, LANES), load(scratch.sums, at + state, LANES)
        mantissa, exponent = split_exp(score - drop, task.precise)
        alpha = sums * (mantissa * power_of_two(exponent))
        store(scratch.alpha, at + state, alpha)
        masses = masses + alpha
        least = simd.smaller(simd.select(score > -math.inf, sums, 1.0), least)
    mass = simd.sum_of_lanes(masses)
    if mass < _LEAST_MASS or simd.any_lane(least < TRUSTED):
        return False
    if not 1 / _USUAL_MASS < mass < _USUAL_MASS:
        # A huge drop would round the change away. The difference below is what is left of it.
        change = (drop + np.rint(math.log(mass))) - drop
        if abs(change - math.log(mass)) > 1:
            return False
        drop, factor = drop + change, math.exp(-change)
        for place in range(at, at + states, LANES):
            store(scratch.alpha, place, load(scratch.alpha, place, LANES) * factor)
    write(scratch.drop, row, drop)
    write(scratch.has_logs, row, 0.0)
    write(scratch.offset, member, read(scratch.offset, member) + drop)
    return True


@inline
def _step_in_logs(task: Task, scratch: Scratch, member: int, sequence: int, step: int) -> None:
    """Fill a row's logs: from its sums where those are trusted, and else from the row before."""
    before = fill_logs(task, scratch, member, sequence, step - 1)
    at, graph = row_of(scratch, member, step) * scratch.width, own(task.weight, sequence)
    read_frame(task, scratch.frame, sequence, step - 1)
    for state in range(0, task.weight.shape[1], LANES):
        score, shift = load(scratch.frame, state, LANES), load(scratch.shift, state, LANES)
        sums = load(scratch.sums, at + state, LANES)
        is_small = (sums < TRUSTED) & (times(score, shift) > -math.inf)
        if simd.any_lane(is_small):
            top, mass = sum_arrivals(task, scratch, graph, before, state, is_small)
            shift, sums = simd.select(is_small, top, shift), simd.select(is_small, mass, sums)
        store(scratch.logs, at + state, times(score, shift) + log_double(sums))


@inline
def _report(task: Task, scratch: Scratch, member: int, sequence: int, step: int) -> None:
    """Write a row's logs where they are wanted, and after the last step the total."""
    offset, is_last = read(scratch.offset, member), step == task.lengths[sequence]
    is_alive = math.isfinite(offset)
    at = fill_logs(task, scratch, member, sequence, step) if is_alive else 0
    for state in range(task.weight.shape[1]):
        alpha = offset + read(scratch.logs, at + state) if is_alive else offset
        if len(task.alphas):
            task.alphas[sequence, step, state] = alpha
        if is_last and len(task.last_alpha):
            task.last_alpha[sequence, state] = alpha
    if is_last:
        rest = _end(task, scratch, member, sequence, at) if is_alive else 0.0
        task.total[sequence] = offset + rest if offset + rest < math.inf else math.nan


@inline
def _end(task: Task, scratch: Scratch, member: int, sequence: int, at: int) -> float:
    """Return the total of the logs at `at` with the final weights. Their shares go to `extra`."""
    states, extra = task.weight.shape[1], member * scratch.width
    begin, tops = own(task.final, sequence) * states, simd.splat(-math.inf, LANES)
    for state in range(0, states, LANES):
        final = load_logs(task.final, begin + state, states - state)
        logs = times(load(scratch.logs, at + state, LANES), final)
        store(scratch.extra, extra + state, logs)
        tops = simd.larger(logs, tops)
    top: float = simd.largest_lane(tops)
    masses = simd.splat(0.0, LANES)
    for place in range(extra, extra + states, LANES):
        share = exp_double(load(scratch.extra, place, LANES) - top)
        store(scratch.extra, place, share)
        masses = masses + share
    mass = simd.sum_of_lanes(masses)
    for place in range(extra, extra + states, LANES):
        store(scratch.extra, place, load(scratch.extra, place, LANES) / mass)
    return top + math.log(mass) if math.isfinite(top) else top
