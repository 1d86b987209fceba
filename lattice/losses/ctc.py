"""Connectionist temporal classification."""

import torch

from lattice._checks import Integers, class_index, integers, number, scores_tensor
from lattice.engine.backends import result_for, result_type, to_working_device
from lattice.graphs import topologies
from lattice.losses.common.module import LossModule
from lattice.losses.common.reduction import read_reduction, reduce
from lattice.losses.common.transcripts import Names, read_transcripts
from lattice.losses.topology import topology_totals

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
    scores, reduction = scores.transpose(0, 1), read_reduction(reduction)
    blank = class_index(blank, "blank", scores.shape[2], "log_probs")
    delay_penalty = number(delay_penalty, "delay_penalty")
    batch = read_transcripts(
        scores, input_lengths, targets, target_lengths, blank, _NAMES, validate, concatenated=True
    )

    totals = topology_totals(scores, batch, topologies.ctc(blank), delay_penalty, fused_log_softmax)
    loss = reduce(totals, reduction, zero_infinity, batch.target_lengths, result_type(scores))
    return result_for(log_probs, loss if log_probs.dim() == 3 else loss.reshape(()))


class CTCLoss(LossModule):
    """`ctc_loss` as a module, in place of `torch.nn.CTCLoss`.

    >>> CTCLoss(reduction="sum")(torch.zeros(2, 1, 3).log_softmax(2), [[1]], [2], [1]).exp()
    tensor(3.)
    """

    def __init__(
        self,
        blank: int = 0,
        reduction: str | int = "mean",
        zero_infinity: bool = False,
        *,
        fused_log_softmax: bool = False,
        delay_penalty: float = 0.0,
        validate: bool = True,
    ) -> None:
        super().__init__(
            blank=blank,
            reduction=read_reduction(reduction),
            zero_infinity=zero_infinity,
            fused_log_softmax=fused_log_softmax,
            delay_penalty=delay_penalty,
            validate=validate,
        )

    def forward(
        self,
        log_probs: torch.Tensor,
        targets: Integers,
        input_lengths: Integers,
        target_lengths: Integers,
    ) -> torch.Tensor:
        return self._call(ctc_loss, log_probs, targets, input_lengths, target_lengths)
