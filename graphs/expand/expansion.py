"""Replacing each arc of a graph of units by the states of its unit.

All arcs with one unit and one destination q share a copy of the unit's states: a visit. Before the
first unit, and in a blank, a path rests at q. An epsilon leads to a junction, which has no blank,
so that no path is counted twice. From each of the three, a path goes on along the arcs out of q.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse.csgraph import breadth_first_order

from lattice.errors import InputError
from lattice.graphs.algebra.draft import Draft, finish, outputs, pick
from lattice.graphs.algebra.tables import output_table
from lattice.graphs.core.arcs import (
    EPSILON,
    LARGEST_INDEX,
    Arcs,
    IntArray,
    inverse,
    join,
    links,
    numbered_values,
    running_total,
)
from lattice.graphs.core.building import require_readable
from lattice.graphs.expand.unit import CERTAIN, Unit
from lattice.graphs.graph import Graph, builds_graph
from lattice.graphs.symbols import SymbolTable
from lattice.limits import require_within

_SHALLOW = 8
"""Junctions are searched level by level up to this many epsilons in a row."""


class _Exits(NamedTuple):
    """The states from which a path can take the next arc of the graph of units."""

    state: IntArray
    at: IntArray  # the state of the graph of units
    barred: IntArray  # the unit that cannot follow without a blank, or -1
    unit: IntArray  # whose weight is paid for leaving
    place: IntArray  # of that weight


class _Part(NamedTuple):
    """Some arcs. A field may be one number for them all."""

    src: IntArray
    dst: Any
    label: Any
    output: Any
    weight: torch.Tensor


@builds_graph
def expand_graph(graph: Graph, unit: Unit) -> Graph:
    """See `Topology.expand`."""
    for part in graph._weight_parts():
        require_readable(part.values, "weight")
    symbols = _column_symbols(graph.symbols, unit)
    expanded = finish(_expanded(graph, unit), False, symbols, output_table(graph))
    return expanded if expanded._device == graph._device else expanded.to(graph._device)


def _expanded(graph: Graph, unit: Unit) -> Draft:
    arcs, size, table = graph._arcs, len(unit.scale), unit.weight_table(torch.device("cpu"))
    _check_units(arcs.label, unit)
    weight, start, final = (pick(graph, name) for name in ("weight", "start", "final"))
    output = outputs(graph)
    real, epsilon = np.flatnonzero(arcs.label != EPSILON), np.flatnonzero(arcs.label == EPSILON)
    base = int(arcs.label.max(initial=0)) + 2
    visits, visit_of = numbered_values(arcs.dst[real] * base + arcs.label[real])
    at, first = visits // base, np.arange(len(visits)) * size
    units = visits - at * base
    rests = np.flatnonzero(arcs.start != -np.inf)
    rests = rests if unit.blank is None else np.union1d(rests, at)
    rest = len(visits) * size + np.arange(len(rests))
    _require_states(len(visits) * size + len(rests))
    count_arcs = running_total(_require_arcs)
    count_arcs(len(visits) * len(unit.arcs))
    if unit.blank is not None:
        count_arcs(len(rests) + len(visits) * len(unit.leave))

    def paid(units: Any, place: Any) -> torch.Tensor:
        if len(table) == 1 and isinstance(place, int):
            return table[0, place].expand(len(units))
        return _take(table, units * table.shape[1] + place if len(table) > 1 else place)

    def into(state: int, visit: Any = slice(None)) -> tuple[IntArray, IntArray]:
        return first[visit] + state, units[visit] * unit.scale[state] + unit.shift[state]

    parts = [
        _Part(first + i, *into(j), EPSILON, paid(units, place))
        for (i, j), place in unit.arcs.items()
    ]
    if unit.blank is not None:
        after = rest[np.searchsorted(rests, at)]
        parts.append(_Part(rest, rest, unit.blank, EPSILON, paid(0 * rest, CERTAIN)))
        for i, place in unit.leave.items():
            parts.append(_Part(first + i, after, unit.blank, EPSILON, paid(units, place)))

    barred = units if unit.blank_between_repeats else -1
    sources: list[Any] = [(first + i, at, barred, units, place) for i, place in unit.leave.items()]
    exits = _joined(*sources, (rest, rests, -1, 0, CERTAIN))
    junctions = _junctions(arcs.select(epsilon), exits, base)
    _require_states(len(visits) * size + len(rests) + len(junctions))
    junction = len(visits) * size + len(rests) + np.arange(len(junctions))
    if len(junctions):
        exits = _joined(exits, (junction, junctions // base, junctions % base - 1, 0, CERTAIN))
    leaving = paid(exits.unit, exits.place)

    ways = np.bincount(exits.at, minlength=len(arcs.start))[arcs.src]
    count_arcs(int(ways[epsilon].sum()) + int(ways[real].sum()) * len(unit.enter))
    if len(junctions):
        arc, way = join(arcs.src[epsilon], exits.at)
        arc = epsilon[arc]
        dst = junction[np.searchsorted(junctions, arcs.dst[arc] * base + exits.barred[way] + 1)]
        through = _take(leaving, way) + _take(weight, arc)
        parts.append(_Part(exits.state[way], dst, EPSILON, output[arc], through))
    arc, way = join(arcs.src[real], exits.at)
    if unit.blank_between_repeats:
        is_allowed = exits.barred[way] != arcs.label[real][arc]
        arc, way = arc[is_allowed], way[is_allowed]
    visit, arc = visit_of[arc], real[arc]
    for j, place in unit.enter.items():
        through = _take(leaving, way) + _take(weight, arc) + paid(units[visit], place)
        parts.append(_Part(exits.state[way], *into(j, visit), output[arc], through))
    del arc, way, visit  # Each is as large as the result.

    # In the order of the graph of units, so that a band stays one.
    order = np.argsort(np.concatenate([at.repeat(size), rests, junctions // base]), kind="stable")
    number, nowhere = inverse(order), weight.new_full((len(order),), -np.inf)
    sizes = [len(part.src) for part in parts]
    src, dst, label, output_labels = (
        _concatenated([getattr(part, field) for part in parts], sizes)
        for field in ("src", "dst", "label", "output")
    )
    return Draft(
        src=number[src],
        dst=number[dst],
        label=label,
        output=output_labels,
        weight=torch.cat([part.weight for part in parts]),
        start=nowhere.index_put((torch.from_numpy(number[rest]),), _take(start, rests)),
        final=nowhere.index_put(
            (torch.from_numpy(number[exits.state]),), leaving + _take(final, exits.at)
        ),
    )


def _column_symbols(symbols: SymbolTable | None, unit: Unit) -> SymbolTable | None:
    """Return the units' symbols if they also name every column, as in CTC."""
    is_own = all(pair == (1, 0) for pair in zip(unit.scale, unit.shift, strict=True) if pair[0])
    if symbols is None or not is_own:
        return None
    return symbols if unit.blank is None or unit.blank in symbols.values() else None


