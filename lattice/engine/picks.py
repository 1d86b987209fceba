"""The fused log-softmax-and-pick as an operator. `Pick` says what it computes.

Its softmax may leave one class out, whose logit is then picked as it is. Taking that class out of a
full softmax afterwards would lose every digit where it dominates. So the kernels read the logits
with that class masked, a tile at a time, so that neither they nor their gradient is copied whole.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice._tensors import zeros_like
from lattice.engine.backends import kernels
from lattice.engine.call import backend_for
from lattice.engine.operators.operator import Gradients, operator
from lattice.kernels.interface.sweeps import Pick

_CPU_TILE, _GPU_TILE = 2**20, 2**26
"""The logits in a tile; on a CPU, for each thread."""


class _Picked(NamedTuple):
    log_probs: Tensor  # float64
    gate: Tensor | None  # [B] float64 zeros
    normalisers: Tensor  # [B, T, U, 2] each node's maximum and sum of exponentials


def pick_log_probs(
    logits: Tensor, pick: Pick, clamp: float = -1.0, apart: int = -1
) -> tuple[Tensor, Tensor | None]:
    """Return some log-probabilities of each node, laid out as `pick` says, and a gate.

    With `clamp > 0`, the gradient by a sequence's logits is clipped to `clamp` times its upstream
    gradient. The caller must then add the gate to each sequence's total: that changes no value, and
    tells the backward pass what the upstream gradient is.

    With a class `apart`, `pick` has one column and no skew. The result is then [B, T, U, 2]: that
    class's logit, and the column's log-softmax among the others. Its padding holds anything.
    """
    return _pick(logits, pick, clamp if clamp < math.inf else -1.0, apart, backend_for(logits))[:2]


def _empty(logits: Tensor, pick: Pick, clamp: float, apart: int, _: str) -> _Picked:
    normalisers = logits.new_empty(*logits.shape[:3], 2, dtype=torch.float64)
    log_probs = normalisers.new_empty(pick.picked_shape(logits) if apart < 0 else normalisers.shape)
    return _Picked(
        log_probs, log_probs.new_empty(logits.shape[0]) if clamp > 0 else None, normalisers
    )


def _save(ctx: Any, result: _Picked, logits: Tensor, pick: Pick, *options: Any) -> None:
    ctx.save_for_backward(logits, result.normalisers, *pick[:3])
    ctx.options = pick[3:], *options


def _backward(ctx: Any, by_log_probs: Tensor, by_gate: Any) -> Gradients:
    (logits, normalisers, *tensors), (flags, clamp, apart, backend) = ctx.saved_tensors, ctx.options
    limit = by_gate.abs() * clamp if clamp > 0 else None
    return (
        unpick(logits, by_log_probs, limit, normalisers, Pick(*tensors, *flags), apart, backend),
    )


@operator(_empty, _backward, _save, outputs=2)
def _pick(logits: Tensor, pick: Pick, clamp: float, apart: int, backend: str) -> _Picked:
    gate = logits.new_zeros(len(logits), dtype=torch.float64) if clamp > 0 else None
    if apart < 0:
        log_probs, normalisers = kernels(backend).pick(logits, pick)
        return _Picked(log_probs, gate, normalisers)
    log_probs, _, normalisers = _empty(logits, pick, clamp, apart, backend)
    log_probs[..., 0] = logits[..., apart]
    for t, u, tile, own in _masked_tiles(logits, pick, apart):
        log_probs[:, t, u, 1], normalisers[:, t, u] = kernels(backend).pick(tile, own)
    return _Picked(log_probs, gate, normalisers)


def _masked_tiles(
    logits: Tensor, pick: Pick, apart: int
) -> Iterator[tuple[slice, slice, Tensor, Pick]]:
    """Yield some frames and positions, their logits with the class apart masked, and a pick."""
    _, frames, positions, _ = logits.shape
    most = _CPU_TILE * torch.get_num_threads() if logits.is_cpu else _GPU_TILE
    longer = max(frames, positions)
    span = max(most * longer // max(logits.numel(), 1), 1)
    storage = None
    for begin in range(0, longer if logits.numel() else 0, span):
        some, every = slice(begin, begin + span), slice(0, None)
        t, u = (some, every) if frames > positions else (every, some)
        part = logits.detach()[:, t, u]
        storage = part.new_empty(part.numel()) if storage is None else storage
        tile = storage[: part.numel()].view(part.shape).copy_(part)
        tile[..., apart] = -math.inf
        ends = pick.lengths - t.start, pick.last_positions - u.start
        yield t, u, tile, Pick(pick.columns[:, u], *ends, skew=False, normalise=True)


def _clipped(gradient: Tensor, limit: Tensor | None) -> Tensor:
    return (
        gradient if limit is None else gradient.clamp(-limit[:, None, None], limit[:, None, None])
    )


def _save_unpick(ctx: Any, _: Tensor, *arguments: Any) -> None:
    *tensors, pick, ctx.apart, _backend = arguments
    ctx.save_for_backward(*tensors, *pick[:3])
    ctx.flags = pick[3:]


def _unpick_backward(ctx: Any, by_result: Tensor) -> Gradients:
    """A second derivative is rare enough to be left to autograd, on the reference's plain torch."""
    logits, gradient, limit, normalisers, *tensors = ctx.saved_tensors
    pick, plain = Pick(*tensors, *ctx.flags), kernels("reference")

    def plainly(logits: Tensor, gradient: Tensor, limit: Tensor | None = None) -> Tensor:
        if ctx.apart < 0:
            return plain.unpick(logits, pick, normalisers, gradient, limit)
        is_apart = torch.arange(logits.shape[3], device=logits.device) == ctx.apart
        by_apart, by_column = gradient.unbind(3)
        others = plain.unpick(
            logits.masked_fill(is_apart, -math.inf), pick, normalisers, by_column, limit
        )
        return torch.where(is_apart, _clipped(by_apart, limit).to(logits.dtype)[..., None], others)

    given = (logits, gradient) if limit is None else (logits, gradient, limit)
    return tuple(torch.func.vjp(plainly, *given)[1](by_result))


@operator(lambda logits, *_: logits.new_empty(logits.shape), _unpick_backward, _save_unpick)
def unpick(
    logits: Tensor,
    gradient: Tensor,
    limit: Tensor | None,
    normalisers: Tensor,
    pick: Pick,
    apart: int,
    backend: str,
) -> Tensor:
    """Return the gradient by the logits, given the `gradient` by their picks, 0 in padding."""
    if apart < 0:
        return kernels(backend).unpick(logits, pick, normalisers, gradient, limit)
    result, (by_apart, by_column) = zeros_like(logits), gradient.unbind(3)
    for t, u, tile, own in _masked_tiles(logits, pick, apart):
        saved = normalisers[:, t, u].contiguous()
        result[:, t, u] = kernels(backend).unpick(tile, own, saved, by_column[:, t, u], limit)
    result[..., apart] = _clipped(by_apart, limit)
    return result
