"""The structure of a batch of `Graph`s, whose arcs are arrays on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lattice._tensors import Cache, kept, kept_on
from lattice.graphs.core.handles import new_handle, owners_of
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.epsilon.stand_ins import stand_in
from lattice.graphs.layouts.compiler import compile_graphs
from lattice.graphs.layouts.layout import CompiledBatch, GraphTensors, Layout
from lattice.graphs.structure.arc_map import ArcMap
from lattice.graphs.structure.base import Batch, Structure, Target
from lattice.graphs.structure.graph_map import GraphMap
from lattice.graphs.weights import LEARNED_ARCS
from lattice.semirings import Folding


class OfGraphs(Structure):
    """G graphs. A batch's weights are their learned vectors, side by side in the order of `FIELDS`.

    If the batch has labels [G, N], a graph's own label n stands for the n-th of those.

    Attributes:
        learned: for each graph, a bit for each of `FIELDS` that is learned. Empty if none is.
        cache: this and the other two are as in `PlainGraph`. A single graph lends its own.
    """

    kind = "graphs"

    def __init__(self, graphs: Sequence[PlainGraph], learned: tuple[int, ...] = ()) -> None:
        self.graphs, self.learned = graphs, learned
        self.handle: Tensor | None = None
        self.cache: Cache = {}
        self.arcs_cache = self.shape_cache = self.cache
        if len(graphs) == 1 and not torch.compiler.is_compiling():
            (graph,) = graphs
            self.cache, self.arcs_cache = graph.cache, graph.arcs_cache
            self.shape_cache = graph.shape_cache

    @property
    def most_states(self) -> int:
        return max([0] + [graph.num_states for graph in self.graphs])

    @property
    def most_arcs(self) -> int:
        return max([0] + [graph.num_arcs for graph in self.graphs])

    @property
    def most_labels(self) -> int | None:
        return None if torch.compiler.is_compiling() else self.facts()[0]

    @property
    def has_epsilons(self) -> bool:
        return self.facts()[2]

    def facts(self) -> tuple[int, list[int], bool]:
        """Return `most_labels`, `largest_labels`, and whether any graph has epsilons."""

        def compute() -> tuple[int, list[int], bool]:
            learns_arcs = [mask & LEARNED_ARCS for mask in self.learned] or [0] * len(self.graphs)
            pairs = zip(self.graphs, learns_arcs, strict=True)
            return (
                max([1] + [len(graph.labels()) for graph in self.graphs]),
                [
                    (graph.numbered() if learns else graph).largest_label()
                    for graph, learns in pairs
                ],
                any(graph.has_epsilons for graph in self.graphs),
            )

        return kept(self.cache, ("facts", self.learned), compute)

    def largest_labels(self, batch: Batch, weights: Tensor | None, classes: int) -> list[int]:
        return self.facts()[1]

    def describe(self) -> tuple[list[int], Tensor]:
        """Handles leave compiling to the operator, so that a new graph needs no new trace."""
        if self.handle is None and len(self.graphs) == 1:
            return list(self.learned), self.graphs[0].handle
        if self.handle is None and torch.compiler.is_compiling() and self.graphs:
            return list(self.learned), torch.stack([graph.handle for graph in self.graphs])
        return [], self.with_handle().handle  # type: ignore[return-value]

    def with_handle(self) -> "OfGraphs":
        """Give it a handle of its own, which cannot be made while `torch.compile` traces."""
        if self.handle is None:
            self.handle = new_handle(self)
        return self

    @classmethod
    def described(cls, numbers: list[int], key: Tensor, size: int) -> "OfGraphs":
        owners = owners_of(key)
        if isinstance(found := owners[0], PlainGraph):
            are_one = not numbers and all(each is found for each in owners)
            found = OfGraphs(owners[:1] if are_one else owners, tuple(numbers))
        copies = size // len(found.graphs) if len(found.graphs) > 1 else 1
        return OfGraphs([*found.graphs] * copies, found.learned * copies) if copies > 1 else found

    def compile(
        self, batch: Batch, weights: Tensor | None, target: Target
    ) -> tuple[CompiledBatch, ArcMap]:
        arc_map = GraphMap(self._folded(target.folding), batch.labels, target)
        if weights is not None:
            return arc_map.compiled(weights), arc_map
        return kept_on(target.device, self.cache, target, arc_map.compiled), arc_map

    def _folded(self, folding: Folding) -> "OfGraphs":
        if not self.has_epsilons:
            return self
        stand_ins = (stand_in(graph, folding) for graph in self.graphs)
        return kept(self.cache, (OfGraphs, folding), lambda: OfGraphs([*stand_ins], self.learned))

    def laid_out(self, layouts: Sequence[type[Layout]]) -> GraphTensors:
        """Return graphs without epsilons, with their own weights, on the host."""
        return compile_graphs(self.graphs, layouts, self.arcs_cache)
