"""Drawing paths: each walker takes an arc in proportion to the mass that arrives by it."""

import math
from typing import NamedTuple

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.exponential import exp_double
from lattice.kernels.cpu.simd.memory import read, write
from lattice.kernels.cpu.threads import is_stopped
from lattice.kernels.cpu.walks.step import LANES, Choices, Task, list_arcs, list_state, write_path
from lattice.kernels.interface.sweeps import MIXING

_FIRST_MIX, _SECOND_MIX = np.array(MIXING, np.uint32)


class Drawing(NamedTuple):
    """One thread's memory, for a group of W walkers."""

    arc: Array  # [T, W] each walker's arc
    point: Array  # [W] its random number for this step
    is_taken: Array  # [N] for each entry of `Choices`: all 0 between steps


def make_drawing(choices: Choices, steps: int, width: int) -> Drawing:
    is_taken = np.zeros(len(choices.arc), np.int64)
    return Drawing(np.empty((steps, width), np.int32), np.empty(width), is_taken)


@kernel
def draw(task: Task, seeds: Array, choices: Choices, drawing: Drawing, counter: Array) -> None:
    """Walk groups of walkers until none is left."""
    (size, count), width = task.state.shape, len(drawing.point)
    groups = -(-count // width)
    while True:
        item = memory.take_ticket(counter)
        if item >= size * groups:
            return
        sequence, begin = item // groups, item % groups * width
        group = slice(begin, begin + width)
        state, score, distinct = task.state[sequence][group], task.score[sequence][group], 0
        for walker in range(len(state)):
            distinct = list_state(choices, distinct, read(state, walker), 1)
        for step in range(task.lengths[sequence] - 1, -1, -1):
            if is_stopped(counter):
                return
            listed = list_arcs(task, sequence, step, distinct, choices)
            _to_thresholds(choices, distinct, listed)
            _fill_uniform(seeds[sequence][group], step, drawing.point)
            _take_arcs(choices, drawing, step, state, score)
            distinct = 0
            for entry in range(listed):
                src, is_taken = read(choices.src, entry), read(drawing.is_taken, entry)
                distinct = list_state(choices, distinct, src, is_taken)
                write(drawing.is_taken, entry, 0)
        for walker in range(len(state)):
            write(choices.is_listed, read(state, walker) + 1, 0)
            write_path(task, sequence, begin + walker, drawing.arc.reshape(-1)[walker:], width)


@inline
def _to_thresholds(choices: Choices, distinct: int, listed: int) -> None:
    """Replace each `lag` by the probability of its arc and of those before it into that state."""
    shares = choices.lag
    for at in range(0, listed, LANES):
        memory.store(shares, at, exp_double(memory.load(shares, at, LANES)))
    for at in range(distinct):
        own, mass = read(choices.states, at) + 1, 0.0
        begin, last = read(choices.begin, own), read(choices.end, own) - 1
        for entry in range(begin, last):
            simd.keep_rolled()
            mass += read(shares, entry)
            write(shares, entry, mass)
        scale = 1 / (mass + read(shares, last))
        for entry in range(begin, last):
            simd.keep_rolled()
            write(shares, entry, read(shares, entry) * scale)
        write(shares, last, math.inf)


@inline
def _take_arcs(choices: Choices, drawing: Drawing, step: int, state: Array, score: Array) -> None:
    """Move each walker along its first entry whose threshold is above its number."""
    thresholds, arcs = choices.lag, drawing.arc[step]
    for walker in range(len(state)):
        own, point = read(state, walker) + 1, read(drawing.point, walker)
        # Most states have few arcs, and a branch on a random number is mispredicted.
        entry = read(choices.begin, own)
        entry += read(thresholds, entry) < point
        entry += read(thresholds, entry) < point
        if read(thresholds, entry) < point:
            high = read(choices.end, own) - 1
            while entry < high:
                middle = (entry + high) >> 1
                is_below = read(thresholds, middle) < point
                entry, high = (middle + 1 if is_below else entry), (high if is_below else middle)
        write(state, walker, entry)
    # In the loop above, a store whose address is so slow to come would hold up the next loads.
    for walker in range(len(state)):
        entry = read(state, walker)
        write(drawing.is_taken, entry, 1)
        write(arcs, walker, read(choices.arc, entry))
        write(state, walker, read(choices.src, entry))
        write(score, walker, read(score, walker) + read(choices.gain, entry))


@inline
def _fill_uniform(seeds: Array, step: int, out: Array) -> None:
    """Write a number from 0 to 1, exclusive, for each seed: see `MIXING`."""
    for at in range(len(seeds)):
        seed = read(seeds, at) + step
        bits = _mixed(np.uint32(_mixed(np.uint32(seed)) ^ np.uint32(seed >> 32)))
        signed = np.int32(bits ^ np.uint32(2**31))  # Only those convert as whole vectors.
        write(out, at, (np.float64(signed) + (2**31 + 0.5)) * 2.0**-32)


@inline
def _mixed(bits: np.uint32) -> np.uint32:
    """Numba widens every result to 64 bits, so each is cut back."""
    bits = np.uint32((bits ^ (bits >> np.uint32(16))) * _FIRST_MIX)
    bits = np.uint32((bits ^ (bits >> np.uint32(15))) * _SECOND_MIX)
    return np.uint32(bits ^ (bits >> np.uint32(15)))
