"""Choosing a layout for some graphs, from their structure alone, and filling it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from lattice.graphs.arcs import Arcs, Integers
from lattice.graphs.band import Band, common_offsets, make_band, slots_needed
from lattice.graphs.constants import moved
from lattice.graphs.graph import Graph
from lattice.graphs.sparse import Sparse, make_sparse, slice_arcs, stack

Result = TypeVar("Result")


class Compiled(NamedTuple):
    """The tensors of a `GraphBatch` of B graphs with at most S states.

    The first size of each, G, is either B or 1: a single row serves the whole batch.
    """

    num_states: torch.Tensor  # [G] int64
    start: torch.Tensor  # [G, S] float64
    final: torch.Tensor  # [G, S] float64
    arcs: Band | Sparse

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Compiled":
        ends = change(self.num_states), change(self.start), change(self.final)
        return Compiled(*ends, self.arcs.map(change))

    def to(self, device: torch.device) -> "Compiled":
        return self.map(lambda part: moved(part, device))

    def repeated(self, size: int) -> "Compiled":
        """Return `size` graphs, where there is one for all."""
        if len(self.num_states) == size:
            return self
        return self.map(lambda part: part.expand(size, *part.shape[1:]).contiguous())


def compile_graphs(graphs: Sequence[Graph]) -> Compiled:
    """Return `graphs` in the band layout if they all fit one band, else in the sparse layout."""

    def each(analyse: Callable[[Arcs], Result]) -> list[Result]:
        return [analysis(graph, analyse) for graph in graphs]

    folded = [graph._folded() for graph in graphs]
    start = stack([arcs.start for arcs in folded], -np.inf)
    final = stack([arcs.final for arcs in folded], -np.inf)
    labels = [label for label in each(_state_labels) if label is not None]
    state_label = stack(labels, -1).long() if len(labels) == len(graphs) else None
    offsets = common_offsets(each(slots_needed))
    layout: Band | Sparse
    if offsets is None:
        layout = make_sparse(each(slice_arcs), state_label)
    else:
        layout = make_band(folded, offsets, start.shape[1], state_label)
    num_states = np.array([graph.num_states for graph in graphs], dtype=np.int64)
    return Compiled(torch.from_numpy(num_states), start, final, layout)


def analysis(graph: Graph, analyse: Callable[[Arcs], Result]) -> Result:
    """Return `analyse` of the graph without its epsilons, computed once for each graph."""
    return graph._remember(analyse, lambda: analyse(graph._folded()))


def distinct_labels(arcs: Arcs) -> Integers:
    """Return the labels in use, sorted."""
    return np.unique(arcs.label)


def _state_labels(arcs: Arcs) -> Integers | None:
    """Return the label of the arcs into each state (-1 for none), or None if they differ."""
    label = np.full(len(arcs.start), -1, dtype=np.int64)
    label[arcs.dst] = arcs.label
    return label if np.array_equal(label[arcs.dst], arcs.label) else None
