"""Dividing [B, T, U, V] logits into tiles of whole frames, and running them on threads."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from lattice.kernels.cpu import threads
from lattice.kernels.cpu.arrays import Array, flat
from lattice.kernels.cpu.jit import kernel
from lattice.kernels.cpu.picks import softmax
from lattice.kernels.cpu.simd import memory

_TILE = 2**18
"""The fewest logits in an item of work."""


class LogitTile(NamedTuple):
    """Some frames of logits, in float32 or float64, with each node contiguous."""

    logits: Array  # flat
    strides: tuple[int, int, int]  # by b, t and u
    origin: int  # where [0, 0, 0, 0] would be
    begin: int  # the first frame, as b * T + t
    end: int
    by_position: Array  # [U + LANES] float64 scratch
    scratch: Array  # see `softmax.Nodes`


def for_each_tile(logits: torch.Tensor, work: Callable[[LogitTile], None]) -> None:
    """Call `work` on every tile.

    Logits of a half type, or whose nodes are strided, are copied a tile at a time. Others are read
    in place.
    """
    size, steps, positions, classes = logits.shape
    logits = logits.detach()
    in_place = logits.dtype.itemsize > 2 and logits.stride(3) == 1
    # Threads block each other where their items share a huge page, so large items are better.
    share = min(logits.numel() // (4 * torch.get_num_threads()), 16 * _TILE) if in_place else 0
    frames = max(1, max(share, _TILE) // max(positions * classes, 1))
    run = size * steps if in_place else steps  # A copied tile stays within one sequence.
    ranges = [
        (begin, min(begin + frames, first + run))
        for first in range(0, size * steps, max(run, 1))
        for begin in range(first, first + run, frames)
    ]
    source = flat(logits) if in_place else None

    def tile(begin: int, end: int) -> LogitTile:
        data, origin = source, 0
        strides = logits.stride(0), logits.stride(1), logits.stride(2)
        if data is None:
            sequence, step = divmod(begin, steps)
            part = logits[sequence, step : step + end - begin]
            data = flat(part.to(torch.promote_types(part.dtype, torch.float32)).contiguous())
            strides, origin = (0, positions * classes, classes), -step * positions * classes
        by_position = np.empty(positions + softmax.LANES)
        scratch = np.zeros(positions * softmax.SHORT + softmax.LANES, data.dtype)
        return LogitTile(data, strides, origin, begin, end, by_position, scratch)

    def take(counter: Array) -> None:
        while (item := _ticket(counter)) < len(ranges):
            work(tile(*ranges[item]))

    threads.run_items(take, len(ranges), logits.numel() // 4)


@kernel
def _ticket(counter: Array) -> int:
    ticket: int = memory.take_ticket(counter)
    return ticket
