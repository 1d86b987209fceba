"""Following a best path back through the rows of a tropical sweep.

`sweep.py` says what the constants mean. Recomputing one state's arcs at each step costs far less
than storing every state's choice on the way forward.
"""

import math
from typing import Any, NamedTuple

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.memory import read

BAND = False
LANES = SPAN = 8


class Trace(NamedTuple):
    """The fields of `Incoming` that are needed, and those of `Path`."""

    first_arc: Array
    src: Array
    label: Array
    weight: Array
    row_of: Array  # [G, S] each state's forward row; empty for a band
    classes: int
    class_stride: int
    arcs: Array  # [B, T] -1; empty if no path is wanted
    first: Array  # [B] -1


@inline
def best_end(
    alpha: Array, row: int, low: int, high: int, state: Array, base: int, final: Array
) -> int:
    """Return the lowest best final state. `row` includes the member's lane."""
    best, top = -1, -math.inf
    for place in range(low * SPAN, high * SPAN):
        number = read(state, base * SPAN + place)
        if number >= 0:
            value = read(alpha, row + place * (LANES // SPAN)) + final[number]
            if value > top or (value == top and number < best):
                best, top = number, value
    return best


@inline
def follow(job: Any, member: int, state: int, alpha: Array, row: int, row_size: int) -> None:
    """Write the path that ends in `state`, where `row` is the last step's."""
    trace = job.trace
    graph = member % len(trace.first_arc)
    for step in range(job.lengths[member] - 1, -1, -1):
        row -= row_size
        frame = member * job.batch_stride + step * job.step_stride
        best, top = -1, -math.inf
        for arc in range(trace.first_arc[graph, state], trace.first_arc[graph, state + 1]):
            label, src = trace.label[graph, arc], trace.src[graph, arc]
            if 0 <= label < trace.classes:
                place = src if BAND else trace.row_of[member % len(trace.row_of), src]
                value = read(alpha, row + place * (LANES // SPAN)) + trace.weight[graph, arc]
                value += read(job.scores, frame + label * trace.class_stride)
                if value > top:
                    best, top = arc, value
        if best < 0:  # Only where a NaN and a huge mask have cancelled.
            job.total[member] = math.nan
            trace.arcs[member, step:] = -1
            return
        trace.arcs[member, step], state = best, trace.src[graph, best]
    trace.first[member] = state
