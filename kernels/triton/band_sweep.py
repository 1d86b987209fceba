"""The sweeps over a small band: one program for each sequence, with its row in registers.

A step is one gather. Its indices are flat, slot after slot, so that each thread ends up with all
the slots of its own states and adds them up alone. A *site* is what has a label and a posterior:
a state if labels go by state, and otherwise a slot.
"""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.kernels.triton.jit import INFINITY, Opaque, helper, kernel


class _Frames(NamedTuple):
    """One sequence's scores."""

    scores: tl.tensor  # [T, C]
    step_stride: tl.tensor
    class_stride: tl.tensor
    classes: tl.tensor


class _OwnBand(NamedTuple):
    """One sequence's part of a `Band`."""

    label: tl.tensor  # [S, K], or [S] by state
    weight: tl.tensor  # [S, K] logs
    offsets: tl.tensor  # [K]
    size: tl.tensor  # the states of this graph, at most S


@kernel
def band_sweep(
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
    start: tl.tensor,  # [G, S] logs
    start_stride: tl.int64,
    final: tl.tensor,  # [G, S] logs
    final_stride: tl.int64,
    totals: tl.tensor,  # [B] logs: a result
    last_row: tl.tensor,  # [B, S] words: the row that the last sweep ends on
    alpha: tl.tensor,  # [B, T + 1, S] words, if `KEEP`
    sums: tl.tensor,  # [B, T, C] fixed-point zeros for the posteriors, if `BACKWARD`
    units: tl.tensor,  # [B] float64, if the format has any
    label: tl.tensor,  # [G, S, K], or [G, S, 1] if `BY_STATE`
    label_stride: tl.int64,
    weight: tl.tensor,  # [G, S, K] logs
    weight_stride: tl.int64,
    offsets: tl.tensor,  # [K]
    K: tl.constexpr,
    SLOTS: tl.constexpr,  # a power of two that holds the K slots
    BLOCK: tl.constexpr,  # a power of two that holds the S states
    BY_STATE: tl.constexpr,  # whether all arcs into a state have one label
    KEEP: tl.constexpr,  # whether to store every row of alpha
    BACKWARD: tl.constexpr,  # whether the backward sweep follows; it needs `KEEP`
    numbers: tl.constexpr,  # a format of one word, since a step gathers one word for each arc
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), steps)
    size = tl.minimum(tl.maximum(tl.load(num_states + sequence * num_states_stride), 0), states)
    state = tl.arange(0, BLOCK)
    is_state = state < size
    frames = _Frames(
        scores=scores + sequence * batch_stride,
        step_stride=step_stride,
        class_stride=class_stride,
        classes=classes,
    )
    band = _OwnBand(
        label=label + sequence * label_stride,
        weight=weight + sequence * weight_stride,
        offsets=offsets,
        size=size.to(tl.int32),
    )
    alpha += sequence * (steps + 1) * states
    final += sequence * final_stride

    row = numbers.load_log(start + sequence * start_stride, state, is_state)
    row = _forward(
        row, frames, band, length=length, alpha=alpha, states=states,
        K=K, SLOTS=SLOTS, BLOCK=BLOCK, BY_STATE=BY_STATE, KEEP=KEEP, numbers=numbers,
    )  # fmt: skip
    ending = numbers.load_log(final, state, is_state)
    mass = numbers.plus_along(numbers.times(row, ending))
    total = numbers.to_log(mass)
    tl.store(totals + sequence, total)
    if BACKWARD:
        tl.debug_barrier()
        # A sequence whose total is not finite has no posteriors, so it takes no step back.
        row = _backward(
            ending, frames, band, length=tl.where(tl.abs(total) < INFINITY, length, 0),
            alpha=alpha, states=states, sums=sums + sequence * steps * classes,
            divisor=numbers.as_divisor(mass, units, sequence),
            K=K, SLOTS=SLOTS, BLOCK=BLOCK, BY_STATE=BY_STATE, numbers=numbers,
        )  # fmt: skip
    numbers.store(last_row + sequence * states, state, row, is_state)


