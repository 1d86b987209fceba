"""Reading and checking the targets and lengths that CTC and the transducers share."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lattice._checks import Integers, flag, integers, length_vector
from lattice._torch import is_eager, is_readable
from lattice.engine.backends import kernels
from lattice.engine.call import backend_for
from lattice.engine.jobs import beside
from lattice.engine.operators.operator import operator
from lattice.engine.operators.vmap import one_by_one
from lattice.engine.validation import Array, on_host, require_lengths
from lattice.errors import InputError
from lattice.kernels.interface.jobs import Transcripts as Transcripts


class Names(NamedTuple):
    """What a loss calls its arguments, for error messages."""

    scores: str  # which has the frames
    lengths: str
    targets: str = "targets"
    target_lengths: str = "target_lengths"
    positions: str = ""  # which has a transducer's positions, if not `scores`
    classes: str = ""  # likewise


class Room(NamedTuple):
    """What the scores have room for."""

    frames: int
    positions: int  # of a transducer's grid, or 0
    classes: int
    units: int  # targets must lie below this
    reserved: list[int]  # and be none of these: the blank, and then any big blanks
    names: Names


def read_transcripts(
    scores: Tensor,
    lengths: Integers,
    targets: Integers,
    target_lengths: Integers,
    room: Room,
    validate: bool,
    concatenated: bool = False,
    ranges: Tensor | None = None,
) -> tuple[Transcripts, Transcripts]:
    """Return the transcripts as padded int64 on the device of `scores`, synchronising once at most.

    They also come as they were given, but on the host if checking has brought them there. With
    `concatenated`, the targets may be one vector. A pruned grid's `ranges` are checked with them.
    """
    size, validate = scores.shape[0], flag(validate, "validate")
    given = known = as_given(size, lengths, targets, target_lengths, room.names, concatenated)
    if validate and is_eager(*given, ranges):
        known = check_transcripts(given, ranges, room, backend_for(scores))
    elif validate:  # A tracer would drop a check whose result is not used.
        known = _checked(*given, ranges, room, backend_for(scores))
        given = given._replace(lengths=known.lengths)
    lengths, targets, counts = given
    width = targets.shape[-1]
    is_on_host = scores.is_cpu and lengths.is_cpu and counts.is_cpu and targets.is_cpu
    if targets.dim() == 1:
        # No path fits more targets than steps, so cutting them off changes no result.
        width = min(width, room.positions - 1 if room.positions else room.frames)
        if known.target_lengths.is_cpu and is_readable(known.target_lengths):
            width = min(width, max([0, *known.target_lengths.tolist()]))
    elif is_on_host and targets.dtype == torch.int64:
        return given, known
    return beside(scores, given, width), known


def as_given(
    size: int,
    lengths: Any,
    targets: Any,
    target_lengths: Any,
    names: Names,
    concatenated: bool = False,
) -> Transcripts:
    """Check the shapes, and return tensors on their own devices that may not be int64 yet."""
    if not (
        type(lengths) is type(targets) is type(target_lengths) is Tensor
        and lengths.dtype is targets.dtype is target_lengths.dtype is torch.int64
        and lengths.shape == target_lengths.shape == (size,)
        and not (lengths.is_meta or targets.is_meta or target_lengths.is_meta)
    ):
        lengths = length_vector(lengths, names.lengths, size, int32=True)
        target_lengths = length_vector(target_lengths, names.target_lengths, size, int32=True)
        targets = integers(targets, names.targets, floats=True, int32=True)
    shape = targets.shape
    if not (shape[0] == size if len(shape) == 2 else concatenated and len(shape) == 1):
        if shape != (0,):
            raise InputError(
                f"{names.targets} must have shape [{size}, U], a row for each sequence"
                f"{', or be one vector' * concatenated}, but has {list(shape)}"
            )
        targets = targets.reshape(size, 0)
    return Transcripts(lengths, targets, target_lengths)


def _empty_on_host(lengths: Tensor, targets: Tensor, *_: object) -> Transcripts:
    shapes = lengths.shape, targets.shape, lengths.shape
    return Transcripts(*(torch.empty(each, dtype=torch.int64, device="cpu") for each in shapes))


@operator(_empty_on_host, vmap=one_by_one)
def _checked(
    lengths: Tensor,
    targets: Tensor,
    counts: Tensor,
    ranges: Tensor | None,
    room: Room,
    backend: str,
) -> Transcripts:
    known = check_transcripts(Transcripts(lengths, targets, counts), ranges, room, backend)
    return Transcripts(
        *(each.to(torch.int64, copy=True, memory_format=torch.contiguous_format) for each in known)
    )


def check_transcripts(
    given: Transcripts, ranges: Tensor | None, room: Room, backend: str
) -> Transcripts:
    """Check all values, and return `given` on the host."""
    (lengths, targets, counts), (frames, positions, _, units, reserved, name) = given, room
    if not (lengths.is_cpu and targets.is_cpu and counts.is_cpu and ranges is None):
        lengths, targets, counts, ranges = on_host(*given, ranges)
        given = Transcripts(lengths, targets, counts)
    sizes, wanted, width = lengths.tolist(), counts.tolist(), targets.shape[-1]
    most = min(width, positions - 1) if positions else width
    if sizes and (min(sizes + wanted) < 0 or max(sizes) > frames or max(wanted) > most):
        require_lengths(lengths, name.lengths, frames, f"{name.scores} has {frames} frames")
        require_lengths(counts, name.target_lengths, width, f"{name.targets} has room for {width}")
        rows = f"{name.positions or name.scores} has {positions} rows"
        rows += "" if name.positions else " for each frame"
        require_lengths(counts, name.target_lengths, most, f"{rows}, enough for {most} targets")
    if targets.dim() == 1 and sum(wanted) != width:
        raise InputError(
            f"{name.target_lengths} add up to {sum(wanted)}, "
            f"but the concatenated {name.targets} has {width}"
        )
    if (bad := kernels(backend).first_bad_label(targets, counts, units, tuple(reserved))) >= 0:
        raise InputError(_describe(targets, bad, wanted, room))
    if ranges is not None:
        _require_windows(ranges.numpy(), lengths.numpy(), positions)
    return given


def _describe(targets: Tensor, bad: int, counts: list[int], room: Room) -> str:
    _, _, classes, units, reserved, name = room
    at = [int(index) for index in np.unravel_index(bad, targets.shape)]
    label, where, of = targets[tuple(at)].item(), f"{name.targets}{at}", name.classes or name.scores
    if targets.dim() == 1:
        where += f", in sequence {np.searchsorted(np.cumsum(counts), bad, side='right')},"
    if label != np.floor(label):
        return f"{where} is {label}, but a label must be a whole number"
    if 0 <= label < units:
        what = "is the blank" if units == classes else "unit has the blank among its columns"
        if room.positions and label != reserved[0]:
            what = f"is a big blank ({reserved[-1]} to {reserved[1]})"
        return f"{where} is {int(label)}, but that {what}, which cannot be a target"
    if units != classes:
        return (
            f"{where} is {label}, but the {classes} columns of {of} and the topology's "
            f"weights serve {units} units (0 to {units - 1})"
        )
    return f"{where} is {label}, but {of} has {classes} classes (0 to {classes - 1})"


def _require_windows(ranges: Array, frames: Array, positions: int) -> None:
    first = ranges[:, :, :1]
    expected = first + np.arange(ranges.shape[2])
    is_bad = (ranges != expected) | (first.view(np.uint64) >= positions)  # Or negative.
    if not is_bad.any():
        return
    is_real = np.arange(ranges.shape[1])[:, None] < frames[:, None, None]
    for at in np.argwhere(is_bad & is_real)[:1].tolist():
        reason = f"a range must begin at a row from 0 to {positions - 1}"
        if at[-1] > 0:
            reason = f"must be {expected[tuple(at)]}, as a range is consecutive rows"
        raise InputError(f"ranges{at} is {ranges[tuple(at)]}, but {reason}")
