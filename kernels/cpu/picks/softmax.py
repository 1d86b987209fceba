"""The softmax of a node whose classes fill the lanes, in float32 or float64."""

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

LANES = 16


class Nodes(NamedTuple):
    """The nodes (t, u) of one frame t that are not padding."""

    logits: Array  # flat
    begin: int  # where the logits of position 0 begin
    stride: int  # from one position to the next
    size: int  # the number of positions
    classes: int
    apart: tuple[int, int]  # the range of classes that the softmax leaves out
    normalisers: Array  # [size, 2] each maximum, and the sum of exponentials relative to it


def exp(x: Any) -> Any:
    """exp of a vector of either width, in compiled code."""


@overload(exp, jit_options={"forceinline": True, "_nrt": False})
def _choose_exp(x):  # type: ignore[no-untyped-def]
    chosen = exp_single if x.dtype == types.float32 else exp_double
    return lambda x: chosen(x)  # noqa: PLW0108


@inline
def is_apart(nodes: Nodes, column: int) -> bool:
    return (nodes.apart[0] <= column) & (column < nodes.apart[1])


@inline
def largest(logits: Array, begin: int, count: int) -> float:
    last = begin + count - LANES
    if count < LANES:
        tops = memory.load_part(logits, begin, count, -math.inf, LANES)
    else:
        tops = memory.load(logits, last, LANES)
    for at in range(begin, last, LANES):
        tops = simd.larger(memory.load(logits, at, LANES), tops)
    top: float = simd.largest_lane(tops)
    return top


@inline
def mass_below(logits: Array, begin: int, count: int, top: float, stride: int) -> float:
    """The sum is float64, or a confident node would lose its small terms beside its maximum's 1."""
    whole, sums = begin + count // LANES * LANES, simd.splat(0.0, LANES)
    if count % LANES:
        memory.prefetch(logits, whole + stride)
        tail = memory.load_part(logits, whole, count % LANES, -math.inf, LANES)
        sums = simd.convert(exp(tail - top), np.float64)
    for at in range(begin, whole, LANES):
        memory.prefetch(logits, at + stride)
        sums = sums + simd.convert(exp(memory.load(logits, at, LANES) - top), np.float64)
    mass: float = simd.sum_of_lanes(sums)
    return mass


@inline
def normaliser(
    logits: Array, node: int, classes: int, stride: int, apart: tuple[int, int] = (0, 0)
) -> tuple[float, float]:
    """Return the maximum and the sum of exponentials of a node that begins at `node`.

    A node that is all `-inf` gets (0, 1), and so stays as it is. Meanwhile, the node that lies
    `stride` further on is prefetched.
    """
    before, after = apart
    top = largest(logits, node + after, classes - after)
    top = max(top, largest(logits, node, before)) if before else top
    top = 0.0 if top == -math.inf else top
    mass = mass_below(logits, node + after, classes - after, top, stride)
    mass += mass_below(logits, node, before, top, stride) if before else 0.0
    return top, 1.0 if mass == 0 else mass


@inline
def write_exponentials(
    logits: Array, node: int, classes: int, top: float, factor: float, out: Array, place: int
) -> None:
    """Write a node's `exp(logit - top) * factor` from `out[place]` on."""
    if classes < LANES:
        part = memory.load_part(logits, node, classes, -math.inf, LANES)
        memory.store_part(out, place, classes, exp(part - top) * factor)
        return
    last = classes - LANES  # An overlap is cheaper than a masked store.
    tail = exp(memory.load(logits, node + last, LANES) - top) * factor
    for at in range(0, last, LANES):
        memory.store(out, place + at, exp(memory.load(logits, node + at, LANES) - top) * factor)
    memory.store(out, place + last, tail)