@helper
def _load_arcs(
    band: _OwnBand,
    classes: tl.tensor,
    FORWARD: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    """Return each slot's other state and weight, and each site's column, -1 if it has none."""
    flat = tl.arange(0, SLOTS * BLOCK)
    state, k = flat % BLOCK, flat // BLOCK
    offset = tl.load(band.offsets + k, k < K, other=0)
    other = state - offset if FORWARD else state + offset
    dst = state if FORWARD else other
    is_arc = (k < K) & (state < band.size) & (other >= 0) & (other < band.size)
    weight = numbers.load_log(band.weight, dst * K + k, is_arc)
    if BY_STATE:
        own = tl.arange(0, BLOCK)
        column = tl.load(band.label + own, own < band.size, other=-1)
    else:
        column = tl.load(band.label + dst * K + k, is_arc, other=-1)
    column = tl.where((column >= 0) & (column < classes), column, -1).to(tl.int32)
    return tl.where(is_arc, other, 0), weight, column


@helper
def _load_scores(frames: _Frames, column: tl.tensor, step: tl.tensor, length: tl.tensor) -> Any:
    """Read each site's score at `step`. It is `-inf` without a column, or outside the sequence."""
    is_real = tl.where((step >= 0) & (step < length), column >= 0, False)
    place = frames.scores + step * frames.step_stride + column * frames.class_stride
    return tl.load(place, is_real, other=-INFINITY)


@helper
def _forward(
    row: Opaque,
    frames: _Frames,
    band: _OwnBand,
    length: tl.tensor,
    alpha: tl.tensor,  # [T + 1, S] words
    states: tl.tensor,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    KEEP: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    """Take alpha from `row` at step 0 to step `length`, and return it."""
    other, weight, column = _load_arcs(
        band, frames.classes, FORWARD=True,
        K=K, SLOTS=SLOTS, BLOCK=BLOCK, BY_STATE=BY_STATE, numbers=numbers,
    )  # fmt: skip
    state = tl.arange(0, BLOCK)
    step = length * 0
    word = numbers.pack(row)
    coming = _load_scores(frames, column, step, length)
    while step < length:
        if KEEP:
            tl.store(alpha + step * states + state, word, state < band.size)
        score = numbers.from_log(coming)
        step += 1
        # The scores are read one step early, so that this step hides the memory's latency.
        coming = _load_scores(frames, column, step, length)
        arcs = numbers.times(numbers.unpack(tl.gather(word, other, 0), True), weight)
        if not BY_STATE:
            arcs = numbers.times(arcs, score)
        arrived = numbers.plus_along(numbers.reshape(arcs, SLOTS, BLOCK))
        if BY_STATE:
            arrived = numbers.times(arrived, score)
        word = numbers.pack(arrived)
    if KEEP:
        tl.store(alpha + length * states + state, word, state < band.size)
    return numbers.unpack(word, True)


@helper
def _backward(
    row: Opaque,
    frames: _Frames,
    band: _OwnBand,
    length: tl.tensor,
    alpha: tl.tensor,  # [T + 1, S] words
    states: tl.tensor,
    sums: tl.tensor,  # [T, C] fixed point
    divisor: Opaque,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    """Take beta from `row` at step `length` to step 0, and return it. Posteriors go to `sums`."""
    other, weight, column = _load_arcs(
        band, frames.classes, FORWARD=False,
        K=K, SLOTS=SLOTS, BLOCK=BLOCK, BY_STATE=BY_STATE, numbers=numbers,
    )  # fmt: skip
    # A state's posterior takes alpha after the step, and an arc's takes alpha before it.
    if BY_STATE:
        site_state = tl.arange(0, BLOCK)
        alpha += states
    else:
        site_state = tl.arange(0, SLOTS * BLOCK) % BLOCK
    step = length - 1
    coming = _load_scores(frames, column, step, length)
    while step >= 0:
        alpha_word = tl.load(alpha + step * states + site_state, column >= 0, other=0)
        score = numbers.from_log(coming)
        coming = _load_scores(frames, column, step - 1, length)
        # `onward` sums the rest of the paths through each site: all that alpha leaves out.
        if BY_STATE:
            onward, row = row, numbers.times(row, score)
        arcs = numbers.unpack(tl.gather(numbers.pack(row), other, 0), True)
        arcs = numbers.times(arcs, weight)
        if not BY_STATE:
            arcs = numbers.times(arcs, score)
            onward = arcs
        row = numbers.plus_along(numbers.reshape(arcs, SLOTS, BLOCK))
        paths = numbers.times(numbers.unpack(alpha_word, column >= 0), onward)
        share = numbers.posterior(paths, divisor)
        numbers.collect(sums + step * frames.classes + column, share, column >= 0)
        step -= 1
    return row
