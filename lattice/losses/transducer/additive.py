"""The log-probabilities of the joiner `am[t] + lm[u]`, without its [B, T, U + 1, V] logits."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from lattice.engine.operator import Gradients, operator
from lattice.losses.common.transcripts import Transcripts

Tensor = torch.Tensor

_CHUNK = 2**20
"""The most logits that exist at once."""

_LEAST_MASS = {True: 1e-130, False: 1e-290}
"""The smallest normaliser that is trusted, by whether nodes below it get a softmax of their own.

If they do, the bound is high enough that its square cannot underflow in a second derivative. If
they become NaN instead, it is as low as float64's precision allows.
"""


class Shares(NamedTuple):
    """How much of an arc's score comes from `lm` alone, and from `am` alone."""

    lm: float
    am: float

    @property
    def joint(self) -> float:
        return 1 - (self.lm + self.am)


def additive_log_probs(
    am: Tensor,
    lm: Tensor,
    columns: Tensor,
    batch: Transcripts,
    shares: Shares,
    may_synchronise: bool,
) -> Tensor:
    """Return [B, T, U + 1, 2] float64 for the [B, U + 1, 2] `columns`. Padding holds anything.

    The normaliser is a float64 product of exponentials. Where that underflows, a node gets a
    softmax of its own. Finding those nodes synchronises a GPU, so without
    `may_synchronise` they are NaN.
    """
    (_, frames, classes), positions = am.shape, lm.shape[1]
    t, u = torch.arange(frames, device=am.device), torch.arange(positions, device=am.device)
    is_frame, is_position = t < batch.lengths[:, None], u <= batch.target_lengths[:, None]
    both = torch.cat([am.double(), lm.double()], dim=1)
    is_real, top = torch.cat([is_frame, is_position], dim=1)[..., None], both.detach().amax(2, True)
    # NaN and +inf count in the value, but stay out of the arithmetic's gradient.
    is_clean = is_real & (top < math.inf)
    nan_if_bad = torch.where(is_real & ~is_clean, math.nan, torch.zeros_like(top))
    both = torch.where(is_clean, both, 0.0)
    shifted = both - torch.where(is_clean & (top > -math.inf), top, 0.0)
    am_exp, lm_exp = shifted.exp().split([frames, positions], dim=1)
    am, lm = shifted.split([frames, positions], dim=1)

    columns = columns.clamp(0, classes - 1)
    lm_picks = lm.gather(2, columns)
    am_picks = am.gather(2, columns.flatten(1)[:, None].expand(-1, frames, -1))
    am_picks = torch.unflatten(am_picks, 2, (positions, 2))
    picks = am_picks + lm_picks[:, None]
    mass = am_exp @ lm_exp.mT
    is_fixed = may_synchronise or not am.is_cuda
    is_small = mass < _LEAST_MASS[is_fixed]
    is_lost = is_small & is_frame[:, :, None] & is_position[:, None] & (picks.amax(3) > -math.inf)
    exact = _exact_picks(both, columns, is_lost) if is_fixed else math.nan
    picks = picks - mass.masked_fill(is_small, 1.0).log()[..., None]
    picks = torch.where(is_lost[..., None], exact, picks)
    if shares.joint < 1:
        picks = picks.masked_fill(picks == -math.inf, 0.0) if shares.joint == 0 else picks
        picks = shares.joint * picks
    if shares.lm > 0 or shares.am > 0:
        # A row's mass is below 1 only if it is all -inf.
        lm_normaliser = lm_exp.sum(2, keepdim=True).clamp(min=0.5).log()
    if shares.lm > 0:
        picks = picks + shares.lm * (lm_picks - lm_normaliser)[:, None]
    if shares.am > 0:
        # q is left as a sum, since the softmax cancels the number of rows.
        rows = torch.where(is_clean[:, frames:], lm - lm_normaliser, -math.inf).flatten(0, 1)
        log_q = _log_sum(pad(rows, (0, 0, 0, 1), value=-math.inf), 0, empty=-math.inf)
        # A sequence with a NaN must not pass its gradient on to the others through q.
        nan_if_any = nan_if_bad.sum(1, keepdim=True)
        log_q = torch.where(nan_if_any.isnan(), 0.0, log_q)  # [B, 1, V]
        q_picks = log_q.expand(-1, positions, -1).gather(2, columns)[:, None]
        am_normaliser = _log_sum(am + log_q, 2, empty=0.0)[..., None]
        picks = picks + shares.am * (am_picks + q_picks - am_normaliser) + nan_if_any[..., None]
    return picks + (nan_if_bad[:, :frames, None] + nan_if_bad[:, None, frames:])


def _log_sum(logs: Tensor, axis: int, empty: float) -> Tensor:
    """Return `logsumexp`, keeping the axis. Where all are `-inf` it is `empty`, with gradient 0."""
    is_empty = logs.detach().amax(axis, keepdim=True) == -math.inf
    return logs.masked_fill(is_empty, 0.0).logsumexp(axis, True).masked_fill(is_empty, empty)


def _lost_nodes(both: Tensor, is_lost: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Yield b, t, u and the [N, V] log-probabilities of a few of the nodes that underflowed.

    `both` is `am` and then `lm`, joined along their second axis.
    """
    for nodes in is_lost.nonzero().split(max(_CHUNK // both.shape[2], 1)):
        b, t, u = nodes.unbind(1)
        yield b, t, u, (both[b, t] + both[b, is_lost.shape[1] + u]).log_softmax(1)


def _save(
    ctx: Any, _: Tensor, both: Tensor, columns: Tensor, is_lost: Tensor, **__: object
) -> None:
    ctx.save_for_backward(both, columns, is_lost)


def _backward(ctx: Any, gradient: Tensor) -> Gradients:
    both, columns, is_lost = ctx.saved_tensors
    return {"both": _exact_gradient(both, columns, is_lost, gradient)}


def _no_second_derivative(ctx: Any, _: Tensor) -> Gradients:
    *_inputs, is_lost = ctx.saved_tensors
    if is_lost.any():
        raise NotImplementedError(
            "lattice has no second derivative where am and lm peak 300 nats apart or more"
        )
    return {}


@operator(lambda both, columns, is_lost: both.new_empty(*is_lost.shape, 2), _backward, _save)
def _exact_picks(both: Tensor, columns: Tensor, is_lost: Tensor) -> Tensor:
    picks = both.new_zeros(*is_lost.shape, 2)
    for b, t, u, log_probs in _lost_nodes(both.detach(), is_lost):
        picks[b, t, u] = log_probs.gather(1, columns[b, u])
    return picks


@operator(lambda both, **_: both.new_empty(both.shape), _no_second_derivative, _save)
def _exact_gradient(both: Tensor, columns: Tensor, is_lost: Tensor, gradient: Tensor) -> Tensor:
    result = both.new_zeros(both.shape)
    for b, t, u, log_probs in _lost_nodes(both.detach(), is_lost):
        by_pick = gradient.detach()[b, t, u]
        by_logit = log_probs.exp() * -by_pick.sum(1, keepdim=True)
        by_logit.scatter_add_(1, columns[b, u], by_pick)
        for index in t, is_lost.shape[1] + u:
            result.flatten(0, 1).index_add_(0, b * both.shape[1] + index, by_logit)
    return result
