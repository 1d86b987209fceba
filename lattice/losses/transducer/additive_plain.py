"""The picks of `log_softmax(am[t] + lm[u])` in plain torch, from one product of exponentials."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from lattice._tensors import columns_at
from lattice.engine.operator import Gradients, operator

Tensor = torch.Tensor

_CHUNK = 2**20
"""The most logits that exist at once."""

LEAST_MASS = 1e-130
"""The smallest normaliser that is trusted. Its square cannot underflow in a second derivative."""


def joint_picks(
    am: Tensor, lm: Tensor, columns: Tensor, lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    """Return [B, T, U + 1, 2] float64 for the [B, U + 1, 2] `columns`. Padding holds anything.

    The normaliser is a float64 product of exponentials. Where that underflows, a node gets a
    softmax of its own. Finding those nodes would synchronise a GPU.
    """
    (_, frames, classes), positions = am.shape, lm.shape[1]
    t, u = torch.arange(frames, device=am.device), torch.arange(positions, device=am.device)
    is_frame, is_position = t < lengths[:, None], u <= target_lengths[:, None]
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
    am_picks = torch.unflatten(columns_at(am, columns.flatten(1)), 2, (positions, 2))
    picks = am_picks + lm.gather(2, columns)[:, None]
    mass = am_exp @ lm_exp.mT
    is_small = mass < LEAST_MASS
    is_lost = is_small & is_frame[:, :, None] & is_position[:, None] & (picks.amax(3) > -math.inf)
    picks = picks - mass.masked_fill(is_small, 1.0).log()[..., None]
    picks = torch.where(is_lost[..., None], _exact_picks(both, columns, is_lost), picks)
    return picks + (nan_if_bad[:, :frames, None] + nan_if_bad[:, None, frames:])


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
