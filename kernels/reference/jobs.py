"""The small jobs in plain torch. `Jobs` says what each returns."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lattice.graphs.expand.periodic import Period
from lattice.kernels.interface.jobs import ChainPaths, Reduction, Transcripts
from lattice.kernels.interface.sweeps import NO_COLUMN

expand = Period.compiled


def first_bad_label(targets: Tensor, counts: Tensor, units: int, reserved: tuple[int, ...]) -> int:
    labels = (targets.double() if targets.is_floating_point() else targets).numpy()
    is_bad = ~((labels >= 0) & (labels < units))
    for each in reserved:
        is_bad |= labels == each
    if targets.is_floating_point():
        is_bad |= labels != np.floor(labels)
    if labels.ndim == 2:
        is_bad &= np.arange(labels.shape[1]) < counts.numpy()[:, None]
    return int(is_bad.argmax()) if is_bad.any() else -1


def pad(given: Transcripts, width: int) -> Transcripts:
    lengths = given.lengths.long()
    targets = given.targets.long()
    counts = given.target_lengths.long()
    if targets.dim() == 1:
        place = (counts.cumsum(0) - counts)[:, None] + torch.arange(width, device=targets.device)
        targets = targets[place.clamp(0, targets.shape[0] - 1)]
    return Transcripts(lengths, targets, counts)


def node_columns(
    batch: Transcripts, blank: int, positions: int, skew: bool
) -> tuple[Tensor, Tensor]:
    labels = batch.targets[:, :positions].clamp(min=NO_COLUMN)
    labels = functional.pad(labels, (0, positions - labels.shape[1]), value=NO_COLUMN)
    columns = torch.stack([torch.full_like(labels, blank), labels], 2)
    return columns, batch.lengths + batch.target_lengths * skew


def reduce(totals: Tensor, offsets: Tensor | None, reduction: Reduction) -> tuple[Tensor, Tensor]:
    totals = totals if offsets is None else totals + offsets
    factors = torch.full_like(totals, -1 / len(totals) if reduction.kind == "mean" else -1)
    factors = factors if reduction.per is None else factors / reduction.per.clamp(min=1)
    is_fixed = ((totals == -math.inf) & reduction.zero_infinity) | (totals == math.inf)
    return reduction.loss(totals), factors * ~is_fixed


def subtract_paths(
    paths: ChainPaths, totals: Tensor, values: Tensor | None, counts: Tensor | None
) -> None:
    scores, lengths, weights, tags = paths
    (size, steps, states), ends = scores.shape, lengths.clamp(0, scores.shape[1])[:, None]
    t, known = torch.arange(steps + 1, device=tags.device), tags.clamp(0, states - 1)
    before, is_step = functional.pad(known, (1, 0), value=states), t[:-1] < ends
    arcs = 2 * states + 2 + before * states + functional.pad(known, (0, 1))
    arcs = torch.where(t < ends, arcs, states + 1 + before)
    own = torch.where(known == tags, scores.gather(2, known[..., None])[..., 0], math.nan)
    score = own.double().where(is_step, 0).sum(1)
    score += weights.expand(size, -1).gather(1, arcs).where(t <= ends, 0).sum(1)
    is_impossible = (score == -math.inf) & ~totals.isnan()
    totals.sub_(score).masked_fill_(is_impossible, math.inf)
    if values is not None:
        values.scatter_add_(2, known[..., None], -is_step[..., None].to(values.dtype))
        values[is_impossible] = 0
    if counts is not None:
        counts.scatter_add_(1, arcs, -(t <= ends).double())[is_impossible] = 0


def windows(stays: Tensor, leaves: Tensor, batch: Transcripts, width: int, rise: int) -> Tensor:
    (_, frames, positions), device = stays.shape, stays.device
    t, u = torch.arange(frames, device=device), torch.arange(positions, device=device)
    below = functional.pad(stays.double().cumsum(2), (1, 0))
    kept = below[:, :, (u + width).clamp(max=positions)] - below[:, :, :-1]
    kept = kept - functional.pad(leaves[:, :, :-1], (1, 0))
    first = kept.nan_to_num(0).masked_fill(u + width > positions, -2).argmax(2)

    last = (batch.target_lengths.clamp(0, positions - 1) - width + 1).clamp(min=0)
    first = torch.where(t >= batch.lengths[:, None] - 1, last[:, None], first)
    # From the end backwards: a window never falls, and rises no faster than a path can.
    reach = t * rise
    first = (first.flip(1).cummin(1).values - reach.flip(0)).cummax(1).values.flip(1) + reach
    return first.minimum(reach)[:, :, None] + torch.arange(width, device=device)
