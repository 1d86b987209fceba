"""Putting `Listed` arcs into a layout, with a fixed number of tensor operations.

Their structure is compiled once, with indices in place of its labels and weights.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from lattice._tensors import for_stream, moved
from lattice.graphs.graph import Graph
from lattice.graphs.layouts.compiler import Layout, compile_graphs
from lattice.graphs.layouts.listed import Listed
from lattice.graphs.layouts.sparse import Slices, Sparse

Tensor = torch.Tensor

_KEPT = 32
"""This many structures stay compiled. Training meets a new one with each width of transcripts."""


class Placement:
    """Where the layout of some `Listed` arcs has each of them."""

    def __init__(self, arcs: Listed, states: int) -> None:
        self._labels, by_state = arcs.label, False
        if arcs.label.is_cpu:  # Elsewhere, finding out would synchronise.
            dst = arcs.dst.clamp(0, states - 1).expand_as(arcs.label)  # Compiling checks them.
            own = arcs.label.new_full((len(dst), states), -1).scatter_(1, dst, arcs.label)
            by_state = torch.equal(own.gather(1, dst), arcs.label)
            self._labels = own if by_state else arcs.label
        src, dst_bytes = (end[0].numpy().tobytes() for end in (arcs.src, arcs.dst))
        indices, copies = _compile(src, dst_bytes, states, by_state)
        device = arcs.label.device
        move = functools.partial(moved, device=device)
        self._indices = for_stream(copies.setdefault(device, {}), device, lambda: indices.map(move))
        self._count = arcs.num_slots

    def laid_out(self, weight: Tensor) -> Layout:
        """Return the layout, with the arcs' `weight` [G, N]."""
        indices, size = self._indices, len(weight)
        labels, weights = pad(self._labels, (0, 1), value=-1), pad(weight, (0, 1), value=-math.inf)
        labels = labels.expand(size, -1)

        def filled(side: Slices) -> Slices:
            same = [part.expand(size, -1).contiguous() for part in side[:4]]
            return Slices._make([*same, _at(labels, side.label).int(), _at(weights, side.weight)])

        if not isinstance(indices, Sparse):
            return indices._replace(
                label=_at(labels, indices.label), weight=_at(weights, indices.weight)
            )
        state_label = None if indices.state_label is None else _at(labels, indices.state_label)
        return Sparse(filled(indices.incoming), filled(indices.outgoing), state_label)

    def of_slots(self, by_slot: Tensor) -> Tensor:
        """Return [B, N], given a value for each slot of the layout's `arc_list`."""
        arc = _places(self._indices.arc_list().weight, self._count).expand_as(by_slot)
        return by_slot.new_zeros(len(by_slot), self._count + 1).scatter_(1, arc, by_slot)[:, :-1]


@functools.lru_cache(_KEPT)
def _compile(src: bytes, dst: bytes, states: int, by_state: bool) -> tuple[Layout, dict[Any, Any]]:
    """Return the layout whose weights are the arcs' indices, and its labels theirs or `dst`.

    With it comes a place to keep its copies, by device.
    """
    ends = {"src": np.frombuffer(src, np.int64), "dst": np.frombuffer(dst, np.int64)}
    index, zeros = np.arange(len(ends["src"])), np.zeros(states)
    label = ends["dst"] if by_state else index
    graph = Graph(**ends, label=label, weight=index.astype(np.float64), start=zeros, final=zeros)
    return compile_graphs([graph]).arcs, {}


def _at(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table` [G, N + 1] at `indices` [1, ...]. A negative one takes the last column."""
    places = _places(indices.flatten(1), table.shape[1] - 1).expand(len(table), -1)
    return table.gather(1, places).view(len(table), *indices.shape[1:])


def _places(indices: Tensor, spare: int) -> Tensor:
    return indices.masked_fill(indices < 0, spare).long()
