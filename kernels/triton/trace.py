"""Following a best path back through the alpha of a tropical sweep: a program for each sequence."""

from typing import Any

import triton.language as tl
from lattice.kernels.triton.jit import helper, kernel
from lattice.kernels.triton.numbers import INFINITY

BLOCK = tl.constexpr(128)


@kernel
def trace_back(
    scores: tl.tensor,
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    lengths: tl.tensor,
    steps: tl.int64,
    classes: tl.int64,
    num_states: tl.tensor,
    num_states_stride: tl.int64,
    states: tl.int64,
    final: tl.tensor,
    final_stride: tl.int64,
    totals: tl.tensor,  # [B]
    alpha: tl.tensor,  # [B, T + 1, S] float64
    first_arc: tl.tensor,  # this and the next are `Incoming`
    first_arc_stride: tl.int64,
    src: tl.tensor,
    label: tl.tensor,
    weight: tl.tensor,
    arcs_stride: tl.int64,
    path: tl.tensor,  # [B, T] -1
    first: tl.tensor,  # [B]
) -> None:
    member = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + member), 0), steps)
    size = tl.minimum(tl.load(num_states + member * num_states_stride), states)
    alpha += member * (steps + 1) * states
    first_arc += member * first_arc_stride
    own = member * arcs_stride

    state, top = length * 0 - 1, tl.full((), -INFINITY, tl.float64)
    begin = tl.where(tl.abs(tl.load(totals + member)) < INFINITY, 0, size)
    while begin < size:
        place = begin + tl.arange(0, BLOCK)
        value = tl.load(alpha + length * states + place, place < size, other=-INFINITY)
        value += tl.load(final + member * final_stride + place, place < size, other=-INFINITY)
        state, top = _first_best(value, begin, state, top)
        begin += BLOCK

    step = length - 1
    while (step >= 0) & (state >= 0):
        frame = scores + member * batch_stride + step * step_stride
        arc, top = length * 0 - 1, tl.full((), -INFINITY, tl.float64)
        begin, end = tl.load(first_arc + state), tl.load(first_arc + state + 1)
        while begin < end:
            place = begin + tl.arange(0, BLOCK)
            column = tl.load(label + own + place, place < end, other=-1)
            is_arc = (column >= 0) & (column < classes)
            source = tl.load(src + own + place, is_arc, other=0)
            value = tl.load(alpha + step * states + source, is_arc, other=-INFINITY)
            value += tl.load(weight + own + place, is_arc, other=0)
            value += tl.load(frame + column * class_stride, is_arc, other=0).to(tl.float64)
            arc, top = _first_best(value, begin, arc, top)
            begin += BLOCK
        tl.store(path + member * steps + step, arc)
        state = tl.load(src + own + arc, arc >= 0, other=-1)
        step -= 1
    tl.store(first + member, state)


@helper
def _first_best(value: tl.tensor, begin: tl.tensor, best: tl.tensor, top: tl.tensor) -> Any:
    """Return the place and the value of the best so far, after one more tile. NaN never wins."""
    value = tl.where(value > -INFINITY, value, -INFINITY)
    largest = tl.max(value, 0)
    place = begin + tl.min(tl.where(value == largest, tl.arange(0, BLOCK), BLOCK), 0)
    return tl.where(largest > top, place, best), tl.maximum(largest, top)
