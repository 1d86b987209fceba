"""The one recursion, with nothing done for speed."""

import math
from collections import deque
from collections.abc import Iterator

import torch

from lattice.graphs.incoming import Incoming
from lattice.kernels.interface import Path, Posteriors, Sweep
from lattice.kernels.reference import expectation, log, tropical
from lattice.kernels.reference.log import ZERO

Tensor = torch.Tensor


class _Rows:
    """What is done with vectors [B, S], besides moving them along arcs."""

    def __init__(self, sweep: Sweep) -> None:
        self.ring = tropical if sweep.tropical else log if sweep.direction is None else expectation
        size = len(sweep.scores)
        self.start, self.final = sweep.start.expand(size, -1), sweep.final.expand(size, -1)
        self.leak = None
        if sweep.leak:
            self.leak = self.ring.number((sweep.graphs._leak() * sweep.leak).log(), None)

    def plus_all(self, vector: Tensor) -> Tensor:
        """Return [B, 1]."""
        mass: Tensor = self.ring.plus_by(vector, torch.zeros_like(vector, dtype=torch.int64), 1)
        return mass

    def leaked(self, vector: Tensor, *, forward: bool) -> Tensor:
        """The leak is a set of arcs that consume no step: from every state, into `self.leak`."""
        if self.leak is None:
            return vector
        source, target = (torch.zeros_like(vector), self.leak)[:: 1 if forward else -1]
        added = self.ring.times(self.plus_all(self.ring.times(vector, source)), target)
        both, states = torch.cat([vector, added], 1), vector.shape[1]
        state = torch.arange(2 * states, device=vector.device).expand_as(both) % states
        result: Tensor = self.ring.plus_by(both, state, states)
        return result


class _Recursion(_Rows):
    """B graphs of S states and A arcs, with their scores."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.scores, self.direction = sweep.scores, sweep.direction
        size, self.steps, columns = sweep.scores.shape
        self.lengths = sweep.lengths.clamp(0, self.steps)[:, None]  # [B, 1]
        src, dst, label, weight = (part.expand(size, -1) for part in sweep.graphs._arc_list())
        is_column = (label >= 0) & (label < columns)
        self.src, self.dst, self.label = src, dst, label * is_column  # [B, A]
        change = None if self.direction is None else self.direction.arcs.arc_list()[3]
        self.weight = self.ring.number(torch.where(is_column, weight, ZERO), change)

    def moved(self, vector: Tensor, end: Tensor, step: int) -> Tensor:
        """Return [B, A]: `vector` at each arc's `end`, times its weight and its score."""
        change = self.direction and self.direction.scores[:, step].gather(1, self.label)
        scores = self.ring.number(self.scores[:, step].gather(1, self.label), change)
        result: Tensor = self.ring.times(
            self.ring.times(vector.gather(1, end), self.weight), scores
        )
        return result

    def sweep(self, *, forward: bool) -> Iterator[tuple[int, Tensor]]:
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
                vector = self.ring.plus_by(self.moved(vector, src, arc_step), dst, first.shape[1])
            vector = torch.where(first_step == step, first, vector)
            vector = torch.where(step > self.lengths, ZERO, vector)
            self.edge = torch.where(last_step == step, vector, self.edge)
            vector = self.leaked(vector, forward=forward)
            yield step, vector

    def totals(self, kept: list[Tensor] | deque[Tensor]) -> Tensor:
        """Sweep forward, append each alpha to `kept`, and return [B, 1]."""
        kept.extend(alpha for _, alpha in self.sweep(forward=True))
        return self.plus_all(self.ring.times(self.leaked(self.edge, forward=True), self.final))


def total(sweep: Sweep) -> Tensor:
    """See `Backend.total`."""
    return _Recursion(sweep).totals(deque(maxlen=0)).flatten()


def alphas(sweep: Sweep) -> Tensor:
    """See `Backend.alphas`."""
    return torch.stack([alpha for _, alpha in _Recursion(sweep).sweep(forward=True)], dim=1)


def advance(sweep: Sweep, later_steps: int) -> Tensor:
    """See `Backend.advance`."""
    graphs = _Recursion(sweep)
    graphs.totals(deque(maxlen=0))
    return graphs.edge


def row_bytes(sweep: Sweep) -> int:
    """See `Backend.row_bytes`."""
    return sweep.start.element_size() * len(sweep.scores) * sweep.start.shape[1]


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    """See `Backend.posteriors`."""
    graphs = _Recursion(sweep)
    alpha: list[Tensor] = []
    totals = graphs.totals(alpha)
    values = sweep.scores.new_zeros(sweep.scores.shape, dtype=torch.float64)
    counts = torch.zeros_like(graphs.src, dtype=torch.float64)
    for step, beta in graphs.sweep(forward=False):
        if step > 0:
            before = graphs.moved(alpha[step - 1], graphs.src, step - 1)
            share = graphs.ring.share(graphs.ring.times(before, beta.gather(1, graphs.dst)), totals)
            share = torch.where(step <= graphs.lengths, share, 0.0)
            counts += share
            values[:, step - 1].scatter_add_(1, graphs.label, share)
            values[:, step - 1].masked_fill_(totals.isnan() & (step <= graphs.lengths), math.nan)
    values = (values if sweep.direction else values.clamp(max=1)).to(sweep.scores.dtype)
    columns = sweep.lengths.new_zeros(len(values), 0)
    return Posteriors(totals.flatten(), values, columns, graphs.edge, counts)


def end_counts(sweep: Sweep, total: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Return how often paths start and end in each state, from `advance` and `Posteriors.beta`.

    That takes no sweep, so it serves every back end.
    """
    rows = _Rows(sweep)
    starting = rows.ring.times(rows.start, rows.leaked(beta, forward=False))
    ending = rows.ring.times(rows.leaked(alpha, forward=True), rows.final)
    return rows.ring.share(starting, total[:, None]), rows.ring.share(ending, total[:, None])


def best_path(sweep: Sweep, incoming: Incoming, budget: float) -> Path:
    """See `Backend.best_path`. torch's `argmax` takes the first of equals."""
    graphs = _Recursion(sweep)
    alpha: list[Tensor] = []
    totals = graphs.totals(alpha)
    size, steps, columns = sweep.scores.shape
    _, src, dst, label, _, weight = (part.expand(size, -1) for part in incoming)
    is_column = (label >= 0) & (label < columns)
    state = log.times(graphs.edge, graphs.final).argmax(1, keepdim=True)
    arcs = sweep.lengths.new_empty(size, steps)
    for step in reversed(range(steps)):
        scores = sweep.scores[:, step].gather(1, label * is_column).double()
        values = log.times(log.times(alpha[step].gather(1, src), weight), scores)
        arc = torch.where(is_column & (dst == state), values, ZERO).argmax(1, keepdim=True)
        is_taken = totals.isfinite() & (step < graphs.lengths)
        arcs[:, step : step + 1] = torch.where(is_taken, arc, -1)
        state = torch.where(is_taken, src.gather(1, arc), state)
    return Path(totals.flatten(), arcs, torch.where(totals.isfinite(), state, -1).flatten())
