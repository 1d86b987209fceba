"""The RNN transducer, from its logits."""

import torch

from lattice._checks import Integers, class_index, flag, number
from lattice.engine.call import result_for
from lattice.engine.jobs import node_columns
from lattice.engine.transcripts import Room, Transcripts, read_transcripts
from lattice.errors import InputError
from lattice.kernels.interface.jobs import Reduction
from lattice.losses.base import LossModule
from lattice.losses.transducer.checks import NAMES, read_grid, read_variant
from lattice.losses.transducer.grid import Grid, make_grid, reduction_for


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
    scores = read_grid(logits, "logits")
    _, frames, positions, classes = scores.shape
    blank = class_index(blank, "blank", classes, "logits", from_end=True)
    room = Room(frames, positions, classes, classes, [blank], NAMES)
    batch, _ = read_transcripts(scores, logit_lengths, targets, target_lengths, room, validate)
    grid = make_grid(frames, positions, variant, delay_penalty, fastemit)
    normalise = flag(fused_log_softmax, "fused_log_softmax")
    how = reduction_for(scores, reduction, zero_infinity)
    options = number(clamp, "clamp", finite=False), read_hat(hat, normalise)
    return result_for(logits, grid_loss(scores, batch, grid, blank, how, normalise, *options))


def read_hat(hat: object, normalise: bool) -> bool:
    """Return `hat`, which makes no sense for log-probabilities."""
    if flag(hat, "hat") and not normalise:
        raise InputError("hat is True, which needs logits, but fused_log_softmax is False")
    return bool(hat)


def grid_loss(
    logits: torch.Tensor,
    batch: Transcripts,
    grid: Grid,
    blank: int,
    how: Reduction,
    normalise: bool,
    clamp: float = -1.0,
    hat: bool = False,
) -> torch.Tensor:
    """Return the loss of arguments that are already checked."""
    columns, steps = node_columns(batch, blank, grid.positions, grid.skew)
    scores, gate = grid.pick(logits, columns, batch, normalise, clamp, blank if hat else None)
    return grid.loss(scores, batch, steps, how, gate)


class RNNTLoss(LossModule, function=rnnt_loss, variant=read_variant):
    """`rnnt_loss` as a module, in place of `torchaudio.transforms.RNNTLoss`.

    >>> RNNTLoss(blank=0)(torch.zeros(1, 2, 2, 3), [[1]], [2], [1])
    tensor(2.6027)
    """
