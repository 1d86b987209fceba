"""The back end's sweeps: each allocates its results, and has them filled in a suitable format."""

import cmath
import functools
import math
from collections.abc import Sequence
from types import ModuleType

import numpy as np
import torch

from lattice.graphs.layouts.incoming import Incoming
from lattice.kernels.cpu.arrays import STORED_AS, Array, as_tensor, filled, on_huge_pages, packed
from lattice.kernels.cpu.formats import formats_for
from lattice.kernels.cpu.sweep import driver
from lattice.kernels.cpu.sweep.driver import Request
from lattice.kernels.interface import Backtrace, Posteriors, Sweep

_NO_COUNTS = np.zeros((0, 0))


def total(sweep: Sweep) -> torch.Tensor:
    """See `Backend.total`."""
    numbers = formats_for(sweep)[-1]
    request = _totals_only(sweep, numbers)
    _fill(sweep, request)
    return torch.from_numpy(request.total)


def alphas(sweep: Sweep) -> torch.Tensor:
    """See `Backend.alphas`."""
    numbers, (size, steps, _) = formats_for(sweep)[-1], sweep.scores.shape
    result = on_huge_pages((size, steps + 1, sweep.start.shape[1]), numbers.LOG)
    result.fill(-np.inf)
    _fill(sweep, _totals_only(sweep, numbers)._replace(alphas=result))
    return torch.from_numpy(result)


def advance(sweep: Sweep, later_steps: int) -> torch.Tensor:
    """See `Backend.advance`."""
    numbers = formats_for(sweep)[-1]
    edge = _no_paths(numbers, sweep.scores.shape[0], sweep.start.shape[1])
    _fill(sweep, _totals_only(sweep, numbers)._replace(edge=edge, later_steps=later_steps))
    return torch.from_numpy(edge)


def best_path(sweep: Sweep, incoming: Incoming, budget: float) -> Backtrace:
    """See `Backend.best_path`."""
    numbers, (size, steps, _) = formats_for(sweep)[-1], sweep.scores.shape
    request = _totals_only(sweep, numbers)
    arcs, first = (torch.from_numpy(np.full(shape, -1)) for shape in ((size, steps), size))
    path = Backtrace(torch.from_numpy(request.total), arcs, first)
    _fill(sweep, request._replace(path=(incoming, path)), budget)
    return path


def row_bytes(sweep: Sweep) -> int:
    """See `Backend.row_bytes`. That is for one thread, so results do not depend on their number."""
    numbers, (spacing, _) = formats_for(sweep)[0], driver.cone_of(sweep)
    is_across = driver.layout_for(sweep, sweep.scores.shape[0]) == "shared"
    return -(-driver.row_bytes(sweep, numbers, numbers.LANES if is_across else 1) // spacing)


def posteriors(sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    """See `Backend.posteriors`."""
    formats, (size, steps, _), dtype = formats_for(sweep), sweep.scores.shape, sweep.scores.dtype
    numbers, values = formats[-1], None if sweep.narrowed is None else sweep.narrowed.posteriors
    array = np.zeros((size, steps, width), STORED_AS[dtype]) if values is None else values.numpy()
    edge = _no_paths(numbers, size, sweep.start.shape[1]) if with_beta else _unwanted(numbers, 2)
    counts = np.zeros((size, sweep.graphs.tensors.arcs.num_slots)) if sweep.counts else _NO_COUNTS
    request = Request(
        total=_no_paths(numbers, size),
        alphas=_unwanted(numbers, 3),
        edge=edge,
        posteriors=array,
        counts=counts,
        width=width,
    )
    columns = _fill(sweep, request, budget, formats)
    for sequence, value in enumerate(request.total.tolist()):
        if cmath.isnan(value):
            request.posteriors[sequence, : max(int(sweep.lengths[sequence]), 0)] = math.nan
    columns = columns[:, : 0 if width == sweep.classes else width].repeat(size // len(columns), 0)
    beta = None
    if with_beta:  # A sequence without steps has no backward sweep: its beta is its final weights.
        has_steps = packed(sweep.lengths)[:, None] > 0
        beta = torch.from_numpy(np.where(has_steps, edge, packed(sweep.final)))
    return Posteriors(
        total=torch.from_numpy(request.total),
        values=as_tensor(array, dtype) if values is None else values,
        columns=torch.from_numpy(columns),
        beta=beta,
        counts=torch.from_numpy(counts) if sweep.counts else None,
    )


def columns_in_use(sweep: Sweep, width: int) -> Array:
    """Return [G, W]: the columns that the sweep reads, rising, and then -1."""
    variant = driver.variant_of(sweep, formats_for(sweep)[0], sweep.scores.shape[0])
    return driver.plan_of(sweep, variant, width).columns.used


def _fill(
    sweep: Sweep, request: Request, budget: float = math.inf, formats: Sequence[ModuleType] = ()
) -> Array:
    """Fill `request`, in the fastest format that is accurate for each sequence.

    A caller may pass the sweep's `formats`. Returns the columns of the posteriors, [G, W].
    """
    steps = sweep.scores.shape[1]  # For a batch's worth of numbers, Python is faster than NumPy.
    listed = [0 if each < 0 else min(each, steps) for each in sweep.lengths.tolist()]
    order = sorted(range(len(listed)), key=listed.__getitem__, reverse=True)
    lengths, sequences = np.array(listed, np.int64), np.array(order, np.int64)
    # A first try vouches only for totals and posteriors, and may lose the smallest alphas.
    for numbers in (formats or formats_for(sweep))[-1 if request.alphas.size else 0 :]:
        columns = driver.run(sweep, numbers, sequences, request, lengths=lengths, budget=budget)
        if numbers.EXACT:
            break
        sequences = sequences[~numbers.is_accurate(request.total, lengths)[sequences]]
        if not len(sequences):
            break
        for result, blank in (request.posteriors, 0.0), (request.edge, -np.inf):
            if result.size:
                result[sequences] = blank
    return columns


def _totals_only(sweep: Sweep, numbers: ModuleType) -> Request:
    return Request(
        total=_no_paths(numbers, sweep.scores.shape[0]),
        alphas=_unwanted(numbers, 3),
        edge=_unwanted(numbers, 2),
        posteriors=np.empty((0, 0, 0), np.float64 if sweep.scores.itemsize > 4 else np.float32),
        counts=_NO_COUNTS,
        width=sweep.narrowed.width
        if sweep.narrowed
        else min(sweep.classes, sweep.graphs.most_labels()),
    )


def _no_paths(numbers: ModuleType, *shape: int) -> Array:
    return filled(shape, -np.inf, numbers.LOG)


@functools.cache
def _unwanted(numbers: ModuleType, dimensions: int) -> Array:
    """Return an empty array of logs. It has a wanted one's type, so the same kernel takes both."""
    return np.empty((0,) * dimensions, numbers.LOG)
