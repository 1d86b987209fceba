"""Following a best path back through a selective sweep's alpha: a program for each sequence."""

from typing import Any

import triton.language as tl
from lattice.kernels.triton.jit import INFINITY, helper, kernel

BLOCK = tl.constexpr(128)


@kernel
def trace_back(
    scores: tl.tensor,  # [B, T, C]
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    lengths: tl.tensor,  # [B]
    steps: tl.int64,  # T
    classes: tl.int64,  # C
    num_states: tl.tensor,  # [G]
    num_states_stride: tl.int64,
    states: tl.int64,  # S
    final: tl.tensor,  # [G, S] logs
    final_stride: tl.int64,
    totals: tl.tensor,  # [B] logs
    alpha: tl.tensor,  # [B, T + 1, S] words
    first_arc: tl.tensor,  # [G, S + 1]: `Incoming.first`
    first_arc_stride: tl.int64,
    src: tl.tensor,  # [G, A], with the stride of `weight`
    label: tl.tensor,  # [G, A], likewise
    weight: tl.tensor,  # [G, A] logs
    weight_stride: tl.int64,
    path: tl.tensor,  # [B, T], full of -1: gets the arc of each step
    first_state: tl.tensor,  # [B]: gets the state at step 0, or -1
    numbers: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), steps)
    size = tl.minimum(tl.load(num_states + sequence * num_states_stride), states)
    row_words = states * numbers.WORDS
    alpha += sequence * (steps + 1) * row_words
    final += sequence * final_stride
    first_arc += sequence * first_arc_stride
    src += sequence * weight_stride
    label += sequence * weight_stride
    weight += sequence * weight_stride

    # Find the best final state. It stays -1 if the total is not finite.
    state, top = length * 0 - 1, tl.full((), -INFINITY, tl.float64)
    begin = tl.where(tl.abs(tl.load(totals + sequence)) < INFINITY, 0, size)
    while begin < size:
        place = begin + tl.arange(0, BLOCK)
        value = numbers.load(alpha + length * row_words, place, place < size)
        value = numbers.times(value, numbers.load_log(final, place, place < size))
        state, top = _first_best(numbers.key(value), begin, state, top)
        begin += BLOCK

    # At each step, find the best arc into the state, and move to that arc's source.
    step = length - 1
    while (step >= 0) & (state >= 0):
        frame = scores + sequence * batch_stride + step * step_stride
        arc, top = length * 0 - 1, tl.full((), -INFINITY, tl.float64)
        begin, end = tl.load(first_arc + state), tl.load(first_arc + state + 1)
        while begin < end:
            place = begin + tl.arange(0, BLOCK)
            column = tl.load(label + place, place < end, other=-1)
            is_arc = (column >= 0) & (column < classes)
            source = tl.load(src + place, is_arc, other=0)
            value = numbers.load(alpha + step * row_words, source, is_arc)
            value = numbers.times(value, numbers.load_log(weight, place, is_arc))
            score = tl.load(frame + column * class_stride, is_arc, other=-INFINITY)
            value = numbers.times(value, numbers.from_log(score))
            arc, top = _first_best(numbers.key(value), begin, arc, top)
            begin += BLOCK
        tl.store(path + sequence * steps + step, arc)
        state = tl.load(src + arc, arc >= 0, other=-1)
        step -= 1
    tl.store(first_state + sequence, state)


@helper
def _first_best(key: tl.tensor, begin: tl.tensor, best: tl.tensor, top: tl.tensor) -> Any:
    """Return the first place with the highest key so far, and that key.

    `key` is the tile at `begin`, and `best` and `top` are the result for the tiles before it.
    No key is NaN, since a format reads NaN as its poison.
    """
    largest = tl.max(key, 0)
    place = begin + tl.min(tl.where(key == largest, tl.arange(0, BLOCK), BLOCK), 0)
    return tl.where(largest > top, place, best), tl.maximum(largest, top)
