"""All the routes of a graph, without listing every pair of states that they connect.

A route leads from an arrival, where a path is after a step or at its start, to a departure, where
it takes its next step. States are eliminated in turn, as in Gaussian elimination: each route into a
state is joined to each route out of it. That counts every route once, at the last of its states to
go. Where this would join many arrivals to many departures, the two halves are kept apart instead,
and the state is a hub.

Each round eliminates, with array operations, all states that are cheaper than their neighbours. So
a chain of n epsilons takes about log n rounds, and the busiest states go last.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lattice.graphs.core.arcs import EPSILON, Arcs, IntArray, running_total
from lattice.graphs.epsilon.routes import (
    Arithmetic,
    Routes,
    concatenated,
    empty_routes,
    followed,
    merged,
    repeated,
    require_foldable,
)
from lattice.limits import limit_on, require_within

_LEAST_SAVING = 2.0
"""A state becomes a hub if that divides the arcs that it causes by more than this."""

_MOST_JOINED = 2**20
"""About how many pairs of routes `joined_at_hubs` joins at once."""


class Factored(NamedTuple):
    """Each route from an arrival to a departure is either direct, or two halves at one hub."""

    direct: Routes  # from arrivals to departures
    into_hubs: Routes  # from arrivals to hubs
    out_of_hubs: Routes  # from hubs to departures
    endings: Routes  # at most one from each arrival, with the final weights that it reaches


def factor(arcs: Arcs, how: Arithmetic, arrivals: IntArray) -> Factored:
    """Return the routes of `arcs`.

    `arrivals` [S] is how many arcs a route from each state to a hub would cost. It is 0 for a state
    whose routes are not wanted.
    """
    size, possible = len(arcs.start), arcs.weight > -np.inf
    departures = np.bincount(arcs.src[possible & (arcs.label != EPSILON)], minlength=size)
    epsilon = np.flatnonzero(possible & (arcs.label == EPSILON))
    arriving, departing = np.flatnonzero(arrivals), np.flatnonzero(departures)
    ending = np.flatnonzero(arcs.final > -np.inf)
    # Three kinds of ends are never eliminated. `size` ends every path. As a `src`, `outside + s` is
    # the arrival at state s, and as a `dst` it is the departure from there.
    outside = size + 1
    pending = concatenated(
        Routes(arcs.src[epsilon], arcs.dst[epsilon], arcs.weight[epsilon], how.single(epsilon)),
        empty_routes(outside + arriving, arriving, how),
        empty_routes(departing, outside + departing, how),
        empty_routes(ending, np.full_like(ending, size), how)._replace(weight=arcs.final[ending]),
    )
    nothing = pending.select(np.zeros(0, np.int64))
    complete, into_hubs, out_of_hubs = [nothing], [nothing], [nothing]
    rng, check, given = np.random.default_rng(0), running_total(require_foldable), len(pending.src)
    while len(pending.src):
        pending = merged(pending, how)
        goes, is_hub = _choose(pending, arrivals, departures, rng)
        if len(pending.src) > 2 * given:
            _require_an_end(pending, goes, size)
        enters, leaves = goes[pending.dst], goes[pending.src]
        into, out = pending.select(enters & ~leaves), pending.select(leaves & ~enters)
        if (is_loop := enters & leaves).any():
            cycles = repeated(pending.select(is_loop), how, require_foldable)
            into = merged(concatenated(into, followed(into, cycles, how, check)), how)
        is_half, departs = is_hub[into.dst] & (into.src >= outside), out.dst >= outside
        into_hubs.append(into.select(is_half))
        out_of_hubs.append(out.select(is_hub[out.src] & departs))
        pending = concatenated(
            pending.select(~enters & ~leaves),
            followed(into.select(~is_half), out, how, check),
            followed(into_hubs[-1], out.select(~departs), how, check),
        )
        is_complete = (pending.src >= outside) & (pending.dst >= size)
        complete.append(pending.select(is_complete))
        pending = pending.select(~is_complete)

    whole, into, out = (concatenated(*each) for each in (complete, into_hubs, out_of_hubs))
    whole = merged(whole._replace(src=whole.src - outside), how)
    direct = whole.select(whole.dst >= outside)
    return Factored(
        direct=direct._replace(dst=direct.dst - outside),
        into_hubs=into._replace(src=into.src - outside),
        out_of_hubs=out._replace(dst=out.dst - outside),
        endings=whole.select(whole.dst == size),
    )


def _require_an_end(routes: Routes, goes: NDArray[np.bool_], size: int) -> None:
    """Refuse a tangle that no hub resolves: its routes multiply, and few states go in a round."""
    remaining = np.flatnonzero(np.bincount(routes.dst, minlength=size)[:size])
    rounds = len(remaining) / max(1, int(goes[remaining].sum()))
    # If n states are all linked, n rounds handle n^2, (n - 1)^2, ... routes: a third of n^3.
    work = len(routes.src) * rounds / 3
    require_within("arcs", work, "folding the epsilons would make about {} arcs along the way")


def joined_at_hubs(
    found: Factored, how: Arithmetic, departures: IntArray, most: int
) -> Factored | None:
    """Join the halves at every hub, if the routes then cause at most `most` arcs.

    A route causes the `departures` [S] arcs that follow it. Where many hubs lie between two states,
    their routes become one, so a few arrivals are joined at a time.
    """
    into, out = found.into_hubs.select(np.argsort(found.into_hubs.src)), found.out_of_hubs
    work = np.bincount(into.src, np.bincount(out.src, minlength=len(departures))[into.dst])
    if work.sum() > limit_on("arcs"):
        return None
    piece = (work.cumsum() // _MOST_JOINED)[into.src]
    parts, count = [found.direct], int(departures[found.direct.dst].sum())
    for part in np.split(np.arange(len(piece)), np.flatnonzero(np.diff(piece)) + 1):
        parts.append(merged(followed(into.select(part), out, how, require_foldable), how))
        count += int(departures[parts[-1].dst].sum())
        if count > most:
            return None
    nothing = into.select(np.zeros(0, np.int64))
    return Factored(merged(concatenated(*parts), how), nothing, nothing, found.endings)


def _choose(
    routes: Routes, arrivals: IntArray, departures: IntArray, rng: np.random.Generator
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return [2 S + 1] twice: the states to eliminate, no two of them neighbours, and the hubs."""
    src, dst, size = routes.src, routes.dst, len(arrivals)
    outside = size + 1
    is_inner = (src < size) & (dst < size) & (src != dst)
    before, after, arrives, departs = src[is_inner], dst[is_inner], src >= outside, dst >= outside
    fan_in, fan_out = np.bincount(after, minlength=size), np.bincount(before, minlength=size)
    arcs_in = np.bincount(dst[arrives], arrivals[src[arrives] - outside], size)
    arcs_out = np.bincount(src[departs], departures[dst[departs] - outside], size)
    handed_on = fan_in * (arcs_out + fan_out) + arcs_in * fan_out
    # Among similar costs the order is random, or else a chain would lose one state in each round.
    cost = np.floor(np.log2(handed_on + 1)) + rng.random(size)
    goes, is_hub = np.zeros((2, outside + size), bool)
    goes[:size] = True
    goes[np.where(cost[before] > cost[after], before, after)] = False
    arcs_if_joined = np.bincount(dst[arrives], minlength=size) * arcs_out
    is_hub[:size] = goes[:size] & (arcs_if_joined > _LEAST_SAVING * (arcs_in + arcs_out))
    return goes, is_hub
