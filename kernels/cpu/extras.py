"""The arguments and results that only some sweeps have: derivatives, a trace, and arc counts."""

import numpy as np
import torch

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.incoming import Incoming
from lattice.kernels.cpu.arrays import Array, aligned, flat, packed
from lattice.kernels.cpu.plan import NO_VALUES, Plan, plain_weights, regroup
from lattice.kernels.cpu.tangents import Tangents, direct_weights
from lattice.kernels.cpu.trace import Trace
from lattice.kernels.interface import Backtrace, Sweep
from lattice.semirings import Selective

_NO_INTEGERS = np.zeros((0, 0), np.int64)

_WIDEST_CONE = 24


def directed_plan(plan: Plan, job: Sweep, span: int) -> Plan:
    """Return `plan` with the derivatives of its weights."""
    assert job.direction is not None
    mantissa, exponent, _ = plan.arcs.weight
    weight = mantissa, exponent, *aligned(1, len(mantissa), np.float64)
    changes = regroup(job.direction.arcs, plan.num_states, span, job.scores.shape[2]).weight
    direct_weights(changes, weight)
    plain = plain_weights(weight, len(changes)) if len(plan.arcs.plain[0]) else NO_VALUES
    return plan._replace(arcs=plan.arcs._replace(weight=weight, plain=plain))


def apart(job: Sweep, ends: tuple[Array, ...]) -> tuple[tuple[Array, ...], Tangents]:
    """Split the complex start, final, total and edge into logs and their derivatives."""
    assert job.direction is not None
    derivatives = Tangents(flat(job.direction.scores), *(np.array(each.imag) for each in ends))
    return tuple(np.array(each.real) for each in ends), derivatives


def cone_of(job: Sweep) -> tuple[int, int]:
    """Return the steps between stored rows of alpha, and the numbers that a trace recomputes."""
    band = job.graphs.tensors.arcs
    if not (isinstance(job.semiring, Selective) and isinstance(band, Band)):
        return 1, 0
    spread = max(band.offsets[-1], 0) - min(band.offsets[0], 0)
    steps = max(_WIDEST_CONE // max(spread, 2), 1)
    return steps, steps * (steps * spread + 1)


def trace_of(plan: Plan, job: Sweep, wanted: tuple[Incoming, Backtrace] | None) -> Trace:
    """Return what a tropical sweep needs to write a path, if one is wanted."""
    frame = job.scores.shape[2], job.scores.stride(2)
    if wanted is None:
        nothing = _NO_INTEGERS, _NO_INTEGERS, _NO_INTEGERS, np.zeros((0, 0)), _NO_INTEGERS
        return Trace(*nothing, *frame, _NO_INTEGERS, _NO_INTEGERS.ravel())
    (first, src, _, label, _, weight), path = wanted
    row_of = _NO_INTEGERS
    if not isinstance(job.graphs.tensors.arcs, Band):
        state = plan.state.reshape(2, len(plan.num_states), -1)[0]
        row_of = np.zeros((len(state), state.shape[1] + 1), np.int64)  # Spare rows go to the last.
        np.put_along_axis(row_of, state, np.arange(state.shape[1]), 1)
    arcs = packed(first), packed(src), packed(label), packed(weight)
    return Trace(*arcs, row_of, *frame, path.arcs.numpy(), path.first.numpy())


def most_slots(plan: Plan) -> int:
    """Return the most slots of any graph's backward sweep."""
    return int(np.diff(_first_backward_slots(plan)).max())


def counts_by_slot(
    plan: Plan, job: Sweep, counts: Array, items: Array, span: int, out: Array
) -> None:
    """Move a `Job`'s counts to `out` [B, N], in the order of `arc_list`."""

    def numbers(weight: torch.Tensor) -> torch.Tensor:
        place = torch.arange(weight[0].numel(), dtype=torch.float64, device="cpu")
        return place.view(weight.shape[1:]).expand_as(weight)

    layout = job.graphs.tensors.arcs.reweighted(numbers)
    places = regroup(layout, plan.num_states, span, job.scores.shape[2]).weight
    first = _first_backward_slots(plan) * span
    for members, own in zip(items, counts, strict=True):
        graph = members[0] % len(plan.num_states)
        place = places[first[graph] : first[graph + 1]]
        entry = np.flatnonzero(place >= 0)
        out[members[:, None], place[entry].astype(np.int64)] = own.reshape(-1, len(members))[
            entry
        ].T


def _first_backward_slots(plan: Plan) -> Array:
    first: Array = plan.arcs.first[len(plan.num_states) * plan.blocks :: plan.blocks]
    return first
