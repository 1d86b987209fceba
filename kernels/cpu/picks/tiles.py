"""Dividing [B, T, U, V] logits into tiles of whole frames, and running them on threads."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lattice.kernels.cpu import threads
from lattice.kernels.cpu.arrays import STORED_AS, Array, as_array, as_tensor, borrowed, flat
from lattice.kernels.cpu.jit import kernel
from lattice.kernels.cpu.simd import memory

TILE = 2**18
"""The fewest logits in an item of work."""


class LogitTile(NamedTuple):
    """Some frames of logits, with each node contiguous."""

    logits: Array  # flat
    strides: tuple[int, int, int]  # by b, t and u
    origin: int  # where [0, 0, 0, 0] would be
    begin: int  # the first frame, as b * T + t
    end: int


def for_each_tile(
    logits: torch.Tensor, work: Callable[[LogitTile], None], frames: range | None = None
) -> None:
    """Call `work` on every tile of `frames`, which are all by default.

    Logits whose nodes are strided are copied a tile at a time. Others are read in place.
    """
    size, steps, positions, classes = logits.shape
    frames, frame_size = range(size * steps) if frames is None else frames, positions * classes
    if logits.numel() <= TILE and logits.is_contiguous():
        data, strides = as_array(logits).ravel(), (steps * frame_size, frame_size, classes)
        return work(LogitTile(data, strides, 0, frames.start, frames.stop))
    count = len(frames) * frame_size
    source = flat(logits) if logits.stride(3) == 1 else None
    if source is None:  # The copy is a small share of the logits' own memory.
        most = min(max(logits.numel() // 64, TILE // 4), TILE)
    else:  # Threads block each other where their items share a huge page, so items are large.
        most = min(max(count // (4 * torch.get_num_threads()), TILE), 16 * TILE)
    begins = frames[:: max(1, most // max(frame_size, 1))]

    def run(begin: int) -> None:
        end = min(begin + begins.step, frames.stop)
        if source is None:
            data, origin = _copied(logits, begin, end), -begin * frame_size
            strides = steps * frame_size, frame_size, classes
        else:
            batch_stride, step_stride, position_stride, _ = logits.stride()
            data, origin, strides = source, 0, (batch_stride, step_stride, position_stride)
        work(LogitTile(data, strides, origin, begin, end))

    def take(counter: Array) -> None:
        while (item := _ticket(counter)) < len(begins):
            run(begins[item])

    return threads.run_items(take, len(begins), count // 4)


def _copied(logits: torch.Tensor, begin: int, end: int) -> Array:
    """Return a flat copy of some frames, in `borrowed` memory."""
    logits, steps = logits.detach(), logits.shape[1]
    if logits.stride(0) == steps * logits.stride(1):
        part = logits.flatten(0, 1)[begin:end]
    else:
        frame = torch.arange(begin, end, device="cpu")
        part = logits[frame // steps, frame % steps]
    copy = borrowed(part.numel(), STORED_AS[part.dtype])
    as_tensor(copy, part.dtype).view(part.shape).copy_(part)
    return copy


@kernel
def _ticket(counter: Array) -> int:
    ticket: int = memory.take_ticket(counter)
    return ticket
