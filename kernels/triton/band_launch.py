"""Launching `band_sweep`. Most losses come this way, and on a GPU they wait for this Python."""

from typing import Any

import torch
from torch import Tensor

from lattice._tensors import constant
from lattice.graphs.layouts.band import MOST_SLOTS, Band
from lattice.kernels.interface.jobs import NO_REDUCTION, Reduction
from lattice.kernels.interface.sweeps import Sweep, Swept
from lattice.kernels.triton import arguments, reduction
from lattice.kernels.triton.band_sweep import band_sweep
from lattice.kernels.triton.buffers import Wanted, for_posteriors, sites, step_words
from lattice.kernels.triton.formats import Format, tries_for
from lattice.kernels.triton.jit import Arguments, launch, size_class
from lattice.kernels.triton.logits import normalise_by_frame

_BLOCKS = (128, 256, 512, 1024)

_MOST_IN_REGISTERS = {True: 4096, False: 2048}
"""Slots times states that fit in a program's registers, with labels by state and by arc."""


def fits_registers(sweep: Sweep, numbers: Format) -> bool:
    """Whether the graphs are a plain band that a program can hold, with a word for each state."""
    band, states = sweep.graphs.tensors.arcs, sweep.start.shape[1]
    if not isinstance(band, Band) or sweep.semiring.leak or sweep.counts or numbers.WORDS > 1:
        return False
    slots, block = _slots(band), size_class(states, _BLOCKS)
    most = min(_MOST_IN_REGISTERS[band.by_state] // block, MOST_SLOTS)
    return states <= block and slots <= most


def _slots(band: Band) -> int:
    return 1 << (len(band.offsets) - 1).bit_length()


def whole_loss(
    sweep: Sweep,
    width: int,
    are_logits: bool,
    reserve: bool,
    budget: int,
    exactly: object,
    offsets: Tensor | None,
    how: Reduction | None,
) -> Swept | None:
    """A `FirstTry` that never fails: the sweep's own launches take the totals on to the loss."""
    tries, steps = tries_for(sweep), sweep.scores.shape[1]
    if not (width and how and how.kind and fits_registers(sweep, tries[0])):
        return None
    if (steps + 1) * step_words(sweep, tries) * 8 > budget:
        return None
    shifts = normalisers = None
    if are_logits:
        sweep, shifts, normalisers = normalise_by_frame(sweep)
    wanted = for_posteriors(sweep, tries, budget)
    found = sweep_band(sweep, tries, wanted, shifts, offsets, how)
    return Swept(found["loss"], wanted.posteriors, None, None, normalisers, None, found["factors"])


def sweep_band(
    sweep: Sweep,
    tries: list[Format],
    wanted: Wanted,
    shifts: Tensor | None = None,
    offsets: Tensor | None = None,
    how: Reduction = NO_REDUCTION,
) -> Arguments:
    """Return the kernel's arguments, among which are its results."""
    band: Any = sweep.graphs.tensors.arcs
    (size, steps, classes), states = sweep.scores.shape, sweep.start.shape[1]
    lengths = sweep.lengths
    block, width, parts = size_class(states, _BLOCKS), min(classes, sites(sweep)), wanted.parts()
    has_room = size * steps * width * 8 <= wanted.spare_bytes
    is_converted = len(parts) > 1 and tries[0].CONVERTS_SLOWLY and has_room
    totals = sweep.start.new_empty(size)
    given = arguments.for_sweep(sweep, wanted, totals)
    given["label"], given["label_stride"] = arguments.by_graph(band.label)
    given["weight"], given["weight_stride"] = arguments.by_graph(band.weight)
    given |= reduction.arguments_for(totals, offsets, how, lengths)
    given |= {
        "threads": block,
        "offsets": constant(band.offsets, torch.int32, lengths.device),
        "scratch": lengths.new_empty(1 + size * (4 * states + steps * width * is_converted)),
        "width": width,
        "shifts": totals if shifts is None else shifts,
        "has_shifts": int(shifts is not None),
        "K": len(band.offsets),
        "SLOTS": _slots(band),
        "BLOCK": block,
        "CONVERTED": is_converted,
        "numbers": tries[0],
        "again": tries[1] if len(tries) > 1 else None,
    }
    for part in parts:
        given["PART"], given["KEEP"] = part, wanted.keeps_rows(part)
        launch(band_sweep, size * len(parts), given)
    return given
