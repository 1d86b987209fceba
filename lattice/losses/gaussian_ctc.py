"""CTC whose labels carry real values, such as a glyph's colour."""

import math
from typing import Any

import torch
from torch import Tensor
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
from lattice._tensors import columns_at, widened, zeros_like
from lattice.engine.call import make_query, result_for, result_type, to_working_device
from lattice.engine.operators.operator import Gradients, operator
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Names, Room, read_transcripts
from lattice.errors import InputError
from lattice.graphs.topologies import ctc_period
from lattice.kernels.interface.jobs import Reduction
from lattice.losses.base import LossModule
from lattice.semirings import LOG

_NAMES = Names("log_probs", "input_lengths")


def gaussian_ctc_loss(
    log_probs: Tensor,
    targets: Integers,
    values: Tensor,
    target_values: Tensor,
    input_lengths: Integers,
    target_lengths: Integers,
    sigma: float = 1.0,
    blank: int = 0,
    valueless_label: int | None = None,
    reduction: str | int = "mean",
    zero_infinity: bool = False,
    *,
    validate: bool = True,
) -> Tensor:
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
    # Column 0 is the blank, and column u + 1 is target u.
    labels, has_value = pad(targets, (1, 0), value=blank), pad(has_value, (1, 0))
    columns = labels.clamp(0, classes - 1)
    constant = means.shape[2] * math.log(sigma * math.sqrt(2 * math.pi))
    biases = (has_value.double() * -constant).masked_fill(labels != columns, -math.inf)
    terms = (
        columns_at(widened(scores), columns),
        means,
        pad(wanted[:, :width].double(), (0, 0, 1, 0)),
    )
    picked = _with_densities(*terms, has_value, biases, -0.5 / sigma**2)
    graphs = ctc_period(0).expand(targets, target_lengths, width, columns=place[None] + 1)
    per, dtype = target_lengths if reduction == "mean" else None, result_type(scores)
    query = make_query(picked, graphs, lengths, LOG, dtype == torch.float64)
    how = Reduction(reduction, flag(zero_infinity, "zero_infinity"), per, dtype)
    return result_for(log_probs, totals(query, how)[0])


def _save(ctx: Any, _: Tensor, *given: Any) -> None:
    ctx.save_for_backward(*given[1:4])
    ctx.factor = given[5]


def _backward(ctx: Any, by_result: Tensor) -> Gradients:
    """A value that is not finite counts in the result, but stays out of the gradient."""
    means, wanted, has_value = ctx.saved_tensors
    means, counts = means.where(means.isfinite(), 0.0), has_value[:, :, None]
    wanted = wanted.where(wanted.isfinite() & counts, 0.0)
    by_means = means * (by_result @ counts.double()) - by_result @ wanted
    by_wanted = (wanted * by_result.sum(1)[:, :, None] - by_result.mT @ means).where(counts, 0.0)
    return by_result, 2 * ctx.factor * by_means, 2 * ctx.factor * by_wanted


@operator(lambda picked, means, *_: means.new_empty(picked.shape), _backward, _save)
def _with_densities(
    picked: Tensor, means: Tensor, wanted: Tensor, has_value: Tensor, biases: Tensor, factor: float
) -> Tensor:
    """Return [B, T, U] `picked`, plus [B, U] `biases`, plus `factor` times each squared error.

    The errors are taken one of the R components at a time, so that they never exist together.
    """
    result, errors = zeros_like(picked, torch.float64), zeros_like(picked, torch.float64)
    for mean, value in zip(means.unbind(2), wanted.unbind(2), strict=True):
        torch.sub(mean[:, :, None], value[:, None], out=errors)
        result.addcmul_(errors, errors, value=factor)
    result.masked_fill_(~has_value[:, None], 0.0)
    return result.add_(errors.copy_(picked)).add_(biases[:, None])


class GaussianCTCLoss(LossModule, function=gaussian_ctc_loss):
    """`gaussian_ctc_loss` as a module.

    >>> log_probs, values = torch.zeros(1, 1, 2).log_softmax(2), torch.zeros(1, 1, 1)
    >>> GaussianCTCLoss(sigma=2.0)(log_probs, [[1]], values, values, [1], [1])
    tensor(2.3052)
    """
