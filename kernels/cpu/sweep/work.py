"""The kernel that each thread runs."""

import math

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.jit import kernel
from lattice.kernels.cpu.plan.plan import Plan
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.sweep.backward import backward
from lattice.kernels.cpu.sweep.constants import ACROSS, LANES, SPAN
from lattice.kernels.cpu.sweep.forward import forward
from lattice.kernels.cpu.sweep.task import BackwardTask, Scratch, Task, TraceTask
from lattice.kernels.cpu.sweep.trace import trace_back
from lattice.kernels.cpu.threads import is_stopped


@kernel
def work_on_items(
    plan: Plan,
    task: Task,
    backward_task: BackwardTask | None,
    trace_task: TraceTask | None,
    scratch: Scratch,
) -> None:
    """Sweep items until none is left. A second pass whose task is None is not even compiled."""
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    while True:
        item = memory.take_ticket(scratch.counter)
        if item >= len(task.items):
            break
        sequences = task.items[item]
        for lane in range(LANES):
            scratch.lengths[lane] = task.lengths[sequences[lane // SPAN]]
        total, bounds = forward(plan, task, scratch, sequences)
        if is_stopped(scratch.counter):  # Alpha may be unfinished.
            break
        if task.keep_every and (ACROSS or math.isfinite(task.total[sequences[0]].real)):
            if backward_task is not None:
                backward(plan, task, backward_task, scratch, item, total, bounds)
            if trace_task is not None:
                trace_back(plan, task, trace_task, scratch, sequences, bounds)
    simd.set_float_mode(mode)
