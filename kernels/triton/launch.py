"""Choosing a sweep kernel, and giving it its memory.

Kernels are launched by keyword, and the functions that return `Arguments` each name one group.
An array with the first axis G holds one graph for each sequence, or one for all. Its `_stride`
leads from one sequence's graph to the next, and so is 0 for a single graph.
"""

from typing import Any, NamedTuple

import torch

import triton
from lattice._tensors import constant
from lattice.graphs.layouts.band import MOST_SLOTS, Band
from lattice.graphs.layouts.compiler import Layout
from lattice.graphs.layouts.incoming import Incoming
from lattice.graphs.layouts.sparse import Slices, Sparse
from lattice.kernels.interface import Backtrace, Posteriors, Sweep
from lattice.kernels.triton import convert, trace
from lattice.kernels.triton.band_sweep import band_sweep
from lattice.kernels.triton.formats import Format, format_for
from lattice.kernels.triton.jit import launch, size_class
from lattice.kernels.triton.tiled_sweep import tiled_sweep

Arguments = dict[str, Any]

_BAND_BLOCKS = (128, 256, 512, 1024)
_TILED_BLOCKS = (128, 512, 1024)

_MOST_IN_REGISTERS = {True: 4096, False: 2048}
"""Slots times states that fit in a program's registers, with labels by state and by arc."""

_MOST_NARROW_SITES = 8192
"""The most states or arcs with posteriors in 32-bit sums, where each rounds by up to 2^-31."""


class _Wanted(NamedTuple):
    """What a sweep is asked to fill. `sums` asks for the backward sweep."""

    alpha: torch.Tensor | None = None  # [B, T + 1, S, WORDS]
    sums: torch.Tensor | None = None  # [B, T, C] fixed-point zeros; needs `alpha`
    units: torch.Tensor | None = None  # [B]: the format's `units` for `sums` and `counts`
    counts: torch.Tensor | None = None  # [B, N] fixed-point zeros; needs `sums`


class _Swept(NamedTuple):
    """What every sweep fills."""

    totals: torch.Tensor  # [B] logs
    last_row: torch.Tensor  # [B, 1, S, WORDS]: alpha at the end, or beta at step 0 given `sums`


def total(sweep: Sweep) -> torch.Tensor:
    """See `Backend.total`."""
    return _run(sweep, format_for(sweep), _Wanted()).totals


def advance(sweep: Sweep, later_steps: int) -> torch.Tensor:
    """See `Backend.advance`."""
    numbers = format_for(sweep)
    return convert.to_logs(sweep, _run(sweep, numbers, _Wanted()).last_row, numbers)[:, 0]


def row_bytes(sweep: Sweep) -> int:
    """See `Backend.row_bytes`."""
    words: int = len(sweep.scores) * sweep.start.shape[1] * format_for(sweep).WORDS
    return words * torch.int64.itemsize


def alphas(sweep: Sweep) -> torch.Tensor:
    """See `Backend.alphas`."""
    numbers = format_for(sweep)
    alpha = _empty_rows(sweep, numbers, sweep.scores.shape[1] + 1)
    _run(sweep, numbers, _Wanted(alpha))
    return convert.to_logs(sweep, alpha, numbers)


