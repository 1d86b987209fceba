"""The two sweeps over a matrix, in float64: a program for each sequence.

A forward step multiplies a row of probabilities, whose largest is near 1, by the matrix. A state
whose sum is so small that underflow could have changed it is added up again from the row's logs.
The backward sweep carries posteriors, which are at most 1, so their underflow does not matter:

    posterior[t - 1] = alpha[t - 1] * (matrix @ (posterior[t] / sums[t]))

In a log, `+inf` stands for NaN. Rows pass between a program's threads through global memory.
"""

from typing import Any

import triton.language as tl
from lattice.kernels.triton.jit import INFINITY, double, helper, kernel

_DEPTH = tl.constexpr(16)
"""A tile has this many rows of the matrix, and `BLOCK` columns."""

_LOG_DEPTH = tl.constexpr(4)
"""The same for a tile of logs, whose exponentials take many more registers."""

_TRUSTED = tl.constexpr(2.0**-900)


@kernel
def dense_forward(
    scores: tl.tensor,  # [B, T, C]
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    classes: tl.int64,  # C
    lengths: tl.tensor,  # [B] from 0 to T
    states: tl.int64,  # S
    entered: tl.int64,  # E
    has_own_arcs: tl.int64,  # 1 if G is B, and 0 if it is 1
    label: tl.tensor,  # [G, E]
    weight: tl.tensor,  # [G, S, E] logs
    shift: tl.tensor,  # [G, E]: the largest weight into each state
    matrix: tl.tensor,  # [G, S, E]: exp(weight - shift), or 0 where `shift` is not finite
    start: tl.tensor,  # [B, S] logs
    kept: tl.int64,  # K: T + 1 rows, or 2 that take turns
    offsets: tl.tensor,  # [B, K]: gets whole numbers, which add up exactly
    logs: tl.tensor,  # [B, K, S]: gets alpha's logs, less the row's offset
    alpha: tl.tensor,  # [B, K, S]: gets probabilities, relative to the next row's offset
    inverse: tl.tensor,  # [B, K, S]: gets 1 over each trusted sum, and 0 for any other
    arrived: tl.tensor,  # [B, K, S]: gets the log of each other sum, made from `logs`
    has_untrusted: tl.tensor,  # [B, K]: gets whether a row has any of those
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    graph, length = sequence * has_own_arcs, tl.load(lengths + sequence)
    label += graph * entered
    shift += graph * entered
    weight += graph * states * entered
    matrix += graph * states * entered
    row = sequence * kept

    top, begin = double(-INFINITY), length * 0
    while begin < states:
        state = begin + tl.arange(0, BLOCK)
        first = _load_logs(start + sequence * states + state, state < states)
        tl.store(logs + row * states + state, first, state < states)
        top = tl.maximum(top, tl.max(first, 0))
        begin += BLOCK
    tl.store(offsets + row, double(0))
    tl.debug_barrier()

    step, offset = length * 0, double(0)
    while step < length:
        before, row = row * states, sequence * kept + (step + 1) % kept
        drop = tl.where(tl.abs(top) < INFINITY, tl.ceil(top), 0)
        offset = tl.where(top < INFINITY, offset + drop, float("nan"))
        _exponentiate(logs + before, drop, alpha + before, states, BLOCK)
        tl.debug_barrier()

        frame = scores + sequence * batch_stride + step * step_stride
        top, begin, is_any_small = double(-INFINITY), length * 0, tl.full((), 0, tl.int32)
        while begin < states:
            dst = begin + tl.arange(0, BLOCK)
            sums = _product(alpha + before, alpha, matrix, states, entered, dst, False, BLOCK)
            column = tl.load(label + dst, dst < entered, other=-1)
            score = _load_logs(frame + column * class_stride, (column >= 0) & (column < classes))
            largest = _load_logs(shift + dst, dst < entered)
            is_trusted = sums >= double(_TRUSTED)
            total = _times(_times(score, largest), tl.log(sums))
            is_small = (sums < double(_TRUSTED)) & (_times(score, largest) > -INFINITY)
            if tl.max(is_small.to(tl.int32), 0) > 0:
                exact = _sum_in_logs(logs + before, weight, states, entered, dst, BLOCK)
                tl.store(arrived + row * states + dst, exact, is_small)
                total = tl.where(is_small, _times(exact - drop, score), total)
                is_any_small = tl.full((), 1, tl.int32)
            tl.store(logs + row * states + dst, total, dst < states)
            tl.store(inverse + row * states + dst, tl.where(is_trusted, 1 / sums, 0), dst < states)
            top = tl.maximum(top, tl.max(total, 0))
            begin += BLOCK
        tl.store(offsets + row, offset)
        tl.store(has_untrusted + row, is_any_small)
        tl.debug_barrier()
        step += 1


@kernel
def dense_backward(
    shares: tl.tensor,  # [B, T + 1, S]: has the posteriors after the last step, and gets the others
    lengths: tl.tensor,  # [B], or 0 where the total is not finite
    states: tl.int64,  # this and the rest are as in `dense_forward`
    entered: tl.int64,
    has_own_arcs: tl.int64,
    weight: tl.tensor,
    transposed: tl.tensor,  # [G, E, S]: `matrix`
    kept: tl.int64,
    logs: tl.tensor,
    alpha: tl.tensor,
    inverse: tl.tensor,
    arrived: tl.tensor,
    has_untrusted: tl.tensor,
    counts: tl.tensor,  # [B, S, E] zeros: gets those of the arcs into untrusted sums
    has_counts: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    weight += sequence * has_own_arcs * states * entered
    transposed += sequence * has_own_arcs * states * entered
    counts += sequence * has_counts * states * entered
    step = tl.load(lengths + sequence)
    while step > 0:
        row = sequence * kept + step
        after, before = row * states, (row - 1) * states
        is_any_small, begin = tl.load(has_untrusted + row) > 0, step * 0
        while begin < states:
            src = begin + tl.arange(0, BLOCK)
            share = _product(
                shares + after, inverse + after, transposed, entered, states, src, True, BLOCK
            )
            share *= tl.load(alpha + before + src, src < states, other=0)
            if is_any_small:
                share += _hand_back(
                    shares + after,
                    inverse + after,
                    arrived + after,
                    logs + before,
                    weight,
                    counts,
                    has_counts,
                    states,
                    entered,
                    src,
                    BLOCK,
                )
            tl.store(shares + before + src, tl.minimum(share, 1), src < states)
            begin += BLOCK
        tl.debug_barrier()
        step -= 1


@helper
def _load_logs(place: tl.tensor, mask: tl.tensor) -> Any:
    logs = tl.load(place, mask, other=-INFINITY).to(tl.float64)
    return tl.where(logs < INFINITY, logs, INFINITY)


@helper
def _times(a: tl.tensor, b: tl.tensor) -> Any:
    """An impossible factor wins even over NaN."""
    return tl.where(a + b > -INFINITY, a + b, -INFINITY)


@helper
def _exp(logs: tl.tensor) -> Any:
    """Return at most 1, and 0 for NaN."""
    return tl.exp(tl.minimum(tl.where(logs > -1000, logs, -1000), 0))


@helper
def _exponentiate(
    logs: tl.tensor, drop: tl.tensor, alpha: tl.tensor, states: tl.tensor, BLOCK: tl.constexpr
) -> None:
    begin = states * 0
    while begin < states:
        state = begin + tl.arange(0, BLOCK)
        own = tl.load(logs + state, state < states, other=-INFINITY)
        tl.store(alpha + state, _exp(own - drop), state < states)
        begin += BLOCK


@helper
def _product(
    vector: tl.tensor,  # [rows]
    factors: tl.tensor,  # [rows], by which to multiply it first if it is `SCALED`
    matrix: tl.tensor,  # [rows, columns]
    rows: tl.tensor,
    columns: tl.tensor,
    column: tl.tensor,  # [BLOCK]: those that are wanted
    SCALED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> Any:
    sums, begin = tl.zeros((_DEPTH, BLOCK), tl.float64), rows * 0
    while begin < rows:
        row = begin + tl.arange(0, _DEPTH)[:, None]
        own = tl.load(vector + row, row < rows, other=0)
        if SCALED:
            own *= tl.load(factors + row, row < rows, other=0)
        is_inside = (row < rows) & (column[None, :] < columns)
        tile = tl.load(matrix + row * columns + column[None, :], is_inside, other=0)
        sums = tl.fma(tl.broadcast_to(own, (_DEPTH, BLOCK)), tile, sums)
        begin += _DEPTH
    return tl.sum(sums, 0)


@helper
def _arrivals(
    logs: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    entered: tl.tensor,
    src: tl.tensor,
    dst: tl.tensor,
) -> Any:
    """Return a tile: the row `logs` at `src`, times the weights from there to `dst`."""
    own = _load_logs(weight + src * entered + dst, (src < states) & (dst < entered))
    return _times(tl.load(logs + src, src < states, other=-INFINITY), own)


@helper
def _sum_in_logs(
    logs: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    entered: tl.tensor,
    dst: tl.tensor,
    BLOCK: tl.constexpr,
) -> Any:
    """Return [BLOCK]: the sum of all `_arrivals` at each `dst`."""
    tops, begin = tl.full((_LOG_DEPTH, BLOCK), -INFINITY, tl.float64), states * 0
    while begin < states:
        src = begin + tl.arange(0, _LOG_DEPTH)[:, None]
        tops = tl.maximum(tops, _arrivals(logs, weight, states, entered, src, dst[None, :]))
        begin += _LOG_DEPTH
    top, masses, begin = tl.max(tops, 0), tl.zeros((_LOG_DEPTH, BLOCK), tl.float64), states * 0
    while begin < states:
        src = begin + tl.arange(0, _LOG_DEPTH)[:, None]
        masses += _exp(_arrivals(logs, weight, states, entered, src, dst[None, :]) - top[None, :])
        begin += _LOG_DEPTH
    return top + tl.log(tl.maximum(tl.sum(masses, 0), 1))


@helper
def _hand_back(
    shares: tl.tensor,  # this and the next two are the row after the step
    inverse: tl.tensor,
    arrived: tl.tensor,
    logs: tl.tensor,  # the row before it
    weight: tl.tensor,
    counts: tl.tensor,
    has_counts: tl.tensor,
    states: tl.tensor,
    entered: tl.tensor,
    src: tl.tensor,  # [BLOCK]
    BLOCK: tl.constexpr,
) -> Any:
    """Return [BLOCK]: what each `src` gets of the untrusted states' posteriors. Count it too."""
    sums, begin = tl.zeros((BLOCK, _LOG_DEPTH), tl.float64), states * 0
    while begin < entered:
        dst = begin + tl.arange(0, _LOG_DEPTH)[None, :]
        share = tl.load(shares + dst, dst < entered, other=0)
        is_wanted = (share > 0) & (tl.load(inverse + dst, dst < entered, other=1) == 0)
        total = tl.load(arrived + dst, is_wanted, other=INFINITY)
        taken = share * _exp(_arrivals(logs, weight, states, entered, src[:, None], dst) - total)
        if has_counts > 0:
            place = counts + src[:, None] * entered + dst
            is_counted = is_wanted & (src[:, None] < states)
            tl.store(place, tl.load(place, is_counted, other=0) + taken, is_counted)
        sums += taken
        begin += _LOG_DEPTH
    return tl.sum(sums, 1)
