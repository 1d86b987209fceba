"""Folding epsilon arcs away: adding up their routes, or keeping the best one.

`fold` joins every route to the arc or the final weight that follows it, so a graph keeps its states
and what they mean. But a state with n epsilons in and n arcs out then costs n * n arcs. There,
`fold_through_hubs` adds a state, the hub, and joins the routes into it to the arcs before them.
"""

from typing import NamedTuple

import numpy as np

from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray, join
from lattice.graphs.epsilon.elimination import Factored, factor, joined_at_hubs
from lattice.graphs.epsilon.routes import (
    Arithmetic,
    Notes,
    Routes,
    SizeCheck,
    Sum,
    concatenated,
    empty_routes,
    followed,
    merged,
    most_foldable,
    repeated,
    require_foldable,
)
from lattice.limits import require_within

_SMALL, _SMALL_GROWTH = 100_000, 4
"""A folding is small if it makes at most this many arcs, or multiplies the graph's size by this."""

_FAINT = 50.0
"""A leak takes from all states alike, but hubs only repeat what the others hold. So this much log
weight moves from the arcs into a hub to those out of it, and next to nothing is left in the hub."""


class Folded(NamedTuple):
    """A graph without epsilons and impossible arcs, and where its parts came from."""

    arcs: Arcs
    origin: IntArray  # [A] rising: the arc that consumes the step
    arc_notes: Notes  # [A] on the routes that were joined to it
    start_notes: Notes  # [S]
    final_notes: Notes  # [S]
    entries: Routes | None = None  # with hubs: from each of the graph's states to itself and them


class _NotSmallError(Exception):
    """Ends an attempt at a small folding."""


def fold_epsilons(arcs: Arcs) -> Arcs:
    """Return a graph on the same states and with the same totals, but no epsilons."""
    if (arcs.label == EPSILON).any():
        return fold(arcs, Sum()).arcs
    possible = arcs.weight > -np.inf
    return arcs if possible.all() else arcs.select(possible)


def fold(arcs: Arcs, how: Arithmetic) -> Folded:
    """Join each route to what follows it. The result has the states of `arcs`."""
    if (small := fold_if_small(arcs, how)) is not None:
        return small
    size = len(arcs.start)
    found = factor(arcs, how, np.ones(size, np.int64))
    require_foldable(_count_joined(found, arcs))
    through = followed(found.into_hubs, found.out_of_hubs, how, require_foldable)
    routes = merged(concatenated(found.direct, through), how)
    return _joined(arcs, how, routes, _finals(found, how, size), require_foldable)


def folded_size(arcs: Arcs) -> int:
    """Return a close bound on how many arcs `fold` makes, without making them."""
    return _count_joined(factor(arcs, Sum(), np.ones(len(arcs.start), np.int64)), arcs)


def _count_joined(found: Factored, arcs: Arcs) -> int:
    size, out = len(arcs.start), found.out_of_hubs
    departures = np.bincount(arcs.src[_real(arcs)], minlength=size)
    entering = np.bincount(found.into_hubs.dst, minlength=size)
    return int(departures[found.direct.dst].sum() + entering[out.src] @ departures[out.dst])


def fold_if_small(arcs: Arcs, how: Arithmetic) -> Folded | None:
    """Return what `fold` does, or None as soon as that turns out not to be small."""
    most = _small_size(arcs)

    def check(count: int) -> None:
        if count > most:
            raise _NotSmallError

    try:
        return fold_by_doubling(arcs, how, check)
    except _NotSmallError:
        return None


def fold_by_doubling(arcs: Arcs, how: Arithmetic, check: SizeCheck) -> Folded:
    """Return what `fold` does, from the routes between all pairs of states."""
    size = len(arcs.start)
    epsilon = np.flatnonzero((arcs.weight > -np.inf) & (arcs.label == EPSILON))
    step = Routes(arcs.src[epsilon], arcs.dst[epsilon], arcs.weight[epsilon], how.single(epsilon))
    stay = empty_routes(np.arange(size), np.arange(size), how)
    routes = concatenated(stay, repeated(merged(step, how), how, check))
    finals = how.plus(routes.src, routes.weight + arcs.final[routes.dst], routes.notes, size)
    return _joined(arcs, how, routes, finals, check)


