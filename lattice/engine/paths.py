"""The best path as an operator."""

from typing import Any, NamedTuple

import torch

from lattice.engine.checkpoints import best_path_within_budget
from lattice.engine.jobs import Job, Setting, arguments, needs_gradient
from lattice.engine.library import operator
from lattice.engine.packing import Packed
from lattice.graphs.incoming import incoming_arcs

Tensor = torch.Tensor


class Paths(NamedTuple):
    """Each sequence's best path. Padding, and a sequence whose total is not finite, are -1."""

    total: Tensor  # [B] float64, differentiable
    labels: Tensor  # [B, T]
    states: Tensor  # [B, T] after each step
    arcs: Tensor  # [B, T] as `Incoming.number`
    last: Tensor  # [B] the final state


def best_paths(scores: Tensor, graphs: Packed, lengths: Tensor) -> Paths:
    """`graphs` must have been packed as tropical."""
    wide, learned, setting = arguments(scores, graphs, lengths)
    counts = needs_gradient(learned)
    weights = None if learned is None else learned.detach()
    total, labels, states, arcs, last, counted = _best_path(
        wide.detach(), weights, *setting, counts
    )
    # With the path held fixed, the total is a plain sum. These terms are 0, and bring its gradient.
    if needs_gradient(scores):
        taken = scores_along(wide, labels)
        total = total + (taken - taken.detach()).sum(1)
    if counts and learned is not None:
        total = total + (counted * torch.where(counted > 0, learned - learned.detach(), 0.0)).sum(1)
    return Paths(total, labels, states, arcs, last)


def scores_along(scores: Tensor, labels: Tensor) -> Tensor:
    """Return [B, T]: the score of each label, and 0 where that is -1."""
    return torch.where(labels < 0, 0.0, scores.gather(2, labels.clamp(min=0)[:, :, None])[:, :, 0])


def _empty(
    scores: Tensor, learned: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    size, steps, _ = scores.shape
    places = learned.shape[1] if rest[-1] and learned is not None else 0
    labels, states, arcs = (scores.new_empty(size, steps, dtype=torch.int64) for _ in range(3))
    total = scores.new_empty(size, dtype=torch.float64)
    return total, labels, states, arcs, arcs.new_empty(size), total.new_empty(size, places)


@operator(_empty)
def _best_path(
    scores: Tensor,
    learned: Tensor | None,
    lengths: Tensor,
    graphs: list[Tensor],
    offsets: list[int] | None,
    leak: float,
    tropical: bool,
    precise: bool,
    backend: str,
    counts: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the fields of `Paths`, and how often the path takes each learned weight."""
    size, steps, _ = scores.shape
    if size == 0:
        return _empty(scores, learned, counts)
    job = Job(scores, learned, Setting(lengths, graphs, offsets, leak, tropical, precise, backend))
    weighing = job.weighing
    incoming = incoming_arcs(job.given, scores.device) if weighing is None else weighing.incoming()
    total, taken, first = best_path_within_budget(job.backend, job.sweep, incoming)
    labels, states, arcs = (
        part.expand(size, -1).gather(1, taken.clamp(min=0)).masked_fill_(taken < 0, -1)
        for part in (incoming.label, incoming.dst, incoming.number)
    )
    last = torch.cat([first[:, None], states], 1).gather(1, lengths.clamp(0, steps)[:, None])[:, 0]
    counted = total.new_empty(size, 0)
    if counts and weighing is not None:
        counted = weighing.path_counts(first, last, arcs)
    return total, labels, states, arcs, last, counted
