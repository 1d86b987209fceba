"""The log-probabilities of the joiner `am[t] + lm[u]`, without its [B, T, U + 1, V] logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._tensors import columns_at, widened
from lattice.engine.picks import pick_log_probs
from lattice.engine.sums import pick_sums
from lattice.engine.transcripts import Transcripts
from lattice.kernels.interface.sweeps import Pick


class Shares(NamedTuple):
    """How much of an arc's score comes from `lm` alone, and from `am` alone."""

    lm: float
    am: float

    @property
    def joint(self) -> float:
        return 1 - (self.lm + self.am)


def additive_log_probs(
    am: Tensor, lm: Tensor, columns: Tensor, batch: Transcripts, shares: Shares
) -> Tensor:
    """Return [B, T, U + 1, 2] float64 for the [B, U + 1, 2] `columns`. Padding holds anything."""
    if shares.joint < 1:  # The parts of a gradient must not be added up in a half type.
        lm = lm.double() if am.dtype == torch.float64 else widened(lm)
        am = widened(am) if shares.am > 0 else am
    picks = pick_sums(am, lm, columns, batch)
    if shares.joint < 1:
        picks = picks.masked_fill(picks == -math.inf, 0.0) if shares.joint == 0 else picks
        picks = shares.joint * picks
    if shares.lm > 0:
        pick = Pick(columns, batch.lengths, batch.target_lengths, skew=False, normalise=True)
        alone, _ = pick_log_probs(lm[:, None], pick)
        picks = picks.add(torch.unflatten(alone, 2, (2, lm.shape[1])).mT, alpha=shares.lm)
    if shares.am > 0:
        picks = picks.add(_am_alone(am, lm, columns, batch), alpha=shares.am)
    return picks


def _am_alone(am: Tensor, lm: Tensor, columns: Tensor, batch: Transcripts) -> Tensor:
    """Return the picks of `log_softmax(am + log(q))`, where q is the batch's mean of `lm`."""
    t, u = (torch.arange(each.shape[1], device=am.device)[:, None] for each in (am, lm))
    is_frame = t < batch.lengths[:, None, None]
    is_position = u <= batch.target_lengths[:, None, None]
    # q is left as a sum, since the softmax cancels the number of rows.
    rows = pad(_log_softmax(lm.double(), is_position).flatten(0, 1), (0, 0, 0, 1), value=-math.inf)
    is_unseen = rows.detach().amax(0) == -math.inf
    log_q = rows.masked_fill(is_unseen, 0.0).logsumexp(0).masked_fill(is_unseen, -math.inf)
    # A sequence with a NaN must not pass its gradient on to the others through q.
    is_bad = _has_nan(am, is_frame) | _has_nan(lm, is_position)
    log_probs = _log_softmax(am.double() + torch.where(is_bad, 0.0, log_q), is_frame)
    picks = columns_at(log_probs, columns.flatten(1).clamp(0, am.shape[2] - 1))
    picks = picks + torch.where(is_bad, math.nan, 0.0)
    return torch.unflatten(picks, 2, (lm.shape[1], 2))


def _log_softmax(rows: Tensor, is_real: Tensor) -> Tensor:
    """A row that is padding, or whose maximum is not finite, gives `-inf` and gets gradient 0."""
    is_sound = is_real & rows.detach().amax(2, keepdim=True).isfinite()
    return torch.where(is_sound, torch.where(is_sound, rows, 0.0).log_softmax(2), -math.inf)


def _has_nan(rows: Tensor, is_real: Tensor) -> Tensor:
    """Return [B, 1, 1]: whether a real row has NaN or `+inf`."""
    return (is_real & ~(rows.detach().amax(2, keepdim=True) < math.inf)).any(1, keepdim=True)
