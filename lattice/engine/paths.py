"""Drawn paths and the k best paths: their operators, and what the queries return."""

from typing import NamedTuple

import torch

from lattice._tensors import moved
from lattice.engine import walks
from lattice.engine.best_path import trace_best
from lattice.engine.call import Call, Query, needs_gradient
from lattice.engine.epsilon_paths import stand_ins, with_detours, with_drawn_routes
from lattice.engine.operator import operator
from lattice.engine.packing import unpack
from lattice.engine.sweeper import Sweeper
from lattice.graphs.core.stand_ins import has_hubs
from lattice.semirings import Selective

Tensor = torch.Tensor


class Paths(NamedTuple):
    """K paths of each of B sequences, as `sample_paths` and `top_paths` return them.

    Where `score` is not finite, there is no path.

    Attributes:
        score: [B, K] each path's own weights and scores, added up. Differentiable.
        labels: [B, K, T] the label that each step takes; -1 in padding, and without a path.
        states: [B, K, T] the state after each step; likewise.

    >>> import lattice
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
    places: (
        Tensor  # [B, K, T + 2] of a path's weights among the learned values, or -1; or [B, K, 0]
    )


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
    scores, learned = query.scores, query.learned
    weights, places = None if learned is None else learned.detach(), needs_gradient(learned)
    found = _paths(scores.detach(), weights, seeds, query.call, count, places)
    # With a path held fixed, its score is a plain sum. These terms are 0, and bring its gradient.
    score = found.score
    if needs_gradient(scores):
        score = score + _zeros_at(scores, found.labels.transpose(1, 2)).sum(1)
    if places and learned is not None:
        by_sequence = learned.expand(scores.shape[0], -1)
        zeros = _zeros_at(by_sequence[:, None], found.places.flatten(1)[:, None])
        score = score + zeros.view(found.places.shape).sum(2)
    return Paths(score, found.labels, found.states)


def _zeros_at(values: Tensor, places: Tensor) -> Tensor:
    """Return zeros that have the gradient of `values` [B, N, C] at `places` [B, N, K], or -1."""
    columns = places.clamp(min=0)
    if values.is_cuda:  # There, the backward pass of `gather` would add floats atomically.
        sequence, row = (torch.arange(size, device=values.device) for size in values.shape[:2])
        taken = values[sequence[:, None, None], row[:, None], columns]
    else:
        taken = values.gather(2, columns)
    taken = torch.where(places < 0, 0.0, taken)
    return taken - taken.detach()


def _empty(scores: Tensor, count: int, places: bool, **_: object) -> _Found:
    size, steps, _classes = scores.shape
    labels, states = (scores.new_empty(size, count, steps, dtype=torch.int64) for _ in range(2))
    score = scores.new_empty(size, count, dtype=torch.float64)
    return _Found(score, labels, states, labels.new_empty(size, count, steps + 2 if places else 0))


@operator(_empty)
def _paths(
    scores: Tensor,
    learned: Tensor | None,
    seeds: Tensor | None,
    call: Call,
    count: int,
    places: bool,
) -> _Found:
    """Draw a path for each of the `seeds` [B, K], or without them find the K best."""
    if len(scores) == 0 or count == 0:
        return _empty(scores, count, places)
    graphs = unpack(call.graphs, call.semiring)
    graphs = graphs if seeds is None else graphs.with_tapes(call.semiring)
    sweeper = Sweeper(scores, learned, call._replace(graphs=graphs))
    folded = stand_ins(graphs, len(scores))
    with_arcs = places or bool(folded)
    if seeds is None:
        found = walks.ranked(sweeper, count, with_arcs=with_arcs)
        has_own_ties = any(map(has_hubs, folded.values()))  # See `HubTracer`.
        best = trace_best(scores, learned, call, False) if has_own_ties else None
        found = with_detours(found, folded, best) if folded else found
    else:
        seeds = seeds.expand(len(scores), -1)
        found = walks.drawn(sweeper, seeds, with_arcs=with_arcs)
        found = with_drawn_routes(found, folded, seeds) if folded else found
    used = found.labels.new_empty(len(scores), count, 0)
    if places and sweeper.weights is not None:
        used = sweeper.weights.path_places(found.first, found.last, found.arcs)
    return _Found(found.score.contiguous(), found.labels, found.states, used)
