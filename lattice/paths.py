"""What `best_path` returns."""

import numpy as np
import torch

from lattice.engine.backends import result_for
from lattice.engine.packing import Graphs
from lattice.engine.paths import Paths
from lattice.graphs.batch import GraphBatch
from lattice.graphs.graph import Graph
from lattice.graphs.stand_ins import outputs_along


class BestPath:
    """The best path of each of B sequences. Where `score` is not finite, there is none.

    Attributes:
        score: [B], differentiable.
        labels: [B, T] the label that each step takes; -1 in padding, and without a path.
        states: [B, T] the state after each step; likewise.
    """

    def __init__(self, paths: Paths, graphs: Graphs, scores: torch.Tensor) -> None:
        self.score = result_for(scores, paths.total)
        self.labels, self.states = paths.labels.to(scores.device), paths.states.to(scores.device)
        self._arcs, self._last = paths.arcs, paths.last
        self._graphs = graphs if isinstance(graphs, (Graph, GraphBatch)) else tuple(graphs)

    @property
    def output_labels(self) -> list[list[int]]:
        """The output labels along each path, those of its epsilons included, without any -1.

        A graph that has no output labels gives its labels.
        """
        graphs = self._graphs
        if isinstance(graphs, GraphBatch) and graphs._graphs is None:
            return [[label for label in row if label >= 0] for row in self.labels.tolist()]
        arcs, ends = self._arcs.numpy(force=True), self._last.tolist()
        listed = [graphs] * len(ends) if isinstance(graphs, Graph) else graphs
        return [
            [] if last < 0 else outputs_along(graph, np.compress(row >= 0, row), last)
            for graph, row, last in zip(listed, arcs, ends, strict=True)
        ]

    def __repr__(self) -> str:
        return f"BestPath(score={self.score!r}, labels={self.labels!r}, states={self.states!r})"
