"""The forward and backward sweeps: one source for every number format and layout.

`launch.py` makes a copy of this module and of its helpers for each choice of:

- `numbers`: the format; `LANES` is the length of its vectors, and `TROPICAL` and `DUAL` name it;
- `BAND`: whether the layout is a band;
- `ACROSS`: whether lanes are sequences that share a graph, rather than states of one sequence;
- `SPAN`: the states in a vector, 1 or `LANES`.

An item of work is the `LANES // SPAN` sequences that fill a vector: its members. Both sweeps of an
item run back to back, so alpha is reused scratch and stays near the processor.

On a band, a sweep skips the states that lie on no path from a start to a final state. The backward
sweep also drops the edges of its row where posteriors are negligible: what it loses is at most the
sum of the posteriors that it drops. A leak widens the row only at steps where it lies on a path.
"""

import math
from typing import Any, NamedTuple

from lattice.kernels.cpu import dual, memory, simd
from lattice.kernels.cpu import split as numbers
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.frames import read_frame, write_frame
from lattice.kernels.cpu.indices import Index
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.plain import pull_by_state
from lattice.kernels.cpu.plan import Plan, Values
from lattice.kernels.cpu.pull import Shares, Step, pull_by_arc, weigh_arcs, weigh_states
from lattice.kernels.cpu.rows import clear, dot, leak, load_logs, overwrite, store_logs, tidy
from lattice.kernels.cpu.tangents import direct_frame, direct_row, store_derivatives
from lattice.kernels.cpu.trace import best_end, cross_cone, step_back

BAND = ACROSS = TROPICAL = DUAL = False
LANES = SPAN = 8

FIXED_ROWS = 4
"""Rows of storage before those of alpha: the final weights, a spare, and two for beta."""

_TIDY_EVERY = 8
_AHEAD = 2
"""Steps by which scores are prefetched."""


class Job(NamedTuple):
    """What to compute. An output that is not wanted is empty."""

    scores: Array  # flat
    batch_stride: int
    step_stride: int
    in_frame: Index
    lengths: Array  # [B]
    members: Array  # [items, LANES // SPAN] longest first; the last may be repeated
    start: Array  # [B or 1, S] logs
    final: Array  # [B or 1, S] logs
    leak: float
    least_mass: float  # see `scaled.py`
    precise: bool
    negligible: float  # a posterior
    steps: int  # T
    keep_every: int  # the steps from one stored row of alpha to the next; 0 if none is needed again
    later_steps: int  # the most steps that may follow this sweep, before the final weights
    total: Array  # [B]
    posteriors: Array  # [B * T * W] zeros
    alphas: Array  # [B, T + 1, S] -inf
    edge: Array  # [B, S] -inf: the row that the last sweep ends on, before the leak
    counts: Array  # [items, a graph's backward slots * LANES] zeros
    tangents: Any  # `Tangents`, if `DUAL`
    trace: Any  # `Trace`, if `TROPICAL`


class Scratch(NamedTuple):
    """One thread's memory."""

    rows: Values  # after the fixed ones, alpha: those that are kept, or else two
    row_size: int
    plain: Values  # a row for `plain.py`
    table: Values  # a frame's scores
    sums: Array  # a frame's posteriors
    raw: Array  # float64: room for a row, or for a cone
    frames: Array  # [LANES] int64
    lengths: Array  # [LANES] float64
    log_scale: Array  # [LANES] float64


