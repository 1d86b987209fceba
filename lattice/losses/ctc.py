"""Connectionist temporal classification."""

import torch

from lattice._checks import (
    Integers,
    class_index,
    flag,
    integers,
    number,
    read_reduction,
    scores_tensor,
)
from lattice.engine.call import make_query, result_for, result_type, to_working_device
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Names, Room, Transcripts, read_transcripts
from lattice.graphs.expand.periodic import Period
from lattice.graphs.topologies import ctc_period
from lattice.kernels.interface.jobs import Reduction
from lattice.losses.base import LossModule
from lattice.semirings import LOG

_NAMES = Names("log_probs", "input_lengths")


def ctc_loss(
    log_probs: torch.Tensor,
    targets: Integers,
    input_lengths: Integers,
    target_lengths: Integers,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
    *,
    fused_log_softmax: bool = False,
    delay_penalty: float = 0.0,
    validate: bool = True,
) -> torch.Tensor:
    """Return the CTC loss. The signature is that of `torch.nn.functional.ctc_loss`.

    The gradient is minus the posteriors, the true derivative whether or not `log_probs` is
    normalised. After a log-softmax it agrees with torch's at the logits.

    Args:
        log_probs: [T, B, C], or [T, C] for one sequence.
        targets: [B, U] with any padding, or all targets concatenated.
        input_lengths: [B] frames of each sequence.
        target_lengths: [B] targets of each sequence.
        blank: the blank's class, from 0 to C - 1.
        reduction: "none", "sum", or "mean": the mean of loss / max(target length, 1).
        zero_infinity: whether a sequence without a path counts 0 rather than `inf`.
        fused_log_softmax: whether `log_probs` holds logits, to be normalised here.
        delay_penalty: a token that begins at frame t gains `delay_penalty * (length // 2 - t)`.
        validate: whether to check lengths and labels, which synchronises a GPU.

    >>> log_probs = torch.zeros(2, 1, 3).log_softmax(2)
    >>> ctc_loss(log_probs, [[1]], [2], [1]).exp()  # Three of the nine paths spell the target.
    tensor(3.)
    """
    scores = to_working_device(scores_tensor(log_probs, "log_probs", "T, B, C", "T, C"))
    if log_probs.dim() == 2:
        scores, targets = scores[:, None], integers(targets, "targets", floats=True)
        targets = targets if targets.dim() > 1 else targets.reshape(1, -1)
    scores = scores.transpose(0, 1)
    _, frames, classes = scores.shape
    blank = class_index(blank, "blank", classes, "log_probs")
    room = Room(frames, 0, classes, classes, [blank], _NAMES)
    batch, _ = read_transcripts(
        scores, input_lengths, targets, target_lengths, room, validate, True
    )
    options = reduction, zero_infinity, fused_log_softmax, delay_penalty
    loss = periodic_loss(scores, batch, ctc_period(blank), None, *options)
    loss = loss if log_probs.dim() == 3 else loss.reshape(())
    return loss if log_probs.is_cpu else result_for(log_probs, loss)


def periodic_loss(
    scores: torch.Tensor,
    batch: Transcripts,
    period: Period,
    table: torch.Tensor | None,
    reduction: object,
    zero_infinity: object,
    fused_log_softmax: object,
    delay_penalty: object,
) -> torch.Tensor:
    """Return the loss of checked tensors, for any topology's `period` and weight `table`."""
    (lengths, targets, counts), kind, dtype = batch, read_reduction(reduction), result_type(scores)
    penalty, offsets = number(delay_penalty, "delay_penalty"), None
    if penalty != 0:
        offsets = penalty * (counts * (lengths // 2)).double()
    # A unit that begins at frame t was pending for t frames, so the penalty is an arc weight.
    graphs = period.expand(targets, counts, targets.shape[1], table, None, -penalty)
    normalise = flag(fused_log_softmax, "fused_log_softmax")
    zero_infinity = flag(zero_infinity, "zero_infinity")
    query = make_query(scores, graphs, lengths, LOG, dtype == torch.float64, normalise)
    how = Reduction(kind, zero_infinity, counts if kind == "mean" else None, dtype)
    return totals(query, how, offsets)[0]


class CTCLoss(LossModule, function=ctc_loss):
    """`ctc_loss` as a module, in place of `torch.nn.CTCLoss`.

    >>> CTCLoss(reduction="sum")(torch.zeros(2, 1, 3).log_softmax(2), [[1]], [2], [1]).exp()
    tensor(3.)
    """
