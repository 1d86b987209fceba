"""Drawn paths and the k best paths: their operators, and what the queries return."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice._tensors import moved, rows_at
from lattice.engine.call import Call, Query, needs_gradient
from lattice.engine.operators.operator import operator
from lattice.engine.prepared import Prepared
from lattice.engine.queries import walks
from lattice.engine.queries.epsilon_paths import (
    own_states,
    stand_ins,
    with_detours,
    with_drawn_routes,
)
from lattice.semirings import Selective


class Paths(NamedTuple):
    """K paths of each of B sequences, as `sample_paths` and `top_paths` return them.

    Where `score` is not finite, there is no path.

    Attributes:
        score: [B, K] each path's own weights and scores, added up. Differentiable.
        labels: [B, K, T] the label that each step takes; -1 in padding, and without a path.
        states: [B, K, T] the state after each step; likewise.

    >>> graph = lattice.Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)
    >>> lattice.top_paths(torch.zeros(1, 2, 2), graph, k=1)
    Paths(score=tensor([[0.]]), labels=tensor([[[0, 1]]]), states=tensor([[[1, 1]]]))
    """

    score: Tensor
    labels: Tensor
    states: Tensor


class _Found(NamedTuple):
    score: Tensor  # [B, K] float64
    labels: Tensor  # [B, K, T]
    states: Tensor  # [B, K, T]
    numbers: Tensor | None  # [B, K, T + 2]: see `weight_numbers`


def sampled(query: Query, count: int, generator: torch.Generator | None) -> Paths:
    """Return `count` paths from each sequence's posterior. Their scores are float64."""
    if isinstance(query.call.semiring, Selective):
        return Paths(*(part.repeat_interleave(count, 1) for part in top(query, 1)))
    shape, device = (query.scores.shape[0], count), query.scores.device
    if generator is None:
        seeds = torch.randint(2**62, shape, device=device)
    else:
        seeds = torch.randint(2**62, shape, generator=generator, device=generator.device)
    return _differentiable(query, count, moved(seeds, device))


def top(query: Query, count: int) -> Paths:
    """Return the `count` best paths of each sequence. Their scores are float64."""
    return _differentiable(query, count, None)


def _differentiable(query: Query, count: int, seeds: Tensor | None) -> Paths:
    scores, weights, call = query
    constants = scores.detach(), None if weights is None else weights.detach()
    score, labels, states, numbers = _paths(*constants, seeds, call, count, needs_gradient(weights))
    return Paths(with_gradient(score, query, labels, numbers), labels, states)


def with_gradient(score: Tensor, query: Query, labels: Tensor, numbers: Tensor | None) -> Tensor:
    """Give the [B, K] `score` of paths with [B, K, T] `labels` and weight `numbers` its gradient.

    With a path held fixed, its score is a plain sum. The terms that are added here are 0.
    """
    scores, weights, _ = query
    if needs_gradient(scores):
        columns = labels.clamp(min=0).mT
        if scores.is_cuda:  # There, the backward pass of `gather` would add floats atomically.
            sequence, step = (torch.arange(size, device=scores.device) for size in scores.shape[:2])
            taken = scores[sequence[:, None, None], step[:, None], columns]
        else:
            taken = scores.gather(2, columns)
        score = score + _zeros_like(taken.mT, labels)
    if numbers is not None and weights is not None:
        first = weights.shape[1] * torch.arange(weights.shape[0], device=weights.device)
        places = numbers.clamp(min=0) + first[:, None, None]
        taken = rows_at(weights.flatten(), places.flatten()).view(places.shape)
        score = score + _zeros_like(taken, numbers)
    return score


def _zeros_like(taken: Tensor, places: Tensor) -> Tensor:
    """Return [B, K] zeros with the gradient of the sum of `taken`, where `places` is not -1."""
    taken = torch.where(places < 0, 0.0, taken)
    return (taken - taken.detach()).sum(2)


def weight_numbers(prepared: Prepared, first: Tensor, last: Tensor, arcs: Tensor) -> Tensor:
    """Return [B, K, T + 2]: which of the L weights each path's start, end and `arcs` are, or -1."""
    taken = torch.cat([first[:, :, None], last[:, :, None], arcs], 2)
    begins = torch.arange(taken.shape[2], device=taken.device).clamp(max=2)
    places = (taken + begins * prepared.tensors.start.shape[1]).clamp(min=0)
    return prepared.arc_map.weight_numbers(places).masked_fill_(taken < 0, -1)


def _empty(scores: Tensor, *given: Any) -> _Found:
    (size, steps, _), (*_, count, with_numbers) = scores.shape, given
    labels, states = (scores.new_empty(size, count, steps, dtype=torch.int64) for _ in range(2))
    numbers = labels.new_empty(size, count, steps + 2) if with_numbers else None
    return _Found(scores.new_empty(size, count, dtype=torch.float64), labels, states, numbers)


@operator(_empty)
def _paths(
    scores: Tensor,
    weights: Tensor | None,
    seeds: Tensor | None,
    call: Call,
    count: int,
    with_numbers: bool,
) -> _Found:
    """Draw a path for each of the `seeds` [B, K], or without them find the K best."""
    if count == 0:
        return _empty(scores, count, with_numbers)
    folding = call.semiring.folding._replace(taped=seeds is not None)
    prepared = Prepared(scores, weights, call, folding=folding)
    folded = stand_ins(prepared)
    with_arcs = with_numbers or bool(folded)
    if seeds is None:
        found = walks.ranked(prepared, count, with_arcs=with_arcs)
        found = with_detours(found, folded) if folded else found
    else:
        seeds = seeds.expand(len(scores), -1)
        found = walks.drawn(prepared, seeds, with_arcs=with_arcs)
        found = with_drawn_routes(found, folded, seeds) if folded else found
    numbers = (
        weight_numbers(prepared, found.first, found.last, found.arcs) if with_numbers else None
    )
    states = own_states(found.states, found.arcs, folded)
    return _Found(found.score.contiguous(), found.labels, states, numbers)
