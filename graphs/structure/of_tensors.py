"""The structures of batches that tensor operations build. Their weights are the whole table."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lattice._tensors import moved, remembered
from lattice.errors import InputError
from lattice.graphs.core import values
from lattice.graphs.core.arcs import ArcList, Arcs
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.layout import CompiledBatch, GraphTensors, Incoming
from lattice.graphs.structure.arc_map import ArcMap, default_leaks
from lattice.graphs.structure.base import Batch, Listing, Structure, Target
from lattice.graphs.structure.of_graphs import OfGraphs

_ALL_LEARNED = (0b111,)


class _BandMap(ArcMap):
    """A user sees a band's arcs without its empty slots."""

    def incoming(self, tensors: GraphTensors, weights: Tensor | None) -> None:
        return None

    def table_of_own_arcs(self, values: Tensor, tensors: GraphTensors) -> Tensor:
        by_slot = torch.zeros_like(values).scatter_(
            1, _filled(tensors)[1].expand_as(values), values
        )
        return super().table_of_own_arcs(by_slot, tensors)

    def in_own_order(self, by_number: Tensor, tensors: GraphTensors, count: int) -> Tensor:
        return by_number.gather(1, _filled(tensors)[1].expand_as(by_number))

    def is_own_arc(self, tensors: GraphTensors, count: int) -> Tensor:
        return _filled(tensors)[0]


def _filled(tensors: GraphTensors) -> tuple[Tensor, Tensor]:
    """Return [G, N] twice: whether a slot is filled, and its number, with the filled ones first."""
    return (tensors.arc_list().weight != -math.inf).sort(dim=1, descending=True, stable=True)


BAND_MAP = _BandMap()


def as_compiled(tensors: GraphTensors, most_labels: int, target: Target) -> CompiledBatch:
    """Return tensors that are in a layout already, for a target that leaks or counts."""
    if target.counts:
        tensors = tensors._replace(arcs=tensors.arcs.by_arc())
    leak = default_leaks(tensors, [None] * len(tensors.num_states)) if target.leaks else None
    return CompiledBatch(tensors, most_labels, leak, {}, {})


def listing_of_band(tensors: GraphTensors) -> Listing:
    arcs = tensors.arc_list()
    return Listing(tensors.num_states, tensors.start, tensors.final, arcs, arcs.weight != -math.inf)


