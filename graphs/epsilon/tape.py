"""Folding epsilons in `Log` while recording how, so that results lead back to the user's arcs.

Each route that folding makes is a node: an arc, one node followed by another, or a choice among
nodes. A count of a node is then shared out to its parts, and a drawn path makes its choices.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from lattice.graphs.core.arcs import FloatArray, IntArray, log_sum_by, ranges, stable_order
from lattice.graphs.epsilon.folding import Folded
from lattice.graphs.epsilon.routes import Notes, Sum

_MOST_AT_ONCE = 2**24
"""Sequences are handled in groups that need about this many numbers."""


class _Layer(NamedTuple):
    """N nodes, numbered from `begin`, that have P earlier nodes as their parts."""

    begin: int
    first: IntArray  # [N + 1] where each node's parts begin
    part: IntArray  # [P]
    log_share: FloatArray  # [P] the log of how often the node takes that part
    is_choice: bool  # whether a node takes one of its parts, rather than all

    @property
    def nodes(self) -> slice:
        return slice(self.begin, self.begin + len(self.first) - 1)

    def matrix(self) -> tuple[IntArray, Any]:
        """Return the D distinct parts, and the [N, D] shares."""
        parts, column = np.unique(self.part, return_inverse=True)
        shape = len(self.first) - 1, len(parts)
        return parts, csr_array((np.exp(self.log_share), column, self.first), shape=shape)


class Tape:
    """An `Arithmetic` like `Sum`, whose notes are nodes. The first nodes are the graph's arcs."""

    nothing: float = -1
    divergent = Sum.divergent

    def __init__(self, num_arcs: int) -> None:
        self.size = self.num_arcs = num_arcs
        self.layers: list[_Layer] = []

    def single(self, arc: IntArray) -> Notes:
        return arc

    def times(self, first: Notes, second: Notes) -> Notes:
        notes: Notes = np.maximum(first, second)  # That is right if either is nothing.
        both = np.flatnonzero(np.minimum(first, second) >= 0)
        parts = np.stack([first[both], second[both]], 1).ravel()
        notes[both] = self._add(np.full(len(both), 2), parts, np.zeros(len(parts)), is_choice=False)
        return notes

    def plus(
        self, group: IntArray, weight: FloatArray, notes: Notes, size: int
    ) -> tuple[FloatArray, Notes]:
        total, merged = log_sum_by(group, weight, size), np.full(size, -1)
        possible = np.flatnonzero(weight > -np.inf)
        count = np.bincount(group[possible], minlength=size)
        merged[group[possible]] = notes[possible]  # That is right for a group of one.
        rivals = possible[count[group[possible]] > 1]
        rivals = rivals[stable_order(group[rivals])]
        log_share = weight[rivals] - total[group[rivals]]
        merged[count > 1] = self._add(count[count > 1], notes[rivals], log_share, is_choice=True)
        return total, merged

    def _add(
        self, count: IntArray, part: IntArray, log_share: FloatArray, *, is_choice: bool
    ) -> IntArray:
        begin, self.size = self.size, self.size + len(count)
        if len(count):
            first = np.concatenate([[0], count.cumsum()])
            self.layers.append(_Layer(begin, first, part, log_share, is_choice))
        return np.arange(begin, self.size)


class Unfolding:
    """Reads a `Tape` back. A folded graph's places are its S starts, S finals and arcs."""

    def __init__(self, folded: Folded, tape: Tape) -> None:
        arcs = tape.times(folded.arc_notes, folded.origin)
        self._node = np.concatenate([folded.start_notes, folded.final_notes, arcs])  # by place
        # An array of nodes has one spare row at its end, where the index -1 for nothing lands.
        self._layers, self._rows, self.num_arcs = tape.layers, tape.size + 1, tape.num_arcs

    def unfold_counts(self, counts: FloatArray) -> FloatArray:
        """Return [B, the user's arcs], given how often paths take each place, [B, places]."""
        result, used = [], self._used_by_places()
        for group in self._groups(counts):
            by_node = used.T @ group.T
            for nodes, parts, shares in reversed(self._matrices):
                by_node[parts] += shares.T @ by_node[nodes]
            result.append(by_node[: self.num_arcs].T)
        return np.concatenate(result)

    def fold_values(self, values: FloatArray) -> FloatArray:
        """The transpose of `unfold_counts`: each place's mean sum of its arcs' `values`."""
        result, used = [], self._used_by_places()
        for group in self._groups(values):
            by_node = np.zeros((self._rows, len(group)))
            by_node[: self.num_arcs] = group.T
            for nodes, parts, shares in self._matrices:
                by_node[nodes] = shares @ by_node[parts]
            result.append((used @ by_node).T)
        return np.concatenate(result)

    def draw_routes(self, places: IntArray, random: np.random.Generator) -> FloatArray:
        """Draw the epsilons of K paths through `places` [K, N], where -1 is none.

        Returns [K]: the log-probability of those choices. A place's weight is the total of its
        routes, so adding that to a path's score makes it the score of the routes drawn.
        """
        varies = self._varies
        nodes = np.where(places < 0, -1, self._node[places])
        is_open = varies[nodes]
        path, node = np.nonzero(is_open)[0], nodes[is_open]
        result = np.zeros(len(places))
        for layer in reversed(self._layers):
            is_here = node >= layer.begin
            if not is_here.any():
                continue
            here, own = path[is_here], node[is_here] - layer.begin
            begin, end = layer.first[own], layer.first[own + 1]
            if layer.is_choice:
                # Each node's shares add up to 1, so those before node n add up to n.
                ends = np.exp(layer.log_share).cumsum()
                taken = ends.searchsorted(own + random.random(len(own))).clip(begin, end - 1)
                result += np.bincount(here, layer.log_share[taken], len(result))
            else:
                owner, taken = ranges(begin, end - begin)
                here = here[owner]
            is_open = varies[layer.part[taken]]
            path = np.concatenate([path[~is_here], here[is_open]])
            node = np.concatenate([node[~is_here], layer.part[taken[is_open]]])
        return result

    @functools.cached_property
    def _varies(self) -> Any:
        """Whether each node stands for more than one route."""
        varies = np.zeros(self._rows, bool)
        for layer in self._layers:
            inside = np.logical_or.reduceat(varies[layer.part], layer.first[:-1])
            varies[layer.nodes] = inside | layer.is_choice
        return varies

    @functools.cached_property
    def _matrices(self) -> list[tuple[slice, IntArray, Any]]:
        return [(each.nodes, *each.matrix()) for each in self._layers]

    def _used_by_places(self) -> Any:
        """Return [places, rows], with a 1 at each place's node."""
        count = len(self._node)
        entries = np.ones(count), self._node % self._rows, np.arange(count + 1)
        return csr_array(entries, shape=(count, self._rows))

    def _groups(self, rows: FloatArray) -> list[FloatArray]:
        size = max(_MOST_AT_ONCE // self._rows, 1)
        return [rows[begin : begin + size] for begin in range(0, len(rows), size)]
