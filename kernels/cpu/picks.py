"""The fused log-softmax-and-pick, and its gradient."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import overload

from lattice.kernels.cpu import memory, simd, threads
from lattice.kernels.cpu.arrays import Array, flat, packed, zeros
from lattice.kernels.cpu.exponential import exp_double, exp_single
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.memory import read, write
from lattice.kernels.interface import ZERO_LOGIT, Pick

_LANES = 16
_TILE = 2**19
"""Logits in an item of work."""


class _Tile(NamedTuple):
    """Some frames of logits, in float32 or float64, with each row contiguous."""

    logits: Array  # flat
    strides: tuple[int, int, int]  # by b, t and u
    origin: int  # where [0, 0, 0, 0] would be
    begin: int  # b * T + t
    end: int


class _Picks(NamedTuple):
    columns: Array  # [B, U, K]
    lengths: Array  # [B]
    last_rows: Array  # [B]
    skew: int
    normalise: bool
    classes: int
    picked: Array  # [B, T + skew * (U - 1), K * U], or their gradient
    normalisers: Array  # [B, T, U, 2]


def pick(job: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    """See `Backend.pick`."""
    picked = np.full(job.picked_shape(), -np.inf)
    normalisers = np.zeros((*job.logits.shape[:3], 2))
    picks = _describe(job, picked, normalisers)
    _for_tiles(job.logits, lambda tile: _pick(tile, picks))
    return torch.from_numpy(picked), torch.from_numpy(normalisers)


def unpick(
    job: Pick, normalisers: torch.Tensor, gradient: torch.Tensor, limit: torch.Tensor
) -> torch.Tensor:
    """See `Backend.unpick`."""
    result = zeros(job.logits.shape, job.logits.dtype)
    picks, limits = _describe(job, packed(gradient), packed(normalisers)), packed(limit)
    frames = result.flatten(0, 1)
    tiny = torch.finfo(torch.promote_types(result.dtype, torch.float32)).tiny

    def work(tile: _Tile) -> None:
        part = frames[tile.begin : tile.end]
        wide = part if part.dtype.itemsize > 2 else torch.zeros(part.shape, dtype=torch.float32)
        _unpick(tile, picks, limits, tiny, np.empty(job.logits.shape[2]), flat(wide))
        if wide is not part:
            with torch.inference_mode():  # Works on both kinds of tensor, in any thread.
                part.copy_(wide)

    _for_tiles(job.logits, work)
    return result


def _describe(job: Pick, picked: Array, normalisers: Array) -> _Picks:
    indices = packed(job.columns), packed(job.lengths), packed(job.last_rows)
    return _Picks(*indices, int(job.skew), job.normalise, job.logits.shape[3], picked, normalisers)


def _for_tiles(logits: torch.Tensor, work: Callable[[_Tile], None]) -> None:
    """Half types and strided rows are copied a tile at a time; other logits are read in place."""
    size, steps, rows, classes = logits.shape
    logits = logits.detach()
    frames = max(1, _TILE // max(rows * classes, 1))
    in_place = logits.dtype.itemsize > 2 and logits.stride(3) == 1
    run = size * steps if in_place else steps
    ranges = [
        (begin, min(begin + frames, first + run))
        for first in range(0, size * steps, max(run, 1))
        for begin in range(first, first + run, frames)
    ]
    source = flat(logits) if in_place else None

    def tile(begin: int, end: int) -> _Tile:
        if source is not None:
            return _Tile(
                source, (logits.stride(0), logits.stride(1), logits.stride(2)), 0, begin, end
            )
        member, step = divmod(begin, steps)
        part = logits[member, step : step + end - begin]
        part = part.to(torch.promote_types(part.dtype, torch.float32)).contiguous()
        return _Tile(flat(part), (0, rows * classes, classes), -step * rows * classes, begin, end)

    def take(counter: Array) -> None:
        while (item := _ticket(counter)) < len(ranges):
            work(tile(*ranges[item]))

    threads.run(take, len(ranges), logits.numel() // 4)


@kernel
def _ticket(counter: Array) -> int:
    ticket: int = memory.take_ticket(counter)
    return ticket


def _exp(x: Any) -> Any:
    """exp of a vector of either width, in compiled code."""


@overload(_exp, jit_options={"forceinline": True, "_nrt": False})
def _choose_exp(x):  # type: ignore[no-untyped-def]
    exp = exp_single if x.dtype == types.float32 else exp_double
    return lambda x: exp(x)  # noqa: PLW0108


@inline
def _normaliser(logits: Array, row: int, classes: int, next_row: int) -> tuple[float, float]:
    """Return a row's maximum, and the sum of its exponentials relative to that."""
    whole = row + classes // _LANES * _LANES
    tail = memory.load_part(logits, whole, classes % _LANES, -math.inf, _LANES)
    tops = tail
    for at in range(row, whole, _LANES):
        tops = simd.larger(memory.load(logits, at, _LANES), tops)
    top = simd.largest_lane(tops)
    top = 0.0 if top == -math.inf else top
    # In float64, or a confident row would lose its small terms beside the 1 of its maximum.
    sums = simd.convert(_exp(tail - top), np.float64)
    for at in range(row, whole, _LANES):
        memory.prefetch(logits, at + next_row)
        sums = sums + simd.convert(_exp(memory.load(logits, at, _LANES) - top), np.float64)
    mass = simd.sum_of_lanes(sums)
    return top, 1.0 if mass == 0 else mass  # A row that is all -inf stays so.


