"""A sweep over logits, made of the picks' log-softmax."""

import math

import torch
from torch import Tensor

from lattice.kernels.interface.sweeps import (
    LARGE_LOGIT,
    TOP_LOGIT,
    GradientShape,
    Normalised,
    Pick,
    Sweep,
    Upstream,
)
from lattice.kernels.reference.gradient import spread
from lattice.kernels.reference.picks import pick, unpick


def normalise(sweep: Sweep, width: int, reserve: bool) -> Normalised:
    logits = sweep.scores
    top, normalisers = (
        each.squeeze(1) for each in pick(logits[:, None], likeliest(logits, sweep.lengths))
    )
    shifts = top.masked_fill(top == -math.inf, 0.0) + (_offsets(normalisers) - normalisers[:, :, 0])
    return (sweep._replace(scores=as_scores(logits, normalisers)), shifts.nansum(1), normalisers)


def spread_less_softmax(
    logits: Tensor,
    normalisers: Tensor,
    values: Tensor,
    columns: Tensor | None,
    upstream: Upstream,
    shape: GradientShape,
    overwrite: bool,
) -> Tensor:
    factors = torch.where(values.sum(2) == 0, 0.0, upstream.whole()[:, None])
    frames = likeliest(
        logits, factors.new_full(factors.shape[:1], logits.shape[1], dtype=torch.int64)
    )
    softmax = unpick(logits.double()[:, None], frames, normalisers, factors[:, None], None)
    return shape.empty(values).copy_(
        spread(values, None, upstream, shape._replace(dtype=torch.float64)) + softmax[:, 0]
    )


def as_scores(logits: Tensor, normalisers: Tensor) -> Tensor:
    """Return [B, T, C], differentiable: all columns of the scores that `normalise` sweeps over."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    return logits - _offsets(normalisers).to(wide)[:, :, None]


def likeliest(logits: Tensor, lengths: Tensor) -> Pick:
    """Pick each frame's likeliest class. The frames pass as the positions of a grid's one frame."""
    columns = lengths.new_full((*logits.shape[:2], 1), TOP_LOGIT)
    last = lengths.clamp(min=0) - 1
    return Pick(columns, torch.ones_like(lengths), last, skew=False, normalise=True)


def _offsets(normalisers: Tensor) -> Tensor:
    """Return [B, T]: what leaves each frame's scores. That is NaN where its softmax is."""
    tops, masses = normalisers.unbind(2)
    return torch.where(tops.abs() > LARGE_LOGIT, tops, 0.0) + 0 * masses
