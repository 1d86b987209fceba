"""What keeps LF-MMI training through wild scores and transcripts that do not fit."""

import math
from typing import Any

import torch
from torch import Tensor

from lattice._torch import is_eager
from lattice.engine.operators.operator import operator
from lattice.engine.operators.packing import AnyBatch, unpack
from lattice.engine.validation import check_operator, on_host, require_labels, require_lengths
from lattice.errors import warn

LIMIT = 30.0


def is_within_limit(scores: Tensor) -> bool:
    """Return whether a quick look shows that there is nothing to clamp."""
    if not (scores.is_cpu and is_eager(scores) and scores.numel()):
        return False
    least, most = scores.detach().aminmax()
    return least.item() >= -LIMIT and most.item() <= LIMIT


@operator(lambda scores: scores.new_empty(scores.shape), lambda _, by_result: (by_result,))
def clamp_finite(scores: Tensor) -> Tensor:
    """Clamp finite scores to +-`LIMIT`. The gradient passes through unchanged."""
    clamped = torch.clamp(scores.detach(), -LIMIT, LIMIT, out=scores.new_empty(scores.shape))
    return torch.where(scores.isinf(), scores.detach(), clamped, out=clamped)


def apply_failure_policy(
    losses: Tensor, lengths: Tensor, num: Tensor, den: Tensor, failure_loss: float | None
) -> tuple[Tensor, Tensor]:
    """Return the [B] `losses` with failures replaced, and whether both totals are finite."""
    is_sound = losses.detach().abs() < math.inf
    if failure_loss is not None:
        return torch.where(is_sound, losses, lengths.double().mul_(failure_loss)), is_sound
    # A sequence without a path has no gradient. The product keeps the check in a traced program.
    no_path = torch.where(num == -math.inf, math.inf, -math.inf) + 0 * lengths
    return torch.where(is_sound | num.isnan() | den.isnan(), losses, no_path), is_sound


@check_operator
def check_lfmmi(
    lengths: Tensor,
    num: Tensor,
    den: Tensor,
    num_weights: Tensor | None,
    num_graphs: AnyBatch,
    den_graph: AnyBatch,
    steps: int,
    classes: int,
    failure_loss: float | None,
) -> Tensor:
    """Check the values after the sweeps, so that checking and warning synchronise only once."""
    batches: Any = (unpack(num_graphs, len(lengths)), num_weights), (unpack(den_graph, 1), None)
    largest = [
        batch.structure.largest_labels(batch, weights, classes) for batch, weights in batches
    ]
    num_labels, den_labels, frames, num, den = on_host(*largest, lengths, num, den)
    require_lengths(frames, "lengths", steps, f"scores has {steps} frames")
    require_labels(num_labels, "num_graphs", "scores", classes)
    require_labels(den_labels, "den_graph", "scores", classes)
    nums, dens = num.tolist(), den.tolist()
    if failure_loss is not None and not math.isfinite(sum(nums + dens)):
        causes = "; ".join(
            f"sequence {at} ({frames[at]} frames): {_cause(*totals)}"
            for at, totals in enumerate(zip(nums, dens, strict=True))
            if not math.isfinite(sum(totals))
        )
        warn(
            f"LF-MMI counts {failure_loss:g} a frame, with gradient 0, for {causes}", RuntimeWarning
        )
    return lengths


def _cause(num: float, den: float) -> str:
    if math.isnan(num) or math.isnan(den):
        return "its scores hold NaN or +inf"
    return f"the {'numerator' if num == -math.inf else 'denominator'} has no path"
