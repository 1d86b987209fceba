"""Composition: the pairs of paths in which one graph reads what the other writes.

Between two matched labels, each graph may take epsilons alone, and every interleaving of those
would count the same pair of paths again. So the first graph's always go first. That rule is built
into the first graph's moves, and moving alone becomes a match with a self-loop of the other graph.
What remains is a plain product, searched breadth first, with array operations for a whole level.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch

from lattice._checks import instance
from lattice.graphs.algebra.draft import Draft, finish, outputs, pick, trimmed
from lattice.graphs.algebra.tables import merged, output_table
from lattice.graphs.core.arcs import EPSILON, IntArray, ranges
from lattice.graphs.graph import Graph, builds_graph
from lattice.graphs.symbols import SymbolTable
from lattice.limits import require_within

_FIRST_ALONE, _SECOND_ALONE, _LABELS = 0, 1, 2
"""The codes that moves match on. A label's is `label + _LABELS`."""
_WAIT = -1
"""The arc of a move in which a graph stays where it is."""
_BITS = 32
"""Two numbers are packed as `high << _BITS | low`."""
_LOW = (1 << _BITS) - 1
_MOST_PROBES = 2**20
"""About how many moves look for their matches at once."""


class _Moves(NamedTuple):
    """One graph's M moves, sorted by source state and then by code."""

    key: IntArray  # [M] source state and code, packed
    dst: IntArray  # [M]
    arc: IntArray  # [M]
    begin: IntArray  # [S] each state's first move
    degree: IntArray  # [S] how many moves it has
    starts: IntArray


class _Probes(NamedTuple):
    """P moves of one graph, and the range of the other graph's moves that each matches."""

    pair: IntArray  # [P] the pair of states that it leaves
    move: IntArray  # [P]
    begin: IntArray  # [P]
    number: IntArray  # [P] how many it matches

    def matches(self) -> tuple[IntArray, ...]:
        which, other_move = ranges(self.begin, self.number)
        return self.pair[which], self.move[which], other_move


@builds_graph
def compose(first: Graph, second: Graph) -> Graph:
    """Return the graph that reads what `first` reads, and writes what `second` makes of its output.

    It has exactly one path for each pair of paths that agree, with the sum of their weights, and no
    state that is on no path. An acceptor writes what it reads, so two acceptors give their
    intersection. Each graph remembers its index: only the first use of a large one takes long.

    >>> rename = Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0, output_labels=[5, 6])
    >>> six_five = Graph.from_arcs([(0, 1, 6), (1, 2, 5)], final=2)
    >>> compose(rename, six_five).label
    tensor([1, 0])
    """
    instance(first, Graph, "first")
    instance(second, Graph, "second")
    between = _table_between(first, second)
    left = first._remember("moves as first", lambda: _first_moves(first))
    right = second._remember("moves as second", lambda: _second_moves(second))
    states, src, dst, left_move, right_move = _search(left, right)
    order = np.argsort(states)
    ordered = states[order]
    left_state, right_state = states >> _BITS, states & _LOW
    label, left_weight = _read(first, first._arcs.label, left.arc[left_move])
    output, right_weight = _read(second, outputs(second), right.arc[right_move])
    is_copy = torch.from_numpy(left_state >= first.num_states)
    left_state %= max(first.num_states, 1)
    start = pick(first, "start", left_state) + pick(second, "start", right_state)
    draft = Draft(
        src=order[ordered.searchsorted(src)],
        dst=order[ordered.searchsorted(dst)],
        label=label,
        output=output,
        weight=left_weight + right_weight,
        start=start.masked_fill(is_copy, -np.inf),
        final=pick(first, "final", left_state) + pick(second, "final", right_state),
    )
    first_accepts = first._plain.output_labels is None
    second_accepts = second._plain.output_labels is None
    return finish(
        trimmed(draft)[0],
        first_accepts and second_accepts,
        between if first_accepts else first.symbols,
        between if second_accepts else second.output_symbols,
    )


def _table_between(first: Graph, second: Graph) -> SymbolTable | None:
    """Return the names of the labels that are matched."""
    written, read = output_table(first), second.symbols
    if written is None or read is None:
        return read if written is None else written
    return merged(written, read, ("the output of first", "the input of second"))


def _first_moves(graph: Graph) -> _Moves:
    """State S + s is a copy of s for after the second graph has moved alone: it has no epsilons."""
    arcs, size, written = graph._arcs, graph.num_states, outputs(graph)
    is_silent = written == EPSILON
    has_silent = np.bincount(arcs.src[is_silent], minlength=size) > 0
    has_other = np.bincount(arcs.src[~is_silent], minlength=size) > 0
    waits = np.flatnonzero(has_other | (arcs.final > -np.inf))
    split = waits[has_silent[waits]]
    copied = np.flatnonzero(~is_silent & has_silent[arcs.src])
    code = np.where(is_silent, _FIRST_ALONE, written + _LABELS)
    return _sorted(
        graph,
        2 * size,
        (arcs.src, arcs.dst, code, np.arange(graph.num_arcs)),
        (arcs.src[copied] + size, arcs.dst[copied], code[copied], copied),
        (waits, waits + size * has_silent[waits], _SECOND_ALONE, _WAIT),
        (split + size, split + size, _SECOND_ALONE, _WAIT),
    )


