"""K paths of each sequence of graphs without epsilons: a forward sweep, and K walks back.

Alpha holds all that lies before a step. So a walk back can draw each arc from its true posterior,
and knows the score of the best path that ends with the arcs that it has taken so far.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice.engine.checkpoints import pieces_from_the_end
from lattice.engine.prepared import Prepared
from lattice.graphs.layouts.band import slots_in_order
from lattice.kernels.interface.sweeps import Trail, Walkers, Walks
from lattice.kernels.reference.walks import drawn_places


class FoundPaths(NamedTuple):
    """K paths of each sequence. In padding, and where a score is not finite, indices are -1."""

    score: Tensor  # [B, K] float64
    first: Tensor  # [B, K] the state before the first step
    last: Tensor  # [B, K] and after the last
    labels: Tensor  # [B, K, T]
    states: Tensor  # [B, K, T] after each step
    arcs: Tensor  # [B, K, T] int32, as `Incoming.number`, if they were asked for

    def picked(self, which: Tensor) -> "FoundPaths":
        """Return the paths `which` [B, N] of each sequence."""
        return FoundPaths(*(_picked(part, which) for part in self))


def drawn(prepared: Prepared, seeds: Tensor, *, with_arcs: bool) -> FoundPaths:
    """Return a path from the posterior for each of the `seeds` [B, K]."""
    found = _walk(prepared, seeds.shape[1], seeds, with_arcs)
    start = prepared.sweep.start.expand(len(seeds), -1).gather(1, found.first.clamp(min=0))
    return found._replace(score=found.score + start.masked_fill(found.first < 0, 0))


def ranked(prepared: Prepared, count: int, *, with_arcs: bool) -> FoundPaths:
    """Return the `count` best paths, best first."""
    found = _walk(prepared, count, None, with_arcs)
    return found.picked(found.score.argsort(dim=1, descending=True, stable=True))


def _walk(prepared: Prepared, count: int, seeds: Tensor | None, with_arcs: bool) -> FoundPaths:
    backend, incoming = prepared.backend, prepared.incoming() or slots_in_order(prepared.tensors)
    pieces: list[Walks] = []
    for begin, piece in pieces_from_the_end(prepared.sweeps, prepared.sweep, prepared.call.budget):
        trail = Trail(
            piece.scores, piece.lengths, prepared.sweeps.alphas(piece), incoming, with_arcs
        )
        if not pieces:
            ends = _last_states(trail, piece.final, count, seeds)
        walkers = pieces[-1].walkers if pieces else ends
        if seeds is None:
            pieces.append(backend.best_back(trail, walkers))
        else:
            pieces.append(backend.draw_back(trail, walkers, seeds + begin))
        del trail  # Two pieces' alpha would exceed the budget.

    # A piece's paths go on as those of the next piece that its `origin` names.
    (first, score), origin, parts = pieces[-1].walkers, None, []
    for walks in reversed(pieces):
        parts.append([_picked(part, origin) for part in (walks.labels, walks.states, walks.arcs)])
        origin = None if walks.origin is None else _picked(walks.origin, origin)
    joined = (
        parts[0] if len(parts) == 1 else [torch.cat(each, 2) for each in zip(*parts, strict=True)]
    )
    # A walk is stuck only where a NaN and a huge mask have cancelled.
    score = score.masked_fill(score.isfinite() & (first < 0), math.nan)
    return FoundPaths(score, first, _picked(ends.state, origin).masked_fill(first < 0, -1), *joined)


def _last_states(trail: Trail, final: Tensor, count: int, seeds: Tensor | None) -> Walkers:
    """Draw the walkers' last states, or without `seeds` take the best, the lowest of equals."""
    alpha = _picked(trail.alpha, trail.lengths[:, None])[:, 0]
    endings = torch.where(final == -math.inf, -math.inf, alpha + final)
    is_nan = ~(endings < math.inf).all(1, keepdim=True)
    if seeds is None:
        endings = pad(endings, (0, max(count - endings.shape[1], 0)), value=-math.inf)
        score, state = (part[:, :count] for part in endings.sort(descending=True, stable=True))
    else:
        state = drawn_places(endings, seeds - 1)
        score = final.expand_as(endings).gather(1, state)
        score = score.masked_fill(endings.gather(1, state) == -math.inf, -math.inf)
    score = score.masked_fill(is_nan, math.nan)
    return Walkers(state.masked_fill(~score.isfinite(), -1), score)


def _picked(rows: Tensor, which: Tensor | None) -> Tensor:
    """Return `rows` [B, K, ...] in the order `which` [B, N], if there is one."""
    if which is None:
        return rows
    flat = which + rows.shape[1] * torch.arange(len(rows), device=rows.device)[:, None]
    return rows.flatten(0, 1).index_select(0, flat.flatten()).view(*which.shape, *rows.shape[2:])
