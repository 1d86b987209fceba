"""The positions of each frame that a pruned transducer keeps (Kuang et al., Interspeech 2022)."""

from typing import Any

import torch
from torch.nn.functional import pad

from lattice._checks import Integers, flag, integers
from lattice._tensors import moved, rows_at, widened
from lattice._torch import assume, is_eager
from lattice.engine.launches import triton_kernels, uses_triton
from lattice.engine.operator import operator
from lattice.engine.validation import on_host
from lattice.errors import InputError
from lattice.losses.common.transcripts import Transcripts
from lattice.losses.transducer.checks import check_positions, read_joiner_inputs
from lattice.losses.transducer.grid import Grid

Tensor = torch.Tensor


def range_width(window: int, grid: Grid, lengths: Tensor, counts: Tensor) -> int:
    """Return R: the `window`, widened until each sequence has a path, but at most U + 1."""
    positions = grid.positions
    if window >= positions:
        return positions
    if not grid.skew:  # A constrained label also needs the blank of the next position.
        return max(window, 2 if grid.variant == "constrained" else 1)
    # A frame emits at most R - 1 labels. R is a shape, so lengths on a GPU synchronise it.
    if (lengths.is_cuda or counts.is_cuda) and is_eager(lengths, counts):
        lengths, counts = map(torch.from_numpy, on_host(lengths, counts))
    counts = moved(counts, lengths.device).clamp(0, positions - 1)
    needed = torch.where(lengths > 0, (counts - 1) // lengths.clamp(min=1) + 2, 1)
    width = int(pad(needed, (0, 1), value=window).max())
    assume(width >= window)
    assume(width <= positions)
    return width


def best_ranges(posteriors: Tensor, batch: Transcripts, grid: Grid, width: int) -> Tensor:
    """Return [B, T, R]: the ranges that hold most of the arcs' posteriors, and a whole path."""
    frames, positions, device = grid.frames, grid.positions, posteriors.device
    rise = width - 1 if grid.skew else 1
    if uses_triton(posteriors):
        sizes = frames, positions, grid.variant, grid.by_frame
        return _best_ranges(posteriors, batch.lengths, batch.target_lengths, *sizes, width, rise)
    t, u = torch.arange(frames, device=device), torch.arange(positions, device=device)
    flat, (blank, label) = posteriors.flatten(1), grid.places(t[:, None], u)
    blanks, labels = flat[:, blank].double(), flat[:, label]  # [B, T, positions]
    below = pad(blanks.cumsum(2), (1, 0))
    kept = below[:, :, (u + width).clamp(max=positions)] - below[:, :, :-1]
    kept = kept - pad(labels[:, :, :-1], (1, 0))
    first = kept.nan_to_num(0).masked_fill(u + width > positions, -2).argmax(2)

    last = (batch.target_lengths.clamp(0, positions - 1) - width + 1).clamp(min=0)
    first = torch.where(t >= batch.lengths[:, None] - 1, last[:, None], first)
    # From the end backwards: a range never falls, and rises no faster than a path can.
    reach = t * rise
    first = (first.flip(1).cummin(1).values - reach.flip(0)).cummax(1).values.flip(1) + reach
    return first.minimum(reach)[:, :, None] + torch.arange(width, device=device)


def _empty_ranges(lengths: Tensor, frames: int, width: int, **_: object) -> Tensor:
    return lengths.new_empty(lengths.shape[0], frames, width)


@operator(_empty_ranges)
def _best_ranges(
    posteriors: Tensor,
    lengths: Tensor,
    target_lengths: Tensor,
    frames: int,
    positions: int,
    variant: str,
    by_frame: bool,
    width: int,
    rise: int,
) -> Tensor:
    ranges, flat = _empty_ranges(lengths, frames, width), posteriors.contiguous()
    if ranges.numel() > 0:
        # A node's place is linear in t and u, so the blanks and the labels are each a view.
        grid: Any = Grid(frames, positions, variant, by_frame=by_frame)
        origins = grid.places(0, 0)
        strides = [flat[0].numel(), *(grid.places(*at)[0] - origins[0] for at in ((1, 0), (0, 1)))]
        blanks, labels = (
            flat.as_strided((len(flat), frames, positions), strides, flat.storage_offset() + each)
            for each in origins
        )
        triton_kernels("windows").choose(blanks, labels, lengths, target_lengths, rise, ranges)
    return ranges


def read_ranges(ranges: Integers, size: int, frames: int) -> Tensor:
    """Return [size, frames, R] int64, on its own device."""
    positions = integers(ranges, "ranges")
    if positions.dim() != 3 or positions.shape[:2] != (size, frames):
        raise InputError(
            f"ranges must have shape [{size}, {frames}, R], but has {list(positions.shape)}"
        )
    return positions


def gather_ranges(
    encoded: Tensor, predicted: Tensor, ranges: Integers, *, validate: bool = True
) -> tuple[Tensor, Tensor]:
    """Return a joiner's inputs at the nodes in `ranges`, [B, T, R, E] and [B, T, R, P].

    Args:
        encoded: [B, T, E]. Its result is a view, which repeats each frame R times.
        predicted: [B, U + 1, P]. E and P may each be several axes.
        ranges: [B, T, R], from `simple_rnnt_loss`. Negative entries are padding.
        validate: whether to check that the positions exist, which synchronises a GPU.

    >>> predicted = torch.tensor([[[10.0], [11.0], [12.0]]])
    >>> gather_ranges(torch.zeros(1, 2, 1), predicted, [[[0, 1], [1, 2]]])[1].flatten()
    tensor([10., 11., 11., 12.])
    """
    size, frames, positions = read_joiner_inputs(encoded, predicted)
    u = read_ranges(ranges, size, frames)
    u = moved(check_positions(u, positions) if flag(validate, "validate") else u, encoded.device)
    place = (
        u.clamp(0, positions - 1) + positions * torch.arange(size, device=u.device)[:, None, None]
    )
    # A position's gradient is a sum over many frames, too many for a half type.
    gathered = rows_at(widened(predicted).flatten(0, 1), place.flatten())
    return (
        encoded[:, :, None].expand(*u.shape, *encoded.shape[2:]),
        gathered.to(predicted.dtype).view(*u.shape, *predicted.shape[2:]),
    )
