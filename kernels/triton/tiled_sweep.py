"""The sweeps over any graph, with a program's rows in memory.

A step is a few passes over the row, with a barrier between them. Shapes count values: each takes
the format's `WORDS`, and a row has one more word for its scale if the format `SHARES_A_SCALE`.
"""

import triton.language as tl
from lattice.kernels.triton import tiled_rows
from lattice.kernels.triton.fixed_point import Results, begin_sums, finish_sums
from lattice.kernels.triton.formats._shared import is_in_range
from lattice.kernels.triton.jit import INFINITY, double, kernel, uniform
from lattice.kernels.triton.spans import FIRST_HALF, SECOND_HALF, WHOLE, own_span
from lattice.kernels.triton.tiled_step import (
    Frame,
    OwnGraph,
    Shares,
    convert_frame,
    follow_arcs,
    prepare_row,
)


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
    totals: tl.tensor,  # [B] logs: a result
    last_row: tl.tensor,  # [B, S] logs: alpha at the end of a `WHOLE` sweep, or else beta at step 0
    has_last_row: tl.int32,
    rows: tl.tensor,  # [B, T + 1, S] words, if `KEEP` or in two halves
    sums: tl.tensor,  # [B, T, C] fixed point, unset
    posteriors: tl.tensor,  # [B, T, C]: the second half's result
    units: tl.tensor,  # [B] float64, if the format has any
    spare: tl.tensor,  # for each program, two rows to work in, and two frames if `CONVERTED`
    spare_stride: tl.int64,
    middle: tl.tensor,  # the `spare` of the first half
    were_done: tl.tensor,  # for each program of the whole batch, whether an earlier try succeeded
    has_earlier_try: tl.int32,  # whether to leave out the sequences of such programs
    are_done: tl.tensor,  # gets the same, with this try
    has_later_try: tl.int32,
    first_sequence: tl.int64,  # of this launch, to which `rows` and `spare` belong
    is_halved: tl.int32,  # see `own_span`
    changes: tl.tensor,  # [B, T, C] with the scores' strides: the direction, if there is one
    counts: tl.tensor,  # [B, N] fixed-point zeros for each count divided by T, if `COUNT`
    counts_stride: tl.int64,
    state_label: tl.tensor,  # [G, S], if `BY_STATE`
    state_label_stride: tl.int64,
    leak: tl.tensor,  # [G, 2, S] words, if `LEAKY`: ones, and the leak's weight into each state
    leak_stride: tl.int64,
    offsets: tl.tensor,  # [K], for a band
    label: tl.tensor,  # [G, N], for the N slots of the band or of the incoming `Slices`
    label_stride: tl.int64,
    weight: tl.tensor,  # [G, N] words
    weight_stride: tl.int64,
    other: tl.tensor,  # [G, N], with the stride of `label`: the state at each arc's other end
    ranked_state: tl.tensor,  # [G, R]: the state that has each rank
    ranked_state_stride: tl.int64,
    degree: tl.tensor,  # [G, R], with the stride of `ranked_state`
    first_slot: tl.tensor,  # [G, R / SLICE + 1]: where each slice begins
    first_slot_stride: tl.int64,
    out_label: tl.tensor,  # This and the rest are the same for the outgoing arcs.
    out_label_stride: tl.int64,
    out_weight: tl.tensor,
    out_weight_stride: tl.int64,
    out_other: tl.tensor,
    out_ranked_state: tl.tensor,
    out_ranked_state_stride: tl.int64,
    out_degree: tl.tensor,
    out_first_slot: tl.tensor,
    out_first_slot_stride: tl.int64,
    K: tl.constexpr,  # a band's slots for each state, or 0 for `Slices`
    BLOCK: tl.constexpr,  # the states in a tile
    GROUP: tl.constexpr,  # the arcs of a state that are taken together, so their loads overlap
    GROUPED: tl.constexpr,  # whether `other`, `label` and `weight` are those of `grouped_arcs`
    BY_STATE: tl.constexpr,  # whether all arcs into a state have one label
    LEAKY: tl.constexpr,
    PART: tl.constexpr,  # see `spans`
    KEEP: tl.constexpr,  # whether to store every row; those of a `WHOLE` sweep are after the leak
    CONVERTED: tl.constexpr,  # whether a step first converts its whole frame
    COUNT: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    # With one word it is always 0, and knowing that saves registers.
    first = first_sequence if numbers.WORDS > 1 else 0
    span = own_span(lengths + first, steps, is_halved != 0, PART)
    sequence, is_forward = first + span.sequence, span.is_forward
    PROGRAMS: tl.constexpr = 1 if PART == WHOLE else 2
    were_done += PROGRAMS * sequence
    if has_earlier_try != 0:  # noqa: SIM102, as `were_done` is unset before.
        if tl.load(were_done) & tl.load(were_done + (PROGRAMS - 1)):
            tl.store(
                are_done + PROGRAMS * sequence + tl.program_id(0) % PROGRAMS,
                True,
                has_later_try != 0,
            )
            return
    size = tl.minimum(tl.maximum(tl.load(num_states + sequence * num_states_stride), 0), states)
    size, columns = size.to(tl.int32), tl.minimum(tl.maximum(classes, 0), 2**31 - 1).to(tl.int32)
    WORDS: tl.constexpr = numbers.WORDS
    SCALE_WORDS: tl.constexpr = 1 if numbers.SHARES_A_SCALE else 0
    row_words = states * WORDS + SCALE_WORDS
    rows += span.sequence * (steps + 1) * row_words + SCALE_WORDS
    row = spare + tl.program_id(0) * spare_stride + SCALE_WORDS
    ready, frames = row + row_words, row + 2 * row_words - SCALE_WORDS
    final += sequence * final_stride
    # Backward, the leak's arcs are reversed: they weigh what leaves a state, not what enters it.
    ones, leak = leak + sequence * leak_stride, leak + sequence * leak_stride + states * WORDS
    by_slot = sequence * tl.where(is_forward, label_stride, out_label_stride)
    by_rank = sequence * tl.where(is_forward, ranked_state_stride, out_ranked_state_stride)
    graph = OwnGraph(
        size=size,
        is_forward=is_forward,
        state_label=state_label + sequence * state_label_stride,
        leak_into=tl.where(is_forward, leak, ones),
        label=tl.where(is_forward, label, out_label) + by_slot,
        weight=tl.where(
            is_forward, weight + sequence * weight_stride, out_weight + sequence * out_weight_stride
        ),
        offsets=offsets,
        other=tl.where(is_forward, other, out_other) + by_slot,
        ranked_state=tl.where(is_forward, ranked_state, out_ranked_state) + by_rank,
        degree=tl.where(is_forward, degree, out_degree) + by_rank,
        first_slot=tl.where(is_forward, first_slot, out_first_slot)
        + sequence * tl.where(is_forward, first_slot_stride, out_first_slot_stride),
    )
    results = Results(
        sums + sequence * steps * classes, posteriors + sequence * steps * classes, steps, classes
    )

    if PART == SECOND_HALF:
        # Alpha is taken after the leak and beta before it, so that the leak counts once.
        middle += 2 * span.sequence * spare_stride + SCALE_WORDS
        alpha, beta = middle + row_words, middle + spare_stride
        mass = tiled_rows.inner_product(alpha, beta, size, BLOCK, numbers)
        total_scale = tiled_rows.load_scale(alpha, numbers) + tiled_rows.load_scale(beta, numbers)
        total = tiled_rows.to_log(mass, total_scale, numbers)
        divisor = numbers.as_divisor(mass, units, sequence)
        tiled_rows.store_logs(totals, sequence, mass, total_scale, is_forward, numbers)
        if not numbers.SHARES_A_SCALE:  # A try that has failed must count no arcs.
            total = tl.where((has_later_try == 0) | is_in_range(total), total, float("nan"))
        count = begin_sums(results, span, total, BLOCK)
        own_middle = tl.where(is_forward, middle, beta)
        tiled_rows.copy_row(own_middle, row, size * WORDS, BLOCK)
        scale = tiled_rows.load_scale(own_middle, numbers)
    else:
        ends = tl.where(is_forward, start + sequence * start_stride, final)
        scale = tiled_rows.fill_row(row, ends, size, BLOCK, numbers)
        total, count = 0.0, span.end - span.begin

    # Each turn prepares the row, and all but the last then take it over a step.
    # Triton would not carry `row_scale` through the loop if it began as the same value as `scale`.
    step, left, row_scale = span.first, count, double(0)
    while left >= 0:
        begin = sequence * batch_stride + step * step_stride
        frame = Frame(scores + begin, changes + begin, class_stride, tl.where(left > 0, columns, 0))
        if CONVERTED:  # Other threads may still be reading the frame before.
            frame = convert_frame(frame, frames + (left & 1) * classes * WORDS, BLOCK, numbers)
        tl.debug_barrier()
        if LEAKY or numbers.SHARES_A_SCALE:
            leak_from = tl.where(is_forward, ones, leak)
            largest, leaking = tiled_rows.sum_row(row, leak_from, size, BLOCK, LEAKY, numbers)
        if numbers.SHARES_A_SCALE:
            factor, change = numbers.rescaling(largest)
            row_scale, scale = scale, scale + change
        kept = rows + (step + (BY_STATE and PART != WHOLE)) * row_words
        if PART == FIRST_HALF:
            # The two programs stop at the same row, which neither keeps.
            kept = tl.where(left > 0, kept, ready)
            tiled_rows.store_scale(kept, scale, numbers)
        if PART == SECOND_HALF:
            step_divisor = divisor
            if numbers.SHARES_A_SCALE:  # noqa: SIM102, as Triton decides this one while it compiles.
                if left > 0:
                    opposite_scale = tiled_rows.load_scale(kept, numbers)
                    excess = scale + opposite_scale - total_scale
                    step_divisor, is_safe = numbers.divisor_at(divisor, excess)
                    scale = tl.where(is_safe, scale, float("nan"))
            shares = Shares(
                opposite=kept,
                sums=results.sums + step * classes,
                divisor=step_divisor,
                counts=counts + sequence * counts_stride,
                count_scale=1 / steps.to(tl.float64),
            )
        prepare_row(
            row, ready, graph, leaking=leaking if LEAKY else None,
            factor=factor if numbers.SHARES_A_SCALE else None,
            frame=frame, has_scores=(left > 0) & ~is_forward, kept=kept if KEEP else None,
            shares=shares if PART == SECOND_HALF else None,
            BLOCK=BLOCK, BY_STATE=BY_STATE and PART != WHOLE, numbers=numbers,
        )  # fmt: skip
        tl.debug_barrier()
        if left > 0:
            follow_arcs(
                ready, row, graph, frame, kept=kept if PART == FIRST_HALF else None,
                shares=shares if PART == SECOND_HALF else None,
                K=K, BLOCK=BLOCK, GROUP=GROUP, GROUPED=GROUPED, BY_STATE=BY_STATE, COUNT=COUNT,
                numbers=numbers,
            )  # fmt: skip
        step += span.move
        left -= 1
        if numbers.SHARES_A_SCALE:  # There is no point in going on with a try that has failed.
            left = tl.where(uniform(tl.abs(scale) < INFINITY), left, -1)
    if numbers.SHARES_A_SCALE:  # Such a try leaves the loop while its row is being written.
        tl.debug_barrier()

    if PART == FIRST_HALF:
        tiled_rows.store_scale(row, tl.where(tl.abs(scale) < INFINITY, row_scale, scale), numbers)
        tiled_rows.store_scale(ready, scale, numbers)
    else:
        is_done = is_in_range(total)
        if numbers.SHARES_A_SCALE:
            is_done = (tl.abs(total) < INFINITY) & (tl.abs(scale) < INFINITY)
        if (has_last_row != 0) & (is_forward == (PART == WHOLE)):
            tile = states * 0
            while tile < states:
                state = tile + tl.arange(0, BLOCK)
                value = numbers.load(row, state, state < size)
                place = sequence * states + state
                tiled_rows.store_logs(last_row, place, value, row_scale, state < states, numbers)
                tile += BLOCK
        if is_forward & (tl.abs(total) < INFINITY):
            # Taken at the end, the total has the same bits with posteriors as without.
            tl.debug_barrier()
            end_scale = scale + tiled_rows.fill_row(row, final, size, BLOCK, numbers)
            tl.debug_barrier()
            ending = tiled_rows.inner_product(ready, row, size, BLOCK, numbers)
            tiled_rows.store_logs(totals, sequence, ending, end_scale, is_forward, numbers)
            if numbers.SHARES_A_SCALE:
                is_done &= (ending > 0) & (ending < INFINITY) & (tl.abs(end_scale) < INFINITY)
            elif PART == WHOLE:
                is_done = is_in_range(numbers.to_log(ending))
        tl.store(
            are_done + PROGRAMS * sequence + tl.program_id(0) % PROGRAMS,
            is_done,
            has_later_try != 0,
        )
    if PART == SECOND_HALF:
        finish_sums(results, span.begin, count, divisor, BLOCK, numbers)
