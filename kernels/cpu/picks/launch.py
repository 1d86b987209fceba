"""The back end's `pick` and `unpick`."""

from collections.abc import Callable

import numpy as np
import torch

from lattice.kernels.cpu.arrays import Array, flat, packed, zeros
from lattice.kernels.cpu.picks import softmax
from lattice.kernels.cpu.picks.kernels import PickArrays, pick_tile, unpick_tile
from lattice.kernels.cpu.picks.tiles import LogitTile, for_each_tile
from lattice.kernels.interface import Pick


def pick(logits: torch.Tensor, pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    """See `Backend.pick`."""
    picked = np.full(pick.picked_shape(logits), -np.inf)
    normalisers = np.zeros((*logits.shape[:3], 2))
    picks = _as_arrays(pick, logits, picked, normalisers)
    for_each_tile(logits, lambda tile: pick_tile(tile, picks()))
    return torch.from_numpy(picked), torch.from_numpy(normalisers)


def unpick(
    logits: torch.Tensor,
    pick: Pick,
    normalisers: torch.Tensor,
    gradient: torch.Tensor,
    limit: torch.Tensor,
) -> torch.Tensor:
    """See `Backend.unpick`."""
    result = zeros(logits.shape, logits.dtype)
    picks = _as_arrays(pick, logits, packed(gradient), packed(normalisers))
    frames, limits = result.flatten(0, 1), packed(limit)
    tiny = torch.finfo(torch.promote_types(result.dtype, torch.float32)).tiny

    def work(tile: LogitTile) -> None:
        part = frames[tile.begin : tile.end]
        wide = part if part.dtype.itemsize > 2 else torch.zeros(part.shape, dtype=torch.float32)
        unpick_tile(tile, picks(), limits, tiny, flat(wide))
        if wide is not part:
            # In this mode, any thread can write to both normal and inference tensors.
            with torch.inference_mode():
                part.copy_(wide)

    for_each_tile(logits, work)
    return result


def _as_arrays(
    pick: Pick, logits: torch.Tensor, picked: Array, normalisers: Array
) -> Callable[[], PickArrays]:
    """Return the source of each tile's arrays, which differ only in their scratch."""
    columns, lengths, last_positions = map(
        packed, (pick.columns, pick.lengths, pick.last_positions)
    )
    _, _, positions, classes = logits.shape
    dtype = np.float64 if logits.itemsize > 4 else np.float32
    return lambda: PickArrays(
        columns=columns,
        each=(0,) * columns.shape[2],
        lengths=lengths,
        last_positions=last_positions,
        skew=int(pick.skew),
        normalise=pick.normalise,
        classes=classes,
        picked=picked,
        normalisers=normalisers,
        by_position=np.empty(positions + softmax.LANES),
        scratch=np.zeros(positions * softmax.SHORT + softmax.LANES, dtype),
    )
