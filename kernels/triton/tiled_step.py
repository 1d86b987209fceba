"""The passes of one step of `tiled_sweep`, which both directions share.

`prepare_row` applies the leak, and `follow_arcs` takes that row along the arcs. If labels go by
state, beta gets its scores in the first pass and alpha in the second. Shapes count values: each
takes the format's `WORDS`.
"""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.graphs.layouts.sparse import SLICE
from lattice.kernels.triton import grouped_arcs
from lattice.kernels.triton.jit import INFINITY, Opaque, helper

_SLICE = tl.constexpr(SLICE)


class OwnGraph(NamedTuple):
    """One sequence's graph in one direction. `tiled_sweep`'s arguments describe the fields."""

    size: tl.tensor  # the states of this graph, at most S
    is_forward: tl.tensor
    state_label: tl.tensor
    leak_into: tl.tensor  # [S] words
    label: tl.tensor
    weight: tl.tensor
    offsets: tl.tensor
    other: tl.tensor
    ranked_state: tl.tensor
    degree: tl.tensor
    first_slot: tl.tensor


class Frame(NamedTuple):
    """One sequence's scores at one step."""

    scores: tl.tensor  # [C] logs, or words
    changes: tl.tensor  # [C]
    class_stride: tl.tensor
    classes: tl.tensor


class Shares(NamedTuple):
    """What a step needs to collect its posteriors, and to count its arcs."""

    opposite: tl.tensor  # [S] words: what the opposite program kept for this step
    sums: tl.tensor  # [C] fixed point
    divisor: Opaque  # the total, from the format's `as_divisor`
    counts: tl.tensor  # [N] fixed point
    count_scale: tl.tensor  # 1 / T, which keeps a count within the range of a fixed-point sum


@helper
def convert_frame(
    frame: Frame, words: tl.tensor, BLOCK: tl.constexpr, numbers: tl.constexpr
) -> Any:
    """Convert each score once, for all the sites that read it. Return the frame of `words`."""
    begin = frame.classes * 0
    while begin < frame.classes:
        column = begin + tl.arange(0, BLOCK)
        is_column = column < frame.classes
        numbers.store(words, column, _load_scores(frame, column, is_column, numbers), is_column)
        begin += BLOCK
    return Frame(words, frame.changes, frame.class_stride, frame.classes)


@helper
def _load_scores(frame: Frame, column: tl.tensor, mask: tl.tensor, numbers: tl.constexpr) -> Any:
    if frame.scores.dtype.element_ty.is_int():
        score = numbers.load(frame.scores, column, mask)
    else:
        place = column * frame.class_stride
        score = numbers.from_log(tl.load(frame.scores + place, mask, other=-INFINITY))
        score = numbers.with_change(score, frame.changes, place, mask)
    return score


@helper
def _load_columns(frame: Frame, labels: tl.tensor, mask: tl.tensor) -> Any:
    """Return the labels at `labels`, and which of them are columns."""
    column = tl.load(labels, mask, other=-1)
    return column, (column >= 0) & (column < frame.classes)


@helper
def _apply_own_score(
    value: Opaque,
    state: tl.tensor,
    is_state: tl.tensor,
    graph: OwnGraph,
    frame: Frame,
    kept: tl.tensor,
    shares: Shares,
    numbers: tl.constexpr,
) -> Any:
    """Return `value` times each state's score. Keep that, or collect the states' posteriors."""
    column, is_column = _load_columns(frame, graph.state_label + state, is_state)
    if shares is not None:
        opposite = numbers.load(shares.opposite, state, is_state)
        share = numbers.posterior(value, opposite, shares.divisor)
        numbers.collect(shares.sums + column, share, is_column)
    value = numbers.times(value, _load_scores(frame, column, is_column, numbers))
    if kept is not None:
        numbers.store(kept, state, value, is_state)
    return value


