"""Tracing best paths back through graphs with hubs, whose ties no order of arcs can break.

A tie goes to the lowest of the user's states, but which state's path has won a hub changes from
step to step. So the back end only computes alpha, and the walk back runs on the host.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lattice.graphs.core.hub_graph import HubGraph, highest
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.incoming import Incoming
from lattice.kernels.interface import Backend, Backtrace, Sweep
from lattice.semirings import Selective


class HubTracer:
    """The part of a `Backend` that a best path needs. Its paths never rest in a hub."""

    def __init__(self, backend: Backend, graphs: Sequence[Graph]) -> None:
        self._backend, self._graphs = backend, graphs

    def row_bytes(self, sweep: Sweep) -> int:
        """Count the back end's own row, and the copy that `alphas` returns."""
        return self._backend.row_bytes(sweep) + 8 * len(sweep.scores) * sweep.start.shape[1]

    def advance(self, sweep: Sweep, later_steps: int) -> torch.Tensor:
        """Keep the alpha of every state: one that leads on only through a hub seems a dead end."""
        everywhere = torch.zeros_like(sweep.final)
        return self._backend.advance(sweep._replace(final=everywhere), later_steps)

    def best_path(self, sweep: Sweep, incoming: Incoming, budget: float) -> Backtrace:
        """See `Backend.best_path`."""
        assert isinstance(sweep.semiring, Selective)
        size, steps, _ = sweep.scores.shape
        alpha, scores = (x.numpy(force=True) for x in (self._backend.alphas(sweep), sweep.scores))
        final, *listed = (x.cpu().expand(size, -1).numpy() for x in (sweep.final, *incoming))
        total, first = np.full(size, -math.inf), np.full(size, -1)
        arcs = np.full((size, steps), -1)
        with np.errstate(invalid="ignore", over="ignore"):
            for at, length in enumerate(sweep.lengths.clamp(0, steps).tolist()):
                endings = np.where(final[at] == -math.inf, -math.inf, alpha[at, length] + final[at])
                if not (endings < math.inf).all():
                    total[at] = math.nan
                    continue
                state = int(highest(endings, sweep.semiring)[0])
                total[at] = endings[state]
                if total[at] == -math.inf:
                    continue
                graph = self._graphs[at % len(self._graphs)]
                walk = _Walk(graph, [part[at] for part in listed], sweep.semiring)
                for step in reversed(range(length)):
                    arcs[at, step], state = walk.back(state, alpha[at, step], scores[at, step])
                first[at] = state
        device = sweep.scores.device
        return Backtrace(*(torch.from_numpy(part).to(device) for part in (total, arcs, first)))


class _Walk:
    """One sequence's graph, with its fields of `Incoming` on the host."""

    def __init__(self, graph: Graph, incoming: list[NDArray[Any]], semiring: Selective) -> None:
        self._graph, self._semiring = graph, semiring
        self._first, self._src, _, self._label, self._number, self._weight = incoming

    def back(self, state: int, row: NDArray[Any], scores: NDArray[Any]) -> tuple[int, int]:
        """Return the best arc into `state` and the state before it, given alpha and the scores."""
        arcs = np.arange(self._first[state], self._first[state + 1])
        arcs = arcs[self._label[arcs] < len(scores)]
        values = row[self._src[arcs]] + self._weight[arcs] + scores[self._label[arcs]]
        best = arcs[highest(values, self._semiring)]
        if isinstance(self._graph, HubGraph):
            return best[0], self._graph.state_before(self._number[best], row)
        return best[0], self._src[best[0]]
