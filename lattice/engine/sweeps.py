"""The sweeps as operators. Arguments are already checked, and totals stay in float64."""

from typing import Any

import torch

from lattice.engine.backends import backend_for, kernels, widened
from lattice.engine.checkpoints import posteriors_within_budget
from lattice.engine.library import operator, refusal
from lattice.engine.packing import Packed, unpack
from lattice.graphs.constants import moved
from lattice.kernels.interface import Sweep, empty_gradient

Tensor = torch.Tensor


def totals(
    scores: Tensor, graphs: Packed, lengths: Tensor, leak: float = 0.0, like: Tensor | None = None
) -> Tensor:
    """Return [B], differentiable. Where a gradient may be wanted, both sweeps run at once.

    If the scores are float64 only to keep their sums exact, `like` has the user's own type.
    """
    arguments = _arguments(scores, graphs, lengths, leak, like)
    if not (torch.is_grad_enabled() and scores.requires_grad):
        return _total(*arguments)
    width = None
    if graphs.most_labels is not None and backend_for(scores) == "cpu":
        width = graphs.most_labels if graphs.most_labels < scores.shape[2] else None
    return _posteriors(*arguments, width)[0]


def totals_and_posteriors(
    scores: Tensor, graphs: Packed, lengths: Tensor, leak: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return [B], differentiable, and [B, T, C]."""
    return _posteriors(*_arguments(scores, graphs, lengths, leak), None)[:2]


def alphas(scores: Tensor, graphs: Packed, lengths: Tensor, leak: float = 0.0) -> Tensor:
    """Return [B, T + 1, S]."""
    return _alphas(*_arguments(scores, graphs, lengths, leak), graphs.num_states)


def _arguments(
    scores: Tensor, graphs: Packed, lengths: Tensor, leak: float, like: Tensor | None = None
) -> tuple[Tensor, Tensor, list[Tensor], list[int] | None, float, bool, str]:
    lengths = moved(lengths, scores.device)
    precise = (scores if like is None else like).dtype == torch.float64
    graph = graphs.tensors, graphs.offsets
    return widened(scores), lengths, *graph, leak, precise, backend_for(scores)


def _job(
    scores: Tensor,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    precise: bool,
) -> Sweep:
    batch = unpack(graphs, offsets).to(scores.device)
    ends = batch._compiled.start, batch._compiled.final
    return Sweep(scores.detach(), lengths, batch, *ends, leak, precise)


def _empty_total(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape[0], dtype=torch.float64)


def _empty_alphas(scores: Tensor, *rest: Any) -> Tensor:
    return scores.new_empty(scores.shape[0], scores.shape[1] + 1, rest[-1], dtype=torch.float64)


def _empty_posteriors(scores: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (size, steps, classes), (precise, _, width) = scores.shape, rest[-3:]
    shape = size, steps, classes if width is None else width
    values = scores.new_empty(shape, dtype=torch.float64 if precise else torch.float32)
    columns = scores.new_empty(size, 0 if width is None else width, dtype=torch.int64)
    return _empty_total(scores), values, columns


def _save_posteriors(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    scores, ctx.backend = inputs[0], inputs[6]
    ctx.time_major = bool(scores.stride(0) < scores.stride(1))
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, by_total: Tensor, by_posteriors: Tensor | None, _: Any) -> Any:
    if by_posteriors is not None:
        return refusal("derivative of posteriors: detach them")(ctx, by_posteriors)
    values, columns = ctx.saved_tensors
    return _spread(values, columns, by_total, ctx.shape, ctx.dtype, ctx.time_major, ctx.backend)


@operator(_empty_total, refusal("posteriors saved for this total"))
def _total(
    scores: Tensor,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    precise: bool,
    backend: str,
) -> Tensor:
    if len(scores) == 0:
        return _empty_total(scores)
    return kernels(backend).total(_job(scores, lengths, graphs, offsets, leak, precise))


@operator(_empty_alphas, refusal("derivative of forward_scores"))
def _alphas(
    scores: Tensor,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    precise: bool,
    backend: str,
    states: int,
) -> Tensor:
    if len(scores) == 0 or states == 0:
        return _empty_alphas(scores, states)
    return kernels(backend).alphas(_job(scores, lengths, graphs, offsets, leak, precise))


@operator(_empty_posteriors, _backward, _save_posteriors)
def _posteriors(
    scores: Tensor,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    precise: bool,
    backend: str,
    width: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """With a `width`, only the columns that each graph uses are kept."""
    if len(scores) == 0:
        return _empty_posteriors(scores, precise, backend, width)
    job = _job(scores, lengths, graphs, offsets, leak, precise)
    return posteriors_within_budget(kernels(backend), job, width or scores.shape[2])[:3]


@operator(
    lambda values, columns, upstream, *rest: empty_gradient(values, *rest[:3]),
    refusal("second derivative"),
)
def _spread(
    values: Tensor,
    columns: Tensor,
    upstream: Tensor,
    shape: list[int],
    dtype: torch.dtype,
    time_major: bool,
    backend: str,
) -> Tensor:
    posteriors = values.detach(), columns
    return kernels(backend).spread(*posteriors, upstream.detach(), shape, dtype, time_major)
