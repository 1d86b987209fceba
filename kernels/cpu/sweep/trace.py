"""Following a best path back through the rows of a sweep in a selective semiring.

Recomputing one state's arcs at each step costs far less than storing every state's choice on the
way forward. On a band, most rows are not kept either: only a narrow cone of the states between two
kept rows can lie on the path, and those are computed again.

Rows hold keys, of which the highest is the best. Weights and scores become keys through the
format's `key_of_log`. Here `alpha` is flat storage, and a `row` of it includes the sequence's lane.
"""

import math
from typing import NamedTuple

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.plan import Plan
from lattice.kernels.cpu.simd.memory import prefetch, read
from lattice.kernels.cpu.sweep.constants import BAND, LANES, SPAN, numbers
from lattice.kernels.cpu.sweep.task import Scratch, Task, TraceTask, row_number
from lattice.kernels.cpu.sweep.window import Bounds, window
from lattice.kernels.cpu.threads import is_stopped

_ROWS_AHEAD = 12
"""On a band a path moves slowly, so its part of a row can be prefetched this many steps early."""


class Tracer(NamedTuple):
    """What tracing one sequence reads and writes."""

    task: TraceTask
    sequence: int
    graph: int
    scores: Array  # flat
    first_frame: int  # where the sequence's scores begin
    step_stride: int


@inline
def trace_back(
    plan: Plan, task: Task, wanted: TraceTask, scratch: Scratch, sequences: Array, bounds: Bounds
) -> None:
    """Write the best path of each sequence of an item."""
    base, alpha = sequences[0] % len(plan.num_states) * plan.blocks, scratch.rows[0]
    scores, keep_every = task.scores, task.keep_every
    for lane in range(LANES // SPAN):
        sequence = sequences[lane]
        if not math.isfinite(task.total[sequence]) or wanted.first[sequence] >= 0:
            continue  # It has no path, or it fills a spare lane and has been traced already.
        first_frame = sequence * scores.batch_stride
        graph = sequence % len(wanted.first_arc)
        tracer = Tracer(wanted, sequence, graph, scores.flat, first_frame, scores.step_stride)
        step, final = task.lengths[sequence], task.final[sequence % len(task.final)]
        row = plan.margin + row_number(keep_every, step) * scratch.row_size + lane
        state = best_end(alpha, row, window(bounds, step), plan.state, base, final)
        while step > 0 and state >= 0 and not is_stopped(scratch.counter):
            if BAND and keep_every > 1:
                end, step = step, (step - 1) // keep_every * keep_every
                row = plan.margin + row_number(keep_every, step) * scratch.row_size + lane
                state = cross_cone(tracer, (step, end), state, alpha[row:], bounds, scratch.raw)
            else:  # The sweep has set all that a state within its window reads.
                step, row = step - 1, row - scratch.row_size
                if BAND:
                    prefetch(alpha, row - _ROWS_AHEAD * scratch.row_size + state - 2)
                state = step_back(tracer, step, state, alpha, row)
        wanted.first[sequence] = state
        if state < 0:  # This happens only where a NaN and a huge mask have cancelled.
            task.total[sequence] = math.nan
            wanted.arcs[sequence] = -1


@inline
def best_end(
    alpha: Array, row: int, blocks: tuple[int, int], states: Array, base: int, final: Array
) -> int:
    """Return the lowest of the best states to end in, given `final` [S] and `Plan.state`."""
    low, high = blocks
    best, top = -1, -math.inf
    for rank in range(low * SPAN, high * SPAN):
        state = read(states, base * SPAN + rank)
        if state >= 0:
            key = read(alpha, row + rank * (LANES // SPAN)) + numbers.key_of_log(final[state])
            if key > top or (key == top and state < best):
                best, top = state, key
    return best


@inline
def best_arc(tracer: Tracer, step: int, state: int, alpha: Array, row: int) -> tuple[int, float]:
    """Return the first best arc into `state`, or -1, and its key. `row` is alpha at `step`."""
    task, sequence, graph = tracer.task, tracer.sequence, tracer.graph
    frame = tracer.first_frame + step * tracer.step_stride
    best, top = -1, -math.inf
    for arc in range(task.first_arc[graph, state], task.first_arc[graph, state + 1]):
        label, src, weight = task.label[graph, arc], task.src[graph, arc], task.weight[graph, arc]
        if 0 <= label < task.classes and weight > -math.inf:
            rank = src if BAND else task.rank_of[sequence % len(task.rank_of), src]
            score = np.float64(read(tracer.scores, frame + label * task.class_stride))
            key = read(alpha, row + rank * (LANES // SPAN)) + numbers.key_of_log(weight)
            key += numbers.key_of_log(score)
            if key > top:
                best, top = arc, key
    return best, top


@inline
def step_back(tracer: Tracer, step: int, state: int, alpha: Array, row: int) -> int:
    """Write the arc that `step` takes into `state`, and return its source, or -1."""
    task, sequence = tracer.task, tracer.sequence
    arc, _ = best_arc(tracer, step, state, alpha, row)
    task.arcs[sequence, step] = arc
    src: int = task.src[tracer.graph, arc] if arc >= 0 else -1
    return src


@inline
def cross_cone(
    tracer: Tracer, steps: tuple[int, int], state: int, kept: Array, bounds: Bounds, cone: Array
) -> int:
    """On a band, go back from `state` over the range `steps`, and return the state reached.

    `kept` [S] is alpha before these steps, valid within its window. `cone` [steps * width] is
    scratch for alpha of the states that can lead to `state`.
    """
    begin, end = steps
    low, high = window(bounds, begin)
    rise, fall = max(bounds.most, 0), max(-bounds.least, 0)
    width, lowest = (end - begin) * (rise + fall) + 1, state - (end - begin) * rise
    for step in range(begin, end):
        row, left = (step - begin) * width - lowest, end - step
        for other in range(max(state - left * rise, 0), min(state + left * fall + 1, bounds.size)):
            if step > begin:
                cone[row + other] = best_arc(tracer, step - 1, other, cone, row - width)[1]
            else:
                cone[row + other] = kept[other] if low * SPAN <= other < high * SPAN else -math.inf
    for step in range(end - 1, begin - 1, -1):
        if state >= 0:
            state = step_back(tracer, step, state, cone, (step - begin) * width - lowest)
    return state
