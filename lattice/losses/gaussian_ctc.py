"""CTC whose labels carry real values, such as a glyph's colour."""

import math

import torch
from torch.nn.functional import pad

from lattice._checks import (
    Integers,
    class_index,
    companion,
    flag,
    number,
    read_reduction,
    scores_tensor,
)
from lattice._tensors import columns_at, widened
from lattice.engine.call import make_query, result_for, result_type, to_working_device
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Names, Room, read_transcripts
from lattice.errors import InputError
from lattice.graphs.topologies import ctc_period
from lattice.kernels.interface.jobs import Reduction
from lattice.losses.base import LossModule
from lattice.semirings import LOG

_NAMES = Names("log_probs", "input_lengths")


def gaussian_ctc_loss(
    log_probs: torch.Tensor,
    targets: Integers,
    values: torch.Tensor,
    target_values: torch.Tensor,
    input_lengths: Integers,
    target_lengths: Integers,
    sigma: float = 1.0,
    blank: int = 0,
    valueless_label: int | None = None,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
    *,
    validate: bool = True,
) -> torch.Tensor:
    """Return the CTC loss, where a frame of target u also scores a Gaussian log density.

    The density is that of `target_values[u]`, with mean `values[t]` and deviation `sigma`,
    constants included. Blanks, and targets equal to `valueless_label`, have none. The other
    arguments are those of `ctc_loss`, but the batch comes first.

    Args:
        log_probs: [B, T, C].
        targets: [B, U], with any padding.
        values: [B, T, R].
        target_values: [B, U or more, R].

    >>> log_probs, values = torch.zeros(1, 1, 2).log_softmax(2), torch.zeros(1, 1, 1)
    >>> gaussian_ctc_loss(log_probs, [[1]], values, values, [1], [1])  # ln 2 + ln(2 pi) / 2
    tensor(1.6121)
    """
    scores = to_working_device(scores_tensor(log_probs, "log_probs", "B, T, C"))
    size, steps, classes = scores.shape
    reduction, blank = read_reduction(reduction), class_index(blank, "blank", classes, "log_probs")
    sigma = number(sigma, "sigma")
    if sigma <= 0:
        raise InputError(f"sigma is {sigma}, but must be more than 0")
    room = Room(steps, 0, classes, classes, [blank], _NAMES)
    (lengths, targets, target_lengths), _ = read_transcripts(
        scores, input_lengths, targets, target_lengths, room, validate
    )
    width = targets.shape[1]
    means = companion(values, "values", "B, T, R", log_probs).to(scores.device).double()
    wanted = companion(target_values, "target_values", "B, U, R", log_probs).to(scores.device)
    if means.shape[:2] != (size, steps):
        raise InputError(
            f"values must have shape [{size}, {steps}, R], but has {list(means.shape)}"
        )
    if wanted.shape[0] != size or wanted.shape[1] < width or wanted.shape[2] != means.shape[2]:
        raise InputError(
            f"target_values must have shape [{size}, {width} or more, {means.shape[2]}], "
            f"but has {list(wanted.shape)}"
        )

    place = torch.arange(width, device=scores.device)
    has_value = place < target_lengths[:, None]
    if valueless_label is not None:
        valueless = class_index(valueless_label, "valueless_label", classes, "log_probs")
        has_value = has_value & (targets != valueless)
    is_real = torch.arange(steps, device=scores.device) < lengths[:, None]
    counts = is_real[:, :, None] & has_value[:, None]  # [B, T, U]
    errors = torch.where(counts[..., None], means[:, :, None] - wanted[:, None, :width], 0.0)
    # An error that is not finite counts in the value, but stays out of the arithmetic's gradient.
    is_finite = errors.isfinite()
    squares = torch.where(
        is_finite, torch.where(is_finite, errors, 0.0).square(), errors.detach().abs()
    )
    constant = means.shape[2] * math.log(sigma * math.sqrt(2 * math.pi))
    density = torch.where(counts, squares.sum(3) / (-2 * sigma**2) - constant, 0.0)

    # Column 0 is the blank, and column u + 1 is target u.
    labels = pad(targets, (1, 0), value=blank)[:, None]
    columns = labels.clamp(0, classes - 1)
    picked = columns_at(widened(scores), columns[:, 0]).double()
    picked = picked + pad(density, (1, 0))
    graphs = ctc_period(0).expand(targets, target_lengths, width, columns=place[None] + 1)
    picked = picked.masked_fill(labels != columns, -math.inf)
    per, dtype = target_lengths if reduction == "mean" else None, result_type(scores)
    query = make_query(picked, graphs, lengths, LOG, dtype == torch.float64)
    how = Reduction(reduction, flag(zero_infinity, "zero_infinity"), per, dtype)
    return result_for(log_probs, totals(query, how)[0])


class GaussianCTCLoss(LossModule, function=gaussian_ctc_loss):
    """`gaussian_ctc_loss` as a module.

    >>> log_probs, values = torch.zeros(1, 1, 2).log_softmax(2), torch.zeros(1, 1, 1)
    >>> GaussianCTCLoss(sigma=2.0)(log_probs, [[1]], values, values, [1], [1])
    tensor(2.3052)
    """
