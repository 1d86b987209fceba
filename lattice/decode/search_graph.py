"""A graph's arcs, arranged for the search."""

import numpy as np

from lattice.errors import InputError
from lattice.graphs.core.arcs import EPSILON, Arcs, IntArray, links, ranges
from lattice.graphs.epsilon.elimination import factor
from lattice.graphs.epsilon.routes import BestWeight
from lattice.kernels.interface.search import ARC, NONE, STATE, SearchGraph
from lattice.semirings import Tropical

_WRITING_ROUNDS = 16
"""A cycle of epsilons that writes words can give any number of hypotheses. At each step, a way may
take this many more of its arcs than are needed to visit its states."""


def arrange(
    arcs: Arcs, outputs: IntArray, silence: list[int], word_score: float | None
) -> SearchGraph:
    """`word_score` is what each of the `outputs` [A] adds, if that is always the same."""
    size, starts = len(arcs.start), np.flatnonzero(arcs.start > -np.inf)
    width = int(arcs.label.max(initial=0)) + 1
    possible = arcs.weight > -np.inf
    arcs, outputs = arcs.select(possible), outputs[possible]
    src = np.concatenate([arcs.src, np.full(len(starts), size)])
    table = np.empty(len(src), ARC)
    table["dst"] = np.concatenate([arcs.dst, starts])
    table["label"] = np.concatenate([arcs.label, np.zeros_like(starts)])
    table["output"] = np.concatenate([outputs, np.full_like(starts, NONE)])
    table["weight"] = np.concatenate([arcs.weight, arcs.start[starts]])
    takes_step = table["label"] != EPSILON

    states = np.zeros(size + 1, STATE)
    degree = np.bincount(src, minlength=size + 1)
    states["epsilons_end"] = degree.cumsum()
    states["first"] = states["epsilons_end"] - degree
    states["end"] = states["first"] + np.bincount(src[takes_step], minlength=size + 1)
    best = np.full(size + 1, -np.inf)
    np.maximum.at(best, src[takes_step], table["weight"][takes_step])
    states["best_weight"], states["final"] = best, np.append(arcs.final, -np.inf)
    if (is_epsilon := arcs.label == EPSILON).any():
        order = _order_epsilons(arcs.select(is_epsilon), outputs[is_epsilon] != NONE, word_score)
        states["level"][:size], states["rounds"][:size] = order

    is_silence = np.zeros(width, bool)
    is_silence[[label for label in silence if label < width]] = True
    by_place = np.argsort((src << 32) + table["label"].astype(np.uint32), kind="stable")
    return SearchGraph(states, table[by_place], is_silence, loops_write=True)


def collapsing(outputs: list[list[int]], blank: int, is_silent: list[bool]) -> SearchGraph:
    """Return the graph that takes any columns, and writes once for each run of equal ones.

    A run of column c writes one of `outputs[c]`. The state is the last column. All states have the
    same arcs, so the graph is as small for 5,000 columns as a table of them.
    """
    size = len(outputs)
    arcs = [(at, at, output, 0.0) for at, own in enumerate(outputs) for output in own]
    states = np.zeros(size + 1, STATE)
    states["end"] = states["epsilons_end"] = len(arcs)
    states[size] = len(arcs), len(arcs) + 1, len(arcs) + 1, 0, 0, 0.0, -np.inf
    table = np.array([*arcs, (blank, 0, NONE, 0.0)], ARC)
    return SearchGraph(states, table, np.array(is_silent), loops_write=False)


def in_a_row(outputs: list[list[int]], is_silent: list[bool]) -> SearchGraph:
    """Return the graph whose step t writes one of `outputs[t]`. Its label is 1 if it is silent."""
    arcs = [
        (at + 1, is_silent[at], output, 0.0) for at, own in enumerate(outputs) for output in own
    ]
    states = np.zeros(len(outputs) + 2, STATE)
    states["end"] = states["epsilons_end"] = ends = np.cumsum([*map(len, outputs), 0, 1])
    states["first"][1:] = ends[:-1]
    table = np.array([*arcs, (0, 0, NONE, 0.0)], ARC)
    return SearchGraph(states, table, np.array([False, True]), loops_write=True)


def _order_epsilons(
    epsilons: Arcs, writes: "np.typing.NDArray[np.bool_]", word_score: float | None
) -> tuple[IntArray, IntArray]:
    """Return each state's level and rounds."""
    from scipy.sparse.csgraph import connected_components

    size = len(epsilons.start)
    count, group = connected_components(
        links(epsilons.src, epsilons.dst, size), connection="strong"
    )
    src, dst = group[epsilons.src], group[epsilons.dst]
    inner = src == dst
    gains = epsilons._replace(weight=epsilons.weight + writes * (word_score or 0.0)).select(inner)
    if (gains.weight > 0).any():
        try:
            factor(gains, BestWeight(Tropical()), np.ones(size, np.int64))
        except InputError as error:
            raise InputError(f"{'with word_score, ' * bool(word_score)}{error}") from None
    rounds = np.bincount(group) - 1
    rounds[src[inner & writes]] += _WRITING_ROUNDS
    return _depths(src[~inner], dst[~inner], count)[group], rounds[group]


def _depths(src: IntArray, dst: IntArray, size: int) -> IntArray:
    """Return the most arcs on a path to each state of a graph without cycles."""
    dst, degree = dst[src.argsort()], np.bincount(src, minlength=size)
    first, waiting = degree.cumsum() - degree, np.bincount(dst, minlength=size)
    depths, ready, depth = np.zeros(size, np.int64), np.flatnonzero(waiting == 0), 0
    while len(ready):
        depths[ready], depth = depth, depth + 1
        reached = dst[ranges(first[ready], degree[ready])[1]]
        np.subtract.at(waiting, reached, 1)
        ready = np.unique(reached[waiting[reached] == 0])
    return depths
