"""The small jobs before a sweep, each as one launch.

On a GPU, every tensor operation costs the host about as much as a small kernel costs the device,
and building a batch's graphs takes ten. The results are exactly those of the plain versions.
"""

from typing import Any, NamedTuple

import torch

from lattice._torch import has_saved_tensor_hooks, is_transformed
from lattice.engine.backends import backend_for, kernels
from lattice.engine.operator import operator
from lattice.graphs.expand.periodic import PeriodTables
from lattice.graphs.layouts.band import BandTensors

Tensor = torch.Tensor


def uses_triton(tensor: Tensor) -> bool:
    """Return whether a job on `tensor` goes to a Triton kernel of its own.

    An activation checkpoint runs the call again, perhaps outside its `use_backend`, and needs the
    same tensors saved. So there only the device decides.
    """
    is_chosen = backend_for(tensor) == "triton"
    if is_chosen == tensor.is_cuda:
        return is_chosen
    return tensor.is_cuda if tensor.is_meta or has_saved_tensor_hooks() else is_chosen


def saves_launches(tensor: Tensor) -> bool:
    """As `uses_triton`, for a job that `torch.compile` would fuse by itself, or `vmap` batch."""
    return uses_triton(tensor) and not (torch.compiler.is_compiling() or is_transformed())


def triton_kernels(name: str) -> Any:
    """Import a module of the Triton back end, on first use."""
    return kernels(f"triton.{name}")


class Transcripts(NamedTuple):
    """int64 tensors on the scores' device."""

    lengths: Tensor  # [B]
    targets: Tensor  # [B, U], with any padding
    target_lengths: Tensor  # [B]


def _empty_transcripts(lengths: Tensor, width: int, **_: object) -> Transcripts:
    shapes = lengths.shape, (lengths.shape[0], width), lengths.shape
    return Transcripts(*(lengths.new_empty(each, dtype=torch.int64) for each in shapes))


@operator(_empty_transcripts)
def padded_transcripts(
    lengths: Tensor, targets: Tensor, target_lengths: Tensor, width: int
) -> Transcripts:
    """Return tensors of any type as int64, and padded or concatenated targets as [B, width]."""
    result = _empty_transcripts(lengths, width)
    triton_kernels("transcripts").pad(Transcripts(lengths, targets, target_lengths), result)
    return result


def _empty_periodic(targets: Tensor, tables: PeriodTables, **_: object) -> BandTensors:
    (size, width), period = targets.shape, tables.final.shape[1]
    states, slots = width * period + 1, tables.weight.shape[1] // period
    return BandTensors(
        num_states=targets.new_empty(size),
        start=tables.final.new_empty(1, states),
        final=tables.final.new_empty(size, states),
        label=targets.new_empty(size, states, 1),
        weight=tables.final.new_empty(size, states, slots),
    )


@operator(_empty_periodic)
def periodic_bands(targets: Tensor, target_lengths: Tensor, tables: PeriodTables) -> BandTensors:
    """Return the tensors of `Period.expand`."""
    result = _empty_periodic(targets, tables)
    triton_kernels("transcripts").expand(targets, target_lengths, tables, result)
    return result


class Grids(NamedTuple):
    """What a sweep over transducers' grids needs besides its scores."""

    columns: Tensor  # [B, positions, 2]: each position's blank and label, for a `Pick`
    steps: Tensor  # [B]
    num_states: Tensor  # this and the rest are the `BandTensors` of `transducer_grid`
    start: Tensor
    final: Tensor
    label: Tensor
    weight: Tensor


def _empty_grids(targets: Tensor, positions: int, states: int, **_: object) -> Grids:
    size = targets.shape[0]
    return Grids(
        columns=targets.new_empty(size, positions, 2),
        steps=targets.new_empty(size),
        num_states=targets.new_empty(size),
        start=targets.new_empty(1, states, dtype=torch.float64),
        final=targets.new_empty(size, states, dtype=torch.float64),
        label=targets.new_empty(1, states, 2),
        weight=targets.new_empty(1, states, 2, dtype=torch.float64),
    )


@operator(_empty_grids)
def grids(
    targets: Tensor,
    lengths: Tensor,
    target_lengths: Tensor,
    last_states: Tensor,
    blank: int,
    positions: int,
    states: int,
    skew: bool,
) -> Grids:
    """Return grids that end in [B] `last_states`. With `skew`, a step is an anti-diagonal."""
    result, batch = _empty_grids(targets, positions, states), (lengths, targets, target_lengths)
    triton_kernels("transcripts").lay_out(Transcripts(*batch), last_states, blank, skew, result)
    return result
