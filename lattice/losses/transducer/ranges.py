"""The positions of each frame that a pruned transducer keeps (Kuang et al., Interspeech 2022)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._checks import Integers, flag, integers
from lattice._tensors import moved, rows_of_each, widened
from lattice._torch import assume, is_eager, is_readable
from lattice.engine.validation import on_host
from lattice.errors import InputError
from lattice.losses.transducer.checks import check_positions, read_joiner_inputs
from lattice.losses.transducer.grid import Grid


def range_width(
    window: int, grid: Grid, lengths: Tensor, counts: Tensor, widen: bool = True
) -> int:
    """Return R: the `window`, widened until each sequence has a path, but at most U + 1.

    R is a shape, so lengths on a GPU synchronise it. Without `widen`, they are not read.
    """
    positions = grid.positions
    if window >= positions:
        return positions
    if not grid.skew:  # A constrained label also needs the blank of the next position.
        return max(window, 2 if grid.variant == "constrained" else 1)
    # A frame emits at most R - 1 labels.
    if not widen:
        return max(window, 2)
    if (lengths.is_cuda or counts.is_cuda) and is_eager(lengths, counts):
        lengths, counts = on_host(lengths, counts)
    if is_readable(lengths) and is_readable(counts):
        pairs = zip(lengths.tolist(), counts.tolist(), strict=True)
        return max(
            [window]
            + [(min(count, positions - 1) - 1) // each + 2 for each, count in pairs if each > 0]
        )
    counts = moved(counts, lengths.device).clamp(0, positions - 1)
    needed = torch.where(lengths > 0, (counts - 1) // lengths.clamp(min=1) + 2, 1)
    width = int(pad(needed, (0, 1), value=window).max())
    assume(width >= window)
    assume(width <= positions)
    return width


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
    place = u.clamp(0, positions - 1)
    # A position's gradient is a sum over many frames, too many for a half type.
    gathered = rows_of_each(widened(predicted), place)
    return (
        encoded[:, :, None].expand(*u.shape, *encoded.shape[2:]),
        gathered.to(predicted.dtype),
    )
