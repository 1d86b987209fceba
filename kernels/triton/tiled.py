"""The sweeps over any graph: one program for each sequence, with its rows in memory.

A pass walks a row in tiles of `BLOCK` states, and a barrier stands between passes. A row holds
words, in the order of the user's states.
"""

from typing import Any

import triton.language as tl
from lattice.graphs.sparse import SLICE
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
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    LEAKY: tl.constexpr,
    KEEP: tl.constexpr,
    AFTER_LEAK: tl.constexpr,
    FORWARD: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    """K is a band's slots, or 0 for slices. `AFTER_LEAK` says which alpha is kept."""
    member = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + member), 0), steps)
    size = tl.minimum(tl.maximum(tl.load(num_states + member * num_states_stride), 0), states)
    size = size.to(tl.int32)
    scores += member * batch_stride
    edge += member * states
    alpha += member * (steps + 1) * states
    sums += member * steps * classes
    spare += member * (2 * states + 1)
    state_label += member * state_label_stride
    leak += member * leak_stride
    final += member * final_stride
    arcs = (
        label + member * label_stride, weight + member * weight_stride,
        other + (0 if K else member * weight_stride), state + member * rows_stride,
        degree + member * rows_stride, first + member * first_stride, state_label,
    )  # fmt: skip

    if FORWARD:
        # Arcs fill `arrived`, and the leak turns that into `leaked`. Kept rows replace one of them.
        arrived, leaked = spare, spare + states
        if KEEP and not (LEAKY and AFTER_LEAK):
            arrived = alpha
        _fill(arrived, start + member * start_stride, size, BLOCK, PRECISE)
        step = length * 0
        while step <= length:
            tl.debug_barrier()
            if LEAKY:
                if KEEP and AFTER_LEAK:
                    leaked = alpha + step * states
                _leak_forward(arrived, leaked, leak, size, BLOCK, PRECISE)
                tl.debug_barrier()
            else:
                leaked, arrived = arrived, leaked
            if KEEP and not (LEAKY and AFTER_LEAK):
                arrived = alpha + (step + 1) * states
            if step < length:
                frame = (scores + step * step_stride, class_stride, classes)
                _pull(leaked, arrived, arcs, size, frame, None, K, BLOCK, BY_STATE, PRECISE)
            step += 1
        if not KEEP:
            _copy(arrived if LEAKY else leaked, edge, size, BLOCK)
        m, e = _mass(leaked, final, size, "logs", BLOCK, PRECISE)
        tl.store(totals + member, numbers.to_log(m, e, PRECISE))
        tl.store(spare + 2 * states, numbers.pack(m, e, PRECISE))
    else:
        m, e = numbers.unpack(tl.load(spare + 2 * states), True, PRECISE)
        total = (1 / m, e)
        beta, ready = spare, spare + states
        _fill(beta, final, size, BLOCK, PRECISE)
        step = tl.where(tl.abs(tl.load(totals + member)) < INFINITY, length, 0) - 1
        while step >= 0:
            tl.debug_barrier()
            frame = (scores + step * step_stride, class_stride, classes)
            shares = (alpha + (step + BY_STATE) * states, sums + step * classes, total)
            if LEAKY or BY_STATE:
                _prepare(
                    beta,
                    ready,
                    leak,
                    state_label,
                    size,
                    frame,
                    shares,
                    BLOCK,
                    BY_STATE,
                    LEAKY,
                    PRECISE,
                )
                tl.debug_barrier()
            else:
                ready, beta = beta, ready
            _pull(ready, beta, arcs, size, frame, shares, K, BLOCK, BY_STATE, PRECISE)
            step -= 1
        tl.debug_barrier()
        _copy(beta, edge, size, BLOCK)