@helper
def prepare_row(
    row: tl.tensor,
    out: tl.tensor,
    graph: OwnGraph,
    leaking: Opaque,  # the mass that leaks, or None
    factor: tl.tensor,  # what rescales the row, or None
    frame: Frame,
    has_scores: tl.tensor,  # whether the states' scores belong to this pass
    kept: tl.tensor,  # where to keep the row as well, or None
    shares: Shares,  # or None
    BLOCK: tl.constexpr,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    """Set `out` to the row that the arcs read."""
    begin = graph.size * 0
    while begin < graph.size:
        state = begin + tl.arange(0, BLOCK)
        is_state = state < graph.size
        value = numbers.load(row, state, is_state)
        if leaking is not None:
            into = numbers.load(graph.leak_into, state, is_state)
            value = numbers.plus(value, numbers.times(into, leaking))
        if factor is not None:
            value = numbers.rescaled(value, factor)
        if BY_STATE:
            if has_scores:
                value = _apply_own_score(
                    value, state, is_state, graph, frame, kept, shares, numbers
                )
        elif kept is not None:
            numbers.store(kept, state, value, is_state)
        numbers.store(out, state, value, is_state)
        begin += BLOCK


class _Group(NamedTuple):
    """Some arcs of each state in a tile. Every field has a tile for each of these arcs."""

    are_arcs: tl.tuple
    others: tl.tuple  # the states at their other ends
    weights: tl.tuple
    columns: tl.tuple  # unless labels go by state, as is the next
    are_columns: tl.tuple
    slots: tl.tuple  # unless they are of `grouped_arcs`


@helper
def _load_slots(
    slots: tl.tuple,
    are_arcs: tl.tuple,
    others: tl.tuple,
    graph: OwnGraph,
    frame: Frame,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    weights, columns, are_columns = (), (), ()  # type: Any, Any, Any
    for k in tl.static_range(len(slots)):
        weights += (numbers.load(graph.weight, slots[k], are_arcs[k]),)
        if not BY_STATE:
            column, is_column = _load_columns(frame, graph.label + slots[k], are_arcs[k])
            columns += (column,)
            are_columns += (is_column,)
    return _Group(are_arcs, others, weights, columns, are_columns, slots)


@helper
def _band_slots(
    graph: OwnGraph, state: tl.tensor, done: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr
) -> Any:
    """Return the slots of the `GROUP` arcs after `done`, which hold one, and their other ends."""
    slots, are_arcs, others = (), (), ()  # type: Any, Any, Any
    for k in tl.static_range(GROUP):
        offset = tl.load(graph.offsets + tl.minimum(done + k, K - 1))
        other = state + tl.where(graph.is_forward, -offset, offset)
        size = tl.where(done + k < K, graph.size, 0)
        slots += (tl.where(graph.is_forward, state, other).to(tl.int64) * K + done + k,)
        are_arcs += ((state < size) & (other >= 0) & (other < size),)
        others += (other,)
    return slots, are_arcs, others


@helper
def _sliced_slots(graph: OwnGraph, first: tl.tensor, left: tl.tensor, GROUP: tl.constexpr) -> Any:
    """As `_band_slots`, for states that have `left` more arcs from the slot `first` on."""
    slots, are_arcs, others = (), (), ()  # type: Any, Any, Any
    for k in tl.static_range(GROUP):
        slots += (first + k * _SLICE,)
        are_arcs += (k < left,)
        others += (tl.load(graph.other + slots[k], are_arcs[k], other=0),)
    return slots, are_arcs, others


@helper
def _load_grouped(
    graph: OwnGraph,
    place: tl.tensor,
    weight_place: tl.tensor,
    is_group: tl.tensor,
    BY_STATE: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    others = grouped_arcs.load_integers(graph.other + place, is_group)
    weights = grouped_arcs.load_weights(graph.weight + weight_place, is_group, numbers)
    columns = () if BY_STATE else grouped_arcs.load_integers(graph.label + place, is_group)
    are_arcs = is_group, is_group, is_group, is_group
    return _Group(are_arcs, others, weights, columns, are_arcs, ())


@helper
def _add_up(
    arcs: _Group,
    row: tl.tensor,
    frame: Frame,
    opposite: Opaque,  # None, unless the arcs' posteriors are to be collected
    shares: Shares,
    COUNT: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    """Return what arrives along `arcs`. All loads come first, so that they overlap."""
    values, factors = (), ()  # type: Any, Any
    for k in tl.static_range(len(arcs.others)):
        value = numbers.load(row, arcs.others[k], arcs.are_arcs[k])
        if len(arcs.columns) == 0:
            values += (value,)
            factors += (arcs.weights[k],)
        else:
            column, is_column = arcs.columns[k], arcs.are_columns[k]
            values += (numbers.times(value, arcs.weights[k]),)
            factors += (_load_scores(frame, column, is_column, numbers),)
    if opposite is not None:
        for k in tl.static_range(len(arcs.others)):
            column, is_column = arcs.columns[k], arcs.are_columns[k]
            paths = numbers.times(values[k], factors[k])
            share = numbers.posterior(paths, opposite, shares.divisor)
            numbers.collect(shares.sums + column, share, is_column)
            if COUNT:
                count = share * shares.count_scale
                numbers.collect(shares.counts + arcs.slots[k], count, is_column)
    return numbers.dot(values, factors)


@helper
def follow_arcs(
    row: tl.tensor,
    out: tl.tensor,
    graph: OwnGraph,
    frame: Frame,
    kept: tl.tensor,  # where to keep alpha as well if labels go by state, or None
    shares: Shares,  # or None
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPED: tl.constexpr,
    BY_STATE: tl.constexpr,
    COUNT: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    """Take one step from `row` to `out`, in which each state adds up its own arcs."""
    BY_ARC: tl.constexpr = shares is not None and not BY_STATE  # how posteriors are collected
    begin = graph.size * 0
    while begin < graph.size:
        rank = begin + tl.arange(0, BLOCK)
        is_state = rank < graph.size
        if K:
            state, most_arcs = rank, K
        else:
            state = tl.load(graph.ranked_state + rank, is_state, other=0)
            degree = tl.load(graph.degree + rank, is_state, other=0)
            most_arcs = tl.load(graph.degree + begin)  # Degrees fall as the rank rises.
        if GROUPED:
            first, first_weight = grouped_arcs.first_groups(graph.first_slot, rank, is_state)
        elif not K:
            first = tl.load(graph.first_slot + rank // _SLICE, is_state, other=0) + rank % _SLICE
        if BY_ARC:
            opposite = numbers.load(shares.opposite, state, is_state)
        arrived, done = numbers.zeros(BLOCK), graph.size * 0
        while done < most_arcs:
            skip = done.to(tl.int64) * _SLICE
            if GROUPED:
                places = first + skip, first_weight + skip
                arcs = _load_grouped(graph, places[0], places[1], done < degree, BY_STATE, numbers)
            else:
                if K:
                    slots, are_arcs, others = _band_slots(graph, state, done, K, GROUP)
                else:
                    slots, are_arcs, others = _sliced_slots(
                        graph, first + skip, degree - done, GROUP
                    )
                arcs = _load_slots(slots, are_arcs, others, graph, frame, BY_STATE, numbers)
            more = _add_up(arcs, row, frame, opposite if BY_ARC else None, shares, COUNT, numbers)
            arrived = numbers.plus(arrived, more)
            done += GROUP
        if BY_STATE:  # noqa: SIM102, as Triton decides this one while it compiles.
            if graph.is_forward:
                arrived = _apply_own_score(
                    arrived, state, is_state, graph, frame, kept, shares, numbers
                )
        numbers.store(out, state, arrived, is_state)
        begin += BLOCK
