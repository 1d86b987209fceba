"""The transducer whose joiner is a sum. It is cheap, and tells a pruned loss where to look."""

from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from lattice._checks import Integers, class_index, companion, flag, scores_tensor, whole
from lattice.engine.call import result_for, to_working_device
from lattice.engine.jobs import node_columns, windows
from lattice.engine.queries.totals import totals
from lattice.engine.transcripts import Names, Room, Transcripts, read_transcripts
from lattice.errors import InputError
from lattice.losses.base import LossModule
from lattice.losses.transducer.additive import Shares, additive_log_probs
from lattice.losses.transducer.checks import fraction, read_variant, require_pair
from lattice.losses.transducer.grid import Grid, make_grid, reduction_for
from lattice.losses.transducer.ranges import range_width

_NAMES = Names("am", "logit_lengths", positions="lm")


@overload
def simple_rnnt_loss(
    am: Tensor, lm: Tensor, *arguments: Any, window: int, **options: Any
) -> tuple[Tensor, Tensor]: ...


@overload
def simple_rnnt_loss(
    am: Tensor, lm: Tensor, *arguments: Any, window: None = None, **options: Any
) -> Tensor: ...


def simple_rnnt_loss(  # type: ignore[misc]
    am: Tensor,
    lm: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int = -1,
    reduction: str | int = "mean",
    *,
    lm_only_scale: float = 0.0,
    am_only_scale: float = 0.0,
    window: int | None = None,
    widen: bool = True,
    variant: str = "regular",
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    validate: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """Return `rnnt_loss` of the logits `am[:, :, None] + lm[:, None]`, without making them.

    The other arguments are those of `rnnt_loss`.

    Args:
        am: [B, T, V], from the encoder.
        lm: [B, U + 1, V], from the predictor.
        lm_only_scale: a, from 0 to 1. An arc scores `1 - a` times its log-probability, plus a
            times that in `log_softmax(lm)`.
        am_only_scale: takes a further share from the joint log-probability, and gives it to that in
            `log_softmax(am + log(q))`. q is the mean of `softmax(lm)` over the whole batch's rows
            without their padding, so each sequence's loss depends on the others' `lm`.
        window: if given, the result is `(loss, ranges)`. The [B, T, R] ranges are the consecutive
            positions of each frame that `pruned_rnnt_loss` should keep. R is the window, widened if
            a sequence would otherwise have no path, and at most U + 1.
        widen: False keeps R whatever the lengths, so that lengths on a GPU need not be read. A
            sequence with more than R - 1 targets for each frame then has a pruned loss of `inf`.

    >>> am, lm = torch.zeros(1, 2, 3), torch.zeros(1, 3, 3)
    >>> loss, ranges = simple_rnnt_loss(am, lm, [[0, 1]], [2], [2], window=2)
    >>> loss, ranges.tolist()  # -ln(3 / 81)
    (tensor(3.2958), [[[0, 1], [1, 2]]])
    """
    window = None if window is None else whole(window, "window", least=1)
    options = blank, lm_only_scale, am_only_scale, variant, delay_penalty, validate
    arcs = additive_arcs(am, lm, targets, logit_lengths, target_lengths, *options)
    grid, scores, batch, known, steps, like = arcs
    how = reduction_for(like, reduction, zero_infinity)
    if window is None:
        return result_for(like, grid.loss(scores, batch, steps, how))

    width = range_width(window, grid, known.lengths, known.target_lengths, flag(widen, "widen"))
    # The best window is a matter of small differences, so the posteriors have float64's precision.
    loss, posteriors = totals(grid.query(scores, batch, steps, True), how, with_posteriors=True)
    ranges = windows(posteriors.detach(), grid.places, batch, width, width - 1 if grid.skew else 1)
    return result_for(like, loss), ranges.to(like.device)


class AdditiveArcs(NamedTuple):
    """The arguments of `Grid.query`, and what a loss needs beside them."""

    grid: Grid
    scores: Tensor
    batch: Transcripts
    known: Transcripts  # `batch`, on the host if it was checked there
    steps: Tensor
    like: Tensor  # decides the type and the device of the results


def additive_arcs(
    am: Tensor,
    lm: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    blank: int,
    lm_only_scale: float,
    am_only_scale: float,
    variant: str,
    delay_penalty: float,
    validate: bool,
    with_padding: bool = False,
) -> AdditiveArcs:
    """Check the arguments of `simple_rnnt_loss`, and score the arcs of its grid."""
    _, frames, classes = scores_tensor(am, "am", "B, T, V").shape
    positions = companion(lm, "lm", "B, U + 1, V", am).shape[1]
    require_pair(am, lm, "am", "lm")
    if lm.shape[2] != classes:
        raise InputError(f"lm has {lm.shape[2]} classes, but am has {classes}")
    grid = make_grid(frames, positions, variant, delay_penalty)
    blank = class_index(blank, "blank", classes, "am", from_end=True)
    shares = Shares(
        fraction(lm_only_scale, "lm_only_scale"),
        fraction(am_only_scale, "am_only_scale"),
        with_padding,
    )
    if shares.joint < 0:
        raise InputError(
            f"lm_only_scale is {shares.lm} and am_only_scale is {shares.am}, "
            "but together they must be at most 1"
        )
    like = lm if lm.dtype == torch.float64 else am
    am, lm = to_working_device(am), to_working_device(lm)
    room = Room(frames, positions, classes, classes, [blank], _NAMES)
    batch, known = read_transcripts(am, logit_lengths, targets, target_lengths, room, validate)

    (columns, steps) = node_columns(batch, blank, positions, grid.skew)
    scores = grid.laid_out(additive_log_probs(am, lm, columns, batch, shares, grid.skews_picks))
    return AdditiveArcs(grid, scores, batch, known, steps, like)


class SimpleRNNTLoss(LossModule, function=simple_rnnt_loss, variant=read_variant):
    """`simple_rnnt_loss` as a module.

    >>> SimpleRNNTLoss()(torch.zeros(1, 2, 3), torch.zeros(1, 3, 3), [[0, 1]], [2], [2])
    tensor(3.2958)
    """
