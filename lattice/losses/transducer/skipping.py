"""Grids whose arcs may skip frames. Their steps are anti-diagonals, as in the regular `Grid`."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lattice._checks import class_index, number, whole
from lattice._tensors import constant
from lattice.engine.call import Query, make_query
from lattice.engine.picks import pick_log_probs
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Transcripts
from lattice.errors import InputError
from lattice.graphs.transducer import BLANK_OR_LABEL, Move, grid_period
from lattice.kernels.interface.jobs import Reduction
from lattice.kernels.interface.sweeps import Pick
from lattice.limits import require_within
from lattice.losses.transducer.checks import fraction
from lattice.semirings import LOG, Semiring

Durations = Sequence[int] | Tensor


class TDTGrid(NamedTuple):
    """A token-and-duration transducer's counterpart of `Grid`.

    Its scores are [B, steps, (2 + D) * positions], as `with_durations` picks them: the blanks'
    log-probabilities, the labels', and then the logits of each duration.
    """

    frames: int
    positions: int
    durations: tuple[int, ...]
    sigma: float = 0.0
    is_plain: Tensor | None = None  # the draw of `omega`: whether RNN-T's arcs stand in
    normalise: bool = True  # False if the durations' scores are log-probabilities already

    @property
    def skew(self) -> bool:
        return True

    @property
    def by_frame(self) -> bool:
        return False

    @property
    def steps(self) -> int:
        return self.frames + self.positions - 1

    @property
    def states(self) -> int:
        return self.positions

    def query(
        self,
        scores: Tensor,
        batch: Transcripts,
        steps: Tensor,
        precise: bool,
        semiring: Semiring | None = None,
    ) -> Query:
        """The arcs are a blank of each duration, and then a label of each."""
        (size, rows, _), positions, count = scores.shape, self.positions, len(self.durations)
        tokens, skips = scores.split_with_sizes([2 * positions, count * positions], 2)
        if self.normalise:
            skips = normalised_durations(skips, count, steps, batch.target_lengths)
        lowered = tokens - self.sigma if self.sigma != 0 else tokens
        arcs = lowered.view(size, rows, 2, 1, positions) + skips.view(
            size, rows, 1, count, positions
        )
        # A label must land on a real frame, so it cannot take exactly the steps that are left.
        spans = ((-(2**40),),) * count, tuple([(each + 1,) for each in self.durations])
        left = steps[:, None] - torch.arange(rows, device=scores.device)
        is_barred = left.view(size, rows, 1, 1, 1) == constant(spans, torch.int64, scores.device)
        moves = tuple([Move(each, labels) for labels in (0, 1) for each in self.durations])
        plain = []
        if self.is_plain is not None:
            # One graph serves both losses, as reading the draw would synchronise a GPU.
            is_barred, plain = is_barred | self.is_plain, [tokens.where(self.is_plain, -math.inf)]
            moves += BLANK_OR_LABEL
        # Unlike a mask, a sum needs no copy of its gradient.
        arcs = arcs.add_(torch.where(is_barred, -math.inf, 0.0)).flatten(2)
        return skipping_query([arcs, *plain], moves, batch, steps, positions, precise, semiring)

    def loss(self, scores: Tensor, batch: Transcripts, steps: Tensor, how: Reduction) -> Tensor:
        return totals(self.query(scores, batch, steps, how.dtype == torch.float64), how)[0]


def make_tdt_grid(
    frames: int, positions: int, durations: object, sigma: object, omega: object, on: torch.device
) -> TDTGrid:
    """Check TDT's options, and draw on that device whether this call is plain RNN-T."""
    counts, lowering = read_tdt_durations(durations), number(sigma, "sigma")
    share, is_plain = fraction(omega, "omega"), None
    if share > 0:
        draw = torch.rand if share < 1 else torch.zeros
        is_plain = draw((), dtype=torch.float32, device=on) < share
    return TDTGrid(frames, positions, counts, lowering, is_plain)


def read_durations(durations: object, least: int) -> tuple[int, ...]:
    listed = durations.tolist() if isinstance(durations, (Tensor, np.ndarray)) else durations
    if not isinstance(listed, (list, tuple, range)):
        raise InputError(f"durations is {durations!r}, but must be a list of integers")
    counts = [whole(each, f"durations[{at}]", least=least) for at, each in enumerate(listed)]
    # Unlike `int`, this makes `torch.compile` take them as constants.
    constants = tuple(operator.index(each) for each in counts)
    require_within("duration", max([0, *constants]), "the longest of durations is {} frames")
    return constants


def read_tdt_durations(durations: object) -> tuple[int, ...]:
    counts = read_durations(durations, least=0)
    if not any(counts):
        raise InputError(f"durations is {list(counts)}, but a blank needs one of 1 or more")
    return counts


def refuse_beside_durations(**is_set: bool) -> None:
    """Refuse those of RNN-T's options that TDT lacks."""
    for name, each in is_set.items():
        if each:
            raise InputError(f"{name} must be left at its default, as durations is given")


def token_classes(width: int, durations: int, blank: int, name: str) -> tuple[int, int, str]:
    """Return how many of `width` logits are tokens, the blank's class, and those logits' name."""
    if width <= durations:
        raise InputError(
            f"{name} has {width} classes, but needs one for the blank and {durations} for the "
            "durations"
        )
    name += f"[...,:-{durations}]" if durations else ""
    classes = width - durations
    return classes, class_index(blank, "blank", classes, name, from_end=True), name


def with_durations(pick: Pick, classes: int, width: int) -> Pick:
    """Also pick the logits from `classes` to `width` as they are, outside the tokens' softmax."""
    if classes == width:
        return pick
    every = constant(tuple(range(width)[classes:]), torch.int64, pick.columns.device)
    columns = torch.cat([pick.columns, every.expand(*pick.columns.shape[:2], -1)], 2)
    return pick._replace(columns=columns, apart_begin=classes, apart_end=width)


def normalised_durations(
    logits: Tensor, count: int, rows: Tensor, last_positions: Tensor
) -> Tensor:
    """Return the log-softmax over `count` durations of [B, rows, count * positions] `logits`."""
    by_node = logits.unflatten(2, (count, logits.shape[2] // count)).mT
    every = constant(tuple(range(count)), torch.int64, logits.device)
    columns = every.expand(logits.shape[0], by_node.shape[2], -1)
    return pick_log_probs(by_node, Pick(columns, rows, last_positions, False, True))[0]


def skipping_query(
    arcs: list[Tensor],
    moves: tuple[Move, ...],
    batch: Transcripts,
    steps: Tensor,
    positions: int,
    precise: bool,
    semiring: Semiring | None = None,
) -> Query:
    """Return the query about K kinds of `moves`. Joined, `arcs` are [B, steps, K * positions]."""
    graphs = grid_period(moves).expand(None, batch.target_lengths, positions - 1)
    zeros = constant((0.0,), torch.float64, steps.device).expand(*arcs[0].shape[:2], 1)
    return make_query(torch.cat([*arcs, zeros], 2), graphs, steps, semiring or LOG, precise)
