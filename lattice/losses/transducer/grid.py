"""From the scores of a transducer's nodes to the arguments of a query.

However a loss computes the scores, it lays them out for `transducer_grid`: [B, steps, 2 * states],
with the arc that stays in each state, then the arc that leaves each, and `-inf` off the grid.
Usually a state is a position: its blank stays and its label leaves, as `Pick` writes them.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from lattice._checks import number, one_of
from lattice.engine.backends import result_type
from lattice.engine.launches import grids, saves_launches
from lattice.engine.picks import Picked
from lattice.graphs.batch import GraphBatch
from lattice.graphs.layouts.band import BandTensors
from lattice.graphs.transducer import grid_batch, transducer_grid
from lattice.kernels.interface import NO_COLUMN, Pick
from lattice.losses.common.transcripts import Transcripts
from lattice.losses.transducer.hat import pick_arcs
from lattice.queries import total_score

Tensor = torch.Tensor

VARIANTS = ("regular", "modified", "constrained")


_FEWEST_BY_FRAME = 256
"""With fewer positions, the memory that `Grid.by_frame` saves is not worth its extra pass."""


class Layout(NamedTuple):
    """What a batch's grids need besides their scores."""

    columns: Tensor  # [B, positions, 2]: the classes of each position's blank and label
    graphs: GraphBatch
    steps: Tensor  # [B]


class Grid(NamedTuple):
    """The size of a batch's grids, and the options that decide their arcs."""

    frames: int
    positions: int
    variant: str = "regular"
    delay_penalty: float = 0.0
    fastemit: float = 0.0
    by_frame: bool = False
    """Whether a state is a frame instead, so that a label stays and a blank leaves. There are
    T + U steps, so for U far above T, U states would take memory of the order of U^2."""

    @property
    def skew(self) -> bool:
        """Whether a step is an anti-diagonal, rather than a frame."""
        return self.variant == "regular"

    @property
    def states(self) -> int:
        return self.frames + 1 if self.by_frame else self.positions

    @property
    def steps(self) -> int:
        return self.frames + self.positions - 1 if self.skew else self.frames

    def places(self, t: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices of node (t, u)'s blank and label in a sequence's flattened scores."""
        stays = (t + u if self.skew else t) * (2 * self.states) + (t if self.by_frame else u)
        leaves = stays + self.states
        return (leaves, stays) if self.by_frame else (stays, leaves)

    def pick(
        self,
        logits: Tensor,
        columns: Tensor,
        batch: Transcripts,
        normalise: bool,
        clamp: float = -1,
        hat_blank: int | None = None,
    ) -> Picked:
        """Return `pick_arcs` of each node's blank and label, laid out as scores."""
        skew = self.skew and not self.by_frame
        pick = Pick(columns, batch.lengths, batch.target_lengths, skew, normalise)
        picked = pick_arcs(logits, pick, hat_blank, clamp)
        if not self.by_frame:
            return picked
        t, u = (torch.arange(each, device=logits.device) for each in (self.frames, self.positions))
        places = torch.cat(self.places(t[:, None], u), dim=1).flatten()
        size, shape = logits.shape[0], (self.steps, 2 * self.states)
        scores = picked.log_probs.new_full((size, math.prod(shape)), -math.inf)
        scores = scores.scatter(1, places.expand(size, -1), picked.log_probs.flatten(1))
        return picked._replace(log_probs=scores.view(size, *shape))

    def lay_out(self, batch: Transcripts, blank: int) -> Layout:
        """Return the layout of `batch`."""
        lengths, targets, target_lengths = batch
        last_states = lengths if self.by_frame else target_lengths
        if saves_launches(targets) and len(targets) > 0:
            sizes = self.positions, self.states, self.skew
            columns, steps, *band = grids(
                targets, lengths, target_lengths, last_states, blank, *sizes
            )
            return Layout(columns, grid_batch(BandTensors(*band)), steps)
        return Layout(
            columns=with_blanks(next_labels(targets, self.positions), blank),
            graphs=transducer_grid(last_states, self.states - 1),
            steps=lengths + target_lengths if self.skew else lengths,
        )

    def query(
        self, scores: Tensor, batch: Transcripts, layout: Layout
    ) -> tuple[Tensor, GraphBatch, Tensor]:
        """Return the arcs' scores, the graphs and their numbers of steps."""
        if self.fastemit != 0 or self.delay_penalty != 0 or self.variant == "constrained":
            scores = self._with_options(scores, batch.lengths)
        return scores, layout.graphs, layout.steps

    def totals(self, scores: Tensor, batch: Transcripts, layout: Layout, like: Tensor) -> Tensor:
        """Return [B] totals of the float64 `scores`, as precise as the user's tensor `like`."""
        query = self.query(scores, batch, layout)
        return total_score(*query, validate=False, dtype=result_type(like))

    def _with_options(self, scores: Tensor, lengths: Tensor) -> Tensor:
        stays, leaves = scores[:, :, : self.states], scores[:, :, self.states :]
        blanks, labels = (leaves, stays) if self.by_frame else (stays, leaves)
        if self.fastemit != 0:
            finite = torch.where(labels.isfinite(), labels, 0.0)
            labels = labels + self.fastemit * (finite - finite.detach())
        if self.delay_penalty != 0:
            step, state = (torch.arange(each, device=scores.device) for each in labels.shape[1:])
            frame = state if self.by_frame else step[:, None] - state * self.skew
            middle = (lengths[:, None, None] - 1).double() / 2
            labels = labels + self.delay_penalty * (middle - frame)
        if self.variant == "constrained":
            labels = labels + pad(blanks[:, :, 1:], (0, 1), value=-math.inf)
        return torch.cat([labels, blanks] if self.by_frame else [blanks, labels], dim=2)


def make_grid(
    frames: int, positions: int, variant: object, delay_penalty: object, fastemit: object = 0.0
) -> Grid:
    """Check the options of a grid, and choose what its states are."""
    variant = one_of(variant, "variant", VARIANTS)
    is_tall = variant == "regular" and positions >= _FEWEST_BY_FRAME and positions > 2 * frames
    return Grid(
        frames=frames,
        positions=positions,
        variant=variant,
        delay_penalty=number(delay_penalty, "delay_penalty"),
        fastemit=number(fastemit, "fastemit", least=0),
        by_frame=bool(is_tall),
    )


def next_labels(targets: Tensor, positions: int) -> Tensor:
    """Return [B, positions]: the class that leaves each position, or `NO_COLUMN`."""
    labels = targets[:, :positions].clamp(min=NO_COLUMN)
    return pad(labels, (0, positions), value=NO_COLUMN)[:, :positions]


def with_blanks(labels: Tensor, *blanks: int) -> Tensor:
    """Return [..., K] columns to pick: the blanks, and then the label."""
    return torch.stack([*(torch.full_like(labels, blank) for blank in blanks), labels], dim=-1)