@kernel
def run(plan: Plan, job: Job, scratch: Scratch, counter: Array) -> None:
    """Work on items until none is left."""
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    while True:
        item = memory.take_ticket(counter)
        if item >= len(job.members):
            break
        members = job.members[item]
        for lane in range(LANES):
            scratch.lengths[lane] = job.lengths[members[lane // SPAN]]
        total, ends = forward(plan, job, scratch, members)
        if job.keep_every and (ACROSS or math.isfinite(job.total[members[0]])):
            if TROPICAL:
                trace_back(plan, job, scratch, members, ends)
            else:
                backward(plan, job, scratch, item, total, ends)
    simd.set_float_mode(mode)


@inline
def window(ends: tuple[int, ...], step: int) -> tuple[int, int]:
    """Return the range of blocks that paths can visit after `step` steps."""
    size, steps, start_low, start_high, final_low, final_high, least, most, leaks_until = ends
    if step <= leaks_until:
        start_low, final_low, final_high = 0, 0, size
    low = max(0, start_low + step * least, final_low - (steps - step) * most)
    high = min(size, start_high + step * most, final_high - (steps - step) * least)
    return (low // SPAN, (high + SPAN - 1) // SPAN) if low < high else (0, 0)


@inline
def clear_around(
    rows: Values, row: int, low: int, high: int, wanted_low: int, wanted_high: int
) -> None:
    """Make the blocks that the next step reads valid, where `low` to `high` already are."""
    clear(rows, row, wanted_low, min(low, wanted_high))
    clear(rows, row, max(high, wanted_low), wanted_high)


@inline
def row_number(job: Job, step: int) -> int:
    """Return which row holds alpha at `step`."""
    if job.keep_every < 2:
        return FIXED_ROWS + (step if job.keep_every else step & 1)
    return 2 + (step & 1) if step % job.keep_every else FIXED_ROWS + step // job.keep_every


@inline
def point_at_frames(job: Job, members: Array, step: int, frames: Array) -> None:
    """A member that has ended reads the longest one's scores, and never its own padding."""
    for lane in range(LANES // SPAN):
        member = members[lane] if step < job.lengths[members[lane]] else members[0]
        frames[lane] = member * job.batch_stride + step * job.step_stride


@inline
def load_frame(
    plan: Plan, job: Job, scratch: Scratch, members: Array, step: int, move: Step
) -> None:
    """Fill the table with the scores that the blocks of `move` read."""
    graph, frames = members[0] % len(plan.num_states), scratch.frames
    users = plan.columns.users[graph if move.forward else len(plan.num_states) + graph]
    ahead = _AHEAD * (job.step_stride if move.forward else -job.step_stride)
    point_at_frames(job, members, step, frames)
    read_frame(
        job.scores, frames, ahead, job.in_frame, graph, users, move.low, move.high, scratch.table,
        scratch.log_scale, job.precise and job.scores.itemsize > 4,
    )  # fmt: skip
    if DUAL:
        direct_frame(
            job.tangents.scores, frames, ahead, job.in_frame, graph, users, move.low, move.high,
            scratch.table,
        )  # fmt: skip


@inline
def store_edge(
    plan: Plan, job: Job, scratch: Scratch, member: int, lane: int, where: tuple[int, ...]
) -> None:
    row, low, high, base = where
    rows, scale = scratch.rows, scratch.log_scale[lane]
    store_logs(rows, row, low, high, plan.state, base, lane, scale, job.edge[member])
    if DUAL:
        store_derivatives(rows, row, low, high, plan.state, base, lane, job.tangents.edge[member])


@inline
def forward(plan: Plan, job: Job, scratch: Scratch, members: Array) -> tuple[Any, tuple[int, ...]]:
    """Fill the rows of alpha and write the totals. Returns those too, and `window`'s argument."""
    arcs, columns, rows, log_scale = plan.arcs, plan.columns, scratch.rows, scratch.log_scale
    graph = members[0] % len(plan.num_states)
    size = max(min(plan.num_states[graph], job.start.shape[1]), 0)
    steps, base = job.lengths[members[0]], graph * plan.blocks
    blocks, reach = (size + SPAN - 1) // SPAN, plan.margin // LANES - 1
    final, spare = plan.margin, plan.margin + scratch.row_size
    row = plan.margin + FIXED_ROWS * scratch.row_size

    final_shift, final_low, final_high = load_logs(
        job.final, members, plan.state, base, blocks, scratch.raw, rows, final
    )
    shift, start_low, start_high = load_logs(
        job.start, members, plan.state, base, blocks, scratch.raw, rows, row
    )
    if DUAL:
        direct_row(job.tangents.final, members, plan.state, base, blocks, scratch.raw, rows, final)
        direct_row(job.tangents.start, members, plan.state, base, blocks, scratch.raw, rows, row)
    memory.store(log_scale, 0, shift)
    least, most = arcs.offsets[0], arcs.offsets[-1]
    final_low -= job.later_steps * max(most, 0)
    final_high -= job.later_steps * min(least, 0)
    leaks_until = steps if job.leak > 0 else -1
    if not BAND:
        start_low, start_high, final_low, final_high = 0, size, 0, size
    elif job.leak > 0 or job.alphas.size:
        start_low, start_high = 0, max(start_high, plan.support)
        least, most = min(least, 0), max(most, 0)
        if job.alphas.size:  # Every state that can be reached counts.
            final_low, final_high = 0, size
        elif final_low >= plan.support:  # What leaks too late reaches no final state.
            leaks_until -= (final_low - plan.support) // most + 1 if most else steps + 1
    ends = size, steps, start_low, start_high, final_low, final_high, least, most, leaks_until

    low, high = window(ends, 0)
    total = numbers.zero()
    for step in range(steps + 1):
        ending = memory.load(scratch.lengths, 0, LANES) == step
        if job.edge.size and not job.keep_every:
            for lane in range(LANES // SPAN):
                if simd.lane(ending, lane):
                    store_edge(plan, job, scratch, members[lane], lane, (row, low, high, base))
        if step <= leaks_until:
            # Posteriors by state need alpha as the arcs left it.
            out = spare if plan.by_state else row
            leak(
                rows, row, out, high, plan.leak, (plan.support + SPAN - 1) // SPAN, base, True,
                job.leak, log_scale, job.least_mass,
            )  # fmt: skip
            row = out
        if job.alphas.size:
            for lane in range(LANES // SPAN):
                if step <= job.lengths[members[lane]]:
                    logs = job.alphas[members[lane], step]
                    store_logs(rows, row, low, high, plan.state, base, lane, log_scale[lane], logs)
        if simd.any_lane(ending):
            mass = dot(rows, row, final, low, high)
            total = numbers.select(ending, mass, total)
            for lane in range(LANES // SPAN):
                if simd.lane(ending, lane):
                    scale = log_scale[lane] + simd.lane(final_shift, lane)
                    check = 0 * numbers.log_scale(mass, lane, job.least_mass)
                    job.total[members[lane]] = numbers.to_log(mass, lane) + scale + check
                    if DUAL:
                        job.tangents.total[members[lane]] = dual.derivative(mass, lane)
        if step == steps:
            break

        next_low, next_high = window(ends, step + 1)
        clear_around(rows, row, low, high, next_low - reach, next_high + reach)
        low, high, origin = next_low, next_high, row
        row = plan.margin + row_number(job, step + 1) * scratch.row_size
        move = Step(origin, row, plan.margin, base, low, high, True)
        load_frame(plan, job, scratch, members, step, move)
        if plan.by_state:
            pull_by_state(rows, scratch.plain, arcs, move, scratch.table, columns.in_table)
        else:
            pull_by_arc(rows, arcs, move, scratch.table, columns.in_table)
        if step % _TIDY_EVERY == 0 and numbers.NEEDS_TIDYING:
            tidy(rows, row, low, high)
    return total, ends


@inline
def trace_back(
    plan: Plan, job: Job, scratch: Scratch, members: Array, ends: tuple[int, ...]
) -> None:
    """Write each member's best path."""
    base, alpha = members[0] % len(plan.num_states) * plan.blocks, scratch.rows[0]
    for lane in range(LANES // SPAN):
        member = members[lane]
        if math.isfinite(job.total[member]) and job.trace.first[member] < 0:
            step, final = job.lengths[member], job.final[member % len(job.final)]
            row = plan.margin + row_number(job, step) * scratch.row_size + lane
            low, high = window(ends, step)
            state = best_end(alpha, row, low, high, plan.state, base, final)
            while step > 0 and state >= 0:
                end, step = step, (step - 1) // job.keep_every * job.keep_every
                row = plan.margin + row_number(job, step) * scratch.row_size + lane
                if BAND:
                    low, high = window(ends, step)
                    state = cross_cone(
                        job, member, (step, end), state, alpha[row:], (low * SPAN, high * SPAN),
                        (ends[0], ends[6], ends[7]), scratch.raw,
                    )  # fmt: skip
                else:
                    state = step_back(job, member, step, state, alpha, row)
            job.trace.first[member] = state
            if state < 0:  # Only where a NaN and a huge mask have cancelled.
                job.total[member] = math.nan
                job.trace.arcs[member] = -1


@inline
def backward(
    plan: Plan, job: Job, scratch: Scratch, item: int, total: Any, ends: tuple[int, ...]
) -> None:
    """Sweep beta from the last step down, and write each step's posteriors."""
    members, counts = job.members[item], job.counts[item]
    arcs, columns, rows, log_scale = plan.arcs, plan.columns, scratch.rows, scratch.log_scale
    graph, steps = members[0] % len(plan.num_states), ends[1]
    base, users = (
        (len(plan.num_states) + graph) * plan.blocks,
        columns.users[len(plan.num_states) + graph],
    )
    blocks, reach = (ends[0] + SPAN - 1) // SPAN, plan.margin // LANES - 1
    width, support = columns.used.shape[1], (plan.support + SPAN - 1) // SPAN
    final = plan.margin
    row, next_row = plan.margin + 2 * scratch.row_size, plan.margin + 3 * scratch.row_size
    shift = load_logs(job.final, members, plan.state, base, blocks, scratch.raw, rows, final)[0]
    if DUAL:
        direct_row(job.tangents.final, members, plan.state, base, blocks, scratch.raw, rows, final)

    low, high = window(ends, steps)
    for step in range(steps, 0, -1):
        lengths = memory.load(scratch.lengths, 0, LANES)
        if simd.any_lane(lengths == step):
            waiting = lengths < step + 1
            overwrite(rows, row, final, low, high, waiting)
            memory.store(
                log_scale, 0, simd.select(waiting, shift, memory.load(log_scale, 0, LANES))
            )
        if step <= ends[8] and (not BAND or low < min(support, high)):
            reached = window(ends, step)[1]
            clear_around(rows, row, low, high, 0, reached)
            low, high = 0, reached
            leak(
                rows, row, row, high, plan.leak, support, base, False, job.leak, log_scale,
                job.least_mass,
            )  # fmt: skip

        # By state, this step's sites are the states that arcs enter; else, those that they leave.
        next_low, next_high = sources(ends, step, low, high) if BAND else window(ends, step - 1)
        site_low, site_high = (low, high) if plan.by_state else (next_low, next_high)
        move = Step(row, row, plan.margin, base, site_low, site_high, False)
        load_frame(plan, job, scratch, members, step - 1, move)
        alpha = plan.margin + (FIXED_ROWS + step - (not plan.by_state)) * scratch.row_size
        shares = Shares(
            scratch.sums, columns.sink, plan.twin, graph * plan.blocks, alpha, total,
            job.negligible, counts, arcs.first[base], lengths > step - 1,
        )  # fmt: skip
        if plan.by_state:
            kept = weigh_states(rows, move, scratch.table, columns.in_table, shares)
            if BAND:
                low, high = kept
                next_low, next_high = sources(ends, step, low, high)
        clear_around(rows, row, low, high, next_low - reach, next_high + reach)
        low, high = next_low, next_high
        move = Step(row, next_row, plan.margin, base, low, high, False)
        if plan.by_state:
            pull_by_state(rows, scratch.plain, arcs, move, scratch.table, columns.in_table)
        else:
            kept = weigh_arcs(rows, arcs, move, scratch.table, columns.in_table, shares)
            low, high = kept if BAND else (low, high)
        row, next_row = next_row, row
        if step % _TIDY_EVERY == 0 and numbers.NEEDS_TIDYING:
            tidy(rows, row, low, high)

        for lane in range(LANES // SPAN):
            member = members[lane]
            is_wanted = step <= job.lengths[member] and math.isfinite(job.total[member])
            scratch.frames[lane] = (member * job.steps + step - 1) * width if is_wanted else -1
        write_frame(
            scratch.sums, columns.busiest[graph], users, site_low, site_high, job.posteriors,
            scratch.frames, width,
        )  # fmt: skip
    for lane in range(LANES // SPAN):
        member = members[lane]
        if job.lengths[member] == 0:
            continue
        if numbers.SHARES_A_SCALE and math.isnan(log_scale[lane]):
            job.total[member] = math.nan
        if job.edge.size:
            store_edge(plan, job, scratch, member, lane, (row, low, high, base))


@inline
def sources(ends: tuple[int, ...], step: int, low: int, high: int) -> tuple[int, int]:
    """Return the range of blocks from which paths can enter `low` to `high` at `step`."""
    least, most = ends[6], ends[7]
    possible_low, possible_high = window(ends, step - 1)
    next_low = max(possible_low, (low * SPAN - most) // SPAN)
    next_high = min(possible_high, (high * SPAN - least + SPAN - 1) // SPAN)
    return (next_low, next_high) if low < high and next_low < next_high else (0, 0)
