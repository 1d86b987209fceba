"""The two sweeps over a matrix, in float64: a program for each sequence.

A forward step multiplies a row of probabilities, whose largest is near 1, by the matrix. A state
whose sum is so small that underflow could have changed it is added up again from the row's logs.
The backward sweep carries posteriors, which are at most 1, so their underflow does not matter:

    posterior[t - 1] = alpha[t - 1] * (matrix @ (posterior[t] / sums[t]))

In a log, `+inf` stands for NaN. Rows pass between a program's threads through global memory.
"""

from typing import Any

import triton.language as tl
from lattice.kernels.triton.fixed_point import Results, begin_sums, collect, fill, finish_sums
from lattice.kernels.triton.jit import INFINITY, double, helper, kernel
from lattice.kernels.triton.spans import Span

_DEPTH = tl.constexpr(16)
"""A tile has this many rows of the matrix, and `BLOCK` columns."""

_LOG_DEPTH = tl.constexpr(4)
"""The same for a tile of logs, whose exponentials take many more registers."""

_TRUSTED = tl.constexpr(2.0**-900)


@kernel
def exponentiate_matrix(
    weight: tl.tensor,  # [G, S, E] logs
    states: tl.int64,  # S
    entered: tl.int64,  # E
    shift: tl.tensor,  # [G, E]: gets the largest weight into each state
    matrix: tl.tensor,  # [G, S, E]: gets exp(weight - shift), or 0 where `shift` is not finite
    transposed: tl.tensor,  # [G, E, S]: gets the same
    BLOCK: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), (entered + BLOCK - 1) // BLOCK
    graph, dst = program // tiles, program % tiles * BLOCK + tl.arange(0, BLOCK)
    first, is_entered = graph * states * entered, dst[None, :] < entered
    tops, begin = tl.full((_LOG_DEPTH, BLOCK), -INFINITY, tl.float64), states * 0
    while begin < states:
        src = begin + tl.arange(0, _LOG_DEPTH)[:, None]
        place, is_arc = first + src * entered + dst[None, :], (src < states) & is_entered
        tops = tl.maximum(tops, _load_logs(weight + place, is_arc))
        begin += _LOG_DEPTH
    top, begin = tl.max(tops, 0), states * 0
    tl.store(shift + graph * entered + dst, top, dst < entered)
    while begin < states:
        src = begin + tl.arange(0, _LOG_DEPTH)[:, None]
        place, is_arc = first + src * entered + dst[None, :], (src < states) & is_entered
        value = _exp(_load_logs(weight + place, is_arc) - top[None, :])
        tl.store(matrix + place, value, is_arc)
        tl.store(transposed + first + dst[None, :] * states + src, value, is_arc)
        begin += _LOG_DEPTH


