"""Choosing a variant of the sweep, and giving it its memory and its threads."""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.incoming import Incoming
from lattice.kernels.cpu import (
    dual,
    extras,
    frames,
    plain,
    pull,
    rows,
    scaled,
    split,
    sweep,
    tangents,
    threads,
    trace,
    tropical,
)
from lattice.kernels.cpu.arrays import Array, aligned, flat, packed, zeros
from lattice.kernels.cpu.indices import frame_index
from lattice.kernels.cpu.jit import specialise
from lattice.kernels.cpu.plan import NO_VALUES, Plan, make_plan
from lattice.kernels.interface import Backtrace, Posteriors, Sweep
from lattice.semirings import Selective

_NEGLIGIBLE = {False: 2.0**-64, True: 2.0**-100}
"""A posterior, by whether results are precise."""

_FEWEST_ACROSS = 3
"""With fewer sequences than this, gathering states is faster than leaving lanes empty."""

_SCALED_DRIFT = 3e-8
"""The error a step, if float32 rounds the same way at every step, as with constant scores."""

_NARROW = specialise([scaled], "scaled8", LANES=8)
"""`scaled`, for a batch that would leave half its lanes empty."""

_NO_ALPHAS, _NO_EDGE = np.zeros((0, 0, 0)), np.zeros((0, 0))


class _Results(NamedTuple):
    """What a sweep fills. An array that is not wanted is empty. Logs are of `job.start`'s type."""

    total: Array  # [B]
    posteriors: Array  # [B, T, W]
    alphas: Array  # [B, T + 1, S]
    edge: Array  # [B, S]
    counts: Array = _NO_EDGE  # [B, N]
    path: tuple[Incoming, Backtrace] | None = None
    later_steps: int = 0


def total(job: Sweep) -> torch.Tensor:
    """See `Backend.total`."""
    return torch.from_numpy(_forward_only(job).total)


def alphas(job: Sweep) -> torch.Tensor:
    """See `Backend.alphas`."""
    size, steps, _ = job.scores.shape
    result = np.full((size, steps + 1, job.start.shape[1]), -np.inf)
    return torch.from_numpy(_forward_only(job, alphas=result).alphas)


def advance(job: Sweep, later_steps: int) -> torch.Tensor:
    """See `Backend.advance`."""
    edge = _no_paths(job, len(job.scores), job.start.shape[1])
    return torch.from_numpy(_forward_only(job, edge=edge, later_steps=later_steps).edge)


def best_path(job: Sweep, incoming: Incoming, budget: float) -> Backtrace:
    """See `Backend.best_path`."""
    size, steps, _ = job.scores.shape
    arcs, first = (torch.from_numpy(np.full(shape, -1)) for shape in ((size, steps), size))
    path = Backtrace(torch.from_numpy(np.empty(size)), arcs, first)
    _forward_only(job, budget, total=path.total.numpy(), path=(incoming, path))
    return path


