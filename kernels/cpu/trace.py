"""Following a best path back through the rows of a tropical sweep.

`sweep.py` says what the constants mean. Recomputing one state's arcs at each step costs far less
than storing every state's choice on the way forward. On a band, most rows are not stored either.
"""

import math
from typing import Any, NamedTuple

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.memory import read

BAND = False
LANES = SPAN = 8


class Trace(NamedTuple):
    """The fields of `Incoming` that are needed, and those of `Backtrace`."""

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
def best_arc(job: Any, member: int, step: int, state: int, alpha: Array, row: int) -> Any:
    """Return the first best arc into `state` from `row`, alpha at `step`, and its value."""
    trace = job.trace
    graph = member % len(trace.first_arc)
    frame = member * job.batch_stride + step * job.step_stride
    best, top = -1, -math.inf
    for arc in range(trace.first_arc[graph, state], trace.first_arc[graph, state + 1]):
        label, src, weight = (
            trace.label[graph, arc],
            trace.src[graph, arc],
            trace.weight[graph, arc],
        )
        if 0 <= label < trace.classes and weight > -math.inf:
            place = src if BAND else trace.row_of[member % len(trace.row_of), src]
            value = read(alpha, row + place * (LANES // SPAN)) + weight
            value += read(job.scores, frame + label * trace.class_stride)
            if value > top:
                best, top = arc, value
    return best, top


@inline
def step_back(job: Any, member: int, step: int, state: int, alpha: Array, row: int) -> int:
    """Write the arc that `step` takes into `state`, and return its source, or -1."""
    arc = best_arc(job, member, step, state, alpha, row)[0]
    job.trace.arcs[member, step] = arc
    src: int = job.trace.src[member % len(job.trace.src), arc] if arc >= 0 else -1
    return src


@inline
def cross_cone(
    job: Any,
    member: int,
    steps: tuple[int, int],
    state: int,
    kept: Array,
    known: tuple[int, int],
    band: tuple[int, int, int],
    cone: Array,
) -> int:
    """On a band, go back from `state` over the range `steps`, and return the state reached.

    `kept` is alpha before them, for the range of states `known`. Only a narrow cone of the states
    in between can lead to `state`, and those are computed again.
    """
    (begin, end), (size, least, most) = steps, band
    rise, fall = max(most, 0), max(-least, 0)
    width, origin = (end - begin) * (rise + fall) + 1, state - (end - begin) * rise
    for step in range(begin, end):
        row, left = (step - begin) * width - origin, end - step
        for other in range(max(state - left * rise, 0), min(state + left * fall + 1, size)):
            if step > begin:
                cone[row + other] = best_arc(job, member, step - 1, other, cone, row - width)[1]
            else:
                cone[row + other] = kept[other] if known[0] <= other < known[1] else -math.inf
    for step in range(end - 1, begin - 1, -1):
        if state >= 0:
            state = step_back(job, member, step, state, cone, (step - begin) * width - origin)
    return state
