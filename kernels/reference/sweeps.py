"""The one recursion, with nothing done for speed."""

import math
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from lattice.graphs.layouts.band import slots_in_order
from lattice.graphs.layouts.layout import Incoming
from lattice.kernels.interface.sweeps import Backtrace, Posteriors, Sweep
from lattice.kernels.reference.formats import format_for
from lattice.kernels.reference.formats.log import ZERO
from lattice.kernels.reference.logits import normalise as normalise


class _Rows:
    """What is done with rows [B, S] of alpha or beta, besides moving them along arcs."""

    def __init__(self, sweep: Sweep) -> None:
        self.numbers = format_for(sweep.semiring)
        size = len(sweep.scores)
        self.start, self.final = sweep.start.expand(size, -1), sweep.final.expand(size, -1)
        self.leak = None
        if sweep.graphs.leak is not None:
            self.leak = self.numbers.from_log((sweep.graphs.leak * sweep.semiring.leak).log(), None)

    def plus_all(self, row: Tensor) -> Tensor:
        """Return [B, 1]."""
        mass: Tensor = self.numbers.plus_by(row, torch.zeros_like(row, dtype=torch.int64), 1)
        return mass

    def leaked(self, row: Tensor, *, forward: bool) -> Tensor:
        """The leak is a set of arcs that consume no step: from every state, into `self.leak`."""
        if self.leak is None:
            return row
        source, target = (torch.zeros_like(row), self.leak)[:: 1 if forward else -1]
        added = self.numbers.times(self.plus_all(self.numbers.times(row, source)), target)
        both, states = torch.cat([row, added], 1), row.shape[1]
        state = torch.arange(2 * states, device=row.device).expand_as(both) % states
        result: Tensor = self.numbers.plus_by(both, state, states)
        return result


class _Recursion(_Rows):
    """B graphs of S states and A arcs, with their scores."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__(sweep)
        self.scores, self.direction = sweep.scores, sweep.direction
        size, self.steps, columns = sweep.scores.shape
        self.lengths = sweep.lengths.clamp(0, self.steps)[:, None]  # [B, 1]
        src, dst, label, weight = (
            part.expand(size, -1) for part in sweep.graphs.tensors.arc_list()
        )
        is_column = (label >= 0) & (label < columns)
        self.src, self.dst, self.label = src, dst, label * is_column  # [B, A]
        change = None if self.direction is None else self.direction.arcs.arc_list().weight
        self.weight = self.numbers.from_log(torch.where(is_column, weight, ZERO), change)

    def moved(self, row: Tensor, end: Tensor, step: int) -> Tensor:
        """Return [B, A]: `row` at each arc's `end`, times its weight and its score."""
        change = self.direction and self.direction.scores[:, step].gather(1, self.label)
        scores = self.numbers.from_log(self.scores[:, step].gather(1, self.label), change)
        result: Tensor = self.numbers.times(
            self.numbers.times(row.gather(1, end), self.weight), scores
        )
        return result

    def sweep(self, *, forward: bool) -> Iterator[tuple[int, Tensor]]:
        """Yield t with alpha[t], or with beta[t] from the last t down. Padding is `ZERO`.

        Afterwards `self.edge` is the row that each sequence's sweep ended on, before the leak.
        """
        src, dst = (self.src, self.dst) if forward else (self.dst, self.src)
        first = self.start if forward else self.final
        first_step, last_step = (0 * self.lengths, self.lengths)[:: 1 if forward else -1]
        row = self.edge = torch.full_like(first, ZERO)
        for step in range(self.steps + 1) if forward else range(self.steps, -1, -1):
            arc_step = step - 1 if forward else step
            if 0 <= arc_step < self.steps:
                row = self.numbers.plus_by(self.moved(row, src, arc_step), dst, first.shape[1])
            row = torch.where(first_step == step, first, row)
            row = torch.where(step > self.lengths, ZERO, row)
            self.edge = torch.where(last_step == step, row, self.edge)
            row = self.leaked(row, forward=forward)
            yield step, row

    def totals(self, kept: list[Tensor] | deque[Tensor]) -> Tensor:
        """Sweep forward, append each alpha to `kept`, and return [B, 1]."""
        kept.extend(alpha for _, alpha in self.sweep(forward=True))
        return self.plus_all(self.numbers.times(self.leaked(self.edge, forward=True), self.final))


def total(sweep: Sweep) -> Tensor:
    return _Recursion(sweep).totals(deque(maxlen=0)).flatten()


