"""Kernels that turn the ranks and labels of `Slots` into the places that a sweep fetches."""

import functools
from typing import NamedTuple

import numpy as np

from lattice.graphs.core.arcs import rank_within
from lattice.kernels.cpu.arrays import Array, filled
from lattice.kernels.cpu.jit import kernel
from lattice.kernels.cpu.simd.memory import read, write

EVEN_ALIKE = -2
"""The `run` of a vector whose even lanes share a place, as when every other state is a blank."""

_SITES_A_SUM, _MOST_COPIES = 6, 8
"""There are as many copies of the sums as leave this many sites for each, up to the second."""


class Index(NamedTuple):
    """Where the lanes of each of N vectors lie."""

    run: Array  # [N] the first lane's place if the rest follow it, else `EVEN_ALIKE` or -1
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
    copies: int = 1  # of the sums, one after another: see `with_copies`


def make_index(entries: Array, span: int, margin: int, unit: int) -> Index:
    """Turn numbers into places, and mark the vectors that one load can fetch.

    Number n lies at `margin + n * unit`. An empty entry may read anything, so it never breaks a
    run.
    """
    run, lanes = np.empty(len(entries) // span, np.int32), np.empty(len(entries), np.int32)
    _fill_index(entries, span, margin, unit, run, lanes)
    return Index(run, lanes)


@kernel
def _fill_index(
    entries: Array, span: int, margin: int, unit: int, run: Array, lanes: Array
) -> None:
    for vector in range(len(run)):
        begin, is_set, is_run, is_alike = 0, False, True, True
        for lane in range(span):
            entry = read(entries, vector * span + lane)
            write(lanes, vector * span + lane, margin + max(entry, 0) * unit)
            if entry >= 0:
                is_run &= (not is_set) | (entry - lane == begin)
                is_alike &= (lane & 1 == 1) | (entry == read(entries, vector * span))
                begin, is_set = entry - lane, True
        write(run, vector, margin + begin * unit if is_run else EVEN_ALIKE if is_alike else -1)


def make_columns(
    first: Array,  # [blocks + 1] each block's first vector of sites
    label: Array,  # [sites] `Slots.label`
    count: int,  # G
    classes: int,  # C
    width: int,  # W
    lanes: int,
    span: int,
) -> Columns:
    """Number each graph's labels."""
    used, busiest = filled((count, width), -1, np.int64), np.zeros(count, np.int64)
    users = np.zeros((2 * count, -(-width // span), 2), np.int32)
    label, sink, place = label.copy(), np.empty(len(label), np.int32), np.empty(classes, np.int32)
    _fill_columns(first, span, label, place, used, busiest, users, sink)
    return Columns(used, make_index(label, span, lanes, lanes // span), users, sink, busiest)


def with_copies(columns: Columns, span: int) -> Columns:
    """Let the sites of each column take turns among several copies of its sum.

    Where neighbouring states share a column, each addition would otherwise wait for the last.
    """
    size, sink = (columns.users.shape[1] + 2) * span, columns.sink
    copies = min(max(len(sink) // (_SITES_A_SUM * size), 1), _MOST_COPIES)
    turn = (rank_within(sink.astype(np.int64)) % copies * (sink >= span)).astype(np.int32)
    return columns._replace(sink=sink + turn * np.int32(size), copies=copies)


@kernel
def _fill_columns(
    first: Array,
    span: int,
    label: Array,  # overwritten with each label's place among `used`
    place: Array,  # [C] scratch
    used: Array,  # this and the rest are the fields of `Columns`
    busiest: Array,
    users: Array,
    sink: Array,
) -> None:
    count, width = used.shape
    blocks = (len(first) - 1) // (2 * count)
    for graph in range(count):
        for column in range(len(place)):
            write(place, column, 0)
        for at in range(
            read(first, graph * blocks) * span, read(first, (graph + 1) * blocks) * span
        ):
            if read(label, at) >= 0:
                write(place, read(label, at), read(place, read(label, at)) + 1)
        size = most = 0
        for column in range(len(place)):
            if (read(place, column) > 0) | (width == len(place)):
                if read(place, column) > most:
                    most = read(place, column)
                    write(busiest, graph, size)
                write(used, graph * width + size, column)
                write(place, column, size)
                size += 1
        for own in range(graph, 2 * count, count):
            for block in range(blocks):
                begin = own * blocks + block
                for at in range(read(first, begin) * span, read(first, begin + 1) * span):
                    # The busiest column (CTC's blank, say) gets a sum for each lane, so that
                    # its additions do not depend on one another.
                    write(sink, at, at & (span - 1))
                    if read(label, at) >= 0:
                        number = read(place, read(label, at))
                        write(label, at, number)
                        if number != read(busiest, graph):
                            write(sink, at, span + number)
                        pair = 2 * (own * users.shape[1] + np.uint32(number) // np.uint32(span))
                        if read(users, pair + 1) == 0:
                            write(users, pair, block)
                        write(users, pair + 1, block + 1)


def frame_index(used: Array, span: int, stride: int) -> Index:
    """Return, by graph and block of `Columns.used`, where the columns lie within a frame."""
    lanes = np.zeros((len(used), -(-used.shape[1] // span) * span), np.int64)
    np.maximum(used, 0, out=lanes[:, : used.shape[1]])
    lanes = lanes.ravel() * stride
    # Columns rise, and only padding falls back to 0, so the first and last lanes tell a run.
    first, last = lanes[::span], lanes[span - 1 :: span]
    return Index(np.where((last - first == span - 1) & (stride == 1), first, -1), lanes)


@functools.lru_cache(maxsize=8)
def whole_frame_index(count: int, width: int, span: int, stride: int) -> Index:
    """Return `frame_index` for `count` graphs that read the first `width` columns."""
    return frame_index(np.broadcast_to(np.arange(width), (count, width)), span, stride)
