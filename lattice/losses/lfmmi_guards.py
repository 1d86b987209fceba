"""What keeps LF-MMI training through wild scores and transcripts that do not fit."""

import inspect
import math
import warnings

import numpy as np
import torch

from lattice.engine.arguments import flag, number
from lattice.engine.library import operator
from lattice.engine.packing import Packed, unpack
from lattice.engine.validation import (
    fetch_with_labels,
    require_labels,
    require_lengths,
    same_lengths,
)

Tensor = torch.Tensor

LIMIT = 30.0


@operator(lambda scores: scores.new_empty(scores.shape), lambda ctx, gradient: gradient)
def clamp_finite(scores: Tensor) -> Tensor:
    """Clamp finite scores to +-`LIMIT`. The gradient passes through unchanged."""
    clamped = torch.clamp(scores.detach(), -LIMIT, LIMIT, out=scores.new_empty(scores.shape))
    return torch.where(scores.isinf(), scores.detach(), clamped, out=clamped)


def apply_failure_policy(
    scores: Tensor,
    lengths: Tensor,
    numerator: tuple[Packed, Tensor],
    denominator: tuple[Packed, Tensor],
    failure_loss: float | None,
    validate: bool,
) -> tuple[Tensor, Tensor]:
    """Return [B] losses from the graphs' totals, and which sequences have both totals finite.

    The arguments' values are checked here, after the sweeps, so that checking and warning share
    one wait for the device.
    """
    (num_graphs, num), (den_graph, den) = numerator, denominator
    if failure_loss is not None:
        failure_loss = number(failure_loss, "failure_loss")
    if flag(validate, "validate"):
        graphs = num_graphs.tensors, num_graphs.offsets, den_graph.tensors
        sizes = scores.shape[1], scores.shape[2]
        lengths = _check_lfmmi(lengths, num.detach(), den.detach(), *graphs, *sizes, failure_loss)
    is_sound = num.isfinite() & den.isfinite()
    if failure_loss is not None:
        return torch.where(is_sound, den - num, failure_loss * lengths.double()), is_sound
    # A sequence without a path has no gradient. The product keeps the check in a traced program.
    no_path = torch.where(num == -math.inf, math.inf, -math.inf) + 0 * lengths
    is_kept = is_sound | num.isnan() | den.isnan()
    return torch.where(is_kept, den - num, no_path), is_sound


@operator(same_lengths)
def _check_lfmmi(
    lengths: Tensor,
    num: Tensor,
    den: Tensor,
    num_graphs: list[Tensor],
    offsets: list[int] | None,
    den_graph: list[Tensor],
    steps: int,
    classes: int,
    failure_loss: float | None,
) -> Tensor:
    labels, frames, *totals = fetch_with_labels(unpack(num_graphs, offsets), lengths, num, den)
    require_lengths(frames, "lengths", steps, f"scores has {steps} frames")
    require_labels(labels, "num_graphs", "scores", classes)
    require_labels(fetch_with_labels(unpack(den_graph, None))[0], "den_graph", "scores", classes)
    failed = np.flatnonzero(~np.isfinite(totals).all(0))
    if len(failed) and failure_loss is not None:
        causes = "; ".join(
            f"sequence {at} ({frames[at]} frames): {_cause(totals[0][at], totals[1][at])}"
            for at in failed
        )
        warnings.warn(
            f"LF-MMI counts {failure_loss:g} a frame, with gradient 0, for {causes}",
            RuntimeWarning,
            stacklevel=_users_level(),
        )
    return lengths.clone()


def _users_level() -> int:
    """Return the `stacklevel` of the nearest caller outside lattice and torch."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("lattice", "torch"):
        frame, level = frame.f_back, level + 1
    return level


def _cause(num: float, den: float) -> str:
    if math.isnan(num) or math.isnan(den):
        return "its scores hold NaN or +inf"
    return f"the {'numerator' if num == -math.inf else 'denominator'} has no path"
