"""The back end's `pick_sums` and `unpick_sums`, a sequence at a time and without its padding.

The results are in the reference's terms. It takes over any sequence that has a lost node, or a row
whose maximum is not finite.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lattice.kernels.cpu import simd, threads
from lattice.kernels.cpu.arrays import STORED_AS, Array, as_array, as_tensor, borrowed, packed
from lattice.kernels.cpu.dense.product import Rows, multiply, panel_place
from lattice.kernels.cpu.dense.task import PANEL
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.picks.softmax import largest
from lattice.kernels.cpu.simd.exponential import exp_double, log_double
from lattice.kernels.cpu.simd.memory import (
    load,
    load_part,
    read,
    store,
    store_part,
    take_ticket,
    write,
)
from lattice.kernels.interface.jobs import LEAST_MASS, Sums, Transcripts
from lattice.kernels.reference import sums as plain


class _Arrays(NamedTuple):
    left: Array  # [B, T, V]: the term, or its gradient
    right: Array  # [B, U, V] likewise
    columns: Array  # [B, U, 2]
    lengths: Array
    counts: Array
    picks: Array  # This and the next three are the `Sums`.
    normalisers: Array
    left_exp: Array
    right_exp: Array
    has_failed: Array  # [B]


def pick_sums(left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts) -> Sums:
    grid = *left.shape[:2], right.shape[1]
    arrays = [np.zeros(each) for each in ((*grid, 2), (*grid, 3), left.shape, right.shape)]
    terms = [np.ascontiguousarray(as_array(each)) for each in (left, right)]
    found = Sums(*[as_tensor(each, torch.float64) for each in arrays])
    if failed := _run(_pick, terms, columns, batch, arrays):
        given = left[failed], right[failed], columns[failed], _some(batch, failed)
        for whole, part in zip(found, plain.pick_sums(*given), strict=True):
            whole[failed] = part
    return found


def unpick_sums(
    left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts, sums: Sums
) -> tuple[Tensor, Tensor]:
    terms = [np.zeros(each.shape, STORED_AS[each.dtype]) for each in (left, right)]
    by_left, by_right = as_tensor(terms[0], left.dtype), as_tensor(terms[1], right.dtype)
    if failed := _run(_unpick, terms, columns, batch, [packed(each) for each in sums]):
        given = left[failed], right[failed], columns[failed], _some(batch, failed)
        by_left[failed], by_right[failed] = plain.unpick_sums(*given, _some(sums, failed))
    return by_left, by_right


def _some(record: Any, sequences: list[int]) -> Any:
    return record._make([each[sequences] for each in record])


def _run(
    launcher: Launcher, terms: list[Array], columns: Tensor, batch: Transcripts, sums: list[Array]
) -> list[int]:
    """Return the sequences that failed."""
    (size, frames, classes), positions = terms[0].shape, terms[1].shape[1]
    integers = packed(columns), packed(batch.lengths), packed(batch.target_lengths)
    given = _Arrays._make([*terms, *integers, *sums, np.zeros(size, np.bool_)])
    rows = max(frames, positions) + 2 * PANEL & -8
    sizes = rows * (classes + PANEL), rows * (classes + PANEL), frames * (positions + 8) + 8

    def work(counter: Array) -> None:
        memory = borrowed(sum(sizes), np.float64)
        scratch = memory[: sizes[0]], memory[sizes[0] : -sizes[2]], memory[-sizes[2] :]
        launcher[terms[0].dtype, terms[1].dtype](given, *scratch, counter)

    threads.run(work, size, size * frames * positions * classes // 16)
    failed: list[int] = given.has_failed.nonzero()[0].tolist()
    return failed


@inline
def _real_size(given: _Arrays, sequence: int) -> tuple[int, int]:
    """Return a sequence's frames and positions."""
    _, frames, positions, _ = given.picks.shape
    own = min(max(read(given.lengths, sequence), 0), frames)
    return own, min(max(read(given.counts, sequence), -1), positions - 1) + 1


@inline
def _column(given: _Arrays, sequence: int, pick: int) -> int:
    column: int = read(given.columns, sequence * 2 * given.columns.shape[1] + pick)
    return min(max(column, 0), given.left.shape[2] - 1)


@inline
def _exponentials(logits: Array, out: Array, tops: Array) -> None:
    """Fill `out` and `tops` for the rows `logits`. What is not finite leaves NaN in `out`."""
    rows, classes = logits.shape
    for row in range(rows):
        top, whole = (
            np.float64(largest(logits, row * classes, classes)),
            row * classes + (classes & -8),
        )
        write(tops, row, top)
        for at in range(row * classes, whole, 8):
            store(out, at, exp_double(simd.convert(load(logits, at, 8), np.float64) - top))
        tail = simd.convert(load_part(logits, whole, classes & 7, 0.0, 8), np.float64)
        store_part(out, whole, classes & 7, exp_double(tail - top))