def _second_moves(graph: Graph) -> _Moves:
    arcs, states = graph._arcs, np.arange(graph.num_states)
    code = np.where(arcs.label == EPSILON, _SECOND_ALONE, arcs.label + _LABELS)
    return _sorted(
        graph,
        graph.num_states,
        (arcs.src, arcs.dst, code, np.arange(graph.num_arcs)),
        (states, states, _FIRST_ALONE, _WAIT),
    )


def _sorted(graph: Graph, size: int, *groups: tuple[IntArray | int, ...]) -> _Moves:
    """Index groups of moves, each (src, dst, code, arc)."""
    src, dst, code, arc = np.concatenate([np.broadcast_arrays(*group) for group in groups], axis=1)
    key, count = src << _BITS | code, np.bincount(src, minlength=size)
    order, starts = np.argsort(key, kind="stable"), np.flatnonzero(graph._arcs.start > -np.inf)
    return _Moves(key[order], dst[order], arc[order], count.cumsum() - count, count, starts)


def _search(left: _Moves, right: _Moves) -> tuple[IntArray, ...]:
    """Return the packed pairs of states in reach, then each arc's two ends and its two moves."""
    _require_states(len(left.starts) * len(right.starts))
    level = (left.starts[:, None] << _BITS | right.starts).ravel()
    seen, found, made = set(level.tolist()), [], 0
    while True:
        pair, left_move, right_move = _step(left, level >> _BITS, right, level & _LOW, made)
        made += len(pair)
        dst = left.dst[left_move] << _BITS | right.dst[right_move]
        found.append((level, level[pair], dst, left_move, right_move))
        fresh = set(dst.tolist()) - seen
        if not fresh:
            return tuple(np.concatenate(part) for part in zip(*found, strict=True))
        _require_states(len(seen) + len(fresh))
        seen |= fresh
        level = np.fromiter(fresh, np.int64, len(fresh))
        level.sort()


def _require_states(count: int) -> None:
    require_within("states", count, "composing would make at least {} states")


def _require_arcs(count: int) -> None:
    require_within("arcs", count, "composing would make at least {} arcs")


def _step(
    left: _Moves, left_state: IntArray, right: _Moves, right_state: IntArray, made: int
) -> tuple[IntArray, ...]:
    """Return (pair, left move, right move) for every match. The state with fewer moves asks.

    `made` is the number of matches so far, which count towards the limit on arcs.
    """
    left_asks = left.degree[left_state] <= right.degree[right_state]
    if left_asks.all():
        return _matches(left, left_state, right, right_state, made)
    theirs = np.flatnonzero(~left_asks)
    pair, right_move, left_move = _matches(
        right, right_state[theirs], left, left_state[theirs], made
    )
    found = theirs[pair], left_move, right_move
    if len(theirs) == len(left_asks):
        return found
    ours = np.flatnonzero(left_asks)
    made += len(pair)
    pair, left_move, right_move = _matches(left, left_state[ours], right, right_state[ours], made)
    more = ours[pair], left_move, right_move
    return tuple(np.concatenate(part) for part in zip(more, found, strict=True))


def _matches(
    asking: _Moves, state: IntArray, other: _Moves, other_state: IntArray, made: int
) -> tuple[IntArray, ...]:
    """Return (pair, asking move, other move). All matches are counted before any is made."""
    degree = asking.degree[state]

    def probe(piece: slice) -> _Probes:
        pair, move = ranges(asking.begin[state[piece]], degree[piece])
        pair += piece.start
        key = other_state[pair] << _BITS | asking.key[move] & _LOW
        begin = other.key.searchsorted(key)
        return _Probes(pair, move, begin, other.key.searchsorted(key, "right") - begin)

    if degree.sum() <= _MOST_PROBES:
        probes = probe(slice(0, None))
        _require_arcs(made + int(probes.number.sum()))
        return probes.matches()
    begins = np.flatnonzero(np.diff(degree.cumsum() // _MOST_PROBES, prepend=-1)).tolist()
    pieces = [slice(*ends) for ends in itertools.pairwise([*begins, len(state)])]
    for piece in pieces:
        made += int(probe(piece).number.sum())
        _require_arcs(made)
    found = [probe(piece).matches() for piece in pieces]
    return tuple(np.concatenate(part) for part in zip(*found, strict=True))


def _read(graph: Graph, labels: IntArray, arc: IntArray) -> tuple[IntArray, torch.Tensor]:
    """Return each move's label and weight: epsilon and 0 where the graph waits."""
    moves = np.flatnonzero(arc != _WAIT)
    label, weight = np.full(len(arc), EPSILON), torch.zeros(len(arc), dtype=torch.float64)
    label[moves], weight[moves] = labels[arc[moves]], pick(graph, "weight", arc[moves])
    return label, weight
