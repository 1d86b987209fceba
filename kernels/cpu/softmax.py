"""The softmax of some rows of logits, in float32 or float64.

Long rows fill the lanes by themselves. Short ones are first laid end to end in `scratch`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from lattice.kernels.cpu import memory, simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.exponential import exp_double, exp_single
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.memory import read, write

LANES = 16
SHORT = 8
"""The most classes of a short row."""


class Rows(NamedTuple):
    logits: Array  # flat
    begin: int
    stride: int
    size: int
    classes: int
    normalisers: Array  # [size, 2] each row's maximum, and its sum of exponentials relative to it
    scratch: Array  # [size * SHORT + LANES], typed as the logits


def _exp(x: Any) -> Any:
    """exp of a vector of either width, in compiled code."""


@overload(_exp, jit_options={"forceinline": True, "_nrt": False})
def _choose_exp(x):  # type: ignore[no-untyped-def]
    exp = exp_single if x.dtype == types.float32 else exp_double
    return lambda x: exp(x)  # noqa: PLW0108


@inline
def normalise(rows: Rows) -> None:
    """Fill `rows.normalisers`. A row that is all `-inf` gets (0, 1), and so stays as it is.

    Sums are float64, or a confident row would lose its small terms beside the 1 of its maximum.
    """
    logits, begin, stride, count, classes, normalisers, scratch = rows
    if classes > SHORT:
        for u in range(count):
            top, mass = _normaliser(logits, begin + u * stride, classes, stride)
            write(normalisers, 2 * u, top)
            write(normalisers, 2 * u + 1, 1.0 if mass == 0 else mass)
        return
    for u in range(count):
        tops = memory.load_part(logits, begin + u * stride, classes, -math.inf, SHORT)
        top = simd.largest_lane(tops)
        write(normalisers, 2 * u, 0.0 if top == -math.inf else top)
    _short_exponentials(rows, 0, count)
    for u in range(count):
        terms = memory.load_part(scratch, u * classes, classes, 0.0, SHORT)
        mass = simd.sum_of_lanes(simd.convert(terms, np.float64))
        write(normalisers, 2 * u + 1, 1.0 if mass == 0 else mass)


@inline
def _normaliser(logits: Array, row: int, classes: int, next_row: int) -> tuple[float, float]:
    whole = row + classes // LANES * LANES
    tops = tail = memory.load_part(logits, whole, classes % LANES, -math.inf, LANES)
    for at in range(row, whole, LANES):
        tops = simd.larger(memory.load(logits, at, LANES), tops)
    top = simd.largest_lane(tops)
    top = 0.0 if top == -math.inf else top
    sums = simd.convert(_exp(tail - top), np.float64)
    for at in range(row, whole, LANES):
        memory.prefetch(logits, at + next_row)
        sums = sums + simd.convert(_exp(memory.load(logits, at, LANES) - top), np.float64)
    return top, simd.sum_of_lanes(sums)


@inline
def _short_exponentials(rows: Rows, low: int, high: int) -> None:
    logits, begin, stride, _, classes, normalisers, scratch = rows
    for u in range(low, high):  # Each row overwrites the spare lanes of the one before.
        row = memory.load_part(logits, begin + u * stride, classes, 0.0, SHORT)
        memory.store(scratch, u * classes, row - read(normalisers, 2 * u))
    for at in range(low * classes, high * classes, LANES):
        memory.store(scratch, at, _exp(memory.load(scratch, at, LANES)))


@inline
def scaled_exponentials(
    rows: Rows, low: int, high: int, factors: Array, out: Array, target: int
) -> None:
    """Write the exponentials of rows `low` to `high` times their factors; row 0 is at `target`.

    `out` holds zeros, and a row whose factor is 0 is left so.
    """
    logits, begin, stride, _, classes, normalisers, scratch = rows
    if classes <= SHORT:
        _short_exponentials(rows, low, high)
    for u in range(low, high):
        factor, top = read(factors, u), read(normalisers, 2 * u)
        row, place = begin + u * stride, target + u * classes
        if factor == 0:
            continue
        if classes <= SHORT:
            memory.store_part(
                out, place, classes, memory.load(scratch, u * classes, SHORT) * factor
            )
            continue
        if classes < LANES:
            part = memory.load_part(logits, row, classes, -math.inf, LANES)
            memory.store_part(out, place, classes, _exp(part - top) * factor)
            continue
        for block in range(0, classes, LANES):
            at = min(block, classes - LANES)  # An overlap is cheaper than a masked store.
            memory.store(out, place + at, _exp(memory.load(logits, row + at, LANES) - top) * factor)
