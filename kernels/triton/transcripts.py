"""From a batch's transcripts to its graphs. `Jobs` says what each function returns.

A program takes one sequence. Results are contiguous, and what all graphs share is written by the
first program.
"""

import struct
from typing import Any

import torch
from torch import Tensor

import triton.language as tl
from lattice.graphs.expand.periodic import LAST, Period
from lattice.kernels.interface.jobs import Transcripts
from lattice.kernels.interface.sweeps import NO_COLUMN
from lattice.kernels.triton.jit import INFINITY, kernel, launch

_BLOCK = tl.constexpr(128)
_LAST, _NO_COLUMN = tl.constexpr(LAST), tl.constexpr(NO_COLUMN)


def _strided(**vectors: torch.Tensor) -> dict[str, Any]:
    return {**vectors, **{f"{name}_stride": each.stride(-1) for name, each in vectors.items()}}


def pad(given: Transcripts, width: int) -> Transcripts:
    targets, is_padded, size = given.targets, given.targets.dim() == 2, len(given.lengths)
    shapes = size, (size, width), size
    result = Transcripts(*(targets.new_empty(each, dtype=torch.int64) for each in shapes))
    own = dict(
        threads=_BLOCK.value,
        **_strided(**given._asdict()),
        row_stride=targets.stride(0) if is_padded else 0,
        is_concatenated=int(not is_padded),
        room=targets.shape[-1],
        new_lengths=result.lengths,
        new_targets=result.targets,
        new_target_lengths=result.target_lengths,
        width=width,
    )
    launch(pad_transcripts, size, own)
    return result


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
    period: Period, units: Tensor | None, counts: Tensor, width: int, pending_weight: float, _: bool
) -> Any:
    tables, size = period.tables(counts.device), counts.shape[0]
    graphs, listed = period.empty(size, width, tables), counts if units is None else units
    num_states, start, final, band = graphs.tensors
    given = {
        "threads": _BLOCK.value,
        "counts": counts,
        "counts_stride": counts.stride(0),
        "units": listed,
        "units_stride": listed.stride(-1),
        "row_stride": listed.stride(0),
        "has_units": int(units is not None),
        "table_weight": tables.weight,
        "table_final": tables.final,
        "table_label": tables.label,
        "pending_bits": struct.unpack("q", struct.pack("d", pending_weight))[0],
        "period": period.states,
        "skipped": period.skipped,
        "slots": len(period.offsets),
        "labels": band.label.shape[2],
        "states": start.shape[1],
        "num_states": num_states,
        "start": start,
        "final": final,
        "label": band.label,
        "weight": band.weight,
    }
    launch(expand_periodic, size, given)
    return graphs


@kernel
def expand_periodic(
    counts: tl.tensor,  # [B]
    counts_stride: tl.int64,
    units: tl.tensor,  # [B, U]
    units_stride: tl.int64,
    row_stride: tl.int64,
    has_units: tl.int64,
    table_weight: tl.tensor,  # This and the next two are `PeriodTables`.
    table_final: tl.tensor,
    table_label: tl.tensor,
    pending_bits: tl.int64,  # of a float64, which the interpreter would round
    period: tl.int64,
    skipped: tl.int64,
    slots: tl.int64,
    labels: tl.int64,
    states: tl.int64,
    num_states: tl.tensor,  # This and the rest are the results.
    start: tl.tensor,
    final: tl.tensor,
    label: tl.tensor,
    weight: tl.tensor,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    count, row = tl.load(counts + sequence * counts_stride), units + sequence * row_stride
    tl.store(num_states + sequence, (count + 1) * period - skipped)
    begin = sequence * 0
    while begin < states:
        state = begin + tl.arange(0, _BLOCK)
        is_state = state < states
        place, within = (state + skipped) // period, (state + skipped) % period
        listed = tl.where(is_state, place * has_units, 0)
        unit = tl.where(listed > 0, tl.load(row + (place - 1) * units_stride, listed > 0, 0), place)
        before = tl.load(row + (place - 2) * units_stride, listed > 1, 0)
        context = 2 * tl.minimum(place, 2) + (unit == before) + tl.where(place == count, _LAST, 0)
        entry, own = context * period + within, sequence * states + state
        is_start = tl.where(state + skipped + 1 == period, 0, -INFINITY).to(tl.float64)
        tl.store(start + state, is_start, state < tl.where(sequence == 0, states, 0))
        tl.store(final + own, tl.load(table_final + entry), is_state)
        slot = sequence * 0
        while slot < labels:
            terms = table_label + within * labels + slot
            column = unit * tl.load(terms) + tl.load(terms + 2 * period * labels)
            column += (states + skipped) // period * tl.load(terms + period * labels)
            tl.store(label + own * labels + slot, column, is_state)
            slot += 1
        slot = sequence * 0
        while slot < slots:
            value = tl.load(table_weight + entry * slots + slot)
            value += pending_bits.to(tl.int64).to(tl.float64, bitcast=True) * (count - place)
            tl.store(weight + own * slots + slot, value, is_state)
            slot += 1
        begin += _BLOCK


def node_columns(
    batch: Transcripts, blank: int, positions: int, skew: bool
) -> tuple[Tensor, Tensor]:
    (lengths, targets, counts), (size, width) = batch, batch.targets.shape
    columns, steps = targets.new_empty(size, positions, 2), targets.new_empty(size)
    given = {
        "threads": _BLOCK.value,
        "targets": targets,
        "targets_stride": targets.stride()[1],
        "row_stride": targets.stride()[0],
        "width": width,
        "lengths": lengths.contiguous(),
        "target_lengths": counts.contiguous(),
        "blank": blank,
        "skew": int(skew),
        "positions": positions,
        "columns": columns,
        "steps": steps,
    }
    launch(fill_columns, size, given)
    return columns, steps


@kernel
def fill_columns(
    targets: tl.tensor,  # [B, width]
    targets_stride: tl.int64,
    row_stride: tl.int64,
    width: tl.int64,
    lengths: tl.tensor,  # [B]
    target_lengths: tl.tensor,  # [B]
    blank: tl.int64,
    skew: tl.int64,
    positions: tl.int64,
    columns: tl.tensor,  # [B, positions, 2]
    steps: tl.tensor,  # [B]
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    count = tl.load(target_lengths + sequence)
    tl.store(steps + sequence, tl.load(lengths + sequence) + count * skew)
    begin = sequence * 0
    while begin < positions:
        at = begin + tl.arange(0, _BLOCK)
        place = targets + sequence * row_stride + at * targets_stride
        target = tl.maximum(tl.load(place, at < width, _NO_COLUMN), _NO_COLUMN)
        pair = columns + 2 * (sequence * positions + at)
        tl.store(pair, blank, at < positions)
        tl.store(pair + 1, target, at < positions)
        begin += _BLOCK
