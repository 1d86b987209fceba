"""Choosing a layout for some graphs, from their structure alone, and filling it."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from lattice.graphs.core.arcs import Arcs, IntArray, distinct
from lattice.graphs.core.stand_ins import summed_arcs
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.band import Band, common_offsets, make_band, slots_needed
from lattice.graphs.layouts.dense import Dense, make_dense
from lattice.graphs.layouts.listed import Listed
from lattice.graphs.layouts.sparse import HostSlices, Sparse, make_sparse, slice_arcs, stack

Result = TypeVar("Result")

Layout = Band | Sparse | Dense | Listed
"""No kernel reads the last: `CompiledBatch.laid_out` turns it into one of the others."""


class GraphTensors(NamedTuple):
    """The tensors of B graphs with at most S states.

    The first size of each, G, is either B or 1: a single graph serves the whole batch.
    """

    num_states: torch.Tensor  # [G] int64
    start: torch.Tensor  # [G, S] float64
    final: torch.Tensor  # [G, S] float64
    arcs: Layout

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "GraphTensors":
        ends = change(self.num_states), change(self.start), change(self.final)
        return GraphTensors(*ends, self.arcs.map(change))

    def repeated(self, size: int) -> "GraphTensors":
        """Return `size` graphs, where there is one for all."""
        if len(self.num_states) == size:
            return self
        return self.map(lambda part: part.expand(size, *part.shape[1:]).contiguous())


def compile_graphs(graphs: Sequence[Graph]) -> GraphTensors:
    """Return `graphs` in the band layout if they all fit one band, else as dense or sparse."""
    folded = [summed_arcs(graph) for graph in graphs]
    start = stack([arcs.start for arcs in folded], -np.inf)
    final = stack([arcs.final for arcs in folded], -np.inf)
    each = [analysis(graph, state_labels) for graph in graphs]
    labels = [label for label in each if label is not None]
    state_label = stack(labels, -1).long() if len(labels) == len(graphs) else None
    offsets = common_offsets(analysis(graph, slots_needed) for graph in graphs)
    layout: Layout
    if offsets is None:
        dense = make_dense(folded, start.shape[1], state_label)
        layout = make_sparse(_sliced(graphs), state_label) if dense is None else dense
    else:
        layout = make_band(folded, offsets, start.shape[1], state_label)
    num_states = np.array([len(arcs.start) for arcs in folded], dtype=np.int64)
    return GraphTensors(torch.from_numpy(num_states), start, final, layout)


def analysis(graph: Graph, analyse: Callable[[Arcs], Result]) -> Result:
    """Return `analyse` of the graph without its epsilons, computed once for each graph.

    It must not read the start or final weights: graphs that differ only in those share it.
    """
    cache = _cache_of(graph)
    if analyse not in cache:
        cache[analyse] = analyse(summed_arcs(graph))
    result: Result = cache[analyse]
    return result


def _cache_of(graph: Graph) -> dict[Hashable, Any]:
    """Return where to keep what follows from a graph's arcs. Nothing is kept of a learned one."""
    if graph._is_learned:
        return {}
    return graph._memo if graph._has_epsilons else graph._of_arcs


def _sliced(graphs: Sequence[Graph]) -> list[tuple[HostSlices, HostSlices]]:
    """Return `slice_arcs` of the graphs. Like an `analysis`, it is computed once for each."""
    caches = [_cache_of(graph) for graph in graphs]
    new = {id(cache): at for at, cache in enumerate(caches) if slice_arcs not in cache}.values()
    if new:
        for at, each in zip(new, slice_arcs([summed_arcs(graphs[at]) for at in new]), strict=True):
            caches[at][slice_arcs] = each
    return [cache[slice_arcs] for cache in caches]


def distinct_labels(arcs: Arcs) -> IntArray:
    """Return the labels in use, sorted."""
    return distinct(arcs.label)


def state_labels(arcs: Arcs) -> IntArray | None:
    """Return the label of the arcs into each state (-1 for none), or None if they differ."""
    label = np.full(len(arcs.start), -1, dtype=np.int64)
    label[arcs.dst] = arcs.label
    return label if np.array_equal(label[arcs.dst], arcs.label) else None
