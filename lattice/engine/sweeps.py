"""The sweeps as operators. Arguments are already checked, and totals stay in float64."""

from typing import Any

import torch

from lattice.engine.expectations import second_derivatives
from lattice.engine.gradients import gradients, remember_sweep
from lattice.engine.jobs import (
    Job,
    Setting,
    arguments,
    empty_posteriors,
    narrow_width,
    needs_gradient,
)
from lattice.engine.library import operator, refusal
from lattice.engine.packing import Packed

Tensor = torch.Tensor


def totals(
    scores: Tensor, graphs: Packed, lengths: Tensor, leak: float = 0.0, like: Tensor | None = None
) -> Tensor:
    """Return [B], differentiable. Where a gradient may be wanted, both sweeps run at once.

    If the scores are float64 only to keep their sums exact, `like` has the user's own type.
    """
    scores, learned, setting = arguments(scores, graphs, lengths, leak, like)
    counts = needs_gradient(learned)
    if not (counts or needs_gradient(scores)):
        return _total(scores, learned, *setting)
    return _posteriors(scores, learned, *setting, narrow_width(scores, graphs), counts, True)[0]


def totals_and_posteriors(
    scores: Tensor, graphs: Packed, lengths: Tensor, leak: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Return [B] and [B, T, C], both differentiable."""
    scores, learned, setting = arguments(scores, graphs, lengths, leak)
    return _posteriors(scores, learned, *setting, None, needs_gradient(learned), False)[:2]


def alphas(scores: Tensor, graphs: Packed, lengths: Tensor, leak: float = 0.0) -> Tensor:
    """Return [B, T + 1, S]."""
    scores, learned, setting = arguments(scores, graphs, lengths, leak)
    return _alphas(scores, learned, *setting, graphs.num_states)


def _empty_total(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape[0], dtype=torch.float64)


def _empty_alphas(scores: Tensor, *rest: Any) -> Tensor:
    return scores.new_empty(scores.shape[0], scores.shape[1] + 1, rest[-1], dtype=torch.float64)


def _empty_posteriors(scores: Tensor, learned: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return empty_posteriors(scores, learned, *rest[7:9])


def _save_posteriors(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    remember_sweep(ctx, inputs, output, Setting(*inputs[2:9]), inputs[10])
    ctx.owns_values = inputs[11]


def _backward(
    ctx: Any, by_total: Tensor | None, by_values: Tensor | None, _: Any, by_counts: Tensor | None
) -> tuple[Tensor | None, ...]:
    scores, learned, values, columns, counts = ctx.saved_tensors
    first = None if by_total is None else gradients(ctx, values, columns, counts, by_total)
    if first is not None and by_values is None and by_counts is None:
        return first
    values, counts, is_used = second_derivatives(
        ctx, (scores, learned), columns, by_values, by_counts if ctx.counts else None
    )
    second = gradients(ctx, values, columns, counts, is_used)
    if first is None:
        return second
    return tuple(a if a is None or b is None else a + b for a, b in zip(first, second, strict=True))


@operator(_empty_total, refusal("posteriors saved for this total"))
def _total(
    scores: Tensor,
    learned: Tensor | None,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    tropical: bool,
    precise: bool,
    backend: str,
) -> Tensor:
    if len(scores) == 0:
        return _empty_total(scores)
    job = Job(scores, learned, Setting(lengths, graphs, offsets, leak, tropical, precise, backend))
    return job.backend.total(job.sweep)


@operator(_empty_alphas, refusal("derivative of forward_scores"))
def _alphas(
    scores: Tensor,
    learned: Tensor | None,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    tropical: bool,
    precise: bool,
    backend: str,
    states: int,
) -> Tensor:
    if len(scores) == 0 or states == 0:
        return _empty_alphas(scores, states)
    job = Job(scores, learned, Setting(lengths, graphs, offsets, leak, tropical, precise, backend))
    return job.backend.alphas(job.sweep)


@operator(_empty_posteriors, _backward, _save_posteriors)
def _posteriors(
    scores: Tensor,
    learned: Tensor | None,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    tropical: bool,
    precise: bool,
    backend: str,
    width: int | None,
    counts: bool,
    private: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """With a `width`, only the columns that each graph uses are kept.

    If the posteriors are `private`, the caller never looks at them.
    """
    if len(scores) == 0:
        return empty_posteriors(scores, learned, width, counts)
    setting = Setting(lengths, graphs, offsets, leak, tropical, precise, backend)
    return Job(scores, learned, setting, counts=counts).posteriors(width)
