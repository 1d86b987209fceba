"""Running a `Sweep`: its number format, its variant, its plan, its arguments and its threads."""

import functools
import math
from threading import get_ident
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy import ascontiguousarray as contiguous

from lattice._tensors import kept
from lattice.kernels.cpu import threads
from lattice.kernels.cpu.arrays import Array, flat, packed
from lattice.kernels.cpu.formats import formats_for, with_lanes
from lattice.kernels.cpu.plan import band
from lattice.kernels.cpu.plan.counts import most_slots, own_indices, reorder_counts
from lattice.kernels.cpu.plan.indices import frame_index, whole_frame_index
from lattice.kernels.cpu.plan.kept import kept_plan, sparse_plan
from lattice.kernels.cpu.plan.plan import Plan, directed_plan, plan_leak
from lattice.kernels.cpu.plan.slots import regroup
from lattice.kernels.cpu.sweep.task import (
    BackwardTask,
    Scores,
    Task,
    TraceTask,
    make_scratch,
    reused_scratch,
)
from lattice.kernels.cpu.sweep.variants import variant_for
from lattice.kernels.interface.sweeps import Sweep
from lattice.semirings import Selective

NEGLIGIBLE = 2.0**-64, 2.0**-100
"""The largest posterior that may be dropped, by whether results must be precise."""

_FEWEST_ACROSS = 3
"""With fewer sequences than this, gathering states is faster than leaving lanes empty."""

_WIDEST_CONE = 24
"""The trace back on a band keeps enough rows that a cone is about this many states wide."""

_CACHED_ROWS = 2**21
"""A band whose rows fit these bytes keeps them all. Storing them is then cheaper than a cone."""

_MANY = 64
"""No format has more lanes, so more sequences make no other variant."""

_SMALL_SCRATCH = 2**16
"""The states times steps of the largest sweep whose scratch is laid out only once."""

NO_INTEGERS, NO_COUNTS = np.zeros((0, 0), np.int64), np.zeros((0, 0))
NO_TRACE = TraceTask._make(
    [*[NO_INTEGERS] * 3, NO_COUNTS, NO_INTEGERS, 0, 0, NO_INTEGERS, NO_INTEGERS.ravel()]
)
_FIRST = np.zeros(1, np.int64)


class Request(NamedTuple):
    """What a caller wants of a sweep. An array that is not wanted is empty."""

    total: Array  # [B] of the format's type `LOG`
    alphas: Array  # [B, T + 1, S] likewise
    last_alpha: Array  # [B, S] likewise
    beta: Array  # [B, S] likewise, at step 0
    posteriors: Array  # [B, T, W] of the scores' type
    counts: Array  # [B, N] float64
    width: int  # W, which is enough columns for the labels of any one graph
    trace: TraceTask | None = None  # without its `rank_of`
    later_steps: int = 0


def fill(sweep: Sweep, request: Request, budget: float = math.inf) -> Array:
    """Fill `request`, in the fastest format that is accurate for each sequence.

    All threads together hold at most `budget` bytes of alpha, unless one alone needs more. Returns
    the columns of the posteriors, [G, W].
    """
    lengths, steps = contiguous(sweep.lengths.numpy()), sweep.scores.shape[1]
    sequences = _FIRST if len(lengths) == 1 else (~lengths).argsort(kind="stable")
    if lengths.item(sequences[0]) > steps or lengths.item(sequences[-1]) < 0:
        lengths = lengths.clip(0, steps)
    first_tries, exact = formats_for(sweep.semiring.kind)
    # A first try vouches only for totals and posteriors, and may lose the smallest alphas.
    for numbers in () if request.alphas.size else first_tries:
        if numbers.tries(sweep):
            columns = run(sweep, numbers, sequences, request, lengths, budget)
            sequences = sequences[~numbers.is_accurate(request.total, lengths)[sequences]]
            if not len(sequences):
                return columns
            for result, blank in zip(request[2:5], (-np.inf, -np.inf, 0.0), strict=True):
                if result.size:
                    result[sequences] = blank
    return run(sweep, exact, sequences, request, lengths, budget)


@functools.cache
def variant_of(numbers: ModuleType, layout: str, by_state: bool, sequences: int) -> ModuleType:
    """Return the variant that sweeps this many sequences in the format `numbers`."""
    layout = "sparse" if layout == "shared" and sequences < _FEWEST_ACROSS else layout
    return variant_for(with_lanes(numbers, numbers.lanes_for(layout, sequences)), layout, by_state)


