"""The sweeps over any graph: one program for each sequence, with its rows in memory.

A pass walks a row in tiles of `BLOCK` states, and a barrier stands between passes. A row holds
words, in the order of the user's states.
"""

from typing import Any

import triton.language as tl
from lattice.graphs.layouts.sparse import SLICE
from lattice.kernels.triton import numbers
from lattice.kernels.triton.jit import helper, kernel
from lattice.kernels.triton.numbers import INFINITY

_SLICE = tl.constexpr(SLICE)


@kernel
def tiled_sweep(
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
    totals: tl.tensor,  # [B]: the forward sweep writes it
    edge: tl.tensor,  # [B, S] words: the row that the sweep ends on, before the leak
    alpha: tl.tensor,  # [B, T + 1, S] words, if `KEEP`
    sums: tl.tensor,  # [B, T, C] fixed-point zeros, unless `FORWARD`
    spare: tl.tensor,  # [B, 2 * S + 1] words: two rows, and the total
    state_label: tl.tensor,
    state_label_stride: tl.int64,
    leak: tl.tensor,
    leak_stride: tl.int64,  # [G, S] words: the coefficient times the distribution
    label: tl.tensor,
    label_stride: tl.int64,
    weight: tl.tensor,
    weight_stride: tl.int64,  # weights are words
    other: tl.tensor,  # a band's offsets, or the slices' other states
    state: tl.tensor,
    degree: tl.tensor,
    first: tl.tensor,
    rows_stride: tl.int64,
    first_stride: tl.int64,
    changes: tl.tensor,  # the direction of the scores, in the dual format
    units: tl.tensor,  # [B] float64: what a derivative is scaled by in `sums`, likewise
    counts: tl.tensor,  # [B, slots] fixed-point zeros, if `COUNT`: each count, divided by T
    counts_stride: tl.int64,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    LEAKY: tl.constexpr,
    KEEP: tl.constexpr,
    AFTER_LEAK: tl.constexpr,
    FORWARD: tl.constexpr,
    COUNT: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """K is a band's slots, or 0 for slices. `AFTER_LEAK` says which alpha is kept.

    In the dual format, arrays of words or logs have one more axis, of size 2.
    """
    WORDS: tl.constexpr = 2 if FORMAT == "dual" else 1
    member = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + member), 0), steps)
    size = tl.minimum(tl.maximum(tl.load(num_states + member * num_states_stride), 0), states)
    size, pitch = size.to(tl.int32), states * WORDS
    edge += member * pitch
    alpha += member * (steps + 1) * pitch
    sums += member * steps * classes
    spare += member * (2 * pitch + WORDS)
    state_label += member * state_label_stride
    leak += member * leak_stride
    final += member * final_stride
    arcs = (
        label + member * label_stride, weight + member * weight_stride,
        other + (0 if K else member * label_stride), state + member * rows_stride,
        degree + member * rows_stride, first + member * first_stride, state_label,
    )  # fmt: skip

    if FORWARD:
        # Arcs fill `arrived`, and the leak turns that into `leaked`. Kept rows replace one of them.
        arrived, leaked = spare, spare + pitch
        if KEEP and not (LEAKY and AFTER_LEAK):
            arrived = alpha
        _fill(arrived, start + member * start_stride, size, BLOCK, FORMAT)
        step = length * 0
        while step <= length:
            tl.debug_barrier()
            if LEAKY:
                if KEEP and AFTER_LEAK:
                    leaked = alpha + step * pitch
                _leak_forward(arrived, leaked, leak, size, BLOCK, FORMAT)
                tl.debug_barrier()
            else:
                leaked, arrived = arrived, leaked
            if KEEP and not (LEAKY and AFTER_LEAK):
                arrived = alpha + (step + 1) * pitch
            if step < length:
                begin = member * batch_stride + step * step_stride
                frame = (scores + begin, changes + begin, class_stride, classes)
                _pull(leaked, arrived, arcs, size, frame, None, None, K, BLOCK, BY_STATE, FORMAT)
            step += 1
        if not KEEP:
            _copy(arrived if LEAKY else leaked, edge, size * WORDS, BLOCK)
        mass = _mass(leaked, final, size, "logs", BLOCK, FORMAT)
        numbers.store_log(totals, member, mass, size >= 0, FORMAT)
        numbers.store(spare, 2 * states, mass, size >= 0, FORMAT)
    else:
        total = numbers.as_divisor(numbers.load(spare, 2 * states, size >= 0, FORMAT), FORMAT)
        unit = tl.load(units + member) if FORMAT == "dual" else 1
        tally = (counts + member * counts_stride, 1 / steps.to(tl.float64))
        beta, ready = spare, spare + pitch
        _fill(beta, final, size, BLOCK, FORMAT)
        step = tl.where(tl.abs(tl.load(totals + member * WORDS)) < INFINITY, length, 0) - 1
        while step >= 0:
            tl.debug_barrier()
            begin = member * batch_stride + step * step_stride
            frame = (scores + begin, changes + begin, class_stride, classes)
            shares = (alpha + (step + BY_STATE) * pitch, sums + step * classes, total, unit)
            if LEAKY or BY_STATE:
                _prepare(
                    beta, ready, leak, state_label, size, frame, shares,
                    BLOCK, BY_STATE, LEAKY, FORMAT,
                )  # fmt: skip
                tl.debug_barrier()
            else:
                ready, beta = beta, ready
            _pull(
                ready, beta, arcs, size, frame, shares,
                tally if COUNT else None, K, BLOCK, BY_STATE, FORMAT,
            )  # fmt: skip
            step -= 1
        tl.debug_barrier()
        _copy(beta, edge, size * WORDS, BLOCK)


