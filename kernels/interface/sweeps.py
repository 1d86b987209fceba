"""The sweeps, the walks back through them, and the fused log-softmax."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from lattice.graphs.layouts.layout import CompiledBatch, Incoming, Layout
from lattice.kernels.interface.jobs import Jobs, Reduction
from lattice.semirings import Semiring

NO_COLUMN = -1
"""A pick of this column is `-inf`."""

TOP_LOGIT = -2
"""A pick of this column reads the node's largest logit, taken as a constant."""

LARGEST_CHANGE = 1e150
"""A finite part of a `Direction` is clipped to this, so that no sum of them overflows."""

LARGE_LOGIT = 64.0
"""A frame's largest logit is taken out of its scores if it is larger than this in size.

A large one would swamp the total. A small one stays, because subtracting it in float32 would round.
"""


MIXING = (0x21F0AAAD, 0x735A2D97)
"""The multipliers of the hash that gives a walker its 32 random bits for a step.

`uniform` in `reference/walks.py` defines it. It hashes `seed + step`, so what is drawn depends
neither on threads nor on how a sweep is cut into pieces.
"""


class Direction(NamedTuple):
    """A change of the scores and weights. Where those are `-inf`, it is ignored."""

    scores: torch.Tensor  # the type, shape and strides of the sweep's scores
    arcs: Layout  # the graphs' own, but for the weights


class Narrowed(NamedTuple):
    """Marks a sweep whose scores hold only the columns in use. See `Sweeps.normalise`."""

    width: int  # W: the scores' first W columns are those of `Posteriors.columns`
    posteriors: torch.Tensor | None  # [B, T, W] zeros, if the posteriors must go there


class Sweep(NamedTuple):
    """A sum over the paths of B graphs with at most S states.

    In the `Expectation` semiring every log, given or returned, is complex128, with its derivative
    along `direction` as the imaginary part. Posteriors and counts are replaced by their
    derivatives. A `Selective` semiring has no posteriors, and no other has a best path.
    """

    scores: torch.Tensor  # [B, T, C] float32 or float64, any strides
    lengths: torch.Tensor  # [B] int64
    graphs: CompiledBatch  # B graphs, or one for all
    start: torch.Tensor  # [B or 1, S] float64, in place of the graphs' own
    final: torch.Tensor  # [B or 1, S] float64, likewise
    semiring: Semiring
    precise: bool  # whether results need float64's precision, which float64 scores may not
    counts: bool  # whether to count each arc, for graphs whose labels go by arc
    classes: int  # C, even if the scores are `narrowed`
    all_steps: int = 0  # T of the whole, if this is a checkpoint's piece
    narrowed: Narrowed | None = None
    direction: Direction | None = None  # given in `Expectation`, and in no other semiring


Normalised = tuple[Sweep, torch.Tensor, torch.Tensor]
"""A sweep over the log-softmax of [B, T, C] logits, which is not stored. Every path takes one class
of each frame, so normalising moves all of a sequence's paths alike. The parts are:

- a sweep over the logits, less each `LARGE_LOGIT`, and NaN where the softmax is;
- [B] float64 shifts, which are finite, to add to its totals;
- [B, T, 2] float64: each frame's normalisers, as `Backend.pick` gives them.
"""


class Posteriors(NamedTuple):
    """The result of both sweeps, for W of the C columns. If W is C, they are in their own order."""

    total: torch.Tensor  # [B] float64: `-inf` without a path, NaN if one uses NaN or `+inf`
    values: torch.Tensor  # [B, T, W] of the scores' type: 0 in padding, NaN if the total is
    columns: torch.Tensor | None  # [B, W] int64: each value's column, or -1; None if W is C
    beta: torch.Tensor | None  # [B, S] float64 at step 0, before the leak, if the total is finite
    counts: torch.Tensor | None  # [B, N] float64 in the order of `arc_list`, likewise
    # If they cost a back end nothing, [B, 2 * S + N]: how often paths start and end in each state,
    # and then `counts`. They are 0 without a path, and NaN if the total is.
    all_counts: torch.Tensor | None = None
    last_alpha: torch.Tensor | None = None  # what `advance` returns, if the back end has it anyway


