"""One step back for a group of walkers. Many stand in the same state, whose arcs are read once."""

import math
from typing import NamedTuple

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd.memory import prefetch, read, write

LANES = 8

_STEPS_AHEAD = 3


class Task(NamedTuple):
    """A `Trail`, the walkers, and what is written of `Walks`."""

    scores: Array  # flat
    strides: tuple[int, int, int]
    classes: int
    lengths: Array  # [B]
    alpha: Array  # [B, T + 1, S]
    first: Array  # [G, S + 1]: this and the next five are `Incoming`
    src: Array  # [G, A]
    dst: Array
    label: Array
    number: Array
    weight: Array
    state: Array  # [B, K]: is moved back
    score: Array  # [B, K]: likewise
    labels: Array  # [B, K, T] unset at first
    states: Array
    numbers: Array


class Choices(NamedTuple):
    """One thread's list of N entries: the possible arcs into the walkers' states, state by state.

    Without any, as for the state -1, there is one entry that leads to the state -1.
    """

    states: Array  # [K + 1] the distinct states
    is_listed: Array  # [S + 1], by state + 1: all 0 between steps
    begin: Array  # [S + 1], likewise: where a state's entries begin
    end: Array  # [S + 1]
    arc: Array  # [N]
    src: Array  # [N]
    gain: Array  # [N] its weight plus its score
    lag: Array  # [N + LANES] its value less the best value into its state


def make_choices(task: Task, walkers: int) -> Choices:
    """Allocate one thread's memory for this many walkers at once."""
    states, room = task.first.shape[1], task.src.shape[1] + walkers + LANES
    is_listed, begin, end = np.zeros((3, states), np.int64)
    (arc, src), (gain, lag) = np.empty((2, room), np.int64), np.zeros((2, room))
    return Choices(np.empty(walkers + 1, np.int64), is_listed, begin, end, arc, src, gain, lag)


@inline
def list_state(out: Choices, distinct: int, state: int, wanted: int) -> int:
    """Append `state` to `out.states` if it is new and `wanted` is 1. Returns their new number."""
    was_listed = read(out.is_listed, state + 1)
    write(out.states, distinct, state)
    write(out.is_listed, state + 1, was_listed | wanted)
    more: int = distinct + (wanted & ~was_listed)
    return more


@inline
def list_arcs(task: Task, sequence: int, step: int, distinct: int, out: Choices) -> int:
    """Fill in the entries of the first `distinct` of `out.states`, and return N."""
    graph, size = sequence % len(task.first), task.alpha.shape[2]
    first, base = task.first[graph], graph * task.src.shape[1]
    row = (sequence * task.alpha.shape[1] + step) * size
    frame, listed = sequence * task.strides[0] + step * task.strides[1], 0
    for at in range(distinct):
        own, begin, top = read(out.states, at), listed, -math.inf
        prefetch(task.alpha, row - _STEPS_AHEAD * size + own)  # Walkers often stay near.
        for arc in range(base + read(first, max(own, 0)), base + read(first, own + 1)):
            label, src, weight = read(task.label, arc), read(task.src, arc), read(task.weight, arc)
            if 0 <= label < task.classes:
                score = np.float64(read(task.scores, frame + label * task.strides[2]))
                value = (read(task.alpha, row + src) + weight) + score
                if value > -math.inf:
                    _write_entry(out, listed, arc - base, src, weight + score, value)
                    listed, top = listed + 1, max(top, value)
        for entry in range(begin, listed):
            simd.keep_rolled()
            write(out.lag, entry, read(out.lag, entry) - top)
        if listed == begin:
            _write_entry(out, listed, 0, -1, 0.0, 0.0)
            listed += 1
        write(out.is_listed, own + 1, 0)
        write(out.begin, own + 1, begin)
        write(out.end, own + 1, listed)
    return listed


@inline
def _write_entry(out: Choices, entry: int, arc: int, src: int, gain: float, lag: float) -> None:
    write(out.arc, entry, arc)
    write(out.src, entry, src)
    write(out.gain, entry, gain)
    write(out.lag, entry, lag)


@inline
def write_path(task: Task, sequence: int, walker: int, arcs: Array, stride: int) -> None:
    """Write one walker's results, given its arc of each step, `stride` apart in `arcs`."""
    steps, length = task.labels.shape[2], task.lengths[sequence]
    base = sequence % len(task.first) * task.src.shape[1]
    row = (sequence * task.labels.shape[1] + walker) * steps
    length = length if task.state[sequence, walker] >= 0 else 0
    for step in range(length):
        arc = base + read(arcs, step * stride)
        write(task.labels, row + step, read(task.label, arc))
        write(task.states, row + step, read(task.dst, arc))
    for step in range(length, steps):
        write(task.labels, row + step, -1)
        write(task.states, row + step, -1)
    for step in range(task.numbers.shape[2]):
        number = read(task.number, base + read(arcs, step * stride)) if step < length else -1
        write(task.numbers, row + step, number)
