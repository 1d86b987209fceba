"""The sweeps over any graph: one program for each sequence, with its rows in memory.

A pass walks a row in tiles of `BLOCK` states, and a barrier stands between passes. A row holds
words, in the order of the user's states. Shapes count values: each takes the format's `WORDS`.
"""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.graphs.layouts.sparse import SLICE
from lattice.kernels.triton.jit import INFINITY, Opaque, helper, kernel

_SLICE = tl.constexpr(SLICE)


class _OwnGraph(NamedTuple):
    """One sequence's graph. The kernel's arguments of the same names say what each field holds."""

    size: tl.tensor  # the states of this graph, at most S
    state_label: tl.tensor
    leak: tl.tensor
    label: tl.tensor
    weight: tl.tensor
    offsets: tl.tensor
    other: tl.tensor
    ranked_state: tl.tensor
    degree: tl.tensor
    first_slot: tl.tensor


class _StepScores(NamedTuple):
    """One sequence's scores at one step."""

    scores: tl.tensor  # [C]
    changes: tl.tensor  # [C]
    class_stride: tl.tensor
    classes: tl.tensor


class _Shares(NamedTuple):
    """What a backward step needs to collect its posteriors."""

    alpha: tl.tensor  # [S] words: after the step if labels go by state, and otherwise before it
    sums: tl.tensor  # [C] fixed point
    divisor: Opaque  # the total, from the format's `as_divisor`


class _Tally(NamedTuple):
    """What a backward step needs to count its arcs."""

    counts: tl.tensor  # [N] fixed point
    scale: tl.tensor  # 1 / T, which keeps a count within the range of a fixed-point sum