def best_path(sweep: Sweep, incoming: Incoming, budget: float) -> Backtrace:
    """See `Backend.best_path`."""
    numbers, (size, steps, _) = format_for(sweep), sweep.scores.shape
    alpha = _empty_rows(sweep, numbers, steps + 1)
    totals = _run(sweep, numbers, _Wanted(alpha)).totals
    arcs, first = sweep.lengths.new_full((size, steps), -1), sweep.lengths.new_empty(size)
    launch(
        trace.trace_back,
        programs=size,
        threads=trace.BLOCK.value,
        **_batch(sweep),
        **_with_strides(final=sweep.final, first_arc=incoming.first, weight=incoming.weight),
        src=incoming.src,
        label=incoming.label,
        totals=totals,
        alpha=alpha,
        path=arcs,
        first_state=first,
        numbers=numbers,
    )
    return Backtrace(total=totals, arcs=arcs, first=first)


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    """See `Backend.posteriors`."""
    numbers, arcs = format_for(sweep), sweep.graphs.tensors.arcs
    size, steps, _ = sweep.scores.shape
    sites = sweep.start.shape[1] if arcs.by_state else arcs.num_slots
    sum_type = numbers.SUM_TYPE if sites <= _MOST_NARROW_SITES else torch.int64
    sums = sweep.scores.new_zeros(sweep.scores.shape, dtype=sum_type)
    counts = sums.new_zeros(size, arcs.num_slots, dtype=torch.int64) if sweep.counts else None
    units = numbers.units(sweep, total)
    alpha = _empty_rows(sweep, numbers, steps + 1)
    totals, beta = _run(sweep, numbers, _Wanted(alpha, sums=sums, units=units, counts=counts))
    del alpha  # The posteriors may take its memory.
    return Posteriors(
        total=totals,
        values=numbers.to_posteriors(sweep, sums, totals, units),
        columns=sweep.lengths.new_empty(size, 0),
        beta=convert.to_logs(sweep, beta, numbers)[:, 0] if with_beta else None,
        counts=None if counts is None else numbers.to_counts(sweep, counts, units),
    )


def _run(sweep: Sweep, numbers: Format, wanted: _Wanted) -> _Swept:
    """Sweep forward, and backward too if posteriors are wanted, with the kernel that suits."""
    arcs = sweep.graphs.tensors.arcs
    swept = _Swept(sweep.start.new_empty(len(sweep.scores)), _empty_rows(sweep, numbers, 1))
    common = dict(
        **_batch(sweep),
        **_with_strides(start=sweep.start, final=sweep.final),
        totals=convert.as_floats(swept.totals),
        last_row=swept.last_row,
        alpha=_or_unused(wanted.alpha, sweep),
        sums=_or_unused(wanted.sums, sweep),
        units=_or_unused(wanted.units, sweep),
        BY_STATE=arcs.by_state,
        KEEP=wanted.alpha is not None,
        numbers=numbers,
    )
    is_plain = sweep.semiring.leak == 0 and wanted.counts is None
    if isinstance(arcs, Band) and is_plain and _fits_registers(arcs, sweep.start.shape[1], numbers):
        _launch_band(sweep, arcs, wanted, common)
    else:
        _launch_tiled(sweep, numbers, wanted, common)
    return swept


def _fits_registers(band: Band, states: int, numbers: Format) -> bool:
    """Whether `band_sweep` can hold the band, and a row with one word for each state."""
    slots, block = triton.next_power_of_2(len(band.offsets)), size_class(states, _BAND_BLOCKS)
    if numbers.WORDS > 1 or states > block or slots > MOST_SLOTS:
        return False
    return bool(slots * block <= _MOST_IN_REGISTERS[band.by_state])


def _launch_band(sweep: Sweep, band: Band, wanted: _Wanted, common: Arguments) -> None:
    block = size_class(sweep.start.shape[1], _BAND_BLOCKS)
    launch(
        band_sweep,
        programs=len(sweep.scores),
        threads=block,
        **common,
        **_with_strides(label=band.label, weight=band.weight),
        offsets=constant(band.offsets, torch.int32, sweep.scores.device),
        K=len(band.offsets),
        SLOTS=triton.next_power_of_2(len(band.offsets)),
        BLOCK=block,
        BACKWARD=wanted.sums is not None,
    )


def _launch_tiled(sweep: Sweep, numbers: Format, wanted: _Wanted, common: Arguments) -> None:
    arcs, size, states = sweep.graphs.tensors.arcs, len(sweep.scores), sweep.start.shape[1]
    spare = sweep.lengths.new_empty(size, 2 * states + 1, numbers.WORDS)
    block = size_class(states, _TILED_BLOCKS)
    for forward in (True,) if wanted.sums is None else (True, False):
        counts = None if forward else wanted.counts
        launch(
            tiled_sweep,
            programs=size,
            threads=block,
            **common,
            **_tiled_leak(sweep, numbers),
            **_tiled_arcs(sweep, numbers, forward),
            totals_stride=common["totals"].stride(0),
            spare=spare,
            changes=sweep.scores if sweep.direction is None else sweep.direction.scores,
            counts=_or_unused(counts, sweep),
            counts_stride=arcs.num_slots,
            BLOCK=block,
            GROUP=1 if counts is not None else _arcs_at_once(arcs, numbers),
            AFTER_LEAK=wanted.sums is None or not arcs.by_state,
            FORWARD=forward,
            COUNT=counts is not None,
        )


