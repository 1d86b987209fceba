"""Soft dynamic time warping."""

from typing import Any

import torch
from torch import Tensor

from lattice._checks import Integers, number
from lattice._tensors import zeros_like
from lattice._torch import is_eager
from lattice.engine.call import pinned_kernels, result_for, result_type
from lattice.errors import InputError
from lattice.losses.base import LossModule
from lattice.losses.warping_grid import WarpingGrid
from lattice.queries import total_and_posteriors, total_score

_PIECE = 2**17  # How many cells a thread takes at a time, or else one matrix.


def soft_dtw(
    costs: Tensor,
    lengths: Integers | None = None,
    other_lengths: Integers | None = None,
    *,
    gamma: float = 1.0,
    band: int | None = None,
    validate: bool = True,
) -> Tensor:
    """Return [B]: `-gamma * log(sum(exp(-cost / gamma)))` over the ways to warp two sequences.

    A path leads from cell (0, 0) to the last, moves down, across or diagonally, and pays each of
    its cells once (Cuturi and Blondel, 2017). The gradient is each cell's probability of being on
    the path. A cost of `inf` forbids a cell. Without a path the result is `inf`, with gradient 0.

    Args:
        costs: [B, N, M] of matching step i of one sequence with step j of the other.
        lengths: [B] rows of each matrix; N by default.
        other_lengths: [B] its columns; M by default.
        gamma: above 0. The smaller it is, the nearer the result is to that of `align.dtw`.
        band: forbids the cells whose |i - j| is above it.
        validate: whether to check the lengths, which synchronises a GPU.

    >>> soft_dtw(torch.zeros(1, 2, 2)).neg().exp()  # Three paths
    tensor([3.])
    """
    grid = WarpingGrid(costs, lengths, other_lengths, band, validate)
    if (gamma := number(gamma, "gamma")) < 1e-100:
        raise InputError(f"gamma is {gamma}, but must be above 0: for 0, call lattice.align.dtw")
    if (cells := grid.cells).is_cpu and is_eager(cells, grid.steps) and cells.numel() > 2 * _PIECE:
        return result_for(costs, _InPieces.apply(cells, grid, gamma))
    return result_for(costs, 0.0 - gamma * grid.ask(total_score, cells, gamma))


class _InPieces(torch.autograd.Function):
    """Holds the anti-diagonals of a few matrices at a time, as they take many times the memory."""

    @staticmethod
    def forward(ctx: Any, cells: Tensor, grid: WarpingGrid, gamma: float) -> Tensor:
        span = max(_PIECE // cells[0].numel(), 1) * torch.get_num_threads()
        totals, shares = grid.steps.double(), zeros_like(cells, result_type(cells))
        for at in [slice(begin, begin + span) for begin in range(0, len(cells), span)]:
            totals[at], found = grid.ask(total_and_posteriors, cells[at], gamma, at)
            places, out = grid.places.expand(len(found), -1), shares[at]
            out.copy_(found.flatten(1).gather(1, places).view_as(out))
        ctx.save_for_backward(cells, shares)
        ctx.grid, ctx.gamma, ctx.kernels = grid, gamma, pinned_kernels(cells)
        return -gamma * totals

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cells, shares = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative needs all the anti-diagonals after all.
            with ctx.kernels():
                again = -ctx.gamma * ctx.grid.ask(total_score, cells, ctx.gamma)
            return torch.autograd.grad(again, cells, upstream, create_graph=True)[0], None, None
        factors = upstream.to(shares.dtype)[:, None, None]
        return (shares * factors).masked_fill_(factors == 0, 0.0), None, None


class SoftDTWLoss(LossModule, function=soft_dtw):
    """`soft_dtw` as a module.

    >>> SoftDTWLoss(gamma=0.01, band=0)(torch.ones(1, 3, 3))
    tensor([3.])
    """

    def forward(
        self, costs: Tensor, lengths: Integers | None = None, other_lengths: Integers | None = None
    ) -> Tensor:
        return self._call(costs, lengths, other_lengths)
