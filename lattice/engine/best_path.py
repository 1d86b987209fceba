"""The best path: its operator, and what `lattice.best_path` returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from lattice.engine.call import Call, Query, needs_gradient
from lattice.engine.checkpoints import best_path_within_budget
from lattice.engine.hub_tracer import HubTracer
from lattice.engine.operator import operator
from lattice.engine.packing import Graphs
from lattice.engine.sweeper import Sweeper
from lattice.graphs.batch import GraphBatch, compiled_of
from lattice.graphs.core.stand_ins import has_hubs, outputs_along, outputs_along_stored
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.incoming import Incoming

Tensor = torch.Tensor


class Decoded(NamedTuple):
    """The tensors behind a `BestPath`. In padding, and without a finite total, indices are -1."""

    total: Tensor  # [B] float64
    labels: Tensor  # [B, T]
    states: Tensor  # [B, T] after each step
    arcs: Tensor  # [B, T] as `Incoming.number`
    first: Tensor  # [B] the state before the first step
    counts: Tensor  # [B, L] how often the path takes each learned weight, or [B, 0]


class BestPath:
    """The best path of each of B sequences, as `best_path` returns it.

    Where `score` is not finite, there is no path.

    Attributes:
        score: [B], differentiable.
        labels: [B, T] the label that each step takes; -1 in padding, and without a path.
        states: [B, T] the state after each step; likewise.

    >>> import lattice
    >>> graph = Graph.from_arcs([(0, 1, 0), (1, 1, 1)], final=1)
    >>> lattice.best_path(torch.zeros(1, 3, 2), graph, [2])
    BestPath(score=tensor([0.]), labels=tensor([[ 0,  1, -1]]), states=tensor([[ 1,  1, -1]]))
    """

    score: Tensor
    labels: Tensor
    states: Tensor
    _arcs: Tensor
    _first: Tensor
    _graphs: Graph | GraphBatch | tuple[Graph, ...]
    _outputs: list[list[int]] | None = None  # in place of those three, after pickling

    @property
    def output_labels(self) -> list[list[int]]:
        """The output labels along each path, those of its epsilons included, without any -1.

        A graph that has no output labels gives its labels.
        """
        if self._outputs is not None:
            return [list(labels) for labels in self._outputs]
        return self._read_outputs(outputs_along, self._first)

    def _read_outputs(self, along: Callable[..., list[int]], ends: Tensor) -> list[list[int]]:
        """`ends` [B] is the state that `along` needs of each path, or -1 without a path."""
        graphs = self._graphs
        if isinstance(graphs, GraphBatch) and compiled_of(graphs).graphs is None:
            return [[label for label in path if label >= 0] for path in self.labels.tolist()]
        arcs = self._arcs.numpy(force=True)
        listed = [graphs] if isinstance(graphs, Graph) else list(graphs)
        listed = listed * len(ends) if len(listed) == 1 else listed  # One may serve them all.
        return [
            [] if end < 0 else along(graph, np.compress(path >= 0, path), end)
            for graph, path, end in zip(listed, arcs, ends.tolist(), strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        # The arcs' numbers are not stored, as they depend on how the epsilons were folded.
        fields = {"score": self.score, "labels": self.labels, "states": self.states}
        return {**fields, "_outputs": self.output_labels}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_outputs" not in state:  # The first format has graphs, arcs and last states instead.
            self._outputs = self._read_outputs(outputs_along_stored, state["_last"])

    def __repr__(self) -> str:
        return f"BestPath(score={self.score!r}, labels={self.labels!r}, states={self.states!r})"


def as_best_path(decoded: Decoded, graphs: Graphs, score: Tensor) -> BestPath:
    """Return `decoded` for users, on the device of `score`."""
    path = BestPath()
    path.score = score
    path.labels, path.states = decoded.labels.to(score.device), decoded.states.to(score.device)
    path._arcs, path._first = decoded.arcs, decoded.first
    path._graphs = graphs if isinstance(graphs, (Graph, GraphBatch)) else tuple(graphs)
    return path


def decode(query: Query) -> Decoded:
    """Return the paths that the query's `Selective` semiring keeps, with differentiable totals."""
    scores, learned, counts = query.scores, query.learned, needs_gradient(query.learned)
    weights = None if learned is None else learned.detach()
    found = _best_path(scores.detach(), weights, query.call, counts)
    # With the path held fixed, the total is a plain sum. These terms are 0, and bring its gradient.
    total = found.total
    if needs_gradient(scores):
        taken = scores_along(scores, found.labels)
        total = total + (taken - taken.detach()).sum(1)
    if counts and learned is not None:
        change = torch.where(found.counts > 0, learned - learned.detach(), 0.0)
        total = total + (found.counts * change).sum(1)
    return found._replace(total=total)


def scores_along(scores: Tensor, labels: Tensor) -> Tensor:
    """Return [B, T]: the score of each label, and 0 where that is -1."""
    return torch.where(labels < 0, 0.0, scores.gather(2, labels.clamp(min=0)[:, :, None])[:, :, 0])


def _empty(scores: Tensor, learned: Tensor | None, counts: bool, **_: object) -> Decoded:
    size, steps, _classes = scores.shape
    counted = learned.shape[1] if counts and learned is not None else 0
    labels, states, arcs = (scores.new_empty(size, steps, dtype=torch.int64) for _ in range(3))
    total = scores.new_empty(size, dtype=torch.float64)
    return Decoded(
        total, labels, states, arcs, arcs.new_empty(size), total.new_empty(size, counted)
    )


@operator(_empty)
def _best_path(scores: Tensor, learned: Tensor | None, call: Call, counts: bool) -> Decoded:
    if len(scores) == 0:
        return _empty(scores, learned, counts)
    return trace_best(scores, learned, call, counts)


def trace_best(scores: Tensor, learned: Tensor | None, call: Call, counts: bool) -> Decoded:
    """Find the best paths of a batch that is not empty, from inside an operator."""
    size, steps, _ = scores.shape
    sweeper = Sweeper(scores, learned, call)
    weights, incoming = sweeper.weights, sweeper.incoming()
    graphs = () if sweeper.given.graphs is None else sweeper.given.distinct_graphs()
    tracer = HubTracer(sweeper.backend, graphs) if any(map(has_hubs, graphs)) else sweeper.backend
    total, taken, first = best_path_within_budget(tracer, sweeper.sweep, incoming)
    labels, states, arcs = _fields_along(incoming, taken)
    counted = total.new_empty(size, 0)
    if counts and weights is not None:
        visited = torch.cat([first[:, None], states], 1)
        last = visited.gather(1, call.lengths.clamp(0, steps)[:, None])[:, 0]
        counted = weights.path_counts(first, last, arcs)
    return Decoded(total, labels, states, arcs, first, counted)


def _fields_along(incoming: Incoming, taken: Tensor) -> list[Tensor]:
    """Return the label, `dst` and number of the [B, T] arcs `taken`, and -1 where that is -1."""
    (graphs, arcs), missing = incoming.label.shape, taken >> 63  # -1 has all bits set.
    first = torch.arange(graphs, device=taken.device)[:, None]
    place = taken.clamp(min=0).add_(first, alpha=arcs).flatten()
    return [
        part.flatten().index_select(0, place).view(taken.shape).bitwise_or_(missing)
        for part in (incoming.label, incoming.dst, incoming.number)
    ]
