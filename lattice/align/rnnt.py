"""The frame at which a transducer's best path emits each token."""

import numpy as np
import torch
from torch import Tensor

from lattice._checks import Integers, flag
from lattice.engine.call import result_for
from lattice.engine.jobs import node_columns
from lattice.engine.picks import pick_log_probs
from lattice.engine.queries.best_path import viterbi
from lattice.engine.transcripts import Room, read_transcripts
from lattice.engine.validation import arrays_on_host, check_operator, unaligned
from lattice.errors import InputError
from lattice.kernels.interface.sweeps import Pick
from lattice.losses.transducer.checks import NAMES, read_grid, read_variant
from lattice.losses.transducer.grid import Grid
from lattice.losses.transducer.hat import pick_hat
from lattice.losses.transducer.rnnt import read_hat
from lattice.losses.transducer.skipping import (
    Durations,
    TDTGrid,
    read_tdt_durations,
    refuse_beside_durations,
    token_classes,
    with_durations,
)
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
    durations: Durations | None = None,
    validate: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return a transducer's best alignment: each token's frame, and the path's log-probability.

    The frames are [B, U], with -1 as padding. The scores are [B], and differentiable. The arguments
    are those of `rnnt_loss`, or with `durations` of `tdt_loss`. A sequence without a path is
    refused; with `validate=False` its frames are -1 and its score is not finite.

    >>> logits = torch.zeros(1, 3, 2, 2)
    >>> logits[0, 1, 0, 0] = 9
    >>> rnnt_align(logits, [[0]], [3], [1])
    (tensor([[1]]), tensor([-2.0796]))
    """
    scores = read_grid(logits, "logits")
    size, length, positions, logit_count = scores.shape
    variant, normalise = read_variant(variant), flag(fused_log_softmax, "fused_log_softmax")
    hat, skips = (
        read_hat(hat, normalise),
        () if durations is None else read_tdt_durations(durations),
    )
    # States stay positions whatever the shape, because their order decides ties.
    grid: Grid | TDTGrid = Grid(length, positions, variant)
    if skips:
        refuse_beside_durations(variant=variant != "regular", hat=hat)
        grid = TDTGrid(length, positions, skips, normalise=normalise)
    classes, blank, name = token_classes(logit_count, len(skips), blank, "logits")
    room = Room(length, positions, classes, classes, [blank], NAMES._replace(classes=name))
    batch, _ = read_transcripts(scores, logit_lengths, targets, target_lengths, room, validate)
    columns, steps = node_columns(batch, blank, positions, grid.skew)
    pick = Pick(columns, batch.lengths, batch.target_lengths, grid.skew, normalise)
    pick = with_durations(pick, classes, logit_count)
    picks, _ = pick_hat(scores, pick, blank) if hat else pick_log_probs(scores, pick)
    path = viterbi(grid.query(picks, batch, steps, True, TROPICAL))

    # Each kind of arc has a column for each position: first the blanks, and then as many labels.
    # All other steps are scattered to a spare token, past the end.
    width, blanks = batch.targets.shape[1], max(len(skips), 1) * positions
    is_label = path.labels // blanks == 1
    token = torch.where(is_label, path.labels % positions, width).clamp(max=width)
    step = torch.arange(token.shape[1], device=token.device).expand_as(token)
    frames = token.new_full((size, width + 1), -1)
    frames = frames.scatter(1, token, step - token if grid.skew else step)[:, :width].contiguous()
    if validate:
        lengths = batch.lengths, batch.target_lengths
        frames = _check_rnnt_paths(frames, path.total.detach(), *lengths, grid.skew, list(skips))
    return frames.to(logits.device), result_for(logits, path.total)


@check_operator
def _check_rnnt_paths(
    frames: Tensor,
    total: Tensor,
    lengths: Tensor,
    target_lengths: Tensor,
    skew: bool,
    durations: list[int],
) -> Tensor:
    totals, sizes, counts = arrays_on_host(total, lengths, target_lengths)
    for at in np.flatnonzero(~np.isfinite(totals))[:1]:
        needed = min(counts[at], 1) if skew else counts[at]
        if needed > sizes[at]:
            raise InputError(
                f"targets[{at}] cannot fit: its {counts[at]} tokens need {needed} or more frames, "
                f"but sequence {at} has {sizes[at]}"
            )
        if durations and totals[at] == -np.inf:
            raise InputError(
                f"targets[{at}] cannot fit: no path of finite logits spends exactly {sizes[at]} "
                f"frames on its {counts[at]} tokens with the durations {durations}"
            )
        raise unaligned(at, totals[at], "logits")
    return frames
