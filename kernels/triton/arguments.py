"""A sweep as the kernels take it.

Kernels are launched by keyword, and each function here names one group of arguments. An array with
the first axis G holds one graph for each sequence, or one for all. Its `_stride` leads from one
sequence's graph to the next, and so is 0 for a single graph.
"""

from functools import partial

import torch

from lattice._tensors import captured, constant, current_stream, kept_on
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.layout import Layout
from lattice.graphs.layouts.sparse import Slices, Sparse
from lattice.kernels.interface.sweeps import Sweep
from lattice.kernels.triton import convert, grouped_arcs
from lattice.kernels.triton.buffers import Wanted
from lattice.kernels.triton.formats import Format
from lattice.kernels.triton.jit import Arguments


def batch(sweep: Sweep) -> Arguments:
    """Return the scores and the sizes, which every kernel of a sweep begins with."""
    scores, num_states = sweep.scores, sweep.graphs.tensors.num_states
    (_, steps, classes), (batch_stride, step_stride, class_stride) = scores.shape, scores.stride()
    return {
        "scores": scores,
        "batch_stride": batch_stride,
        "step_stride": step_stride,
        "class_stride": class_stride,
        "lengths": sweep.lengths.contiguous(),
        "steps": steps,
        "classes": classes,
        "num_states": num_states,
        "num_states_stride": num_states.stride(0) if num_states.numel() > 1 else 0,
        "states": sweep.start.shape[1],
    }


def for_sweep(sweep: Sweep, wanted: Wanted, totals: torch.Tensor) -> Arguments:
    """Return what `band_sweep` and `tiled_sweep` both take."""
    given = batch(sweep)
    given["start"], given["start_stride"] = by_graph(sweep.start)
    given["final"], given["final_stride"] = by_graph(sweep.final)
    given["totals"] = totals = convert.as_floats(totals)
    given["last_row"] = totals if wanted.last_row is None else convert.as_floats(wanted.last_row)
    given["has_last_row"] = int(wanted.last_row is not None)
    given["rows"], given["units"] = or_unused(wanted.rows, sweep), or_unused(wanted.units, sweep)
    given["posteriors"] = or_unused(wanted.posteriors, sweep)
    given["sums"] = or_unused(wanted.sums, sweep)
    given["BY_STATE"] = sweep.graphs.tensors.arcs.by_state
    return given


def tiled_leak(sweep: Sweep, numbers: Format) -> Arguments:
    """Return the leak as `tiled_sweep` takes it."""
    coefficient, shares = sweep.semiring.leak, sweep.graphs.leak

    def compute() -> torch.Tensor:
        assert shares is not None
        logs = (shares * coefficient).log().to(sweep.start.dtype)
        return convert.to_words(torch.stack([torch.zeros_like(logs), logs], 1), numbers)

    if not coefficient:
        return dict(**with_strides(leak=sweep.lengths), LEAKY=False)
    # Only the last coefficient is kept, since one that is annealed never comes back.
    last: dict[float, torch.Tensor] = kept_on(
        sweep.scores.device, sweep.graphs.cache, ("leak", numbers.name), dict
    )
    leak = last.get(coefficient)
    if current_stream(sweep.scores.device) is None:
        leak = compute() if leak is None else captured(leak)
    elif leak is None:
        last.clear()
        leak = last[coefficient] = compute()
    return dict(**with_strides(leak=leak), LEAKY=True)


def tiled_arcs(sweep: Sweep, numbers: Format, both_ways: bool) -> Arguments:
    """Return the arcs as `tiled_sweep` takes them."""
    arcs = sweep.graphs.tensors.arcs
    incoming = outgoing = _one_way(sweep, numbers, forward=True)
    if isinstance(arcs, Band):
        offsets = constant(arcs.offsets, torch.int32, sweep.scores.device)
        shared = dict(**with_strides(state_label=arcs.label), offsets=offsets, K=len(arcs.offsets))
    else:
        assert isinstance(arcs, Sparse)
        state_label = or_unused(arcs.state_label, sweep)
        shared = dict(**with_strides(state_label=state_label), offsets=sweep.lengths, K=0)
        outgoing = _one_way(sweep, numbers, forward=False) if both_ways else incoming
    return {**shared, **incoming, **{f"out_{name}": each for name, each in outgoing.items()}}


def _one_way(sweep: Sweep, numbers: Format, forward: bool) -> Arguments:
    def grouped(arcs: Layout) -> Band | Slices:
        assert isinstance(arcs, Band | Sparse)
        return arcs if isinstance(arcs, Band) else arcs.incoming if forward else arcs.outgoing

    slots, unused = grouped(sweep.graphs.tensors.arcs), sweep.lengths
    keep = partial(kept_on, sweep.scores.device, sweep.graphs.arcs_cache)
    key = (numbers.name, forward)
    if isinstance(slots, Slices) and numbers.SHARES_A_SCALE:
        group = partial(grouped_arcs.group, slots, sweep.classes, numbers)
        other, label, weight = keep((*key, sweep.classes), group)
        slots = slots._replace(other=other, label=label)
    elif sweep.direction is None:
        weight = keep(key, lambda: convert.to_words(slots.weight, numbers))
    else:
        logs = torch.complex(slots.weight, grouped(sweep.direction.arcs).weight)
        weight = convert.to_words(logs, numbers)
    by_slot = with_strides(label=slots.label, weight=weight)
    if isinstance(slots, Band):
        by_rank = with_strides(ranked_state=unused, first_slot=unused)
        return dict(**by_slot, **by_rank, other=unused, degree=unused)
    by_rank = with_strides(ranked_state=slots.state, first_slot=slots.first)
    return dict(**by_slot, **by_rank, other=slots.other, degree=slots.degree)


def by_graph(array: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return a [G, ...] array with each graph's part contiguous, and its `_stride`."""
    if not (array.is_contiguous() or array[:1].is_contiguous()):
        array = array.contiguous()
    array = torch.view_as_real(array) if array.dtype is torch.complex128 else array
    return array, array.stride()[0] if array.shape[0] > 1 else 0


def with_strides(**arrays: torch.Tensor) -> Arguments:
    """Return each array `by_graph`, under its name."""
    given: Arguments = {}
    for name, array in arrays.items():
        given[name], given[f"{name}_stride"] = by_graph(array)
    return given


def or_unused(array: torch.Tensor | None, sweep: Sweep) -> torch.Tensor:
    """Return `array`. In place of None, which a kernel will not read, any tensor will do."""
    return sweep.lengths if array is None else array
