"""Transducers whose arcs may skip frames: token-and-duration (TDT), and multi-blank."""

import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._checks import Integers, class_index, number, whole
from lattice._tensors import constant
from lattice.engine.call import make_query, result_for
from lattice.engine.jobs import node_columns
from lattice.engine.picks import pick_log_probs
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Room, Transcripts, read_transcripts
from lattice.errors import InputError
from lattice.graphs.transducer import BLANK_OR_LABEL, Move, grid_period
from lattice.kernels.interface.jobs import Reduction
from lattice.kernels.interface.sweeps import Pick
from lattice.limits import require_within
from lattice.losses.base import LossModule
from lattice.losses.transducer.checks import NAMES, fraction, read_grid
from lattice.losses.transducer.grid import reduction_for
from lattice.semirings import LOG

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
    scores = read_grid(logits, "logits")
    how = reduction_for(scores, reduction, zero_infinity)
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
    names = NAMES._replace(positions="logits", classes=tokens_name)
    room = Room(frames, positions, classes, classes, [blank], names)
    batch, _ = read_transcripts(scores, logit_lengths, targets, target_lengths, room, validate)

    columns, steps = node_columns(batch, blank, positions, True)
    every = constant(tuple(range(width)[classes:]), torch.int64, scores.device).expand(
        size, positions, -1
    )
    picks = _picks(scores, torch.cat([columns, every], 2), batch, classes, width)
    tokens, skips = picks.split_with_sizes([2 * positions, count * positions], 2)
    skips = skips.unflatten(2, (count, positions)).mT
    skips, _ = pick_log_probs(
        skips, Pick(every - classes, steps, batch.target_lengths, False, True)
    )
    # The arcs are [B, steps, 2, D, positions]: a blank of each duration, and then a label of each.
    rows = size, tokens.shape[1]
    lowered = tokens - sigma if sigma != 0 else tokens
    arcs = lowered.view(*rows, 2, 1, positions) + skips.view(*rows, 1, count, positions)
    # A label must land on a real frame, so it cannot take exactly the steps that are left.
    spans = ((-(2**40),),) * count, tuple([(each + 1,) for each in durations])
    left = steps[:, None] - torch.arange(rows[1], device=scores.device)
    ends_path = left.view(*rows, 1, 1, 1) == constant(spans, torch.int64, scores.device)
    arcs = arcs.masked_fill_(ends_path, -math.inf).flatten(2)
    moves = tuple([Move(each, labels) for labels in (0, 1) for each in durations])
    if omega > 0:
        # One graph serves both losses, so the draw need not be read, which would synchronise a GPU.
        draw = torch.rand if omega < 1 else torch.zeros
        is_plain = draw((), dtype=torch.float32, device=scores.device) < omega
        arcs = torch.cat(
            [arcs.masked_fill(is_plain, -math.inf), tokens.where(is_plain, -math.inf)], 2
        )
        moves += BLANK_OR_LABEL
    return result_for(logits, _loss(arcs, moves, batch, steps, positions, how))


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
    scores = read_grid(logits, "logits")
    how = reduction_for(scores, reduction, zero_infinity)
    durations, sigma = _read_durations(durations, least=1), number(sigma, "sigma")
    _, frames, positions, classes = scores.shape
    blank = class_index(blank, "blank", classes, "logits", from_end=True)
    if blank < len(durations):
        raise InputError(
            f"blank is class {blank}, but needs {len(durations)} classes below it, "
            "a big blank for each of the durations"
        )
    blanks = [blank - at for at in range(len(durations) + 1)]
    room = Room(frames, positions, classes, classes, blanks, NAMES._replace(positions="logits"))
    batch, _ = read_transcripts(scores, logit_lengths, targets, target_lengths, room, validate)
    columns, steps = node_columns(batch, blank, positions, True)
    big = constant(tuple(blanks[1:]), torch.int64, scores.device).expand(*columns.shape[:2], -1)
    arcs = _picks(scores, torch.cat([columns, big], 2), batch) - sigma
    moves = BLANK_OR_LABEL + tuple([Move(each, labels=0) for each in durations])
    return result_for(logits, _loss(arcs, moves, batch, steps, positions, how))


def _read_durations(durations: object, least: int) -> tuple[int, ...]:
    listed = durations.tolist() if isinstance(durations, (Tensor, np.ndarray)) else durations
    if not isinstance(listed, (list, tuple, range)):
        raise InputError(f"durations is {durations!r}, but must be a list of integers")
    counts = [whole(each, f"durations[{at}]", least=least) for at, each in enumerate(listed)]
    # Unlike `int`, this makes `torch.compile` take them as constants.
    constants = tuple(operator.index(each) for each in counts)
    require_within("duration", max([0, *constants]), "the longest of durations is {} frames")
    return constants


def _picks(logits: Tensor, columns: Tensor, batch: Transcripts, *apart: int) -> Tensor:
    """Return [B, steps, K * positions] log-probabilities, by anti-diagonal."""
    pick = Pick(columns, batch.lengths, batch.target_lengths, True, True, *apart)
    return pick_log_probs(logits, pick)[0]


def _loss(
    arcs: Tensor,
    moves: tuple[Move, ...],
    batch: Transcripts,
    steps: Tensor,
    positions: int,
    how: Reduction,
) -> Tensor:
    graphs = grid_period(moves).expand(None, batch.target_lengths, positions - 1)
    query = make_query(pad(arcs, (0, 1)), graphs, steps, LOG, how.dtype == torch.float64)
    return totals(query, how)[0]


class TDTLoss(LossModule, function=tdt_loss, durations=partial(_read_durations, least=0)):
    """`tdt_loss` as a module.

    >>> TDTLoss([1, 2])(torch.zeros(1, 2, 1, 4), [[]], [2], [0])
    tensor(1.1632)
    """


class MultiBlankRNNTLoss(
    LossModule, function=multi_blank_rnnt_loss, durations=partial(_read_durations, least=1)
):
    """`multi_blank_rnnt_loss` as a module.

    >>> MultiBlankRNNTLoss([2])(torch.zeros(1, 2, 1, 3), [[]], [2], [0])
    tensor(0.8109)
    """
