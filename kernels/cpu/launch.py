"""The sweeps of bands and of the sparse layout. Each allocates its results, and has them filled.

`Sweeps` says what they return.
"""

import cmath
import functools
import math
from typing import Any

import numpy as np
import torch

from lattice.graphs.layouts.layout import Incoming
from lattice.kernels.cpu import paths
from lattice.kernels.cpu.arrays import STORED_AS, Array, as_tensor, filled, on_huge_pages, packed
from lattice.kernels.cpu.formats import formats_for
from lattice.kernels.cpu.picks import logits
from lattice.kernels.cpu.sweep import driver
from lattice.kernels.cpu.sweep.driver import NO_COUNTS, Request
from lattice.kernels.interface.sweeps import Backtrace, Normalised, Posteriors, Sweep
from lattice.semirings import Selective


def total(sweep: Sweep) -> torch.Tensor:
    request = _totals_only(sweep)
    driver.fill(sweep, request)
    return torch.from_numpy(request.total)


def alphas(sweep: Sweep) -> torch.Tensor:
    request, (size, steps, _) = _totals_only(sweep), sweep.scores.shape
    result = on_huge_pages((size, steps + 1, sweep.start.shape[1]), request.total.dtype)
    result.fill(-np.inf)
    driver.fill(sweep, request._replace(alphas=result))
    return torch.from_numpy(result)


def advance(sweep: Sweep, later_steps: int) -> torch.Tensor:
    request = _totals_only(sweep)
    edge = filled((len(request.total), sweep.start.shape[1]), -np.inf, request.total.dtype)
    driver.fill(sweep, request._replace(last_alpha=edge, later_steps=later_steps))
    return torch.from_numpy(edge)


def best_path(sweep: Sweep, incoming: Incoming | None, budget: float) -> Backtrace:
    trace, fields = paths.make_trace(sweep, incoming)
    request = _totals_only(sweep, trace)
    driver.fill(sweep, request, budget)
    return paths.read_out(request.total, trace, fields)


def row_bytes(sweep: Sweep) -> int:
    """That is for one thread, so that results do not depend on their number."""
    numbers, variant = driver.first_choice(sweep)
    is_traced = variant.BAND and isinstance(sweep.semiring, Selective)
    size = driver.row_bytes(sweep, numbers, numbers.LANES if variant.ACROSS else 1)
    return -(-size // (driver.cone_of(sweep)[0] if is_traced else 1))


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    (size, steps, _), dtype = sweep.scores.shape, sweep.scores.dtype
    values = sweep.narrowed and sweep.narrowed.posteriors
    alphas, edge, _ = _unwanted(sweep.semiring.kind, dtype)
    array = np.zeros((size, steps, width), STORED_AS[dtype]) if values is None else values.numpy()
    totals, beta, last = np.empty(size, alphas.dtype), None, edge
    if with_beta:
        last, edge = filled((2, size, sweep.start.shape[1]), -np.inf, edge.dtype)
    counts = np.zeros((size, sweep.graphs.tensors.arcs.num_slots)) if sweep.counts else NO_COUNTS
    used = driver.fill(sweep, Request(totals, alphas, last, edge, array, counts, width), budget)
    if cmath.isnan(sum(totals.tolist())):
        for sequence in np.flatnonzero(np.isnan(totals)):
            array[sequence, : max(int(sweep.lengths[sequence]), 0)] = math.nan
    if with_beta:  # A sequence without steps has no backward sweep: its beta is its final weights.
        has_steps = packed(sweep.lengths)[:, None] > 0
        beta = torch.from_numpy(np.where(has_steps, edge, packed(sweep.final)))
    if values is None:
        values = torch.from_numpy(array) if steps else as_tensor(array, dtype)
    columns = (
        None if width == sweep.classes else torch.from_numpy(used.repeat(size // len(used), 0))
    )
    by_slot = torch.from_numpy(counts) if sweep.counts else None
    last_alpha = torch.from_numpy(last) if with_beta else None
    return Posteriors(torch.from_numpy(totals), values, columns, beta, by_slot, None, last_alpha)


def normalise(sweep: Sweep, width: int, reserve: bool) -> Normalised:
    columns = None
    if width < sweep.classes:
        columns = driver.plan_of(sweep, driver.first_choice(sweep)[1], width).columns.used
    return logits.normalise(sweep, columns, reserve)


def _totals_only(sweep: Sweep, trace: Any = None) -> Request:
    scores, narrowed = sweep.scores, sweep.narrowed
    alphas, edge, nothing = _unwanted(sweep.semiring.kind, scores.dtype)
    width = narrowed.width if narrowed else min(sweep.classes, sweep.graphs.most_labels)
    return Request(
        np.empty(scores.shape[0], edge.dtype), alphas, edge, edge, nothing, NO_COUNTS, width, trace
    )


@functools.cache
def _unwanted(semiring: Any, dtype: torch.dtype) -> tuple[Array, Array, Array]:
    """Return empty `alphas`, `beta` and `posteriors`, typed so that one kernel serves all."""
    log = formats_for(semiring)[1].LOG
    return np.empty((0, 0, 0), log), np.empty((0, 0), log), np.empty((0, 0, 0), STORED_AS[dtype])
