"""Choosing a sweep kernel, and giving it its memory."""

import math
from typing import Any, NamedTuple

import torch

import triton
from lattice._tensors import constant
from lattice.graphs.layouts.band import MOST_SLOTS, Band
from lattice.graphs.layouts.incoming import Incoming
from lattice.graphs.layouts.sparse import Slices, Sparse
from lattice.kernels.interface import Backtrace, Direction, Posteriors, Sweep
from lattice.kernels.triton import convert, trace
from lattice.kernels.triton.jit import launch, size_class
from lattice.kernels.triton.small import small_band
from lattice.kernels.triton.tiled import tiled_sweep
from lattice.semirings import Selective

_SMALL_BLOCKS = (128, 256, 512, 1024)
_TILED_BLOCKS = (128, 512, 1024)

_MOST_IN_REGISTERS = {True: 4096, False: 2048}
"""Slots times states that fit in a program's registers, with labels by state and by arc."""

_MOST_NARROW_SITES = 8192
"""Each site rounds its posterior by up to 2^-31 in a 32-bit sum. More sites get 64 bits."""


class _Wanted(NamedTuple):
    """What a sweep fills, besides its totals and its last row."""

    alpha: torch.Tensor | None = None
    sums: torch.Tensor | None = None  # needs `alpha`
    units: torch.Tensor | None = None  # given with `sums`, in the dual format
    counts: torch.Tensor | None = None  # needs `sums`


def total(job: Sweep) -> torch.Tensor:
    """See `Backend.total`."""
    return _sweep(job, _Wanted())[0]


def advance(job: Sweep, later_steps: int) -> torch.Tensor:
    """See `Backend.advance`."""
    return _logs(job, _sweep(job, _Wanted())[1])[:, 0]


def row_bytes(job: Sweep) -> int:
    """See `Backend.row_bytes`."""
    return job.start.element_size() * len(job.scores) * job.start.shape[1]


def alphas(job: Sweep) -> torch.Tensor:
    """See `Backend.alphas`."""
    alpha = _empty_rows(job, job.scores.shape[1] + 1)
    _sweep(job, _Wanted(alpha))
    return _logs(job, alpha)


def best_path(job: Sweep, incoming: Incoming, budget: float) -> Backtrace:
    """See `Backend.best_path`."""
    scores, lengths = job.scores, job.lengths.contiguous()
    size, steps, classes = scores.shape
    alpha = _empty_rows(job, steps + 1)
    totals = _sweep(job, _Wanted(alpha))[0]
    path = Backtrace(totals, lengths.new_full((size, steps), -1), lengths.new_empty(size))
    launch(
        trace.trace_back, size, trace.BLOCK.value, scores, *scores.stride(), lengths, steps,
        classes, *_rows(job.graphs.tensors.num_states), job.start.shape[1], *_rows(job.final),
        totals, alpha.view(torch.float64), *_rows(incoming.first), incoming.src, incoming.label,
        *_rows(incoming.weight), path.arcs, path.first,
    )  # fmt: skip
    return path


