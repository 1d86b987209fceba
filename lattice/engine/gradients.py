"""From what a sweep found for each sequence to the gradients of its arguments."""

from typing import Any

import torch

from lattice.engine.backends import kernels
from lattice.engine.checkpoints import chosen_budget
from lattice.engine.jobs import Setting
from lattice.engine.library import is_plain, operator
from lattice.graphs.constants import has_modes
from lattice.graphs.handles import owner_of
from lattice.kernels.interface import empty_gradient

Tensor = torch.Tensor

_WORTH_OVERWRITING = 2**18

# This is private to torch. Where it is missing, every graph counts as retained.
_keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)


def remember_sweep(
    ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...], setting: Setting, counts: bool
) -> None:
    """Keep what `gradients` needs, and what it takes to sweep again for a second derivative."""
    scores, learned = inputs[:2]
    ctx.save_for_backward(scores, learned, *output[1:])
    ctx.counts = counts
    ctx.time_major = bool(scores.stride(0) < scores.stride(1))
    ctx.setting, ctx.learned_rows = setting, 0 if learned is None else learned.shape[0]
    ctx.budget = chosen_budget()  # On a GPU, the backward pass runs in another thread.
    if setting.offsets is None and not has_modes():
        ctx.owners = [owner_of(handle) for handle in setting.graphs]


def gradients(
    ctx: Any, values: Tensor, columns: Tensor, counts: Tensor, upstream: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Return those by the scores and by the learned weights, given [B] `upstream`."""
    by_scores = by_learned = None
    if ctx.needs_input_grad[0] and _may_overwrite(ctx, values):
        by_scores = values.detach()
        if (upstream != 1).any():
            by_scores.mul_(upstream.to(values.dtype)[:, None, None])
            by_scores.index_fill_(0, (upstream == 0).nonzero().flatten(), 0)
    elif ctx.needs_input_grad[0]:
        by_scores = dense(ctx, values, columns, upstream)
    if ctx.needs_input_grad[1]:
        is_idle = (upstream == 0)[:, None] & counts.isnan()
        by_learned = upstream[:, None] * torch.where(is_idle, 0.0, counts)
        by_learned = by_learned.sum(0, keepdim=True) if ctx.learned_rows == 1 else by_learned
    return by_scores, by_learned


def _may_overwrite(ctx: Any, values: Tensor) -> bool:
    """Whether the gradient can take the place of `values`, which saves touching fresh memory."""
    return (
        getattr(ctx, "owns_values", False)
        and is_plain(values)
        and values.is_cpu
        and values.numel() > _WORTH_OVERWRITING
        and list(values.shape) == ctx.shape
        and not ctx.time_major
        and not (torch.is_grad_enabled() or _keeps_graph())
    )


def dense(ctx: Any, values: Tensor, columns: Tensor, upstream: Tensor) -> Tensor:
    """Return `values` times `upstream`, shaped like the scores."""
    layout = ctx.shape, ctx.dtype, ctx.time_major
    return _spread(values, upstream, columns, *layout, ctx.setting.backend)


def _spread_backward(ctx: Any, by_result: Tensor) -> tuple[Tensor, Tensor]:
    values, upstream, columns = ctx.saved_tensors
    if columns.shape[1] > 0:
        chosen = columns[:, None].expand(values.shape)
        by_result = torch.where(chosen < 0, 0.0, by_result.gather(2, chosen.clamp(min=0)))
    is_void = (values == 0) & ~by_result.isfinite()
    by_upstream = (by_result.masked_fill(is_void, 0).double() * values).sum((1, 2))
    return (by_result * upstream[:, None, None]).to(values.dtype), by_upstream


@operator(
    lambda values, upstream, columns, *rest: empty_gradient(values, *rest[:3]),
    _spread_backward,
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3]),
)
def _spread(
    values: Tensor,
    upstream: Tensor,
    columns: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    time_major: bool,
    backend: str,
) -> Tensor:
    posteriors = values.detach(), columns
    return kernels(backend).spread(*posteriors, upstream.detach(), shape, dtype, time_major)
