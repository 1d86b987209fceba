"""The small jobs around a sweep, each as one kernel. `Jobs` says what they return."""

import functools
import math
from threading import get_ident
from typing import Any

import numpy as np
import torch
from numpy import ascontiguousarray as contiguous
from torch import Tensor

from lattice.graphs.expand.periodic import LAST, Period
from lattice.graphs.layouts.layout import CompiledBatch
from lattice.kernels.cpu.arrays import STORED_AS, Array, constant, flat, packed
from lattice.kernels.cpu.jit import Launcher, kernel
from lattice.kernels.cpu.plan.band import SPARE
from lattice.kernels.cpu.simd import keep_rolled
from lattice.kernels.cpu.simd.memory import read, write
from lattice.kernels.interface.jobs import ChainPaths, Reduction, Transcripts
from lattice.kernels.interface.sweeps import NO_COLUMN
from lattice.kernels.reference import jobs as plain

_MOST_REUSED = 2**9
"""The states of the largest batch whose memory is reused. A larger sweep hides the cost of new."""

_NO_UNITS = np.zeros((0, 0), np.int64)
_NO_DIVISORS = np.zeros(0, np.int64)
_NO_OFFSETS = np.zeros(0)
_NO_COUNTS = np.zeros((0, 0))


def first_bad_label(targets: Tensor, counts: Tensor, units: int, reserved: tuple[int, ...]) -> int:
    if targets.dtype != torch.int64 or counts.dtype != torch.int64:
        return plain.first_bad_label(targets, counts, units, reserved)
    labels = contiguous(targets.numpy())
    if labels.ndim == 1:
        return first_bad_label(
            targets[None], torch.from_numpy(np.array(labels.shape)), units, reserved
        )
    found: int = _first_bad[None](labels, contiguous(counts.numpy()), units, constant(reserved))
    return found


@Launcher
@kernel
def _first_bad(labels: Array, counts: Array, units: int, reserved: Array) -> int:
    for row in range(len(counts)):
        for at in range(row * labels.shape[1], row * labels.shape[1] + read(counts, row)):
            is_bad = (read(labels, at) < 0) | (read(labels, at) >= units)
            for each in range(len(reserved)):
                is_bad |= read(labels, at) == read(reserved, each)
            if is_bad:
                return at
    return -1


def expand(
    period: Period,
    units: Tensor | None,
    counts: Tensor,
    width: int,
    pending_weight: float,
    is_kept: bool,
) -> CompiledBatch:
    sizes = contiguous(counts.numpy())
    if is_kept or len(sizes) * width * period.states > _MOST_REUSED:
        graphs, arrays = _empty_bands(period, len(sizes), width)
    else:
        graphs, arrays = _reused_bands(period, len(sizes), width, get_ident())
        graphs.arcs_cache.clear()
    _expand[None](
        _NO_UNITS if units is None else contiguous(units.numpy()),
        sizes,
        float(pending_weight),
        *arrays,
    )
    return graphs


def _empty_bands(period: Period, size: int, width: int) -> tuple[CompiledBatch, list[Any]]:
    tables = period.tables(torch.device("cpu"))
    graphs = period.empty(size, width, tables)
    *ends, band = graphs.tensors
    tensors = *tables, *ends, band.label, band.weight
    return graphs, [period.skipped, *map(packed, tensors)]


@functools.lru_cache(256)
def _reused_bands(period: Period, size: int, width: int, thread: int) -> Any:
    with torch.inference_mode(False):
        graphs, arrays = _empty_bands(period, size, width)
    graphs.cache[SPARE] = {}
    return graphs, arrays


@Launcher
@kernel
def _expand(
    units: Array,  # [B, U], or empty
    counts: Array,  # [B]
    pending_weight: float,
    skipped: int,
    weights: Array,  # this and the next two are the `PeriodTables`
    finals: Array,
    terms: Array,
    num_states: Array,  # this and the rest are the results
    start: Array,
    final: Array,
    label: Array,
    weight: Array,
) -> None:
    (size, states, slots), (_, period, labels) = weight.shape, terms.shape
    places = (states + skipped) // period
    for state in range(states):
        write(start, state, 0.0 if state == period - 1 - skipped else -math.inf)
    for graph in range(size):
        write(num_states, graph, (read(counts, graph) + 1) * period - skipped)
        state, unit = graph * states, 0
        for place in range(places):
            before = unit
            unit = read(units, graph * (places - 1) + place - 1) if place * len(units) else place
            context = 2 * min(place, 2) + (unit == before) + LAST * (place == read(counts, graph))
            first, stride = 0 if place else skipped, period * labels
            for at in range(first, period):
                keep_rolled()
                write(final, state + at - first, read(finals, context * period + at))
            for at in range(first * slots, period * slots):
                keep_rolled()
                value = read(weights, context * period * slots + at)
                value += pending_weight * (read(counts, graph) - place)
                write(weight, (state - first) * slots + at, value)
            for at in range(first * labels, stride):
                keep_rolled()
                column = unit * read(terms, at) + places * read(terms, stride + at)
                write(label, (state - first) * labels + at, column + read(terms, 2 * stride + at))
            state += period - first


def node_columns(
    batch: Transcripts, blank: int, positions: int, skew: bool
) -> tuple[Tensor, Tensor]:
    lengths, targets, counts = batch
    steps = lengths.numpy() + counts.numpy() if skew else lengths.numpy().copy()
    columns = np.empty((len(steps), positions, 2), np.int64)
    _fill_columns[None](contiguous(targets.numpy()), blank, columns)
    return torch.from_numpy(columns), torch.from_numpy(steps)


