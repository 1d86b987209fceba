"""A batch of graphs that were built side by side, as one `union`.

For a few dozen small graphs, cutting them apart and joining them again for the layout takes as long
as building them. So the union is laid out as it is, and its parts are made only when asked for.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from lattice.graphs.algebra.rational import separate
from lattice.graphs.core.arcs import Arcs, IntArray
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.band import common_offsets, slots_needed
from lattice.graphs.layouts.compiled import CompiledBatch, compile_batch
from lattice.graphs.layouts.compiler import GraphTensors, state_labels
from lattice.graphs.layouts.sparse import Slices, Sparse, slice_union


def compile_union(whole: Graph, first: IntArray) -> CompiledBatch:
    """Return `compile_batch(separate(whole, first))`, with the same tensors."""
    if len(first) > 1 and not (whole._is_learned or whole._has_epsilons):
        arcs = whole._folded()
        label = state_labels(arcs)
        if label is not None and common_offsets([slots_needed(arcs)]) is None:
            return _CompiledUnion(_Parts(whole, first), arcs, label)
    return compile_batch(separate(whole, first))


class _Parts(Sequence[Graph]):
    """The graphs of a union, which are made on first use."""

    def __init__(self, whole: Graph, first: IntArray) -> None:
        self.whole, self.first, self.size = whole, first, len(first)

    @functools.cached_property
    def made(self) -> tuple[Graph, ...]:
        return tuple(separate(self.whole, self.first))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        return self.made[index]

    def __mul__(self, copies: int) -> tuple[Graph, ...]:
        return self.made * copies


class _CompiledUnion(CompiledBatch):
    """The sparse layout of `parts`. `arcs` are their possible arcs, and `label` their states'."""

    def __init__(self, parts: _Parts, arcs: Arcs, label: IntArray) -> None:
        sizes = np.diff(parts.first, append=len(label))
        is_real = np.arange(sizes.max()) < sizes[:, None]

        def padded(values: Any, padding: float) -> torch.Tensor:
            matrix = np.full(is_real.shape, padding, values.dtype)
            matrix[is_real] = values
            return torch.from_numpy(matrix)

        incoming, outgoing = (
            Slices(*map(torch.from_numpy, side)) for side in slice_union(arcs, sizes)
        )
        state_label = padded(label, -1)
        tensors = GraphTensors(
            num_states=torch.from_numpy(sizes),
            start=padded(arcs.start, -np.inf),
            final=padded(arcs.final, -np.inf),
            arcs=Sparse(incoming, outgoing, state_label),
        )
        super().__init__(len(parts), tensors)
        self.graphs = cast(tuple[Graph, ...], parts)
        owner = parts.first.searchsorted(parts.whole._given.src, "right")
        self.most_arcs = int(np.bincount(owner).max(initial=0))
        ordered = np.sort(state_label.numpy().astype(np.int32), axis=1)
        is_new = np.diff(ordered, axis=1, prepend=-1) > 0
        self._used = [row[new] for row, new in zip(ordered, is_new, strict=True)]

    def _labels(self) -> list[Any]:
        return self._used
