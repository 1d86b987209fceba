"""The expectation semiring as an operator: means over paths, and second derivatives.

A direction gives a number to every score and weight, and so to every path the sum of the numbers
along it. A forward sweep finds the mean of that sum, which is the total's derivative along the
direction. With the backward sweep it finds how that sum covaries with each posterior. That is the
mean's gradient, and it is also the total's Hessian times the direction.
"""

import math
from typing import Any

import torch

from lattice.engine.call import Call, Query, needs_gradient
from lattice.engine.checkpoints import using_budget
from lattice.engine.gradients import SavedSweep, gradients, save_sweep, saved_sweep, spread
from lattice.engine.logits import as_scores
from lattice.engine.operator import Gradients, needs_gradient_by, operator
from lattice.engine.refusal import no_gradient
from lattice.engine.sweeper import Sweeper, Totals, empty_totals
from lattice.graphs.layouts.compiler import GraphTensors
from lattice.graphs.layouts.weight_table import WeightTable
from lattice.kernels.interface import Direction
from lattice.semirings import Expectation

Tensor = torch.Tensor


def means(query: Query, costs: Tensor | None) -> Tensor:
    """Return [B]: the mean of the paths' summed `costs`, or without those the paths' entropy.

    It is differentiable by the scores and the weights, but not by the costs.
    """
    scores, learned, call = query.scores, query.learned, query.call
    if costs is not None and costs.dtype == torch.float64:
        scores, call = scores.double(), call._replace(precise=True)
    counts = needs_gradient(learned)
    width = query.narrow_width() if counts or needs_gradient(scores) else 0
    what = f"second derivative of {'entropy' if costs is None else 'expected_cost'}"
    return _expectation(
        scores,
        learned,
        change=None if costs is None else costs.detach().to(scores.dtype),
        learned_change=None,
        guard=no_gradient(scores, learned, what) if width != 0 else None,
        call=call,
        width=width,
        counts=counts,
    ).total


def second_derivatives(
    ctx: Any, saved: SavedSweep, by_values: Tensor | None, by_counts: Tensor | None
) -> tuple[SavedSweep, Tensor]:
    """Multiply the total's Hessian by the gradients of a sweep's posteriors and counts.

    Returns `saved` with the products as its values and counts, and a [B] upstream gradient for
    them. That is 1, but 0 for a sequence whose total is NaN and whose results nothing uses.
    """
    if saved.call.normalise:  # No posterior or count depends on a frame's normaliser.
        plain = saved.call._replace(normalise=False)
        saved = saved._replace(scores=as_scores(saved.scores, saved.normalisers), call=plain)
    scores, learned = saved.scores, saved.learned
    if by_values is None:
        change = torch.zeros_like(scores)
    else:
        ones = scores.new_ones(scores.shape[0], dtype=torch.float64)
        change = spread(ctx, by_values, saved.columns, ones)
    guard = no_gradient(scores, learned, "third derivative") if torch.is_grad_enabled() else None
    with using_budget(ctx.budget):
        found = _expectation(
            scores,
            learned,
            change=change,
            learned_change=by_counts,
            guard=guard,
            call=saved.call,
            width=saved.columns.shape[1] or None,
            counts=ctx.counts,
        )
    is_used = ~found.total.isnan() | (change != 0).any(2).any(1)
    if by_counts is not None:
        is_used = is_used | (by_counts != 0).any(1)
    return saved._replace(values=found.values, counts=found.counts), is_used.double()


def _backward(ctx: Any, by: Totals) -> Gradients:
    saved = saved_sweep(ctx)
    found = {} if by.total is None else gradients(ctx, saved, by.total)
    if by.values is None and by.counts is None:
        return found
    # The covariances are linear in the direction, and their matrix, the Hessian, is symmetric.
    if needs_gradient_by(ctx, "change") or needs_gradient_by(ctx, "learned_change"):
        products, is_used = second_derivatives(ctx, saved, by.values, by.counts)
        if needs_gradient_by(ctx, "change"):
            found["change"] = spread(ctx, products.values, products.columns, is_used)
        if needs_gradient_by(ctx, "learned_change"):
            found["learned_change"] = torch.where(is_used[:, None] == 0, 0.0, products.counts)
    # They depend on the scores and weights too. No sweep computes that, so asking for it raises.
    return {**found, "guard": saved.scores.new_zeros(())}


@operator(empty_totals, _backward, save_sweep)
def _expectation(
    scores: Tensor,
    learned: Tensor | None,
    change: Tensor | None,
    learned_change: Tensor | None,
    guard: Tensor | None,
    call: Call,
    width: int | None,
    counts: bool,
) -> Totals:
    """Return the mean and the covariances, which a `width` of 0 leaves out.

    The direction is `change`, shaped like the scores, and `learned_change`, [B, L]. Without a
    `change`, a path's sum is its surprisal: the total less its own score. `guard` comes from
    `no_gradient`.
    """
    if len(scores) == 0:
        return empty_totals(scores, learned, call, width, counts)
    return sweep_along(scores, learned, change, learned_change, call, width, counts)


def sweep_along(
    scores: Tensor,
    learned: Tensor | None,
    change: Tensor | None,
    learned_change: Tensor | None,
    call: Call,
    width: int | None,
    counts: bool,
) -> Totals:
    """Compute `_expectation` for a batch that is not empty, from inside an operator."""
    if learned is not None and learned_change is not None:
        learned = learned.expand(len(scores), -1)
    if change is not None and change.stride() != scores.stride():
        scores, change = scores.contiguous(), change.contiguous()
    sweeper = Sweeper(scores, learned, call, counts=counts)
    if change is None:
        along = _own_weights(sweeper, learned)
    else:
        along = _changed_weights(sweeper, learned_change)
    sweeper.sweep = sweeper.sweep._replace(
        start=torch.complex(sweeper.sweep.start, along.start),
        final=torch.complex(sweeper.sweep.final, along.final),
        semiring=Expectation(call.semiring.leak),
        direction=Direction((scores if change is None else change).detach(), along.arcs),
    )
    if width == 0:
        found = empty_totals(scores, None, call, width=0, counts=False)
        found = found._replace(total=sweeper.backend.total(sweeper.sweep))
    else:
        found = sweeper.both_sweeps(width)
    total, mean = found.total, found.total.imag
    if change is None:
        mean = (total.real - mean).clamp(min=0)
        found.values.neg_()
        found.counts.neg_()
    mean = torch.where(total.isnan(), math.nan, mean.masked_fill(total.real == -math.inf, 0.0))
    return found._replace(total=mean)


def _own_weights(sweeper: Sweeper, learned: Tensor | None) -> GraphTensors:
    """Return the direction along which a path's sum is its own weight, its epsilons' included."""
    batch = sweeper.given.for_entropy()
    if batch is sweeper.given:
        return sweeper.sweep.graphs.tensors
    if learned is None:
        return batch.to(sweeper.sweep.scores.device).tensors
    return WeightTable(batch, learned.detach()).batch(by_arc=sweeper.sweep.counts).tensors


def _changed_weights(sweeper: Sweeper, learned_change: Tensor | None) -> GraphTensors:
    """Return the direction that is `learned_change` at the learned weights, and 0 at the others."""
    if sweeper.weights is not None and learned_change is not None:
        return sweeper.weights.direction(learned_change.detach(), by_arc=sweeper.sweep.counts)
    num_states, start, final, arcs = sweeper.sweep.graphs.tensors
    zeros = torch.zeros_like
    return GraphTensors(num_states, zeros(start), zeros(final), arcs.reweighted(zeros))