def _arcs_at_once(arcs: Layout, numbers: Format) -> int:
    """Return `tiled_sweep`'s `GROUP`. An arc with its own score takes twice the registers."""
    group: int = numbers.ARCS_AT_ONCE if arcs.by_state else max(numbers.ARCS_AT_ONCE // 2, 1)
    return min(group, len(arcs.offsets)) if isinstance(arcs, Band) else group


def _batch(sweep: Sweep) -> Arguments:
    """Return the scores and the sizes, which every kernel here begins with."""
    _, steps, classes = sweep.scores.shape
    batch_stride, step_stride, class_stride = sweep.scores.stride()
    return dict(
        scores=sweep.scores,
        batch_stride=batch_stride,
        step_stride=step_stride,
        class_stride=class_stride,
        lengths=sweep.lengths.contiguous(),
        steps=steps,
        classes=classes,
        **_with_strides(num_states=sweep.graphs.tensors.num_states),
        states=sweep.start.shape[1],
    )


def _tiled_leak(sweep: Sweep, numbers: Format) -> Arguments:
    """Return the leak as `tiled_sweep` takes it."""
    leak = None
    if sweep.semiring.leak:
        logs = (sweep.graphs.leak() * sweep.semiring.leak).log().to(sweep.start.dtype)
        leak = convert.to_words(logs, numbers)
    return dict(**_with_strides(leak=_or_unused(leak, sweep)), LEAKY=leak is not None)


def _tiled_arcs(sweep: Sweep, numbers: Format, forward: bool) -> Arguments:
    """Return the arcs as `tiled_sweep` takes them in one direction."""

    def grouped(arcs: Layout) -> Band | Slices:
        assert isinstance(arcs, (Band, Sparse))
        return arcs if isinstance(arcs, Band) else arcs.incoming if forward else arcs.outgoing

    arcs, unused = sweep.graphs.tensors.arcs, _or_unused(None, sweep)
    slots = grouped(arcs)
    logs = slots.weight
    if sweep.direction is not None:
        logs = torch.complex(logs, grouped(sweep.direction.arcs).weight)
    by_slot = _with_strides(label=slots.label, weight=convert.to_words(logs, numbers))
    if isinstance(slots, Band):
        return dict(
            **by_slot,
            state_label=by_slot["label"],
            state_label_stride=by_slot["label_stride"],
            offsets=constant(slots.offsets, torch.int32, sweep.scores.device),
            K=len(slots.offsets),
            **_with_strides(ranked_state=unused, first_slot=unused),
            other=unused,
            degree=unused,
        )
    assert isinstance(arcs, Sparse)
    return dict(
        **by_slot,
        **_with_strides(state_label=_or_unused(arcs.state_label, sweep)),
        **_with_strides(ranked_state=slots.state, first_slot=slots.first),
        other=slots.other,
        degree=slots.degree,
        K=0,
        offsets=unused,
    )


def _with_strides(**arrays: torch.Tensor) -> Arguments:
    """Return each [G, ...] array, with each graph's part contiguous, and its `_stride`."""
    arguments: Arguments = {}
    for name, array in arrays.items():
        floats = convert.as_floats(array if array[:1].is_contiguous() else array.contiguous())
        arguments[name] = floats
        arguments[f"{name}_stride"] = floats.stride(0) if len(floats) > 1 else 0
    return arguments


def _or_unused(array: torch.Tensor | None, sweep: Sweep) -> torch.Tensor:
    """Return `array`. In place of None, which a kernel will not read, any tensor will do."""
    return sweep.lengths if array is None else array


def _empty_rows(sweep: Sweep, numbers: Format, rows: int) -> torch.Tensor:
    """Return [B, rows, S, WORDS] words, unset."""
    return sweep.lengths.new_empty(len(sweep.scores), rows, sweep.start.shape[1], numbers.WORDS)
