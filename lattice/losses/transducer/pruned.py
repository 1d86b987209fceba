"""The transducer on a few positions of each frame (Kuang et al., Interspeech 2022)."""

from torch import Tensor

from lattice._checks import Integers, class_index, flag, integers, scores_tensor
from lattice._tensors import moved
from lattice.engine.call import result_for, to_working_device
from lattice.engine.jobs import node_columns
from lattice.engine.transcripts import Names, Room, read_transcripts
from lattice.errors import InputError
from lattice.losses.base import LossModule
from lattice.losses.transducer.checks import read_variant
from lattice.losses.transducer.grid import make_grid, reduction_for
from lattice.losses.transducer.ranges import read_ranges

_NAMES = Names("logits", "logit_lengths", positions="targets")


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
    how = reduction_for(scores, reduction, zero_infinity)
    blank = class_index(blank, "blank", classes, "logits", from_end=True)
    u = read_ranges(ranges, size, frames)
    if u.shape[2] != width or width == 0:
        raise InputError(
            f"ranges has {u.shape[2]} rows for each frame and logits has {width}, "
            "but they need the same number, 1 or more"
        )
    targets = integers(targets, "targets", floats=True, int32=True)
    positions = (targets.shape[-1] if targets.dim() else 0) + 1
    room = Room(frames, positions, classes, classes, [blank], _NAMES)
    batch, _ = read_transcripts(
        scores, logit_lengths, targets, target_lengths, room, validate, ranges=u
    )

    grid = make_grid(frames, positions, variant, delay_penalty, fastemit)
    columns, steps = node_columns(batch, blank, positions, grid.skew)
    firsts, hat_blank = moved(u, scores.device).select(2, 0), blank if flag(hat, "hat") else None
    arcs, _ = grid.pick(scores, columns, batch, True, hat_blank=hat_blank, firsts=firsts)
    return result_for(logits, grid.loss(arcs, batch, steps, how))


class PrunedRNNTLoss(LossModule, function=pruned_rnnt_loss, variant=read_variant):
    """`pruned_rnnt_loss` as a module.

    >>> PrunedRNNTLoss()(torch.zeros(1, 2, 2, 3), [[0, 1]], [[[0, 1], [1, 2]]], [2], [2])
    tensor(4.3944)
    """