@Launcher
@kernel
def _pick(given: _Arrays, panels: Array, scratch: Array, masses: Array, counter: Array) -> None:
    mode, classes = simd.set_float_mode(simd.NO_DENORMALS), given.left.shape[2]
    while True:
        b = take_ticket(counter)
        if b >= len(given.left):
            break
        frames, positions = _real_size(given, b)
        left, right, width = given.left[b][:frames], given.right[b][:positions], positions + 7 & -8
        tops, own = scratch[2 * positions :], scratch
        _exponentials(right, given.right_exp[b], tops)
        for u in range(positions):
            for pick in range(2 * u, 2 * u + 2):
                write(own, pick, read(right, u * classes + _column(given, b, pick)) - read(tops, u))
            place, source = panel_place(u, classes), given.right_exp[b, u]
            for column in range(classes):
                write(panels, place + column * PANEL, read(source, column))
        _exponentials(left, given.left_exp[b], tops)
        shape = frames, classes, positions
        multiply(
            Rows(given.left_exp[b], 0, classes), 1, panels, Rows(masses, 0, width), shape, False
        )
        for t in range(frames):
            picks, normalisers, is_sound = given.picks[b, t], given.normalisers[b, t], True
            for u in range(positions):
                is_sound &= read(masses, t * width + u) >= LEAST_MASS
                write(normalisers, 3 * u, read(masses, t * width + u))
            given.has_failed[b] |= not is_sound
            for at in range(t * width, (t + 1) * width, 8):
                store(masses, at, log_double(load(masses, at, 8)))
            for pick in range(2 * positions):
                logit = read(left, t * classes + _column(given, b, pick)) - read(tops, t)
                write(picks, pick, logit + read(own, pick) - read(masses, t * width + (pick >> 1)))
    simd.set_float_mode(mode)


@inline
def _weigh(shares: Rows, pitch: int, others: Array, own: Array, panels: Array, out: Array) -> None:
    """Put `own * (shares @ others)` in `out`, whose rows have `PANEL` numbers to spare."""
    (depth, classes), width = others.shape, own.shape[1] + PANEL
    for row in range(depth):
        for column in range(0, classes, 4):
            part = load_part(others, row * classes + column, min(classes - column, 4), 0.0, 4)
            store(panels, panel_place(column, depth) + row * PANEL, part)
    multiply(shares, pitch, panels, Rows(out, 0, width), (len(own), depth, classes), False)
    for row in range(len(own)):
        for column in range(0, classes, 8):
            at = row * width + column
            part = load_part(own, row * classes + column, min(classes - column, 8), 0.0, 8)
            store(out, at, load(out, at, 8) * part)


@inline
def _write_rows(values: Array, out: Array) -> None:
    rows, classes = out.shape
    for row in range(rows):
        source, target = values[row * (classes + PANEL) :], out[row]
        for column in range(classes):
            write(target, column, read(source, column))


@Launcher
@kernel
def _unpick(given: _Arrays, panels: Array, sums: Array, shares: Array, counter: Array) -> None:
    mode, width = simd.set_float_mode(simd.NO_DENORMALS), given.left.shape[2] + PANEL
    while True:
        b = take_ticket(counter)
        if b >= len(given.left):
            break
        frames, positions = _real_size(given, b)
        left, right, lost = given.left_exp[b][:frames], given.right_exp[b][:positions], 0.0
        for t in range(frames):
            by_picks, normalisers = given.picks[b, t], given.normalisers[b, t]
            for u in range(positions):
                by_node, lost = (
                    read(by_picks, 2 * u) + read(by_picks, 2 * u + 1),
                    lost + read(normalisers, 3 * u + 1),
                )
                write(shares, t * positions + u, -by_node / read(normalisers, 3 * u))
        given.has_failed[b] = lost > 0
        for is_left in True, False:
            if is_left:
                _weigh(Rows(shares, 0, positions), 1, right, left, panels, sums)
            else:
                _weigh(Rows(shares, 0, 1), positions, left, right, panels, sums)
            for t in range(frames):
                by_picks = given.picks[b, t]
                for pick in range(2 * positions):
                    at = (t if is_left else pick >> 1) * width + _column(given, b, pick)
                    write(sums, at, read(sums, at) + read(by_picks, pick))
            if is_left:
                _write_rows(sums, given.left[b][:frames])
            else:
                _write_rows(sums, given.right[b][:positions])
    simd.set_float_mode(mode)
