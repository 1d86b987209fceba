"""Transducers whose arcs may skip frames: token-and-duration (TDT), and multi-blank."""

from functools import partial

import torch
from torch import Tensor

from lattice._checks import Integers, class_index, number
from lattice._tensors import constant
from lattice.engine.call import result_for
from lattice.engine.jobs import node_columns
from lattice.engine.picks import pick_log_probs
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Room, read_transcripts
from lattice.errors import InputError
from lattice.graphs.transducer import BLANK_OR_LABEL, Move
from lattice.kernels.interface.sweeps import Pick
from lattice.losses.base import LossModule
from lattice.losses.transducer.checks import NAMES, read_grid
from lattice.losses.transducer.grid import reduction_for
from lattice.losses.transducer.skipping import (
    Durations,
    make_tdt_grid,
    read_durations,
    skipping_query,
    token_classes,
    with_durations,
)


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
    _, frames, positions, width = scores.shape
    grid = make_tdt_grid(frames, positions, durations, sigma, omega, scores.device)
    classes, blank, tokens_name = token_classes(width, len(grid.durations), blank, "logits")
    names = NAMES._replace(positions="logits", classes=tokens_name)
    room = Room(frames, positions, classes, classes, [blank], names)
    batch, _ = read_transcripts(scores, logit_lengths, targets, target_lengths, room, validate)
    columns, steps = node_columns(batch, blank, positions, True)
    pick = Pick(columns, batch.lengths, batch.target_lengths, True, True)
    picks, _ = pick_log_probs(scores, with_durations(pick, classes, width))
    return result_for(logits, grid.loss(picks, batch, steps, how))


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
    durations, sigma = read_durations(durations, least=1), number(sigma, "sigma")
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
    pick = Pick(torch.cat([columns, big], 2), batch.lengths, batch.target_lengths, True, True)
    arcs = pick_log_probs(scores, pick)[0] - sigma
    moves = BLANK_OR_LABEL + tuple([Move(each, labels=0) for each in durations])
    query = skipping_query([arcs], moves, batch, steps, positions, how.dtype == torch.float64)
    return result_for(logits, totals(query, how)[0])


class TDTLoss(LossModule, function=tdt_loss, durations=partial(read_durations, least=0)):
    """`tdt_loss` as a module.

    >>> TDTLoss([1, 2])(torch.zeros(1, 2, 1, 4), [[]], [2], [0])
    tensor(1.1632)
    """


class MultiBlankRNNTLoss(
    LossModule, function=multi_blank_rnnt_loss, durations=partial(read_durations, least=1)
):
    """`multi_blank_rnnt_loss` as a module.

    >>> MultiBlankRNNTLoss([2])(torch.zeros(1, 2, 1, 3), [[]], [2], [0])
    tensor(0.8109)
    """
