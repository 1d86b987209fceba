"""Choosing a layout for some graphs, from their structure alone, and filling it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from lattice._tensors import Cache, kept
from lattice.graphs.core.arcs import Arcs, IntArray, stack
from lattice.graphs.core.plain import PlainGraph
from lattice.graphs.layouts.layout import GraphTensors, Layout


def compile_graphs(
    graphs: Sequence[PlainGraph], layouts: Sequence[type[Layout]], cache: Cache
) -> GraphTensors:
    """Return graphs without epsilons in the first of `layouts` that suits. `cache` keeps that."""
    start = stack([graph.arcs.start for graph in graphs], -np.inf)
    final = stack([graph.arcs.final for graph in graphs], -np.inf)
    each = [_state_labels_of(graph) for graph in graphs]
    labels = [label for label in each if label is not None]
    state_label = stack(labels, -1).long() if len(labels) == len(graphs) else None
    fitted = (
        kept(cache, (layout, "fit"), partial(layout.fit, graphs, start.shape[1], state_label))
        for layout in layouts
    )
    num_states = np.array([graph.num_states for graph in graphs], dtype=np.int64)
    return GraphTensors(torch.from_numpy(num_states), start, final, next(filter(None, fitted)))


def _state_labels_of(graph: PlainGraph) -> IntArray | None:
    return kept(graph.arcs_cache, state_labels, lambda: state_labels(graph.without_epsilons()))


def state_labels(arcs: Arcs) -> IntArray | None:
    """Return the label of the arcs into each state (-1 for none), or None if they differ."""
    label = np.full(len(arcs.start), -1, dtype=np.int64)
    label[arcs.dst] = arcs.label
    return label if np.array_equal(label[arcs.dst], arcs.label) else None