class Backtrace(NamedTuple):
    """Each sequence's best path. In padding, and where the total is not finite, all else is -1."""

    total: torch.Tensor  # [B] float64
    first: torch.Tensor  # [B] int64: the state at step 0
    labels: torch.Tensor  # [B, T] int64: this and the rest are fields of `Incoming`
    states: torch.Tensor  # [B, T] int64: `dst`
    arcs: torch.Tensor  # [B, T] int64: `number`


class Trail(NamedTuple):
    """What a walk back reads. An arc's value at a step is `(alpha[src] + weight) + score`."""

    scores: torch.Tensor  # [B, T, C] as in a `Sweep`
    lengths: torch.Tensor  # [B] int64, from 0 to T
    alpha: torch.Tensor  # [B, T + 1, S] from `Backend.alphas`
    incoming: Incoming
    with_arcs: bool  # whether `Walks.arcs` is wanted


class Walkers(NamedTuple):
    """K paths of each sequence, which have been followed back from their ends to one step."""

    state: torch.Tensor  # [B, K] int64; -1 for a walker without a path, or with no arc to take
    score: torch.Tensor  # [B, K] float64


class Walks(NamedTuple):
    """The walkers at step 0, and their arcs as fields of `Incoming`. Padding is -1."""

    walkers: Walkers
    origin: torch.Tensor | None  # [B, K] the given walker that each continues; None if itself
    labels: torch.Tensor  # [B, K, T] int64
    states: torch.Tensor  # [B, K, T] int64: `dst`
    arcs: torch.Tensor  # [B, K, T] int32: `number`; [B, K, 0] if that is not wanted


class Upstream(NamedTuple):
    """The gradient by each sequence's total, as two factors that a kernel multiplies itself."""

    by_result: torch.Tensor  # [B] float64; with `factors`, also [] or float32
    factors: torch.Tensor | None = None  # [B] float64

    def whole(self) -> torch.Tensor:
        return self.by_result if self.factors is None else self.factors * self.by_result


class GradientShape(NamedTuple):
    """How the gradient by [B, T, C] scores is stored."""

    sizes: list[int]  # B, T and C
    dtype: torch.dtype
    time_major: bool  # whether it lies in memory as [T, B, C]

    def empty(self, like: torch.Tensor) -> torch.Tensor:
        """Return such a tensor, unset, on the device of `like`."""
        size, steps, classes = self.sizes
        if self.time_major:
            return like.new_empty_strided(
                self.sizes, (classes, size * classes, 1), dtype=self.dtype
            )
        return like.new_empty(size, steps, classes, dtype=self.dtype)


class Pick(NamedTuple):
    """Which K log-probabilities to take from each node of [B, T, U, V] logits.

    Node (t, u) is the V logits of frame t at position u. Its pick k lands at
    `[b, t + u * skew, k * U + u]` of a float64 tensor that is `-inf` everywhere else.
    """

    columns: torch.Tensor  # [B, U, K] int64
    lengths: torch.Tensor  # [B] int64: later frames are padding
    last_positions: torch.Tensor  # [B] int64: later positions are padding
    skew: bool
    normalise: bool  # False if the logits are log-probabilities already
    # The classes in this range are left out of the softmax. A pick of one is its logit as it is.
    apart_begin: int = 0
    apart_end: int = 0
    # [B, T] int64, if the logits hold only a window of each frame's positions: its first. A frame
    # whose window begins below 0 is padding.
    firsts: torch.Tensor | None = None

    def picked_shape(self, logits: torch.Tensor) -> tuple[int, int, int]:
        (size, frames, _, _), (_, positions, count) = logits.shape, self.columns.shape
        return size, frames + positions - 1 if self.skew else frames, count * positions