@Launcher
@kernel
def _fill_columns(targets: Array, blank: int, columns: Array) -> None:
    (size, width), positions = targets.shape, columns.shape[1]
    for sequence in range(size):
        for u in range(positions):
            label = max(read(targets, sequence * width + u), NO_COLUMN) if u < width else NO_COLUMN
            write(columns, 2 * (sequence * positions + u), blank)
            write(columns, 2 * (sequence * positions + u) + 1, label)


def reduce(totals: Tensor, offsets: Tensor | None, reduction: Reduction) -> tuple[Tensor, Tensor]:
    kind, zero_infinity, per, dtype = reduction
    factors, is_summed = totals.numpy().copy(), kind != "none"
    loss = np.empty(() if is_summed else len(factors), STORED_AS[dtype])
    _reduce[dtype](
        factors,
        _NO_OFFSETS if offsets is None else contiguous(offsets.numpy(force=True)),
        _NO_DIVISORS if per is None else contiguous(per.numpy()),
        len(factors) if kind == "mean" else 1,
        zero_infinity,
        loss.ravel(),
    )
    return torch.from_numpy(loss), torch.from_numpy(factors)


@Launcher
@kernel
def _reduce(
    factors: Array, offsets: Array, per: Array, count: int, zero_infinity: bool, losses: Array
) -> None:
    """`factors` [B] are the totals at first. `losses` has room for each, or only for their sum."""
    loss = 0.0
    for at in range(len(factors)):
        total = read(factors, at) + (read(offsets, at) if len(offsets) else 0.0)
        divisor = count * (max(read(per, at), 1) if len(per) else 1)
        is_zeroed = zero_infinity and total == -math.inf
        write(factors, at, 0.0 if is_zeroed or total == math.inf else -1 / divisor)
        loss = (loss if len(losses) == 1 else 0.0) - (0.0 if is_zeroed else total / divisor)
        write(losses, at % len(losses), loss)


def subtract_paths(
    paths: ChainPaths, totals: Tensor, values: Tensor | None, counts: Tensor | None
) -> None:
    scores, lengths, weights, tags = paths
    by_scores = scores.new_empty(0, 0, 0) if values is None else values
    by_weights = _NO_COUNTS if counts is None else counts.numpy()
    given = scores.stride(), scores.shape[2], packed(lengths), packed(weights), packed(tags)
    results = totals.numpy(), flat(by_scores), by_scores.stride(), by_weights
    _subtract_paths(flat(scores), *given, *results)


@kernel
def _subtract_paths(
    scores: Array,
    strides: tuple[int, ...],
    states: int,
    lengths: Array,
    weights: Array,
    tags: Array,
    totals: Array,
    values: Array,  # flat, or empty
    value_strides: tuple[int, ...],
    counts: Array,  # [B, L], or empty
) -> None:
    for sequence in range(len(totals)):
        table, length = weights[sequence % len(weights)], min(lengths[sequence], tags.shape[1])
        before, score, first = states, 0.0, sequence * value_strides[0]
        for t in range(max(length, 0) + 1):  # After the steps comes the final weight.
            arc = states + 1 + before
            if t < length:
                tag = min(max(tags[sequence, t], 0), states - 1)
                arc, before = 2 * states + 2 + before * states + tag, tag
                own = scores[sequence * strides[0] + t * strides[1] + tag * strides[2]]
                score += own if tag == tags[sequence, t] else math.nan
                if len(values):
                    values[first + t * value_strides[1] + tag * value_strides[2]] -= 1
            score += table[arc]
            if len(counts):
                counts[sequence, arc] -= 1
        is_impossible = score == -math.inf and not math.isnan(totals[sequence])
        totals[sequence] = math.inf if is_impossible else totals[sequence] - score
        for at in range(length * states if is_impossible and len(values) else 0):
            values[first + at // states * value_strides[1] + at % states * value_strides[2]] = 0
        for at in range(counts.shape[1] if is_impossible else 0):
            counts[sequence, at] = 0


def windows(stays: Tensor, leaves: Tensor, batch: Transcripts, width: int, rise: int) -> Tensor:
    size, frames, positions = stays.shape
    result = np.empty((size, frames, width), np.int64)
    ends = contiguous(batch.lengths.numpy()), contiguous(batch.target_lengths.numpy())
    _windows(flat(stays), flat(leaves), stays.stride(), *ends, positions, rise, result)
    return torch.from_numpy(result)


@kernel
def _windows(
    stays: Array,
    leaves: Array,
    strides: tuple[int, ...],
    lengths: Array,
    counts: Array,
    positions: int,
    rise: int,
    result: Array,  # [B, T, R]
) -> None:
    size, frames, width = result.shape
    for sequence in range(size):
        # What the later frames allow: the lowest of their windows, and the least of their slack.
        lowest, slack = positions, frames * rise
        for t in range(frames - 1, -1, -1):
            first = max(min(read(counts, sequence), positions - 1) - width + 1, 0)
            row, best = sequence * strides[0] + t * strides[1], -math.inf
            for u in range(positions - width + 1 if t + 1 < read(lengths, sequence) else 0):
                kept = -float(read(leaves, row + (u - 1) * strides[2])) if u else 0.0
                for at in range(u, u + width):
                    kept += read(stays, row + at * strides[2])
                if u == 0 or kept > best:
                    first, best = u, kept
            lowest = min(lowest, first)
            slack = min(slack, t * rise - lowest)
            for at in range(width):
                write(result, (sequence * frames + t) * width + at, t * rise - max(slack, 0) + at)
