"""The expectation semiring as an operator: means over paths, and second derivatives.

A direction gives every score and weight a number, and a path the sum of its own. One sweep finds
that sum's mean, which is the total's derivative along the direction. Both sweeps find its
covariance with each posterior: the mean's gradient, and the total's Hessian times the direction.
"""

import math
from typing import Any

import torch

from lattice.engine.checkpoints import using_budget
from lattice.engine.gradients import dense, gradients, remember_sweep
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
from lattice.graphs.compiler import Compiled
from lattice.graphs.stand_ins import for_entropy
from lattice.graphs.weighing import Weighing
from lattice.kernels.interface import Direction

Tensor = torch.Tensor


def means(scores: Tensor, costs: Tensor | None, graphs: Packed, lengths: Tensor) -> Tensor:
    """Return [B]: the mean of the paths' summed `costs`, or without those the paths' entropy.

    It is differentiable by the scores and the weights, but not by the costs.
    """
    if costs is not None and costs.dtype == torch.float64:
        scores = scores.double()
    scores, learned, setting = arguments(scores, graphs, lengths)
    costs = None if costs is None else costs.detach().to(scores.dtype)
    counts = needs_gradient(learned)
    width = narrow_width(scores, graphs) if counts or needs_gradient(scores) else 0
    what = f"second derivative of {'entropy' if costs is None else 'expected_cost'}"
    guard = _guard(scores, learned, what) if width != 0 else None
    return _expectation(scores, learned, costs, None, guard, *setting, width, counts)[0]


def second_derivatives(
    ctx: Any,
    inputs: tuple[Tensor, Tensor | None],
    columns: Tensor,
    by_values: Tensor | None,
    by_counts: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Hessian times the gradients of a sweep's posteriors and counts.

    The result is values and counts, and [B] factors: 0 for a spoiled sequence that nothing uses.
    """
    scores, learned = inputs
    ones = scores.new_ones(scores.shape[0], dtype=torch.float64)
    change = torch.zeros_like(scores) if by_values is None else dense(ctx, by_values, columns, ones)
    width = columns.shape[1] or None
    guard = _guard(scores, learned, "third derivative") if torch.is_grad_enabled() else None
    setting: Setting = ctx.setting
    with using_budget(ctx.budget):
        mean, values, _, counts = _expectation(
            scores, learned, change, by_counts, guard, *setting, width, ctx.counts
        )
    is_used = ~mean.isnan() | (change != 0).flatten(1).any(1)
    if by_counts is not None:
        is_used = is_used | (by_counts != 0).any(1)
    return values, counts, is_used.double()


@operator(
    lambda scores, *_: scores.new_empty(()),
    lambda ctx, gradient: refusal(ctx.what)(ctx, gradient),
    lambda ctx, inputs, output: setattr(ctx, "what", inputs[2]),
)
def _guard(scores: Tensor, learned: Tensor | None, what: str) -> Tensor:
    """Stands for how covariances depend on the scores and weights, which no sweep works out.

    Autograd runs its backward pass, which raises, only if somebody asks for just that.
    """
    return scores.new_zeros(())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    remember_sweep(ctx, inputs, output, Setting(*inputs[5:12]), inputs[13])


def _backward(
    ctx: Any, by_mean: Tensor | None, by_values: Tensor | None, _: Any, by_counts: Tensor | None
) -> tuple[Tensor | None, ...]:
    scores, learned, values, columns, counts = ctx.saved_tensors
    first = (None, None) if by_mean is None else gradients(ctx, values, columns, counts, by_mean)
    if by_values is None and by_counts is None:
        return first
    by_change = by_learned_change = None
    if any(ctx.needs_input_grad[2:4]):  # The Hessian is symmetric.
        values, counts, is_used = second_derivatives(
            ctx, (scores, learned), columns, by_values, by_counts
        )
        if ctx.needs_input_grad[2]:
            by_change = dense(ctx, values, columns, is_used)
        if ctx.needs_input_grad[3]:
            by_learned_change = torch.where(is_used[:, None] == 0, 0.0, counts)
    return *first, by_change, by_learned_change, scores.new_zeros(())


def _empty(scores: Tensor, learned: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return empty_posteriors(scores, learned, *rest[-2:])


@operator(_empty, _backward, _save)
def _expectation(
    scores: Tensor,
    learned: Tensor | None,
    change: Tensor | None,
    learned_change: Tensor | None,
    guard: Tensor | None,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    tropical: bool,
    precise: bool,
    backend: str,
    width: int | None,
    counts: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the mean and the covariances, which a `width` of 0 leaves out.

    `change` is like the scores, and `learned_change` is [B, L]. Without a `change`, a path's sum is
    its surprisal: the total less its own score.
    """
    if len(scores) == 0:
        return empty_posteriors(scores, learned, width, counts)
    if learned is not None and learned_change is not None:
        learned = learned.expand(len(scores), -1)
    if change is not None and change.stride() != scores.stride():
        scores, change = scores.contiguous(), change.contiguous()
    setting = Setting(lengths, graphs, offsets, leak, tropical, precise, backend)
    job = Job(scores, learned, setting, counts=counts)
    along = _own_weights(job) if change is None else _changed_weights(job, learned_change)
    job.sweep = job.sweep._replace(
        start=torch.complex(job.sweep.start, along.start),
        final=torch.complex(job.sweep.final, along.final),
        direction=Direction((scores if change is None else change).detach(), along.arcs),
    )
    if width == 0:
        total = job.backend.total(job.sweep)
        _, values, columns, counted = empty_posteriors(scores, None, 0, False)
    else:
        total, values, columns, counted = job.posteriors(width)
    mean = total.imag
    if change is None:
        mean, values, counted = (total.real - mean).clamp(min=0), values.neg_(), counted.neg_()
    mean = torch.where(total.isnan(), math.nan, mean.masked_fill(total.real == -math.inf, 0.0))
    return mean, values, columns, counted


def _own_weights(job: Job) -> Compiled:
    batch = job.given._mapped(for_entropy)
    if batch is job.given:
        return job.sweep.graphs._compiled
    if job.learned is None:
        return batch.to(job.sweep.scores.device)._compiled
    return Weighing(batch, job.learned).batch(by_arc=job.sweep.counts)._compiled


def _changed_weights(job: Job, learned_change: Tensor | None) -> Compiled:
    if job.weighing is not None and learned_change is not None:
        return job.weighing.direction(learned_change.detach(), by_arc=job.sweep.counts)
    num_states, start, final, arcs = job.sweep.graphs._compiled
    zeros = torch.zeros_like
    return Compiled(num_states, zeros(start), zeros(final), arcs.reweighted(zeros))