class Sweeps(Protocol):
    """The kernels for some layouts in some semirings: a module with these functions."""

    def total(self, sweep: Sweep) -> torch.Tensor:
        """Return [B] float64, in memory that does not grow with T."""

    def alphas(self, sweep: Sweep) -> torch.Tensor:
        """Return [B, T + 1, S] float64, after the leak, and `-inf` in padding."""

    def advance(self, sweep: Sweep, later_steps: int) -> torch.Tensor:
        """Return [B, S] float64: alpha at the last step, before the leak.

        It may be `-inf` for a state that reaches no final state in up to `later_steps` more.
        """

    def best_path(self, sweep: Sweep, incoming: Incoming | None, budget: float) -> Backtrace:
        """Trace a selective sweep back: from the lowest best final state, by the first best arc.

        An arc's value is `(alpha + weight) + score` in float64, so that all back ends tie alike.
        Without `incoming`, the graphs are a band, and the arcs are in the order of its slots.
        """

    def row_bytes(self, sweep: Sweep) -> int:
        """Return the least memory that `posteriors` or `best_path` needs for each step of alpha."""

    def posteriors(self, sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
        """Return `width` columns, enough for all labels. It is C unless the back end is `cpu`.

        A back end may use more than the least memory for alpha, up to `budget` bytes.
        """

    def normalise(self, sweep: Sweep, width: int, reserve: bool) -> Normalised:
        """Return a sweep that keeps `width` columns, given one over logits of any floating type.

        With `reserve`, it may put the posteriors in memory that can later hold the gradient.
        """


class Swept(NamedTuple):
    """A sweep's totals, and fields of `Posteriors` and `Normalised` that are None unless wanted."""

    total: torch.Tensor
    values: torch.Tensor | None
    all_counts: torch.Tensor | None
    columns: torch.Tensor | None
    normalisers: torch.Tensor | None
    shifts: torch.Tensor | None = None
    factors: torch.Tensor | None = None  # if `total` is the loss already: see `Jobs.reduce`


Exactly = Callable[[Sweep], Swept]


class FirstTry(Protocol):
    """A quicker way to a whole sweep's results, which knows where it has failed."""

    def __call__(
        self,
        sweep: Sweep,
        width: int,
        are_logits: bool,
        reserve: bool,
        budget: int,
        exactly: Exactly,
        offsets: torch.Tensor | None,
        reduction: Reduction | None,
    ) -> Swept | None:
        """Return None to decline. `exactly` serves for sequences that fail.

        The other arguments are as in `Sweeps`, but a `width` of 0 asks for the totals alone. The
        last two are those of `Jobs.reduce`, which it may do on its way.
        """


class Backend(Jobs, Protocol):
    """A package with these functions. It may also have `FIRST_TRIES` and `sweep_by_step`."""

    def sweeps_for(self, semiring: type[Semiring]) -> dict[type[Layout], Sweeps]:
        """Return the layouts that it can sweep, with their kernels. The first that suits is used.

        Bands and the sparse layout must be among them.
        """

    def draw_back(self, trail: Trail, walkers: Walkers, seeds: torch.Tensor) -> Walks:
        """Let each walker take arcs in proportion to the exp of their values, by `seeds` [B, K].

        Its score gains their weights and scores.
        """

    def best_back(self, trail: Trail, walkers: Walkers) -> Walks:
        """Keep, at each step, the K best of all walkers with all the arcs into their states.

        A score falls by as much as the arc's value lies below the best value into that state.
        Walker 0 must be a best one. It stays walker 0, and always takes the first best arc.
        """

    def spread(
        self,
        values: torch.Tensor,
        columns: torch.Tensor | None,
        upstream: Upstream,
        shape: GradientShape,
    ) -> torch.Tensor:
        """Return [B, T, C]: the posteriors times `upstream`, exactly 0 where that is 0."""

    def pick(self, logits: torch.Tensor, pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the picks, and each node's maximum and sum of exponentials, [B, T, U, 2].

        `logits` has any floating type and strides.
        """

    def unpick(
        self,
        logits: torch.Tensor,
        pick: Pick,
        normalisers: torch.Tensor,
        gradient: torch.Tensor,
        limit: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return the contiguous gradient by the logits, clipped to `limit` [B] float64, if any.

        `gradient` is by the picks, and must be 0 wherever they are `-inf`.
        """

    def spread_less_softmax(
        self,
        logits: torch.Tensor,
        normalisers: torch.Tensor,
        values: torch.Tensor,
        columns: torch.Tensor | None,
        upstream: Upstream,
        shape: GradientShape,
        overwrite: bool,
    ) -> torch.Tensor:
        """As `spread`, with the softmax taken from each frame whose posteriors are not all 0.

        With `overwrite`, the result may take the memory of `values`.
        """
