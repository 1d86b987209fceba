"""A pick whose softmax leaves one class out, as an operator.

Taking that class out of a full softmax afterwards would lose every digit where it dominates. So the
kernels read the logits with that class masked. They get them a tile at a time, so that neither the
logits nor their gradient is ever copied whole.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lattice.engine.backends import backend_for, kernels
from lattice.engine.operator import Gradients, operator
from lattice.engine.picks import Picked
from lattice.kernels.interface import Pick

Tensor = torch.Tensor

_CPU_TILE, _GPU_TILE = 2**20, 2**26
"""The logits in a tile; on a CPU, for each thread."""


class Nodes(NamedTuple):
    """What to pick from [B, T, U, V] logits."""

    columns: Tensor  # [B, U, 1] a class of the softmax, or `NO_COLUMN`
    lengths: Tensor  # [B] as in `Pick`
    last_positions: Tensor  # [B] as in `Pick`
    apart: int  # the class that the softmax leaves out

    def pick(self, frames: slice = slice(0, None), positions: slice = slice(0, None)) -> Pick:
        """Return the pick of some of the nodes."""
        ends = self.lengths - frames.start, self.last_positions - positions.start
        return Pick(self.columns[:, positions], *ends, skew=False, normalise=True)


def pick_apart(logits: Tensor, nodes: Nodes, clamp: float = -1.0) -> Picked:
    """As `pick_log_probs`, but `log_probs` is [B, T, U, 2], and its padding holds anything.

    Each node has the logit of the class apart, and then its column's log-softmax among the others.
    """
    return _pick_apart(logits, nodes, clamp, backend_for(logits))


def _masked_tiles(logits: Tensor, apart: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield some frames and positions, and their logits with `-inf` for the class apart."""
    _, frames, positions, _ = logits.shape
    most = _CPU_TILE * torch.get_num_threads() if logits.is_cpu else _GPU_TILE
    longer = max(frames, positions)
    span = max(most * longer // max(logits.numel(), 1), 1)
    storage = None
    for begin in range(0, longer if logits.numel() else 0, span):
        some, every = slice(begin, begin + span), slice(0, None)
        t, u = (some, every) if frames > positions else (every, some)
        part = logits[:, t, u]
        storage = part.new_empty(part.numel()) if storage is None else storage
        tile = storage[: part.numel()].view(part.shape).copy_(part)
        tile[..., apart] = -math.inf
        yield t, u, tile


def _empty_picks(logits: Tensor, **_: object) -> Picked:
    pairs = *logits.shape[:3], 2
    shapes = pairs, logits.shape[:1], pairs
    return Picked(*(logits.new_empty(each, dtype=torch.float64) for each in shapes))


def _save(
    ctx: Any, result: Picked, logits: Tensor, nodes: Nodes, clamp: float, backend: str
) -> None:
    ctx.clamp, ctx.backend, ctx.apart = clamp, backend, nodes.apart
    ctx.mark_non_differentiable(result.normalisers)
    ctx.save_for_backward(logits, result.normalisers, *nodes[:-1])


def _backward(ctx: Any, by: Picked) -> Gradients:
    logits, normalisers, *tensors = ctx.saved_tensors
    nodes, limit = (
        Nodes._make([*tensors, ctx.apart]),
        normalisers.new_full(logits.shape[:1], math.inf),
    )
    limit = by.gate.abs() * ctx.clamp if 0 < ctx.clamp < math.inf else limit
    return {"logits": _unpick_apart(logits, by.log_probs, limit, normalisers, nodes, ctx.backend)}


@operator(_empty_picks, _backward, _save)
def _pick_apart(logits: Tensor, nodes: Nodes, clamp: float, backend: str) -> Picked:
    logits, result = logits.detach(), _empty_picks(logits)
    result.gate.zero_()
    for t, u, tile in _masked_tiles(logits, nodes.apart):
        log_probs, normalisers = kernels(backend).pick(tile, nodes.pick(t, u))
        result.log_probs[:, t, u, 0] = logits[:, t, u, nodes.apart]
        result.log_probs[:, t, u, 1] = log_probs
        result.normalisers[:, t, u] = normalisers
    return result


def _unset_like(logits: Tensor) -> Tensor:
    """On a CPU the memory is NumPy's, whose huge pages are several times cheaper to fill."""
    if not logits.is_cpu or logits.numel() < _CPU_TILE:
        return logits.new_empty(logits.shape)
    return torch.from_numpy(np.empty(logits.nbytes, np.uint8)).view(logits.dtype).view(logits.shape)


def _clipped(gradient: Tensor, limit: Tensor) -> Tensor:
    return gradient.clamp(-limit[:, None, None], limit[:, None, None])


def _save_unpick(
    ctx: Any,
    _: Tensor,
    logits: Tensor,
    gradient: Tensor,
    limit: Tensor,
    normalisers: Tensor,
    nodes: Nodes,
    backend: str,
) -> None:
    ctx.apart = nodes.apart
    ctx.save_for_backward(logits, gradient, limit, normalisers, *nodes[:-1])


def _unpick_backward(ctx: Any, by_result: Tensor) -> Gradients:
    """As for a plain pick, a second derivative is left to autograd, on the reference."""
    logits, gradient, limit, normalisers, *tensors = ctx.saved_tensors
    pick = Nodes._make([*tensors, ctx.apart]).pick()
    is_apart = torch.arange(logits.shape[3], device=logits.device) == ctx.apart

    def unpick(logits: Tensor, gradient: Tensor, limit: Tensor) -> Tensor:
        by_apart, by_column = gradient.unbind(3)
        masked = logits.masked_fill(is_apart, -math.inf)
        others = kernels("reference").unpick(masked, pick, normalisers, by_column, limit)
        return torch.where(is_apart, _clipped(by_apart, limit).to(logits.dtype)[..., None], others)

    by_logits, by_gradient, by_limit = torch.func.vjp(unpick, logits, gradient, limit)[1](by_result)
    return {"logits": by_logits, "gradient": by_gradient, "limit": by_limit}


@operator(lambda logits, **_: logits.new_empty(logits.shape), _unpick_backward, _save_unpick)
def _unpick_apart(
    logits: Tensor, gradient: Tensor, limit: Tensor, normalisers: Tensor, nodes: Nodes, backend: str
) -> Tensor:
    """Return the gradient by the logits, given the `gradient` by their picks, 0 in padding."""
    result, limit = _unset_like(logits), limit.detach()
    by_apart, by_column = gradient.detach().unbind(3)
    for t, u, tile in _masked_tiles(logits.detach(), nodes.apart):
        saved = normalisers[:, t, u].contiguous()
        part = kernels(backend).unpick(tile, nodes.pick(t, u), saved, by_column[:, t, u], limit)
        part[..., nodes.apart] = _clipped(by_apart[:, t, u], limit)
        result[:, t, u] = part
    return result
