"""Kernels that turn the ranks and labels of `Slots` into the places that a sweep fetches."""

from typing import NamedTuple

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import allocating_kernel


class Index(NamedTuple):
    """Where the lanes of each of N vectors lie."""

    run: Array  # [N] the first lane's place if the rest follow it, else -1
    lanes: Array  # [N * span]


class Columns(NamedTuple):
    """How each of G graphs reads a frame, through a table of the W columns that it uses.

    The table, and the sums of a frame's posteriors, begin with a margin of one vector.
    """

    used: Array  # [G, W] the columns in rising order, padded with -1; all of them if W is C
    in_table: Index  # for each vector of sites, where its columns lie in the table
    users: Array  # [2G, blocks of columns, 2] the range of blocks of states that read each
    sink: Array  # [sites] where each posterior is added up
    busiest: Array  # [G] the column whose posteriors are added up in the margin


@allocating_kernel
def make_index(entries: Array, span: int, margin: int, unit: int) -> Index:
    """Turn numbers into places, and mark the vectors that one load can fetch.

    Number n lies at `margin + n * unit`. An empty entry may read anything, so it never breaks a
    run.
    """
    run, lanes = np.empty(len(entries) // span, np.int32), np.empty(len(entries), np.int32)
    for vector in range(len(run)):
        begin, is_set, is_run = 0, False, True
        for lane in range(span):
            entry = entries[vector * span + lane]
            lanes[vector * span + lane] = margin + max(entry, 0) * unit
            if entry >= 0:
                is_run &= not is_set or entry - lane == begin
                begin, is_set = entry - lane, True
        run[vector] = margin + begin * unit if is_run else -1
    return Index(run, lanes)


@allocating_kernel
def make_columns(
    first_slot: Array,  # [blocks + 1] `Slots.first`
    label: Array,  # [sites] `Slots.label`
    count: int,  # G
    by_state: bool,
    classes: int,  # C
    width: int,  # W
    lanes: int,
    span: int,
) -> Columns:
    """Number each graph's labels. `label` is overwritten with those numbers."""
    blocks = (len(first_slot) - 1) // (2 * count)
    first = np.arange(len(first_slot)) if by_state else first_slot
    used, busiest = np.full((count, width), -1, np.int64), np.zeros(count, np.int64)
    users = np.zeros((2 * count, -(-width // span), 2), np.int32)
    sink, place = np.empty(len(label), np.int32), np.empty(classes, np.int32)
    for graph in range(count):
        place[:] = 0
        for at in range(first[graph * blocks] * span, first[(graph + 1) * blocks] * span):
            if label[at] >= 0:
                place[label[at]] += 1
        size = most = 0
        for column in range(classes):
            if place[column] > 0 or width == classes:
                if place[column] > most:
                    most, busiest[graph] = place[column], size
                used[graph, size], place[column] = column, size
                size += 1
        for own in (graph, count + graph):
            for block in range(blocks):
                for at in range(
                    first[own * blocks + block] * span, first[own * blocks + block + 1] * span
                ):
                    # The busiest column (CTC's blank, say) gets a sum for each lane, so that
                    # its additions do not depend on one another.
                    sink[at] = at & (span - 1)
                    if label[at] >= 0:
                        label[at] = place[label[at]]
                        if label[at] != busiest[graph]:
                            sink[at] = span + label[at]
                        group = np.uint32(label[at]) // np.uint32(span)
                        if users[own, group, 1] == 0:
                            users[own, group, 0] = block
                        users[own, group, 1] = block + 1
    in_table = make_index(label, span, lanes, lanes // span)
    return Columns(used, in_table, users, sink, busiest)


@allocating_kernel
def frame_index(used: Array, span: int, stride: int) -> Index:
    """Return, by graph and block of `Columns.used`, where the columns lie within a frame."""
    blocks = -(-used.shape[1] // span)
    run, lanes = (
        np.empty(len(used) * blocks, np.int64),
        np.zeros(len(used) * blocks * span, np.int64),
    )
    for graph in range(len(used)):
        for at in range(used.shape[1]):
            lanes[graph * blocks * span + at] = max(used[graph, at], 0) * stride
    for block in range(len(run)):
        # Columns rise, and only padding falls back to 0, so the first and last lanes tell a run.
        is_run = stride == 1 and lanes[(block + 1) * span - 1] - lanes[block * span] == span - 1
        run[block] = lanes[block * span] if is_run else -1
    return Index(run, lanes)
