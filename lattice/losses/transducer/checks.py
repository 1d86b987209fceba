"""Checks of values for the transducers whose scores are more than one plain grid of logits."""

from typing import NamedTuple

import numpy as np
import torch

from lattice._checks import Integers, companion, flag, floating, integers, length_vector, number
from lattice._tensors import moved
from lattice.engine.validation import Array, check_operator, on_host, require_lengths
from lattice.errors import InputError
from lattice.losses.common.transcripts import Names, Transcripts, read_transcripts

Tensor = torch.Tensor


class Size(NamedTuple):
    """A size, and the argument that has it."""

    value: int
    of: str


class Limits(NamedTuple):
    """What a batch must fit."""

    frames: Size
    positions: Size
    classes: Size
    blank: int
    big_blanks: int = 0  # the classes just below the blank


def read_batch(
    like: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    limits: Limits | None,
    validate: bool,
    ranges: Tensor | None = None,
) -> Transcripts:
    """Return the transcripts of the sequences in `like`, on its device, synchronising once at most.

    Without `limits`, only shapes are checked.
    """
    names = Names("logits", "logit_lengths")
    lengths = length_vector(logit_lengths, "logit_lengths", like.shape[0])
    counts = length_vector(target_lengths, "target_lengths", like.shape[0])
    labels = integers(targets, "targets", floats=True)
    batch = read_transcripts(like, lengths, labels, counts, 0, names, False)
    if not flag(validate, "validate") or limits is None:
        return batch
    lengths = _check_grid(lengths, labels.reshape(batch.targets.shape), counts, ranges, limits)
    return batch._replace(lengths=moved(lengths, like.device))


@check_operator
def _check_grid(
    lengths: Tensor,
    targets: Tensor,
    target_lengths: Tensor,
    ranges: Tensor | None,
    limits: Limits,
) -> Tensor:
    (steps, of_frames), (positions, of_positions), (classes, of_classes), blank, big_blanks = limits
    more = [] if ranges is None else [ranges]
    frames, labels, counts, *windows = on_host(lengths, targets, target_lengths, *more)
    require_lengths(frames, "logit_lengths", steps, f"{of_frames} has {steps} frames")
    transcripts = torch.from_numpy(frames), torch.from_numpy(labels), torch.from_numpy(counts)
    shaped = torch.empty((), device="cpu").expand(len(frames), steps, classes)
    read_transcripts(shaped, *transcripts, blank, Names(of_classes, "logit_lengths"), True)
    room = f"{of_positions} has {positions} rows, enough for {positions - 1} targets"
    require_lengths(counts, "target_lengths", positions - 1, room)
    is_real = np.arange(labels.shape[1]) < counts[:, None]
    for at in np.argwhere(is_real & (labels < blank) & (labels >= blank - big_blanks))[:1].tolist():
        raise InputError(
            f"targets{at} is {labels[tuple(at)]:.0f}, but that is a big blank "
            f"({blank - big_blanks} to {blank - 1}), which cannot be a target"
        )
    for each in windows:
        _require_windows(each, frames, positions)
    return lengths.clone()


def _require_windows(ranges: Array, frames: Array, positions: int) -> None:
    first = ranges[:, :, :1]
    expected = first + np.arange(ranges.shape[2])
    is_bad = (ranges != expected) | (first < 0) | (first >= positions)
    is_real = np.arange(ranges.shape[1])[:, None] < frames[:, None, None]
    for at in np.argwhere(is_bad & is_real)[:1].tolist():
        reason = f"a range must begin at a row from 0 to {positions - 1}"
        if at[-1] > 0:
            reason = f"must be {expected[tuple(at)]}, as a range is consecutive rows"
        raise InputError(f"ranges{at} is {ranges[tuple(at)]}, but {reason}")


@check_operator
def check_positions(ranges: Tensor, positions: int) -> Tensor:
    """Return `ranges`, if none is past the positions of `predicted`."""
    (values,) = on_host(ranges)
    for at in np.argwhere(values >= positions)[:1].tolist():
        raise InputError(
            f"ranges{at} is {values[tuple(at)]}, "
            f"but predicted has {positions} rows (0 to {positions - 1})"
        )
    return ranges.clone(memory_format=torch.contiguous_format)


def fraction(value: object, name: str) -> float:
    """Return an option that is a number from 0 to 1."""
    share = number(value, name, least=0)
    if share > 1:
        raise InputError(f"{name} is {share}, but must be from 0 to 1")
    return share


def require_pair(frames: Tensor, positions: Tensor, of_frames: str, of_positions: str) -> None:
    """Refuse an encoder's [B, T, ...] and a predictor's [B, U + 1, ...] that do not go together."""
    if positions.shape[0] != frames.shape[0] or positions.shape[1] == 0:
        raise InputError(
            f"{of_positions} has shape {list(positions.shape)}, but needs a row for u = 0, "
            f"and the {frames.shape[0]} sequences of {of_frames}"
        )


def read_joiner_inputs(encoded: Tensor, predicted: Tensor) -> tuple[int, int, int]:
    """Return B, T and U + 1. The features of each may have several axes."""
    left, right = (", ..." * (getattr(each, "ndim", 0) - 3) for each in (encoded, predicted))
    floating(encoded, "encoded", "B, T, E" + left)
    companion(predicted, "predicted", "B, U + 1, P" + right, encoded)
    require_pair(encoded, predicted, "encoded", "predicted")
    return encoded.shape[0], encoded.shape[1], predicted.shape[1]
