"""The best path among a few states, which notes each state's best arc on the way forward.

That costs more for each arc than `maxima.py` does, and much less for each step.
"""

import math

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.dense.task import LANES, Task, load_logs, own, read_frame
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.memory import load, read, store, write
from lattice.kernels.cpu.sweep.task import TraceTask
from lattice.kernels.cpu.threads import is_stopped

MOST_STATES = 16
"""A *pointer* is an arc's place in the `TraceTask` times this, plus its source."""

ROOM = MOST_STATES**2
"""The numbers in a matrix of weights, or of pointers."""


@inline
def list_arcs(task: Task, trace: TraceTask, sequence: int, weights: Array, pointers: Array) -> None:
    """Fill both matrices for a sequence's graph."""
    graph = own(trace.src, sequence)
    for at in range(ROOM):
        write(weights, at, -math.inf)
    for dst in range(task.weight.shape[2]):
        for arc in range(trace.first_arc[graph, dst], trace.first_arc[graph, dst + 1]):
            src, weight = trace.src[graph, arc], trace.weight[graph, arc]
            write(weights, src * MOST_STATES + dst, weight if weight < math.inf else math.inf)
            write(pointers, src * MOST_STATES + dst, arc * MOST_STATES + src)


@inline
def forward(
    task: Task, sequence: int, weights: Array, pointers: Array, rows: Array, counter: Array
) -> int:
    """Put each step's pointers after their matrix. Returns where in `rows` the last alpha lies.

    `rows` has room for a frame, and two rows of alpha.
    """
    (_, states, entered), at, out = task.weight.shape, MOST_STATES, ROOM
    for state in range(0, MOST_STATES, LANES):
        place = own(task.start, sequence) * states + state
        store(rows, at + state, load_logs(task.start, place, states - state))
    for step in range(task.lengths[sequence]):
        if is_stopped(counter):
            break
        if not task.is_direct:
            read_frame(task, rows, sequence, step)
        frame = sequence * task.batch_stride + step * task.step_stride
        before, at = at, 3 * MOST_STATES - at
        for dst in range(0, entered, LANES):
            simd.keep_rolled()
            score, best = load(rows, dst, LANES), simd.splat(-math.inf, LANES)
            if task.is_direct:
                score = load_logs(task.scores, frame + dst, entered - dst)
            chosen = simd.splat(np.int32(0), LANES)
            for src in range(entered if step else states):
                simd.keep_rolled()
                place = src * MOST_STATES + dst
                key = (load(weights, place, LANES) + read(rows, before + src)) + score
                pointer = load(pointers, place, LANES)
                is_better = (key > best) | ((key == best) & (pointer < chosen))
                chosen, best = simd.select(is_better, pointer, chosen), simd.larger(key, best)
            store(rows, at + dst, best)
            store(pointers, out + dst, chosen)
        out += entered
    for state in range(entered, states if task.lengths[sequence] else 0):
        write(rows, at + state, -math.inf)
    return at


@inline
def trace_back(task: Task, trace: TraceTask, sequence: int, pointers: Array, state: int) -> None:
    entered, steps = task.weight.shape[2], trace.arcs.shape[1]
    for step in range(task.lengths[sequence] - 1, -1, -1):
        pointer = read(pointers, ROOM + step * entered + state)
        write(trace.arcs, sequence * steps + step, pointer // MOST_STATES)
        state = pointer % MOST_STATES
    trace.first[sequence] = state
