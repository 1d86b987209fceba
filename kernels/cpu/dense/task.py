"""What the dense kernels read and write."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lattice.graphs.layouts.dense import Dense
from lattice.kernels.cpu import simd, threads
from lattice.kernels.cpu.arrays import Array, filled, flat, packed
from lattice.kernels.cpu.jit import has_feature, inline
from lattice.kernels.cpu.simd.memory import load, load_part, read, store, write
from lattice.kernels.interface.sweeps import Sweep

LANES = 4
REGISTER = 8 if has_feature("avx512f") else 4
"""The float64 numbers in a register. A product's results are the same for either."""

PANEL = 3 * REGISTER
"""The columns of a matrix that a product holds in registers at once."""

TILE = 4
"""The rows that are multiplied together. Their sums fill 12 of AVX2's 16 registers."""

_CACHED_SLOTS = 2**14
"""A matrix of this size stays in the cache, so a group of more than `TILE` would gain nothing."""

_LARGEST_GROUP = 32


class Task(NamedTuple):
    """A `Sweep` as arrays. Each array of the graphs has one of them, or one for each sequence."""

    scores: Array  # flat
    batch_stride: int
    step_stride: int
    class_stride: int
    label: Array  # [G, E]: -1 where it is no column
    is_direct: bool  # whether every label is its state's number, and a frame is contiguous
    precise: bool
    weight: Array  # [G, S, E] logs
    start: Array  # [G, S] logs
    final: Array  # [G, S] logs
    lengths: Array  # [B] from 0 to T
    order: Array  # [B] the sequences, longest first
    total: Array  # [B] logs
    alphas: Array  # [B, T + 1, S] logs, `-inf` at first; or empty
    last_alpha: Array  # [B, S] logs, or empty


class Shares(NamedTuple):
    """What the backward sweep fills. An array that is not wanted is empty."""

    posteriors: Array  # [B, T, W] zeros
    place: Array  # [G, E]: where among the W each state's posterior goes, or -1
    beta: Array  # [B, S] logs
    counts: Array  # [B, 2 * S + S * E] zeros: see `Posteriors.all_counts`


class Scratch(NamedTuple):
    """One thread's memory, for a group of R sequences that share a graph: its members.

    P is S rounded up to whole registers. Each member has K rows: one for each step, or two that
    take turns. A row's values are relative to its `offset`, a whole number that adds up exactly.
    """

    counter: Array
    width: int  # P
    kept: int  # K
    row_mask: int  # step & row_mask is the step's row
    matrix: Array  # [panels, S, PANEL]: exp(weight - shift)
    transposed: Array  # [panels, E, PANEL]
    shift: Array  # [P]: the largest weight into each state
    alpha: Array  # [R, K, P] probabilities
    sums: Array  # [R, K, P]: the row before times `matrix`. The backward sweep overwrites them.
    logs: Array  # [R, K, P]: alpha's exact logs, where `has_logs`. Most pages stay untouched.
    has_logs: Array  # [R, K] 0 or 1
    drop: Array  # [R, K]: how far each row's offset lies above that of the row before
    offset: Array  # [R]: that of the latest row. Without a path it is `-inf`, and it may be NaN.
    frame: Array  # [max(P, W)]
    product: Array  # [R, P]
    extra: Array  # [R, P]: the posteriors that do not come through a product
    block: Array  # the factors of the counts: see `counts.py`
    single_block: Array  # the same memory, as float32


def make_task(sweep: Sweep, *, alphas: bool = False, last_alpha: bool = False) -> Task:
    """Return the task, with room for the results that are asked for."""
    scores, arcs = sweep.scores, sweep.graphs.tensors.arcs
    assert isinstance(arcs, Dense)
    (size, steps, classes), states = scores.shape, sweep.start.shape[1]
    batch_stride, step_stride, class_stride = scores.stride()
    label, lengths = packed(arcs.label), np.minimum(np.maximum(packed(sweep.lengths), 0), steps)
    is_direct = label.shape[1] <= classes and label.tolist() == [[*range(label.shape[1])]] * len(
        label
    )
    label = label if is_direct else np.where((label >= 0) & (label < classes), label, -1)
    return Task(
        scores=flat(scores),
        batch_stride=batch_stride,
        step_stride=step_stride,
        class_stride=class_stride,
        label=label,
        is_direct=is_direct and class_stride == 1,
        precise=sweep.precise,
        weight=packed(arcs.weight),
        start=packed(sweep.start),
        final=packed(sweep.final),
        lengths=lengths,
        order=(-lengths).argsort(kind="stable"),
        total=np.empty(size),
        alphas=filled((size * alphas, steps + 1, states), -np.inf, np.float64),
        last_alpha=np.empty((size * last_alpha, states)),
    )


def padded(states: int) -> int:
    """Return P: the length of a row."""
    return states + -states % REGISTER


def matrix_size(rows: int, columns: int) -> int:
    """Return the numbers in a matrix that is stored in whole panels."""
    return rows * (columns + -columns % PANEL)


def run_in_groups(task: Task, work: Callable[[Array, int], None], affordable: float) -> None:
    """Call `work` on several threads, with their counter and the size of a group of sequences.

    All threads together hold at most `affordable` sequences, or one. No result depends on that.
    """
    (graphs, states, entered), size = task.weight.shape, len(task.order)
    members = max(int(min(affordable, size)), 1)
    group = 1 if graphs > 1 else TILE if states * entered <= _CACHED_SLOTS else _LARGEST_GROUP
    group = min(group, members, max(members // torch.get_num_threads() // TILE, 1) * TILE)
    most_threads = -(-size // group) if members == size else members // group
    operations = size * (int(task.lengths[task.order[0]]) + 1) * padded(states) * (states + 32) // 8
    threads.run(lambda counter: work(counter, group), most_threads, operations)


@inline
def own(array: Array, sequence: int) -> int:
    """Return the index of a sequence's graph in an array of the graphs."""
    return sequence if len(array) > 1 else 0


@inline
def row_of(scratch: Scratch, member: int, step: int) -> int:
    return member * scratch.kept + (step & scratch.row_mask)


@inline
def load_logs(array: Array, at: int, left: int) -> Any:
    """Return a float64 vector of the `left` logs from `at` on, and then `-inf`.

    NaN becomes `+inf`, so that a maximum keeps it.
    """
    if left >= LANES:
        logs = load(array, at, LANES)
    else:
        logs = load_part(array, at if left > 0 else 0, max(left, 0), -math.inf, LANES)
    return simd.smaller(simd.convert(logs, np.float64), math.inf)


@inline
def read_frame(task: Task, frame: Array, sequence: int, step: int) -> None:
    """Put the score of each of the S states in `frame`, as `load_logs` gives them."""
    _, states, entered = task.weight.shape
    begin = sequence * task.batch_stride + step * task.step_stride
    if task.is_direct:
        for state in range(0, states, LANES):
            store(frame, state, load_logs(task.scores, begin + state, entered - state))
        return
    labels = own(task.label, sequence) * entered
    for state in range(states + -states % LANES):
        label = read(task.label, labels + state) if state < entered else -1
        score = -math.inf if label < 0 else read(task.scores, begin + label * task.class_stride)
        write(frame, state, score if score < math.inf else math.inf)
