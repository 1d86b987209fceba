"""The forward sweep: alpha, step by step, and the totals."""

from typing import Any

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.plan import Plan
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.sweep.constants import BAND, BY_STATE, LANES, SPAN, TILES, numbers
from lattice.kernels.cpu.sweep.frames import point_at_frames, read_frame
from lattice.kernels.cpu.sweep.logs import Order, load_logs, store_logs
from lattice.kernels.cpu.sweep.plain import pull_by_state
from lattice.kernels.cpu.sweep.pull import Step, pull_by_arc
from lattice.kernels.cpu.sweep.rows import TIDY_EVERY, Leak, add_leak, clear_around, dot, tidy
from lattice.kernels.cpu.sweep.task import (
    FINAL_ROW,
    FIXED_ROWS,
    LEAKED_ROW,
    TILE_STEPS,
    Scratch,
    Task,
    row_number,
)
from lattice.kernels.cpu.sweep.tiles import read_tile
from lattice.kernels.cpu.sweep.window import Bounds, window
from lattice.kernels.cpu.threads import is_stopped


@inline
def forward(plan: Plan, task: Task, scratch: Scratch, sequences: Array) -> tuple[Any, Bounds]:
    """Fill an item's rows of alpha, and write its totals.

    Returns the totals as a value of the number format, and the bounds of the item's windows.
    """
    arcs, columns, rows, frame = plan.arcs, plan.columns, scratch.rows, scratch.frame
    graph, log_scale = sequences[0] % len(plan.num_states), frame.log_scale
    size = max(min(plan.num_states[graph], task.start.shape[1]), 0)
    steps, base = task.lengths[sequences[0]], graph * plan.blocks
    reach = plan.margin // LANES - 1  # A step reads this many blocks beyond those that it fills.
    order = Order(plan.state, base, (size + SPAN - 1) // SPAN)
    support = (plan.support + SPAN - 1) // SPAN
    leak = Leak(task.leak, plan.leak, base, support, task.least_mass, log_scale)
    final = plan.margin + FINAL_ROW * scratch.row_size
    leaked = plan.margin + LEAKED_ROW * scratch.row_size
    row = plan.margin + FIXED_ROWS * scratch.row_size

    final_shift, final_low, final_high = load_logs(
        task.final, task.final_changes, sequences, order, scratch.raw, rows, row=final
    )
    shift, start_low, start_high = load_logs(
        task.start, task.start_changes, sequences, order, scratch.raw, rows, row=row
    )
    memory.store(log_scale, 0, shift)

    least, most = arcs.offsets[0], arcs.offsets[-1]
    final_low -= task.later_steps * max(most, 0)
    final_high -= task.later_steps * min(least, 0)
    leaks_until = steps if task.leak > 0 else -1
    if not BAND:
        start_low, start_high, final_low, final_high = 0, size, 0, size
    elif task.leak > 0 or task.alphas.size:
        start_low, start_high = 0, max(start_high, plan.support)
        least, most = min(least, 0), max(most, 0)
        if task.alphas.size:  # Alpha is wanted even for states that reach no final state.
            final_low, final_high = 0, size
        elif final_low >= plan.support:  # What leaks too late reaches no final state.
            leaks_until -= (final_low - plan.support) // most + 1 if most else steps + 1
    bounds = Bounds(
        size, steps, start_low, start_high, final_low, final_high, least, most, leaks_until
    )

    low, high = window(bounds, 0)
    total = numbers.zero()
    tiled = steps - steps % TILE_STEPS if TILES and frame.tile_stride else 0  # Tiles are whole.
    for step in range(steps + 1):
        ending = memory.load(scratch.lengths, 0, LANES) == step
        if task.last_alpha.size:
            for lane in range(LANES // SPAN):
                if simd.lane(ending, lane):
                    edge = task.last_alpha[sequences[lane]]
                    store_logs(rows, row, (low, high), order, lane, log_scale[lane], edge, True)
        if step <= leaks_until:
            # Posteriors by state need alpha as the arcs left it, so that row is not overwritten.
            out = leaked if BY_STATE else row
            add_leak(rows, row, out, high, leak, forward=True)
            row = out
        if task.alphas.size:
            for lane in range(LANES // SPAN):
                if step <= task.lengths[sequences[lane]]:
                    alpha = task.alphas[sequences[lane], step]
                    scale, precise = log_scale[lane], task.scores.precise
                    store_logs(rows, row, (low, high), order, lane, scale, alpha, precise)
        if simd.any_lane(ending):
            mass = dot(rows, row, final, low, high)
            total = numbers.select(ending, mass, total)
            for lane in range(LANES // SPAN):
                if simd.lane(ending, lane):
                    scale = log_scale[lane] + simd.lane(final_shift, lane)
                    nan_if_unsafe = 0 * numbers.log_scale(mass, lane, task.least_mass)
                    task.total[sequences[lane]] = numbers.to_log(mass, lane) + scale + nan_if_unsafe
        if step == steps or is_stopped(scratch.counter):
            break

        next_low, next_high = window(bounds, step + 1)
        clear_around(rows, row, low, high, next_low - reach, next_high + reach)
        low, high, origin = next_low, next_high, row
        row = plan.margin + row_number(task.keep_every, step + 1) * scratch.row_size
        table = step * frame.stride + (step % TILE_STEPS * frame.tile_stride if TILES else 0)
        move = Step(origin, row, plan.margin, base, low, high, forward=True, frame=table)
        point_at_frames(task.scores, task.lengths, sequences, step, frame.begins)
        if TILES:  # noqa: SIM102 (Numba drops the branch only if this test stands alone.)
            if step < tiled and step % TILE_STEPS == 0:
                read_tile(task.scores, graph, columns.users[graph], bounds, step, frame)
        if step >= tiled:
            read_frame(task.scores, task.score_changes, graph, columns.users[graph], move, frame)
        if BY_STATE:
            pull_by_state(rows, scratch.plain, arcs, move, frame.table, columns.in_table)
        else:
            pull_by_arc(rows, arcs, move, frame.table, columns.in_table)
        if numbers.NEEDS_TIDYING and step % TIDY_EVERY == 0:
            tidy(rows, row, low, high)
    return total, bounds
