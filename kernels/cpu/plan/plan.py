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

from lattice.graphs.layouts.layout import CompiledBatch
from lattice.kernels.cpu.arrays import Array, Values, aligned, constant, packed
from lattice.kernels.cpu.plan.fans import Fans, with_fans
from lattice.kernels.cpu.plan.indices import Columns, Index, make_columns, make_index, with_copies
from lattice.kernels.cpu.plan.slots import Slots, regroup

SLOTS_AHEAD = 32
"""What a slot reads is prefetched this many slots earlier, if at all."""

_MOST_CACHED = 2**19
"""The bytes of the largest row that is near enough to the processor without prefetching."""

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
    fans: Any  # `Fans`, if the variant takes any, or None
    neighbours: int  # K, if the offsets are 0 to K - 1; else 0
    prefetches: bool  # if so, `source.run` has `SLOTS_AHEAD` entries to spare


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
    """Regroup and encode the sparse layout for a variant of the sweep."""
    slots, margin = regroup(graphs.tensors.arcs, variant.SPAN, classes), 2 * variant.LANES
    slots, fans = with_fans(slots, variant.SPAN) if variant.FANS else (slots, None)
    return ArcPlan(
        arcs=_sparse_arcs(slots, fans, variant, margin),
        state=slots.state,
        twin=make_index(slots.twin, variant.SPAN, margin, variant.LANES // variant.SPAN),
        num_states=packed(graphs.tensors.num_states),
        margin=margin,
        label=slots.label,
        classes=classes,
        classes_needed=slots.classes_needed,
    )


def _sparse_arcs(slots: Slots, fans: Fans | None, variant: ModuleType, margin: int) -> SlotArcs:
    numbers, lanes, span = variant.numbers, variant.LANES, variant.SPAN
    source = make_index(slots.source, span, margin, lanes // span)
    row_bytes = len(slots.state) // 2 * lanes * np.dtype(numbers.DTYPE).itemsize
    if prefetches := variant.ACROSS and row_bytes > _MOST_CACHED:
        source = source._replace(run=np.pad(source.run, (0, SLOTS_AHEAD)))
    if fans is not None:  # A fan's `run` is the place of its first source.
        source.run[fans.partner >= 0] = source.lanes[::span][fans.partner >= 0]
        fans = fans._replace(partner=fans.partner + np.int32(margin))
    weight, plain = _encoded(slots.weight, variant), None
    is_dense = slots.first[-1] >= _FEWEST_PLAIN * len(slots.first)
    if numbers.PLAIN_PARTS and variant.BY_STATE and is_dense:
        plain = numbers.plain_weights(weight, len(slots.weight))
    return SlotArcs(
        first=slots.first,
        source=source,
        offsets=constant((0,)),
        weight=weight,
        plain=plain,
        fans=fans,
        neighbours=1,
        prefetches=prefetches,
    )


def plan_columns(part: ArcPlan, variant: ModuleType, classes: int, width: int) -> Plan:
    """Return a plan without a leak that reads at most `width` of `classes` columns."""
    first, count = part.arcs.first, len(part.num_states)
    sites = np.arange(len(first)) if variant.BY_STATE else first
    columns = make_columns(sites, part.label, count, classes, width, variant.LANES, variant.SPAN)
    return Plan(
        arcs=part.arcs,
        columns=with_copies(columns, variant.SPAN) if variant.FANS else columns,
        state=part.state,
        leak=part.arcs.weight,  # Without a leak, only its type matters.
        support=0,
        twin=part.twin,
        num_states=part.num_states,
        blocks=(len(first) - 1) // (2 * count),
        margin=part.margin,
    )


def plan_leak(leak: Array, variant: ModuleType, plan: Plan) -> LeakPlan:
    """Encode the leak in the order of the ranks of `plan`. It takes no pass over the arcs."""
    state = plan.state.reshape(2, len(plan.num_states), -1)
    shares = np.take_along_axis(leak[None], state, 2) * (state >= 0)
    support = int(shares.any((0, 1)).nonzero()[0].max(initial=-1)) + 1
    with np.errstate(divide="ignore"):
        return LeakPlan(_encoded(np.log(shares).ravel(), variant), support)


def _encoded(logs: Array, variant: ModuleType) -> Values:
    values = aligned(variant.numbers.PARTS, len(logs) + variant.LANES, variant.numbers.DTYPE)
    variant.encode(logs, values)
    return values


def directed_plan(plan: Plan, variant: ModuleType, changes: Array) -> Plan:
    """Return `plan` with `changes` [slots * span] as the derivatives of its weights."""
    numbers, plain = variant.numbers, plan.arcs.plain
    weight = aligned(numbers.PARTS, len(plan.arcs.weight[0]), numbers.DTYPE)
    variant.encode_changes(plan.arcs.weight, changes, weight)
    if plain is not None:
        plain = numbers.plain_weights(weight, len(changes))
    return plan._replace(arcs=plan.arcs._replace(weight=weight, plain=plain))
