"""The back end's sweeps for the dense layout in `Log`. See `Backend` for what each returns.

The kernels do only what goes step by step. The two ends, and the counts, are torch operations.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice.graphs.layouts.dense import Dense
from lattice.kernels.interface.sweeps import Posteriors, Sweep
from lattice.kernels.triton.dense.sweeps import dense_backward, dense_forward
from lattice.kernels.triton.jit import launch, size_class
from lattice.kernels.triton.logits import normalise as normalise

_BLOCKS = (32, 128)
_THREADS_A_COLUMN = 2
_ONE = 2.0**62
"""Posteriors are added up by label as integers, in these units, so that the order cannot matter."""


class _Rows(NamedTuple):
    """What `dense_forward` leaves for `dense_backward`."""

    logs: Tensor
    alpha: Tensor
    inverse: Tensor
    arrived: Tensor
    has_untrusted: Tensor


class _Forward(NamedTuple):
    """A finished forward sweep."""

    lengths: Tensor  # [B] from 0 to T
    matrix: Tensor
    offsets: Tensor
    rows: _Rows
    arguments: dict[str, Any]  # those that both kernels take

    def last_row(self) -> tuple[Tensor, Tensor]:
        """Return [B, 1] offsets, and [B, S] logs that are relative to them."""
        row = (self.lengths % self.offsets.shape[1])[:, None]
        place = row[:, :, None].expand(-1, 1, self.rows.logs.shape[2])
        return self.offsets.gather(1, row), self.rows.logs.gather(1, place)[:, 0]

    def end(self, final: Tensor) -> tuple[Tensor, Tensor]:
        """Return [B] totals, and [B, S] the posteriors of the last states, if that is finite."""
        offset, logs = self.last_row()
        logs = (logs + final).masked_fill_(logs.isneginf() | final.isneginf(), -math.inf)
        totals = _with_nan(offset + logs.logsumexp(1, keepdim=True))
        return totals[:, 0], torch.where(totals.isfinite(), logs.softmax(1), 0.0)


def total(sweep: Sweep) -> Tensor:
    return _forward(sweep, kept=2).end(sweep.final)[0]


def alphas(sweep: Sweep) -> Tensor:
    found = _forward(sweep, kept=sweep.scores.shape[1] + 1)
    is_padding = (
        torch.arange(found.offsets.shape[1], device=found.lengths.device) > found.lengths[:, None]
    )
    alpha = _with_nan(found.rows.logs + found.offsets[:, :, None])
    return alpha.masked_fill_(is_padding[:, :, None], -math.inf)


def advance(sweep: Sweep, later_steps: int) -> Tensor:
    return _with_nan(torch.add(*_forward(sweep, kept=2).last_row()))


def row_bytes(sweep: Sweep) -> int:
    """Four arrays of `_Rows`, the posteriors by state, and two more while those are added up."""
    return 7 * torch.float64.itemsize * len(sweep.scores) * sweep.start.shape[1]


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    size, steps, _ = sweep.scores.shape
    found = _forward(sweep, kept=steps + 1)
    (totals, ending) = found.end(sweep.final)
    rows = found.rows
    (_, states, entered) = found.matrix.shape
    shares = torch.zeros_like(rows.alpha)
    shares.scatter_(1, found.lengths[:, None, None].expand(-1, 1, states), ending[:, None])
    counts = totals.new_zeros(size, states, entered) if sweep.counts else totals
    launch(
        dense_backward,
        shares=shares,
        lengths=found.lengths * totals.isfinite(),
        transposed=found.matrix.mT.contiguous(),
        counts=counts,
        has_counts=int(sweep.counts),
        **found.arguments,
    )
    beta = all_counts = None
    if with_beta:
        beta = shares[:, 0].log() + (totals[:, None] - sweep.start)
        beta.masked_fill_(shares[:, 0] == 0, -math.inf)
        beta = torch.where(found.lengths[:, None] > 0, beta, sweep.final)
    if sweep.counts:
        ratios = rows.inverse.mul_(shares)[:, 1:, :entered]
        counts.addcmul_(found.matrix, rows.alpha[:, :-1].mT @ ratios)
        all_counts = torch.cat([shares[:, 0], ending, counts.flatten(1)], 1)
        all_counts.masked_fill_(totals.isnan()[:, None], math.nan)
    return Posteriors(
        total=totals,
        values=_by_label(sweep, shares[:, 1:, :entered], found.lengths * totals.isnan()),
        columns=None,
        beta=beta,
        counts=None if all_counts is None else all_counts[:, 2 * states :],
        all_counts=all_counts,
    )


def _arcs(sweep: Sweep) -> Dense:
    arcs = sweep.graphs.tensors.arcs
    assert isinstance(arcs, Dense)
    return arcs


def _forward(sweep: Sweep, kept: int) -> _Forward:
    scores, arcs = sweep.scores, _arcs(sweep)
    (size, steps, classes), (graphs, states, entered) = scores.shape, arcs.weight.shape
    weight, lengths = arcs.weight.contiguous(), sweep.lengths.clamp(0, steps).contiguous()
    shift = weight.amax(1, keepdim=True)
    matrix = torch.where(shift.isfinite(), (weight - shift).exp(), 0.0)
    logs, alpha, inverse, arrived = weight.new_zeros(4, size, kept, states)
    rows = _Rows(logs, alpha, inverse, arrived, lengths.new_empty(size, kept, dtype=torch.int32))
    offsets, block = weight.new_empty(size, kept), size_class(states, _BLOCKS)
    arguments = dict(
        programs=size,
        threads=block * _THREADS_A_COLUMN,
        states=states,
        entered=entered,
        has_own_arcs=int(graphs > 1),
        weight=weight,
        kept=kept,
        **rows._asdict(),
        BLOCK=block,
    )
    launch(
        dense_forward,
        scores=scores,
        batch_stride=scores.stride(0),
        step_stride=scores.stride(1),
        class_stride=scores.stride(2),
        classes=classes,
        lengths=lengths,
        label=arcs.label.expand(graphs, -1).contiguous(),
        shift=shift,
        matrix=matrix,
        start=sweep.start.expand(size, -1).contiguous(),
        offsets=offsets,
        **arguments,
    )
    return _Forward(lengths, matrix, offsets, rows, arguments)


def _by_label(sweep: Sweep, shares: Tensor, nan_steps: Tensor) -> Tensor:
    """Return [B, T, C], given [B, T, E] by state, with NaN in each sequence's first `nan_steps`."""
    _, steps, classes = sweep.scores.shape
    label = _arcs(sweep).label.clamp(0, classes - 1)[:, None].expand(shares.shape)
    sums = label.new_zeros(sweep.scores.shape).scatter_add_(2, label, (shares * _ONE).long())
    values = sums.to(sweep.scores.dtype).div_(_ONE).clamp_(0, 1)
    is_nan = torch.arange(steps, device=label.device) < nan_steps[:, None]
    return values.masked_fill_(is_nan[:, :, None], math.nan)


def _with_nan(logs: Tensor) -> Tensor:
    return logs.masked_fill_(logs.isposinf(), math.nan)