@kernel
def tiled_sweep(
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
    totals: tl.tensor,  # [B] logs: the forward sweep writes them, and the backward one reads them
    totals_stride: tl.int64,
    last_row: tl.tensor,  # [B, S] words: the row that the sweep ends on, before the leak
    alpha: tl.tensor,  # [B, T + 1, S] words, if `KEEP`
    sums: tl.tensor,  # [B, T, C] fixed-point zeros for the posteriors, unless `FORWARD`
    units: tl.tensor,  # [B] float64, if the format has any
    spare: tl.tensor,  # [B, 2 * S + 1] words: two rows to work in, and the total
    changes: tl.tensor,  # [B, T, C] with the scores' strides: the direction, if there is one
    counts: tl.tensor,  # [B, N] fixed-point zeros for each count divided by T, if `COUNT`
    counts_stride: tl.int64,
    state_label: tl.tensor,  # [G, S], if `BY_STATE`
    state_label_stride: tl.int64,
    leak: tl.tensor,  # [G, S] words, if `LEAKY`: the coefficient times the distribution
    leak_stride: tl.int64,
    label: tl.tensor,  # [G, N], for the N slots of the band or of this direction's `Slices`
    label_stride: tl.int64,
    weight: tl.tensor,  # [G, N] words
    weight_stride: tl.int64,
    offsets: tl.tensor,  # [K], for a band. The other arrays are for `Slices`.
    other: tl.tensor,  # [G, N], with the stride of `label`: the state at each arc's other end
    ranked_state: tl.tensor,  # [G, R]: the state that has each rank
    ranked_state_stride: tl.int64,
    degree: tl.tensor,  # [G, R], with the stride of `ranked_state`
    first_slot: tl.tensor,  # [G, R / SLICE + 1]: where each slice begins
    first_slot_stride: tl.int64,
    K: tl.constexpr,  # a band's slots for each state, or 0 for `Slices`
    BLOCK: tl.constexpr,  # the states in a tile
    GROUP: tl.constexpr,  # the arcs of a state that are taken together, so their loads overlap
    BY_STATE: tl.constexpr,  # whether all arcs into a state have one label
    LEAKY: tl.constexpr,
    KEEP: tl.constexpr,  # whether to store every row of alpha
    AFTER_LEAK: tl.constexpr,  # whether those rows are stored after the leak, or before it
    FORWARD: tl.constexpr,  # a backward launch follows a forward one, with the same buffers
    COUNT: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = numbers.WORDS
    sequence = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), steps)
    size = tl.minimum(tl.maximum(tl.load(num_states + sequence * num_states_stride), 0), states)
    size, row_words = size.to(tl.int32), states * WORDS
    last_row += sequence * row_words
    alpha += sequence * (steps + 1) * row_words
    sums += sequence * steps * classes
    spare += sequence * (2 * row_words + WORDS)
    final += sequence * final_stride
    graph = _OwnGraph(
        size=size,
        state_label=state_label + sequence * state_label_stride,
        leak=leak + sequence * leak_stride,
        label=label + sequence * label_stride,
        weight=weight + sequence * weight_stride,
        offsets=offsets,
        other=other + sequence * label_stride,
        ranked_state=ranked_state + sequence * ranked_state_stride,
        degree=degree + sequence * ranked_state_stride,
        first_slot=first_slot + sequence * first_slot_stride,
    )

    if FORWARD:
        # The arcs fill `arrived`, and the leak turns that into `leaked`. Both are spare rows, but
        # the one that is to be kept lies in `alpha`. Without a leak, the two swap at each step.
        arrived, leaked = spare, spare + row_words
        if KEEP and not (LEAKY and AFTER_LEAK):
            arrived = alpha
        _fill(arrived, start + sequence * start_stride, size, BLOCK, numbers)
        step = length * 0
        while step <= length:
            tl.debug_barrier()
            if LEAKY:
                if KEEP and AFTER_LEAK:
                    leaked = alpha + step * row_words
                _leak_forward(arrived, leaked, graph, BLOCK, numbers)
                tl.debug_barrier()
            else:
                leaked, arrived = arrived, leaked
            if KEEP and not (LEAKY and AFTER_LEAK):
                arrived = alpha + (step + 1) * row_words
            if step < length:
                begin = sequence * batch_stride + step * step_stride
                frame = _StepScores(scores + begin, changes + begin, class_stride, classes)
                _follow_arcs(
                    leaked, arrived, graph, frame, shares=None, tally=None,
                    K=K, BLOCK=BLOCK, GROUP=GROUP, BY_STATE=BY_STATE, numbers=numbers,
                )  # fmt: skip
            step += 1
        if not KEEP:
            _copy(arrived if LEAKY else leaked, last_row, size * WORDS, BLOCK)
        mass = _sum_row(leaked, size, logs=final, words=None, BLOCK=BLOCK, numbers=numbers)
        numbers.store_log(totals, sequence, mass, size >= 0)
        numbers.store(spare, 2 * states, mass, size >= 0)
    else:
        divisor = numbers.as_divisor(numbers.load(spare, 2 * states, size >= 0), units, sequence)
        tally = _Tally(counts=counts + sequence * counts_stride, scale=1 / steps.to(tl.float64))
        # The arcs read `ready`, which is `beta` after the leak and the scores of states.
        beta, ready = spare, spare + row_words
        _fill(beta, final, size, BLOCK, numbers)
        # A sequence whose total is not finite has no posteriors, so it takes no step back.
        total = tl.load(totals + sequence * totals_stride)
        step = tl.where(tl.abs(total) < INFINITY, length, 0) - 1
        while step >= 0:
            tl.debug_barrier()
            begin = sequence * batch_stride + step * step_stride
            frame = _StepScores(scores + begin, changes + begin, class_stride, classes)
            shares = _Shares(
                alpha=alpha + (step + BY_STATE) * row_words,
                sums=sums + step * classes,
                divisor=divisor,
            )
            if LEAKY or BY_STATE:
                _prepare_beta(
                    beta, ready, graph, frame, shares,
                    BLOCK=BLOCK, BY_STATE=BY_STATE, LEAKY=LEAKY, numbers=numbers,
                )  # fmt: skip
                tl.debug_barrier()
            else:
                ready, beta = beta, ready
            _follow_arcs(
                ready, beta, graph, frame, shares=shares, tally=tally if COUNT else None,
                K=K, BLOCK=BLOCK, GROUP=GROUP, BY_STATE=BY_STATE, numbers=numbers,
            )  # fmt: skip
            step -= 1
        tl.debug_barrier()
        _copy(beta, last_row, size * WORDS, BLOCK)


