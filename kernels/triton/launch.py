"""Choosing a sweep kernel, and giving it its memory."""

from typing import NamedTuple

import torch

import triton
from lattice._tensors import constant
from lattice.graphs.layouts.band import MOST_SLOTS, Band, slots_in_order
from lattice.graphs.layouts.layout import Incoming, Layout
from lattice.kernels.interface.sweeps import Backtrace, Posteriors, Sweep
from lattice.kernels.reference.sweeps import read_path
from lattice.kernels.triton import arguments, convert, grouped_arcs, spans, trace
from lattice.kernels.triton.arguments import Arguments, or_unused, with_strides
from lattice.kernels.triton.band_sweep import band_sweep
from lattice.kernels.triton.formats import Format, format_for, tries_for
from lattice.kernels.triton.jit import launch, size_class
from lattice.kernels.triton.logits import normalise as normalise
from lattice.kernels.triton.tiled_sweep import tiled_sweep

_BAND_BLOCKS = (128, 256, 512, 1024)
_TILED_BLOCKS = (128, 512, 1024)

_MOST_IN_REGISTERS = {True: 4096, False: 2048}
"""Slots times states that fit in a program's registers, with labels by state and by arc."""

_MOST_NARROW_SITES = 8192
"""The most states or arcs with posteriors in 32-bit sums, where each rounds by up to 2^-31."""


class _Wanted(NamedTuple):
    """What a sweep is asked to fill besides its totals. `posteriors` asks for both directions."""

    rows: torch.Tensor | None = None  # [B, T + 1, ...] words: alpha, unless both directions use it
    last_row: torch.Tensor | None = None  # [B, S] logs: alpha at the end, or else beta at step 0
    posteriors: torch.Tensor | None = None  # [B, T, C]; needs `rows`
    sums: torch.Tensor | None = None  # [B, T, C] fixed point, which may be a view of `posteriors`
    units: torch.Tensor | None = None  # [B]: the format's `units` for `sums` and `counts`
    counts: torch.Tensor | None = None  # [B, N] fixed-point zeros
    spare_bytes: float = 0  # the memory that may be spent on speed

    def parts(self) -> tuple[int, ...]:
        """Return each launch's `PART`."""
        if self.posteriors is None:
            return (spans.WHOLE.value,)
        return spans.FIRST_HALF.value, spans.SECOND_HALF.value


def total(sweep: Sweep) -> torch.Tensor:
    return _run(sweep, tries_for(sweep), _Wanted())


def advance(sweep: Sweep, later_steps: int) -> torch.Tensor:
    alpha = _empty_logs(sweep)
    _run(sweep, tries_for(sweep), _Wanted(last_row=alpha))
    return alpha


def row_bytes(sweep: Sweep) -> int:
    return len(sweep.scores) * _row_words(sweep, tries_for(sweep)) * torch.int64.itemsize


def alphas(sweep: Sweep) -> torch.Tensor:
    numbers = format_for(sweep)
    alpha = _empty_rows(sweep, [numbers])
    _run(sweep, [numbers], _Wanted(alpha))
    return convert.to_logs(sweep, alpha, numbers)


def best_path(sweep: Sweep, incoming: Incoming | None, budget: float) -> Backtrace:
    numbers, (size, steps, _) = format_for(sweep), sweep.scores.shape
    alpha = _empty_rows(sweep, [numbers])
    totals = _run(sweep, [numbers], _Wanted(alpha))
    incoming = incoming or slots_in_order(sweep.graphs.tensors)
    arcs, first = sweep.lengths.new_full((size, steps), -1), sweep.lengths.new_empty(size)
    launch(
        trace.trace_back,
        programs=size,
        threads=trace.BLOCK.value,
        **arguments.batch(sweep),
        **with_strides(final=sweep.final, first_arc=incoming.first, weight=incoming.weight),
        src=incoming.src,
        label=incoming.label,
        totals=totals,
        alpha=alpha,
        path=arcs,
        first_state=first,
        numbers=numbers,
    )
    return read_path(incoming, totals, first, arcs)


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    tries, size = tries_for(sweep), len(sweep.scores)
    exact, slots = tries[-1], sweep.graphs.tensors.arcs.num_slots
    units = exact.units(sweep, total)
    values, rows = sweep.scores.new_empty(sweep.scores.shape), _empty_rows(sweep, tries)
    wanted = _Wanted(
        rows,
        last_row=_empty_logs(sweep) if with_beta else None,
        posteriors=values,
        sums=_empty_sums(sweep, exact, values),
        units=units,
        counts=rows.new_zeros(size, slots) if sweep.counts else None,
        spare_bytes=budget - rows.nbytes,
    )
    totals = _run(sweep, tries, wanted)
    counts = None if wanted.counts is None else exact.to_counts(sweep, wanted.counts, units)
    return Posteriors(totals, values, None, wanted.last_row, counts)


