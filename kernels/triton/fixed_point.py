"""Sums of posteriors as integers, so that the order of atomic additions cannot change a bit.

In a sum of n bits, 1 stands for `2 ** (2 - n)`: one bit is the sign, and one is room to pass 1.
A program clears, fills and converts the sums of its own steps. Where a sum has as many bits as its
posterior, both lie in the same memory.
"""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.kernels.triton.jit import INFINITY, Opaque, helper, uniform
from lattice.kernels.triton.spans import Span

WIDE_RESOLUTION = 2.0**-62
"""What 1 stands for in a sum of 64 bits."""

_AT_ONCE = tl.constexpr(4)
"""The elements that each thread takes at once, so that their loads overlap."""


class Results(NamedTuple):
    """One sequence's posteriors, and their sums."""

    sums: tl.tensor  # [T, C]
    posteriors: tl.tensor  # [T, C]
    steps: tl.tensor
    classes: tl.tensor


@helper
def collect(sums: tl.tensor, share: tl.tensor, mask: tl.tensor) -> None:
    """Add each `share`, from 0 to 1, to the sum at its address. NaN adds nothing."""
    kind: tl.constexpr = sums.dtype.element_ty
    is_large_enough = share >= 2.0 ** (1 - kind.primitive_bitwidth)
    tl.atomic_add(
        sums, _before_rounding(share, sums).to(kind), mask & is_large_enough, sem="relaxed"
    )


@helper
def collect_signed(sums: tl.tensor, share: tl.tensor, mask: tl.tensor) -> None:
    """Add each `share`, from -1 to 1, to the sum at its address."""
    kind: tl.constexpr = sums.dtype.element_ty
    scaled = _before_rounding(share, sums)
    whole = tl.floor(tl.maximum(scaled, -(2.0 ** (kind.primitive_bitwidth - 2)))).to(kind)
    tl.atomic_add(sums, whole, mask & (whole != 0), sem="relaxed")


@helper
def _before_rounding(share: tl.tensor, sums: tl.tensor) -> Any:
    """Return `share` on the scale of `sums`, plus a half, so that its floor is the nearest."""
    kind: tl.constexpr = sums.dtype.element_ty
    one = tl.full((), 2.0 ** (kind.primitive_bitwidth - 2), share.dtype)
    return tl.fma(tl.minimum(share, 1), one, tl.full((), 0.5, share.dtype))


@helper
def as_fraction(whole: tl.tensor, kind: tl.constexpr) -> Any:
    """Return what finished sums stand for, as floats of the type `kind`."""
    return whole.to(kind) * 2.0 ** (2 - whole.dtype.primitive_bitwidth)


@helper
def begin_sums(results: Results, span: Span, total: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """Clear the sums of the span and the posteriors of padding. Return the steps to take.

    A sequence whose total is not finite takes none: its posteriors are NaN if that is, or else 0.
    """
    classes, is_finite = results.classes, uniform(tl.abs(total) < INFINITY)
    if span.is_forward:
        fill(results.posteriors, span.length * classes, results.steps * classes, 0, BLOCK)
    if is_finite:
        fill(results.sums, span.begin * classes, span.end * classes, 0, BLOCK)
    else:
        otherwise = tl.where(total < 0, 0, float("nan"))
        fill(results.posteriors, span.begin * classes, span.end * classes, otherwise, BLOCK)
    tl.debug_barrier()
    return tl.where(is_finite, span.end - span.begin, 0)


@helper
def fill(
    array: tl.tensor, begin: tl.tensor, end: tl.tensor, value: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.arange(0, BLOCK * _AT_ONCE)
    while begin < end:
        left = tl.minimum(end - begin, BLOCK * _AT_ONCE).to(tl.int32)
        tl.store(array + begin + at, value, at < left)
        begin += BLOCK * _AT_ONCE


@helper
def finish_sums(
    results: Results,
    first_step: tl.tensor,
    steps: tl.tensor,
    divisor: Opaque,
    BLOCK: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    """Turn the sums of some steps into their posteriors."""
    tl.debug_barrier()
    at = tl.arange(0, BLOCK * _AT_ONCE)
    begin, end = first_step * results.classes, (first_step + steps) * results.classes
    while begin < end:
        left = tl.minimum(end - begin, BLOCK * _AT_ONCE).to(tl.int32)
        _finish(results, begin + at, at < left, divisor, numbers)
        begin += BLOCK * _AT_ONCE


@helper
def finish_columns(
    results: Results,
    first_step: tl.tensor,
    steps: tl.tensor,
    divisor: Opaque,
    label: tl.tensor,  # [count]
    count: tl.tensor,  # at most `BLOCK`
    BLOCK: tl.constexpr,
    numbers: tl.constexpr,
) -> None:
    """As `finish_sums` in place, but only for the columns that `label` names. The others stay 0."""
    tl.debug_barrier()
    at = tl.arange(0, BLOCK * _AT_ONCE)
    column = tl.load(label + at % BLOCK, at % BLOCK < count, other=-1)
    is_column = (column >= 0) & (column < results.classes)
    begin, end = first_step, first_step + steps
    while begin < end:
        step = begin + at // BLOCK
        _finish(
            results, step * results.classes + column, is_column & (step < end), divisor, numbers
        )
        begin += _AT_ONCE


@helper
def _finish(
    results: Results, place: tl.tensor, mask: tl.tensor, divisor: Opaque, numbers: tl.constexpr
) -> None:
    whole = tl.load(results.sums + place, mask, other=0)
    tl.debug_barrier()  # Every thread that names a sum must read it before any overwrites it.
    kind: tl.constexpr = results.posteriors.dtype.element_ty
    tl.store(results.posteriors + place, numbers.from_sum(whole, kind, divisor), mask)
