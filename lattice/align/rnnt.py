"""The frame at which a transducer's best path emits each token."""

import numpy as np
import torch
from torch import Tensor

from lattice._checks import Integers, class_index, flag
from lattice.engine.call import result_for
from lattice.engine.jobs import node_columns
from lattice.engine.queries.best_path import viterbi
from lattice.engine.transcripts import Room, read_transcripts
from lattice.engine.validation import arrays_on_host, check_operator, unaligned
from lattice.errors import InputError
from lattice.losses.transducer.checks import NAMES, read_grid, read_variant
from lattice.losses.transducer.grid import Grid
from lattice.losses.transducer.rnnt import read_hat
from lattice.semirings import TROPICAL


def rnnt_align(
    logits: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    *,
    fused_log_softmax: bool = True,
    variant: str = "regular",
    hat: bool = False,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return a transducer's best alignment: each token's frame, and the path's log-probability.

    The frames are [B, U], with -1 as padding. The scores are [B], and differentiable. The arguments
    are those of `rnnt_loss`. A sequence without a path is refused; with `validate=False` its frames
    are -1 and its score is not finite.

    >>> logits = torch.zeros(1, 3, 2, 2)
    >>> logits[0, 1, 0, 0] = 9
    >>> rnnt_align(logits, [[0]], [3], [1])
    (tensor([[1]]), tensor([-2.0796]))
    """
    scores = read_grid(logits, "logits")
    size, length, positions, classes = scores.shape
    # States stay positions whatever the shape, because their order decides ties.
    grid = Grid(length, positions, read_variant(variant))
    blank = class_index(blank, "blank", classes, "logits", from_end=True)
    room = Room(length, positions, classes, classes, [blank], NAMES)
    batch, _ = read_transcripts(scores, logit_lengths, targets, target_lengths, room, validate)
    columns, steps = node_columns(batch, blank, positions, grid.skew)
    normalise = flag(fused_log_softmax, "fused_log_softmax")
    hat_blank = blank if read_hat(hat, normalise) else None
    arcs, _ = grid.pick(scores, columns, batch, normalise, hat_blank=hat_blank)
    path = viterbi(grid.query(arcs, batch, steps, True, TROPICAL))

    # Blanks and padding are scattered to a spare token, past the end.
    width = batch.targets.shape[1]
    token = torch.where(path.labels < positions, width, path.labels - positions).clamp(max=width)
    step = torch.arange(token.shape[1], device=token.device).expand_as(token)
    frames = token.new_full((size, width + 1), -1)
    frames = frames.scatter(1, token, step - token if grid.skew else step)[:, :width].contiguous()
    if validate:
        lengths = batch.lengths, batch.target_lengths
        frames = _check_rnnt_paths(frames, path.total.detach(), *lengths, grid.skew)
    return frames.to(logits.device), result_for(logits, path.total)


@check_operator
def _check_rnnt_paths(
    frames: Tensor, total: Tensor, lengths: Tensor, target_lengths: Tensor, skew: bool
) -> Tensor:
    totals, sizes, counts = arrays_on_host(total, lengths, target_lengths)
    for at in np.flatnonzero(~np.isfinite(totals))[:1]:
        needed = min(counts[at], 1) if skew else counts[at]
        if needed > sizes[at]:
            raise InputError(
                f"targets[{at}] cannot fit: its {counts[at]} tokens need {needed} or more frames, "
                f"but sequence {at} has {sizes[at]}"
            )
        raise unaligned(at, totals[at], "logits")
    return frames
