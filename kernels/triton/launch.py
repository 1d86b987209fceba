"""Choosing a sweep kernel, and giving it its memory."""

import math
from typing import Any

import torch

import triton
from lattice.graphs.band import MOST_SLOTS, Band
from lattice.graphs.constants import constant
from lattice.kernels.interface import Posteriors, Sweep
from lattice.kernels.triton import convert
from lattice.kernels.triton.jit import launch, size_class
from lattice.kernels.triton.small import small_band
from lattice.kernels.triton.tiled import tiled_sweep

_SMALL_BLOCKS = (128, 256, 512, 1024)
_TILED_BLOCKS = (128, 512, 1024)

_MOST_IN_REGISTERS = {True: 4096, False: 2048}
"""Slots times states that fit in a program's registers, with labels by state and by arc."""

_MOST_NARROW_SITES = 8192
"""Each site rounds its posterior by up to 2^-31 in a 32-bit sum. More sites get 64 bits."""


def total(job: Sweep) -> torch.Tensor:
    """See `Backend.total`."""
    return _sweep(job, None, None)[0]


def advance(job: Sweep) -> torch.Tensor:
    """See `Backend.advance`."""
    return _logs(job, _sweep(job, None, None)[1])[:, 0]


def row_bytes(job: Sweep) -> int:
    """See `Backend.row_bytes`."""
    return 8 * len(job.scores) * job.start.shape[1]


def alphas(job: Sweep) -> torch.Tensor:
    """See `Backend.alphas`."""
    alpha = _empty_alpha(job)
    _sweep(job, alpha, None)
    return _logs(job, alpha)


def posteriors(job: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    """See `Backend.posteriors`."""
    arcs = job.graphs._compiled.arcs
    if arcs.by_state:
        sites = job.start.shape[1]
    else:
        sites = math.prod((arcs if isinstance(arcs, Band) else arcs.outgoing).weight.shape[1:])
    is_wide = job.precise or sites > _MOST_NARROW_SITES
    sums = job.scores.new_zeros(job.scores.shape, dtype=torch.int64 if is_wide else torch.int32)
    totals, beta = _sweep(job, _empty_alpha(job), sums)
    values = convert.to_posteriors(sums, totals, job.lengths.contiguous(), job.result_type)
    columns = job.lengths.new_empty(len(totals), 0)
    return Posteriors(totals, values, columns, _logs(job, beta)[:, 0] if with_beta else None)


def _logs(job: Sweep, words: torch.Tensor) -> torch.Tensor:
    lengths, num_states = job.lengths.contiguous(), job.graphs._compiled.num_states
    return convert.to_logs(words, lengths, num_states, job.precise)


def _empty_alpha(job: Sweep) -> torch.Tensor:
    size, steps, _ = job.scores.shape
    return job.lengths.new_empty(size, steps + 1, job.start.shape[1])


def _rows(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return [G, ...] with each row contiguous, and the stride from one sequence to the next."""
    if not tensor[0].is_contiguous():
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0) if len(tensor) > 1 else 0


def _sweep(
    job: Sweep, alpha: torch.Tensor | None, sums: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fill what is given; `sums` needs `alpha`. Returns the totals, and the last row [B, 1, S]."""
    scores, lengths = job.scores, job.lengths.contiguous()
    (num_states, _, _, arcs), start, final = job.graphs._compiled, job.start, job.final
    size, steps, classes = scores.shape
    totals = scores.new_empty(size, dtype=torch.float64)
    edge = lengths.new_empty(size, 1, start.shape[1])
    common = (
        scores, *scores.stride(), lengths, steps, classes, *_rows(num_states), start.shape[1],
        *_rows(start), *_rows(final), totals, edge,
        lengths if alpha is None else alpha, lengths if sums is None else sums,
    )  # fmt: skip
    constants = {"BY_STATE": arcs.by_state, "KEEP": alpha is not None, "PRECISE": job.precise}
    if isinstance(arcs, Band) and job.leak == 0 and start.shape[1] <= _SMALL_BLOCKS[-1]:
        block, slots = (
            size_class(start.shape[1], _SMALL_BLOCKS),
            triton.next_power_of_2(len(arcs.offsets)),
        )
        if slots <= MOST_SLOTS and slots * block <= _MOST_IN_REGISTERS[arcs.by_state]:
            launch(
                small_band, size, block, *common, *_rows(arcs.label), *_rows(arcs.weight),
                constant(arcs.offsets, torch.int32, scores.device),
                K=len(arcs.offsets), SLOTS=slots, BLOCK=block, BACKWARD=sums is not None,
                **constants,
            )  # fmt: skip
            return totals, edge
    spare = lengths.new_empty(size, 2 * start.shape[1] + 1)
    block = size_class(start.shape[1], _TILED_BLOCKS)
    for forward in (True,) if sums is None else (True, False):
        launch(
            tiled_sweep, size, block, *common, spare, *_tiled_graph(job, forward),
            K=len(arcs.offsets) if isinstance(arcs, Band) else 0, BLOCK=block, LEAKY=job.leak > 0,
            AFTER_LEAK=sums is None or not arcs.by_state, FORWARD=forward, **constants,
        )  # fmt: skip
    return totals, edge


def _tiled_graph(job: Sweep, forward: bool) -> tuple[Any, ...]:
    """Return `tiled_sweep`'s arguments from `state_label` on. Any tensor fills an unused place."""
    arcs, unused = job.graphs._compiled.arcs, (job.lengths, 0)
    leak = unused
    if job.leak:
        leak = _rows(convert.to_words((job.graphs._leak() * job.leak).log(), job.precise))
    if isinstance(arcs, Band):
        label, weight = _rows(arcs.label), _rows(convert.to_words(arcs.weight, job.precise))
        offsets = constant(arcs.offsets, torch.int32, job.scores.device)
        return *label, *leak, *label, *weight, offsets, offsets, offsets, job.lengths, 0, 0
    rows = arcs.incoming if forward else arcs.outgoing
    return (
        *(unused if arcs.state_label is None else _rows(arcs.state_label)), *leak,
        *_rows(rows.label), *_rows(convert.to_words(rows.weight, job.precise)), rows.other,
        rows.state, rows.degree, rows.first, _rows(rows.state)[1], _rows(rows.first)[1],
    )  # fmt: skip