def alphas(sweep: Sweep) -> Tensor:
    return torch.stack([alpha for _, alpha in _Recursion(sweep).sweep(forward=True)], dim=1)


def betas(sweep: Sweep) -> Tensor:
    """Return [B, T + 1, S], with each step's leak, and `-inf` in padding."""
    rows = [beta for _, beta in _Recursion(sweep).sweep(forward=False)]
    beta, states = torch.stack(rows[::-1], dim=1), sweep.graphs.tensors.num_states[:, None, None]
    return beta.masked_fill_(torch.arange(beta.shape[2], device=beta.device) >= states, ZERO)


def advance(sweep: Sweep, later_steps: int) -> Tensor:
    recursion = _Recursion(sweep)
    recursion.totals(deque(maxlen=0))
    return recursion.edge


def row_bytes(sweep: Sweep) -> int:
    return sweep.start.element_size() * len(sweep.scores) * sweep.start.shape[1]


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    recursion = _Recursion(sweep)
    alpha: list[Tensor] = []
    totals = recursion.totals(alpha)
    values = sweep.scores.new_zeros(sweep.scores.shape, dtype=torch.float64)
    counts = torch.zeros_like(recursion.src, dtype=torch.float64)
    for step, beta in recursion.sweep(forward=False):
        if step > 0:
            before = recursion.moved(alpha[step - 1], recursion.src, step - 1)
            share = recursion.numbers.share(
                recursion.numbers.times(before, beta.gather(1, recursion.dst)), totals
            )
            share = torch.where(step <= recursion.lengths, share, 0.0)
            counts += share
            values[:, step - 1].scatter_add_(1, recursion.label, share)
            values[:, step - 1].masked_fill_(totals.isnan() & (step <= recursion.lengths), math.nan)
    values = (values if sweep.direction else values.clamp(max=1)).to(sweep.scores.dtype)
    return Posteriors(totals.flatten(), values, None, recursion.edge, counts)


def end_counts(sweep: Sweep, total: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Return how often paths start and end in each state, from `advance` and `Posteriors.beta`.

    That takes no sweep, so it serves every back end.
    """
    rows = _Rows(sweep)
    starting = rows.numbers.times(rows.start, rows.leaked(beta, forward=False))
    ending = rows.numbers.times(rows.leaked(alpha, forward=True), rows.final)
    return rows.numbers.share(starting, total[:, None]), rows.numbers.share(ending, total[:, None])


def best_path(sweep: Sweep, incoming: Incoming | None, budget: float) -> Backtrace:
    """See `Sweeps.best_path`. torch's `argmax` takes the first of equals."""
    recursion = _Recursion(sweep)
    alpha: list[Tensor] = []
    totals = recursion.totals(alpha)
    size, steps, columns = sweep.scores.shape
    incoming = incoming or slots_in_order(sweep.graphs.tensors)
    arcs_in = incoming.src, incoming.dst, incoming.label, incoming.weight
    src, dst, label, weight = (part.expand(size, -1) for part in arcs_in)
    times, key = recursion.numbers.times, recursion.numbers.key
    is_column = (label >= 0) & (label < columns)
    state = key(times(recursion.edge, recursion.final)).argmax(1, keepdim=True)
    arcs = sweep.lengths.new_empty(size, steps)
    for step in reversed(range(steps)):
        scores = sweep.scores[:, step].gather(1, label * is_column).double()
        values = key(times(times(alpha[step].gather(1, src), weight), scores))
        arc = torch.where(is_column & (dst == state), values, ZERO).argmax(1, keepdim=True)
        is_taken = totals.isfinite() & (step < recursion.lengths)
        arcs[:, step : step + 1] = torch.where(is_taken, arc, -1)
        state = torch.where(is_taken, src.gather(1, arc), state)
    return read_path(
        incoming, totals.flatten(), torch.where(totals.isfinite(), state, -1).flatten(), arcs
    )


def read_path(incoming: Incoming, totals: Tensor, first: Tensor, taken: Tensor) -> Backtrace:
    """Return the paths that have `taken` [B, T] arcs of `incoming`, where -1 is none."""
    (graphs, arcs), missing = incoming.label.shape, taken >> 63  # -1 has all bits set.
    begins = torch.arange(graphs, device=taken.device)[:, None]
    place = taken.clamp(min=0).add_(begins, alpha=arcs).flatten()
    labels, states, numbers = (
        part.flatten().index_select(0, place).view(taken.shape).bitwise_or_(missing)
        for part in (incoming.label, incoming.dst, incoming.number)
    )
    return Backtrace(totals, first, labels, states, numbers)
