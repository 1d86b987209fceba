"""The one recursion, with nothing done for speed."""

import math
from collections import deque
from collections.abc import Iterator

import torch

from lattice.kernels.interface import Posteriors, Sweep
from lattice.kernels.reference.log import ZERO, plus, plus_all, plus_by, times


class _Recursion:
    """B graphs of S states and A arcs, with their scores."""

    def __init__(self, sweep: Sweep) -> None:
        self.scores = sweep.scores
        size, self.steps, columns = sweep.scores.shape
        self.lengths = sweep.lengths.clamp(0, self.steps)[:, None]  # [B, 1]
        src, dst, label, weight = (part.expand(size, -1) for part in sweep.graphs._arc_list())
        is_column = (label >= 0) & (label < columns)
        self.src, self.dst, self.label = src, dst, label * is_column  # [B, A]
        self.weight = torch.where(is_column, weight, ZERO)
        self.start, self.final = sweep.start.expand(size, -1), sweep.final.expand(size, -1)
        # The leak is a set of arcs that consume no step: from every state, into `leak_to`.
        self.leak_to = (sweep.graphs._leak() * sweep.leak).log() if sweep.leak else None
        self.leak_from = torch.zeros_like(self.start)

    def arc_scores(self, step: int) -> torch.Tensor:
        scores = self.scores[:, step].gather(1, self.label).double()
        return times(self.weight, torch.where(scores == math.inf, math.nan, scores))

    def sweep(self, *, forward: bool) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield t with alpha[t], or with beta[t] from the last t down. Padding is `ZERO`.

        Afterwards `self.edge` is the vector that each sequence's sweep ended on, before the leak.
        """
        src, dst = (self.src, self.dst) if forward else (self.dst, self.src)
        first = self.start if forward else self.final
        first_step, last_step = (0 * self.lengths, self.lengths)[:: 1 if forward else -1]
        vector = self.edge = torch.full_like(first, ZERO)
        for step in range(self.steps + 1) if forward else range(self.steps, -1, -1):
            arc_step = step - 1 if forward else step
            if 0 <= arc_step < self.steps:
                moved = times(vector.gather(1, src), self.arc_scores(arc_step))
                vector = plus_by(moved, dst, vector.shape[1])
            vector = torch.where(first_step == step, first, vector)
            vector = torch.where(step > self.lengths, ZERO, vector)
            self.edge = torch.where(last_step == step, vector, self.edge)
            if self.leak_to is not None:
                ends = self.leak_from, self.leak_to
                source, target = ends if forward else ends[::-1]
                vector = plus(vector, times(plus_all(times(vector, source)), target))
            yield step, vector

    def totals(self, kept: list[torch.Tensor] | deque[torch.Tensor]) -> torch.Tensor:
        """Sweep forward, append each alpha to `kept`, and return [B, 1]."""
        result = torch.full_like(self.lengths, ZERO, dtype=torch.float64)
        for step, alpha in self.sweep(forward=True):
            result = torch.where(self.lengths == step, plus_all(times(alpha, self.final)), result)
            kept.append(alpha)
        return result


def total(sweep: Sweep) -> torch.Tensor:
    """See `Backend.total`."""
    return _Recursion(sweep).totals(deque(maxlen=0)).flatten()


def alphas(sweep: Sweep) -> torch.Tensor:
    """See `Backend.alphas`."""
    return torch.stack([alpha for _, alpha in _Recursion(sweep).sweep(forward=True)], dim=1)


def advance(sweep: Sweep) -> torch.Tensor:
    """See `Backend.advance`."""
    graphs = _Recursion(sweep)
    graphs.totals(deque(maxlen=0))
    return graphs.edge


def row_bytes(sweep: Sweep) -> int:
    """See `Backend.row_bytes`."""
    return 8 * len(sweep.scores) * sweep.start.shape[1]


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    """See `Backend.posteriors`."""
    graphs = _Recursion(sweep)
    alpha: list[torch.Tensor] = []
    totals = graphs.totals(alpha)
    values = sweep.scores.new_zeros(sweep.scores.shape, dtype=torch.float64)
    for step, beta in graphs.sweep(forward=False):
        if step > 0:
            before = times(alpha[step - 1].gather(1, graphs.src), graphs.arc_scores(step - 1))
            through = times(before, beta.gather(1, graphs.dst))
            share = torch.where(through == ZERO, 0.0, (through - totals).exp())
            values[:, step - 1].scatter_add_(1, graphs.label, share)
            values[:, step - 1].masked_fill_(totals.isnan() & (step <= graphs.lengths), math.nan)
    columns = sweep.lengths.new_zeros(len(values), 0)
    return Posteriors(
        totals.flatten(), values.clamp(max=1).to(sweep.result_type), columns, graphs.edge
    )
