"""Transducers whose arcs may skip frames: token-and-duration (TDT), and multi-blank."""

import math
import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from lattice._checks import Integers, class_index, number, whole
from lattice.engine.backends import result_for, result_type
from lattice.engine.picks import pick_log_probs
from lattice.errors import InputError
from lattice.graphs.transducer import Move, countdown_grid
from lattice.kernels.interface import Pick
from lattice.limits import require_within
from lattice.losses.common.reduction import read_reduction, reduce
from lattice.losses.common.transcripts import Transcripts
from lattice.losses.transducer.checks import Limits, Size, fraction, read_batch
from lattice.losses.transducer.grid import next_labels, with_blanks
from lattice.losses.transducer.module import ModuleWithExtras
from lattice.losses.transducer.rnnt import read_grid
from lattice.queries import total_score

Tensor = torch.Tensor
Durations = Sequence[int] | Tensor


def tdt_loss(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    durations: Durations,
    blank: int = -1,
    reduction: str | int = "mean",
    *,
    sigma: float = 0.0,
    omega: float = 0.0,
    zero_infinity: bool = False,
    validate: bool = True,
) -> Tensor:
    """Return the loss of a token-and-duration transducer (Xu et al., ICML 2023).

    A node predicts a token and, with a softmax of its own, how many frames to advance. A blank
    advances at least one. A label must land on a real frame, and a path ends with a blank that
    lands exactly on the sequence's length. The other arguments are those of `rnnt_loss`.

    Args:
        logits: [B, T, U + 1, V + D]: the tokens, and then one for each duration.
        durations: D numbers of frames, such as `[0, 1, 2, 3, 4]`.
        blank: the blank's class among the V tokens. A negative one counts from their end.
        sigma: is subtracted from each token's log-probability, which favours long durations.
        omega: the probability that the call returns `rnnt_loss` of the tokens instead, without
            `sigma`. It draws once, from torch's generator on the device of `logits`.

    >>> tdt_loss(torch.zeros(1, 2, 1, 4), [[]], [2], [0], [1, 2])  # -ln(1 / 16 + 1 / 4)
    tensor(1.1632)
    """
    scores, reduction = read_grid(logits, "logits"), read_reduction(reduction)
    durations, sigma = _read_durations(durations, least=0), number(sigma, "sigma")
    omega = fraction(omega, "omega")
    size, frames, positions, width = scores.shape
    count, classes = len(durations), width - len(durations)
    if not any(durations):
        raise InputError(f"durations is {list(durations)}, but a blank needs one of 1 or more")
    if classes < 1:
        raise InputError(
            f"logits has {width} classes, but needs one for the blank and {count} for the durations"
        )
    tokens_name = f"logits[...,:-{count}]"
    blank = class_index(blank, "blank", classes, tokens_name, from_end=True)
    limits = Limits(
        Size(frames, "logits"), Size(positions, "logits"), Size(classes, tokens_name), blank
    )
    batch, _ = read_batch(scores, targets, logit_lengths, target_lengths, limits, validate)

    by_token, by_duration = scores.split([classes, count], dim=3)
    tokens = _picks(by_token, with_blanks(next_labels(batch.targets, positions), blank), batch)
    every = torch.arange(count, device=scores.device).expand(size, positions, -1)
    skips = _picks(by_duration, every, batch).unbind(2)  # [B, steps, positions] each
    blanks, labels = (tokens - sigma).unbind(2)
    step, u = (torch.arange(each, device=scores.device) for each in (tokens.shape[1], positions))
    left = batch.lengths[:, None, None] - (step[:, None] - u)
    arcs, moves = [], []
    for skip, duration in zip(skips, durations, strict=True):
        arcs.append(torch.where(duration < left, labels + skip, -math.inf))
        moves.append(Move(duration, labels=1))
        if duration > 0:
            arcs.append(blanks + skip)
            moves.append(Move(duration, labels=0))
    if omega > 0:
        arcs, moves = _sometimes_plain(arcs, moves, tokens, omega)
    totals = _totals(torch.cat(arcs, dim=2), moves, batch, scores)
    return result_for(logits, reduce(totals, reduction, zero_infinity))


def _sometimes_plain(
    arcs: list[Tensor], moves: list[Move], tokens: Tensor, omega: float
) -> tuple[list[Tensor], list[Move]]:
    """Return the arcs or, with probability `omega`, only RNN-T's two, which score `tokens`.

    One graph serves both, so the draw need not be read. That would synchronise a GPU, and break a
    trace.
    """
    draw = torch.rand if omega < 1 else torch.zeros
    is_plain = draw((), dtype=torch.float32, device=tokens.device) < omega
    arcs, moves = [each.masked_fill(is_plain, -math.inf) for each in arcs], list(moves)
    for move, plain in zip((Move(1, labels=0), Move(0, labels=1)), tokens.unbind(2), strict=True):
        if move not in moves:
            moves.append(move)
            arcs.append(torch.full_like(plain, -math.inf))
        at = moves.index(move)
        arcs[at] = torch.where(is_plain, plain, arcs[at])
    return arcs, moves


