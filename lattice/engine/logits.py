"""Sweeps over logits. For a back end without kernels for that, they are made of its picks."""

import math

import torch

from lattice._tensors import widened
from lattice.engine.backends import fusing_kernels, kernels
from lattice.engine.picks import unpick
from lattice.kernels.interface import LARGE_LOGIT, TOP_LOGIT, Normalised, Pick, Sweep

Tensor = torch.Tensor


def normalised(backend: str, sweep: Sweep, width: int, *, reserve: bool) -> Normalised:
    """Return what `FusingBackend.normalise` does, on any back end."""
    if (fusing := fusing_kernels(backend)) is not None and sweep.graphs.layout != "dense":
        return fusing.normalise(sweep, width, reserve)
    logits = sweep.scores
    picks = kernels(backend).pick(logits[:, None], _likeliest(logits, sweep.lengths))
    likeliest, normalisers = (each.squeeze(1) for each in picks)
    offsets = _offsets(normalisers)
    shifts = likeliest.masked_fill(likeliest == -math.inf, 0.0) + (offsets - normalisers[:, :, 0])
    scores = _less(logits, offsets)
    return Normalised(sweep._replace(scores=scores), shifts.nansum(1), normalisers)


def as_scores(logits: Tensor, normalisers: Tensor) -> Tensor:
    """Return [B, T, C]: all columns of the scores that `normalised` sweeps over."""
    return _less(logits, _offsets(normalisers))


def minus_softmax(
    backend: str, logits: Tensor, lengths: Tensor, normalisers: Tensor, factors: Tensor
) -> Tensor:
    """Return [B, T, C], differentiable: minus each frame's softmax, times its `factors` [B, T]."""
    pick, limit = _likeliest(logits, lengths), factors.new_full(factors.shape[:1], math.inf)
    grid = widened(logits)[:, None]
    return unpick(grid, factors[:, None], limit, normalisers[:, None], pick, backend).squeeze(1)


def _likeliest(logits: Tensor, lengths: Tensor) -> Pick:
    """Pick each frame's likeliest class. The frames pass as the positions of a grid's one frame."""
    columns = lengths.new_full((*logits.shape[:2], 1), TOP_LOGIT)
    last = lengths.clamp(min=0) - 1
    return Pick(columns, torch.ones_like(lengths), last, skew=False, normalise=True)


def _offsets(normalisers: Tensor) -> Tensor:
    """Return [B, T]: what leaves each frame's scores. That is NaN where its softmax is."""
    tops, masses = normalisers.unbind(2)
    return torch.where(tops.abs() > LARGE_LOGIT, tops, 0.0) + 0 * masses


def _less(logits: Tensor, offsets: Tensor) -> Tensor:
    wide = torch.promote_types(logits.dtype, torch.float32)
    return logits - offsets.to(wide)[:, :, None]
