"""Nodes with so few classes that lanes are positions instead.

The last vector of a frame overlaps the one before it, so that no lane reads padding.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.picks.softmax import Nodes, exp
from lattice.kernels.cpu.simd import memory

SPAN = 8
"""The positions in a vector."""

_MOST_CLASSES = 8


class Picks(NamedTuple):
    """Where the K picks of one frame's nodes lie."""

    each: tuple[int, ...]  # K zeros
    columns: Array  # flat: K for each position
    first_column: int
    values: Array  # flat: the picks, or their gradient
    first: int
    position_stride: int
    pick_stride: int


@inline
def are_short(nodes: Nodes) -> bool:
    return nodes.classes <= _MOST_CLASSES and nodes.size >= SPAN and nodes.apart[1] == 0


@inline
def _logits(nodes: Nodes, u: int, column: int) -> Any:
    begin = nodes.begin + u * nodes.stride + column
    return memory.load_strided(nodes.logits, begin, nodes.stride, SPAN)


@inline
def normalise(nodes: Nodes) -> None:
    """Fill `nodes.normalisers`, as `softmax.normaliser` would."""
    for begin in range(0, nodes.size, SPAN):
        u = min(begin, nodes.size - SPAN)
        top = _logits(nodes, u, 0)
        for column in range(1, nodes.classes):
            simd.keep_rolled()
            top = simd.larger(_logits(nodes, u, column), top)
        top, mass = simd.select(top == -math.inf, 0.0, top), simd.splat(0.0, SPAN)
        for column in range(nodes.classes):
            simd.keep_rolled()
            mass = mass + simd.convert(exp(_logits(nodes, u, column) - top), np.float64)
        pairs = simd.zip_lanes(simd.convert(top, np.float64), simd.select(mass == 0.0, 1.0, mass))
        memory.store(nodes.normalisers, 2 * u, pairs)


@inline
def unpick(
    nodes: Nodes, picks: Picks, normalised: bool, tiny: float, scratch: Array, out: Array
) -> None:
    """Write the gradient by the nodes' logits to `out` [size * classes], which holds zeros.

    `scratch` [2 * K * SPAN] float64 holds a vector's gradients by its picks, and their columns.
    """
    count, classes = len(picks.each), nodes.classes
    for begin in range(0, nodes.size, SPAN):
        u = min(begin, nodes.size - SPAN)
        by_node = size = simd.splat(0.0, SPAN)
        for k in range(count):
            at = picks.first + u * picks.position_stride + k * picks.pick_stride
            by_pick = memory.load_strided(picks.values, at, picks.position_stride, SPAN)
            by_node, size = by_node + by_pick, size + simd.larger(by_pick, 0.0 - by_pick)
            memory.store(scratch, 2 * k * SPAN, by_pick)
        if not simd.any_lane(simd.select(size < tiny, 0.0, simd.splat(1.0, SPAN)) > 0.0):
            continue
        for k in range(count):
            own = memory.load_strided(
                picks.columns, picks.first_column + u * count + k, count, SPAN
            )
            memory.store(scratch, (2 * k + 1) * SPAN, simd.reinterpret(own, np.float64))
        top, mass = simd.unzip(memory.load(nodes.normalisers, 2 * u, 16))
        factor = (0.0 - by_node) / mass
        for column in range(classes):
            simd.keep_rolled()
            logits = _logits(nodes, u, column)
            entry = simd.splat(0.0, SPAN)  # In float64, as the likeliest class's terms may cancel.
            if normalised:
                term = exp(logits - simd.convert(top, logits))
                entry = simd.select(by_node == 0.0, 0.0, simd.convert(term, np.float64) * factor)
            for k in range(count):
                own = simd.reinterpret(memory.load(scratch, (2 * k + 1) * SPAN, SPAN), np.int64)
                by_pick = memory.load(scratch, 2 * k * SPAN, SPAN)
                entry = entry + simd.select(own == column, by_pick, 0.0)
            memory.store_strided(out, u * classes + column, classes, simd.convert(entry, logits))
