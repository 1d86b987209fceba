"""The small jobs around a sweep.

Each takes microseconds as one kernel, and tens of them as tensor operations. The reference back end
has them in plain torch, and another back end may borrow those.
"""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lattice.graphs.expand.periodic import Period
from lattice.graphs.layouts.layout import CompiledBatch

LEAST_MASS = 1e-130
"""The smallest sum of `pick_sums` that is trusted. Its square cannot underflow."""


class Transcripts(NamedTuple):
    """A batch's sizes and labels. Once they are read, they are int64 on the scores' device."""

    lengths: Tensor  # [B]
    targets: Tensor  # [B, U] with any padding; or, before that, all of them in one vector
    target_lengths: Tensor  # [B]


class Reduction(NamedTuple):
    """How [B] totals become a loss. It is minus each total, divided by any `per`."""

    kind: str  # "none", "sum", or "mean", which is 0 for an empty batch
    zero_infinity: bool  # whether a total of `-inf` counts 0
    per: Tensor | None  # [B] int64, which counts as 1 at least
    dtype: torch.dtype

    def loss(self, totals: Tensor) -> Tensor:
        """Return the loss in plain torch, differentiably."""
        totals = totals.masked_fill(totals == -math.inf, 0.0) if self.zero_infinity else totals
        losses = 0.0 - (totals if self.per is None else totals / self.per.clamp(min=1))
        losses = losses / totals.shape[0] if self.kind == "mean" else losses
        return (losses if self.kind == "none" else losses.sum()).to(self.dtype)


NO_REDUCTION = Reduction("", False, None, torch.float64)
"""Leaves the totals as they are."""


class ChainPaths(NamedTuple):
    """A path of each sequence through a `markov_chain` of S states."""

    scores: Tensor  # [B, T, S]
    lengths: Tensor  # [B]
    # [B or 1, (S + 1) * (S + 2)] float64: S + 1 start weights, as many final ones, and a row of
    # arcs from each state. Paths start in state S.
    weights: Tensor
    tags: Tensor  # [B, T] int64: the state after each step


class Sums(NamedTuple):
    """Picks from the log-softmax of `left[t] + right[u]`, and what their gradient needs."""

    picks: Tensor  # [B, T, U, 2]; padding holds anything
    normalisers: Tensor  # [B, T, U, 3], in the back end's own terms
    left_exp: Tensor  # [B, T, V]: each row's exponentials, relative to its largest
    right_exp: Tensor  # [B, U, V]


def empty_sums(left: Tensor, right: Tensor, *_: object) -> Sums:
    """Return tensors shaped like those of `Jobs.pick_sums`."""
    grid = *left.shape[:2], right.shape[1]
    shapes = (*grid, 2), (*grid, 3), left.shape, right.shape
    return Sums(*(left.new_empty(*each, dtype=torch.float64) for each in shapes))


class Jobs(Protocol):
    """The part of a `Backend` that is no sweep."""

    def first_bad_label(
        self, targets: Tensor, counts: Tensor, units: int, reserved: tuple[int, ...]
    ) -> int:
        """Return the flat index of the first target that is `reserved` or not below `units`, or -1.

        The tensors are on the host, and `counts` have been checked. Padding is skipped.
        """

    def pad(self, given: Transcripts, width: int) -> Transcripts:
        """Return tensors of any type as int64, with concatenated targets as rows of `width`."""

    def expand(
        self,
        period: Period,
        units: Tensor | None,
        counts: Tensor,
        width: int,
        pending_weight: float,
        is_kept: bool,
    ) -> CompiledBatch:
        """Return `period.tensors`. Unless `is_kept`, this thread's next call may reuse them."""

    def node_columns(
        self, batch: Transcripts, blank: int, positions: int, skew: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the columns of a `Pick` of each position's blank and label, and [B] the steps.

        A position past the targets has `NO_COLUMN`. With `skew`, the steps count the targets too.
        """

    def reduce(
        self, totals: Tensor, offsets: Tensor | None, reduction: Reduction
    ) -> tuple[Tensor, Tensor]:
        """Return the loss of float64 `totals` plus `offsets`, and its [B] derivatives by them.

        That by a total of `+inf`, which only `subtract_paths` gives, is 0.
        """

    def subtract_paths(
        self, paths: ChainPaths, totals: Tensor, values: Tensor | None, counts: Tensor | None
    ) -> None:
        """Take each path's score from `totals`, and its derivatives from theirs, all in place.

        The start weights' counts are left alone. An impossible path gives `+inf` and derivatives
        of 0, unless the total is NaN. A tag that is no state gives NaN.
        """

    def windows(
        self, stays: Tensor, leaves: Tensor, batch: Transcripts, width: int, rise: int
    ) -> Tensor:
        """Return [B, T, width] int64: consecutive positions for each frame, which hold a path.

        `stays` and `leaves` [B, T, U], with equal strides, are the posteriors of the arcs that keep
        and advance the position. A frame's best window has the most of the former, less the one of
        the latter that enters it. Windows are then lowered until they never fall, and raised until
        none rises by more than `rise`.
        """

    def pick_sums(self, left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts) -> Sums:
        """Pick the [B, U, 2] `columns`, without making the [B, T, U, V] sums.

        A node's normaliser is an entry of one product of exponentials, unless that is below
        `LEAST_MASS`.
        """

    def unpick_sums(
        self, left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts, sums: Sums
    ) -> tuple[Tensor, Tensor]:
        """Return the gradients by both terms, where `sums.picks` is that by the picks.

        It must be 0 in padding, and wherever the picks are `-inf`.
        """
