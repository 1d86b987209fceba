"""Reading the targets and lengths that CTC and the transducers share."""

from typing import NamedTuple

import numpy as np
import torch

from lattice._checks import Integers, flag, integers, length_vector
from lattice._torch import is_batched, is_eager
from lattice.engine.launches import Transcripts as Transcripts
from lattice.engine.operator import operator
from lattice.engine.validation import Array, on_host, require_lengths
from lattice.engine.vmap import one_by_one
from lattice.errors import InputError
from lattice.graphs.topology import Topology, unit_of
from lattice.losses.common.transfer import beside

_FEW = 256
"""Python checks this many targets faster than NumPy."""


class Names(NamedTuple):
    """What a loss calls its arguments, for error messages."""

    scores: str
    lengths: str
    targets: str = "targets"
    target_lengths: str = "target_lengths"


class _Room(NamedTuple):
    """What the scores have room for."""

    steps: int
    positions: int | None  # of a transducer's grid
    classes: int
    units: int  # targets must lie below this
    reserved: list[int]  # and be none of these


def read_transcripts(
    scores: torch.Tensor,
    lengths: Integers,
    targets: Integers,
    target_lengths: Integers,
    blank: int | Topology,
    names: Names,
    validate: bool,
    *,
    concatenated: bool = False,
) -> Transcripts:
    """Check the transcripts of `scores`, [B, T, C] or a transducer's [B, T, U + 1, C].

    With `concatenated`, the targets may also be one vector. A negative `blank` allows any label.
    With a topology in its place, the targets are that topology's units.
    """
    size, steps, classes = scores.shape[0], scores.shape[1], scores.shape[-1]
    given = as_given(size, lengths, targets, target_lengths, names, concatenated=concatenated)
    positions = scores.shape[2] if scores.dim() == 4 else None
    most = None  # The most targets of any sequence, if the host knows that.
    if flag(validate, "validate"):
        units, reserved = classes, [] if isinstance(blank, Topology) or blank < 0 else [blank]
        if isinstance(blank, Topology):
            units, reserved = unit_of(blank).most_units(classes), unit_of(blank).reserved()
        room = _Room(steps, positions, classes, units, reserved)
        if is_eager(*given):
            most = _longest(*given, room, names)
        else:
            checked = _check_transcripts(*given, room, names)
            given = given._replace(lengths=checked.lengths)
            most = _largest(checked.longest) if given.targets.dim() == 1 else None
    width = given.targets.shape[-1]
    if given.targets.dim() == 1:
        # No path fits more targets than steps, so cutting them off changes no result.
        width = min(width, steps if positions is None else positions - 1)
        most = _largest(given.target_lengths) if most is None else most
        width = width if most is None else min(width, most)
    return beside(scores, given, width)


def as_given(
    size: int,
    lengths: Integers,
    targets: Integers,
    target_lengths: Integers,
    names: Names,
    *,
    concatenated: bool = False,
) -> Transcripts:
    """Check the shapes, and return tensors on their own devices that may not be int64 yet."""
    lengths = length_vector(lengths, names.lengths, size, int32=True)
    target_lengths = length_vector(target_lengths, names.target_lengths, size, int32=True)
    targets = integers(targets, names.targets, floats=True, int32=True)
    if targets.dim() == 1 and targets.shape[0] == 0 and not concatenated:
        targets = targets.reshape(size, 0)
    if not (targets.dim() == 2 and targets.shape[0] == size) and not (
        concatenated and targets.dim() == 1
    ):
        raise InputError(
            f"{names.targets} must have shape [{size}, U], a row for each sequence"
            f"{', or be one vector' * concatenated}, but has {list(targets.shape)}"
        )
    return Transcripts(lengths, targets, target_lengths)


def _largest(counts: torch.Tensor) -> int | None:
    """Return the largest count, or at least 0, if the host can read it without synchronising."""
    if torch.compiler.is_compiling() or is_batched(counts) or type(counts) is not torch.Tensor:
        return None
    return max(int(counts.max()), 0) if counts.is_cpu and counts.numel() > 0 else None


class _Checked(NamedTuple):
    lengths: torch.Tensor  # a copy, so that `torch.compile` cannot drop the check as unused
    longest: torch.Tensor  # [] on the host


def _empty_checked(lengths: torch.Tensor, **_: object) -> _Checked:
    return _Checked(
        lengths.new_empty(lengths.shape), torch.empty((), dtype=torch.int64, device="cpu")
    )


@operator(_empty_checked, vmap=one_by_one)
def _check_transcripts(
    lengths: torch.Tensor,
    targets: torch.Tensor,
    target_lengths: torch.Tensor,
    room: _Room,
    name: Names,
) -> _Checked:
    longest = _longest(lengths, targets, target_lengths, room, name)
    return _Checked(lengths.clone(), torch.tensor(longest, device="cpu"))


def _longest(
    lengths: torch.Tensor,
    targets: torch.Tensor,
    target_lengths: torch.Tensor,
    room: _Room,
    name: Names,
) -> int:
    """Check all values, and return the most targets of any sequence."""
    steps, positions, classes, units, reserved = room
    frames, labels, counts = on_host(lengths, targets, target_lengths)
    require_lengths(frames, name.lengths, steps, f"{name.scores} has {steps} frames")
    width = labels.shape[-1]
    require_lengths(counts, name.target_lengths, width, f"{name.targets} has room for {width}")
    if positions is not None:
        most = positions - 1
        because = f"{name.scores} has {positions} rows for each frame, enough for {most} targets"
        require_lengths(counts, name.target_lengths, most, because)
    if labels.ndim == 1 and counts.sum() != width:
        raise InputError(
            f"{name.target_lengths} add up to {counts.sum()}, "
            f"but the concatenated {name.targets} has {width}"
        )
    longest: int = max(counts.tolist(), default=0)
    if labels.size <= _FEW and labels.dtype.kind != "f":
        distinct = set(labels.ravel().tolist())  # If even the padding is sound, all is.
        if not distinct or (
            min(distinct) >= 0 and max(distinct) < units and distinct.isdisjoint(reserved)
        ):
            return longest
    bad = ~((labels >= 0) & (labels < units))
    for blank in reserved:
        bad |= labels == blank
    if labels.dtype.kind == "f":
        bad |= labels != np.floor(labels)
    if labels.ndim == 2:
        bad &= np.arange(width) < counts[:, None]
    if bad.any():
        raise InputError(_describe(labels, bad, counts, classes, units, name))
    return longest


def _describe(
    labels: Array, bad: Array, counts: Array, classes: int, units: int, name: Names
) -> str:
    at = tuple(int(index) for index in np.argwhere(bad)[0])
    label, where = labels[at], f"{name.targets}{list(at)}"
    if labels.ndim == 1:
        where += f", in sequence {np.searchsorted(counts.cumsum(), at[0], side='right')},"
    if label != np.floor(label):
        return f"{where} is {label}, but a label must be a whole number"
    if 0 <= label < units:
        what = "is the blank" if units == classes else "unit has the blank among its columns"
        return f"{where} is {int(label)}, but that {what}, which cannot be a target"
    if units != classes:
        return (
            f"{where} is {label}, but the {classes} columns of {name.scores} and the topology's "
            f"weights serve {units} units (0 to {units - 1})"
        )
    return f"{where} is {label}, but {name.scores} has {classes} classes (0 to {classes - 1})"