def _parts(weights: Tensor, states: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return a table's start, final and arc weights."""
    start, final, arcs = weights.split_with_sizes(
        [states, states, weights.shape[1] - 2 * states], 1
    )
    return start, final, arcs


class Bands(Structure):
    """Bands of S states. A batch's labels are those of `Band`, and its sizes count the states."""

    kind = "bands"

    def __init__(self, states: int, most_labels: int, by_state: int, *offsets: int) -> None:
        self.most_states, self.most_arcs = states, states * len(offsets)
        self.most_labels, self._by_state, self._offsets = most_labels, by_state, offsets

    def describe(self) -> tuple[list[int], None]:
        return [self.most_states, self.most_labels, self._by_state, *self._offsets], None

    @classmethod
    def described(cls, numbers: list[int], key: None, size: int) -> "Bands":
        return Bands(*numbers)

    def _tensors(self, batch: Batch, weights: Any, device: torch.device) -> GraphTensors:
        label, num_states = (moved(each, device) for each in batch[1:3])  # type: ignore[arg-type]
        start, final, arcs = _parts(weights, self.most_states)
        weight = arcs.unflatten(1, (self.most_states, len(self._offsets)))
        return GraphTensors(
            num_states, start, final, Band(self._offsets, label, weight, bool(self._by_state))
        )

    def compile(self, batch: Batch, weights: Any, target: Target) -> tuple[CompiledBatch, ArcMap]:
        return as_compiled(
            self._tensors(batch, weights, target.device), self.most_labels, target
        ), BAND_MAP

    def listing(self, batch: Batch, weights: Any) -> Listing:
        return listing_of_band(self._tensors(batch, weights, weights.device))


class _MatrixMap(ArcMap):
    def incoming(self, tensors: GraphTensors, weights: Tensor | None) -> Incoming:
        dense: Any = tensors.arcs
        (count, states, entered), device = dense.weight.shape, dense.weight.device
        state = torch.arange(states + 1, device=device)
        src, dst = state[:states], state[:entered, None]
        parts = src, dst, dense.label[:, :, None], src * entered + dst, dense.weight.mT
        by_arc = [part.contiguous().flatten(1) for part in torch.broadcast_tensors(*parts)]
        return Incoming((state.clamp(max=entered) * states).repeat(count, 1), *by_arc)


class Chain(Structure):
    """An arc from each of E + 1 states into each of the first E, labelled as the one it enters."""

    kind = "chain"

    def __init__(self, entered: int) -> None:
        self.most_labels, self.most_states = entered, entered + 1
        self.most_arcs = entered * (entered + 1)

    def describe(self) -> tuple[list[int], None]:
        return [self.most_labels], None

    @classmethod
    def described(cls, numbers: list[int], key: None, size: int) -> "Chain":
        return Chain(*numbers)

    def _tensors(self, weights: Tensor) -> GraphTensors:
        rows, (num_states, label) = len(weights), _chain_constants(self.most_labels, weights.device)
        if rows > 1:
            num_states, label = num_states.expand(rows), label.expand(rows, -1)
        start, final, arcs = _parts(weights, self.most_states)
        matrix = arcs.view(rows, self.most_states, self.most_labels)
        return GraphTensors(num_states, start, final, Dense(label, matrix))

    def compile(self, batch: Batch, weights: Any, target: Target) -> tuple[CompiledBatch, ArcMap]:
        if Dense in target.layouts:
            return as_compiled(self._tensors(weights), self.most_labels, target), _MatrixMap()
        return _through(_chain_graph(self.most_labels), None, weights, target)

    def largest_labels(self, batch: Batch, weights: Tensor | None, classes: int) -> list[int]:
        return [self.most_labels - 1]

    def check_columns(self, classes: int) -> None:
        if classes > self.most_labels:
            raise InputError(
                f"scores has {classes} columns, but the chain has {self.most_labels} states: "
                "if scores is [B, S, T], transpose it, and otherwise slice it"
            )

    def listing(self, batch: Batch, weights: Any) -> Listing:
        *ends, dense = self._tensors(weights)
        return _all_arcs(ends, dense.arc_list())


def _all_arcs(ends: list[Any], arcs: ArcList) -> Listing:
    """Every arc is listed, also an impossible one: forbidding it must not renumber the rest."""
    return Listing._make([*ends, arcs, torch.ones_like(arcs.label, dtype=torch.bool)])


@remembered
def _chain_constants(entered: int, device: torch.device) -> tuple[Tensor, Tensor]:
    label = torch.arange(entered, device=device)[None]
    return label.new_full((1,), entered + 1), label


@functools.lru_cache(4)
def _chain_graph(entered: int) -> PlainGraph:
    src, dst = np.divmod(np.arange(entered * (entered + 1)), entered)
    return PlainGraph(Arcs(src, dst, dst, np.zeros(len(src)), *np.zeros((2, entered + 1))))


def _through(
    graph: PlainGraph, labels: Tensor | None, weights: Tensor, target: Target
) -> tuple[CompiledBatch, ArcMap]:
    """Lay a whole table out through the arc map of `graph`, as if all its weights were learned."""
    structure = OfGraphs([graph], _ALL_LEARNED)
    if labels is not None and len(weights) < len(labels):  # `vmap` has repeated only those.
        weights = weights.expand(len(labels), -1)
    return structure.compile(Batch(structure, labels), weights, target)


class Listed(Structure):
    """N arcs that all graphs share. `ends` [2, N] has their states, and a batch their labels."""

    kind = "listed"

    def __init__(self, ends: Tensor, states: int) -> None:
        self._ends, self.most_states, self.most_arcs = ends, states, ends.shape[1]
        self.most_labels = max(self.most_arcs, 1)

    def describe(self) -> tuple[list[int], Tensor]:
        return [self.most_states], self._ends

    @classmethod
    def described(cls, numbers: list[int], key: Tensor, size: int) -> "Listed":
        return Listed(key, *numbers)

    def compile(self, batch: Batch, weights: Any, target: Target) -> tuple[CompiledBatch, ArcMap]:
        labels: Any = batch.labels
        states, by_state = self.most_states, False
        if labels.is_cpu:  # Elsewhere, finding out would synchronise.
            dst = self._ends[1].clamp(0, states - 1).expand_as(labels)  # They are checked below.
            own = labels.new_full((len(dst), states), -1).scatter_(1, dst, labels)
            by_state = torch.equal(own.gather(1, dst), labels)
            labels = own if by_state else labels
        graph = _listed_graph(self._ends.numpy().tobytes(), states, by_state)
        return _through(graph, moved(labels, target.device), weights, target)

    def listing(self, batch: Batch, weights: Any) -> Listing:
        start, final, weight = _parts(weights, self.most_states)
        label: Any = batch.labels  # An impossible arc may have been given any label.
        label = moved(label, weight.device).masked_fill(weight == -math.inf, 0)
        arcs = ArcList(*torch.broadcast_tensors(*moved(self._ends, weight.device), label, weight))
        return _all_arcs([label.new_full((len(label),), self.most_states), start, final], arcs)


@functools.lru_cache(32)  # Training meets a new structure with each width of transcripts.
def _listed_graph(ends: bytes, states: int, by_state: bool) -> PlainGraph:
    """Return the graph whose labels are its arcs' own numbers, or their `dst`."""
    src, dst = np.frombuffer(ends, np.int64).reshape(2, -1)
    src = values.indices(src, "src", high=states - 1)
    dst = values.indices(dst, "dst", high=states - 1)
    label = dst if by_state else np.arange(len(src))
    return PlainGraph(Arcs(src, dst, label, np.zeros(len(src)), *np.zeros((2, states))))
