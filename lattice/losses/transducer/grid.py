"""From the scores of a transducer's nodes to the arguments of a query.

However a loss computes the scores, it lays them out as `Pick` does: [B, steps, 2 * positions],
with every position's blank and then every position's label, and `-inf` off the grid.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from lattice._checks import number, one_of
from lattice.engine.backends import result_type
from lattice.graphs.batch import GraphBatch
from lattice.graphs.transducer import transducer_grid
from lattice.kernels.interface import NO_COLUMN
from lattice.losses.common.transcripts import Transcripts
from lattice.queries import total_score

Tensor = torch.Tensor

VARIANTS = ("regular", "modified", "constrained")


class Grid(NamedTuple):
    """The options that decide a grid's arcs."""

    variant: str = "regular"
    delay_penalty: float = 0.0
    fastemit: float = 0.0

    @property
    def skew(self) -> bool:
        """Whether a step is an anti-diagonal, rather than a frame."""
        return self.variant == "regular"

    def shape(self, size: int, frames: int, positions: int) -> tuple[int, int, int]:
        return size, frames + positions - 1 if self.skew else frames, 2 * positions

    def place(self, t: Tensor, u: Tensor, positions: int) -> Tensor:
        """Return the index of node (t, u)'s blank in a sequence's flattened scores.

        Its label lies `positions` further on.
        """
        return (t + u if self.skew else t) * (2 * positions) + u

    def query(self, scores: Tensor, batch: Transcripts) -> tuple[Tensor, GraphBatch, Tensor]:
        """Return the arcs' scores, the graphs and their numbers of steps."""
        lengths, _, target_lengths = batch
        positions = scores.shape[2] // 2
        if self.fastemit != 0 or self.delay_penalty != 0 or self.variant == "constrained":
            blanks, emits = scores[:, :, :positions], scores[:, :, positions:]
            if self.fastemit != 0:
                finite = torch.where(emits.isfinite(), emits, 0.0)
                emits = emits + self.fastemit * (finite - finite.detach())
            if self.delay_penalty != 0:
                frame = torch.arange(scores.shape[1], device=scores.device)[:, None]
                frame = (
                    frame - torch.arange(positions, device=scores.device) if self.skew else frame
                )
                middle = (lengths[:, None, None] - 1).double() / 2
                emits = emits + self.delay_penalty * (middle - frame)
            if self.variant == "constrained":
                emits = emits + pad(blanks[:, :, 1:], (0, 1), value=-math.inf)
            scores = torch.cat([blanks, emits], dim=2)
        graphs = transducer_grid(target_lengths, positions - 1)
        return scores, graphs, lengths + target_lengths if self.skew else lengths

    def totals(self, scores: Tensor, batch: Transcripts, like: Tensor) -> Tensor:
        """Return [B] totals of the float64 `scores`, as precise as the user's tensor `like`."""
        return total_score(*self.query(scores, batch), validate=False, dtype=result_type(like))


def read_options(variant: object, delay_penalty: object, fastemit: object = 0.0) -> Grid:
    """Check the options of a grid."""
    return Grid(
        one_of(variant, "variant", VARIANTS),
        number(delay_penalty, "delay_penalty"),
        number(fastemit, "fastemit", least=0),
    )


def next_labels(targets: Tensor, positions: int) -> Tensor:
    """Return [B, positions]: the class that leaves each position, or `NO_COLUMN`."""
    return pad(targets[:, :positions].clamp(min=NO_COLUMN), (0, positions), value=NO_COLUMN)[
        :, :positions
    ]


def with_blanks(labels: Tensor, *blanks: int) -> Tensor:
    """Return [..., K] columns to pick: the blanks, and then the label."""
    return torch.stack([*(torch.full_like(labels, blank) for blank in blanks), labels], dim=-1)
