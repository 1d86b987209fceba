"""What keeps LF-MMI training through wild scores and transcripts that do not fit."""

import math

import numpy as np
import torch

from lattice._checks import flag, number
from lattice.engine.operator import operator
from lattice.engine.packing import Graphs, OperatorGraphs, for_operator, unpack
from lattice.engine.validation import check_operator, on_host, require_labels, require_lengths
from lattice.errors import warn
from lattice.semirings import Log

Tensor = torch.Tensor

LIMIT = 30.0


@operator(lambda scores: scores.new_empty(scores.shape), lambda _, by_result: {"scores": by_result})
def clamp_finite(scores: Tensor) -> Tensor:
    """Clamp finite scores to +-`LIMIT`. The gradient passes through unchanged."""
    clamped = torch.clamp(scores.detach(), -LIMIT, LIMIT, out=scores.new_empty(scores.shape))
    return torch.where(scores.isinf(), scores.detach(), clamped, out=clamped)


def apply_failure_policy(
    scores: Tensor,
    lengths: Tensor,
    numerator: tuple[Graphs, Tensor],
    denominator: tuple[Graphs, Tensor],
    failure_loss: float | None,
    validate: bool,
) -> tuple[Tensor, Tensor]:
    """Return [B] losses from the graphs' totals, and which sequences have both totals finite.

    The arguments' values are checked here, after the sweeps, so that checking and warning
    synchronise the device only once.
    """
    (num_graphs, num), (den_graph, den) = numerator, denominator
    if failure_loss is not None:
        failure_loss = number(failure_loss, "failure_loss")
    if flag(validate, "validate"):
        lengths = _check_lfmmi(
            lengths,
            num=num.detach(),
            den=den.detach(),
            num_graphs=for_operator(num_graphs, Log()),
            den_graph=for_operator(den_graph, Log()),
            steps=scores.shape[1],
            classes=scores.shape[2],
            failure_loss=failure_loss,
        )
    is_sound = num.isfinite() & den.isfinite()
    if failure_loss is not None:
        return torch.where(is_sound, den - num, failure_loss * lengths.double()), is_sound
    # A sequence without a path has no gradient. The product keeps the check in a traced program.
    no_path = torch.where(num == -math.inf, math.inf, -math.inf) + 0 * lengths
    is_kept = is_sound | num.isnan() | den.isnan()
    return torch.where(is_kept, den - num, no_path), is_sound


@check_operator
def _check_lfmmi(
    lengths: Tensor,
    num: Tensor,
    den: Tensor,
    num_graphs: OperatorGraphs,
    den_graph: OperatorGraphs,
    steps: int,
    classes: int,
    failure_loss: float | None,
) -> Tensor:
    largest = (unpack(each, Log()).largest_labels() for each in (num_graphs, den_graph))
    num_labels, den_labels, frames, *totals = on_host(*largest, lengths, num, den)
    require_lengths(frames, "lengths", steps, f"scores has {steps} frames")
    require_labels(num_labels, "num_graphs", "scores", classes)
    require_labels(den_labels, "den_graph", "scores", classes)
    failed = np.flatnonzero(~np.isfinite(totals).all(0))
    if len(failed) and failure_loss is not None:
        causes = "; ".join(
            f"sequence {at} ({frames[at]} frames): {_cause(totals[0][at], totals[1][at])}"
            for at in failed
        )
        warn(
            f"LF-MMI counts {failure_loss:g} a frame, with gradient 0, for {causes}", RuntimeWarning
        )
    return lengths


def _cause(num: float, den: float) -> str:
    if math.isnan(num) or math.isnan(den):
        return "its scores hold NaN or +inf"
    return f"the {'numerator' if num == -math.inf else 'denominator'} has no path"
