"""The log-probabilities of the joiner `am[t] + lm[u]`, without its [B, T, U + 1, V] logits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lattice._tensors import constant, widened
from lattice.engine.picks import pick_log_probs
from lattice.engine.sums import pick_sums
from lattice.engine.transcripts import Transcripts
from lattice.kernels.interface.sweeps import Pick


class Shares(NamedTuple):
    """How much of an arc's score comes from `lm` alone, and from `am` alone."""

    lm: float
    am: float
    with_padding: bool = False  # whether the prior of `am` alone counts padded rows, as k2's does

    @property
    def joint(self) -> float:
        return 1 - (self.lm + self.am)


def additive_log_probs(
    am: Tensor, lm: Tensor, columns: Tensor, batch: Transcripts, shares: Shares, skew: bool
) -> Tensor:
    """Return what a `Pick` of the [B, U + 1, 2] `columns` would, from the logits."""
    if shares.joint < 1:  # The parts of a gradient must not be added up in a half type.
        lm = lm.double() if am.dtype == torch.float64 else widened(lm)
        am = widened(am) if shares.am > 0 else am
    pairs = pick_sums(am, lm, columns, batch)
    if shares.joint < 1:
        pairs = pairs.masked_fill(pairs == -math.inf, 0.0) if shares.joint == 0 else pairs
        pairs = shares.joint * pairs
    if shares.am > 0:
        pairs = pairs.add(_am_alone(am, lm, columns, batch, shares.with_padding), alpha=shares.am)
    both = constant((0, 1), torch.int64, am.device).expand_as(columns)
    picks, _ = pick_log_probs(pairs, Pick(both, batch.lengths, batch.target_lengths, skew, False))
    if shares.lm == 0:
        return picks
    pick = Pick(columns, batch.lengths, batch.target_lengths, skew=False, normalise=True)
    return picks.add(pick_log_probs(lm[:, None], pick)[0], alpha=shares.lm)


def _am_alone(
    am: Tensor, lm: Tensor, columns: Tensor, batch: Transcripts, with_padding: bool
) -> Tensor:
    """Return [B, T, U + 1, 2] of `log_softmax(am + log(q))`. q is the batch's mean of `lm`."""
    t, u = (torch.arange(each.shape[1], device=am.device) for each in (am, lm))
    am_top = am.detach().amax(2).masked_fill(t >= batch.lengths[:, None], -math.inf)
    every_top = lm.detach().amax(2)
    lm_top = every_top.masked_fill(u > batch.target_lengths[:, None], -math.inf)
    # A row whose maximum is not finite counts for nothing.
    is_void = ~((every_top if with_padding else lm_top).abs() < math.inf)[:, :, None]
    rows = (
        lm.masked_fill(is_void, 0.0).log_softmax(2, torch.float64).masked_fill(is_void, -math.inf)
    )
    # q is left as a sum, since the softmax cancels the number of rows.
    is_unseen = (rows == -math.inf).all((0, 1))
    log_q = rows.masked_fill(is_unseen, 0.0).logsumexp((0, 1)).masked_fill(is_unseen, -math.inf)
    # A sequence with a NaN must not pass its gradient on to the others through q.
    is_sound = (torch.cat([am_top, lm_top], 1) < math.inf).all(1)[:, None, None]
    return pick_sums(am, log_q.where(is_sound, 0.0).expand(lm.shape), columns, batch)
