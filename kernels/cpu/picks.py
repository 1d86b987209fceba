"""The fused log-softmax-and-pick, and its gradient."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from lattice.kernels.cpu import memory, simd, softmax, threads
from lattice.kernels.cpu.arrays import Array, flat, packed, zeros
from lattice.kernels.cpu.exponential import log_double
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.memory import read, write
from lattice.kernels.interface import TOP_LOGIT, Pick

_TILE = 2**18
"""The fewest logits in an item of work."""


class _Tile(NamedTuple):
    """Some frames of logits, in float32 or float64, with each row contiguous."""

    logits: Array  # flat
    strides: tuple[int, int, int]  # by b, t and u
    origin: int  # where [0, 0, 0, 0] would be
    begin: int  # b * T + t
    end: int
    by_row: Array  # [U + LANES] float64 scratch
    scratch: Array  # see `softmax.Rows`


class _Picks(NamedTuple):
    columns: Array  # [B, U, K]
    each: tuple[int, ...]  # of length K, which is thus known when compiling
    lengths: Array  # [B]
    last_rows: Array  # [B]
    skew: int
    normalise: bool
    classes: int
    picked: Array  # [B, T + skew * (U - 1), K * U], or their gradient
    normalisers: Array  # [B, T, U, 2]


def pick(logits: torch.Tensor, job: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    """See `Backend.pick`."""
    picked = np.full(job.picked_shape(logits), -np.inf)
    normalisers = np.zeros((*logits.shape[:3], 2))
    picks = _describe(logits, job, picked, normalisers)
    _for_tiles(logits, lambda tile: _pick(tile, picks))
    return torch.from_numpy(picked), torch.from_numpy(normalisers)


def unpick(
    logits: torch.Tensor,
    job: Pick,
    normalisers: torch.Tensor,
    gradient: torch.Tensor,
    limit: torch.Tensor,
) -> torch.Tensor:
    """See `Backend.unpick`."""
    result = zeros(logits.shape, logits.dtype)
    picks, limits = _describe(logits, job, packed(gradient), packed(normalisers)), packed(limit)
    frames = result.flatten(0, 1)
    tiny = torch.finfo(torch.promote_types(result.dtype, torch.float32)).tiny

    def work(tile: _Tile) -> None:
        part = frames[tile.begin : tile.end]
        wide = part if part.dtype.itemsize > 2 else torch.zeros(part.shape, dtype=torch.float32)
        _unpick(tile, picks, limits, tiny, flat(wide))
        if wide is not part:
            with torch.inference_mode():  # Works on both kinds of tensor, in any thread.
                part.copy_(wide)

    _for_tiles(logits, work)
    return result


def _describe(logits: torch.Tensor, job: Pick, picked: Array, normalisers: Array) -> _Picks:
    each = (0,) * job.columns.shape[2]
    indices = packed(job.columns), each, packed(job.lengths), packed(job.last_positions)
    return _Picks(*indices, int(job.skew), job.normalise, logits.shape[3], picked, normalisers)


def _for_tiles(logits: torch.Tensor, work: Callable[[_Tile], None]) -> None:
    """Half types and strided rows are copied a tile at a time; other logits are read in place."""
    size, steps, rows, classes = logits.shape
    logits = logits.detach()
    in_place = logits.dtype.itemsize > 2 and logits.stride(3) == 1
    # Threads wait for each other where their items share a huge page, so large items are better.
    share = min(logits.numel() // (4 * torch.get_num_threads()), 16 * _TILE) if in_place else 0
    frames = max(1, max(share, _TILE) // max(rows * classes, 1))
    run = size * steps if in_place else steps
    ranges = [
        (begin, min(begin + frames, first + run))
        for first in range(0, size * steps, max(run, 1))
        for begin in range(first, first + run, frames)
    ]
    source = flat(logits) if in_place else None

    def tile(begin: int, end: int) -> _Tile:
        data, origin = source, 0
        strides = logits.stride(0), logits.stride(1), logits.stride(2)
        if data is None:
            member, step = divmod(begin, steps)
            part = logits[member, step : step + end - begin]
            data = flat(part.to(torch.promote_types(part.dtype, torch.float32)).contiguous())
            strides, origin = (0, rows * classes, classes), -step * rows * classes
        scratch = np.zeros(rows * softmax.SHORT + softmax.LANES, data.dtype)
        return _Tile(data, strides, origin, begin, end, np.empty(rows + softmax.LANES), scratch)

    def take(counter: Array) -> None:
        while (item := _ticket(counter)) < len(ranges):
            work(tile(*ranges[item]))

    threads.run(take, len(ranges), logits.numel() // 4)


@kernel
def _ticket(counter: Array) -> int:
    ticket: int = memory.take_ticket(counter)
    return ticket


@inline
def _frame(tile: _Tile, picks: _Picks, frame: int) -> tuple[int, softmax.Rows, int, int]:
    """Return a frame's b and real rows, where its picks begin, and how far apart two rows' lie."""
    member, step = divmod(frame, picks.normalisers.shape[1])
    count = max(min(picks.last_rows[member], picks.columns.shape[1] - 1) + 1, 0)
    rows = softmax.Rows(
        tile.logits,
        tile.origin + member * tile.strides[0] + step * tile.strides[1],
        tile.strides[2],
        count if step < picks.lengths[member] else 0,
        picks.classes,
        picks.normalisers[member, step],
        tile.scratch,
    )
    _, steps, size = picks.picked.shape
    return member, rows, (member * steps + step) * size, picks.skew * size + 1


@kernel
def _pick(tile: _Tile, picks: _Picks) -> None:
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    log_mass, width, count = tile.by_row, picks.columns.shape[1], len(picks.each)
    log_mass[:] = 0
    for frame in range(tile.begin, tile.end):
        member, rows, first_pick, pick_stride = _frame(tile, picks, frame)
        if picks.normalise:
            softmax.normalise(rows)
            for u in range(0, rows.size, 8):
                pairs = memory.load_part(
                    rows.normalisers, 2 * u, 2 * min(rows.size - u, 8), 1.0, 16
                )
                memory.store(log_mass, u, log_double(simd.unzip(pairs)[1]))
        for u in range(rows.size):
            for k in range(count):
                column = read(picks.columns, (member * width + u) * count + k)
                if 0 <= column < rows.classes or column == TOP_LOGIT:
                    logit = top = read(rows.normalisers, 2 * u)
                    if column >= 0:
                        logit = read(rows.logits, rows.begin + u * rows.stride + column)
                    value = logit - top - read(log_mass, u)
                    write(picks.picked, first_pick + u * pick_stride + k * width, value)
    simd.set_float_mode(mode)


@kernel
def _unpick(tile: _Tile, picks: _Picks, limits: Array, tiny: float, out: Array) -> None:
    """Fill `out`, the tile's zeros. A long row whose gradient is below `tiny` is not even read."""
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    factors, width, count = tile.by_row, picks.columns.shape[1], len(picks.each)
    for frame in range(tile.begin, tile.end):
        member, rows, first_pick, pick_stride = _frame(tile, picks, frame)
        target = (frame - tile.begin) * width * rows.classes
        low, high = rows.size, 0
        for u in range(rows.size):
            by_row = size = 0.0
            for k in range(count):
                by_pick = read(picks.picked, first_pick + u * pick_stride + k * width)
                by_row, size = by_row + by_pick, size + abs(by_pick)
            write(factors, u, 0.0)
            if not size < tiny:
                low, high = min(low, u), u + 1
                if picks.normalise:
                    write(factors, u, -by_row / read(rows.normalisers, 2 * u + 1))
        if picks.normalise:
            softmax.scaled_exponentials(rows, low, high, factors, out, target)
        for u in range(low, high):
            for k in range(count):
                columns, at = (member * width + u) * count, first_pick + u * pick_stride
                column = read(picks.columns, columns + k)
                if 0 <= column < rows.classes:
                    place = target + u * rows.classes + column
                    entry = read(out, place) + read(picks.picked, at + k * width)
                    # The likeliest class's terms may nearly cancel, so they are added in float64.
                    exact = read(factors, u)
                    for other in range(count):
                        is_same = read(picks.columns, columns + other) == column
                        exact += simd.either(is_same, read(picks.picked, at + other * width), 0.0)
                    logit = read(rows.logits, rows.begin + u * rows.stride + column)
                    write(
                        out,
                        place,
                        simd.either(logit == read(rows.normalisers, 2 * u), exact, entry),
                    )
        limit = limits[member]
        if limit < math.inf:
            for place in range(target + low * rows.classes, target + high * rows.classes):
                entry = read(out, place)
                write(out, place, limit if entry > limit else -limit if entry < -limit else entry)
    simd.set_float_mode(mode)