def _run(sweep: Sweep, tries: list[Format], wanted: _Wanted) -> torch.Tensor:
    """Sweep with the kernel that suits, and return the totals."""
    arcs, totals = sweep.graphs.tensors.arcs, sweep.start.new_empty(len(sweep.scores))
    last_row = totals if wanted.last_row is None else wanted.last_row
    common = dict(
        **arguments.batch(sweep),
        **with_strides(start=sweep.start, final=sweep.final),
        totals=convert.as_floats(totals),
        last_row=convert.as_floats(last_row),
        has_last_row=int(wanted.last_row is not None),
        rows=or_unused(wanted.rows, sweep),
        sums=or_unused(wanted.sums, sweep),
        posteriors=or_unused(wanted.posteriors, sweep),
        units=or_unused(wanted.units, sweep),
        BY_STATE=arcs.by_state,
    )
    is_plain = sweep.semiring.leak == 0 and wanted.counts is None and len(tries) == 1
    if isinstance(arcs, Band) and is_plain and _fits_registers(sweep, arcs, tries[0]):
        _launch_band(sweep, arcs, tries[0], wanted, common)
    else:
        are_done = totals.new_empty(len(totals), len(wanted.parts()), dtype=torch.bool)
        for at, numbers in enumerate(tries):
            retry = {"are_done": are_done, "is_second_try": int(at > 0)}
            _launch_tiled(sweep, numbers, wanted, {**common, **retry})
    return totals


def _fits_registers(sweep: Sweep, band: Band, numbers: Format) -> bool:
    """Whether `band_sweep` can hold the band, and a row with one word for each state."""
    states = sweep.start.shape[1]
    slots, block = triton.next_power_of_2(len(band.offsets)), size_class(states, _BAND_BLOCKS)
    if numbers.WORDS > 1 or states > block or slots > MOST_SLOTS:
        return False
    return bool(slots * block <= _MOST_IN_REGISTERS[band.by_state])


def _launch_band(
    sweep: Sweep, band: Band, numbers: Format, wanted: _Wanted, common: Arguments
) -> None:
    (size, steps, classes), states = sweep.scores.shape, sweep.start.shape[1]
    block, width = size_class(states, _BAND_BLOCKS), min(classes, _sites(sweep))
    has_room = size * steps * width * torch.int64.itemsize <= wanted.spare_bytes
    is_converted = wanted.posteriors is not None and numbers.CONVERTS_SLOWLY and has_room
    own = dict(
        **with_strides(label=band.label, weight=band.weight),
        offsets=constant(band.offsets, torch.int32, sweep.scores.device),
        middle=sweep.lengths.new_empty(size, 2, states),
        table=sweep.lengths.new_empty(size, steps, width) if is_converted else sweep.lengths,
        width=width,
        K=len(band.offsets),
        SLOTS=triton.next_power_of_2(len(band.offsets)),
        BLOCK=block,
        CONVERTED=is_converted,
        numbers=numbers,
    )
    for part in wanted.parts():
        programs, keeps = size * len(wanted.parts()), _keeps_rows(wanted, part)
        launch(band_sweep, programs=programs, threads=block, **common, **own, PART=part, KEEP=keeps)


