"""The dense layout: a matrix of weights, so that a step is a matrix product."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from lattice.graphs.core.arcs import ArcList, Arcs
from lattice.graphs.layouts.sparse import SLICE, Slices, Sparse

_FEWEST_STATES = 8
_LEAST_FILL = 1 / 3
"""The share of a matrix that arcs must fill. A semiring without dense kernels visits all of it."""


class Dense(NamedTuple):
    """Slot `i * E + j` holds the arc from state i to state j. No arc enters a state from E on.

    A slot is empty if its weight is `-inf`, as all are whose ends are not states of their graph.
    """

    label: torch.Tensor  # [G, E] int64: of all the arcs into each state
    weight: torch.Tensor  # [G, S, E] float64

    @property
    def by_state(self) -> bool:
        return True

    @property
    def num_slots(self) -> int:
        return self.weight.shape[1] * self.weight.shape[2]

    def by_arc(self) -> "Dense":
        """A matrix product counts arcs without needing a label for each."""
        return self

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Dense":
        return Dense(change(self.label), change(self.weight))

    def reweighted(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Dense":
        return Dense(self.label, change(self.weight))

    def arc_list(self) -> ArcList:
        """Return the S * E slots in order."""
        src, dst = (torch.arange(size, device=self.weight.device) for size in self.weight.shape[1:])
        parts = torch.broadcast_tensors(src[:, None], dst, self.label[:, None], self.weight)
        return ArcList(*(part.flatten(1) for part in parts))

    def as_sparse(self) -> Sparse:
        """Return every slot, empty or not, in the sparse layout. Each graph has all S states."""
        _, states, entered = self.weight.shape
        label, weight = torch.broadcast_tensors(self.label[:, None], self.weight)
        incoming = _full_slices(label, weight, states)
        outgoing = _full_slices(label.mT, weight.mT, states)
        return Sparse(incoming, outgoing, pad(label[:, 0], (0, states - entered), value=-1))

    def from_sparse(self, by_slot: torch.Tensor) -> torch.Tensor:
        """Return [B, S * E], given a value for each slot of `as_sparse().arc_list()`."""
        _, states, entered = self.weight.shape
        return by_slot.reshape(len(by_slot), -1, entered, SLICE).mT.flatten(1)[
            :, : states * entered
        ]


def _full_slices(label: torch.Tensor, weight: torch.Tensor, states: int) -> Slices:
    """Lay out [G, K, N] arcs: the first N states each have one with each of the first K."""
    count, degree, owners = weight.shape
    spare, device = -owners % SLICE, weight.device
    rank = torch.arange(states + -states % SLICE, dtype=torch.int32, device=device)
    first = torch.arange(len(rank) // SLICE + 1, device=device) * SLICE
    other = torch.arange(degree, dtype=torch.int32, device=device)[:, None].expand_as(weight)

    def by_slot(values: torch.Tensor, padding: float) -> torch.Tensor:
        padded = pad(values, (0, spare), value=padding)
        return padded.reshape(count, degree, -1, SLICE).transpose(1, 2).flatten(1).contiguous()

    return Slices(
        state=torch.where(rank < states, rank, -1).repeat(count, 1),
        degree=((rank < owners).int() * degree).repeat(count, 1),
        first=(first.clamp(max=owners + spare) * degree).repeat(count, 1),
        other=by_slot(other, 0),
        label=by_slot(label.clamp(-1, 2**31 - 1).int(), -1),
        weight=by_slot(weight, -math.inf),
    )


def make_dense(graphs: Sequence[Arcs], size: int, state_label: torch.Tensor | None) -> Dense | None:
    """Lay `graphs` out over `size` states, or return None if matrices do not suit them.

    They suit graphs whose labels go by state, with many arcs of which no two are parallel.
    """
    count = sum(len(arcs.src) for arcs in graphs)
    if state_label is None or size < _FEWEST_STATES or count < _LEAST_FILL * len(graphs) * size**2:
        return None
    weight = np.full((len(graphs), size, size), -np.inf)
    for at, arcs in enumerate(graphs):
        weight[at, arcs.src, arcs.dst] = arcs.weight
    has_parallel_arcs = np.count_nonzero(weight != -np.inf) < count
    return None if has_parallel_arcs else Dense(state_label, torch.from_numpy(weight))
