"""Running a `Sweep` in one number format: its variant, its plan, its arguments and its threads."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.incoming import Incoming
from lattice.kernels.cpu import threads
from lattice.kernels.cpu.arrays import Array, flat, packed
from lattice.kernels.cpu.formats import formats_for, with_lanes
from lattice.kernels.cpu.plan.counts import most_slots, reorder_counts
from lattice.kernels.cpu.plan.indices import frame_index, whole_frame_index
from lattice.kernels.cpu.plan.kept import plan_for
from lattice.kernels.cpu.plan.plan import Plan, directed_plan
from lattice.kernels.cpu.sweep.task import BackwardTask, Scores, Task, TraceTask, make_scratch
from lattice.kernels.cpu.sweep.variants import variant_for
from lattice.kernels.interface import Backtrace, Sweep
from lattice.semirings import Selective

_NEGLIGIBLE = {False: 2.0**-64, True: 2.0**-100}
"""The largest posterior that may be dropped, by whether results must be precise."""

_FEWEST_ACROSS = 3
"""With fewer sequences than this, gathering states is faster than leaving lanes empty."""

_WIDEST_CONE = 24
"""The trace back on a band keeps enough rows that a cone is about this many states wide."""

_CACHED_ROWS = 2**21
"""A chain whose rows fit these bytes keeps them all. Storing them is then cheaper than a cone."""

_NO_INTEGERS = np.zeros((0, 0), np.int64)
_NO_TRACE = TraceTask(
    first_arc=_NO_INTEGERS,
    src=_NO_INTEGERS,
    label=_NO_INTEGERS,
    weight=np.zeros((0, 0)),
    rank_of=_NO_INTEGERS,
    classes=0,
    class_stride=0,
    arcs=_NO_INTEGERS,
    first=_NO_INTEGERS.ravel(),
)


class Request(NamedTuple):
    """What a caller wants of a sweep. An array that is not wanted is empty."""

    total: Array  # [B] of the format's type `LOG`
    alphas: Array  # [B, T + 1, S] likewise
    edge: Array  # [B, S] likewise: beta at step 0 with posteriors, else alpha at the last step
    posteriors: Array  # [B, T, W] of the scores' type
    counts: Array  # [B, N] float64
    width: int  # W, which is enough columns for the labels of any one graph
    path: tuple[Incoming, Backtrace] | None = None
    later_steps: int = 0


def layout_for(sweep: Sweep, sequences: int) -> str:
    """Return the layout in which to sweep this many of the sequences."""
    layout = sweep.graphs.layout
    return "sparse" if layout == "shared" and sequences < _FEWEST_ACROSS else layout


def variant_of(
    sweep: Sweep, numbers: ModuleType, sequences: int, room: float = math.inf
) -> ModuleType:
    """Return the variant that sweeps this many of the sequences in the format `numbers`.

    If a row of alpha would take more than `room` bytes, it holds fewer sequences where it can.
    """
    layout = layout_for(sweep, sequences)
    lanes = numbers.lanes_for(layout, sequences)
    if layout == "shared" and row_bytes(sweep, numbers, lanes) > room:
        lanes = numbers.LANES
        if numbers.EXACT and len(formats_for(sweep)) > 1:  # Room was made only for the first try.
            layout = "sparse"
    return variant_for(with_lanes(numbers, lanes), layout, sweep.graphs.tensors.arcs.by_state)


def row_bytes(sweep: Sweep, numbers: ModuleType, sequences: int) -> int:
    """Return the memory of one row of alpha, for this many sequences."""
    size: int = numbers.PARTS * np.dtype(numbers.DTYPE).itemsize
    return size * sweep.start.shape[1] * sequences


def cone_of(sweep: Sweep, budget: float = 0) -> tuple[int, int]:
    """Return the steps from one kept row of alpha to the next, and the size of a cone between."""
    band = sweep.graphs.tensors.arcs
    if not (isinstance(sweep.semiring, Selective) and isinstance(band, Band)):
        return 1, 0
    spread = max(band.offsets[-1], 0) - min(band.offsets[0], 0)
    steps = max(_WIDEST_CONE // max(spread, 2), 1)
    all_rows = 8 * (sweep.scores.shape[1] + 1) * sweep.start.shape[1]
    if spread < 2 and all_rows <= min(budget, _CACHED_ROWS):
        steps = 1
    return steps, steps * (steps * spread + 1)


def run(
    sweep: Sweep,
    numbers: ModuleType,
    sequences: Array,
    request: Request,
    *,
    lengths: Array,
    budget: float,
) -> Array:
    """Fill `request` for `sequences`, which are sorted longest first, in the format `numbers`.

    `lengths` [B] are clipped to T. All threads together hold at most `budget` bytes of alpha,
    unless one alone needs more. Returns the columns of the posteriors, [G, W].
    """
    spacing, cone_size = cone_of(sweep, budget)
    keep_every = spacing if request.posteriors.size or request.path else 0
    longest = int(lengths[sequences[0]])
    alpha_rows = longest // spacing + 1 if keep_every else 2
    variant = variant_of(sweep, numbers, len(sequences), budget / alpha_rows)
    plan = plan_of(sweep, variant, request.width)
    items = sequences.reshape(-1, 1)
    if variant.ACROSS:
        spare = -len(sequences) % variant.LANES
        items = np.pad(sequences, (0, spare), "edge").reshape(-1, variant.LANES)
    task = _task(sweep, variant, plan, request, items=items, lengths=lengths, keep_every=keep_every)

    # A semiring has either best paths or posteriors. A caller who wants neither still gets an empty
    # task of that kind, so that all queries share one compiled kernel.
    backward_task = trace_task = None
    if isinstance(sweep.semiring, Selective):
        trace_task = _trace_task(sweep, plan, *request.path) if request.path else _NO_TRACE
    else:
        counts = np.zeros((len(items), most_slots(plan) * variant.LANES if sweep.counts else 0))
        posteriors = request.posteriors
        backward_task = BackwardTask(
            posteriors=posteriors.ravel("K"),
            counts=counts,
            batch_stride=posteriors.strides[0] // posteriors.itemsize,
            step_stride=posteriors.strides[1] // posteriors.itemsize,
            negligible=_NEGLIGIBLE[sweep.precise],
        )

    steps = longest if request.posteriors.size else 0
    in_tiles = variant.TILES and not steps and task.scores.step_stride == 1

    def work(counter: Array) -> None:
        scratch = make_scratch(plan, variant, alpha_rows, cone_size, steps, in_tiles, counter)
        variant.work_on_items(plan, task, backward_task, trace_task, scratch)

    arcs = len(plan.arcs.weight[0]) // (2 * len(plan.num_states)) * variant.LANES // variant.SPAN
    alpha_bytes = alpha_rows * row_bytes(sweep, numbers, items.shape[1])
    most_threads = int(min(len(items), budget / alpha_bytes))
    threads.run(work, most_threads, len(items) * longest * arcs // 2)
    if request.counts.size:
        reorder_counts(plan, sweep, counts, items=items, span=variant.SPAN, out=request.counts)
    return plan.columns.used


def plan_of(sweep: Sweep, variant: ModuleType, width: int) -> Plan:
    """Return the variant's plan of the sweep's graphs, for `width` columns."""
    graphs, classes, leaky = sweep.graphs, sweep.classes, sweep.semiring.leak > 0
    plan = plan_for(graphs, variant, classes=classes, width=width, leaky=leaky)
    if sweep.direction is None:
        return plan
    return directed_plan(plan, variant, sweep.direction.arcs, classes)


def _task(
    sweep: Sweep,
    variant: ModuleType,
    plan: Plan,
    request: Request,
    *,
    items: Array,
    lengths: Array,
    keep_every: int,
) -> Task:
    scores, start, final = sweep.scores, packed(sweep.start), packed(sweep.final)
    score_changes = start_changes = final_changes = None
    if sweep.direction is not None:
        score_changes = flat(sweep.direction.scores)
        start, start_changes = np.array(start.real), np.array(start.imag)
        final, final_changes = np.array(final.real), np.array(final.imag)
    batch_stride, step_stride, class_stride = scores.stride()
    used = plan.columns.used
    if sweep.narrowed is None and request.width < sweep.classes:
        in_frame = frame_index(used, variant.SPAN, class_stride)
    else:
        in_frame = whole_frame_index(len(used), scores.shape[2], variant.SPAN, class_stride)
    precise = sweep.precise and scores.itemsize > 4
    return Task(
        scores=Scores(flat(scores), batch_stride, step_stride, in_frame, precise),
        lengths=lengths,
        items=items,
        start=start,
        final=final,
        score_changes=score_changes,
        start_changes=start_changes,
        final_changes=final_changes,
        leak=float(sweep.semiring.leak),
        least_mass=variant.numbers.least_mass(sweep),
        keep_every=keep_every,
        later_steps=request.later_steps,
        total=request.total,
        alphas=request.alphas,
        edge=request.edge,
    )


def _trace_task(sweep: Sweep, plan: Plan, incoming: Incoming, path: Backtrace) -> TraceTask:
    rank_of = _NO_INTEGERS
    if not isinstance(sweep.graphs.tensors.arcs, Band):
        state = plan.state.reshape(2, len(plan.num_states), -1)[0]
        # A rank without a state has the state -1, which writes to the extra place at the end.
        rank_of = np.zeros((len(state), state.shape[1] + 1), np.int64)
        np.put_along_axis(rank_of, state, np.arange(state.shape[1]), 1)
    return TraceTask(
        first_arc=packed(incoming.first),
        src=packed(incoming.src),
        label=packed(incoming.label),
        weight=packed(incoming.weight),
        rank_of=rank_of,
        classes=sweep.scores.shape[2],
        class_stride=sweep.scores.stride(2),
        arcs=path.arcs.numpy(),
        first=path.first.numpy(),
    )
