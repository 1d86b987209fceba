"""The RNN transducer. Node (t, u) is frame t with u labels emitted."""

import math

import torch
from torch.nn.functional import pad

from lattice.engine import sweeps
from lattice.engine.arguments import Integers, class_index, flag, number, one_of, scores_tensor
from lattice.engine.backends import result_for, to_working_device
from lattice.engine.packing import pack
from lattice.engine.picks import pick_log_probs
from lattice.errors import InputError
from lattice.graphs.transducer import transducer_grid
from lattice.kernels.interface import NO_COLUMN, Pick
from lattice.losses.module import LossModule
from lattice.losses.reduction import read_reduction, reduce
from lattice.losses.transcripts import Names, Transcripts, read_transcripts

_NAMES = Names("logits", "logit_lengths")
_VARIANTS = ("regular", "modified", "constrained")


def rnnt_loss(
    logits: torch.Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    clamp: float = -1.0,
    reduction: str | int = "mean",
    fused_log_softmax: bool = True,
    *,
    variant: str = "regular",
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    validate: bool = True,
) -> torch.Tensor:
    """Return the RNN-T loss. The signature is that of `torchaudio.functional.rnnt_loss`.

    Args:
        logits: [B, T, U + 1, V], with any padding. No log-probabilities are stored.
        targets: [B, U], with any padding.
        logit_lengths: [B] frames of each sequence.
        target_lengths: [B] targets of each sequence, which may be more than its frames.
        blank: the blank's class. A negative one counts from the end.
        clamp: if positive, clips each element of a sequence's gradient to this size, before the
            upstream gradient and the mean apply.
        reduction: "none", "sum", or "mean" over the batch.
        fused_log_softmax: False if `logits` holds log-probabilities already.
        variant: in "regular", a label keeps the frame. In "modified" it also advances the frame,
            and in "constrained" it pays for the blank of node (t, u + 1) as well.
        fastemit: multiplies each label's gradient by `1 + fastemit`. The value is unchanged.
        delay_penalty: a label at frame t gains `delay_penalty * ((length - 1) / 2 - t)`.
        zero_infinity: whether a sequence without a path counts 0 rather than `inf`.
        validate: whether to check lengths and labels, which on a GPU means waiting for it.

    >>> rnnt_loss(torch.zeros(1, 2, 2, 3), [[1]], [2], [1], blank=0)  # -ln(2 / 27)
    tensor(2.6027)
    """
    scores, reduction = read_grid(logits, "logits"), read_reduction(reduction)
    blank = class_index(blank, "blank", scores.shape[3], "logits", from_end=True)
    batch = read_transcripts(
        scores, logit_lengths, targets, target_lengths, blank, _NAMES, validate
    )
    totals = transducer_totals(
        scores,
        batch,
        blank,
        normalise=flag(fused_log_softmax, "fused_log_softmax"),
        variant=one_of(variant, "variant", _VARIANTS),
        clamp=number(clamp, "clamp", finite=False),
        fastemit=number(fastemit, "fastemit", least=0),
        delay_penalty=number(delay_penalty, "delay_penalty"),
    )
    return result_for(logits, reduce(totals, reduction, zero_infinity))


def read_grid(logits: object, name: str) -> torch.Tensor:
    """Check a transducer's scores, and return them on the working device."""
    scores = scores_tensor(logits, name, "B, T, U + 1, V")
    if scores.shape[2] == 0:
        raise InputError(f"{name} has shape {list(scores.shape)}, but needs a row for u = 0")
    return to_working_device(scores)


def transducer_totals(
    logits: torch.Tensor,
    batch: Transcripts,
    blank: int,
    *,
    normalise: bool,
    variant: str = "regular",
    clamp: float = -1.0,
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
) -> torch.Tensor:
    """Return [B] float64 totals, for arguments that are already checked."""
    lengths, targets, target_lengths = batch
    size, _, rows, _ = logits.shape
    skew = variant == "regular"
    labels = pad(targets[:, :rows].clamp(min=NO_COLUMN), (0, rows), value=NO_COLUMN)[:, :rows]
    columns = torch.stack([torch.full_like(labels, blank), labels], dim=2)
    job = Pick(logits, columns, lengths, target_lengths, skew, normalise)
    scores, gate, _ = pick_log_probs(job, clamp)

    if fastemit != 0 or delay_penalty != 0 or variant == "constrained":
        blanks, emits = scores[:, :, :rows], scores[:, :, rows:]
        if fastemit != 0:
            finite = torch.where(emits.isfinite(), emits, 0.0)
            emits = emits + fastemit * (finite - finite.detach())
        if delay_penalty != 0:
            frame = torch.arange(scores.shape[1], device=scores.device)[:, None]
            frame = frame - torch.arange(rows, device=scores.device) if skew else frame
            emits = emits + delay_penalty * ((lengths[:, None, None] - 1).double() / 2 - frame)
        if variant == "constrained":
            emits = emits + pad(blanks[:, :, 1:], (0, 1), value=-math.inf)
        scores = torch.cat([blanks, emits], dim=2)

    graphs = pack(transducer_grid(target_lengths, rows - 1), "targets", size)
    steps = lengths + target_lengths if skew else lengths
    totals = sweeps.totals(scores, graphs, steps, like=logits)
    return totals + gate if clamp > 0 else totals


class RNNTLoss(LossModule):
    """`rnnt_loss` as a module, in place of `torchaudio.transforms.RNNTLoss`.

    >>> RNNTLoss(blank=0)(torch.zeros(1, 2, 2, 3), [[1]], [2], [1])
    tensor(2.6027)
    """

    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str | int = "mean",
        fused_log_softmax: bool = True,
        *,
        variant: str = "regular",
        fastemit: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        validate: bool = True,
    ) -> None:
        super().__init__(
            blank=blank,
            clamp=clamp,
            reduction=read_reduction(reduction),
            fused_log_softmax=fused_log_softmax,
            variant=one_of(variant, "variant", _VARIANTS),
            fastemit=fastemit,
            delay_penalty=delay_penalty,
            zero_infinity=zero_infinity,
            validate=validate,
        )

    def forward(
        self,
        logits: torch.Tensor,
        targets: Integers,
        logit_lengths: Integers,
        target_lengths: Integers,
    ) -> torch.Tensor:
        return self._call(rnnt_loss, logits, targets, logit_lengths, target_lengths)
