"""The back end's `pick` and `unpick`."""

import numpy as np
import torch

from lattice.kernels.cpu.arrays import STORED_AS, Array, as_tensor, filled, packed
from lattice.kernels.cpu.picks import short
from lattice.kernels.cpu.picks.kernels import PickArrays, pick_tile, unpick_tile
from lattice.kernels.cpu.picks.tiles import LogitTile, for_each_tile
from lattice.kernels.interface.sweeps import Pick

_TINY = torch.finfo(torch.float32).tiny, torch.finfo(torch.float64).tiny

_NO_WINDOWS = np.zeros((0, 0), np.int64)


def pick(logits: torch.Tensor, pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    (size, frames, positions, classes), picked = logits.shape, np.empty(pick.picked_shape(logits))
    picked.fill(-np.inf)
    normalisers = np.zeros((size, frames, positions, 2))
    picks = _as_arrays(pick, classes, picked, normalisers)
    kernel = pick_tile[logits.dtype, len(picks.each)]
    for_each_tile(logits, lambda tile: kernel(tile, picks, np.zeros(positions + 8)))
    return torch.from_numpy(picked), torch.from_numpy(normalisers)


def unpick(
    logits: torch.Tensor,
    pick: Pick,
    normalisers: torch.Tensor,
    gradient: torch.Tensor,
    limit: torch.Tensor | None,
) -> torch.Tensor:
    shape, dtype = logits.shape, logits.dtype
    result = np.zeros((shape[0] * shape[1], shape[2] * shape[3]), STORED_AS[dtype])
    picks = _as_arrays(pick, shape[3], packed(gradient), packed(normalisers))
    limits = filled(shape[0], np.inf, np.float64) if limit is None else packed(limit)
    kernel, tiny = unpick_tile[dtype, len(picks.each)], _TINY[dtype.itemsize > 4]

    def work(tile: LogitTile) -> None:
        part = result[tile.begin : tile.end].ravel()
        kernel(tile, picks, limits, tiny, np.empty(2 * len(picks.each) * short.SPAN), part)

    for_each_tile(logits, work)
    return as_tensor(result.reshape(shape), dtype)


def _as_arrays(pick: Pick, classes: int, picked: Array, normalisers: Array) -> PickArrays:
    columns, ends = packed(pick.columns), (packed(pick.lengths), packed(pick.last_positions))
    firsts = _NO_WINDOWS if pick.firsts is None else packed(pick.firsts)
    each, how = (0,) * columns.shape[2], (int(pick.skew), pick.normalise, pick[5:7])
    return PickArrays._make([columns, each, *ends, firsts, *how, classes, picked, normalisers])
