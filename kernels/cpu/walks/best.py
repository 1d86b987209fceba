"""Ranking paths: every walker takes its best arc, and a good rival replaces the worst walker."""

from typing import NamedTuple

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.threads import is_stopped
from lattice.kernels.cpu.walks.step import Choices, Task, list_arcs, list_state, write_path


class Ranking(NamedTuple):
    """One thread's memory."""

    arc: Array  # [T, K] each walker's arc
    parent: Array  # [T, K] and the walker, one step later, whose path it continues
    path: Array  # [T]
    heap: Array  # [K] the walkers, with the worst at the root
    best: Array  # [K] each walker's best entry of `Choices`
    state_before: Array  # [K] the walkers before the step
    score_before: Array  # [K]


def make_ranking(steps: int, count: int) -> Ranking:
    arc, parent = np.empty((2, steps, count), np.int32)
    heap, best, state = np.empty((3, count), np.int64)
    return Ranking(arc, parent, np.empty(steps, np.int32), heap, best, state, np.empty(count))


@kernel
def keep_best(
    task: Task, origin: Array, choices: Choices, ranking: Ranking, counter: Array
) -> None:
    """Walk sequences until none is left. `origin` [B, K] gets `Walks.origin`."""
    size, count = task.state.shape
    while True:
        sequence = memory.take_ticket(counter)
        if sequence >= size:
            return
        state, score, length = task.state[sequence], task.score[sequence], task.lengths[sequence]
        for walker in range(count - 1, -1, -1):
            ranking.heap[walker] = walker
            _sink(ranking.heap, score, walker)
        for step in range(length - 1, -1, -1):
            if is_stopped(counter):
                return
            distinct = 0
            for walker in range(count):
                distinct = list_state(choices, distinct, state[walker], 1)
            list_arcs(task, sequence, step, distinct, choices)
            _take_best_arcs(choices, ranking, step, state, score)
            _admit_rivals(choices, ranking, step, state, score)
        for walker in range(count):
            own = walker
            for step in range(length):
                ranking.path[step], own = ranking.arc[step, own], ranking.parent[step, own]
            origin[sequence, walker] = own
            write_path(task, sequence, walker, ranking.path, 1)


@inline
def _take_best_arcs(
    choices: Choices, ranking: Ranking, step: int, state: Array, score: Array
) -> None:
    for walker in range(len(state)):
        own = state[walker]
        entry = choices.begin[own + 1]
        while choices.lag[entry] < 0:
            entry += 1
        ranking.state_before[walker], ranking.score_before[walker] = own, score[walker]
        ranking.best[walker], ranking.parent[step, walker] = entry, walker
        ranking.arc[step, walker], state[walker] = choices.arc[entry], choices.src[entry]


@inline
def _admit_rivals(
    choices: Choices, ranking: Ranking, step: int, state: Array, score: Array
) -> None:
    for walker in range(len(state)):
        own = ranking.state_before[walker]
        for entry in range(choices.begin[own + 1], choices.end[own + 1]):
            rival, worst = ranking.score_before[walker] + choices.lag[entry], ranking.heap[0]
            if rival > score[worst] and entry != ranking.best[walker]:
                state[worst], score[worst] = choices.src[entry], rival
                ranking.arc[step, worst], ranking.parent[step, worst] = choices.arc[entry], walker
                _sink(ranking.heap, score, 0)


@inline
def _sink(heap: Array, score: Array, place: int) -> None:
    """Move the walker at `place` down the heap, until no worse one is below it."""
    walker = heap[place]
    while 2 * place + 1 < len(heap):
        child = 2 * place + 1
        if child + 1 < len(heap) and _is_worse(heap[child + 1], heap[child], score):
            child += 1
        if not _is_worse(heap[child], walker, score):
            break
        heap[place], place = heap[child], child
    heap[place] = walker


@inline
def _is_worse(walker: int, other: int, score: Array) -> bool:
    """Of equals, the later is worse, so that cutting a walk into pieces changes nothing."""
    worse: bool = score[walker] < score[other] or (score[walker] == score[other] and walker > other)
    return worse