def fold_through_hubs(arcs: Arcs, how: Arithmetic, every_state: bool = False) -> Folded:
    """Return a graph with the same totals, whose states are those of `arcs` and then the hubs.

    Each of the former has the alpha and, if a path can be there between two steps, the final weight
    that `fold` gives it. No hub is final. An arc has a copy into its own state and each hub that
    this reaches, from each state and hub that reaches the arc without passing a hub.

    With `every_state`, a path can be in any state between two steps, as after a leak.
    """
    size, real = len(arcs.start), _real(arcs)
    src, dst = arcs.src[real], arcs.dst[real]
    is_entered = (arcs.start > -np.inf) | every_state
    found = factor(arcs, how, np.bincount(dst, minlength=size) + is_entered)
    halves = _halves(found, how, src, size)
    if (count := _count_copies(halves, src, dst)) > _small_size(arcs):
        # Where most states reach most others, hubs can cost more arcs than they save.
        joined = joined_at_hubs(found, how, np.bincount(src, minlength=size), count)
        if joined is not None:
            halves = _halves(joined, how, src, size)
    before, after, states = halves
    if every_state:
        lowered = np.full(states, -np.inf)
        np.maximum.at(lowered, after.dst, after.weight + _FAINT)
        lowered[:size] = 0
        before = before._replace(weight=before.weight + lowered[before.src])
        after = after._replace(weight=after.weight - lowered[after.dst])
    require_within("states", states, "folding the epsilons would make {} states")
    require_foldable(_count_copies(halves, src, dst))

    origin, first = join(src, before.dst)
    copy, second = join(dst[origin], after.src)
    origin, first = real[origin[copy]], first[copy]
    del real, src, dst, copy  # Each is as large as the graph.
    weight = before.weight[first] + arcs.weight[origin] + after.weight[second]
    start, start_notes = how.plus(
        after.dst, arcs.start[after.src] + after.weight, after.notes, states
    )
    final, final_notes = _finals(found, how, states)
    return Folded(
        Arcs(before.src[first], after.dst[second], arcs.label[origin], weight, start, final),
        origin,
        arc_notes=how.times(before.notes[first], after.notes[second]),
        start_notes=start_notes,
        final_notes=final_notes,
        entries=after,
    )


class _Halves(NamedTuple):
    """Routes between a graph's states and its hubs, which are numbered after them."""

    before: Routes  # to join to the arcs that follow them
    after: Routes  # to join to the arcs before them: an empty one for each state, and into hubs
    states: int  # with the hubs


def _halves(found: Factored, how: Arithmetic, src: IntArray, size: int) -> _Halves:
    """`src` are the sources of the arcs that consume a step, among `size` states."""
    into, out = found.into_hubs.select(np.argsort(found.into_hubs.dst)), found.out_of_hubs
    hubs, hub = np.unique(into.dst, return_inverse=True)
    into = into._replace(dst=size + hub)
    before = concatenated(found.direct, out._replace(src=size + hubs.searchsorted(out.src)))
    # An arc that no path reaches stays too, so that its label is checked like any other.
    unreached = np.setdiff1d(src, before.dst)
    before = concatenated(before, empty_routes(unreached, unreached, how))
    after = concatenated(empty_routes(np.arange(size), np.arange(size), how), into)
    return _Halves(before, after, size + len(hubs))


def _count_copies(halves: _Halves, src: IntArray, dst: IntArray) -> int:
    return int(np.bincount(halves.before.dst)[src] @ np.bincount(halves.after.src)[dst])


def _small_size(arcs: Arcs) -> float:
    return min(max(_SMALL, _SMALL_GROWTH * (len(arcs.start) + len(arcs.src))), most_foldable())


def _real(arcs: Arcs) -> IntArray:
    """Return the possible arcs that consume a step."""
    return np.flatnonzero((arcs.weight > -np.inf) & (arcs.label != EPSILON))


def _finals(found: Factored, how: Arithmetic, size: int) -> tuple[FloatArray, Notes]:
    """Return [size] final weights, and their notes."""
    final, notes = np.full(size, -np.inf), np.full(size, how.nothing)
    final[found.endings.src], notes[found.endings.src] = found.endings.weight, found.endings.notes
    return final, notes


def _joined(
    arcs: Arcs, how: Arithmetic, routes: Routes, finals: tuple[FloatArray, Notes], check: SizeCheck
) -> Folded:
    """Join `routes`, the empty ones included, to the arcs that follow them."""
    real, (final, final_notes) = _real(arcs), finals
    arc, route = join(arcs.src[real], routes.dst, check)
    origin = real[arc]
    weight = routes.weight[route] + arcs.weight[origin]
    folded = Arcs(
        routes.src[route], arcs.dst[origin], arcs.label[origin], weight, arcs.start, final
    )
    start_notes = np.full(len(final), how.nothing)
    return Folded(folded, origin, routes.notes[route], start_notes, final_notes)
