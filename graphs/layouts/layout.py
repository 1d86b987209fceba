"""What every layout offers, and the records in which kernels get a batch of graphs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice._tensors import Cache
from lattice.graphs.core.arcs import ArcList
from lattice.graphs.core.plain import PlainGraph

Change = Callable[[Tensor], Tensor]


class Layout:
    """The arcs of G graphs, in slots. An empty slot has the weight `-inf`.

    A new layout is a subclass, and an entry in the `sweeps_for` of each back end that can read it.
    """

    name: Any
    """For people, and for the names of compiled kernels."""

    by_state: Any
    """Whether all arcs into a state have one label, so that a score is applied once for them."""

    num_slots: Any
    """N: the length of `arc_list`."""

    @classmethod
    def fit(
        cls, graphs: Sequence[PlainGraph], states: int, state_label: Tensor | None
    ) -> "Layout | None":
        """Return `graphs` laid out over so many `states`, or None if they do not suit it.

        They have no epsilons. `state_label` [G, S] is given if their labels go by state.
        """
        raise NotImplementedError

    def map(self, weight: Change, label: Change, other: Change) -> "Layout":
        """Return the layout with its weights, its labels and its other tensors changed."""
        raise NotImplementedError

    def by_arc(self) -> "Layout":
        """Return the layout in a form whose arcs a sweep can count one by one."""
        raise NotImplementedError

    def arc_list(self) -> ArcList:
        """Return the arc in each slot."""
        raise NotImplementedError

    def reversed(self) -> "Layout":
        """Return each arc turned around. Only bands and sparse layouts are asked for that."""
        raise NotImplementedError

    def reweighted(self, change: Change) -> "Layout":
        return self.map(change, unchanged, unchanged)


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


class GraphTensors(NamedTuple):
    """The tensors of B graphs with at most S states.

    The first size of each, G, is either B or 1: a single graph serves the whole batch.
    """

    num_states: Tensor  # [G] int64
    start: Tensor  # [G, S] float64
    final: Tensor  # [G, S] float64
    arcs: Layout

    def map(self, change: Change) -> "GraphTensors":
        ends = change(self.num_states), change(self.start), change(self.final)
        return GraphTensors(*ends, self.arcs.map(change, change, change))

    def arc_list(self) -> ArcList:
        """Return every slot's arc. An empty slot holds (0, 0, -1, -inf)."""
        src, dst, label, weight = self.arcs.arc_list()
        size = self.num_states[:, None].clamp(max=self.start.shape[1])
        real = (weight != -math.inf) & (src >= 0) & (src < size) & (dst >= 0) & (dst < size)
        paddings = (src, 0), (dst, 0), (label, -1), (weight, -math.inf)
        return ArcList(*(torch.where(real, part, padding) for part, padding in paddings))


class CompiledBatch(NamedTuple):
    """Graphs as a back end gets them. What it works out about them, it may keep in their caches."""

    tensors: GraphTensors
    most_labels: int  # a bound on the distinct labels of any one graph
    leak: Tensor | None  # [G, S] the probabilities that are leaked into, if the semiring leaks
    cache: Cache
    arcs_cache: Cache  # outlives `cache` where only the start, the final weights or the leak change


class Incoming(NamedTuple):
    """The arcs into state s of graph g are at `first[g, s]` up to `first[g, s + 1]`.

    Their order breaks ties between paths. All are contiguous. An impossible arc has the weight
    `-inf`, and every `src` is a state.
    """

    first: Tensor  # [G, S + 1] int64
    src: Tensor  # [G, A] int64
    dst: Tensor  # [G, A] int64
    label: Tensor  # [G, A] int64
    number: Tensor  # [G, A] int64: in the graph's own list of arcs, or its slot
    weight: Tensor  # [G, A] float64