@helper
def _copy(row: tl.tensor, out: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin = words * 0
    while begin < words:
        word = begin + tl.arange(0, BLOCK)
        tl.store(out + word, tl.load(row + word, word < words, other=0), word < words)
        begin += BLOCK


@helper
def _fill(
    row: tl.tensor, logs: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, numbers: tl.constexpr
) -> None:
    """Set `row` to the values of `logs`."""
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        numbers.store(row, state, numbers.load_log(logs, state, state < size), state < size)
        begin += BLOCK


@helper
def _sum_row(
    row: tl.tensor,
    size: tl.tensor,
    logs: tl.tensor,
    words: tl.tensor,
    BLOCK: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    """Return the sum of `row`, weighted by the [S] `logs` or `words` unless they are None."""
    mass = numbers.zeros(BLOCK)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        value = numbers.load(row, state, state < size)
        if logs is not None:
            value = numbers.times(value, numbers.load_log(logs, state, state < size))
        if words is not None:
            value = numbers.times(value, numbers.load(words, state, state < size))
        mass = numbers.plus(mass, value)
        begin += BLOCK
    return numbers.plus_along(mass)


@helper
def _leak_forward(
    row: tl.tensor, out: tl.tensor, graph: _OwnGraph, BLOCK: tl.constexpr, numbers: tl.constexpr
) -> None:
    """Set `out` to `row + leak * sum(row)`."""
    size = graph.size
    mass = _sum_row(row, size, logs=None, words=None, BLOCK=BLOCK, numbers=numbers)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        value = numbers.load(row, state, state < size)
        leaked = numbers.times(numbers.load(graph.leak, state, state < size), mass)
        numbers.store(out, state, numbers.plus(value, leaked), state < size)
        begin += BLOCK


@helper
def _load_scores(
    frame: _StepScores, labels: tl.tensor, mask: tl.tensor, numbers: tl.constexpr
) -> Any:
    """Read the labels at `labels`. Return their scores, themselves, and which are columns."""
    column = tl.load(labels, mask, other=-1)
    is_column = (column >= 0) & (column < frame.classes)
    place = column * frame.class_stride
    score = numbers.from_log(tl.load(frame.scores + place, is_column, other=-INFINITY))
    return numbers.with_change(score, frame.changes, place, is_column), column, is_column


@helper
def _prepare_beta(
    beta: tl.tensor,
    out: tl.tensor,
    graph: _OwnGraph,
    frame: _StepScores,
    shares: _Shares,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    LEAKY: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    """Add the leak to beta. If labels go by state, collect posteriors and apply the scores too."""
    size = graph.size
    if LEAKY:
        mass = _sum_row(beta, size, logs=None, words=graph.leak, BLOCK=BLOCK, numbers=numbers)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        is_state = state < size
        value = numbers.load(beta, state, is_state)
        if LEAKY:
            value = numbers.plus(value, mass)
        if BY_STATE:
            labels = graph.state_label + state
            score, column, is_column = _load_scores(frame, labels, is_state, numbers)
            alpha = numbers.load(shares.alpha, state, is_state)
            share = numbers.posterior(numbers.times(alpha, value), shares.divisor)
            numbers.collect(shares.sums + column, share, is_column)
            value = numbers.times(value, score)
        numbers.store(out, state, value, is_state)
        begin += BLOCK


@helper
def _follow_arcs(
    row: tl.tensor,
    out: tl.tensor,
    graph: _OwnGraph,
    frame: _StepScores,
    shares: _Shares,
    tally: _Tally,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    """Take one step from `row` to `out`, in which each state adds up its own arcs.

    The step is forward if `shares` is None. Otherwise it is backward, and if labels go by arc it
    collects their posteriors, and their counts unless `tally` is None.
    """
    size = graph.size
    begin = size * 0
    while begin < size:
        rank = begin + tl.arange(0, BLOCK)
        is_state = rank < size
        if K:
            state, most_arcs = rank, K
        else:
            state = tl.load(graph.ranked_state + rank, is_state, other=0)
            degree = tl.load(graph.degree + rank, is_state, other=0)
            most_arcs = tl.load(graph.degree + begin)  # Degrees fall as the rank rises.
            first = tl.load(graph.first_slot + rank // _SLICE, is_state, other=0) + rank % _SLICE
        if shares is not None and not BY_STATE:
            alpha = numbers.load(shares.alpha, state, is_state)
        arrived = numbers.zeros(BLOCK)
        done = size * 0
        while done < most_arcs:
            for within in tl.static_range(GROUP):
                k = done + within
                if K:
                    offset = tl.load(graph.offsets + tl.minimum(k, K - 1))
                    other = state - offset if shares is None else state + offset
                    is_arc = is_state & (other >= 0) & (other < tl.where(k < K, size, 0))
                    slot = (state if shares is None else other).to(tl.int64) * K + k
                else:
                    is_arc, slot = k < degree, first + k * _SLICE
                    other = tl.load(graph.other + slot, is_arc, other=0)
                value = numbers.load(row, other, is_arc)
                value = numbers.times(value, numbers.load(graph.weight, slot, is_arc))
                if not BY_STATE:
                    labels = graph.label + slot
                    score, column, is_column = _load_scores(frame, labels, is_arc, numbers)
                    value = numbers.times(value, score)
                    if shares is not None:
                        share = numbers.posterior(numbers.times(alpha, value), shares.divisor)
                        numbers.collect(shares.sums + column, share, is_column)
                        if tally is not None:
                            numbers.collect(tally.counts + slot, share * tally.scale, is_column)
                arrived = numbers.plus(arrived, value)
            done += GROUP
        if BY_STATE and shares is None:
            own, _, _ = _load_scores(frame, graph.state_label + state, is_state, numbers)
            arrived = numbers.times(arrived, own)
        numbers.store(out, state, arrived, is_state)
        begin += BLOCK
