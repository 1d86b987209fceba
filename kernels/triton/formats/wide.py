"""The second try for `Log` and `Leaky`: a log in two float64 parts, which is right at any size.

A mask such as -1e9 or -1e30 that no path avoids would swamp every other term of a single number.
So large terms are added up apart. They keep only 40 bits, so that their sums are exact in any
order, and cancel in a posterior.
"""

from typing import Any, NamedTuple

import torch

import triton.language as tl
from lattice.kernels.triton.formats import _shared
from lattice.kernels.triton.formats.logs import ZERO_WORD, factor_of
from lattice.kernels.triton.jit import INFINITY, helper
from lattice.semirings import Semiring

WORDS = 2
ARCS_AT_ONCE = 1
SUM_TYPE = torch.int64

_LARGE = tl.constexpr(1024)
_LEADING_BITS = tl.constexpr(-1 << 12)


class Wide(NamedTuple):
    """The log `large + small`. Zero is a `large` of `-inf`, and `small` is always finite."""

    large: tl.tensor
    small: tl.tensor


def serves(semiring: Semiring, precise: bool) -> bool:
    return False


@helper
def zeros(SIZE: tl.constexpr) -> Any:
    return Wide(tl.full((SIZE,), -INFINITY, tl.float64), tl.zeros((SIZE,), tl.float64))


@helper
def from_log(log: tl.tensor) -> Any:
    whole = _shared.nan_to_poison(log)
    leading = (whole.to(tl.int64, bitcast=True) & _LEADING_BITS).to(tl.float64, bitcast=True)
    large = tl.where(tl.abs(whole) > _LARGE, leading, 0)
    return Wide(large, tl.where(tl.abs(whole - large) <= _LARGE, whole - large, 0))


@helper
def to_log(value: Wide) -> Any:
    return tl.where(_shared.is_poisoned(value.large), float("nan"), value.large + value.small)


@helper
def times(a: Wide, b: Wide) -> Any:
    a, b = Wide(*a), Wide(*b)
    return Wide(a.large + b.large, a.small + b.small)


@helper
def plus(a: Wide, b: Wide) -> Any:
    lead = (b.large - a.large) + (b.small - a.small)
    small = tl.where(lead > 0, b.small, a.small) + tl.log(1 + factor_of(-tl.abs(lead)))
    return Wide(tl.where(lead > 0, b.large, a.large), small)


@helper
def plus_along(value: Wide) -> Any:
    large = tl.max(value.large, 0)
    rest = tl.where(value.large > -INFINITY, (value.large - large) + value.small, -INFINITY)
    top = tl.max(rest, 0)
    small = top + tl.log(tl.sum(factor_of(rest - top), 0))
    return Wide(large, tl.where(large > -INFINITY, small, 0))


@helper
def as_divisor(total: Wide, units: tl.tensor, sequence: tl.tensor) -> Any:
    return total


@helper
def posterior(own: Wide, opposite: Wide, divisor: Wide) -> Any:
    paths = times(own, opposite)
    return factor_of(tl.minimum((paths.large - divisor.large) + (paths.small - divisor.small), 0))


@helper
def load(words: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Any:
    pair = words + index.to(tl.int64) * 2
    large, small = tl.load(pair, mask, other=ZERO_WORD), tl.load(pair + 1, mask, other=0)
    return Wide(large.to(tl.float64, bitcast=True), small.to(tl.float64, bitcast=True))


@helper
def store(words: tl.tensor, index: tl.tensor, value: Wide, mask: tl.tensor) -> None:
    pair = words + index.to(tl.int64) * 2
    tl.store(pair, value.large.to(tl.int64, bitcast=True), mask)
    tl.store(pair + 1, value.small.to(tl.int64, bitcast=True), mask)
