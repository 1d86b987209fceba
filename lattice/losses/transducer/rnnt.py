"""The RNN transducer, from its logits."""

import torch

from lattice._checks import Integers, class_index, flag, number, one_of, scores_tensor
from lattice.engine.backends import result_for, to_working_device
from lattice.errors import InputError
from lattice.losses.common.reduction import read_reduction, reduce
from lattice.losses.common.transcripts import Transcripts, read_transcripts
from lattice.losses.transducer.checks import NAMES
from lattice.losses.transducer.grid import VARIANTS, make_grid
from lattice.losses.transducer.module import ModuleWithExtras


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
    hat: bool = False,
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
        hat: whether the blank scores `logsigmoid` of its logit z, and a label `logsigmoid(-z)` plus
            its log-softmax among the labels, as in a hybrid autoregressive transducer.
        zero_infinity: whether a sequence without a path counts 0 rather than `inf`.
        validate: whether to check lengths and labels, which synchronises a GPU.

    >>> rnnt_loss(torch.zeros(1, 2, 2, 3), [[1]], [2], [1], blank=0)  # -ln(2 / 27)
    tensor(2.6027)
    """
    scores, reduction = read_grid(logits, "logits"), read_reduction(reduction)
    blank = class_index(blank, "blank", scores.shape[3], "logits", from_end=True)
    batch = read_transcripts(scores, logit_lengths, targets, target_lengths, blank, NAMES, validate)
    totals = transducer_totals(
        scores,
        batch,
        blank,
        normalise=flag(fused_log_softmax, "fused_log_softmax"),
        variant=variant,
        clamp=number(clamp, "clamp", finite=False),
        fastemit=fastemit,
        delay_penalty=delay_penalty,
        hat=read_hat(hat, fused_log_softmax),
    )
    return result_for(logits, reduce(totals, reduction, zero_infinity))


def read_grid(logits: object, name: str) -> torch.Tensor:
    """Check a transducer's scores, and return them on the working device."""
    scores = scores_tensor(logits, name, "B, T, U + 1, V")
    if scores.shape[2] == 0:
        raise InputError(f"{name} has shape {list(scores.shape)}, but needs a row for u = 0")
    return to_working_device(scores)


def read_hat(hat: object, fused_log_softmax: object) -> bool:
    """Return `hat`, which makes no sense for log-probabilities."""
    if flag(hat, "hat") and not flag(fused_log_softmax, "fused_log_softmax"):
        raise InputError("hat is True, which needs logits, but fused_log_softmax is False")
    return bool(hat)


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
    hat: bool = False,
) -> torch.Tensor:
    """Return [B] totals, for tensors that are already checked."""
    grid = make_grid(logits.shape[1], logits.shape[2], variant, delay_penalty, fastemit)
    layout, hat_blank = grid.lay_out(batch, blank), blank if hat else None
    picked = grid.pick(logits, layout.columns, batch, normalise, clamp, hat_blank)
    totals = grid.totals(picked.log_probs, batch, layout, like=logits)
    return totals + picked.gate if clamp > 0 else totals


class RNNTLoss(ModuleWithExtras):
    """`rnnt_loss` as a module, in place of `torchaudio.transforms.RNNTLoss`.

    >>> RNNTLoss(blank=0)(torch.zeros(1, 2, 2, 3), [[1]], [2], [1])
    tensor(2.6027)
    """

    _extras = ("hat",)
    hat: bool = False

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
        hat: bool = False,
        zero_infinity: bool = False,
        validate: bool = True,
    ) -> None:
        super().__init__(
            blank=blank,
            clamp=clamp,
            reduction=read_reduction(reduction),
            fused_log_softmax=fused_log_softmax,
            variant=one_of(variant, "variant", VARIANTS),
            fastemit=fastemit,
            delay_penalty=delay_penalty,
            zero_infinity=zero_infinity,
            validate=validate,
        )
        self.hat = hat

    def forward(
        self,
        logits: torch.Tensor,
        targets: Integers,
        logit_lengths: Integers,
        target_lengths: Integers,
    ) -> torch.Tensor:
        return self._call(rnnt_loss, logits, targets, logit_lengths, target_lengths)
