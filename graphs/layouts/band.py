"""The band layout: every arc sits in one of a few slots, and a slot fixes `dst - src`."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from lattice._tensors import constant
from lattice.graphs.core.arcs import ArcList, Arcs, distinct, rank_within

MOST_SLOTS = 8
_SAMPLE = 1024


class Band(NamedTuple):
    """Slot k of state d holds the arc from `d - offsets[k]` to d.

    A slot is empty if its weight is `-inf`, or if either end is not a state of its graph.
    """

    offsets: tuple[int, ...]  # [K]
    label: torch.Tensor  # [G, S, K] int64; [G, S, 1] if all arcs into a state have one label
    weight: torch.Tensor  # [G, S, K] float64
    keeps_arcs_apart: bool = False  # whether labels go by arc even if K is 1, as counting needs

    @property
    def by_state(self) -> bool:
        return self.label.shape[2] == 1 and not self.keeps_arcs_apart

    @property
    def num_slots(self) -> int:
        return self.weight.shape[1] * self.weight.shape[2]

    def by_arc(self) -> "Band":
        label = self.label.expand(-1, -1, len(self.offsets))
        return self._replace(label=label, keeps_arcs_apart=True)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Band":
        return self._replace(label=change(self.label), weight=change(self.weight))

    def reweighted(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Band":
        return self._replace(weight=change(self.weight))

    def arc_list(self) -> ArcList:
        """Return the S * K slots in order. An empty one may hold anything."""
        dst = torch.arange(self.weight.shape[1], device=self.weight.device)[None, :, None]
        src = dst - constant(self.offsets, torch.int64, dst.device)
        parts = torch.broadcast_tensors(src, dst, self.label, self.weight)
        return ArcList(*(part.flatten(1) for part in parts))


def slots_needed(arcs: Arcs) -> Counter[int] | None:
    """Return how many slots each offset needs, or None if there are too many offsets."""
    offset = arcs.dst - arcs.src
    # Most graphs that are no band show it in their last few arcs.
    if (
        len(distinct(offset[-_SAMPLE:])) > MOST_SLOTS
        or len(offsets := distinct(offset)) > MOST_SLOTS
    ):
        return None
    return Counter({int(o): int(np.bincount(arcs.dst[offset == o]).max()) for o in offsets})


def common_offsets(needs: Iterable[Counter[int] | None]) -> tuple[int, ...] | None:
    """Return sorted offsets that serve every graph, or None if a few slots will not do."""
    slots = Counter({0: 0})
    for need in needs:
        if need is None:
            return None
        slots |= need
    return (tuple(sorted(slots.elements())) or (0,)) if slots.total() <= MOST_SLOTS else None


def make_band(
    graphs: Sequence[Arcs], offsets: tuple[int, ...], size: int, state_label: torch.Tensor | None
) -> Band:
    """Lay `graphs` out over `size` states."""
    label = np.full((len(graphs), size, len(offsets)), -1, dtype=np.int64)
    weight = np.full(label.shape, -np.inf)
    for at, arcs in enumerate(graphs):
        slot = np.searchsorted(offsets, arcs.dst - arcs.src)
        if len(set(offsets)) < len(offsets):
            slot = slot + rank_within(arcs.dst * len(offsets) + slot)
        label[at, arcs.dst, slot] = arcs.label
        weight[at, arcs.dst, slot] = arcs.weight
    labels = torch.from_numpy(label) if state_label is None else state_label[:, :, None]
    return Band(offsets, labels, torch.from_numpy(weight))


class BandTensors(NamedTuple):
    """A batch of bands as a flat record, which an operator can return."""

    num_states: torch.Tensor  # [B] int64
    start: torch.Tensor  # [G, S] float64
    final: torch.Tensor  # [G, S] float64
    label: torch.Tensor  # this and the weight are the `Band`'s
    weight: torch.Tensor