def _joined(*groups: Any) -> _Exits:
    sizes = [len(states) for states, *_ in groups]
    return _Exits(*(_concatenated(field, sizes) for field in zip(*groups, strict=True)))


def _concatenated(parts: Sequence[IntArray | int], sizes: list[int]) -> IntArray:
    """Return `parts` one after another. A single number stands for its part's size of them."""
    whole, begin = np.empty(sum(sizes), np.int64), 0
    for part, size in zip(parts, sizes, strict=True):
        whole[begin : begin + size] = part
        begin += size
    return whole


def _take(values: torch.Tensor, index: IntArray) -> torch.Tensor:
    """Return `values.flatten()[index]`, in a third of the time."""
    return values.flatten().index_select(0, torch.from_numpy(index))


def _junctions(epsilons: Arcs, exits: _Exits, base: int) -> IntArray:
    """Return `state * base + barred + 1`, sorted, for all that epsilons can lead to."""
    found = np.zeros(0, np.int64)
    if not len(epsilons.src):
        return found
    new = np.unique(exits.at * base + exits.barred + 1)
    for _ in range(_SHALLOW):
        way, arc = join(new // base, epsilons.src, _require_arcs)
        new = np.setdiff1d(epsilons.dst[arc] * base + new[way] % base, found)
        found = np.union1d(found, new)
        if not len(new):
            return found
    # Long runs take one search for each barred unit, from a state of its own that leads to all the
    # junctions so far. The searches run twice, so that they are counted before they are kept.
    size, (codes, which) = len(epsilons.start), np.unique(found % base, return_inverse=True)
    src, dst = np.append(epsilons.src, size + which), np.append(epsilons.dst, found // base)
    matrix, count_states = links(src, dst, size + len(codes)), running_total(_require_states)

    def reached(at: int) -> IntArray:
        order: IntArray = breadth_first_order(matrix, size + at, return_predecessors=False)
        return order[1:].astype(np.int64)

    for at in range(len(codes)):
        count_states(len(reached(at)))
    return np.sort(np.concatenate([reached(at) * base + code for at, code in enumerate(codes)]))


def _require_states(count: int) -> None:
    require_within("states", count, "expanding would make at least {} states")


def _require_arcs(count: int) -> None:
    require_within("arcs", count, "expanding would make about {} arcs")


def _check_units(labels: IntArray, unit: Unit) -> None:
    if (fault := unit_fault(labels, labels != EPSILON, unit)) is not None:
        raise InputError(f"arc {fault[0][0]} has label {fault[1]}")


def unit_fault(units: IntArray, counts: Any, unit: Unit) -> tuple[list[int], str] | None:
    """Return where the first of `units` that `counts` and cannot be a unit lies, and why."""
    bad = (units < 0) | (units >= unit.most_units(LARGEST_INDEX + 1))
    for reserved in unit.reserved():
        bad |= units == reserved
    bad &= counts
    if not bad.any():
        return None
    where = np.argwhere(bad)[0].tolist()
    value = units[tuple(where)]
    if value in unit.reserved():
        return where, f"{value}, but that unit would score column {unit.blank}, the blank"
    if value < 0:
        return where, f"{value}, but a unit cannot be negative"
    if (most := unit.num_units()) is not None:
        return where, f"{value}, but the weights are for {most} units"
    return where, f"{value}, but its column would be too large"
