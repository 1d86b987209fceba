"""The back end's `normalise` and `spread_less_softmax`.

A large gradient's memory is reserved in the forward pass. Until the backward pass, it holds the
posteriors and the scores of the columns in use, and the rest of its pages stay untouched. The
gradient is then written from its last frame to its first, over what it no longer needs.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from lattice.kernels.cpu.arrays import Array, empty, flat, packed
from lattice.kernels.cpu.launch import columns_in_use
from lattice.kernels.cpu.picks.frames import Frames, add_up_shifts, gradient_tile, normalise_tile
from lattice.kernels.cpu.picks.tiles import TILE, LogitTile, for_each_tile
from lattice.kernels.interface import GradientShape, Narrowed, Normalised, Sweep

Tensor = torch.Tensor

_WORTH_RESERVING = 2**18
"""The bytes of the smallest gradient whose memory is reserved."""

_SET_ASIDE = 2**13
"""How many posteriors are copied at a time, where the gradient would overwrite them too early."""

_ALL_COLUMNS = np.zeros((1, 0), np.int64)
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def normalise(sweep: Sweep, width: int, reserve: bool) -> Normalised:
    """See `FusingBackend.normalise`."""
    logits = sweep.scores
    size, steps, classes = logits.shape
    batch_stride, step_stride, _ = logits.stride()
    dtype, time_major = _DOUBLE if logits.itemsize > 4 else _SINGLE, batch_stride < step_stride
    shape, posteriors = (size, steps, -(-width // 8) * 8), None  # A sweep loads whole vectors.
    count, scores = size * steps * width, None
    if reserve and count * dtype.itemsize <= logits.nbytes >= _WORTH_RESERVING:
        shared = count + math.prod(shape) * (width < classes)
        room = np.empty(max(-(-logits.nbytes // dtype.itemsize), shared), dtype)
        room[:count] = 0
        strides = (width, size * width, 1) if time_major else (steps * width, width, 1)
        posteriors = torch.from_numpy(room).as_strided((size, steps, width), strides)
        if len(room) >= count + math.prod(shape):
            scores = room[count : count + math.prod(shape)].reshape(shape)
    scores = np.empty(shape, dtype) if scores is None else scores
    normalisers, shifts, lengths = np.empty((size, steps, 2)), np.empty(size), packed(sweep.lengths)
    frames = Frames(
        time_major=time_major,
        classes=classes,
        columns=_ALL_COLUMNS if width == classes else columns_in_use(sweep, width),
        normalisers=normalisers,
        narrow=scores.ravel(),
        batch_stride=steps * shape[2],
        step_stride=shape[2],
    )
    _in_tiles(
        logits, time_major, range(size * steps), lambda tile: normalise_tile(tile, frames, lengths)
    )
    add_up_shifts(normalisers, shifts)
    narrowed = Narrowed(classes, width, posteriors)
    sweep = sweep._replace(scores=torch.from_numpy(scores), narrowed=narrowed)
    return Normalised(sweep, torch.from_numpy(shifts), torch.from_numpy(normalisers))


def spread_less_softmax(
    logits: Tensor,
    normalisers: Tensor,
    values: Tensor,
    columns: Tensor,
    upstream: Tensor,
    shape: GradientShape,
    overwrite: bool,
) -> Tensor:
    """See `FusingBackend.spread_less_softmax`."""
    (size, steps, classes), dtype, time_major = shape
    ordered, scales = (steps, size, classes) if time_major else shape.sizes, packed(upstream)
    in_place = overwrite and _is_reserved(values, shape)
    if in_place:
        storage = torch.empty(0, dtype=dtype, device="cpu").set_(values.untyped_storage())
        result = storage[: logits.numel()].view(ordered)
    else:
        result = empty(ordered, dtype)
    frames = Frames(
        time_major=time_major,
        classes=classes,
        columns=packed(columns),
        normalisers=packed(normalisers),
        narrow=flat(values),
        batch_stride=values.stride(0),
        step_stride=values.stride(1),
    )

    def write(part: range, source: Frames, origin: int) -> None:
        def work(tile: LogitTile) -> None:
            own = slice(tile.begin * classes, tile.end * classes)
            if dtype.itemsize > 2:
                gradient_tile(tile, source, origin, scales, flat(result)[own])
                return
            gradient_tile(tile, source, origin, scales, tile.logits)  # That is the tile's own copy.
            with torch.inference_mode():  # Then any thread can write to any kind of tensor.
                result.view(-1)[own].copy_(torch.from_numpy(tile.logits))

        _in_tiles(logits, time_major, part, work)

    width, end = values.shape[2], size * steps
    if not in_place or width == classes:
        write(range(end), frames, 0)
        end = 0
    while end > 0:
        # The gradient of the frames from `begin` on lies past all posteriors that are still needed.
        begin = -(-end * width * values.itemsize // (classes * dtype.itemsize))
        if (end - begin) * width >= _SET_ASIDE:
            write(range(begin, end), frames, 0)
        else:
            begin = max(end - _SET_ASIDE // width - 1, 0)
            aside: Array = frames.narrow[begin * width : end * width].copy()
            write(range(begin, end), frames._replace(narrow=aside), -begin * width)
        end = begin
    return result.transpose(0, 1) if time_major else result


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
    logits: Tensor, time_major: bool, frames: range, work: Callable[[LogitTile], None]
) -> None:
    """Call `work` on the tiles of `frames`, which count in memory's order."""
    outer, inner, last = logits.stride()
    if time_major:
        outer, inner = inner, outer
    if logits.numel() <= TILE and last == 1 and logits.itemsize > 2:  # This takes no torch views.
        work(LogitTile(flat(logits), (outer, inner, 0), 0, frames.start, frames.stop))
    else:
        for_each_tile((logits.transpose(0, 1) if time_major else logits).unsqueeze(2), work, frames)
