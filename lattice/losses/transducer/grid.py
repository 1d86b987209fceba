"""From the scores of a transducer's nodes to the arguments of a query.

However a loss computes the scores, it lays them out for `transducer_grid`: [B, steps, 2 * states],
with the arc that stays in each state, then the arc that leaves each, and `-inf` off the grid.
Usually a state is a position: its blank stays and its label leaves, as `Pick` writes them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._checks import flag, number, read_reduction
from lattice.engine.call import Query, make_query, result_type
from lattice.engine.jobs import NodePlaces
from lattice.engine.operators.operator import Gradients, operator
from lattice.engine.picks import pick_log_probs
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Transcripts
from lattice.graphs.transducer import BLANK_OR_LABEL, grid_period
from lattice.kernels.interface.jobs import Reduction
from lattice.kernels.interface.sweeps import Pick
from lattice.losses.transducer.checks import read_variant
from lattice.losses.transducer.hat import pick_hat
from lattice.semirings import LOG, Semiring

_FEWEST_BY_FRAME = 256
"""With fewer positions, the memory that `Grid.by_frame` saves is not worth its extra pass."""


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
    def skews_picks(self) -> bool:
        return self.variant == "regular" and not self.by_frame

    @property
    def states(self) -> int:
        return self.frames + 1 if self.by_frame else self.positions

    @property
    def steps(self) -> int:
        return self.frames + self.positions - 1 if self.skew else self.frames

    @property
    def places(self) -> NodePlaces:
        step, states = 2 * self.states, self.states
        if self.by_frame:
            return NodePlaces(self.frames, self.positions, step + 1, step, states, 0)
        return NodePlaces(self.frames, self.positions, step, step * self.skew + 1, 0, states)

    def places_of(self, t: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices of node (t, u)'s blank and label in a sequence's flattened scores."""
        _, _, frame_stride, position_stride, blank, label = self.places
        node = (t * frame_stride).add(u, alpha=position_stride)
        return node + blank, node + label

    def pick(
        self,
        logits: Tensor,
        columns: Tensor,
        batch: Transcripts,
        normalise: bool,
        clamp: float = -1.0,
        hat_blank: int | None = None,
        firsts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return `pick_log_probs` of each node's blank and label, laid out as scores."""
        pick = Pick(
            columns, batch.lengths, batch.target_lengths, self.skews_picks, normalise, firsts=firsts
        )
        if hat_blank is None:
            picks, gate = pick_log_probs(logits, pick, clamp)
        else:
            picks, gate = pick_hat(logits, pick, hat_blank, clamp)
        return self.laid_out(picks), gate

    def laid_out(self, picks: Tensor) -> Tensor:
        """Return the scores, given picks whose skew is `skews_picks`."""
        if not self.by_frame:
            return picks
        t, u = (torch.arange(each, device=picks.device) for each in (self.frames, self.positions))
        places = torch.cat(self.places_of(t[:, None], u), dim=1).flatten()
        size, shape = picks.shape[0], (self.steps, 2 * self.states)
        scores = picks.new_full((size, math.prod(shape)), -math.inf)
        return scores.scatter(1, places.expand(size, -1), picks.flatten(1)).view(size, *shape)

    def query(
        self,
        scores: Tensor,
        batch: Transcripts,
        steps: Tensor,
        precise: bool,
        semiring: Semiring | None = None,
    ) -> Query:
        """Return the query about the arcs' float64 `scores`. `steps` are from `node_columns`."""
        if self.fastemit != 0 or self.delay_penalty != 0 or self.variant == "constrained":
            scores = self._with_options(scores, batch.lengths)
        last = batch.lengths if self.by_frame else batch.target_lengths
        graphs = grid_period(BLANK_OR_LABEL).expand(None, last, scores.shape[2] // 2 - 1)
        return make_query(scores, graphs, steps, semiring or LOG, precise)

    def loss(
        self, scores: Tensor, batch: Transcripts, steps: Tensor, how: Reduction, gate: Any = None
    ) -> Tensor:
        """Return the loss of `query`. The `gate` is from `pick`."""
        return totals(self.query(scores, batch, steps, how.dtype == torch.float64), how, gate)[0]

    def _with_options(self, scores: Tensor, lengths: Tensor) -> Tensor:
        states, first_label = self.states, 0 if self.by_frame else self.states
        if self.fastemit != 0:
            scores = _with_gradient_scaled(
                scores, first_label, first_label + states, 1 + self.fastemit
            )
        if self.delay_penalty != 0:
            like: dict[str, Any] = {"dtype": torch.float64, "device": scores.device}
            step, state = torch.arange(scores.shape[1], **like), torch.arange(states, **like)
            frame = state if self.by_frame else step[:, None].sub(state, alpha=int(self.skew))
            delay = frame.sub(lengths[:, None, None] - 1, alpha=0.5)
            delay = pad(delay, (first_label, states - first_label))
            scores = scores.sub(delay, alpha=self.delay_penalty)
        if self.variant == "constrained":
            next_blanks = pad(scores[:, :, 1:states], (0, 1), value=-math.inf)
            scores = scores + pad(next_blanks, (states, 0))
        return scores


def _scale_gradient(ctx: Any, by_scores: Tensor) -> Gradients:
    (begin, end, factor), scaled = ctx.options, by_scores.clone()
    scaled[:, :, begin:end].mul_(factor)
    return (scaled,)


@operator(
    fake=lambda scores, *_: torch.empty_like(scores),
    backward=_scale_gradient,
    save=lambda ctx, _, scores, *options: setattr(ctx, "options", options),
)
def _with_gradient_scaled(scores: Tensor, begin: int, end: int, factor: float) -> Tensor:
    """Return `scores`, whose columns from `begin` to `end` get `factor` times their gradient."""
    return scores.clone()


def make_grid(
    frames: int, positions: int, variant: object, delay_penalty: object, fastemit: object = 0.0
) -> Grid:
    """Check the options of a grid, and choose what its states are."""
    variant = read_variant(variant)
    is_tall = variant == "regular" and positions >= _FEWEST_BY_FRAME and positions > 2 * frames
    options = number(delay_penalty, "delay_penalty"), number(fastemit, "fastemit", least=0)
    return Grid(frames, positions, variant, *options, bool(is_tall))


def reduction_for(like: Tensor, reduction: object, zero_infinity: object) -> Reduction:
    """Check how a transducer's totals are reduced. The loss has the type that suits `like`."""
    zero_infinity = flag(zero_infinity, "zero_infinity")
    return Reduction(read_reduction(reduction), zero_infinity, None, result_type(like))
