"""The `Plan`: all that a sweep needs to know about its graphs.

One sweep serves every layout, because each becomes the same thing: blocks of states, each with a
list of slots that say which vector to fetch from the previous step's row.

| Layout | Lanes are | A slot fetches |
|---|---|---|
| band | neighbouring states | a shifted run of them |
| sparse | states of like degree | a gather, or one state for all lanes |
| shared | sequences | one state of each, with one load |

A stored row has a margin on both sides, so that a run may begin or end outside it.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.compiler import Layout
from lattice.kernels.cpu.arrays import Array, Values, aligned, packed
from lattice.kernels.cpu.plan.fans import with_fans
from lattice.kernels.cpu.plan.indices import Columns, Index, make_columns, make_index
from lattice.kernels.cpu.plan.slots import regroup

_NO_INDEX = Index(np.zeros(0, np.int32), np.zeros(0, np.int32))

_FEWEST_PLAIN = 5
"""With this many arcs for each state, or more, converting a row to plain numbers pays."""


class SlotArcs(NamedTuple):
    """The arcs of G graphs in both directions, numbered as in `slots.py`."""

    first: Array  # [blocks + 1] each block's first slot
    source: Index  # for each slot, where it reads the previous step's row; empty for a band
    offsets: Array  # [K] a band's offsets, rising
    weight: Values  # [slots * span]
    # The same weights for `sweep/plain.py`. They are None unless those steps suit the graphs.
    plain: Any
    fans: Any  # [blocks] how many of each block's slots are fans, if the variant takes any, or None
    neighbours: int  # K, if the offsets are 0 to K - 1; else 0


class Plan(NamedTuple):
    """Everything about G graphs that depends on neither the scores nor their strides."""

    arcs: SlotArcs
    columns: Columns
    state: Array  # [ranks] the state that has each rank, or -1
    leak: Values  # [ranks] the probability of leaking into that state
    support: int  # from this rank on, every graph's leak is zero
    twin: Index  # for each backward block, its states' places in a forward row; empty for a band
    num_states: Array  # [G] not yet clipped
    blocks: int  # for each graph and direction
    margin: int


class ArcPlan(NamedTuple):
    """The part of a `Plan` that depends on the arcs alone. Its first fields are as in `Plan`."""

    arcs: SlotArcs
    state: Array
    twin: Index
    num_states: Array
    margin: int
    label: Array  # [sites] `Slots.label`
    classes: int  # the scores' columns, when it was made
    classes_needed: int  # as in `Slots`

    def suits(self, classes: int) -> bool:
        """Return whether scores with this many columns leave out the same arcs; as a rule, none."""
        return min(classes, self.classes_needed) == min(self.classes, self.classes_needed)


class LeakPlan(NamedTuple):
    """The fields of a `Plan` that depend on the leak, which by default follows from the start."""

    leak: Values
    support: int


def plan_arcs(graphs: CompiledBatch, variant: ModuleType, classes: int) -> ArcPlan:
    """Regroup and encode the arcs for a variant of the sweep."""
    layout, numbers, lanes, span = graphs.tensors.arcs, variant.numbers, variant.LANES, variant.SPAN
    num_states = packed(graphs.tensors.num_states)
    offsets = layout.offsets if isinstance(layout, Band) else (0,)
    margin = lanes * (2 + max(-offsets[0], offsets[-1], 0) // lanes)
    slots = regroup(layout, num_states, span, classes)
    source = twin = _NO_INDEX
    slots, fans = with_fans(slots, span) if variant.FANS else (slots, None)
    if not isinstance(layout, Band):
        source = make_index(slots.source, span, margin, lanes // span)
        twin = make_index(slots.twin, span, margin, lanes // span)
    if fans is not None:  # A fan's `run` is the place of its one source.
        is_fan = np.arange(slots.first[-1]) < (slots.first[:-1] + fans).repeat(np.diff(slots.first))
        source.run[is_fan] = source.lanes[::span][is_fan]
    weight, plain = _encoded(slots.weight, variant), None
    is_dense = not variant.BAND and slots.first[-1] >= _FEWEST_PLAIN * len(slots.first)
    if numbers.PLAIN_PARTS and variant.BY_STATE and is_dense:
        plain = numbers.plain_weights(weight, len(slots.weight))
    neighbours = len(offsets) if offsets == tuple(range(len(offsets))) else 0
    return ArcPlan(
        arcs=SlotArcs(slots.first, source, np.array(offsets), weight, plain, fans, neighbours),
        state=slots.state,
        twin=twin,
        num_states=num_states,
        margin=margin,
        label=slots.label,
        classes=classes,
        classes_needed=slots.classes_needed,
    )


def plan_columns(part: ArcPlan, variant: ModuleType, *, classes: int, width: int) -> Plan:
    """Return a plan without a leak that reads at most `width` of `classes` columns."""
    first, count = part.arcs.first, len(part.num_states)
    sites = np.arange(len(first)) if variant.BY_STATE else first
    columns = make_columns(sites, part.label, count, classes, width, variant.LANES, variant.SPAN)
    return Plan(
        arcs=part.arcs,
        columns=columns,
        state=part.state,
        leak=part.arcs.weight,  # Without a leak, only its type matters.
        support=0,
        twin=part.twin,
        num_states=part.num_states,
        blocks=(len(first) - 1) // (2 * count),
        margin=part.margin,
    )


def plan_leak(graphs: CompiledBatch, variant: ModuleType, plan: Plan) -> LeakPlan:
    """Encode the leak in the order of the ranks of `plan`. It takes no pass over the arcs."""
    state = plan.state.reshape(2, len(plan.num_states), -1)
    shares = np.take_along_axis(packed(graphs.leak())[None], state, 2) * (state >= 0)
    support = int(shares.any((0, 1)).nonzero()[0].max(initial=-1)) + 1
    with np.errstate(divide="ignore"):
        return LeakPlan(_encoded(np.log(shares).ravel(), variant), support)


def _encoded(logs: Array, variant: ModuleType) -> Values:
    values = aligned(variant.numbers.PARTS, len(logs) + variant.LANES, variant.numbers.DTYPE)
    variant.encode(logs, values)
    return values


def directed_plan(plan: Plan, variant: ModuleType, change: Layout, classes: int) -> Plan:
    """Return `plan` with the weights of `change` as the derivatives of its own."""
    numbers, plain = variant.numbers, plan.arcs.plain
    changes = regroup(change, plan.num_states, variant.SPAN, classes).weight
    weight = aligned(numbers.PARTS, len(plan.arcs.weight[0]), numbers.DTYPE)
    variant.encode_changes(plan.arcs.weight, changes, weight)
    if plain is not None:
        plain = numbers.plain_weights(weight, len(changes))
    return plan._replace(arcs=plan.arcs._replace(weight=weight, plain=plain))
