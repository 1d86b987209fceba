"""Soft dynamic time warping, and the graph that it shares with `align.dtw`."""

import math
from typing import Any

import torch
from torch import Tensor

from lattice._checks import Integers, flag, floating, number, whole
from lattice._tensors import remembered, zeros_like
from lattice._torch import is_eager
from lattice.engine.call import result_for, result_type, to_working_device
from lattice.engine.checkpoints import chosen_budget, memory_budget
from lattice.engine.queries.totals import Shortcut
from lattice.engine.validation import read_lengths
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch
from lattice.losses.base import LossModule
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
    cells, threads = grid.cells, torch.get_num_threads() if is_eager(costs, grid.steps) else 0

    def slow(cells: Tensor) -> Any:
        return 0.0 - gamma * grid.ask(total_score, cells, gamma)

    if not (threads and cells.is_cpu and cells.numel() > 2 * _PIECE):
        return result_for(costs, slow(cells))
    # The anti-diagonals take many times the matrices' memory, so only a few are held at a time.
    span = max(_PIECE // cells[0].numel(), 1) * threads
    totals, shares = grid.steps.double(), zeros_like(cells, result_type(cells))
    with torch.no_grad(), memory_budget(min(chosen_budget.bytes or 2**62, 2**25 * threads)):
        for at in [slice(begin, begin + span) for begin in range(0, len(cells), span)]:
            totals[at], found = grid.ask(total_and_posteriors, cells[at], gamma, at)
            shares.flatten(1)[at] = found.flatten(1).gather(1, grid.places.expand(len(found), -1))
    return result_for(costs, Shortcut.apply(slow, None, (0.0 - gamma * totals, shares), cells))


class SoftDTWLoss(LossModule, function=soft_dtw):
    """`soft_dtw` as a module.

    >>> SoftDTWLoss(gamma=0.01, band=0)(torch.ones(1, 3, 3))
    tensor([3.])
    """

    def forward(
        self, costs: Tensor, lengths: Integers | None = None, other_lengths: Integers | None = None
    ) -> Tensor:
        return self._call(costs, lengths, other_lengths)


class WarpingGrid:
    """Checked matrices. Paths begin in cell (-1, -1), and step i + j + 1 scores cell (i, j).

    Its *position* `down * i + across * j + origin` is its row, its column or its offset j - i:
    whichever has the fewest. Position p has state 2 p + 1, which scores column p + 1. A diagonal
    move skips an anti-diagonal, so it first waits in state 2 p, which scores the zeros of column 0.
    """

    def __init__(self, costs: Tensor, lengths: Any, others: Any, band: Any, validate: bool) -> None:
        cells = to_working_device(floating(costs, "costs", "B, N, M"))
        (size, rows, columns), device = cells.shape, cells.device
        checks, is_padded = flag(validate, "validate"), lengths is not None or others is not None
        heights = read_lengths(lengths, "lengths", cells, 1, "costs has {} rows", checks)
        widths = read_lengths(others, "other_lengths", cells, 2, "costs has {} columns", checks)
        i, j = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
        band = None if band is None else whole(band, "band")
        if band is not None and 2 * band < min(rows, columns):
            count, line, j = 2 * band + 1, (-1, 1, band), i + j[: 2 * band + 1] - band
            cells = cells.gather(2, j.clamp(0, columns - 1).expand(size, -1, -1))
        else:
            count, line = (rows + 1, (1, 0, 1)) if rows <= columns else (columns + 1, (0, 1, 1))
        self.down, self.across, self.origin = down, across, origin = line
        if is_padded or band is not None:
            is_off = (i >= heights[:, None, None]) | (j >= widths[:, None, None])
            is_off = is_off if band is None else is_off | (j < 0) | ((i - j).abs() > band)
            cells = cells.masked_fill(is_off, math.inf)
        self.cells, self.steps, self.shape = cells, heights + widths, (rows + columns, count + 1)
        places = (i * (count + 1 + down) + count + 2 + origin) + j * (count + 1 + across)
        places = places.where((j >= 0) & (j < columns), 1) if down and across else places
        self.places = places.flatten()  # among the scores; off the matrix, where no path reads
        self.graph = (_kept_graph if is_eager() and count < 128 else _graph)(count, *line, device)

    def ask(self, query: Any, cells: Tensor, gamma: float, at: slice = slice(None)) -> Any:
        """Return a query's answer about the matrices `at`, whose `cells` score -cost / gamma."""
        values = cells.flatten(1).double()  # In float32, a small gamma would magnify the rounding.
        costs = zeros_like(values.new_empty(()).expand(len(cells), math.prod(self.shape)))
        costs.fill_(math.inf)[:, :: self.shape[1]] = 0
        put = costs.scatter_ if is_eager(values) else costs.scatter  # `vmap` has only the latter.
        values = put(1, self.places.expand_as(values), values).mul_(-1 / gamma)
        return query(values.unflatten(1, self.shape), self.graph, self.steps[at], validate=False)


def _graph(count: int, down: int, across: int, origin: int, device: torch.device) -> GraphBatch:
    """Every position is final, as a matrix's last anti-diagonal has only one cell."""
    cell = torch.arange(1, 2 * count, 2, device="cpu")
    arcs = [torch.stack([cell - 1, cell])]  # Their order breaks ties.
    for rise, entered in (down, cell), (across, cell), (down + across, cell - 1):
        pairs = torch.stack([cell, entered + 2 * rise])
        arcs.append(pairs[:, 1:] if rise < 0 else pairs[:, : count - rise])
    (src, dst), state = torch.cat(arcs, 1), torch.arange(2 * count, device=device)
    start = (state == 2 * (origin - down - across) + 1).double().log()
    ends = {"start": start, "final": (state % 2).double().log()}
    return GraphBatch.from_arcs(src, dst, dst % 2 * (dst + 1) // 2, **ends, validate=False)


_kept_graph = remembered(_graph)  # Building one takes longer than sweeping a small matrix.
