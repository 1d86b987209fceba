"""A first try for a complete graph whose arc from i to j scores column `i * S + j`.

A step's scores are then a matrix. The sweeps multiply float64 probabilities, with one scale for a
row. As in `band/`, every alpha gains `FLOOR`, and a sequence fails unless that is negligible.
"""

import math
from typing import Any

import numpy as np
import torch

from lattice._tensors import kept
from lattice.kernels.cpu import simd, threads
from lattice.kernels.cpu.arrays import Array, packed, zeros
from lattice.kernels.cpu.band.epochs import FLOOR
from lattice.kernels.cpu.band.launch import mended
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.picks.softmax import largest
from lattice.kernels.cpu.simd.exponential import power_of_two, split_exp
from lattice.kernels.cpu.simd.memory import load, load_part, read, store, store_part, take_ticket
from lattice.kernels.cpu.sweep.driver import NEGLIGIBLE
from lattice.kernels.interface.sweeps import Sweep, Swept

_MOST_KEPT = 2**18  # With more scores in a sequence, converting them twice beats keeping them.


def first_try(sweep: Sweep, width: int, are_logits: bool, *rest: Any) -> Swept | None:
    """See `FirstTry`. Alpha is far smaller than the scores, so it needs no budget."""
    scores, graph, (size, steps, classes) = sweep.scores, sweep.graphs.tensors, sweep.scores.shape
    states = graph.start.shape[1]
    if classes != states**2 or are_logits or sweep.counts or not scores.is_contiguous():
        return None
    if (ends := kept(sweep.graphs.cache, __name__, lambda: _ends_if_complete(graph))) is None:
        return None
    totals, values = np.empty(size), zeros((size, steps, width), scores.dtype)
    flat = [packed(each).reshape(size, -1) for each in (scores, values)]
    given = *flat, packed(sweep.lengths).clip(0, steps), ends, states, sweep.precise, totals

    def work(counter: Array) -> None:
        matrices = np.zeros((steps if 0 < steps * classes <= _MOST_KEPT else 1, classes + 8))
        _sweep[scores.dtype](*given, matrices, np.zeros((steps + 2, ends.shape[1])), counter)

    threads.run(work, size, scores.numel())
    found = Swept(torch.from_numpy(totals), values if width else None, None, None, None)
    return mended(found, sweep, exactly=rest[2]) if np.isnan(totals).any() else found


def _ends_if_complete(graph: Any) -> Array | None:
    """Return the kernel's `ends` if one graph has those arcs, and no weight but 0 or `-inf`."""
    (src, dst, label, weight), states = graph.arc_list(), graph.start.shape[1]
    labels = label.where(label == src * states + dst, -1)[weight != -math.inf].sort().values
    is_weighted = any(each.nan_to_num(1, 1, 0).any() for each in (*graph[1:3], weight))
    if is_weighted or len(graph.num_states) > 1 or labels.tolist() != [*range(states**2)]:
        return None
    return np.pad(packed(torch.cat(graph[1:3]).exp()), [(0, 0), (0, -states % 8 + 1)])


@inline
def _convert(scores: Array, size: int, precise: bool, matrix: Array) -> float:
    """Write the exp of `size` scores less their largest, and return that. NaN stays NaN."""
    top = largest(scores, 0, size)
    for at in range(0, size, 8):
        logs = load_part(scores, at, min(size - at, 8), -math.inf, 8)
        logs = simd.convert(logs, np.float64) - top
        mantissa, exponent = split_exp(logs, precise)
        store(matrix, at, simd.select(logs < 1.0, mantissa * power_of_two(exponent), math.nan))
    return top


@Launcher
@kernel
def _sweep(
    scores: Array,  # [B, T * S * S]
    posteriors: Array,  # likewise, zeros; or [B, 0]
    lengths: Array,  # [B]
    ends: Array,  # [2, P] the start and final probabilities, in whole vectors and one more number
    states: int,
    precise: bool,
    totals: Array,  # [B], NaN for a sequence that fails
    matrices: Array,  # [T or 1, S * S + 8]
    rows: Array,  # [T + 2, P] alpha after each step and what it was divided by; then beta, in turns
    counter: Array,
) -> None:
    mode, size = simd.set_float_mode(simd.NO_DENORMALS), states * states
    while True:
        sequence = take_ticket(counter)
        if sequence >= len(totals):
            break
        own, out, steps = scores[sequence], posteriors[sequence], lengths[sequence]
        alpha, beta, total, last, betas = ends[0], ends[1], 0.0, 0.0, 0.0
        for step in range(steps):
            matrix, row, mass = matrices[step % len(matrices)], rows[step], 0.0
            total += _convert(own[step * size :], size, precise, matrix)
            for j in range(0, states, 8):
                sums = simd.splat(FLOOR, 8)
                for i in range(states):
                    sums = load(matrix, i * states + j, 8) * read(alpha, i) + sums
                store(row, j, sums)
                mass += simd.sum_of_lanes(sums)  # Any scale serves, so spare lanes may count.
            for j in range(states):
                row[j] /= mass
            alpha, row[-1], total = row, mass, total + math.log(mass)
        for j in range(states):
            last += alpha[j] * beta[j]
        for step in range(steps - 1, -1, -1):
            alpha, earlier = rows[step - 1] if step else ends[0], rows[-1 - step % 2]
            matrix = matrices[step % len(matrices)]
            factor = 1 / (rows[step, -1] * (last if step == steps - 1 else 1.0))
            if len(matrices) == 1:
                _convert(own[step * size :], size, precise, matrix)
            for i in range(states):
                sums, at = simd.splat(0.0, 8), step * size + i * states
                for j in range(0, states, 8):
                    flow = load(matrix, i * states + j, 8) * (load(beta, j, 8) * factor)
                    sums, shares = sums + flow, simd.smaller(flow * read(alpha, i), 1.0)
                    if len(out):
                        store_part(out, at + j, min(states - j, 8), simd.convert(shares, out.dtype))
                earlier[i], betas = simd.sum_of_lanes(sums), betas + beta[i] * factor
            beta = earlier
        totals[sequence] = total + math.log(last) if FLOOR * betas < NEGLIGIBLE[1] else math.nan
    simd.set_float_mode(mode)
