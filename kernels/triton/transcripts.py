"""From a batch's transcripts to its graphs. `lattice.engine.launches` says what each job gives.

A program takes one sequence. Results are contiguous, and what all graphs share is written by the
first program.
"""

from typing import Any

import torch

import triton.language as tl
from lattice.graphs.expand.periodic import LAST, PeriodTables
from lattice.graphs.layouts.band import BandTensors
from lattice.kernels.interface import NO_COLUMN
from lattice.kernels.triton.jit import INFINITY, helper, kernel, launch

_BLOCK = tl.constexpr(128)
_LAST, _NO_COLUMN = tl.constexpr(LAST), tl.constexpr(NO_COLUMN)


def _strided(**vectors: torch.Tensor) -> dict[str, Any]:
    return {**vectors, **{f"{name}_stride": each.stride(-1) for name, each in vectors.items()}}


def pad(given: Any, result: Any) -> None:
    """Copy `Transcripts` of any types. Concatenated targets are cut into rows."""
    targets, is_padded = given.targets, given.targets.dim() == 2
    launch(
        pad_transcripts,
        programs=len(given.lengths),
        threads=_BLOCK.value,
        **_strided(**given._asdict()),
        row_stride=targets.stride(0) if is_padded else 0,
        is_concatenated=int(not is_padded),
        room=targets.shape[-1],
        new_lengths=result.lengths,
        new_targets=result.targets,
        new_target_lengths=result.target_lengths,
        width=result.targets.shape[1],
    )


@kernel
def pad_transcripts(
    targets: tl.tensor,  # [B, room] or [room]
    targets_stride: tl.int64,
    row_stride: tl.int64,
    is_concatenated: tl.int64,
    room: tl.int64,
    lengths: tl.tensor,  # [B]
    lengths_stride: tl.int64,
    target_lengths: tl.tensor,  # [B]
    target_lengths_stride: tl.int64,
    new_lengths: tl.tensor,  # [B]
    new_targets: tl.tensor,  # [B, width]
    new_target_lengths: tl.tensor,  # [B]
    width: tl.int64,  # at most `room`
) -> None:
    sequence, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _BLOCK)
    tl.store(new_lengths + sequence, tl.load(lengths + sequence * lengths_stride))
    count = tl.load(target_lengths + sequence * target_lengths_stride)
    tl.store(new_target_lengths + sequence, count)
    begin, before = sequence * 0, tl.zeros((_BLOCK,), tl.int64)
    while begin < sequence * is_concatenated:
        earlier = begin + lane
        before += tl.load(target_lengths + earlier * target_lengths_stride, earlier < sequence, 0)
        begin += _BLOCK
    begin, first = sequence * 0, tl.sum(before, 0)
    while begin < width:
        u = begin + lane
        place = tl.minimum(tl.maximum(first + u, 0), room - 1)
        target = tl.load(targets + sequence * row_stride + place * targets_stride, u < width)
        tl.store(new_targets + sequence * width + u, target, u < width)
        begin += _BLOCK


def expand(
    targets: torch.Tensor, target_lengths: torch.Tensor, tables: PeriodTables, result: BandTensors
) -> None:
    """Fill in the graphs of a topology whose weights are numbers."""
    launch(
        expand_periodic,
        programs=len(targets),
        threads=_BLOCK.value,
        **_strided(targets=targets, target_lengths=target_lengths),
        row_stride=targets.stride(0),
        **{f"table_{name}": each for name, each in tables._asdict().items()},
        period=tables.final.shape[1],
        slots=result.weight.shape[2],
        states=result.weight.shape[1],
        **result._asdict(),
    )


