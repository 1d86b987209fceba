"""The back end's `normalise` and `spread_less_softmax`.

A large gradient's memory is reserved in the forward pass. Until the backward pass, it holds the
posteriors and the scores of the columns in use, and the rest of its pages stay untouched. The
gradient is then written from its last frame to its first, over what it no longer needs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ascontiguousarray as contiguous
from torch import Tensor

from lattice.kernels.cpu.arrays import STORED_AS, Array, as_array, as_tensor, flat
from lattice.kernels.cpu.picks.frames import Frames, add_up_shifts, gradient_tile, normalise_tile
from lattice.kernels.cpu.picks.tiles import TILE, LogitTile, for_each_tile
from lattice.kernels.interface.sweeps import (
    LARGE_LOGIT,
    GradientShape,
    Narrowed,
    Normalised,
    Sweep,
    Upstream,
)

_WORTH_RESERVING = 2**18
"""The bytes of the smallest gradient whose memory is reserved."""

_SET_ASIDE = 2**13
"""How many posteriors are copied at a time, where the gradient would overwrite them too early."""

_LARGE_SINGLE = 2.0**16
"""`LARGE_LOGIT` for float32 scores. The sweep is in float64, so a smaller one swamps nothing."""

_ALL_COLUMNS, _NO_ROOM = np.zeros((1, 0), np.int64), np.zeros(0)
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def normalise(sweep: Sweep, columns: Array | None, reserve: bool) -> Normalised:
    """See `Sweeps.normalise`. It keeps the [G, W] `columns`, or all."""
    logits = sweep.scores
    size, steps, classes = logits.shape
    width = classes if columns is None else columns.shape[1]
    batch_stride, step_stride, _ = logits.stride()
    dtype, time_major = _DOUBLE if logits.itemsize > 4 else _SINGLE, batch_stride < step_stride
    shape, posteriors, scores = (size, steps, -(-width // 8) * 8), None, None  # of whole vectors
    if reserve:
        rest, posteriors = reserved(logits, width, math.prod(shape) * (width < classes))
        scores = (
            rest[: math.prod(shape)].reshape(shape) if len(rest) >= math.prod(shape) > 0 else None
        )
    scores = np.empty(shape, dtype) if scores is None else scores
    normalisers, shifts = np.empty((size, steps, 2)), np.empty(size)
    used, apart = _ALL_COLUMNS if columns is None else columns, (steps * shape[2], shape[2])
    frames = Frames(time_major, classes, used, normalisers, scores.ravel(), *apart)
    lengths = contiguous(sweep.lengths.numpy())
    large = LARGE_LOGIT if dtype is _DOUBLE else _LARGE_SINGLE
    _in_tiles(
        logits,
        time_major,
        range(size * steps),
        normalise_tile[logits.dtype],
        frames,
        lengths,
        large,
    )
    add_up_shifts[None](normalisers, large, shifts)
    narrowed = Sweep._make(
        [torch.from_numpy(scores), *sweep[1:-2], Narrowed(width, posteriors), None]
    )
    return narrowed, torch.from_numpy(shifts), torch.from_numpy(normalisers)


def reserved(logits: Tensor, width: int, more: int = 0) -> tuple[Array, Tensor | None]:
    """Return the rest of a gradient's memory, `more` at least, and zero posteriors at its front."""
    if logits.nbytes < _WORTH_RESERVING:
        return _NO_ROOM, None
    (size, steps, _), dtype = logits.shape, _DOUBLE if logits.itemsize > 4 else _SINGLE
    if (count := size * steps * width) * dtype.itemsize > logits.nbytes:
        return _NO_ROOM, None
    whole = max(-(-logits.nbytes // dtype.itemsize), count + more)
    room = (np.empty if count < whole else np.zeros)(whole, dtype)
    room[: count % whole].view(np.uint8).fill(0)
    time_major = logits.stride(0) < logits.stride(1)
    strides = (width, size * width, 1) if time_major else (steps * width, width, 1)
    return room[count:], torch.from_numpy(room).as_strided((size, steps, width), strides)


def spread_less_softmax(
    logits: Tensor,
    normalisers: Tensor,
    values: Tensor,
    columns: Tensor | None,
    upstream: Upstream,
    shape: GradientShape,
    overwrite: bool,
) -> Tensor:
    (size, steps, classes), dtype, time_major = shape
    ordered = (steps, size, classes) if time_major else shape.sizes
    scales = contiguous(upstream.whole().numpy())
    in_place = overwrite and _is_reserved(values, shape)
    if in_place:
        storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(values.untyped_storage())
        out = storage[: logits.nbytes].numpy().view(STORED_AS[dtype])
    else:
        out = np.empty(size * steps * classes, STORED_AS[dtype])
    used = _ALL_COLUMNS if columns is None else contiguous(columns.numpy())
    narrow = values.numpy(force=True).ravel() if values.is_contiguous() else flat(values)
    batch_stride, step_stride, _ = values.stride()
    saved = contiguous(normalisers.numpy())
    frames = Frames(time_major, classes, used, saved, narrow, batch_stride, step_stride)
    write = gradient_tile[dtype]

    width, end = values.shape[2], size * steps
    if not in_place or width == classes:
        _in_tiles(logits, time_major, range(end), write, frames, 0, scales, out)
        end = 0
    while end > 0:
        # The gradient of the frames from `begin` on lies past all posteriors that are still needed.
        begin = -(-end * width * values.itemsize // (classes * dtype.itemsize))
        source = frames, 0
        if (end - begin) * width < _SET_ASIDE:
            begin = max(end - _SET_ASIDE // width - 1, 0)
            source = (
                frames._replace(narrow=narrow[begin * width : end * width].copy()),
                -begin * width,
            )
        _in_tiles(logits, time_major, range(begin, end), write, *source, scales, out)
        end = begin
    if not steps:
        return shape.empty(logits)
    return as_tensor(out.reshape(ordered).swapaxes(0, int(time_major)), dtype)


def _is_reserved(values: Tensor, shape: GradientShape) -> bool:
    """Return whether `values` begin a storage that can hold the gradient, in the same order."""
    needed = math.prod(shape.sizes) * shape.dtype.itemsize
    ordered = values.transpose(0, 1) if shape.time_major else values
    return bool(
        ordered.is_contiguous()
        and values.storage_offset() == 0
        and values.nbytes <= needed <= values.untyped_storage().nbytes()
    )


def _in_tiles(
    logits: Tensor, time_major: bool, frames: range, work: Callable[..., None], *arguments: Any
) -> None:
    """Call `work` on the tiles of `frames`, which count in memory's order."""
    if logits.numel() <= TILE:
        array = as_array(logits).swapaxes(0, int(time_major))
        if array.flags.c_contiguous:  # Then one tile serves, and needs no views.
            strides = array.shape[1] * array.shape[2], array.shape[2], 0
            return work(LogitTile(array.ravel(), strides, 0, frames.start, frames.stop), *arguments)
    ordered = (logits.transpose(0, 1) if time_major else logits).unsqueeze(2)
    return for_each_tile(ordered, lambda tile: work(tile, *arguments), frames)
