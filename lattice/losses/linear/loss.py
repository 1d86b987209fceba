"""CTC over a sequence's own classes, and one more that stands for all the others."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lattice._checks import Integers, class_index, companion, floating
from lattice._tensors import moved
from lattice.engine.call import to_working_device
from lattice.engine.transcripts import Names, Room, read_transcripts
from lattice.errors import InputError
from lattice.losses.base import LossModule
from lattice.losses.ctc import ctc_loss
from lattice.losses.linear.logits import merged_logits

_NAMES = Names("hidden", "lengths", classes="weight")


def linear_ctc_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Integers,
    lengths: Integers,
    target_lengths: Integers,
    blank: int = 0,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
    *,
    delay_penalty: float = 0.0,
    validate: bool = True,
) -> Tensor:
    """Return the exact CTC loss of the logits `linear(hidden, weight, bias)`, without holding them.

    The layer runs on a block of classes at a time, and again in the backward pass. It follows
    autocast, as `linear` does, but the logits of the blank and the targets are never of a half
    type. The other arguments are those of `ctc_loss`.

    Args:
        hidden: [B, T, H], with any padding.
        weight: [V, H].
        bias: [V], or None.
        lengths: [B] frames of each sequence.

    >>> hidden, weight = torch.zeros(1, 2, 4), torch.ones(3, 4)
    >>> linear_ctc_loss(hidden, weight, None, [[1]], [2], [1])  # Three of nine paths: ln 3
    tensor(1.0986)
    """
    size, frames, features = floating(hidden, "hidden", "B, T, H").shape
    classes = companion(weight, "weight", "V, H", hidden).shape[0]
    if weight.shape[1] != features:
        raise InputError(
            f"weight has shape {list(weight.shape)}, but hidden has {features} features"
        )
    bias = weight.new_zeros(classes) if bias is None else companion(bias, "bias", "V", hidden)
    if bias.shape[0] != classes:
        raise InputError(f"bias has shape {list(bias.shape)}, but weight has {classes} classes")
    blank = class_index(blank, "blank", classes, "weight")
    like = to_working_device(hidden.new_empty(size, 0, 0))
    room = Room(frames, 0, classes, classes, [blank], _NAMES)
    batch, known = read_transcripts(like, lengths, targets, target_lengths, room, validate, True)

    # Each sequence's classes, in rising order after the blank. Padding repeats the blank.
    is_real = (
        torch.arange(batch.targets.shape[1], device=like.device) < batch.target_lengths[:, None]
    )
    labels = batch.targets.clamp(0, classes - 1).where(is_real, -1).contiguous()
    ordered = pad(labels.sort(1).values, (1, 0), value=-1)
    columns = moved(ordered.where(ordered >= 0, blank), hidden.device)
    logits = merged_logits(
        hidden, weight, bias, columns, known.lengths, _product_type(hidden, weight)
    )
    return ctc_loss(
        logits.transpose(0, 1),
        torch.searchsorted(ordered, labels),
        batch.lengths,
        batch.target_lengths,
        0,
        reduction,
        zero_infinity,
        fused_log_softmax=True,
        delay_penalty=delay_penalty,
        validate=False,
    )


def _product_type(hidden: Tensor, weight: Tensor) -> torch.dtype:
    dtype, device = torch.promote_types(hidden.dtype, weight.dtype), hidden.device.type
    if dtype != torch.float64 and not hidden.is_meta and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return dtype


class LinearCTCLoss(LossModule, function=linear_ctc_loss):
    """`linear_ctc_loss` as a module. The layer stays a part of the model, and goes to `forward`.

    >>> LinearCTCLoss()(torch.zeros(1, 2, 4), torch.ones(3, 4), None, [[1]], [2], [1])
    tensor(1.0986)
    """
