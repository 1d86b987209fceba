"""One sequence's band and scores, and a slow sweep over them that any number format can take."""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.kernels.triton.fixed_point import Results, begin_sums, finish_sums
from lattice.kernels.triton.jit import INFINITY, Opaque, helper
from lattice.kernels.triton.spans import Span


class Frames(NamedTuple):
    """One sequence's scores, as logs or as words."""

    scores: tl.tensor  # [T, C], or [T, sites]
    step_stride: tl.tensor
    column_stride: tl.tensor


class OwnBand(NamedTuple):
    """One sequence's part of a `Band`."""

    label: tl.tensor  # [S, K], or [S] by state
    weight: tl.tensor  # [S, K] logs
    offsets: tl.tensor  # [K]
    start: tl.tensor  # [S] logs
    final: tl.tensor
    size: tl.tensor  # the states of this graph, at most S
    classes: tl.tensor


@helper
def arc_ends(
    band: OwnBand, state: tl.tensor, k: tl.tensor, is_forward: tl.tensor, K: tl.constexpr
) -> Any:
    """Return the other end of each state's arc `k`, the arc's slot, and whether there is one."""
    offset = tl.load(band.offsets + tl.minimum(k, K - 1))
    other = state + tl.where(is_forward, -offset, offset)
    is_arc = (state < band.size) & (other >= 0) & (other < band.size)
    return other, tl.where(is_forward, state, other) * K + k, is_arc


@helper
def load_column(band: OwnBand, site: tl.tensor, is_site: tl.tensor) -> Any:
    column = tl.load(band.label + site, is_site, other=-1)
    return tl.where((column >= 0) & (column < band.classes), column, -1).to(tl.int32)


@helper
def sweep_alone(
    band: OwnBand,
    frames: Frames,
    length: tl.tensor,
    rows: tl.tensor,  # room for a row at each step and one more, or without `results` for two
    results: Results,  # None, unless posteriors are wanted
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    """Take alpha and then beta over all steps, in memory. Return the total, and beta at step 0."""
    state, words = tl.arange(0, BLOCK), band.size * numbers.WORDS
    alpha, step = numbers.load_log(band.start, state, state < band.size), length * 0
    while step < length:
        row = rows + (step % 2 if results is None else step) * words
        alpha = _step(alpha, row, band, frames, step, None, K, BY_STATE, numbers)
        step += 1
    beta = numbers.load_log(band.final, state, state < band.size)
    mass = numbers.plus_along(numbers.times(alpha, beta))
    total = numbers.to_log(mass)
    if results is not None:
        count = begin_sums(results, Span(0, length, True, length * 0, length, 0, 1), total, BLOCK)
        step, divisor = count, numbers.as_divisor(mass, None, None)
        while step > 0:
            step -= 1
            shares = divisor, results.sums + step * results.classes
            row = rows + (step + 1) * words
            beta = _step(beta, row, band, frames, step, shares, K, BY_STATE, numbers)
            tl.debug_barrier()  # The next beta takes the place of this alpha.
        finish_sums(results, length * 0, count, divisor, BLOCK, numbers)
    return total, beta


@helper
def _step(
    values: Opaque,
    row: tl.tensor,  # through which `values` pass between the threads
    band: OwnBand,
    frames: Frames,
    step: tl.tensor,
    shares: tl.tuple,  # backward, the divisor and the step's sums; alpha then precedes `row`
    K: tl.constexpr,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    BLOCK: tl.constexpr = values[0].shape[0]
    state, arrived, k = tl.arange(0, BLOCK), numbers.zeros(BLOCK), band.size * 0
    numbers.store(row, state, values, state < band.size)
    tl.debug_barrier()
    while k < K:
        other, slot, is_arc = arc_ends(band, state, k, shares is None, K)
        column = load_column(band, slot // K if BY_STATE else slot, is_arc)
        place = frames.scores + step * frames.step_stride + column * frames.column_stride
        score = numbers.from_log(tl.load(place, column >= 0, other=-INFINITY))
        arc = numbers.times(numbers.load_log(band.weight, slot, is_arc), score)
        paths = numbers.times(numbers.load(row, other, is_arc), arc)
        if shares is not None:
            alpha = numbers.load(row, state - band.size, is_arc)
            share = numbers.posterior(paths, alpha, shares[0])
            numbers.collect(shares[1] + column, share, column >= 0)
        arrived = numbers.plus(arrived, paths)
        k += 1
    return arrived
