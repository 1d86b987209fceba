"""The band layout: every arc sits in one of a few slots, and a slot fixes `dst - src`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lattice._tensors import constant, kept
from lattice.graphs.core.arcs import ArcList, Arcs, distinct, rank_within
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.layouts.layout import Change, GraphTensors, Incoming, Layout

MOST_SLOTS = 8
_SAMPLE = 1024


@dataclass
class Band(Layout):
    """Slot k of state d holds the arc from `d - offsets[k]` to d.

    A slot is also empty if either end is not a state of its graph.
    """

    offsets: tuple[int, ...]  # [K] rising
    label: Tensor  # [G, S, K] int64; [G, S, 1] if labels go by state
    weight: Tensor  # [G, S, K] float64
    by_state: bool

    name = "band"

    @property
    def num_slots(self) -> int:
        return self.weight.shape[1] * self.weight.shape[2]

    @classmethod
    def fit(
        cls, graphs: Sequence[PlainGraph], states: int, state_label: Tensor | None
    ) -> "Band | None":
        slots = Counter[int]()
        for graph in graphs:
            if (needed := _slots_of(graph)) is None:
                return None
            slots |= needed
        if slots.total() > MOST_SLOTS:
            return None
        offsets = tuple(sorted(slots.elements())) or (0,)
        label = np.full((len(graphs), states, len(offsets)), -1, dtype=np.int64)
        weight = np.full(label.shape, -np.inf)
        for at, graph in enumerate(graphs):
            arcs = graph.without_epsilons()
            slot = np.searchsorted(offsets, arcs.dst - arcs.src)
            if len(slots) < len(offsets):
                slot = slot + rank_within(arcs.dst * len(offsets) + slot)
            label[at, arcs.dst, slot] = arcs.label
            weight[at, arcs.dst, slot] = arcs.weight
        labels = torch.from_numpy(label) if state_label is None else state_label[:, :, None]
        return Band(offsets, labels, torch.from_numpy(weight), state_label is not None)

    def map(self, weight: Change, label: Change, other: Change) -> "Band":
        return Band(self.offsets, label(self.label), weight(self.weight), self.by_state)

    def by_arc(self) -> "Band":
        return Band(self.offsets, self.label.expand(-1, -1, len(self.offsets)), self.weight, False)

    def arc_list(self) -> ArcList:
        dst = torch.arange(self.weight.shape[1], device=self.weight.device)[None, :, None]
        src = dst - constant(self.offsets, torch.int64, dst.device)
        parts = torch.broadcast_tensors(src, dst, self.label, self.weight)
        return ArcList(*(part.flatten(1) for part in parts))

    def reversed(self) -> "Band":
        states, device = self.weight.shape[1], self.weight.device
        offsets = constant(self.offsets, torch.int64, device)
        # [S, K]: a slot whose other end is no state is empty anyway.
        dst = (torch.arange(states, device=device)[:, None] + offsets).clamp(0, states - 1)
        parts = self.by_arc().label, self.weight
        label, weight = (part.gather(1, dst.expand_as(part)).flip(2) for part in parts)
        return Band(tuple(-offset for offset in self.offsets[::-1]), label, weight, False)


def slots_in_order(tensors: GraphTensors) -> Incoming:
    """Return the arcs into each state of a band, in the order of their slots."""
    src, dst, label, weight = tensors.arc_list()
    slot = torch.arange(src.shape[1] + 1, device=src.device).expand(len(src), -1).contiguous()
    first, number = slot[:, :: src.shape[1] // tensors.start.shape[1]], slot[:, :-1]
    return Incoming(*(part.contiguous() for part in (first, src, dst, label, number, weight)))


def _slots_of(graph: PlainGraph) -> Counter[int] | None:
    return kept(graph.arcs_cache, Band, lambda: slots_needed(graph.without_epsilons()))


def slots_needed(arcs: Arcs) -> Counter[int] | None:
    """Return how many slots each offset needs, or None if a band has too few."""
    offset = arcs.dst - arcs.src
    # Most graphs that are no band show it in their last few arcs.
    if (
        len(distinct(offset[-_SAMPLE:])) > MOST_SLOTS
        or len(offsets := distinct(offset)) > MOST_SLOTS
    ):
        return None
    slots = Counter({int(o): int(np.bincount(arcs.dst[offset == o]).max()) for o in offsets})
    return slots if slots.total() <= MOST_SLOTS else None
