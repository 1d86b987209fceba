"""Posteriors in bounded memory, by keeping a few rows of alpha and recomputing the rest."""

import contextlib
import math
import threading
from collections.abc import Iterator

import torch

from lattice.engine.arguments import number
from lattice.kernels.interface import Backend, Posteriors, Sweep

_CPU_BUDGET, _GPU_BUDGET = 2**29, 2**32

_budget = threading.local()


@contextlib.contextmanager
def memory_budget(bytes: float) -> Iterator[None]:  # noqa: A002
    """Bound the alpha that this thread's calls store. By default: 512 MiB, or 4 GiB on a GPU.

    A call that would need more sweeps forward twice, and stores about 2 * sqrt(T) rows of alpha
    instead of T. That is the least it can store, whatever the budget.

    >>> import lattice, torch
    >>> graph = lattice.Graph.from_arcs([(0, 0, 0)], final=0)
    >>> with lattice.memory_budget(10_000):
    ...     lattice.posteriors(torch.zeros(1, 5000, 1), graph).sum()
    tensor(5000.)
    """
    before = getattr(_budget, "bytes", None)
    _budget.bytes = number(bytes, "bytes", least=0, finite=False)
    try:
        yield
    finally:
        _budget.bytes = before


def posteriors_within_budget(backend: Backend, job: Sweep, width: int) -> Posteriors:
    """Return what `backend.posteriors` does."""
    size, steps, _ = job.scores.shape
    budget = getattr(_budget, "bytes", None)
    if budget is None:
        budget = _GPU_BUDGET if job.scores.is_cuda else _CPU_BUDGET
    if backend.row_bytes(job) * (steps + 1) <= budget or steps < 4:
        return backend.posteriors(job, width, budget, False)

    # A piece is a sweep of its own, from the alpha before it to the beta after it. A sequence
    # that has ended takes no steps in it, and so passes both on unchanged.
    span, lengths = math.isqrt(steps - 1) + 1, job.lengths.clamp(0, steps)

    def piece(begin: int, start: torch.Tensor, final: torch.Tensor) -> Sweep:
        scores = job.scores[:, begin : begin + span]
        return job._replace(scores=scores, lengths=lengths - begin, start=start, final=final)

    begins, starts = range(0, steps, span), [job.start]
    anywhere = torch.zeros_like(job.start[:1])
    for begin in begins[:-1]:
        starts.append(backend.advance(piece(begin, starts[-1], anywhere)))
    last = found = backend.posteriors(
        piece(begins[-1], starts.pop(), job.final), width, budget, True
    )
    values = last.values.new_empty(size, steps, width)
    values[:, begins[-1] :] = last.values
    is_spoiled = last.total.isnan()[:, None] & (
        torch.arange(steps, device=values.device) < lengths[:, None]
    )
    lengths = lengths * last.total.isfinite()
    for begin in reversed(begins[:-1]):
        assert found.beta is not None
        found = backend.posteriors(piece(begin, starts.pop(), found.beta), width, budget, True)
        values[:, begin : begin + span] = found.values.nan_to_num(0)
    return last._replace(values=values.masked_fill_(is_spoiled[:, :, None], math.nan), beta=None)