@kernel
def expand_periodic(
    targets: tl.tensor,  # [B, U]
    targets_stride: tl.int64,
    row_stride: tl.int64,
    target_lengths: tl.tensor,  # [B]
    target_lengths_stride: tl.int64,
    table_weight: tl.tensor,  # This and the next three are `PeriodTables`.
    table_final: tl.tensor,
    table_scale: tl.tensor,
    table_shift: tl.tensor,
    period: tl.int64,
    slots: tl.int64,
    states: tl.int64,
    num_states: tl.tensor,  # This and the rest are `BandTensors`.
    start: tl.tensor,
    final: tl.tensor,
    label: tl.tensor,
    weight: tl.tensor,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    count, row = tl.load(target_lengths + sequence * target_lengths_stride), sequence * row_stride
    tl.store(num_states + sequence, count * period + 1)
    begin = sequence * 0
    while begin < states:
        state = begin + tl.arange(0, _BLOCK)
        is_state = state < states
        place, within = (state + period - 1) // period, (state + period - 1) % period
        unit = tl.load(targets + row + (place - 1) * targets_stride, is_state & (place > 0), 0)
        before = tl.load(targets + row + (place - 2) * targets_stride, is_state & (place > 1), 0)
        context = 2 * tl.minimum(place, 2) + (unit == before) + tl.where(place == count, _LAST, 0)
        entry, own = context * period + within, sequence * states + state
        tl.store(start + state, _only(state == 0), state < tl.where(sequence == 0, states, 0))
        tl.store(final + own, tl.load(table_final + entry), is_state)
        column = unit * tl.load(table_scale + within) + tl.load(table_shift + within)
        tl.store(label + own, column, is_state)
        slot = sequence * 0
        while slot < slots:
            value = tl.load(table_weight + entry * slots + slot)
            tl.store(weight + own * slots + slot, value, is_state)
            slot += 1
        begin += _BLOCK


@helper
def _only(is_chosen: tl.tensor) -> Any:
    """Return the weights that allow only the chosen states."""
    return tl.where(is_chosen, 0, -INFINITY).to(tl.float64)


def lay_out(batch: Any, last_states: torch.Tensor, blank: int, skew: bool, result: Any) -> None:
    """Fill in the `Grids` of `Transcripts`."""
    launch(
        lay_out_grids,
        programs=len(last_states),
        threads=_BLOCK.value,
        **_strided(**batch._asdict(), last_states=last_states),
        row_stride=batch.targets.stride(0),
        width=batch.targets.shape[1],
        blank=blank,
        skew=int(skew),
        positions=result.columns.shape[1],
        states=result.start.shape[1],
        **result._asdict(),
    )


@kernel
def lay_out_grids(
    targets: tl.tensor,  # [B, width]
    targets_stride: tl.int64,
    row_stride: tl.int64,
    width: tl.int64,
    lengths: tl.tensor,  # [B]
    lengths_stride: tl.int64,
    target_lengths: tl.tensor,  # [B]
    target_lengths_stride: tl.int64,
    last_states: tl.tensor,  # [B]
    last_states_stride: tl.int64,
    blank: tl.int64,
    skew: tl.int64,
    positions: tl.int64,
    states: tl.int64,
    columns: tl.tensor,  # This and the rest are `Grids`.
    steps: tl.tensor,
    num_states: tl.tensor,
    start: tl.tensor,
    final: tl.tensor,
    label: tl.tensor,
    weight: tl.tensor,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    count = tl.load(target_lengths + sequence * target_lengths_stride)
    tl.store(steps + sequence, tl.load(lengths + sequence * lengths_stride) + count * skew)
    last = tl.load(last_states + sequence * last_states_stride)
    tl.store(num_states + sequence, last + 1)
    begin = sequence * 0
    while begin < tl.maximum(positions, states):
        at = begin + tl.arange(0, _BLOCK)
        place = targets + sequence * row_stride + at * targets_stride
        target = tl.maximum(tl.load(place, at < width, _NO_COLUMN), _NO_COLUMN)
        pair = columns + 2 * (sequence * positions + at)
        tl.store(pair, blank, at < positions)
        tl.store(pair + 1, target, at < positions)
        tl.store(final + sequence * states + at, _only(at == last), at < states)
        is_shared = at < tl.where(sequence == 0, states, 0)
        tl.store(start + at, _only(at == 0), is_shared)
        for slot in tl.static_range(2):
            tl.store(label + 2 * at + slot, at + slot * (states - 1), is_shared)
            tl.store(weight + 2 * at + slot, 0, is_shared)
        begin += _BLOCK