def row_bytes(job: Sweep) -> int:
    """See `Backend.row_bytes`. That is for one thread, so results do not depend on their number."""
    is_across = job.graphs.layout == "shared" and len(job.scores) >= _FEWEST_ACROSS
    parts: int = _exact_format(job).PARTS
    row: int = 8 * parts * job.start.shape[1] * (split.LANES if is_across else 1)
    return -(-row // extras.cone_of(job)[0])


def posteriors(job: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
    """See `Backend.posteriors`."""
    size, steps, classes = job.scores.shape
    values = zeros((size, steps, width), job.scores.dtype)
    edge = _no_paths(job, size, job.start.shape[1]) if with_beta else _NO_EDGE
    counts = np.zeros((size, job.graphs.tensors.arcs.num_slots)) if job.counts else _NO_EDGE
    results = _Results(_no_paths(job, size), values.numpy(), _NO_ALPHAS, edge, counts)
    columns = _sweep(job, width, budget, results)
    for member in np.isnan(results.total).nonzero()[0]:
        results.posteriors[member, : max(int(job.lengths[member]), 0)] = math.nan
    columns = columns[:, : 0 if width == classes else width].repeat(size // len(columns), 0)
    beta = None
    if with_beta:
        beta = torch.from_numpy(np.where(packed(job.lengths)[:, None] > 0, edge, packed(job.final)))
    totals, counted = torch.from_numpy(results.total), None
    if job.counts:
        counted = torch.from_numpy(counts)
    return Posteriors(totals, values, torch.from_numpy(columns), beta, counted)


def _no_paths(job: Sweep, *shape: int) -> Array:
    return np.full(shape, -np.inf, np.float64 if job.direction is None else np.complex128)


def _exact_format(job: Sweep) -> ModuleType:
    return (
        tropical
        if isinstance(job.semiring, Selective)
        else split
        if job.direction is None
        else dual
    )


def _forward_only(job: Sweep, budget: float = math.inf, **wanted: Any) -> _Results:
    no_posteriors = np.zeros((0, 0, 0), np.float64 if job.scores.itemsize > 4 else np.float32)
    results = _Results(_no_paths(job, len(job.scores)), no_posteriors, _NO_ALPHAS, _NO_EDGE)
    results = results._replace(**wanted)
    _sweep(job, min(job.scores.shape[2], job.graphs.most_labels()), budget, results)
    return results


def _sweep(job: Sweep, width: int, budget: float, results: _Results) -> Array:
    """Fill `results`, in the fastest format that is accurate. Returns the columns, [G, W]."""
    lengths = np.minimum(np.maximum(packed(job.lengths), 0), job.scores.shape[1])
    members = (-lengths).argsort(kind="stable")
    least_mass = 0.0 if results.alphas.size else _least_safe_mass(job)
    if least_mass:
        columns = _run(job, scaled, members, lengths, least_mass, width, budget, results)
        tolerance = np.maximum(1e-5, 1e-6 * np.abs(results.total))
        is_accurate = np.isfinite(results.total) & (lengths * _SCALED_DRIFT <= tolerance)
        members = members[~is_accurate[members]]
        for result, blank in (results.posteriors, 0.0), (results.edge, -np.inf):
            if result.size:
                result[members] = blank
    if len(members):
        columns = _run(job, _exact_format(job), members, lengths, 0.0, width, budget, results)
    return columns


def _least_safe_mass(job: Sweep) -> float:
    """Return the smallest mass of a row that `scaled.py` can trust, or 0 if it cannot be used."""
    if (
        not job.semiring.leak
        or job.precise
        or job.counts
        or job.direction
        or job.graphs.layout != "shared"
    ):
        return 0.0
    floor = min(job.semiring.leak, 1.0) * job.graphs.remember(
        "least leak", lambda: _least_leak(job.graphs)
    )
    return 1e-27 / floor if floor > 1e-21 else 0.0


def _least_leak(graphs: CompiledBatch) -> float:
    """Return the least leak into any state that can hold mass, or 0 if a weight is extreme."""
    src, dst, _, weight = (packed(part[0]) for part in graphs.arc_list())
    leak = packed(graphs.leak()[0])
    holds_mass = (leak > 0) | (packed(graphs.tensors.start[0]) > -np.inf)
    holds_mass[dst[holds_mass[src] & (weight > -np.inf)]] = True
    is_tame = holds_mass.any() and weight.max(initial=0) < 5
    return float(leak[holds_mass].min()) if is_tame else 0.0


@functools.cache
def _variant(numbers: ModuleType, layout: str) -> ModuleType:
    return specialise(
        [pull, plain, rows, frames, tangents, trace, sweep],
        f"{numbers.__name__.rpartition('.')[2]}_{layout}",
        numbers=numbers,
        BAND=layout == "band",
        ACROSS=layout == "shared",
        TROPICAL=numbers is tropical,
        DUAL=numbers is dual,
        CAN_COUNT=numbers in (split, dual),
        HAS_PLAIN=numbers in (split, dual) and layout != "band",
        LANES=numbers.LANES,
        SPAN=1 if layout == "shared" else numbers.LANES,
    )


def _run(
    job: Sweep,
    numbers: ModuleType,
    members: Array,
    lengths: Array,
    least_mass: float,
    width: int,
    budget: float,
    results: _Results,
) -> Array:
    """Sweep the sequences `members`, longest first, in the format `numbers`."""
    scores, graphs = job.scores, job.graphs
    layout = graphs.layout
    layout = "sparse" if layout == "shared" and len(members) < _FEWEST_ACROSS else layout
    if numbers is scaled and layout == "shared" and len(members) <= _NARROW.LANES:
        numbers = _NARROW
    variant = _variant(numbers, layout)
    key = scores.shape[2], width, job.semiring.leak > 0
    plan = graphs.remember((numbers, layout, key), lambda: make_plan(graphs, *key, variant))
    items = members[:, None].copy()
    if variant.ACROSS:
        items = np.pad(members, (0, -len(members) % variant.LANES), "edge").reshape(
            -1, variant.LANES
        )
    if job.direction is not None:
        plan = extras.directed_plan(plan, job, variant.SPAN)
    ends = packed(job.start), packed(job.final), results.total, results.edge
    logs, derivatives = (ends, None) if job.direction is None else extras.apart(job, ends)
    spacing, cone = extras.cone_of(job)
    task = sweep.Job(
        scores=flat(scores),
        batch_stride=scores.stride(0),
        step_stride=scores.stride(1),
        in_frame=frame_index(plan.columns.used, variant.SPAN, scores.stride(2)),
        lengths=lengths,
        members=items,
        start=logs[0],
        final=logs[1],
        leak=float(job.semiring.leak),
        least_mass=least_mass,
        precise=job.precise,
        negligible=_NEGLIGIBLE[job.precise],
        steps=scores.shape[1],
        keep_every=spacing if results.posteriors.size or results.path else 0,
        later_steps=results.later_steps,
        total=logs[2],
        posteriors=results.posteriors.reshape(-1),
        alphas=results.alphas,
        edge=logs[3],
        counts=np.zeros((len(items), extras.most_slots(plan) * variant.LANES if job.counts else 0)),
        tangents=derivatives,
        trace=extras.trace_of(plan, job, results.path)
        if isinstance(job.semiring, Selective)
        else None,
    )
    longest = int(lengths[members[0]])
    kept = longest // spacing + 1 if task.keep_every else 2

    def work(counter: Array) -> None:
        variant.run(plan, task, _scratch(plan, variant, kept, cone), counter)

    arcs = len(plan.arcs.weight[0]) // (2 * len(plan.num_states)) * variant.LANES // variant.SPAN
    most_threads = int(min(len(items), budget / (row_bytes(job) * kept * spacing)))
    threads.run(work, most_threads, len(items) * longest * arcs // 2)
    if derivatives is not None:
        results.total.real, results.total.imag = task.total, derivatives.total
        results.edge.real = task.edge
        if results.edge.size:
            results.edge.imag = derivatives.edge
    if results.counts.size:
        extras.counts_by_slot(plan, job, task.counts, items, variant.SPAN, results.counts)
    return plan.columns.used


def _scratch(plan: Plan, variant: ModuleType, kept: int, cone: int) -> sweep.Scratch:
    lanes, parts, dtype = variant.LANES, variant.numbers.PARTS, variant.numbers.DTYPE
    row_size = plan.blocks * lanes + 2 * plan.margin
    in_pairs = variant.numbers.IN_PAIRS and not variant.ACROSS
    row_arrays = 1 if in_pairs and not variant.BAND else parts
    rows = aligned(row_arrays, (sweep.FIXED_ROWS + kept) * row_size * parts // row_arrays, dtype)
    size = (plan.columns.users.shape[1] + 2) * lanes
    (frame,) = aligned(1, (parts + 1) * size, dtype)
    frame.fill(0)
    table = tuple(frame[size:].reshape(1 if in_pairs else parts, -1))
    raw, frames = np.empty(max(row_size, cone) + 2 * lanes), np.zeros(lanes, np.int64)
    lengths, log_scale = raw[-2 * lanes :].reshape(2, lanes)
    flat_row = NO_VALUES
    if len(plan.arcs.plain[0]):
        flat_row = aligned(2, row_size, np.float64)
        for part in flat_row:
            part.fill(0)
    return sweep.Scratch(
        rows, row_size, flat_row, table, frame[:size], raw, frames, lengths, log_scale
    )
