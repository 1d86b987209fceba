"""The `Plan` of a band, whose states keep their own order in both directions.

A loss has new bands at every call, so one kernel fills the whole plan.
"""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from lattice.kernels.cpu.arrays import Array, aligned, constant, packed
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.plan.indices import Index, empty_columns, number_columns
from lattice.kernels.cpu.plan.plan import Plan, SlotArcs
from lattice.kernels.cpu.simd.memory import read, write

SPARE = "spare plans"
"""In a batch's cache, this marks graphs whose memory is reused, and holds their plans' memory."""

_NO_INDEX = Index(np.zeros(0, np.int32), np.zeros(0, np.int32))


class BandPlan(NamedTuple):
    """A plan, and the arguments with which `fill` fills it."""

    plan: Plan
    logs: Array  # [slots * span] its weights, before they are encoded
    arguments: tuple[Any, ...]

    def filled(self, variant: ModuleType) -> "BandPlan":
        fill[variant](*self.arguments)
        variant.encoder[None](self.logs, self.plan.arcs.weight)
        return self


def empty_plan(
    variant: ModuleType, num_states: Any, band: Any, states: int, classes: int, width: int
) -> BandPlan:
    """Return the plan of bands with at most `states` and `width` of `classes` columns, unfilled."""
    lanes, offsets, numbers, count = variant.LANES, band.offsets, variant.numbers, len(num_states)
    slots, blocks = len(offsets), max(-(-states // lanes), 1)
    ranks, first = 2 * count * blocks * lanes, np.arange(2 * count * blocks + 1) * slots
    sites = np.arange(len(first)) if variant.BY_STATE else first
    weight = aligned(numbers.PARTS, ranks * slots + lanes, numbers.DTYPE)
    neighbours = slots if offsets == tuple(range(slots)) else 0
    arcs = SlotArcs(first, _NO_INDEX, constant(offsets), weight, None, None, neighbours, False)
    plan = Plan(
        arcs=arcs,
        columns=empty_columns(int(sites[-1]), count, width, lanes),
        state=np.empty(ranks, np.int32),
        leak=weight,  # Without a leak, only its type matters.
        support=0,
        twin=_NO_INDEX,
        num_states=np.empty(count, np.int64),
        blocks=blocks,
        margin=lanes * (2 + max(-offsets[0], offsets[-1], 0) // lanes),
    )
    logs, (used, (run, places), users, sink, busiest, _) = np.empty(ranks * slots), plan.columns
    graphs = map(packed, (num_states, band.label, band.weight))
    given = *graphs, arcs.offsets, variant.BY_STATE, lanes, sites, np.empty(classes, np.int32)
    own = plan.num_states, plan.state, logs, used, run, places, users, sink, busiest
    return BandPlan(plan, logs, (*given, *own))


@Launcher
@kernel
def fill(
    num_states: Array,  # [G]
    label: Array,  # [G or 1, S, K or 1]
    weight: Array,  # [G or 1, S, K]
    offsets: Array,  # [K]
    by_state: bool,
    span: int,
    sites: Array,  # [blocks + 1] each block's first vector of sites
    place: Array,  # [C] scratch
    own_num_states: Array,  # this and the rest are the plan's
    state: Array,
    logs: Array,
    used: Array,
    run: Array,
    labels: Array,  # ends as `Columns.in_table.lanes`
    users: Array,
    sink: Array,
    busiest: Array,
) -> None:
    """An arc whose label is no column is left out."""
    count, width, label_width = len(num_states), len(offsets), label.shape[2]
    ranks = len(state) // (2 * count)
    for at in range(len(logs)):
        write(logs, at, -math.inf)
    for at in range(len(labels)):
        write(labels, at, -1)
    for graph in range(count):
        size = min(max(read(num_states, graph), 0), weight.shape[1])
        write(own_num_states, graph, size)
        own_label = graph % len(label) * label.shape[1] * label_width
        own_weight = graph % len(weight) * weight.shape[1] * width
        forward, backward = graph * ranks, (count + graph) * ranks
        for dst in range(ranks):
            write(state, forward + dst, dst if dst < size else -1)
            write(state, backward + dst, dst if dst < size else -1)
            for k in range(width if dst < size else 0):
                src = dst - read(offsets, k)
                column = read(label, own_label + dst * label_width + (0 if by_state else k))
                if (column < 0) | (column >= len(place)):
                    continue
                is_arc, into, out_of = (src >= 0) & (src < size), forward + dst, backward + dst
                if is_arc:
                    entry = _entry(forward + dst, k, width, span)
                    twin = _entry(backward + src, k, width, span)
                    write(logs, entry, read(weight, own_weight + dst * width + k))
                    write(logs, twin, read(weight, own_weight + dst * width + k))
                    if not by_state:
                        into, out_of = entry, twin
                if is_arc | by_state:
                    write(labels, into, column)
                    write(labels, out_of, column)
    number_columns(sites, span, span, place, used, run, labels, users, sink, busiest)


@inline
def _entry(rank: int, k: int, width: int, span: int) -> int:
    lane = rank & (span - 1)
    return (rank - lane) * width + k * span + lane