@helper
def _copy(row: tl.tensor, out: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin = words * 0
    while begin < words:
        word = begin + tl.arange(0, BLOCK)
        tl.store(out + word, tl.load(row + word, word < words, other=0), word < words)
        begin += BLOCK


@helper
def _fill(
    row: tl.tensor, logs: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        value = numbers.load_log(logs, state, state < size, FORMAT)
        numbers.store(row, state, value, state < size, FORMAT)
        begin += BLOCK


@helper
def _mass(
    row: tl.tensor,
    by: tl.tensor,
    size: tl.tensor,
    BY: tl.constexpr,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
) -> Any:
    """Return the sum of `row` times `by`, which is "logs", "words" or "nothing"."""
    mass = numbers.zeros(BLOCK, FORMAT)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        value = numbers.load(row, state, state < size, FORMAT)
        if BY == "logs":
            value = numbers.times(value, numbers.load_log(by, state, state < size, FORMAT), FORMAT)
        if BY == "words":
            value = numbers.times(value, numbers.load(by, state, state < size, FORMAT), FORMAT)
        mass = numbers.plus(mass, value, FORMAT)
        begin += BLOCK
    return numbers.plus_along(mass, FORMAT)


@helper
def _leak_forward(
    row: tl.tensor,
    out: tl.tensor,
    leak: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    mass = _mass(row, leak, size, "nothing", BLOCK, FORMAT)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        value = numbers.load(row, state, state < size, FORMAT)
        leaked = numbers.times(numbers.load(leak, state, state < size, FORMAT), mass, FORMAT)
        numbers.store(out, state, numbers.plus(value, leaked, FORMAT), state < size, FORMAT)
        begin += BLOCK


@helper
def _score(frame: tl.tuple, labels: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr) -> Any:
    """Return the scores of `labels`, their columns, and which of them are columns."""
    scores, changes, class_stride, classes = frame
    column = tl.load(labels, mask, other=-1)
    is_column = (column >= 0) & (column < classes)
    place = column * class_stride
    score = numbers.from_log(tl.load(scores + place, is_column, other=-INFINITY), FORMAT)
    if FORMAT == "dual":
        return (
            numbers.directed(score, tl.load(changes + place, is_column, other=0)),
            column,
            is_column,
        )
    else:
        return score, column, is_column


@helper
def _collect(
    shares: tl.tuple, paths: tl.tuple, column: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr
) -> Any:
    """Add the posteriors of `paths` to their columns' sums, and return them in those units."""
    share = numbers.posterior(paths, shares[2], FORMAT) * shares[3]
    numbers.collect(shares[1] + column, share, mask, FORMAT == "dual")
    return share


@helper
def _prepare(
    beta: tl.tensor,
    out: tl.tensor,
    leak: tl.tensor,
    state_label: tl.tensor,
    size: tl.tensor,
    frame: tl.tuple,
    shares: tl.tuple,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    LEAKY: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Add the leak to beta; then, by state, collect the posteriors and apply the scores."""
    if LEAKY:
        mass = _mass(beta, leak, size, "words", BLOCK, FORMAT)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        value = numbers.load(beta, state, state < size, FORMAT)
        if LEAKY:
            value = numbers.plus(value, mass, FORMAT)
        if BY_STATE:
            score, column, is_column = _score(frame, state_label + state, state < size, FORMAT)
            alpha = numbers.load(shares[0], state, state < size, FORMAT)
            _collect(shares, numbers.times(alpha, value, FORMAT), column, is_column, FORMAT)
            value = numbers.times(value, score, FORMAT)
        numbers.store(out, state, value, state < size, FORMAT)
        begin += BLOCK


@helper
def _pull(
    origin: tl.tensor,
    out: tl.tensor,
    arcs: tl.tuple,
    size: tl.tensor,
    frame: tl.tuple,
    shares: tl.tuple,
    counts: tl.tuple,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    """Take one step: backward if `shares` is given, else forward."""
    label, weight, other, row_state, row_degree, first, state_label = arcs
    # Several arcs at a time, so that their loads overlap, as far as the registers allow.
    IS_LIGHT: tl.constexpr = (FORMAT == "split" or FORMAT == "tropical") and counts is None
    GROUP: tl.constexpr = (4 if BY_STATE else 2) if IS_LIGHT else 1
    begin = size * 0
    while begin < size:
        row = begin + tl.arange(0, BLOCK)
        is_state = row < size
        if K:
            state, most = row, K
        else:
            state = tl.load(row_state + row, is_state, other=0)
            degree, most = tl.load(row_degree + row, is_state, other=0), tl.load(row_degree + begin)
            first_slot = tl.load(first + row // _SLICE, is_state, other=0) + row % _SLICE
        if shares is not None and not BY_STATE:
            alpha = numbers.load(shares[0], state, is_state, FORMAT)
        arrived = numbers.zeros(BLOCK, FORMAT)
        group = size * 0
        while group < most:
            for member in tl.static_range(min(GROUP, K) if K else GROUP):
                k = group + member
                if K:
                    offset = tl.load(other + tl.minimum(k, K - 1))
                    source = state - offset if shares is None else state + offset
                    is_arc = is_state & (source >= 0) & (source < tl.where(k < K, size, 0))
                    slot = (state if shares is None else source).to(tl.int64) * K + k
                else:
                    is_arc, slot = k < degree, first_slot + k * _SLICE
                    source = tl.load(other + slot, is_arc, other=0)
                value = numbers.load(origin, source, is_arc, FORMAT)
                value = numbers.times(value, numbers.load(weight, slot, is_arc, FORMAT), FORMAT)
                if not BY_STATE:
                    score, column, is_column = _score(frame, label + slot, is_arc, FORMAT)
                    value = numbers.times(value, score, FORMAT)
                    if shares is not None:
                        paths = numbers.times(alpha, value, FORMAT)
                        share = _collect(shares, paths, column, is_column, FORMAT)
                        if counts is not None:
                            numbers.collect(
                                counts[0] + slot, share * counts[1], is_column, FORMAT == "dual"
                            )
                arrived = numbers.plus(arrived, value, FORMAT)
            group += min(GROUP, K) if K else GROUP
        if BY_STATE and shares is None:
            own, _, _ = _score(frame, state_label + state, is_state, FORMAT)
            arrived = numbers.times(arrived, own, FORMAT)
        numbers.store(out, state, arrived, is_state, FORMAT)
        begin += BLOCK