def multi_blank_rnnt_loss(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    durations: Durations,
    blank: int = -1,
    reduction: str | int = "mean",
    *,
    sigma: float = 0.0,
    zero_infinity: bool = False,
    validate: bool = True,
) -> Tensor:
    """Return the RNN-T loss with big blanks, which advance several frames at once.

    A path ends with a blank that lands exactly on the sequence's length. The other arguments are
    those of `rnnt_loss`.

    Args:
        logits: [B, T, U + 1, V], where V counts all blanks.
        durations: the frames of each big blank, such as `[2, 4, 8]`. Big blank i is the class
            `blank - 1 - i`.
        blank: the class of the ordinary blank. A negative one counts from the end.
        sigma: is subtracted from every log-probability, which favours big blanks.

    >>> multi_blank_rnnt_loss(torch.zeros(1, 2, 1, 3), [[]], [2], [0], [2])  # -ln(1 / 9 + 1 / 3)
    tensor(0.8109)
    """
    scores, reduction = read_grid(logits, "logits"), read_reduction(reduction)
    durations, sigma = _read_durations(durations, least=1), number(sigma, "sigma")
    frames, positions, classes = (Size(each, "logits") for each in scores.shape[1:])
    blank = class_index(blank, "blank", classes.value, "logits", from_end=True)
    if blank < len(durations):
        raise InputError(
            f"blank is class {blank}, but needs {len(durations)} classes below it, "
            "a big blank for each of the durations"
        )
    limits = Limits(frames, positions, classes, blank, len(durations))
    batch, _ = read_batch(scores, targets, logit_lengths, target_lengths, limits, validate)
    blanks = [blank - at for at in range(len(durations) + 1)]
    arcs = _picks(scores, with_blanks(next_labels(batch.targets, positions.value), *blanks), batch)
    moves = [*[Move(duration, labels=0) for duration in (1, *durations)], Move(0, labels=1)]
    totals = _totals(arcs.flatten(2) - sigma, moves, batch, scores)
    return result_for(logits, reduce(totals, reduction, zero_infinity))


def _read_durations(durations: object, least: int) -> tuple[int, ...]:
    listed = durations.tolist() if isinstance(durations, (Tensor, np.ndarray)) else durations
    if not isinstance(listed, (list, tuple, range)):
        raise InputError(f"durations is {durations!r}, but must be a list of integers")
    counts = [whole(each, f"durations[{at}]", least=least) for at, each in enumerate(listed)]
    # Unlike `int`, this makes `torch.compile` take them as constants.
    constants = tuple(operator.index(each) for each in counts)
    require_within("duration", max([0, *constants]), "the longest of durations is {} frames")
    return constants


def _picks(logits: Tensor, columns: Tensor, batch: Transcripts) -> Tensor:
    """Return [B, steps, K, positions] log-probabilities, by anti-diagonal."""
    pick = Pick(columns, batch.lengths, batch.target_lengths, skew=True, normalise=True)
    log_probs = pick_log_probs(logits, pick).log_probs
    return torch.unflatten(log_probs, 2, (columns.shape[2], columns.shape[1]))


def _totals(arcs: Tensor, moves: list[Move], batch: Transcripts, logits: Tensor) -> Tensor:
    graphs = countdown_grid(batch.target_lengths, logits.shape[2], moves)
    steps = batch.lengths + batch.target_lengths
    return total_score(pad(arcs, (0, 1)), graphs, steps, validate=False, dtype=result_type(logits))


class _DurationLoss(ModuleWithExtras):
    _least: int

    def __init__(
        self,
        durations: Durations,
        blank: int = -1,
        reduction: str | int = "mean",
        *,
        sigma: float = 0.0,
        zero_infinity: bool = False,
        validate: bool = True,
    ) -> None:
        super().__init__(
            durations=_read_durations(durations, self._least),
            blank=blank,
            reduction=read_reduction(reduction),
            sigma=sigma,
            zero_infinity=zero_infinity,
            validate=validate,
        )


class TDTLoss(_DurationLoss):
    """`tdt_loss` as a module.

    >>> TDTLoss([1, 2])(torch.zeros(1, 2, 1, 4), [[]], [2], [0])
    tensor(1.1632)
    """

    _least = 0
    _extras = ("omega",)
    omega: float = 0.0

    def __init__(
        self,
        durations: Durations,
        blank: int = -1,
        reduction: str | int = "mean",
        *,
        sigma: float = 0.0,
        omega: float = 0.0,
        zero_infinity: bool = False,
        validate: bool = True,
    ) -> None:
        super().__init__(
            durations, blank, reduction, sigma=sigma, zero_infinity=zero_infinity, validate=validate
        )
        self.omega = omega

    def forward(
        self, logits: Tensor, targets: Integers, logit_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        return self._call(tdt_loss, logits, targets, logit_lengths, target_lengths)


class MultiBlankRNNTLoss(_DurationLoss):
    """`multi_blank_rnnt_loss` as a module.

    >>> MultiBlankRNNTLoss([2])(torch.zeros(1, 2, 1, 3), [[]], [2], [0])
    tensor(0.8109)
    """

    _least = 1

    def forward(
        self, logits: Tensor, targets: Integers, logit_lengths: Integers, target_lengths: Integers
    ) -> Tensor:
        return self._call(multi_blank_rnnt_loss, logits, targets, logit_lengths, target_lengths)
