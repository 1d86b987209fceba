"""Choosing a sweep kernel, and giving it its memory."""

import torch

from lattice.graphs.layouts.band import Band, slots_in_order
from lattice.graphs.layouts.layout import Incoming, Layout
from lattice.kernels.interface.sweeps import Backtrace, Posteriors, Sweep
from lattice.kernels.reference.sweeps import read_path
from lattice.kernels.triton import arguments, band_launch, convert, grouped_arcs, spans, trace
from lattice.kernels.triton.arguments import or_unused, with_strides
from lattice.kernels.triton.buffers import (
    Wanted,
    empty_rows,
    for_posteriors,
    row_words,
    sequences_at_once,
    sites,
    step_words,
)
from lattice.kernels.triton.formats import Format, format_for, tries_for
from lattice.kernels.triton.jit import Arguments, launch, size_class
from lattice.kernels.triton.logits import normalise as normalise
from lattice.kernels.triton.tiled_sweep import tiled_sweep

_TILED_BLOCKS = (128, 512, 1024)


def total(sweep: Sweep) -> torch.Tensor:
    return _run(sweep, tries_for(sweep), Wanted())


def advance(sweep: Sweep, later_steps: int) -> torch.Tensor:
    alpha = _empty_logs(sweep)
    quick = [each for each in tries_for(sweep) if each.SHARES_A_SCALE]
    _run(sweep, [*quick, _exact_rows(sweep)], Wanted(last_row=alpha))
    return alpha


def row_bytes(sweep: Sweep) -> int:
    return step_words(sweep, tries_for(sweep)) * torch.int64.itemsize


def alphas(sweep: Sweep) -> torch.Tensor:
    numbers = _exact_rows(sweep)
    alpha = empty_rows(sweep, [numbers])
    _run(sweep, [numbers], Wanted(alpha))
    return convert.to_logs(sweep, alpha, numbers)


def best_path(sweep: Sweep, incoming: Incoming | None, budget: float) -> Backtrace:
    numbers, (size, steps, _) = _exact_rows(sweep), sweep.scores.shape
    alpha = empty_rows(sweep, [numbers])
    totals = _run(sweep, [numbers], Wanted(alpha))
    incoming = incoming or slots_in_order(sweep.graphs.tensors)
    arcs, first = sweep.lengths.new_full((size, steps), -1), sweep.lengths.new_empty(size)
    given = dict(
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
    launch(trace.trace_back, size, given)
    return read_path(incoming, totals, first, arcs)


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    tries, usual = tries_for(sweep), format_for(sweep.semiring, sweep.precise)
    size, slots = len(sweep.scores), sweep.graphs.tensors.arcs.num_slots
    wanted = for_posteriors(sweep, tries, budget)._replace(
        last_row=_empty_logs(sweep) if with_beta else None,
        units=usual.units(sweep, total),
        counts=sweep.lengths.new_zeros(size, slots) if sweep.counts else None,
    )
    totals = _run(sweep, tries, wanted)
    counts = None if wanted.counts is None else usual.to_counts(sweep, wanted.counts, wanted.units)
    assert wanted.posteriors is not None
    return Posteriors(totals, wanted.posteriors, None, wanted.last_row, counts)


def _run(sweep: Sweep, tries: list[Format], wanted: Wanted) -> torch.Tensor:
    """Sweep with the kernel that suits, and return the totals."""
    if band_launch.fits_registers(sweep, tries[0]):
        totals: torch.Tensor = band_launch.sweep_band(sweep, tries, wanted)["totals"]
        return totals
    totals = sweep.start.new_empty(len(sweep.scores))
    common = arguments.for_sweep(sweep, wanted, totals)
    size, parts = len(totals), len(wanted.parts())
    are_done = totals.new_empty(len(tries), size * parts, dtype=torch.bool).unbind()
    for at, numbers in enumerate(tries):
        common |= {"were_done": are_done[at - 1], "has_earlier_try": int(at > 0)}
        common |= {"are_done": are_done[at], "has_later_try": int(at + 1 < len(tries))}
        room = size if wanted.rows is None else sequences_at_once(sweep, tries, numbers)
        for first in range(0, size, room):
            _launch_tiled(sweep, numbers, wanted, common, range(first, min(first + room, size)))
    return totals


def _exact_rows(sweep: Sweep) -> Format:
    """Return the format for rows that the caller gets: a total cannot show that they are right."""
    return format_for(sweep.semiring, precise=True)


def _launch_tiled(
    sweep: Sweep, numbers: Format, wanted: Wanted, common: Arguments, sequences: range
) -> None:
    arcs, size, classes = sweep.graphs.tensors.arcs, len(sequences), sweep.scores.shape[2]
    (block, together), programs = _tiles(sweep, numbers), size * len(wanted.parts())
    is_converted = numbers.CONVERTS_SLOWLY and 2 * classes <= sites(sweep)
    spare_words = 2 * (row_words(sweep, numbers) + is_converted * classes * numbers.WORDS)
    spares = [sweep.lengths.new_empty(programs, spare_words) for _ in wanted.parts()]
    own = dict(
        **arguments.tiled_leak(sweep, numbers),
        **arguments.tiled_arcs(sweep, numbers, both_ways=wanted.posteriors is not None),
        first_sequence=sequences.start,
        middle=spares[0],
        spare_stride=spare_words,
        # Counts go by outgoing slot, which only beta's program knows unless the layout is a band.
        is_halved=int(wanted.counts is None or isinstance(arcs, Band)),
        changes=sweep.scores if sweep.direction is None else sweep.direction.scores,
        counts=or_unused(wanted.counts, sweep),
        counts_stride=arcs.num_slots,
        threads=block,
        BLOCK=block,
        GROUP=_arcs_at_once(arcs, numbers),
        GROUPED=numbers.SHARES_A_SCALE,
        CONVERTED=is_converted,
        numbers=numbers,
    )
    for part, spare in zip(wanted.parts(), spares, strict=True):
        given = dict(
            **common,
            **own,
            spare=spare,
            PART=part,
            KEEP=wanted.keeps_rows(part),
            COUNT=wanted.counts is not None and part == spans.SECOND_HALF.value,
        )
        launch(tiled_sweep, programs, given, together)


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


def _arcs_at_once(arcs: Layout, numbers: Format) -> int:
    """Return `tiled_sweep`'s `GROUP`. An arc with its own score takes twice the registers."""
    if numbers.SHARES_A_SCALE:
        return int(grouped_arcs.GROUP.value)
    group: int = numbers.ARCS_AT_ONCE if arcs.by_state else max(numbers.ARCS_AT_ONCE // 2, 1)
    return min(group, len(arcs.offsets)) if isinstance(arcs, Band) else group


def _empty_logs(sweep: Sweep) -> torch.Tensor:
    return sweep.start.new_empty(len(sweep.scores), sweep.start.shape[1])
