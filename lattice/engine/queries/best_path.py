"""The best path: its operator, and what `lattice.best_path` returns."""

from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lattice.engine.call import Call, Query, needs_gradient
from lattice.engine.operators.operator import operator
from lattice.engine.prepared import Prepared
from lattice.engine.queries.epsilon_paths import own_states, stand_ins
from lattice.engine.queries.paths import weight_numbers, with_gradient
from lattice.graphs.batch import read_graphs
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.epsilon.stand_ins import as_first_stored, outputs_along
from lattice.graphs.structure.base import Structure


class Viterbi(NamedTuple):
    """The tensors behind a `BestPath`: those of a `Backtrace`, and one more."""

    total: Tensor
    first: Tensor
    labels: Tensor
    states: Tensor
    arcs: Tensor
    numbers: Tensor | None  # [B, 1, T + 2]: see `weight_numbers`


class BestPath:
    """The best path of each of B sequences, as `best_path` returns it.

    Where `score` is not finite, there is no path.

    Attributes:
        score: [B], differentiable.
        labels: [B, T] the label that each step takes; -1 in padding, and without a path.
        states: [B, T] the state after each step; likewise.

    >>> graph = lattice.Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)
    >>> lattice.best_path(torch.zeros(1, 3, 2), graph, [2])
    BestPath(score=tensor([0.]), labels=tensor([[ 0,  1, -1]]), states=tensor([[ 1,  1, -1]]))
    """

    score: Tensor
    labels: Tensor
    states: Tensor
    _arcs: Tensor
    _first: Tensor
    _structure: Structure
    _outputs: list[list[int]] | None = None  # in place of those three, after pickling

    @property
    def output_labels(self) -> list[list[int]]:
        """The output labels along each path, those of its epsilons included, without any -1.

        A graph that has no output labels gives its labels.
        """
        if self._outputs is not None:
            return [list(labels) for labels in self._outputs]
        return self._read_outputs(self._structure.graphs, self._first)

    def _read_outputs(self, graphs: Sequence[PlainGraph], first: Tensor) -> list[list[int]]:
        if not graphs:
            return [[label for label in path if label >= 0] for path in self.labels.tolist()]
        listed = [*graphs] * (len(first) // len(graphs))  # One may serve them all.
        return [
            [] if state < 0 else outputs_along(graph, np.compress(path >= 0, path), state)
            for graph, path, state in zip(
                listed, self._arcs.numpy(force=True), first.tolist(), strict=True
            )
        ]

    def __getstate__(self) -> dict[str, Any]:
        # The arcs' numbers are not stored, as they depend on how the epsilons were folded.
        fields = {"score": self.score, "labels": self.labels, "states": self.states}
        return {**fields, "_outputs": self.output_labels}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_outputs" not in state:  # The first format has graphs, arcs and last states instead.
            graphs = state["_graphs"]
            size = len(graphs) if isinstance(graphs, Sized) else 1
            plain = read_graphs(graphs, "graphs", size)[0].structure.graphs
            # Only a path without steps needs its first state, which is then its last.
            self._outputs = self._read_outputs([*map(as_first_stored, plain)], state["_last"])

    def __repr__(self) -> str:
        return f"BestPath(score={self.score!r}, labels={self.labels!r}, states={self.states!r})"


def as_best_path(found: Viterbi, structure: Structure, score: Tensor) -> BestPath:
    """Return `found` for users, on the device of `score`."""
    path = BestPath()
    path.score = score
    path.labels, path.states = found.labels.to(score.device), found.states.to(score.device)
    path._arcs, path._first, path._structure = found.arcs, found.first, structure
    return path


def viterbi(query: Query) -> Viterbi:
    """Return the paths that the query's `Selective` semiring keeps, with differentiable totals."""
    scores, weights, call = query
    with_numbers = needs_gradient(weights)
    if not (with_numbers or needs_gradient(scores)):
        return _best_path(scores, weights, call, False)
    found = _best_path(
        scores.detach(), None if weights is None else weights.detach(), call, with_numbers
    )
    total = with_gradient(found.total[:, None], query, found.labels[:, None], found.numbers)
    return found._replace(total=total[:, 0])


def _empty(scores: Tensor, weights: Tensor | None, call: Call, with_numbers: bool) -> Viterbi:
    size, steps, _ = scores.shape
    labels, states, arcs = (scores.new_empty(size, steps, dtype=torch.int64) for _ in range(3))
    total, first = scores.new_empty(size, dtype=torch.float64), arcs.new_empty(size)
    numbers = arcs.new_empty(size, 1, steps + 2) if with_numbers else None
    return Viterbi(total, first, labels, states, arcs, numbers)


@operator(_empty)
def _best_path(scores: Tensor, weights: Tensor | None, call: Call, with_numbers: bool) -> Viterbi:
    prepared, numbers = Prepared(scores, weights, call), None
    total, first, labels, states, arcs = prepared.best_path()
    if with_numbers:
        visited = torch.cat([first[:, None], states], 1)
        last = visited.gather(1, call.lengths.clamp(0, scores.shape[1])[:, None])
        numbers = weight_numbers(prepared, first[:, None], last, arcs[:, None])
    if folded := stand_ins(prepared):
        states = own_states(states, arcs, folded)
    return Viterbi(total, first, labels, states, arcs, numbers)
