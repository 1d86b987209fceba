"""The sweeps over a small band: one program for each sequence, with its row in registers.

A step is one gather. Its indices are flat, slot after slot, so that each thread ends up with all
the slots of its own states and adds them up alone.
"""

from typing import Any

import triton.language as tl
from lattice.kernels.triton import numbers
from lattice.kernels.triton.jit import helper, kernel
from lattice.kernels.triton.numbers import INFINITY


@kernel
def small_band(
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
    start: tl.tensor,
    start_stride: tl.int64,
    final: tl.tensor,
    final_stride: tl.int64,
    totals: tl.tensor,  # [B]
    edge: tl.tensor,  # [B, S] words: the row that the last sweep ends on
    alpha: tl.tensor,  # [B, T + 1, S] words, if `KEEP`
    sums: tl.tensor,  # [B, T, C] fixed-point zeros, if `BACKWARD`
    label: tl.tensor,
    label_stride: tl.int64,
    weight: tl.tensor,
    weight_stride: tl.int64,
    offsets: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    KEEP: tl.constexpr,
    BACKWARD: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """`SLOTS` and `BLOCK` are powers of two that hold the K slots and the S states.

    A value must fit one word, so the dual format cannot run here.
    """
    member = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + member), 0), steps)
    size = tl.minimum(tl.maximum(tl.load(num_states + member * num_states_stride), 0), states)
    state = tl.arange(0, BLOCK)
    is_state = state < size
    frames = (scores + member * batch_stride, step_stride, class_stride, classes)
    band = (
        label + member * label_stride,
        weight + member * weight_stride,
        offsets,
        size.to(tl.int32),
    )
    alpha += member * (steps + 1) * states
    final += member * final_stride

    row = numbers.load_log(start + member * start_stride, state, is_state, FORMAT)
    row = _forward(
        row, frames, length, band, alpha, states, K, SLOTS, BLOCK, BY_STATE, KEEP, FORMAT
    )
    ending = numbers.load_log(final, state, is_state, FORMAT)
    mass = numbers.plus_along(numbers.times(row, ending, FORMAT), FORMAT)
    total = numbers.to_log(mass, FORMAT)
    tl.store(totals + member, total)
    if BACKWARD:
        tl.debug_barrier()
        row = _backward(
            ending, frames, tl.where(tl.abs(total) < INFINITY, length, 0), band, alpha,
            states, sums + member * steps * classes, numbers.as_divisor(mass, FORMAT),
            K, SLOTS, BLOCK, BY_STATE, FORMAT,
        )  # fmt: skip
    numbers.store(edge + member * states, state, row, is_state, FORMAT)


@helper
def _arcs(
    band: tl.tuple,
    classes: tl.tensor,
    FORWARD: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> Any:
    """Return each slot's other state and weight, and each site's column, -1 if it has none."""
    label, weight, offsets, size = band
    flat = tl.arange(0, SLOTS * BLOCK)
    state, k = flat % BLOCK, flat // BLOCK
    offset = tl.load(offsets + k, k < K, other=0)
    other = state - offset if FORWARD else state + offset
    dst = state if FORWARD else other
    is_arc = (k < K) & (state < size) & (other >= 0) & (other < size)
    weights = numbers.load_log(weight, dst * K + k, is_arc, FORMAT)
    if BY_STATE:
        own = tl.arange(0, BLOCK)
        column = tl.load(label + own, own < size, other=-1)
    else:
        column = tl.load(label + dst * K + k, is_arc, other=-1)
    column = tl.where((column >= 0) & (column < classes), column, -1).to(tl.int32)
    return tl.where(is_arc, other, 0), weights, column


@helper
def _scores(frames: tl.tuple, column: tl.tensor, step: tl.tensor, length: tl.tensor) -> Any:
    scores, step_stride, class_stride, _ = frames
    is_real = tl.where((step >= 0) & (step < length), column >= 0, False)
    return tl.load(scores + step * step_stride + column * class_stride, is_real, other=-INFINITY)


@helper
def _plus_slots(
    value: tl.tuple, SLOTS: tl.constexpr, BLOCK: tl.constexpr, FORMAT: tl.constexpr
) -> Any:
    by_slot = tl.reshape(value[0], (SLOTS, BLOCK)), tl.reshape(value[1], (SLOTS, BLOCK))
    return numbers.plus_along(by_slot, FORMAT)


@helper
def _forward(
    row: tl.tuple,
    frames: tl.tuple,
    length: tl.tensor,
    band: tl.tuple,
    alpha: tl.tensor,
    states: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    KEEP: tl.constexpr,
    FORMAT: tl.constexpr,
) -> Any:
    other, weight, column = _arcs(band, frames[3], True, K, SLOTS, BLOCK, BY_STATE, FORMAT)
    state = tl.arange(0, BLOCK)
    step = length * 0
    word = numbers.pack(row, FORMAT)
    coming = _scores(frames, column, step, length)
    while step < length:
        if KEEP:
            tl.store(alpha + step * states + state, word, state < band[3])
        score = numbers.from_log(coming, FORMAT)
        step += 1
        coming = _scores(frames, column, step, length)  # A step early, to hide the wait.
        arcs = numbers.times(
            numbers.unpack(tl.gather(word, other, 0), True, FORMAT), weight, FORMAT
        )
        if BY_STATE:
            arrived = numbers.times(_plus_slots(arcs, SLOTS, BLOCK, FORMAT), score, FORMAT)
        else:
            arrived = _plus_slots(numbers.times(arcs, score, FORMAT), SLOTS, BLOCK, FORMAT)
        word = numbers.pack(arrived, FORMAT)
    if KEEP:
        tl.store(alpha + length * states + state, word, state < band[3])
    return numbers.unpack(word, True, FORMAT)


@helper
def _backward(
    row: tl.tuple,
    frames: tl.tuple,
    length: tl.tensor,
    band: tl.tuple,
    alpha: tl.tensor,
    states: tl.tensor,
    sums: tl.tensor,
    total: tl.tuple,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> Any:
    classes = frames[3]
    other, weight, column = _arcs(band, classes, False, K, SLOTS, BLOCK, BY_STATE, FORMAT)
    # A state's posterior takes alpha after the step, and an arc's takes alpha before it.
    if BY_STATE:
        site = tl.arange(0, BLOCK)
        alpha += states
    else:
        site = tl.arange(0, SLOTS * BLOCK) % BLOCK
    step = length - 1
    coming = _scores(frames, column, step, length)
    while step >= 0:
        word = tl.load(alpha + step * states + site, column >= 0, other=0)
        score = numbers.from_log(coming, FORMAT)
        coming = _scores(frames, column, step - 1, length)
        if BY_STATE:
            onward, row = row, numbers.times(row, score, FORMAT)
        arcs = numbers.unpack(tl.gather(numbers.pack(row, FORMAT), other, 0), True, FORMAT)
        arcs = numbers.times(arcs, weight, FORMAT)
        if not BY_STATE:
            arcs = numbers.times(arcs, score, FORMAT)
            onward = arcs
        row = _plus_slots(arcs, SLOTS, BLOCK, FORMAT)
        paths = numbers.times(numbers.unpack(word, column >= 0, FORMAT), onward, FORMAT)
        share = numbers.posterior(paths, total, FORMAT)
        numbers.collect(sums + step * classes + column, share, column >= 0, False)
        step -= 1
    return row
