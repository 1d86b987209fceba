"""Choosing a window of positions for each frame of a grid, from the posteriors of its arcs."""

from typing import Any

import torch

import triton.language as tl
from lattice.kernels.interface.jobs import Transcripts
from lattice.kernels.triton.jit import INFINITY, helper, kernel, launch

_BLOCK = tl.constexpr(128)


def windows(
    stays: torch.Tensor, leaves: torch.Tensor, batch: Transcripts, width: int, rise: int
) -> torch.Tensor:
    (size, frames, positions), (lengths, _, last_positions) = stays.shape, batch
    windows = lengths.new_empty(size, frames, width)
    firsts = windows.new_empty(size, frames)
    common: dict[str, Any] = {"threads": _BLOCK.value, "firsts": firsts}
    common |= {"frames": frames, "positions": positions, "width": width}
    strides = dict(zip(("batch_stride", "frame_stride", "stride"), stays.stride(), strict=True))
    launch(best_windows, size * frames, dict(stays=stays, leaves=leaves, **strides, **common))
    given = dict(
        lengths=lengths.contiguous(),
        last_positions=last_positions.contiguous(),
        rise=rise,
        windows=windows,
        **common,
    )
    launch(connect_windows, size, given)
    return windows


@kernel
def best_windows(
    stays: tl.tensor,
    leaves: tl.tensor,
    batch_stride: tl.int64,
    frame_stride: tl.int64,
    stride: tl.int64,
    frames: tl.int64,
    positions: tl.int64,
    width: tl.int64,
    firsts: tl.tensor,  # [B, T]: gets the first position of each frame's best window
) -> None:
    """A window is worth the arcs that stay in it, less the one that enters it from below."""
    program = tl.program_id(0).to(tl.int64)
    row = program // frames * batch_stride + program % frames * frame_stride
    best, chosen = tl.full((_BLOCK,), -INFINITY, tl.float64), tl.zeros((_BLOCK,), tl.int64)
    begin = program * 0
    while begin <= positions - width:
        first = begin + tl.arange(0, _BLOCK)
        fits = first <= positions - width
        at, kept = program * 0, tl.zeros((_BLOCK,), tl.float64)
        while at < width:
            kept += tl.load(stays + row + (first + at) * stride, fits, 0)
            at += 1
        kept -= tl.load(leaves + row + (first - 1) * stride, fits & (first > 0), 0)
        is_better = fits & (kept > best)
        best, chosen = tl.where(is_better, kept, best), tl.where(is_better, first, chosen)
        begin += _BLOCK
    tl.store(firsts + program, tl.min(tl.where(best == tl.max(best, 0), chosen, positions), 0))


@helper
def _lower(a: tl.tensor, b: tl.tensor) -> Any:
    return tl.minimum(a, b)


@kernel
def connect_windows(
    firsts: tl.tensor,  # [B, T]
    lengths: tl.tensor,
    last_positions: tl.tensor,
    frames: tl.int64,
    positions: tl.int64,
    width: tl.int64,
    rise: tl.int64,
    windows: tl.tensor,  # [B, T, R]
) -> None:
    """From the end backwards: a window never falls, and rises no faster than a path can."""
    sequence = tl.program_id(0).to(tl.int64)
    last = tl.maximum(tl.minimum(tl.load(last_positions + sequence), positions - 1), 0)
    last, length = tl.maximum(last - width + 1, 0), tl.load(lengths + sequence)
    # What the later frames allow: the lowest of their windows, and the least of their slack.
    end, lowest, least_slack = frames, positions, frames * rise
    while end > 0:
        t = end - 1 - tl.arange(0, _BLOCK)
        first = tl.load(firsts + sequence * frames + t, t >= 0, 0)
        first = tl.where(t + 1 >= length, last, first)
        first = tl.minimum(tl.associative_scan(first, 0, _lower), lowest)
        slack = tl.minimum(tl.associative_scan(t * rise - first, 0, _lower), least_slack)
        lowest, least_slack = tl.min(first, 0), tl.min(slack, 0)
        at, first = width * 0, t * rise - tl.maximum(slack, 0)
        while at < width:
            tl.store(windows + (sequence * frames + t) * width + at, first + at, t >= 0)
            at += 1
        end -= _BLOCK
