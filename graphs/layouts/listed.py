"""Arcs as a list in tensors: one structure on the host, with labels and weights for each graph.

No kernel reads this form. When an operator runs, `placement.py` puts it into a layout.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from lattice._tensors import moved
from lattice.graphs.core.arcs import ArcList

Tensor = torch.Tensor


class Listed(NamedTuple):
    """Slot n holds the user's arc n. It is empty if its weight is `-inf`."""

    src: Tensor  # [1, N] int64, on the host
    dst: Tensor  # [1, N] likewise
    label: Tensor  # [G, N] int64
    weight: Tensor  # [G, N] float64

    @property
    def by_state(self) -> bool:
        return False

    @property
    def num_slots(self) -> int:
        return self.weight.shape[1]

    def by_arc(self) -> "Listed":
        return self

    def map(self, change: Callable[[Tensor], Tensor]) -> "Listed":
        return self._replace(label=change(self.label), weight=change(self.weight))

    def reweighted(self, change: Callable[[Tensor], Tensor]) -> "Listed":
        return self._replace(weight=change(self.weight))

    def arc_list(self) -> ArcList:
        """Return the arcs in order. An impossible one may have been given any label."""
        src, dst = (moved(end, self.weight.device) for end in (self.src, self.dst))
        label = self.label.masked_fill(self.weight == -math.inf, 0)
        return ArcList(*torch.broadcast_tensors(src, dst, label, self.weight))
