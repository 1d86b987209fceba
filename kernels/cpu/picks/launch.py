"""The back end's `pick` and `unpick`."""

import numpy as np
import torch

from lattice.kernels.cpu.arrays import Array, flat, packed, zeros
from lattice.kernels.cpu.picks import short
from lattice.kernels.cpu.picks.kernels import PickArrays, pick_tile, unpick_tile
from lattice.kernels.cpu.picks.tiles import LogitTile, for_each_tile
from lattice.kernels.interface import Pick


def pick(logits: torch.Tensor, pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    """See `Backend.pick`."""
    picked = np.full(pick.picked_shape(logits), -np.inf)
    normalisers = np.zeros((*logits.shape[:3], 2))
    picks = _as_arrays(pick, logits.shape[3], picked, normalisers)
    for_each_tile(logits, lambda tile: pick_tile(tile, picks, np.zeros(logits.shape[2] + 8)))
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
    picks = _as_arrays(pick, logits.shape[3], packed(gradient), packed(normalisers))
    frames, limits = result.flatten(0, 1), packed(limit)
    tiny = torch.finfo(torch.promote_types(result.dtype, torch.float32)).tiny

    def work(tile: LogitTile) -> None:
        part = frames[tile.begin : tile.end]
        wide = part if part.dtype.itemsize > 2 else torch.zeros(part.shape, dtype=torch.float32)
        scratch = np.empty(2 * len(picks.each) * short.SPAN)
        unpick_tile(tile, picks, limits, tiny, scratch, flat(wide))
        if wide is not part:
            # In this mode, any thread can write to both normal and inference tensors.
            with torch.inference_mode():
                part.copy_(wide)

    for_each_tile(logits, work)
    return result


def _as_arrays(pick: Pick, classes: int, picked: Array, normalisers: Array) -> PickArrays:
    return PickArrays(
        columns=packed(pick.columns),
        each=(0,) * pick.columns.shape[2],
        lengths=packed(pick.lengths),
        last_positions=packed(pick.last_positions),
        skew=int(pick.skew),
        normalise=pick.normalise,
        classes=classes,
        picked=picked,
        normalisers=normalisers,
    )