@kernel
def dense_forward(
    scores: tl.tensor,  # [B, T, C]
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    steps: tl.int64,  # T
    classes: tl.int64,  # C
    lengths: tl.tensor,  # [B]
    states: tl.int64,  # This and the next four are as in `exponentiate_matrix`.
    entered: tl.int64,
    weight: tl.tensor,
    shift: tl.tensor,
    matrix: tl.tensor,
    has_own_arcs: tl.int64,  # 1 if G is B, and 0 if it is 1
    label: tl.tensor,  # [G, E]
    label_stride: tl.int64,
    start: tl.tensor,  # [G, S] logs
    start_stride: tl.int64,
    final: tl.tensor,  # [G, S] logs
    final_stride: tl.int64,
    kept: tl.int64,  # K: T + 1 rows, or 2 that take turns
    offsets: tl.tensor,  # [B, K]: gets whole numbers, which add up exactly
    logs: tl.tensor,  # [B, K, S]: gets alpha's logs, less the row's offset
    alpha: tl.tensor,  # [B, K, S]: gets probabilities, relative to the next row's offset
    inverse: tl.tensor,  # [B, K, S]: gets 1 over each trusted sum, and 0 for any other
    arrived: tl.tensor,  # [B, K, S]: gets the log of each other sum, made from `logs`
    has_untrusted: tl.tensor,  # [B, K]: gets whether a row has any of those
    totals: tl.tensor,  # [B]: the result
    shares: tl.tensor,  # [B, 2, S]: row `length % 2` gets the posteriors of the last states
    BLOCK: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    graph, length = sequence * has_own_arcs, _length(lengths + sequence, steps)
    label += sequence * label_stride
    shift += graph * entered
    weight += graph * states * entered
    matrix += graph * states * entered
    row = sequence * kept

    top, begin = double(-INFINITY), length * 0
    while begin < states:
        state = begin + tl.arange(0, BLOCK)
        first = _load_logs(start + sequence * start_stride + state, state < states)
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
            sums = _product(alpha + before, matrix, states, entered, dst, BLOCK)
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
    ending = shares + (sequence * 2 + length % 2) * states
    whole = offset + _end(
        logs + row * states, final + sequence * final_stride, ending, states, BLOCK
    )
    tl.store(totals + sequence, tl.where(whole < INFINITY, whole, float("nan")))


@kernel
def dense_backward(
    shares: tl.tensor,  # This and the rest, down to `totals`, are as in the kernels above.
    steps: tl.int64,
    classes: tl.int64,
    lengths: tl.tensor,
    states: tl.int64,
    entered: tl.int64,
    weight: tl.tensor,
    transposed: tl.tensor,
    has_own_arcs: tl.int64,
    label: tl.tensor,
    label_stride: tl.int64,
    start: tl.tensor,
    start_stride: tl.int64,
    final: tl.tensor,
    final_stride: tl.int64,
    logs: tl.tensor,
    alpha: tl.tensor,
    inverse: tl.tensor,
    arrived: tl.tensor,
    has_untrusted: tl.tensor,
    totals: tl.tensor,
    ratios: tl.tensor,  # [B, T + 1, S] zeros: gets the next row's posteriors times its `inverse`
    sums: tl.tensor,  # [B, T, C] fixed point, unset
    posteriors: tl.tensor,  # [B, T, C]: a result
    beta: tl.tensor,  # [B, S] logs at step 0: a result
    # [B, 2 S], and S * E more if `has_counts`: gets `Posteriors.all_counts`, but of the arcs only
    # those into untrusted sums.
    all_counts: tl.tensor,
    has_counts: tl.int64,
    BLOCK: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    length, total = _length(lengths + sequence, steps), tl.load(totals + sequence)
    weight += sequence * has_own_arcs * states * entered
    transposed += sequence * has_own_arcs * states * entered
    label += sequence * label_stride
    shares += sequence * 2 * states
    room, first = states * (2 + entered * has_counts), sequence * steps * classes
    all_counts += sequence * room
    fill(all_counts, room * 0, room, tl.where(total < INFINITY, 0, float("nan")), BLOCK)
    results = Results(sums + first, posteriors + first, steps, classes)
    count = begin_sums(results, Span(0, length, True, length * 0, length, 0, 1), total, BLOCK)

    step = count
    while step > 0:
        row, own = sequence * (steps + 1) + step, shares + step % 2 * states
        after, before = row * states, (row - 1) * states
        begin = step * 0
        while begin < entered:
            dst = begin + tl.arange(0, BLOCK)
            share = tl.load(own + dst, dst < entered, other=0)
            ratio = share * tl.load(inverse + after + dst, dst < entered, other=0)
            tl.store(ratios + before + dst, ratio, dst < entered)
            tl.store(all_counts + states + dst, share, dst < tl.where(step == count, entered, 0))
            column = tl.load(label + dst, dst < entered, other=-1)
            is_column = (column >= 0) & (column < classes)
            collect(results.sums + (step - 1) * classes + column, share, is_column)
            begin += BLOCK
        tl.debug_barrier()
        is_any_small, begin = tl.load(has_untrusted + row) > 0, step * 0
        while begin < states:
            src = begin + tl.arange(0, BLOCK)
            share = _product(ratios + before, transposed, entered, states, src, BLOCK)
            share *= tl.load(alpha + before + src, src < states, other=0)
            if is_any_small:
                share += _hand_back(
                    own, inverse + after, arrived + after, logs + before, weight,
                    all_counts + 2 * states, has_counts, states, entered, src, BLOCK,
                )  # fmt: skip
            tl.store(shares + (step - 1) % 2 * states + src, tl.minimum(share, 1), src < states)
            begin += BLOCK
        tl.debug_barrier()
        step -= 1
    finish_sums(results, count * 0, count, None, BLOCK, numbers)

    begin, has_path = count * 0, tl.abs(total) < INFINITY
    while begin < states:
        state = begin + tl.arange(0, BLOCK)
        is_state, is_counted = state < states, state < tl.where(has_path, states, 0)
        share = tl.load(shares + state, is_counted, other=0)
        tl.store(all_counts + state, share, is_counted)
        tl.store(
            all_counts + states + state,
            share,
            state < tl.where(has_path & (length == 0), states, 0),
        )
        rest = total - tl.load(start + sequence * start_stride + state, is_state, other=0)
        rest = tl.where(share > 0, tl.log(share) + rest, -INFINITY)
        last = tl.load(final + sequence * final_stride + state, is_state, other=0)
        tl.store(beta + sequence * states + state, tl.where(length > 0, rest, last), is_state)
        begin += BLOCK


@helper
def _length(place: tl.tensor, steps: tl.tensor) -> Any:
    return tl.minimum(tl.maximum(tl.load(place), 0), steps)


@helper
def _end(
    logs: tl.tensor, final: tl.tensor, shares: tl.tensor, states: tl.tensor, BLOCK: tl.constexpr
) -> Any:
    """Return the sum of the row `logs` times `final`, and store each state's share of it."""
    top, mass = double(-INFINITY), double(0)
    for turn in tl.static_range(3):
        begin = states * 0
        while begin < states:
            state = begin + tl.arange(0, BLOCK)
            own = tl.load(logs + state, state < states, other=-INFINITY)
            own = _times(own, _load_logs(final + state, state < states))
            if turn == 0:
                top = tl.maximum(top, tl.max(own, 0))
            elif turn == 1:
                mass += tl.sum(_exp(own - top), 0)
            else:
                tl.store(shares + state, _exp(own - top) / tl.maximum(mass, 1), state < states)
            begin += BLOCK
    return top + tl.log(tl.maximum(mass, 1))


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
    matrix: tl.tensor,  # [rows, columns]
    rows: tl.tensor,
    columns: tl.tensor,
    column: tl.tensor,  # [BLOCK]: those that are wanted
    BLOCK: tl.constexpr,
) -> Any:
    sums, begin = tl.zeros((_DEPTH, BLOCK), tl.float64), rows * 0
    while begin < rows:
        row = begin + tl.arange(0, _DEPTH)[:, None]
        own = tl.load(vector + row, row < rows, other=0)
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
