"""The backward sweep: beta, step by step, and the posteriors.

On a band, it drops the blocks at the ends of its row whose posteriors are negligible. What it loses
is at most the sum of the posteriors that it drops.
"""

import math
from typing import Any

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.plan import Plan
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.sweep.constants import BAND, BY_STATE, LANES, SPAN, numbers
from lattice.kernels.cpu.sweep.frames import point_at_frames, read_frame, write_frame
from lattice.kernels.cpu.sweep.logs import Order, load_logs, store_logs
from lattice.kernels.cpu.sweep.plain import pull_by_state
from lattice.kernels.cpu.sweep.pull import Step
from lattice.kernels.cpu.sweep.rows import TIDY_EVERY, Leak, add_leak, clear_around, overwrite, tidy
from lattice.kernels.cpu.sweep.shares import Shares, weigh_arcs, weigh_states
from lattice.kernels.cpu.sweep.task import (
    FINAL_ROW,
    FIXED_ROWS,
    WORKING_ROWS,
    BackwardTask,
    Scratch,
    Task,
)
from lattice.kernels.cpu.sweep.window import Bounds, sources, window
from lattice.kernels.cpu.threads import is_stopped


@inline
def backward(
    plan: Plan,
    task: Task,
    wanted: BackwardTask,
    scratch: Scratch,
    item: int,
    total: Any,
    bounds: Bounds,
) -> None:
    """Sweep an item's beta from the last step down. `total` and `bounds` are from `forward`."""
    sequences, counts = task.items[item], wanted.counts[item]
    arcs, columns, rows, frame = plan.arcs, plan.columns, scratch.rows, scratch.frame
    graph, log_scale = sequences[0] % len(plan.num_states), frame.log_scale
    reversed_graph = len(plan.num_states) + graph
    base, users = reversed_graph * plan.blocks, columns.users[reversed_graph]
    width, reach = columns.used.shape[1], plan.margin // LANES - 1
    order = Order(plan.state, base, (bounds.size + SPAN - 1) // SPAN)
    support = (plan.support + SPAN - 1) // SPAN
    leak = Leak(task.leak, plan.leak, base, support, task.least_mass, log_scale)
    final = plan.margin + FINAL_ROW * scratch.row_size
    row = plan.margin + WORKING_ROWS * scratch.row_size
    next_row = row + scratch.row_size
    shift, _, _ = load_logs(
        task.final, task.final_changes, sequences, order, scratch.raw, rows, row=final
    )

    low, high = window(bounds, bounds.steps)
    for step in range(bounds.steps, 0, -1):
        if is_stopped(scratch.counter):
            return
        lengths = memory.load(scratch.lengths, 0, LANES)
        if simd.any_lane(lengths == step):  # A sequence's beta begins as its final weights.
            not_begun = lengths < step + 1
            overwrite(rows, row, final, low, high, not_begun)
            scales = simd.select(not_begun, shift, memory.load(log_scale, 0, LANES))
            memory.store(log_scale, 0, scales)
        if step <= bounds.leaks_until and (not BAND or low < min(support, high)):
            reached = window(bounds, step)[1]
            clear_around(rows, row, low, high, 0, reached)
            low, high = 0, reached
            add_leak(rows, row, row, high, leak, forward=False)

        # Posteriors belong to the states that this step's arcs enter, if labels go by state.
        # Otherwise they belong to the arcs, which are grouped by the states that they leave.
        next_low, next_high = sources(bounds, step, low, high) if BAND else window(bounds, step - 1)
        site_low, site_high = (low, high) if BY_STATE else (next_low, next_high)
        own = (step - 1) * frame.stride
        sites = Step(row, row, plan.margin, base, site_low, site_high, forward=False, frame=own)
        if frame.stride == 0:
            point_at_frames(task.scores, task.lengths, sequences, step - 1, frame.begins)
            read_frame(task.scores, task.score_changes, graph, users, sites, frame)
        shares = Shares(
            sums=frame.sums,
            sink=columns.sink,
            twin=plan.twin,
            twin_base=graph * plan.blocks,
            alpha=plan.margin + (FIXED_ROWS + step - (not BY_STATE)) * scratch.row_size,
            total=total,
            negligible=wanted.negligible,
            counts=counts,
            first_slot=arcs.first[base],
            is_running=lengths > step - 1,
        )
        if BY_STATE:
            kept = weigh_states(rows, sites, frame.table, columns.in_table, shares)
            if BAND:
                low, high = kept
                next_low, next_high = sources(bounds, step, low, high)
        clear_around(rows, row, low, high, next_low - reach, next_high + reach)
        low, high = next_low, next_high
        move = Step(row, next_row, plan.margin, base, low, high, forward=False, frame=own)
        if BY_STATE:
            pull_by_state(rows, scratch.plain, arcs, move, frame.table, columns.in_table)
        else:
            kept = weigh_arcs(rows, arcs, move, frame.table, columns.in_table, shares)
            low, high = kept if BAND else (low, high)
        row, next_row = next_row, row
        if numbers.NEEDS_TIDYING and step % TIDY_EVERY == 0:
            tidy(rows, row, low, high)

        for lane in range(LANES // SPAN):
            sequence = sequences[lane]
            is_wanted = step <= task.lengths[sequence] and math.isfinite(task.total[sequence].real)
            begin = sequence * wanted.batch_stride + (step - 1) * wanted.step_stride
            frame.begins[lane] = begin if is_wanted else -1
        write_frame(frame, columns.busiest[graph], users, sites, wanted.posteriors, width)

    for lane in range(LANES // SPAN):
        sequence = sequences[lane]
        if task.lengths[sequence] == 0:
            continue
        if numbers.SHARES_A_SCALE and math.isnan(log_scale[lane]):
            task.total[sequence] = math.nan
        if task.beta.size:
            edge = task.beta[sequence]
            store_logs(rows, row, (low, high), order, lane, log_scale[lane], edge, True)
