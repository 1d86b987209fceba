"""Arc counts as an operator: a sweep that counts every place of the table of weights.

The arc map then finds the user's own arcs there, whose epsilons were folded away, or which lie in
the slots of a band.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lattice._tensors import moved
from lattice.engine.backends import NARROWING
from lattice.engine.call import Call, Query, needs_gradient
from lattice.engine.gradients import gradients, save_sweep, saved_sweep
from lattice.engine.operators.operator import Gradients, operator
from lattice.engine.operators.refusal import refuse, save_shapes
from lattice.engine.prepared import Prepared, Totals, empty_totals
from lattice.engine.queries.epsilon_paths import stand_ins
from lattice.engine.queries.expectations import sweep_along
from lattice.semirings import Selective


def counts(query: Query, arcs: int) -> Tensor:
    """Return [B, `arcs`] float64, which is differentiable unless the semiring is `Selective`."""
    scores, weights, call = query
    if isinstance(call.semiring, Selective):
        return _path_counts(
            scores.detach(), None if weights is None else weights.detach(), call, arcs
        )
    return _arc_counts(scores, weights, call, arcs, needs_gradient(weights))


def _finished(prepared: Prepared, counts: Tensor, total: Tensor) -> Tensor:
    """Return `counts` with 0 in padding, and NaN for a sequence whose `total` is."""
    counts = counts + torch.where(total.isnan(), math.nan, 0.0)[:, None]
    return counts.where(prepared.arc_map.is_own_arc(prepared.tensors, counts.shape[1]), 0.0)


def _empty(scores: Tensor, weights: Tensor | None, call: Call, arcs: int, *_: object) -> Tensor:
    return scores.new_empty(scores.shape[0], arcs, dtype=torch.float64)


def _save(ctx: Any, result: Tensor, scores: Tensor, weights: Any, call: Call, *sizes: Any) -> None:
    save_sweep(ctx, Totals(result, None, None, None, None), scores, weights, call)
    ctx.counts = sizes[1]


def _backward(ctx: Any, by_counts: Tensor) -> Gradients:
    """The counts are the total's gradient, so theirs is its Hessian times `by_counts`."""
    saved = saved_sweep(ctx, to_sweep_again=True)
    total, values, counts, *_ = _count_products(*saved[:2], by_counts, saved.call, ctx.counts)
    is_used = ~total.isnan() | (by_counts != 0).any(1)
    return gradients(ctx, saved._replace(values=values, counts=counts), is_used.double())


@operator(_empty, _backward, _save)
def _arc_counts(
    scores: Tensor, weights: Tensor | None, call: Call, arcs: int, counts: bool
) -> Tensor:
    """`counts` is whether the weights need a gradient."""
    prepared = Prepared(scores, weights, call, True, call.semiring.folding._replace(taped=True))
    classes, most = scores.shape[2], prepared.sweep.graphs.most_labels
    total, _, table, *_ = prepared.totals(
        min(most, classes) if call.backend == NARROWING else classes, whole_table=True
    )
    assert table is not None
    return _finished(prepared, prepared.arc_map.own_arcs(table, prepared.tensors, arcs), total)


@operator(
    fake=lambda x, weights, _, call, counts: empty_totals(x, weights, call, x.shape[2], counts),
    backward=partial(refuse, what="second derivative of arc_counts"),
    save=save_shapes,
    outputs=3,
)
def _count_products(
    scores: Tensor, weights: Tensor | None, change: Tensor, call: Call, counts: bool
) -> Totals:
    """Return how the posteriors and the weights' counts covary with `change` [B, N]."""

    def table(prepared: Prepared) -> Tensor:
        is_own = prepared.arc_map.is_own_arc(prepared.tensors, change.shape[1])
        return prepared.arc_map.table_of_own_arcs(
            change.detach().where(is_own, 0.0), prepared.tensors
        )

    folding, nothing = call.semiring.folding._replace(taped=True), torch.zeros_like(scores)
    return sweep_along(scores, weights, nothing, table, call, scores.shape[2], counts, folding)


@operator(_empty)
def _path_counts(scores: Tensor, weights: Tensor | None, call: Call, arcs: int) -> Tensor:
    """Return how often the best path takes each arc."""
    prepared = Prepared(scores, weights, call)
    total, first, _, _, taken = prepared.best_path()
    if folded := stand_ins(prepared):
        rows, firsts = list(taken.cpu()), first.tolist()
        for at, graph in folded.items():
            if firsts[at] >= 0:
                rows[at] = torch.from_numpy(
                    graph.with_epsilons(rows[at][rows[at] >= 0].numpy(), firsts[at])
                )
        taken = moved(torch.nn.utils.rnn.pad_sequence(rows, True, -1), scores.device)
    ones = torch.ones_like(taken, dtype=torch.float64)
    found = ones.new_zeros(len(taken), arcs + 1).scatter_add_(1, taken + 1, ones)[:, 1:]
    return _finished(prepared, prepared.arc_map.in_own_order(found, prepared.tensors, arcs), total)