@helper
def _copy(row: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        tl.store(out + state, tl.load(row + state, state < size, other=0), state < size)
        begin += BLOCK


@helper
def _fill(
    row: tl.tensor, logs: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, PRECISE: tl.constexpr
) -> None:
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        m, e = numbers.load_log(logs + state, state < size, PRECISE)
        tl.store(row + state, numbers.pack(m, e, PRECISE), state < size)
        begin += BLOCK


@helper
def _mass(
    row: tl.tensor,
    by: tl.tensor,
    size: tl.tensor,
    BY: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISE: tl.constexpr,
) -> Any:
    """Return the sum of `row` times `by`, which is "logs", "words" or "nothing"."""
    sum_m, sum_e = numbers.zeros(BLOCK, PRECISE)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        m, e = numbers.load(row + state, state < size, PRECISE)
        if BY != "nothing":
            if BY == "logs":
                by_m, by_e = numbers.load_log(by + state, state < size, PRECISE)
            else:
                by_m, by_e = numbers.load(by + state, state < size, PRECISE)
            m, e = m * by_m, e + by_e
        sum_m, sum_e = numbers.plus(sum_m, sum_e, m, e, PRECISE)
        begin += BLOCK
    return numbers.plus_along(sum_m, sum_e, PRECISE)


@helper
def _leak_forward(
    row: tl.tensor,
    out: tl.tensor,
    leak: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    mass_m, mass_e = _mass(row, leak, size, "nothing", BLOCK, PRECISE)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        m, e = numbers.load(row + state, state < size, PRECISE)
        leak_m, leak_e = numbers.load(leak + state, state < size, PRECISE)
        m, e = numbers.plus(m, e, leak_m * mass_m, leak_e + mass_e, PRECISE)
        tl.store(out + state, numbers.pack(m, e, PRECISE), state < size)
        begin += BLOCK


@helper
def _score(frame: tl.tuple, labels: tl.tensor, mask: tl.tensor, PRECISE: tl.constexpr) -> Any:
    """Return the scores of `labels`, their columns, and which of them are columns."""
    scores, class_stride, classes = frame
    column = tl.load(labels, mask, other=-1)
    is_column = (column >= 0) & (column < classes)
    m, e = numbers.load_log(scores + column * class_stride, is_column, PRECISE)
    return m, e, column, is_column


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
    PRECISE: tl.constexpr,
) -> None:
    """Add the leak to beta; then, by state, collect the posteriors and apply the scores."""
    alpha, sums, total = shares
    if LEAKY:
        mass_m, mass_e = _mass(beta, leak, size, "words", BLOCK, PRECISE)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        m, e = numbers.load(beta + state, state < size, PRECISE)
        if LEAKY:
            m, e = numbers.plus(m, e, mass_m, mass_e, PRECISE)
        if BY_STATE:
            score_m, score_e, column, is_column = _score(
                frame, state_label + state, state < size, PRECISE
            )
            alpha_m, alpha_e = numbers.load(alpha + state, state < size, PRECISE)
            numbers.collect(sums + column, alpha_m * m, alpha_e + e, total, is_column, PRECISE)
            m, e = m * score_m, e + score_e
        tl.store(out + state, numbers.pack(m, e, PRECISE), state < size)
        begin += BLOCK


@helper
def _pull(
    origin: tl.tensor,
    out: tl.tensor,
    arcs: tl.tuple,
    size: tl.tensor,
    frame: tl.tuple,
    shares: tl.tuple,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    PRECISE: tl.constexpr,
) -> None:
    """Take one step: backward if `shares` is given, else forward."""
    label, weight, other, row_state, row_degree, first, state_label = arcs
    # Several arcs at a time, so that their loads overlap.
    GROUP: tl.constexpr = 1 if PRECISE else 4 if BY_STATE else 2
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
            alpha_m, alpha_e = numbers.load(shares[0] + state, is_state, PRECISE)
        sum_m, sum_e = numbers.zeros(BLOCK, PRECISE)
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
                m, e = numbers.load(origin + source, is_arc, PRECISE)
                weight_m, weight_e = numbers.load(weight + slot, is_arc, PRECISE)
                m, e = m * weight_m, e + weight_e
                if not BY_STATE:
                    score_m, score_e, column, is_column = _score(
                        frame, label + slot, is_arc, PRECISE
                    )
                    m, e = m * score_m, e + score_e
                    if shares is not None:
                        numbers.collect(
                            shares[1] + column,
                            alpha_m * m,
                            alpha_e + e,
                            shares[2],
                            is_column,
                            PRECISE,
                        )
                sum_m, sum_e = numbers.plus(sum_m, sum_e, m, e, PRECISE)
            group += min(GROUP, K) if K else GROUP
        if BY_STATE and shares is None:
            own_m, own_e, _, _ = _score(frame, state_label + state, is_state, PRECISE)
            sum_m, sum_e = sum_m * own_m, sum_e + own_e
        tl.store(out + state, numbers.pack(sum_m, sum_e, PRECISE), is_state)
        begin += BLOCK
