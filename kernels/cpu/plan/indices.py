"""Kernels that turn the ranks and labels of `Slots` into the places that a sweep fetches."""

import functools
from typing import NamedTuple

import numpy as np

from lattice.graphs.core.arcs import rank_within
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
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
    index = Index(np.empty(len(entries) // span, np.int32), entries.astype(np.int32))
    _make_index(span, margin, unit, *index)
    return index


@kernel
def _make_index(span: int, margin: int, unit: int, run: Array, lanes: Array) -> None:
    _fill_index(span, margin, unit, run, lanes)


@inline
def _fill_index(span: int, margin: int, unit: int, run: Array, lanes: Array) -> None:
    """`lanes` holds the numbers at first."""
    for vector in range(len(run)):
        begin, first, is_set, is_run, is_alike = 0, read(lanes, vector * span), False, True, True
        for lane in range(span):
            entry = read(lanes, vector * span + lane)
            write(lanes, vector * span + lane, margin + max(entry, 0) * unit)
            if entry >= 0:
                is_run &= (not is_set) | (entry - lane == begin)
                is_alike &= (lane & 1 == 1) | (entry == first)
                begin, is_set = entry - lane, True
        write(run, vector, margin + begin * unit if is_run else EVEN_ALIKE if is_alike else -1)


def empty_columns(vectors: int, count: int, width: int, span: int) -> Columns:
    """Return the columns of `count` graphs with so many `vectors` of sites in all, unfilled."""
    return Columns(
        used=np.empty((count, width), np.int64),
        in_table=Index(np.empty(vectors, np.int32), np.empty(vectors * span, np.int32)),
        users=np.empty((2 * count, -(-width // span), 2), np.int32),
        sink=np.empty(vectors * span, np.int32),
        busiest=np.empty(count, np.int64),
    )


def make_columns(
    first: Array, label: Array, count: int, classes: int, width: int, lanes: int, span: int
) -> Columns:
    """Number each graph's labels, given `Slots.label` and each block's first vector of sites."""
    columns = used, in_table, users, sink, busiest, _ = empty_columns(first[-1], count, width, span)
    in_table.lanes[:], place = label, np.empty(classes, np.int32)
    _make_columns(first, lanes, span, place, used, *in_table, users, sink, busiest)
    return columns


def with_copies(columns: Columns, span: int) -> Columns:
    """Let the sites of each column take turns among several copies of its sum.

    Where neighbouring states share a column, each addition would otherwise wait for the last.
    """
    size, sink = (columns.users.shape[1] + 2) * span, columns.sink
    copies = min(max(len(sink) // (_SITES_A_SUM * size), 1), _MOST_COPIES)
    turn = (rank_within(sink.astype(np.int64)) % copies * (sink >= span)).astype(np.int32)
    return columns._replace(sink=sink + turn * np.int32(size), copies=copies)


@kernel
def _make_columns(first: Array, lanes: int, span: int, place: Array, *fields: Array) -> None:
    used, run, label, users, sink, busiest = fields
    number_columns(first, lanes, span, place, used, run, label, users, sink, busiest)


@inline
def number_columns(
    first: Array,  # [blocks + 1] each block's first vector of sites
    lanes: int,
    span: int,
    place: Array,  # [C] scratch
    used: Array,  # this and the rest are the fields of `Columns`
    run: Array,
    label: Array,  # `in_table.lanes`, which holds each site's label at first, or -1
    users: Array,
    sink: Array,
    busiest: Array,
) -> None:
    count, width = used.shape
    blocks = (len(first) - 1) // (2 * count)
    for at in range(users.size):
        write(users, at, 0)
    for graph in range(count):
        write(busiest, graph, 0)
        for column in range(width):
            write(used, graph * width + column, -1)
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
    _fill_index(span, lanes, lanes // span, run, label)


def frame_index(used: Array, span: int, stride: int) -> Index:
    """Return, by graph and block of `Columns.used`, where the columns lie within a frame."""
    blocks = len(used) * -(-used.shape[1] // span)
    index = Index(np.empty(blocks, np.int64), np.empty(blocks * span, np.int64))
    _fill_frame_index(used, span, stride, *index)
    return index


@kernel
def _fill_frame_index(used: Array, span: int, stride: int, run: Array, lanes: Array) -> None:
    width, padded = used.shape[1], len(lanes) // len(used)
    for at in range(len(lanes)):
        graph, column = at // padded, at % padded
        write(
            lanes, at, max(read(used, graph * width + column), 0) * stride if column < width else 0
        )
    for block in range(len(run)):
        # Columns rise, and only padding falls back to 0, so the first and last lanes tell a run.
        first, last = read(lanes, block * span), read(lanes, block * span + span - 1)
        write(run, block, first if (last - first == span - 1) & (stride == 1) else -1)


@functools.lru_cache(maxsize=32)
def whole_frame_index(count: int, width: int, span: int, stride: int) -> Index:
    """Return `frame_index` for `count` graphs that read the first `width` columns."""
    return frame_index(np.tile(np.arange(width), (count, 1)), span, stride)
