"""The sweeps as operators. Arguments are already checked, and totals stay in float64."""

from functools import partial
from typing import Any

import torch

from lattice._torch import is_plain
from lattice.engine.call import Call, Query, needs_gradient
from lattice.engine.expectations import second_derivatives
from lattice.engine.gradients import gradients, save_sweep, saved_sweep
from lattice.engine.operator import Gradients, operator
from lattice.engine.packing import unpack
from lattice.engine.refusal import refuse, save_shapes
from lattice.engine.sweeper import Sweeper, Totals, empty_totals

Tensor = torch.Tensor


def totals(query: Query) -> Tensor:
    """Return [B], differentiable. Where a gradient may be wanted, both sweeps run at once."""
    scores, learned, call = query.scores, query.learned, query.call
    counts = needs_gradient(learned)
    if not (counts or needs_gradient(scores)):
        return _total(scores, learned, call)
    hidden = not torch.compiler.is_compiling() and is_plain(scores)
    return _posteriors(scores, learned, call, query.narrow_width(), counts, hidden).total


def totals_and_posteriors(query: Query) -> tuple[Tensor, Tensor]:
    """Return [B] and [B, T, C], both differentiable."""
    scores, learned, counts = query.scores, query.learned, needs_gradient(query.learned)
    found = _posteriors(scores, learned, query.call, width=None, counts=counts, hidden=False)
    return found.total, found.values


def alphas(query: Query) -> Tensor:
    """Return [B, T + 1, S]."""
    return _alphas(query.scores, query.learned, query.call, query.most_states)


def _empty_total(scores: Tensor, **_: object) -> Tensor:
    return scores.new_empty(scores.shape[0], dtype=torch.float64)


@operator(_empty_total, partial(refuse, what="posteriors saved for this total"), save_shapes)
def _total(scores: Tensor, learned: Tensor | None, call: Call) -> Tensor:
    if scores.shape[0] == 0:
        return _empty_total(scores)
    return Sweeper(scores, learned, call).total()


def empty_rows(scores: Tensor, states: int, **_: object) -> Tensor:
    """Return a tensor shaped like alpha or beta."""
    return scores.new_empty(scores.shape[0], scores.shape[1] + 1, states, dtype=torch.float64)


@operator(empty_rows, partial(refuse, what="derivative of forward_scores"), save_shapes)
def _alphas(scores: Tensor, learned: Tensor | None, call: Call, states: int) -> Tensor:
    if scores.shape[0] == 0 or states == 0:
        return empty_rows(scores, states)
    graphs = unpack(call.graphs, call.semiring).without_hubs(call.semiring)
    sweeper = Sweeper(scores, learned, call._replace(graphs=graphs))
    return sweeper.backend.alphas(sweeper.sweep)


def _backward(ctx: Any, by: Totals) -> Gradients:
    """The gradient by the total is saved. One by the posteriors or counts needs another sweep."""
    saved = saved_sweep(ctx)
    first = None if by.total is None else gradients(ctx, saved, by.total)
    if first is not None and by.values is None and by.counts is None:
        return first
    by_counts = by.counts if ctx.counts else None
    second = gradients(ctx, *second_derivatives(ctx, saved, by.values, by_counts))
    if first is None:
        return second
    return {name: first[name] + second[name] for name in first}


@operator(empty_totals, _backward, save_sweep)
def _posteriors(
    scores: Tensor,
    learned: Tensor | None,
    call: Call,
    width: int | None,
    counts: bool,
    hidden: bool,
) -> Totals:
    """Sweep both ways. With a `width`, only the columns that each graph uses are kept.

    If the posteriors are `hidden` from the caller and from any tracing, the backward pass may
    overwrite them.
    """
    if scores.shape[0] == 0:
        return empty_totals(scores, learned, call, width, counts)
    return Sweeper(scores, learned, call, counts=counts).both_sweeps(width, hidden=hidden)
