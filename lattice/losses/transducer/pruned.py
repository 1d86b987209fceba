"""The transducer on a few positions of each frame (Kuang et al., Interspeech 2022)."""

import math

import torch

from lattice._checks import Integers, class_index, flag, integers, one_of, scores_tensor
from lattice._tensors import moved
from lattice.engine.backends import result_for, to_working_device
from lattice.errors import InputError
from lattice.kernels.interface import NO_COLUMN, Pick
from lattice.losses.common.reduction import read_reduction, reduce
from lattice.losses.transducer.checks import Limits, Size, read_batch
from lattice.losses.transducer.grid import VARIANTS, make_grid
from lattice.losses.transducer.hat import pick_arcs
from lattice.losses.transducer.module import ModuleWithExtras
from lattice.losses.transducer.ranges import read_ranges

Tensor = torch.Tensor


def pruned_rnnt_loss(
    logits: Tensor,
    targets: Integers,
    ranges: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    reduction: str | int = "mean",
    *,
    variant: str = "regular",
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
    hat: bool = False,
    zero_infinity: bool = False,
    validate: bool = True,
) -> Tensor:
    """Return the RNN-T loss of the paths that stay within `ranges`.

    The other arguments are those of `rnnt_loss`. Use the `variant` that made the ranges.

    Args:
        logits: [B, T, R, V]: the joiner's output on what `gather_ranges` returns.
        ranges: [B, T, R] consecutive positions for each frame, as from `simple_rnnt_loss`.
            `logits[b, t, r]` belongs to the node `(t, ranges[b, t, r])`. Positions past a
            sequence's targets are padding.

    >>> pruned_rnnt_loss(torch.zeros(1, 2, 2, 3), [[0, 1]], [[[0, 1], [1, 2]]], [2], [2])  # ln 81
    tensor(4.3944)
    """
    scores = to_working_device(scores_tensor(logits, "logits", "B, T, R, V"))
    size, frames, width, classes = scores.shape
    reduction = read_reduction(reduction)
    blank = class_index(blank, "blank", classes, "logits", from_end=True)
    u = read_ranges(ranges, size, frames)
    if u.shape[2] != width or width == 0:
        raise InputError(
            f"ranges has {u.shape[2]} rows for each frame and logits has {width}, "
            "but they need the same number, 1 or more"
        )
    targets = integers(targets, "targets", floats=True)
    room = Size((targets.shape[-1] if targets.dim() else 0) + 1, "targets")
    limits = Limits(Size(frames, "logits"), room, Size(classes, "logits"), blank)
    batch, _ = read_batch(scores, targets, logit_lengths, target_lengths, limits, validate, u)

    positions, u = batch.targets.shape[1] + 1, moved(u, scores.device)
    grid = make_grid(frames, positions, variant, delay_penalty, fastemit)
    t, last = torch.arange(frames, device=u.device)[:, None], batch.target_lengths[:, None, None]
    is_node = (t < batch.lengths[:, None, None]) & (u >= 0) & (u < positions) & (u <= last)
    is_node, u = is_node.flatten(1), u.clamp(0, positions - 1)
    layout = grid.lay_out(batch, blank)
    columns = layout.columns.gather(1, u.flatten(1)[..., None].expand(-1, -1, 2))
    columns = columns.masked_fill(~is_node[..., None], NO_COLUMN)
    # A pick's columns depend only on the position, and here they change with the frame too. So all
    # of a sequence's nodes pass as the positions of one frame.
    nodes = scores.flatten(1, 2)[:, None]
    pick = Pick(columns, batch.lengths, batch.lengths * width - 1, skew=False, normalise=True)
    picks = pick_arcs(nodes, pick, hat_blank=blank if flag(hat, "hat") else None).log_probs[:, 0]

    # Padding is scattered to a spare step, past the end.
    steps, step_size = grid.steps, 2 * grid.states
    places = [
        torch.where(is_node, each.flatten(1), steps * step_size) for each in grid.places(t, u)
    ]
    spread = picks.new_full((size, (steps + 1) * step_size), -math.inf)
    spread = spread.scatter(1, torch.cat(places, dim=1), picks)
    arcs = spread.view(size, steps + 1, step_size)[:, :steps]
    totals = grid.totals(arcs, batch, layout, like=scores)
    return result_for(logits, reduce(totals, reduction, zero_infinity))


class PrunedRNNTLoss(ModuleWithExtras):
    """`pruned_rnnt_loss` as a module.

    >>> PrunedRNNTLoss()(torch.zeros(1, 2, 2, 3), [[0, 1]], [[[0, 1], [1, 2]]], [2], [2])
    tensor(4.3944)
    """

    _extras = ("hat",)
    hat: bool = False

    def __init__(
        self,
        blank: int = -1,
        reduction: str | int = "mean",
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
            reduction=read_reduction(reduction),
            variant=one_of(variant, "variant", VARIANTS),
            fastemit=fastemit,
            delay_penalty=delay_penalty,
            zero_infinity=zero_infinity,
            validate=validate,
        )
        self.hat = hat

    def forward(
        self,
        logits: Tensor,
        targets: Integers,
        ranges: Integers,
        logit_lengths: Integers,
        target_lengths: Integers,
    ) -> Tensor:
        return self._call(pruned_rnnt_loss, logits, targets, ranges, logit_lengths, target_lengths)