def posteriors(job: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    """See `Backend.posteriors`."""
    arcs, (size, steps, _) = job.graphs.tensors.arcs, job.scores.shape
    sites = job.start.shape[1] if arcs.by_state else arcs.num_slots
    is_wide = job.precise or job.direction is not None or sites > _MOST_NARROW_SITES
    sums = job.scores.new_zeros(job.scores.shape, dtype=torch.int64 if is_wide else torch.int32)
    counts = sums.new_zeros(size, arcs.num_slots, dtype=torch.int64) if job.counts else None
    units = None if job.direction is None else 1 / _largest_derivative(job)
    totals, beta = _sweep(job, _Wanted(_empty_rows(job, steps + 1), sums, units, counts))
    if units is None:
        values = convert.to_posteriors(sums, totals, job.lengths.contiguous(), job.scores.dtype)
    else:
        is_real = torch.arange(steps, device=sums.device) < job.lengths[:, None]
        scale = torch.where(is_real & totals.isnan()[:, None], math.nan, 2.0**-62 / units[:, None])
        values = (sums * scale[:, :, None]).to(job.scores.dtype)
    if counts is not None:
        counts = counts.double() * (steps * 2.0**-62) / (1 if units is None else units[:, None])
    columns = job.lengths.new_empty(size, 0)
    return Posteriors(
        totals, values, columns, _logs(job, beta)[:, 0] if with_beta else None, counts
    )


def _largest_derivative(job: Sweep) -> torch.Tensor:
    """Return [B]: a bound on the posteriors' derivatives, which fixed-point sums need.

    Each is a covariance with the direction's sum along a path, so at most twice its mean size.
    """
    assert job.direction is not None
    scores = job.scores.contiguous()
    sizes = job.direction.scores.abs().contiguous(), job.direction.arcs.reweighted(torch.abs)
    start, final = (torch.complex(each.real, each.imag.abs()) for each in (job.start, job.final))
    job = job._replace(scores=scores, start=start, final=final, direction=Direction(*sizes))
    return (2 * total(job).imag).nan_to_num(1).clamp(min=1e-200)


def _format(job: Sweep) -> str:
    if job.direction is not None:
        return "dual"
    return "tropical" if isinstance(job.semiring, Selective) else "logs" if job.precise else "split"


def _logs(job: Sweep, words: torch.Tensor) -> torch.Tensor:
    lengths, num_states = job.lengths.contiguous(), job.graphs.tensors.num_states
    return convert.to_logs(words, lengths, num_states, _format(job))


def _empty_rows(job: Sweep, rows: int) -> torch.Tensor:
    return job.lengths.new_empty(len(job.scores), rows, *convert.as_floats(job.start).shape[1:])


def _rows(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return [G, ...] with each row contiguous, and the stride from one sequence to the next."""
    tensor = convert.as_floats(tensor if tensor[0].is_contiguous() else tensor.contiguous())
    return tensor, tensor.stride(0) if len(tensor) > 1 else 0


def _sweep(job: Sweep, wanted: _Wanted) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the totals, and the last row [B, 1, S]. Any tensor fills an unused place."""
    scores, lengths, form = job.scores, job.lengths.contiguous(), _format(job)
    (num_states, _, _, arcs), start, final = job.graphs.tensors, job.start, job.final
    size, steps, classes = scores.shape
    totals, edge = start.new_empty(size), _empty_rows(job, 1)
    alpha, sums, units, counts = (lengths if each is None else each for each in wanted)
    common = (
        scores, *scores.stride(), lengths, steps, classes, *_rows(num_states), start.shape[1],
        *_rows(start), *_rows(final), convert.as_floats(totals), edge, alpha, sums,
    )  # fmt: skip
    constants = {"BY_STATE": arcs.by_state, "KEEP": wanted.alpha is not None, "FORMAT": form}
    is_plain = job.semiring.leak == 0 and form != "dual" and wanted.counts is None
    if isinstance(arcs, Band) and is_plain and start.shape[1] <= _SMALL_BLOCKS[-1]:
        block, slots = (
            size_class(start.shape[1], _SMALL_BLOCKS),
            triton.next_power_of_2(len(arcs.offsets)),
        )
        if slots <= MOST_SLOTS and slots * block <= _MOST_IN_REGISTERS[arcs.by_state]:
            launch(
                small_band, size, block, *common, *_rows(arcs.label), *_rows(arcs.weight),
                constant(arcs.offsets, torch.int32, scores.device), K=len(arcs.offsets),
                SLOTS=slots, BLOCK=block, BACKWARD=wanted.sums is not None, **constants,
            )  # fmt: skip
            return totals, edge
    spare = lengths.new_empty(size, 2 * start.shape[1] + 1, *edge.shape[3:])
    block = size_class(start.shape[1], _TILED_BLOCKS)
    changes = scores if job.direction is None else job.direction.scores
    for forward in (True,) if wanted.sums is None else (True, False):
        launch(
            tiled_sweep, size, block, *common, spare, *_tiled_graph(job, forward), changes,
            *((lengths, lengths) if forward else (units, counts)), arcs.num_slots,
            K=len(arcs.offsets) if isinstance(arcs, Band) else 0, BLOCK=block,
            LEAKY=job.semiring.leak > 0,
            AFTER_LEAK=wanted.sums is None or not arcs.by_state, FORWARD=forward,
            COUNT=wanted.counts is not None and not forward, **constants,
        )  # fmt: skip
    return totals, edge


def _tiled_graph(job: Sweep, forward: bool) -> tuple[Any, ...]:
    """Return `tiled_sweep`'s arguments from `state_label` to `first_stride`."""

    def side(arcs: Band | Sparse) -> Band | Slices:
        return arcs if isinstance(arcs, Band) else arcs.incoming if forward else arcs.outgoing

    arcs, unused = job.graphs.tensors.arcs, (job.lengths, 0)
    rows, leak = side(arcs), unused
    if job.semiring.leak:
        logs = (job.graphs.leak() * job.semiring.leak).log().to(job.start.dtype)
        leak = _rows(convert.to_words(logs, _format(job)))
    logs = rows.weight
    if job.direction is not None:
        logs = torch.complex(logs, side(job.direction.arcs).weight)
    label, weight = _rows(rows.label), _rows(convert.to_words(logs, _format(job)))
    if isinstance(rows, Band):
        offsets = constant(rows.offsets, torch.int32, job.scores.device)
        return *label, *leak, *label, *weight, offsets, offsets, offsets, job.lengths, 0, 0
    assert isinstance(arcs, Sparse)
    return (
        *(unused if arcs.state_label is None else _rows(arcs.state_label)), *leak, *label, *weight,
        rows.other, rows.state, rows.degree, rows.first, _rows(rows.state)[1], _rows(rows.first)[1],
    )  # fmt: skip
