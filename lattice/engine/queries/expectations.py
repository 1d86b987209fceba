"""The expectation semiring as an operator: means over paths, and second derivatives.

A direction gives a number to every score and weight, and so to every path the sum of the numbers
along it. A forward sweep finds the mean of that sum, which is the total's derivative along the
direction. With the backward sweep it finds how that sum covaries with each posterior. That is the
mean's gradient, and it is also the total's Hessian times the direction.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lattice.engine.call import Call, Query, needs_gradient, posteriors_width
from lattice.engine.gradients import SavedSweep, gradients, save_sweep, saved_sweep, spread
from lattice.engine.operators.operator import Gradients, operator
from lattice.engine.operators.refusal import no_gradient
from lattice.engine.prepared import Prepared, Totals, empty_totals
from lattice.graphs.layouts.layout import GraphTensors
from lattice.kernels.interface.sweeps import Direction
from lattice.kernels.reference.logits import as_scores
from lattice.semirings import Expectation, Folding


def means(query: Query, costs: Tensor | None) -> Tensor:
    """Return [B]: the mean of the paths' summed `costs`, or without those the paths' entropy.

    It is differentiable by the scores and the weights, but not by the costs.
    """
    scores, weights, call = query
    if costs is not None and costs.dtype == torch.float64:
        scores, call = scores.double(), call._replace(precise=True)
    counts = needs_gradient(weights)
    width = posteriors_width(query) if counts or needs_gradient(scores) else 0
    what = f"second derivative of {'entropy' if costs is None else 'expected_cost'}"
    change = None if costs is None else costs.detach().to(scores.dtype)
    guard = no_gradient(scores, weights, what) if width != 0 else None
    return _expectation(scores, weights, change, None, guard, call, width, counts)[0]


def second_derivatives(
    saved: SavedSweep, by_values: Tensor | None, by_counts: Tensor | None, counts: bool
) -> tuple[SavedSweep, Tensor]:
    """Multiply the total's Hessian by the gradients of a sweep's posteriors and counts.

    Returns `saved` with the products as its values and counts, and a [B] upstream gradient for
    them. That is 1, but 0 for a sequence whose total is NaN and whose results nothing uses.
    """
    if saved.call.normalise:  # No posterior or count depends on a frame's normaliser.
        plain = saved.call._replace(normalise=False)
        saved = saved._replace(scores=as_scores(saved.scores, saved.normalisers), call=plain)
    scores, weights = saved.scores, saved.weights
    by_counts = by_counts if counts else None
    if by_values is None:
        change = torch.zeros_like(scores)
    else:
        change = spread(saved, by_values, scores.new_ones(scores.shape[0], dtype=torch.float64))
    guard = no_gradient(scores, weights, "third derivative") if torch.is_grad_enabled() else None
    sizes = saved.values.shape[2], counts
    found = _expectation(scores, weights, change, by_counts, guard, saved.call, *sizes)
    is_used = ~found[0].isnan() | (change != 0).any(2).any(1)
    if by_counts is not None:
        is_used = is_used | (by_counts != 0).any(1)
    return saved._replace(values=found[1], counts=found[2]), is_used.double()


def _backward(ctx: Any, by_mean: Any, by_values: Any, by_counts: Any) -> Gradients:
    is_first_order = by_values is None and by_counts is None
    saved = saved_sweep(ctx, to_sweep_again=not is_first_order)
    found = (None, None) if by_mean is None else gradients(ctx, saved, by_mean)
    if is_first_order:
        return found
    # The covariances are linear in the direction, and their matrix, the Hessian, is symmetric.
    by_change = by_weights_change = None
    needs_change, needs_weights_change = ctx.needs_input_grad[2:4]
    if needs_change or needs_weights_change:
        products, is_used = second_derivatives(
            saved, by_values, by_counts, saved.counts is not None
        )
        if needs_change:
            by_change = spread(products, products.values, is_used)
        if needs_weights_change:
            by_weights_change = torch.where(is_used[:, None] == 0, 0.0, products.counts)
    # They depend on the scores and weights too. No sweep computes that, so asking for it raises.
    return *found, by_change, by_weights_change, saved.scores.new_zeros(())


@operator(
    fake=lambda scores, weights, *given: empty_totals(scores, weights, *given[3:]),
    backward=_backward,
    save=lambda ctx, result, scores, weights, *given: save_sweep(
        ctx, result, scores, weights, given[3]
    ),
    outputs=3,
)
def _expectation(
    scores: Tensor,
    weights: Tensor | None,
    change: Tensor | None,
    weights_change: Tensor | None,
    guard: Tensor | None,
    call: Call,
    width: int,
    counts: bool,
) -> Totals:
    """Return the mean and the covariances, which a `width` of 0 leaves out.

    The direction is `change`, shaped like the scores, and `weights_change`, [B, L]. Without a
    `change`, a path's sum is its surprisal: the total less its own score. `guard` comes from
    `no_gradient`.
    """

    def table(prepared: Prepared) -> Tensor:
        return prepared.arc_map.table_of(weights_change.detach())  # type: ignore[union-attr]

    return sweep_along(
        scores, weights, change, None if weights_change is None else table, call, width, counts
    )


def sweep_along(
    scores: Tensor,
    weights: Tensor | None,
    change: Tensor | None,
    table: Callable[[Prepared], Tensor] | None,
    call: Call,
    width: int,
    counts: bool,
    folding: Folding | None = None,
) -> Totals:
    """Compute `_expectation`, from inside an operator. `table` gives the weights' direction."""
    if table is not None:  # Each sequence has its own direction, and so needs a graph of its own.
        own = scores.new_zeros(1, 1, dtype=torch.float64) if weights is None else weights
        weights = own.expand(len(scores), -1)
    if change is not None and change.stride() != scores.stride():
        scores, change = scores.contiguous(), change.contiguous()
    call = call._replace(semiring=Expectation(call.semiring.leak))
    prepared = Prepared(scores, weights, call, counts, folding)
    along = num_states, start, final, arcs = prepared.tensors
    if table is not None:
        along = prepared.arc_map.gather(table(prepared), along)
    elif change is not None:
        zeros = torch.zeros_like
        along = GraphTensors(num_states, zeros(start), zeros(final), arcs.reweighted(zeros))
    elif prepared.batch.structure.has_epsilons:
        along = Prepared(scores, weights, call, counts, Folding(means=True)).tensors
    prepared.sweep = prepared.sweep._replace(
        start=torch.complex(start, along.start),
        final=torch.complex(final, along.final),
        direction=Direction((scores if change is None else change).detach(), along.arcs),
    )
    found = prepared.totals(width)
    total, mean = found.total, found.total.imag
    if change is None:
        mean = (total.real - mean).clamp(min=0)
        for covariances in found[1:3]:
            if covariances is not None:
                covariances.neg_()
    mean = torch.where(total.isnan(), math.nan, mean.masked_fill(total.real == -math.inf, 0.0))
    return found._replace(total=mean)
