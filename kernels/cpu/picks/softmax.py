"""The softmax of each node of one frame, in float32 or float64.

A long node, which has many classes, fills the lanes by itself. Short nodes are first laid end to
end in `scratch`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.exponential import exp_double, exp_single
from lattice.kernels.cpu.simd.memory import read, write

LANES = 16
SHORT = 8
"""The most classes of a short node."""


class Nodes(NamedTuple):
    """The nodes (t, u) of one frame t that are not padding."""

    logits: Array  # flat
    begin: int  # where the logits of position 0 begin
    stride: int  # from one position to the next
    size: int  # the number of positions
    classes: int
    normalisers: Array  # [size, 2] each maximum, and the sum of exponentials relative to it
    scratch: Array  # [size * SHORT + LANES], typed as the logits


def _exp(x: Any) -> Any:
    """exp of a vector of either width, in compiled code."""


@overload(_exp, jit_options={"forceinline": True, "_nrt": False})
def _choose_exp(x):  # type: ignore[no-untyped-def]
    exp = exp_single if x.dtype == types.float32 else exp_double
    return lambda x: exp(x)  # noqa: PLW0108


@inline
def normalise(nodes: Nodes) -> None:
    """Fill `nodes.normalisers`. A node that is all `-inf` gets (0, 1), and so stays as it is.

    Sums are float64, or a confident node would lose its small terms beside the 1 of its maximum.
    """
    logits, begin, stride, count, classes, normalisers, scratch = nodes
    if classes > SHORT:
        for u in range(count):
            top, mass = normaliser(logits, begin + u * stride, classes, stride)
            write(normalisers, 2 * u, top)
            write(normalisers, 2 * u + 1, mass)
        return
    for u in range(count):
        tops = memory.load_part(logits, begin + u * stride, classes, -math.inf, SHORT)
        top = simd.largest_lane(tops)
        write(normalisers, 2 * u, 0.0 if top == -math.inf else top)
    _short_exponentials(nodes, 0, count)
    for u in range(count):
        terms = memory.load_part(scratch, u * classes, classes, 0.0, SHORT)
        mass = simd.sum_of_lanes(simd.convert(terms, np.float64))
        write(normalisers, 2 * u + 1, 1.0 if mass == 0 else mass)


@inline
def normaliser(logits: Array, node: int, classes: int, stride: int) -> tuple[float, float]:
    """Return the maximum and the sum of exponentials of a long node that begins at `node`.

    Meanwhile it prefetches the node that lies `stride` further on.
    """
    whole = node + classes // LANES * LANES
    tops = tail = memory.load_part(logits, whole, classes % LANES, -math.inf, LANES)
    for at in range(node, whole, LANES):
        tops = simd.larger(memory.load(logits, at, LANES), tops)
    top = simd.largest_lane(tops)
    top = 0.0 if top == -math.inf else top
    sums = simd.splat(0.0, LANES)
    if classes % LANES:
        sums = simd.convert(_exp(tail - top), np.float64)
    for at in range(node, whole, LANES):
        memory.prefetch(logits, at + stride)
        sums = sums + simd.convert(_exp(memory.load(logits, at, LANES) - top), np.float64)
    mass = simd.sum_of_lanes(sums)
    return top, 1.0 if mass == 0 else mass


@inline
def write_exponentials(
    logits: Array, node: int, classes: int, top: float, factor: float, out: Array, place: int
) -> None:
    """Write a long node's `exp(logit - top) * factor` from `out[place]` on, which may be itself."""
    if classes < LANES:
        part = memory.load_part(logits, node, classes, -math.inf, LANES)
        memory.store_part(out, place, classes, _exp(part - top) * factor)
        return
    last = classes - LANES  # An overlap is cheaper than a masked store.
    tail = _exp(memory.load(logits, node + last, LANES) - top) * factor
    for at in range(0, last, LANES):
        memory.store(out, place + at, _exp(memory.load(logits, node + at, LANES) - top) * factor)
    memory.store(out, place + last, tail)


@inline
def _short_exponentials(nodes: Nodes, low: int, high: int) -> None:
    """Fill `scratch` with the exponentials of the short nodes `low` to `high`."""
    logits, begin, stride, _, classes, normalisers, scratch = nodes
    for u in range(low, high):  # Each node overwrites the spare lanes of the one before.
        node = memory.load_part(logits, begin + u * stride, classes, 0.0, SHORT)
        memory.store(scratch, u * classes, node - read(normalisers, 2 * u))
    for at in range(low * classes, high * classes, LANES):
        memory.store(scratch, at, _exp(memory.load(scratch, at, LANES)))


@inline
def scaled_exponentials(
    nodes: Nodes, low: int, high: int, factors: Array, out: Array, target: int
) -> None:
    """Write the exponentials of the nodes `low` to `high`, times their `factors` [U].

    Position 0 belongs at `out[target]`. `out` holds zeros, which a node whose factor is 0 keeps.
    """
    logits, begin, stride, _, classes, normalisers, scratch = nodes
    if classes <= SHORT:
        _short_exponentials(nodes, low, high)
    for u in range(low, high):
        factor, top = read(factors, u), read(normalisers, 2 * u)
        node, place = begin + u * stride, target + u * classes
        if factor == 0:
            continue
        if classes <= SHORT:
            memory.store_part(
                out, place, classes, memory.load(scratch, u * classes, SHORT) * factor
            )
        else:
            write_exponentials(logits, node, classes, top, factor, out, place)