def _launch_tiled(sweep: Sweep, numbers: Format, wanted: _Wanted, common: Arguments) -> None:
    arcs, (size, _, classes) = sweep.graphs.tensors.arcs, sweep.scores.shape
    (block, together), programs = _tiles(sweep, numbers), size * len(wanted.parts())
    is_converted = numbers.CONVERTS_SLOWLY and 2 * classes <= _sites(sweep)
    spare_words = 2 * (_row_words(sweep, [numbers]) + is_converted * classes * numbers.WORDS)
    spares = [sweep.lengths.new_empty(programs, spare_words) for _ in wanted.parts()]
    own = dict(
        **arguments.tiled_leak(sweep, numbers),
        **arguments.tiled_arcs(sweep, numbers, both_ways=wanted.posteriors is not None),
        middle=spares[0],
        spare_stride=spare_words,
        # Counts go by outgoing slot, which only beta's program knows unless the layout is a band.
        is_halved=int(wanted.counts is None or isinstance(arcs, Band)),
        changes=sweep.scores if sweep.direction is None else sweep.direction.scores,
        counts=or_unused(wanted.counts, sweep),
        counts_stride=arcs.num_slots,
        BLOCK=block,
        GROUP=_arcs_at_once(arcs, numbers),
        GROUPED=numbers.SHARES_A_SCALE,
        CONVERTED=is_converted,
        numbers=numbers,
    )
    for part, spare in zip(wanted.parts(), spares, strict=True):
        launch(
            tiled_sweep,
            programs=programs,
            threads=block,
            together=together,
            **common,
            **own,
            spare=spare,
            PART=part,
            KEEP=_keeps_rows(wanted, part),
            COUNT=wanted.counts is not None and part == spans.SECOND_HALF.value,
        )


def _tiles(sweep: Sweep, numbers: Format) -> tuple[int, int]:
    """Return `tiled_sweep`'s `BLOCK`, and how many of its programs must fit a multiprocessor.

    All of a tile loops to its largest degree. So the graphs of a first try, which have many arcs
    for each state, are cut into several tiles. Four arcs with their own scores need 128 registers.
    """
    states = sweep.start.shape[1]
    if not numbers.SHARES_A_SCALE:
        return size_class(states, _TILED_BLOCKS), 1
    if not sweep.graphs.tensors.arcs.by_state:
        return 512, 1
    return (512, 2) if states <= 4096 else (1024, 1)


def _keeps_rows(wanted: _Wanted, part: int) -> bool:
    return wanted.rows is not None and part != spans.SECOND_HALF.value


def _arcs_at_once(arcs: Layout, numbers: Format) -> int:
    """Return `tiled_sweep`'s `GROUP`. An arc with its own score takes twice the registers."""
    if numbers.SHARES_A_SCALE:
        return int(grouped_arcs.GROUP.value)
    group: int = numbers.ARCS_AT_ONCE if arcs.by_state else max(numbers.ARCS_AT_ONCE // 2, 1)
    return min(group, len(arcs.offsets)) if isinstance(arcs, Band) else group


def _sites(sweep: Sweep) -> int:
    arcs = sweep.graphs.tensors.arcs
    return sweep.start.shape[1] if arcs.by_state else arcs.num_slots


def _row_words(sweep: Sweep, formats: list[Format]) -> int:
    """Return the words that hold a row in any of `formats`."""
    return max(int(sweep.start.shape[1] * each.WORDS + each.SHARES_A_SCALE) for each in formats)


def _empty_rows(sweep: Sweep, formats: list[Format]) -> torch.Tensor:
    size, steps, _ = sweep.scores.shape
    return sweep.lengths.new_empty(size, steps + 1, _row_words(sweep, formats))


def _empty_logs(sweep: Sweep) -> torch.Tensor:
    return sweep.start.new_empty(len(sweep.scores), sweep.start.shape[1])


def _empty_sums(sweep: Sweep, numbers: Format, values: torch.Tensor) -> torch.Tensor:
    """Return the fixed-point sums for the posteriors `values`: in their memory, if they fit."""
    is_narrow = torch.int32 == numbers.SUM_TYPE and _sites(sweep) <= _MOST_NARROW_SITES
    if values.dtype == torch.float64:
        return values.view(torch.int64)
    return values.view(torch.int32) if is_narrow else torch.empty_like(values, dtype=torch.int64)
