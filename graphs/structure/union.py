"""A batch of graphs that were built side by side, as one `union`.

For a few dozen small graphs, cutting them apart and joining them again for the layout takes as long
as building them. So the union is laid out as it is, and its parts are made only when asked for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from lattice.graphs.algebra.rational import separate
from lattice.graphs.batch import GraphBatch
from lattice.graphs.core.arcs import IntArray, distinct
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.band import slots_needed
from lattice.graphs.layouts.compiler import state_labels
from lattice.graphs.layouts.layout import GraphTensors, Layout
from lattice.graphs.layouts.sparse import Slices, Sparse, slice_union
from lattice.graphs.structure.base import Batch
from lattice.graphs.structure.of_graphs import OfGraphs


def batch_of_union(whole: Graph, first: IntArray) -> GraphBatch:
    """Return `GraphBatch(separate(whole, first))`, with the same tensors."""
    if len(first) > 1 and not (whole._learned or whole._plain.has_epsilons):
        arcs = whole._plain.without_epsilons()
        if (label := state_labels(arcs)) is not None and slots_needed(arcs) is None:
            graphs = _Later(len(first), lambda: separate(whole, first))
            plain = _Later(len(first), lambda: [graph._plain for graph in graphs])
            structure = _Union(plain, whole._plain, first, label).with_handle()
            return GraphBatch._of(Batch(structure), None, len(first), graphs=graphs)
    return GraphBatch(separate(whole, first))


class _Later(Sequence[Any]):
    """A list that is made on first use."""

    def __init__(self, size: int, make: Callable[[], list[Any]]) -> None:
        self._size, self._items = size, functools.cache(make)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        return self._items()[index]


class _Union(OfGraphs):
    """The parts of `whole` that begin at the states `first`. `label` is each state's own."""

    most_states = most_arcs = 0

    def __init__(
        self, graphs: Sequence[PlainGraph], whole: PlainGraph, first: IntArray, label: IntArray
    ) -> None:
        super().__init__(graphs)
        arcs, sizes = whole.without_epsilons(), np.diff(first, append=len(label))
        is_real = np.arange(sizes.max()) < sizes[:, None]

        def padded(values: Any, padding: float) -> torch.Tensor:
            matrix = np.full(is_real.shape, padding, values.dtype)
            matrix[is_real] = values
            return torch.from_numpy(matrix)

        incoming, outgoing = (
            Slices(*map(torch.from_numpy, side)) for side in slice_union(arcs, sizes)
        )
        ends = [padded(each, -np.inf) for each in (arcs.start, arcs.final)]
        state_label = padded(label, -1)
        sparse = Sparse(incoming, outgoing, state_label)
        self._tensors = GraphTensors._make([torch.from_numpy(sizes), *ends, sparse])
        self.most_states = int(sizes.max())
        self.most_arcs = int(
            np.bincount(first.searchsorted(whole.arcs.src, "right")).max(initial=0)
        )
        ordered = np.sort(state_label.numpy().astype(np.int32), axis=1)
        counts = (np.diff(ordered, axis=1, prepend=-1) > 0).sum(1)
        # Where arcs are counted, the impossible ones are laid out too.
        more = len(distinct(whole.arcs.label[whole.arcs.weight == -np.inf]))
        self._facts = int(counts.max(initial=1)) + more, ordered[:, -1].tolist(), False

    def facts(self) -> tuple[int, list[int], bool]:
        return self._facts

    def laid_out(self, layouts: Sequence[type[Layout]]) -> GraphTensors:
        return self._tensors
