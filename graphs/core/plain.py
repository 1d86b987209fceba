"""A graph whose weights are all numbers, with what has been worked out about it."""

from typing import Any, cast

import numpy as np

from lattice._tensors import Cache, kept
from lattice.graphs.core.arcs import EPSILON, Arcs, FloatArray, IntArray, distinct
from lattice.graphs.core.handles import new_handle
from lattice.graphs.core.occupancy import mean_occupancy
from lattice.graphs.epsilon.folding import fold_epsilons


class PlainGraph:
    """The arrays behind a `Graph`, which never change. Where a weight is learned, they are unused.

    `replaced` shares whichever caches still hold. No entry may refer to the graph itself, or the
    two would outlive their last use.

    Attributes:
        leak: the distribution that the user gave, if any.
        cache: for what depends on any weight, or on the leak.
        arcs_cache: for what depends on the arcs and their weights, such as a layout.
        shape_cache: for what depends on no weight, such as an arc map.
        is_reweighted: whether to lay it out through the arc map that it shares with the graph
            that it came from. That would give an impossible arc a slot, so it has none of those.
    """

    def __init__(
        self, arcs: Arcs, output_labels: IntArray | None = None, leak: FloatArray | None = None
    ) -> None:
        self.arcs, self.output_labels, self.leak = arcs, output_labels, leak
        self.num_states, self.num_arcs = len(arcs.start), len(arcs.src)
        self.has_epsilons = bool(arcs.label.min(initial=0) == EPSILON)
        self.cache: Cache = {}
        self.arcs_cache: Cache = {}
        self.shape_cache: Cache = {}
        self.is_reweighted = False
        self.handle = new_handle(self)

    def replaced(self, leak: FloatArray | None, **weights: Any) -> "PlainGraph":
        """Return the graph with another leak, and other vectors of `Arcs` by name."""
        graph = PlainGraph(self.arcs._replace(**weights), self.output_labels, leak)
        graph.shape_cache = self.shape_cache
        if "weight" in weights:
            graph.is_reweighted = bool((graph.arcs.weight > -np.inf).all())
        else:
            graph.arcs_cache, graph.is_reweighted = self.arcs_cache, self.is_reweighted
        return graph

    def numbered(self) -> "PlainGraph":
        """Return the graph with each arc's index as its weight. Its layout is the arc map."""
        if "numbered" not in self.shape_cache:
            numbers = np.arange(self.num_arcs, dtype=np.float64)
            self.shape_cache["numbered"] = PlainGraph(self.arcs._replace(weight=numbers))
        return cast(PlainGraph, self.shape_cache["numbered"])

    def labels(self) -> IntArray:
        """Return the labels of all arcs, possible or not, sorted."""
        return kept(self.shape_cache, "labels", lambda: distinct(self.arcs.label))

    def largest_label(self) -> int:
        """Return the largest label of a possible arc, or -1."""
        _, _, label, weight, *_ = self.arcs
        return kept(
            self.arcs_cache, "largest", lambda: int(label[weight > -np.inf].max(initial=-1))
        )

    def without_epsilons(self) -> Arcs:
        """Return possible arcs, none of them epsilons, with the same states and totals."""
        return kept(self.cache, "without epsilons", lambda: fold_epsilons(self.arcs))

    def occupancy(self) -> FloatArray:
        """Return the default leak."""
        return kept(self.cache, "occupancy", lambda: mean_occupancy(self.without_epsilons()))
