"""The back end's `first_try`. One call of its kernel plans, normalises and sweeps each sequence."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy import ascontiguousarray as contiguous

from lattice.graphs.layouts.layout import CompiledBatch
from lattice.kernels.cpu import simd, threads
from lattice.kernels.cpu.arrays import Array, borrowed, constant, flat, packed
from lattice.kernels.cpu.band import sweeps
from lattice.kernels.cpu.band.frames import Frames
from lattice.kernels.cpu.band.graph import Bands, read_labels, read_weights
from lattice.kernels.cpu.band.memory import Shape, carved, part_sizes
from lattice.kernels.cpu.jit import Launcher, kernel
from lattice.kernels.cpu.picks.logits import reserved
from lattice.kernels.cpu.simd.memory import read, take_ticket, write
from lattice.kernels.cpu.sweep.driver import NEGLIGIBLE
from lattice.kernels.interface.sweeps import Exactly, Sweep, Swept

_MOST_SLOTS = 32
"""With more, a sum could outgrow what `FLOOR` allows for."""

_MOST_UNASKED = 2**22
"""The most bytes that a thread takes for a total alone. The exact format needs only two rows."""

_LARGEST_TABLES = 2**22
"""With more scores in a sequence, converting them twice is quicker than keeping them."""

_MOST_COPIED = 2**20
"""The most scores of failed sequences that are gathered into one batch."""

_NEAR = (0, 1), (0, 1, 2)
"""Offsets that have kernels of their own."""

_NOTHING, _NO_COLUMNS = np.zeros((1, 0)), np.zeros((0, 0), np.int64)


def first_try(
    sweep: Sweep,
    width: int,
    are_logits: bool,
    reserve: bool,
    budget: int,
    exactly: Exactly,
    *loss: object,
) -> Swept | None:
    """See `FirstTry`."""
    scores, lengths, graphs, _, _, _, precise, wants_counts, classes = sweep[:9]
    band: Any = graphs.tensors.arcs
    (size, steps, _), strides, (_, states, slots) = scores.shape, scores.stride(), band.weight.shape
    shape, room = _planned(steps, states, band.offsets, classes, graphs.most_labels)
    most_threads = (budget if width else min(budget, _MOST_UNASKED)) // (8 * room)
    if graphs.leak is not None or slots > _MOST_SLOTS or not (steps and most_threads):
        return None
    if steps * shape.width > _LARGEST_TABLES:
        return None
    # A few long rows of logits are better normalised by all threads, a tile at a time.
    if are_logits and (strides[2] != 1 or classes > 1024 * size):
        return None
    if (bands := graphs.cache.get(Bands)) is None:
        parts = map(packed, (*graphs.tensors[:3], band.label, band.weight))
        bands = graphs.cache[Bands] = Bands._make([*parts, constant(band.offsets)])

    memory = flat(scores)
    if (
        reserve
        and (are_logits or width == classes)
        and (posteriors := reserved(scores, width)[1]) is not None
    ):
        values = posteriors.numpy()
    else:
        values = np.zeros((size, steps, width), np.float64 if memory.itemsize > 4 else np.float32)
        posteriors = torch.from_numpy(values)
    totals, is_narrow = np.empty(size), 0 < width < classes
    normalisers = np.empty((size, steps, 2)) if are_logits else _NOTHING
    columns = np.empty((size, width), np.int64) if is_narrow else _NO_COLUMNS
    counts = np.zeros((size, states * (2 + slots))) if wants_counts else _NOTHING
    results = totals, normalisers.ravel(), values.ravel("K"), values.strides, columns, counts
    form = band.offsets if band.offsets in _NEAR else (), (0,) * band.by_state
    given = bands, *form, memory, strides, contiguous(lengths.numpy()), precise, shape

    def work(counter: Array) -> None:
        arena = borrowed(room, np.float64)
        _sweep_sequences[scores.dtype, form](*given, *results, arena, arena.view(np.int64), counter)

    operations = size * steps * (states * slots // 2 + classes * are_logits)
    if operations < threads.WORTH_SHARING:
        work(np.zeros(1, np.int64))
    else:
        threads.run(work, min(size, most_threads), operations)
    found = Swept(
        torch.from_numpy(totals),
        posteriors if width else None,
        torch.from_numpy(counts) if wants_counts else None,
        torch.from_numpy(columns) if is_narrow else None,
        torch.from_numpy(normalisers) if are_logits else None,
    )
    return _mended(found, sweep, exactly) if math.isnan(sum(totals.tolist())) else found


@functools.lru_cache(256)
def _planned(
    steps: int, states: int, offsets: tuple[int, ...], classes: int, most_labels: int
) -> tuple[Shape, int]:
    """Return the `Shape`, and the size of its `Memory`."""
    margin = -(min(offsets[0], 0) & -8) + (max(offsets[-1], 1) + 7 & -8)
    shape = Shape(steps, states, len(offsets), margin, classes, min(classes, most_labels))
    return shape, sum(part_sizes.py_func(shape))  # type: ignore[attr-defined]


def _mended(found: Swept, sweep: Sweep, exactly: Exactly) -> Swept | None:
    """Sweep the sequences that failed again, a few at a time, unless they are most."""
    failed, (size, steps, classes) = found.total.isnan().nonzero()[:, 0], sweep.scores.shape
    if 2 * len(failed) > size:
        return None
    for some in failed.split(max(_MOST_COPIED // (steps * classes), 1)):
        which = some if len(some) > 1 else slice(int(some), int(some) + 1)  # A slice is no copy.

        def own(tensor: torch.Tensor, which: Any = which) -> torch.Tensor:
            return tensor.detach()[which] if len(tensor) > 1 else tensor

        tensors = sweep.graphs.tensors.map(own)
        graphs = CompiledBatch(tensors, sweep.graphs.most_labels, None, {}, {})
        rest = own(sweep.scores), own(sweep.lengths), graphs, tensors.start, tensors.final
        again = exactly(Sweep._make([*rest, *sweep[len(rest) :]]))
        if again.shifts is not None:
            again.total.add_(again.shifts)
        for whole, part in zip(found, again, strict=True):
            if whole is not None and part is not None:
                whole[which] = part
    return found


@Launcher
@kernel
def _sweep_sequences(
    bands: Bands,
    near: tuple[int, ...],  # the offsets if they are `_NEAR`: a tuple's length is a constant
    by_state: tuple[int, ...],  # likewise a constant: one number if labels go by state, or none
    scores: Array,  # flat
    strides: tuple[int, int, int],
    lengths: Array,  # [B]
    precise: bool,
    shape: Shape,
    totals: Array,  # [B]: this and the rest are results, which are empty if not wanted
    normalisers: Array,  # [B * T * 2]
    posteriors: Array,  # [B * T * W] zeros
    posteriors_strides: tuple[int, int, int],  # in bytes
    columns: Array,  # [B, W]
    counts: Array,  # [B, 2 * S + S * K] zeros
    arena: Array,
    integers: Array,  # the same memory
    counter: Array,
) -> None:
    mode, memory = simd.set_float_mode(simd.NO_DENORMALS), carved(shape, arena, integers)
    slots = len(near) if len(near) else len(bands.offsets)
    form = sweeps.Form(slots, len(by_state) > 0, len(near) > 0)
    while True:
        sequence = take_ticket(counter)
        if sequence >= len(totals):
            break
        steps, pairs = (
            min(max(read(lengths, sequence), 0), shape.steps),
            len(normalisers) // len(totals),
        )
        bounds, total = read_weights(bands, sequence, steps, memory)
        width = read_labels(bands, sequence, bounds.size, strides[2], shape.width, memory)
        for at in range(columns.shape[1]):
            write(
                columns,
                sequence * columns.shape[1] + at,
                read(memory.used, at) if at < width else -1,
            )
        for at in range(2 * steps, pairs):
            write(normalisers, sequence * pairs + at, at & 1)
        frames = Frames(
            scores=scores,
            begin=sequence * strides[0],
            step_stride=strides[1],
            normalisers=normalisers[sequence * pairs : (sequence + 1) * pairs],
            precise=precise,
            width=width,
            posteriors=posteriors,
            first=sequence * posteriors_strides[0] // posteriors.itemsize,
            posteriors_stride=posteriors_strides[1] // posteriors.itemsize,
            is_narrow=columns.size > 0,
            negligible=NEGLIGIBLE[1] if precise else NEGLIGIBLE[0],
        )
        work = sweeps.Work(
            frames, memory, bounds, bands.offsets, form, counts[sequence % len(counts)], counter
        )
        if math.isfinite(total) and width >= 0:
            total += sweeps.forward(work)
            total += sweeps.finish(work) if math.isfinite(total) else 0.0
            if math.isfinite(total) and sweeps.backward(work):
                write(totals, sequence, total)
                continue
        write(totals, sequence, math.nan)
    simd.set_float_mode(mode)
