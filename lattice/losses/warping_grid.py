"""The graph of dynamic time warping, and the way from a matrix of costs to its scores."""

import math
from typing import Any

import torch
from torch import Tensor

from lattice._checks import flag, floating, whole
from lattice._tensors import zeros_like
from lattice._torch import is_eager
from lattice.engine.call import to_working_device
from lattice.engine.validation import read_lengths
from lattice.graphs.batch import GraphBatch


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
        last = down * (heights - 1) + across * (widths - 1) + origin
        state = torch.arange(2 * count, device=device)
        self.start = (state == 2 * (origin - down - across) + 1).double().log()
        self.final = (state == 2 * last[:, None] + 1).double().log()

    def ask(self, query: Any, cells: Tensor, gamma: float, at: slice = slice(None)) -> Any:
        """Return a query's answer about the matrices `at`, whose `cells` score -cost / gamma."""
        cell, diagonal = torch.arange(1, len(self.start), 2, device="cpu"), self.down + self.across
        moves = [(self.down, cell), (self.across, cell), (diagonal, cell - 1)]
        arcs = [torch.stack([cell - 1, cell])]  # Their order breaks ties.
        for rise, entered in moves:
            pairs = torch.stack([cell, entered + 2 * rise])
            arcs.append(pairs[:, 1:] if rise < 0 else pairs[:, : len(cell) - rise])
        src, dst = torch.cat(arcs, 1)
        ends = {"start": self.start, "final": self.final[at]}
        graphs = GraphBatch.from_arcs(src, dst, dst % 2 * (dst + 1) // 2, **ends, validate=False)
        values = cells.flatten(1).double()  # In float32, a small gamma would magnify the rounding.
        costs = zeros_like(values.new_empty(()).expand(len(cells), math.prod(self.shape)))
        costs.fill_(math.inf)[:, :: self.shape[1]] = 0
        put = costs.scatter_ if is_eager(values) else costs.scatter  # `vmap` has only the latter.
        scores = put(1, self.places.expand_as(values), values).mul_(-1 / gamma)
        return query(scores.unflatten(1, self.shape), graphs, self.steps[at], validate=False)
