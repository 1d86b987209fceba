"""Intersecting an acceptor with an n-gram, in as many rounds as the n-gram's order.

`compose` takes a round for each arc of the longest path. But an n-gram's state follows from the
last few labels alone. So a search can begin at every state of the acceptor at once, without knowing
where the n-gram is, and knows that after a few arcs.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lattice.graphs.algebra.draft import draft_of, finish, trimmed
from lattice.graphs.core.arcs import Arcs, IntArray, distinct, ranges, stable_order
from lattice.graphs.graph import Graph, unchecked_graph
from lattice.limits import require_within

_BITS = 32
"""Two numbers are packed as `high << _BITS | low`."""
_LOW = (1 << _BITS) - 1
_MOST_CELLS = 2**22
"""Up to this many pairs of a node and a label, moves are looked up in a table."""


class _Tracker(NamedTuple):
    """The M moves between what may be known of the state of an n-gram with S states and A arcs.

    A node below S is that state. Each other node is a set of states.
    """

    key: IntArray  # [M + 1] `node * labels + label`, sorted; the last is above them all
    table: NDArray[np.int32] | None  # [nodes * labels] the move that has each key, or -1
    labels: int
    dst: IntArray  # [M]
    arc: IntArray  # [A] the arc of each of the first moves, which leave states
    anywhere: int  # the node that holds every state
    rounds: int  # this many moves from there always end in a state

    def find(self, key: IntArray) -> IntArray:
        """Return the move that has each key, or -1."""
        if self.table is not None:
            return self.table[key].astype(np.int64)
        move = self.key.searchsorted(key)
        return np.where(self.key[move] == key, move, -1)


class _Leaving(NamedTuple):
    """A graph's arcs by the state that they leave."""

    arc: IntArray  # [A]
    begin: IntArray  # [S]
    degree: IntArray  # [S]

    def follow(self, states: IntArray) -> tuple[IntArray, IntArray]:
        """Return every (i, arc) where the arc leaves `states[i]`."""
        degree = self.degree[states]
        require_within("arcs", degree.sum(), "composing would make at least {} arcs")
        which, place = ranges(self.begin[states], degree)
        return which, self.arc[place]


class _Step(NamedTuple):
    """The N ways to go on from some pairs, each a state of the acceptor and a node."""

    pair: IntArray  # [N] the one that it leaves
    arc: IntArray  # [N] of the acceptor
    move: IntArray  # [N]
    reached: IntArray  # [N] the next pair
    is_complete: bool  # whether every arc had a move


def intersect(arcs: Arcs, ngram: Graph) -> tuple[Graph, IntArray]:
    """Return what `compose` would, and the state of `arcs` that each state stands for, rising.

    Neither graph has epsilons, and `arcs` is connected. `ngram` starts in state 0, backs off
    nowhere, and has symbols for the labels of both.
    """
    model, leaving = ngram._arcs, _leaving(arcs, stable_order(arcs.src))
    tracker = ngram._remember(_Tracker, lambda: _tracker(ngram))

    def step(pairs: IntArray) -> _Step:
        pair, arc = leaving.follow(pairs >> _BITS)
        move = tracker.find(((pairs & _LOW) * tracker.labels)[pair] + arcs.label[arc])
        if not (is_complete := bool(move.min(initial=0) >= 0)):
            pair, arc, move = pair[move >= 0], arc[move >= 0], move[move >= 0]
        return _Step(pair, arc, move, arcs.dst[arc] << _BITS | tracker.dst[move], is_complete)

    starts = np.flatnonzero(arcs.start > -np.inf) << _BITS
    pairs = np.arange(len(arcs.start)) << _BITS | tracker.anywhere
    for _ in range(tracker.rounds):
        # A path from the start is shorter than the others in this round, but its state is known.
        pairs = distinct(np.append(step(pairs).reached, starts))
    last, state, history = step(pairs), pairs >> _BITS, pairs & _LOW
    both = Arcs(
        src=last.pair,
        dst=pairs.searchsorted(last.reached),
        label=arcs.label[last.arc],
        weight=arcs.weight[last.arc] + model.weight[tracker.arc[last.move]],
        start=arcs.start[state] + model.start[history],
        final=arcs.final[state] + model.final[history],
    )
    graph = unchecked_graph(both, None, ngram)
    if last.is_complete and np.array_equal(both.final > -np.inf, arcs.final[state] > -np.inf):
        return graph, state  # No path was cut off.
    draft, kept = trimmed(draft_of(graph))
    return finish(draft, True, ngram.symbols, None), state[kept]


def _leaving(arcs: Arcs, order: IntArray) -> _Leaving:
    degree = np.bincount(arcs.src, minlength=len(arcs.start))
    return _Leaving(order, degree.cumsum() - degree, degree)


def _tracker(ngram: Graph) -> _Tracker:
    """Follow all states at once along each label, until one is left."""
    assert ngram.symbols is not None
    model, size, labels = ngram._arcs, ngram.num_states, max(ngram.symbols.values()) + 1
    leaving = _leaving(model, stable_order(model.src * labels + model.label))
    keys, ends = [(model.src * labels + model.label)[leaving.arc]], [model.dst[leaving.arc]]
    state = np.arange(size if size > 1 else 0)  # with `node`: the members of the newest sets
    node, nodes = np.full_like(state, size), size + 1
    while len(state):
        member, arc = leaving.follow(state)
        key, move = np.unique(node[member] * labels + model.label[arc], return_inverse=True)
        members = distinct(move << _BITS | model.dst[arc])
        move, state = members >> _BITS, members & _LOW
        is_set = np.bincount(move) > 1
        dst = np.empty_like(key)
        dst[move] = state
        dst[is_set] = nodes + np.arange(is_set.sum())
        nodes += int(is_set.sum())
        node, state = dst[move[is_set[move]]], state[is_set[move]]
        keys.append(key)
        ends.append(dst)
    key, table = np.concatenate(keys), None
    if nodes * labels <= _MOST_CELLS:
        table = np.full(nodes * labels, -1, np.int32)
        table[key] = np.arange(len(key))
    return _Tracker(
        key=np.append(key, nodes * labels),
        table=table,
        labels=labels,
        dst=np.concatenate(ends),
        arc=leaving.arc,
        anywhere=size if size > 1 else 0,
        rounds=len(keys) - 1,
    )