@inline
def _real_rows(tile: _Tile, picks: _Picks, frame: int) -> tuple[int, int, int, int, int]:
    """Return a frame's b, its real rows, and where its logits and picks begin.

    The last number is how far apart the picks of neighbouring rows lie.
    """
    member, step = divmod(frame, picks.normalisers.shape[1])
    rows = max(min(picks.last_rows[member], picks.columns.shape[1] - 1) + 1, 0)
    begin = tile.origin + member * tile.strides[0] + step * tile.strides[1]
    _, steps, size = picks.picked.shape
    first_pick, pick_stride = (member * steps + step) * size, picks.skew * size + 1
    return member, rows if step < picks.lengths[member] else 0, begin, first_pick, pick_stride


@kernel
def _pick(tile: _Tile, picks: _Picks) -> None:
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    logits, stride, classes = tile.logits, tile.strides[2], picks.classes
    _, width, count = picks.columns.shape
    for frame in range(tile.begin, tile.end):
        member, rows, begin, first_pick, pick_stride = _real_rows(tile, picks, frame)
        normalisers = picks.normalisers[member, frame - member * picks.normalisers.shape[1]]
        for u in range(rows):
            top, mass = 0.0, 1.0
            if picks.normalise:
                top, mass = _normaliser(logits, begin + u * stride, classes, stride)
            write(normalisers, 2 * u, top)
            write(normalisers, 2 * u + 1, mass)
        for u in range(rows):
            top, log_mass = read(normalisers, 2 * u), math.log(read(normalisers, 2 * u + 1))
            for k in range(count):
                column = read(picks.columns, (member * width + u) * count + k)
                if 0 <= column < classes or column == ZERO_LOGIT:
                    logit = read(logits, begin + u * stride + column) if column >= 0 else 0.0
                    write(
                        picks.picked,
                        first_pick + u * pick_stride + k * width,
                        logit - top - log_mass,
                    )
    simd.set_float_mode(mode)


@kernel
def _unpick(
    tile: _Tile, picks: _Picks, limits: Array, tiny: float, factors: Array, out: Array
) -> None:
    """Fill `out`, the tile's zeros. A row whose gradient is below `tiny` is not even read."""
    mode = simd.set_float_mode(simd.NO_DENORMALS)
    logits, stride, classes = tile.logits, tile.strides[2], picks.classes
    _, width, count = picks.columns.shape
    for frame in range(tile.begin, tile.end):
        member, rows, begin, first_pick, pick_stride = _real_rows(tile, picks, frame)
        target = (frame - tile.begin) * width * classes
        low, high = rows, 0
        for u in range(rows):
            by_row = size = 0.0
            for k in range(count):
                by_pick = read(picks.picked, first_pick + u * pick_stride + k * width)
                by_row, size = by_row + by_pick, size + abs(by_pick)
            factor = 0.0
            if not size < tiny:
                low, high = min(low, u), u + 1
                if picks.normalise:
                    factor = -by_row / read(picks.normalisers, 2 * (frame * width + u) + 1)
                    top = read(picks.normalisers, 2 * (frame * width + u))
                    _softmax(
                        logits, begin + u * stride, classes, top, factor, out, target + u * classes
                    )
            write(factors, u, factor)
        for u in range(low, high):
            columns, at = (member * width + u) * count, first_pick + u * pick_stride
            for k in range(count):
                column = read(picks.columns, columns + k)
                if 0 <= column < classes:
                    place = target + u * classes + column
                    entry = read(out, place) + read(picks.picked, at + k * width)
                    if read(logits, begin + u * stride + column) == read(
                        picks.normalisers, 2 * (frame * width + u)
                    ):
                        # The likeliest class's two terms may nearly cancel: add them in float64.
                        entry = read(factors, u)
                        for other in range(count):
                            if read(picks.columns, columns + other) == column:
                                entry += read(picks.picked, at + other * width)
                    write(out, place, entry)
        limit = limits[member]
        if limit < math.inf:
            for place in range(target + low * classes, target + high * classes):
                entry = read(out, place)
                write(out, place, limit if entry > limit else -limit if entry < -limit else entry)
    simd.set_float_mode(mode)


@inline
def _softmax(
    logits: Array, row: int, classes: int, top: float, factor: float, out: Array, target: int
) -> None:
    """Write a row's exponentials, relative to `top` and times `factor`."""
    whole = classes // _LANES * _LANES
    for at in range(0, whole, _LANES):
        memory.store(out, target + at, _exp(memory.load(logits, row + at, _LANES) - top) * factor)
    tail = memory.load_part(logits, row + whole, classes - whole, -math.inf, _LANES)
    memory.store_part(out, target + whole, classes - whole, _exp(tail - top) * factor)
