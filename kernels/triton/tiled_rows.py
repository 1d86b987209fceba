"""Whole rows in memory, which `tiled_sweep` walks in tiles of `BLOCK` states.

A row holds words, in the order of the user's states. In a format that `SHARES_A_SCALE`, they are
multiples of `2 ** scale`. The scale is a whole float64, in the word before a stored row's first.
"""

import math
from typing import Any

import triton.language as tl
from lattice.kernels.triton.jit import INFINITY, Opaque, double, helper

_LN2 = tl.constexpr(math.log(2))


@helper
def load_scale(row: tl.tensor, numbers: tl.constexpr) -> Any:
    return tl.load(row - 1).to(tl.float64, bitcast=True) if numbers.SHARES_A_SCALE else double(0)


@helper
def store_scale(row: tl.tensor, scale: tl.tensor, numbers: tl.constexpr) -> None:
    if numbers.SHARES_A_SCALE:
        tl.store(row - 1, scale.to(tl.int64, bitcast=True))


@helper
def copy_row(row: tl.tensor, out: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    begin = words * 0
    while begin < words:
        word = begin + tl.arange(0, BLOCK)
        tl.store(out + word, tl.load(row + word, word < words, other=0), word < words)
        begin += BLOCK


@helper
def fill_row(
    row: tl.tensor, logs: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, numbers: tl.constexpr
) -> Any:
    """Set `row` to the values of `logs`, and return its scale."""
    scale = double(0)
    if numbers.SHARES_A_SCALE:
        scale = tl.floor(_largest(logs, size, BLOCK) * double(1 / _LN2))
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        if numbers.SHARES_A_SCALE:
            log = tl.load(logs + state, state < size, other=-INFINITY)
            value = numbers.from_log(log - scale * double(_LN2))
        else:
            value = numbers.load_log(logs, state, state < size)
        numbers.store(row, state, value, state < size)
        begin += BLOCK
    return scale


@helper
def _largest(logs: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> Any:
    top = tl.full((BLOCK,), -INFINITY, tl.float64)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        top = tl.maximum(top, tl.load(logs + state, state < size, other=-INFINITY))
        begin += BLOCK
    return tl.max(top, 0)


@helper
def to_log(value: Opaque, scale: tl.tensor, numbers: tl.constexpr) -> Any:
    return numbers.to_log(value) + scale * double(_LN2)


@helper
def store_logs(
    logs: tl.tensor,
    index: tl.tensor,
    value: Opaque,
    scale: tl.tensor,
    mask: tl.tensor,
    numbers: tl.constexpr,
) -> None:
    if numbers.SHARES_A_SCALE:
        tl.store(logs + index, to_log(value, scale, numbers), mask)
    else:
        numbers.store_log(logs, index, value, mask)


@helper
def inner_product(
    a: tl.tensor, b: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, numbers: tl.constexpr
) -> Any:
    mass = numbers.zeros(BLOCK)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        is_state = state < size
        both = numbers.times(numbers.load(a, state, is_state), numbers.load(b, state, is_state))
        mass = numbers.plus(mass, both)
        begin += BLOCK
    return numbers.plus_along(mass)


@helper
def sum_row(
    row: tl.tensor,
    weights: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
    WEIGHTED: tl.constexpr,
    numbers: tl.constexpr,
) -> Any:
    """Return the largest `magnitude` if the format has that, and a weighted sum if `WEIGHTED`."""
    largest, weighted = tl.zeros((BLOCK,), tl.uint32), numbers.zeros(BLOCK)
    begin = size * 0
    while begin < size:
        state = begin + tl.arange(0, BLOCK)
        value = numbers.load(row, state, state < size)
        if numbers.SHARES_A_SCALE:
            largest = tl.maximum(largest, numbers.magnitude(value))
        if WEIGHTED:
            weight = numbers.load(weights, state, state < size)
            weighted = numbers.plus(weighted, numbers.times(value, weight))
        begin += BLOCK
    if numbers.SHARES_A_SCALE:
        largest = tl.max(largest, 0)
    if WEIGHTED:
        weighted = numbers.plus_along(weighted)
    return largest, weighted
