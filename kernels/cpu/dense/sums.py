"""The back end's sweeps for the dense layout in `Log`. See `Sweeps` for what each returns."""

import math

import numpy as np
import torch

from lattice.kernels.cpu import simd, threads
from lattice.kernels.cpu.arrays import Array, aligned, filled, packed, zeros
from lattice.kernels.cpu.dense.backward import backward
from lattice.kernels.cpu.dense.counts import block_size
from lattice.kernels.cpu.dense.forward import forward
from lattice.kernels.cpu.dense.matrix import prepare
from lattice.kernels.cpu.dense.task import (
    Scratch,
    Shares,
    Task,
    make_task,
    matrix_size,
    own,
    padded,
    run_in_groups,
)
from lattice.kernels.cpu.jit import Launcher, kernel
from lattice.kernels.cpu.picks import logits
from lattice.kernels.cpu.simd.memory import take_ticket
from lattice.kernels.interface.sweeps import Normalised, Posteriors, Sweep


def total(sweep: Sweep) -> torch.Tensor:
    return torch.from_numpy(_sweep_forward(make_task(sweep)).total)


def alphas(sweep: Sweep) -> torch.Tensor:
    return torch.from_numpy(_sweep_forward(make_task(sweep, alphas=True)).alphas)


def advance(sweep: Sweep, later_steps: int) -> torch.Tensor:
    return torch.from_numpy(_sweep_forward(make_task(sweep, last_alpha=True)).last_alpha)


def row_bytes(sweep: Sweep) -> int:
    """That is for one sequence. Threads and groups of sequences take what else the budget has."""
    return 8 * (3 * padded(sweep.start.shape[1]) + 2)


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    task, (size, steps, classes) = make_task(sweep), sweep.scores.shape
    _, states, entered = task.weight.shape
    place, columns = task.label, None
    if width < classes:
        place, columns = _narrowed(task.label, width, size)
    values = zeros((size, steps, width), sweep.scores.dtype)
    shares = Shares(
        posteriors=values.numpy(),
        place=place,
        beta=filled((size * with_beta, states), -np.inf, np.float64),
        counts=np.zeros((size * sweep.counts, states * (2 + entered))),
    )
    _run(task, shares, budget / row_bytes(sweep))
    beta = None
    if with_beta:
        beta = torch.from_numpy(
            np.where(task.lengths[:, None] > 0, shares.beta, packed(sweep.final))
        )
    all_counts = torch.from_numpy(shares.counts) if sweep.counts else None
    return Posteriors(
        total=torch.from_numpy(task.total),
        values=values,
        columns=None if columns is None else torch.from_numpy(columns),
        beta=beta,
        counts=None if all_counts is None else all_counts[:, 2 * states :],
        all_counts=all_counts,
    )


def normalise(sweep: Sweep, width: int, reserve: bool) -> Normalised:
    """The scores keep all columns, as `posteriors` finds those in use by itself."""
    padded, shifts, normalisers = logits.normalise(sweep, None, False)
    return sweep._replace(scores=padded.scores[:, :, : sweep.classes]), shifts, normalisers


def _narrowed(label: Array, width: int, size: int) -> tuple[Array, Array]:
    """Return each label's place among its graph's distinct labels, and [B, W] those labels."""
    place, columns = np.empty_like(label), np.full((len(label), width), -1, np.int64)
    for graph, labels in enumerate(label):
        used = np.unique(labels[labels >= 0])
        columns[graph, : len(used)] = used
        place[graph] = np.where(labels < 0, -1, used.searchsorted(labels))
    return place, columns.repeat(size // len(label), 0)


def _sweep_forward(task: Task) -> Task:
    """Empty `Shares` of the usual types let this use the kernel of `posteriors`."""
    unwanted = np.empty((0, 0))
    shares = Shares(np.empty((0, 0, 0), task.scores.dtype), task.label, unwanted, unwanted)
    _run(task, shares, math.inf)
    return task


def _run(task: Task, shares: Shares, affordable_rows: float) -> None:
    (_, states, entered), keeps_rows = task.weight.shape, len(shares.posteriors) > 0
    width, kept = padded(states), int(task.lengths[task.order[0]]) + 1 if keeps_rows else 2

    def work(counter: Array, group: int) -> None:
        matrix, transposed = aligned(2, matrix_size(states, states), np.float64)
        alpha, sums = aligned(2, group * kept * width, np.float64)
        (logs,) = aligned(1, group * kept * width, np.float64)  # Apart, as it is seldom touched.
        has_logs, drop = np.empty((2, group * kept))
        product, extra = aligned(2, group * width, np.float64)
        (block,) = aligned(1, block_size(width, kept), np.float64)
        scratch = Scratch(
            counter=counter,
            width=width,
            kept=kept,
            row_mask=-1 if keeps_rows else 1,
            matrix=matrix,
            transposed=transposed[: matrix_size(entered, states) * keeps_rows],
            shift=np.empty(width),
            alpha=alpha,
            sums=sums,
            logs=logs,
            has_logs=has_logs,
            drop=drop,
            offset=np.empty(group),
            frame=np.empty(max(width, shares.posteriors.shape[2])),
            product=product,
            extra=extra,
            block=block,
            single_block=block.view(np.float32),
        )
        _work_on_groups[task.scores.itemsize](task, shares, scratch)

    run_in_groups(task, work, affordable_rows / kept)


@Launcher
@kernel
def _work_on_groups(task: Task, shares: Shares, scratch: Scratch) -> None:
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    group, prepared = len(scratch.offset), -1
    while True:
        ticket = take_ticket(scratch.counter)
        if ticket >= -(-len(task.order) // group):
            break
        sequences = task.order[ticket * group : (ticket + 1) * group]
        if prepared != own(task.weight, sequences[0]):
            prepared = own(task.weight, sequences[0])
            prepare(task, scratch, prepared)
        forward(task, scratch, sequences)
        if len(shares.posteriors) and not threads.is_stopped(scratch.counter):
            backward(task, shares, scratch, sequences)
    simd.set_float_mode(mode)