def first_choice(sweep: Sweep) -> tuple[ModuleType, ModuleType]:
    """Return the number format that is tried first, and its variant."""
    first_tries, numbers = formats_for(sweep.semiring.kind)
    for each in first_tries[::-1]:
        numbers = each if each.tries(sweep) else numbers
    arcs, size = sweep.graphs.tensors.arcs, min(sweep.scores.shape[0], _MANY)
    return numbers, variant_of(numbers, arcs.name, arcs.by_state, size)


def row_bytes(sweep: Sweep, numbers: ModuleType, sequences: int) -> int:
    """Return the memory of one row of alpha, for this many sequences."""
    size: int = numbers.PARTS * np.dtype(numbers.DTYPE).itemsize
    return size * sweep.start.shape[1] * sequences


def cone_of(sweep: Sweep, budget: float = 0) -> tuple[int, int]:
    """Return the steps between kept rows of a band's alpha, and the size of a cone between them."""
    if 8 * (sweep.scores.shape[1] + 1) * sweep.start.shape[1] <= min(budget, _CACHED_ROWS):
        return 1, 0
    arcs: Any = sweep.graphs.tensors.arcs
    spread = max(arcs.offsets[-1], 0) - min(arcs.offsets[0], 0)
    steps = max(_WIDEST_CONE // max(spread, 2), 1)
    return steps, steps * (steps * spread + 1)


def run(
    sweep: Sweep,
    numbers: ModuleType,
    sequences: Array,
    request: Request,
    lengths: Array,
    budget: float,
) -> Array:
    """As `fill`, for `sequences` that are sorted longest first, and `lengths` [B] from 0 to T."""
    arcs = sweep.graphs.tensors.arcs
    posteriors = request.posteriors
    longest = lengths.item(sequences[0])
    variant = variant_of(numbers, arcs.name, arcs.by_state, min(len(sequences), _MANY))
    keep_every, cone_size = cone_of(sweep, budget) if request.trace and variant.BAND else (1, 0)
    alpha_rows = longest // keep_every + 1
    if not (posteriors.size or request.trace):
        keep_every, alpha_rows = 0, 2
    items = sequences.reshape(-1, 1)
    if variant.ACROSS:
        if alpha_rows * row_bytes(sweep, numbers, variant.LANES) > budget:
            # Room was made only for the fewest lanes of the first try.
            is_first = numbers is first_choice(sweep)[0]
            variant = variant_for(numbers, "shared" if is_first else "sparse", arcs.by_state)
        together = variant.LANES // variant.SPAN
        items = sequences.take(np.arange(-(-len(sequences) // together) * together), mode="clip")
        items = items.reshape(-1, together)
    plan = plan_of(sweep, variant, request.width)
    task = _task(sweep, variant, plan, request, items, lengths, keep_every)

    # A semiring has either best paths or posteriors. A caller who wants neither still gets an empty
    # task of that kind, so that all queries share one compiled kernel.
    backward_task = trace_task = None
    if isinstance(sweep.semiring, Selective):
        trace_task = request.trace or NO_TRACE
        if request.trace and not variant.BAND:
            trace_task = trace_task._replace(rank_of=_forward_ranks(plan))
    else:
        counts = np.zeros((len(items), most_slots(plan) * variant.LANES if sweep.counts else 0))
        (batch_stride, step_stride, _), unit = posteriors.strides, posteriors.itemsize
        strides, least = (batch_stride // unit, step_stride // unit), NEGLIGIBLE[sweep.precise]
        backward_task = BackwardTask(posteriors.ravel("K"), counts, *strides, least)

    lanes, plain, steps = variant.LANES, plan.arcs.plain, longest if posteriors.size else 0
    in_tiles = variant.TILES and not steps and task.scores.step_stride == 1
    row_size = plan.blocks * lanes + 2 * plan.margin
    table_size = (plan.columns.users.shape[1] + 2) * lanes
    is_small = (alpha_rows + 16) * max(row_size, table_size) <= _SMALL_SCRATCH
    if is_small:  # Sweeps of similar lengths share their scratch.
        alpha_rows, steps = alpha_rows | 15, steps and steps | 15
    sizes = variant, row_size, table_size, plan.columns.copies, len(plain or ()), alpha_rows
    sweeper = variant.sweeper[task.scores.flat.itemsize, plain is None]

    def work(counter: Array) -> None:
        scratch, _ = make_scratch(*sizes, cone_size, steps, in_tiles)
        sweeper(plan, task, backward_task, trace_task, scratch._replace(counter=counter))

    slots = len(plan.arcs.weight[0]) // (2 * len(plan.num_states)) * lanes // variant.SPAN
    operations = len(items) * longest * slots // 2
    if is_small and operations < threads.WORTH_SHARING:
        scratch, zeroed = reused_scratch(get_ident(), *sizes, cone_size, steps, in_tiles)
        for each in zeroed:
            each.fill(0)
        sweeper(plan, task, backward_task, trace_task, scratch)
    else:
        affordable = budget / (alpha_rows * row_bytes(sweep, numbers, items.shape[1]))
        threads.run(work, int(min(len(items), affordable)), operations)
    if request.counts.size:
        key = variant, "places", sweep.classes
        places = kept(
            sweep.graphs.arcs_cache,
            key,
            lambda: _regrouped(sweep, variant, plan, arcs.reweighted(own_indices)),
        )
        reorder_counts(plan, places, counts, items, variant.SPAN, request.counts)
    return plan.columns.used


def plan_of(sweep: Sweep, variant: ModuleType, width: int) -> Plan:
    """Return the variant's plan of the sweep's graphs, for `width` columns."""
    graphs, classes = sweep.graphs, sweep.classes
    plan: Any
    key, spares = (variant, classes, width), graphs.cache.get(band.SPARE)
    if not variant.BAND:
        plan = sparse_plan(graphs, variant, classes, width)
    elif spares is None:
        make = lambda: _empty_band(sweep, *key).filled(variant).plan  # noqa: E731
        plan = kept_plan(graphs, variant, key, make)
    elif (plan := graphs.arcs_cache.get(key)) is None:
        if key not in spares:
            spares.clear()
            spares[key] = _empty_band(sweep, *key)
        plan = graphs.arcs_cache[key] = spares[key].filled(variant).plan
    if graphs.leak is not None:
        make_leak = functools.partial(plan_leak, packed(graphs.leak), variant, plan)
        leak, support = kept(graphs.cache, (variant, "leak"), make_leak)
        plan = plan._replace(leak=leak, support=support)
    if sweep.direction is not None:
        plan = directed_plan(plan, variant, _regrouped(sweep, variant, plan, sweep.direction.arcs))
    return plan  # type: ignore[no-any-return]


def _empty_band(
    sweep: Sweep, variant: ModuleType, classes: int, width: int, arcs: Any = None
) -> band.BandPlan:
    (num_states, start, _, own), is_reused = sweep.graphs.tensors, band.SPARE in sweep.graphs.cache
    states = start.shape[1] if is_reused else min(start.shape[1], max(num_states.tolist()))
    return band.empty_plan(variant, num_states, arcs or own, states, classes, width)


def _regrouped(sweep: Sweep, variant: ModuleType, plan: Plan, arcs: Any) -> Array:
    """Return [slots * span]: the weights of `arcs`, in the plan's order."""
    if not variant.BAND:
        return regroup(arcs, variant.SPAN, sweep.classes).weight
    return (
        _empty_band(sweep, variant, sweep.classes, plan.columns.used.shape[1], arcs)
        .filled(variant)
        .logs
    )


def _task(
    sweep: Sweep,
    variant: ModuleType,
    plan: Plan,
    request: Request,
    items: Array,
    lengths: Array,
    keep_every: int,
) -> Task:
    scores, used, numbers = sweep.scores, plan.columns.used, variant.numbers
    (_, own_start, own_final, _), cache = sweep.graphs.tensors, sweep.graphs.cache
    if sweep.start is not own_start or sweep.final is not own_final:
        cache = {}
    if "ends" not in cache:
        cache["ends"] = packed(sweep.start), packed(sweep.final)
    start, final = cache["ends"]
    changes: tuple[Any, ...] = None, None, None
    if sweep.direction is not None:
        changes = flat(sweep.direction.scores), np.array(start.imag), np.array(final.imag)
        start, final = np.array(start.real), np.array(final.real)
    batch_stride, step_stride, class_stride = scores.stride()
    if sweep.narrowed is None and request.width < sweep.classes:
        in_frame = frame_index(used, variant.SPAN, class_stride)
    else:
        in_frame = whole_frame_index(len(used), scores.shape[2], variant.SPAN, class_stride)
    memory = scores.numpy(force=True).ravel() if scores.is_contiguous() else flat(scores)
    is_precise = sweep.precise and memory.itemsize > 4
    given = Scores(memory, batch_stride, step_stride, in_frame, is_precise)
    leak = sweep.semiring.leak, numbers.least_mass(sweep) if numbers.SHARES_A_SCALE else 0.0
    rest: Any = *changes, *leak, keep_every, request.later_steps, *request[:4]
    return Task(given, lengths, items, start, final, *rest)


def _forward_ranks(plan: Plan) -> Array:
    """Return `TraceTask.rank_of`. A rank without a state writes to the extra place at the end."""
    state = plan.state.reshape(2, len(plan.num_states), -1)[0]
    rank_of = np.zeros((len(state), state.shape[1] + 1), np.int64)
    np.put_along_axis(rank_of, state, np.arange(state.shape[1]), 1)
    return rank_of
