"""A first try for a chain with a matrix of transitions at each step.

The sweeps multiply float64 probabilities, with one scale for a row. As in `band/`, every alpha
gains `FLOOR`, and a sequence fails unless that is negligible.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lattice.kernels.cpu import simd, threads
from lattice.kernels.cpu.arrays import Array, packed, zeros
from lattice.kernels.cpu.band.epochs import FLOOR
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.picks.softmax import largest
from lattice.kernels.cpu.simd.exponential import power_of_two, split_exp
from lattice.kernels.cpu.simd.memory import load, load_part, read, store, store_part, take_ticket
from lattice.kernels.cpu.sweep.driver import NEGLIGIBLE


def sweep_by_step(scores: Tensor, moves: Tensor, lengths: Tensor, pairs: bool, seeds: Any) -> Any:
    """Return `_sweep`'s `totals`, `marginals`, `pairs` if they are wanted, and `filtered`."""
    (size, steps, states), totals = scores.shape, np.empty(len(scores))
    found = [zeros(x.shape, x.dtype) for x in (scores, moves if pairs else moves[:, :0], scores)]
    given = scores, moves, scores[:, :0] if seeds is None else seeds, *found
    flat = *(packed(each).reshape(size, -1) for each in given), packed(lengths)

    def work(counter: Array) -> None:
        matrix, rows = np.zeros(states**2 + 8), np.zeros((2, steps + 1, states + -states % 8 + 1))
        _sweep[moves.dtype](*flat, states, totals, matrix, *rows, counter)

    threads.run(work, size, moves.numel())
    return [torch.from_numpy(totals), *found]


@inline
def _convert(scores: Array, size: int, precise: bool, matrix: Array) -> float:
    """Write the exp of `size` scores less their largest, and return that. NaN stays NaN."""
    top = largest(scores, 0, size)
    for at in range(0, size, 8):
        logs = simd.convert(load_part(scores, at, min(size - at, 8), -math.inf, 8), np.float64)
        mantissa, exponent = split_exp(logs - top, precise)
        store(matrix, at, simd.select(logs - top < 1, mantissa * power_of_two(exponent), math.nan))
    return top


@Launcher
@kernel
def _sweep(
    scores: Array,  # [B, T * S] float64
    moves: Array,  # [B, (T - 1) * S * S]
    seeds: Array,  # [B, 0]; or like `scores`, what each step adds to beta: the filter's gradient
    marginals: Array,  # zeros like `scores`, for alpha times beta
    pairs: Array,  # zeros like `moves`, or [B, 0]
    filtered: Array,  # zeros like `scores`
    lengths: Array,  # [B]
    states: int,
    totals: Array,  # [B], NaN for a sequence that fails
    matrix: Array,  # [S * S + 8]
    rows: Array,  # [T + 1, P] each step's alpha in whole vectors, and its divisor; then beta
    frames: Array,  # [T + 1, P] the exp of each step's scores
    counter: Array,
) -> None:
    mode, size, precise = simd.set_float_mode(simd.NO_DENORMALS), states**2, moves.itemsize > 4
    while True:
        sequence = take_ticket(counter)
        if sequence >= len(totals):
            break
        own, out, beta, total, betas = moves[sequence], pairs[sequence], rows[-1], 0.0, 0.0
        for step in range(lengths[sequence]):
            alpha, row, mass = rows[step - 1], rows[step], 0.0
            total += _convert(scores[sequence, step * states :], states, precise, frames[step])
            if step:
                total += _convert(own[(step - 1) * size :], size, precise, matrix)
            for j in range(0, states, 8):
                sums = simd.splat(0.0 if step else 1.0, 8)
                for i in range(states if step else 0):
                    sums = load(matrix, i * states + j, 8) * read(alpha, i) + sums
                sums = sums * load(frames[step], j, 8) + FLOOR
                store(row, j, sums)
                mass += simd.sum_of_lanes(sums)
            for j in range(states):
                row[j] /= mass  # What is about as small as `FLOOR` is reported as 0.
                filtered[sequence, step * states + j] = row[j] if row[j] > 2.0**-800 else 0.0
            row[-1], total = mass, total + math.log(mass)
        beta[:], most = (0.0, math.inf) if seeds.size else (1.0, 1.0)
        for step in range(lengths[sequence] - 1, -1, -1):
            alpha, frame = rows[step - 1], frames[step]
            for j in range(states):
                beta[j] += seeds[sequence, step * states + j] if seeds.size else 0.0
                share, weight = min(rows[step, j] * beta[j], most), beta[j] / rows[step, -1]
                marginals[sequence, step * states + j] = (
                    0.0 if abs(share) < NEGLIGIBLE[1] else share
                )
                frame[j], betas = frame[j] * weight, betas + weight
            if step:
                _convert(own[(step - 1) * size :], size, precise, matrix)
            for i in range(states if step else 0):
                sums, at = simd.splat(0.0, 8), (step - 1) * size + i * states
                for j in range(0, states, 8):
                    flow = load(matrix, i * states + j, 8) * load(frame, j, 8)
                    sums, shares = sums + flow, simd.smaller(flow * read(alpha, i), most)
                    if len(out):
                        store_part(out, at + j, min(states - j, 8), simd.convert(shares, out.dtype))
                beta[i] = simd.sum_of_lanes(sums)
        totals[sequence] = total if FLOOR * betas < NEGLIGIBLE[1] else math.nan
    simd.set_float_mode(mode)
