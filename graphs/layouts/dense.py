"""The dense layout: a matrix of weights, so that a step is a matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lattice.graphs.core.arcs import ArcList
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.layouts.layout import Change, Layout

_FEWEST_STATES = 8
_LEAST_FILL = 1 / 3
"""The share of a matrix that arcs must fill."""


@dataclass
class Dense(Layout):
    """Slot `i * E + j` holds the arc from state i to state j. No arc enters a state from E on."""

    label: Tensor  # [G, E] int64: of all the arcs into each state
    weight: Tensor  # [G, S, E] float64

    name = "dense"
    by_state = True

    @property
    def num_slots(self) -> int:
        return self.weight.shape[1] * self.weight.shape[2]

    @classmethod
    def fit(
        cls, graphs: Sequence[PlainGraph], states: int, state_label: Tensor | None
    ) -> "Dense | None":
        """Matrices suit graphs whose labels go by state, with many arcs and no parallel ones."""
        possible = [graph.without_epsilons() for graph in graphs]
        count = sum(len(arcs.src) for arcs in possible)
        is_full = states >= _FEWEST_STATES and count >= _LEAST_FILL * len(graphs) * states**2
        if state_label is None or not is_full:
            return None
        weight = np.full((len(graphs), states, states), -np.inf)
        for at, arcs in enumerate(possible):
            weight[at, arcs.src, arcs.dst] = arcs.weight
        has_parallel_arcs = np.count_nonzero(weight != -np.inf) < count
        return None if has_parallel_arcs else Dense(state_label, torch.from_numpy(weight))

    def map(self, weight: Change, label: Change, other: Change) -> "Dense":
        return Dense(label(self.label), weight(self.weight))

    def by_arc(self) -> "Dense":
        """A matrix product counts arcs without needing a label for each."""
        return self

    def arc_list(self) -> ArcList:
        src, dst = (torch.arange(size, device=self.weight.device) for size in self.weight.shape[1:])
        parts = torch.broadcast_tensors(src[:, None], dst, self.label[:, None], self.weight)
        return ArcList(*(part.flatten(1) for part in parts))
