"""Posteriors and best paths in bounded memory: a few rows of alpha are kept, the rest redone."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch

from lattice._checks import number
from lattice.graphs.layouts.layout import Incoming
from lattice.kernels.interface.sweeps import Backtrace, Posteriors, Sweep, Sweeps

CPU_BUDGET, GPU_BUDGET = 2**29, 2**32

_LONG_PIECE = 128
"""Converting a piece's ends costs several steps, so it has this many if half the budget allows."""


class _Budget(threading.local):
    def __init__(self) -> None:
        self.bytes: int | None = None


chosen_budget = _Budget()


@contextlib.contextmanager
def memory_budget(bytes: float) -> Iterator[None]:  # noqa: A002
    """Bound the alpha that this thread's calls store. By default: 512 MiB, or 4 GiB on a GPU.

    A call that would need more sweeps forward twice, and stores about 2 * sqrt(T) rows of alpha
    instead of T, or up to 128 where they fit. The former is the least it can store, whatever the
    budget. A best path can sweep three times, and store 3 * cbrt(T) rows. A backward pass keeps to
    its forward pass's budget.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0)], final=0)
    >>> with lattice.memory_budget(10_000):
    ...     lattice.posteriors(torch.zeros(1, 5000, 1), graph).sum()
    tensor(5000.)
    """
    before = chosen_budget.bytes
    chosen_budget.bytes = int(min(number(bytes, "bytes", least=0, finite=False), 2**62))
    try:
        yield
    finally:
        chosen_budget.bytes = before


def _piece(sweep: Sweep, begin: int, span: int, **changes: Any) -> Sweep:
    """Return `span` steps from `begin` on as a sweep of their own.

    `changes` sets its `start` to the alpha before those steps, and its `final` to the beta after
    them. A sequence that has already ended takes no step in it, and so passes both on unchanged.
    """
    steps, direction = slice(begin, begin + span), sweep.direction
    if direction is not None:
        direction = direction._replace(scores=direction.scores[:, steps])
    if sweep.narrowed is not None:
        changes["narrowed"] = sweep.narrowed._replace(posteriors=None)
    sweep = sweep._replace(**changes, all_steps=sweep.all_steps or sweep.scores.shape[1])
    return sweep._replace(
        scores=sweep.scores[:, steps], lengths=sweep.lengths - begin, direction=direction
    )


def _checkpoints(sweeps: Sweeps, sweep: Sweep, span: int) -> list[tuple[int, torch.Tensor]]:
    """Return where each piece begins, with its alpha."""
    steps, found = sweep.scores.shape[1], [(0, sweep.start)]
    for begin in range(span, steps, span):
        piece = _piece(sweep, begin - span, span, start=found[-1][1])
        found.append((begin, sweeps.advance(piece, steps - begin)))
    return found


def posteriors_within_budget(sweeps: Sweeps, sweep: Sweep, width: int, budget: int) -> Posteriors:
    """Return what `sweeps.posteriors` does, with beta if arcs are counted."""
    size, steps, _ = sweep.scores.shape
    if sweeps.row_bytes(sweep) * (steps + 1) <= budget or steps < 4:
        return sweeps.posteriors(sweep, width, budget, sweep.counts)

    affordable = int(min(budget / (2 * sweeps.row_bytes(sweep)), _LONG_PIECE))
    span, lengths = max(math.isqrt(steps - 1) + 1, affordable), sweep.lengths.clamp(0, steps)
    sweep = sweep._replace(lengths=lengths)
    starts = _checkpoints(sweeps, sweep, span)
    begin, start = starts.pop()
    last = found = sweeps.posteriors(_piece(sweep, begin, span, start=start), width, budget, True)
    # Rounding adds up over all the pieces, which only a total near 0 cannot bear.
    may_round = sweep.semiring.leak > 0 and not sweep.precise and last.total.is_cpu
    if may_round and (last.total.abs() < lengths / 10).any():
        return posteriors_within_budget(sweeps, sweep._replace(precise=True), width, budget)
    values, counts = None if sweep.narrowed is None else sweep.narrowed.posteriors, last.counts
    if values is None:
        values = last.values.new_empty(size, steps, width)
    values[:, begin:] = last.values
    is_real = torch.arange(steps, device=values.device) < lengths[:, None]
    sweep = sweep._replace(lengths=lengths * last.total.isfinite())
    while starts:
        begin, start = starts.pop()
        piece = _piece(sweep, begin, span, start=start, final=found.beta)
        found = sweeps.posteriors(piece, width, budget, True)
        values[:, begin : begin + span] = found.values.nan_to_num(0)
        if counts is not None and found.counts is not None:
            counts += found.counts
    values.masked_fill_((last.total.isnan()[:, None] & is_real)[:, :, None], math.nan)
    return last._replace(values=values, beta=found.beta, counts=counts, all_counts=None)


def pieces_from_the_end(sweeps: Sweeps, sweep: Sweep, budget: int) -> Iterator[tuple[int, Sweep]]:
    """Yield pieces whose `alphas` fit the budget, each after its first step, from the last on."""
    size, steps, _ = sweep.scores.shape
    sweep = sweep._replace(lengths=sweep.lengths.clamp(0, steps))
    # A back end may hold its own rows beside the logs that it returns.
    rows = budget / (sweeps.row_bytes(sweep) + 8 * size * sweep.start.shape[1])
    if steps + 1 <= rows or steps < 4:
        yield 0, sweep
        return
    span = max(math.isqrt(steps - 1) + 1, int(rows) // 2)
    starts = _checkpoints(sweeps, sweep, span)
    while starts:
        begin, start = starts.pop()
        piece = _piece(sweep, begin, span, start=start)
        yield begin, piece._replace(lengths=piece.lengths.clamp(0, piece.scores.shape[1]))


def best_path_within_budget(
    sweeps: Sweeps, sweep: Sweep, incoming: Incoming | None, budget: int
) -> Backtrace:
    """Return what `sweeps.best_path` does. A piece that is still too long is cut up again."""
    (size, steps, _), states = sweep.scores.shape, sweep.start.shape[1]
    if sweeps.row_bytes(sweep) * (steps + 1) <= budget:
        return sweeps.best_path(sweep, incoming, budget)

    # The checkpoints of two levels and the rows of one piece are alive at once.
    share = budget / 4
    most_pieces = max(share / (8 * size * states), steps ** (1 / 3), 2)
    most_steps = max(share / sweeps.row_bytes(sweep) - 1, steps ** (1 / 3), 2)
    state = torch.arange(states, device=sweep.scores.device)

    def trace(part: Sweep) -> Backtrace:
        length = part.scores.shape[1]
        if length <= most_steps:
            return sweeps.best_path(part, incoming, share)
        span = -(-length // int(min(most_pieces, length // int(most_steps) + 1)))
        starts, paths, final = _checkpoints(sweeps, part, span), [], part.final
        while starts:
            begin, start = starts.pop()
            paths.append(trace(_piece(part, begin, span, start=start, final=final)))
            final = (state == paths[-1].first[:, None]).double().log()
        by_step = zip(*(each[2:] for each in reversed(paths)), strict=True)
        return Backtrace(paths[0].total, paths[-1].first, *(torch.cat(each, 1) for each in by_step))

    return trace(sweep._replace(lengths=sweep.lengths.clamp(0, steps)))
