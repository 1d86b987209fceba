"""Kernels that regroup a batch's arcs for vectors of `span` states. `plan.py` drives them.

A block is `span` rows, and a slot is one arc for each row of a block. The G graphs count as 2G,
first all forward and then all backward, and rows, blocks and slots are numbered through them all.
An entry that nothing fills is -1, or `-inf` for a weight.
"""

from typing import NamedTuple

import numpy as np

from lattice.graphs.layouts.sparse import SLICE
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import allocating_kernel, inline


class Slots(NamedTuple):
    """A site is what has a label: a row if labels go by state, else an arc."""

    first: Array  # [blocks + 1] each block's first slot; every block has one at least
    state: Array  # [rows]
    source: Array  # [slots * span] the row, within its graph, at the other end; empty for a band
    twin: Array  # [rows / 2] each backward row's forward row; empty for a band
    weight: Array  # [slots * span]
    label: Array  # [sites]


@allocating_kernel
def from_band(
    num_states: Array,
    offsets: Array,
    label: Array,
    weight: Array,
    by_state: bool,
    span: int,
    classes: int,
) -> Slots:
    """Rows are the states in their own order, in both directions."""
    count, width = len(num_states), len(offsets)
    rows = span
    for size in num_states:
        rows = max(rows, -(-min(max(size, 0), weight.shape[1]) // span) * span)
    first = np.arange(2 * count * rows // span + 1) * width
    state = np.full(2 * count * rows, -1, np.int32)
    weights = np.full(len(state) * width, -np.inf)
    labels = np.full(len(state) if by_state else len(weights), -1, np.int32)
    for graph in range(count):
        size = min(max(num_states[graph], 0), weight.shape[1])
        own_label, own_weight = label[graph % len(label)], weight[graph % len(weight)]
        ahead, behind = graph * rows, (count + graph) * rows
        for dst in range(size):
            state[ahead + dst] = state[behind + dst] = dst
            if by_state and 0 <= own_label[dst, 0] < classes:
                labels[ahead + dst] = labels[behind + dst] = own_label[dst, 0]
        for k in range(width):
            for dst in range(max(offsets[k], 0), size + min(offsets[k], 0)):
                column = own_label[dst, 0 if by_state else k]
                if 0 <= column < classes:
                    into = _band_entry(ahead + dst, k, width, span)
                    out_of = _band_entry(behind + dst - offsets[k], k, width, span)
                    weights[into] = weights[out_of] = own_weight[dst, k]
                    if not by_state:
                        labels[into] = labels[out_of] = column
    return Slots(first, state, state[:0], state[:0], weights, labels)


@inline
def _band_entry(row: int, k: int, width: int, span: int) -> int:
    lane = row & (span - 1)
    return (row - lane) * width + k * span + lane


@allocating_kernel
def from_slices(
    both: tuple[tuple[Array, ...], ...], state_label: Array, span: int, classes: int
) -> Slots:
    """Rows keep the order of each direction's slices. `state_label` is empty if there is none."""
    count, rows = both[0][0].shape
    first = np.zeros(2 * count * rows // span + 1, np.int64)
    state = np.empty(2 * count * rows, np.int32)
    row_of = np.empty(len(state), np.int32)
    for graph in range(2 * count):
        own_state, degree = both[graph // count][0][graph % count], both[graph // count][1]
        for row in range(rows):
            state[graph * rows + row] = own_state[row]
            row_of[graph * rows + (row if own_state[row] < 0 else own_state[row])] = row
        for block in range(rows // span):
            at = graph * rows // span + block
            first[at + 1] = first[at] + max(degree[graph % count, block * span], 1)
    source = np.full(first[-1] * span, -1, np.int32)
    weights = np.full(len(source), -np.inf)
    labels = np.full(len(state) if state_label.size else len(source), -1, np.int32)
    twin = np.empty(count * rows, np.int32)
    for graph in range(2 * count):
        _, degree, begin, other, label, weight = both[graph // count]
        own = graph % count
        for row in range(rows):
            number = state[graph * rows + row]
            twin[own * rows + row] = row if number < 0 else row_of[own * rows + number]
            if state_label.size and number >= 0 and state_label[own, number] < classes:
                labels[graph * rows + row] = state_label[own, number]
            entry = first[(graph * rows + row) // span] * span + row % span
            for k in range(degree[own, row]):
                slot = begin[own, row // SLICE] + k * SLICE + row % SLICE
                if label[own, slot] < classes:
                    source[entry + k * span] = row_of[graph * rows + other[own, slot]]
                    weights[entry + k * span] = weight[own, slot]
                    if not state_label.size:
                        labels[entry + k * span] = label[own, slot]
    return Slots(first, state, source, twin, weights, labels)
