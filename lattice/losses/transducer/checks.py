"""Checks of values for the transducers whose scores are more than one plain grid of logits."""

from typing import NamedTuple

import numpy as np
import torch

from lattice._checks import Integers, companion, flag, floating, number
from lattice._torch import is_eager
from lattice.engine.operator import operator
from lattice.engine.validation import Array, check_operator, on_host, require_lengths
from lattice.engine.vmap import one_by_one
from lattice.errors import InputError
from lattice.losses.common.transcripts import Names, Transcripts, as_given, read_transcripts
from lattice.losses.common.transfer import beside

Tensor = torch.Tensor

NAMES = Names("logits", "logit_lengths")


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


class Batch(NamedTuple):
    """A batch's transcripts, twice."""

    on_device: Transcripts
    known: Transcripts  # on the host where they came from there, or where checking brought them


def read_batch(
    like: Tensor,
    targets: Integers,
    logit_lengths: Integers,
    target_lengths: Integers,
    limits: Limits,
    validate: bool,
    ranges: Tensor | None = None,
) -> Batch:
    """Return the transcripts of the sequences in `like`, synchronising once at most."""
    given = known = as_given(like.shape[0], logit_lengths, targets, target_lengths, NAMES)
    if flag(validate, "validate"):
        known = check_grid(*given, ranges, limits)
        if not is_eager(*given):  # A tracer would drop a check whose result is not used.
            given = given._replace(lengths=known.lengths)
    return Batch(beside(like, given, given.targets.shape[1]), known)


def _empty_on_host(lengths: Tensor, targets: Tensor, **_: object) -> Transcripts:
    shapes = lengths.shape, targets.shape, lengths.shape
    return Transcripts(*(torch.empty(each, dtype=torch.int64, device="cpu") for each in shapes))


@operator(_empty_on_host, vmap=one_by_one)
def check_grid(
    lengths: Tensor,
    targets: Tensor,
    target_lengths: Tensor,
    ranges: Tensor | None,
    limits: Limits,
) -> Transcripts:
    """Check all values, and return copies on the host."""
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
    copies = (each.astype(np.int64, order="C") for each in (frames, labels, counts))
    return Transcripts(*map(torch.from_numpy, copies))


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
