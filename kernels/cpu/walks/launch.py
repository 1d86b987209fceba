"""The back end's walks: each allocates its results, and shares the sequences among threads."""

import numpy as np
import torch

from lattice.kernels.cpu import threads
from lattice.kernels.cpu.arrays import Array, flat, on_huge_pages, packed
from lattice.kernels.cpu.walks.best import keep_best, make_ranking
from lattice.kernels.cpu.walks.draw import draw, make_drawing
from lattice.kernels.cpu.walks.step import Task, make_choices
from lattice.kernels.interface.sweeps import Trail, Walkers, Walks

_DRAWN_TOGETHER = 256
"""More walkers share more of a step's work, until their arcs no longer fit in the cache."""


def draw_back(trail: Trail, walkers: Walkers, seeds: torch.Tensor) -> Walks:
    task, numbers = _task(trail, walkers), packed(seeds)
    size, count, steps = task.labels.shape
    width = min(count, _DRAWN_TOGETHER)

    def work(counter: Array) -> None:
        choices = make_choices(task, width)
        draw(task, numbers, choices, make_drawing(choices, steps, width), counter)

    threads.run(work, size * -(-count // width), _operations(task))
    return _walks(task, None)


def best_back(trail: Trail, walkers: Walkers) -> Walks:
    task = _task(trail, walkers)
    size, count, steps = task.labels.shape
    origin = np.empty((size, count), np.int64)

    def work(counter: Array) -> None:
        keep_best(task, origin, make_choices(task, count), make_ranking(steps, count), counter)

    threads.run(work, size, _operations(task))
    return _walks(task, torch.from_numpy(origin))


def _task(trail: Trail, walkers: Walkers) -> Task:
    batch_stride, step_stride, class_stride = trail.scores.stride()
    shape = (*walkers.state.shape, trail.scores.shape[1])
    return Task(
        scores=flat(trail.scores),
        strides=(batch_stride, step_stride, class_stride),
        classes=trail.scores.shape[2],
        lengths=packed(trail.lengths),
        alpha=packed(trail.alpha),
        **{name: packed(part) for name, part in trail.incoming._asdict().items()},
        state=packed(walkers.state).copy(),
        score=packed(walkers.score).copy(),
        labels=on_huge_pages(shape, np.int64),
        states=on_huge_pages(shape, np.int64),
        numbers=on_huge_pages(shape if trail.with_arcs else (*shape[:2], 0), np.int32),
    )


def _operations(task: Task) -> int:
    """Estimate the work, as if every state had the mean number of arcs."""
    return int(task.labels.size * (4 + task.src.shape[1] // task.first.shape[1]))


def _walks(task: Task, origin: torch.Tensor | None) -> Walks:
    walkers = Walkers(torch.from_numpy(task.state), torch.from_numpy(task.score))
    return Walks(walkers, origin, *map(torch.from_numpy, (task.labels, task.states, task.numbers)))
