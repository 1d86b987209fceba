"""`Tropical`. A value is its float64 log, in a register as in a word, and a sum is a maximum."""

from typing import Any

import triton.language as tl
from lattice.kernels.triton.formats import _shared
from lattice.kernels.triton.jit import INFINITY, helper
from lattice.semirings import Semiring, Tropical

WORDS = 1
ARCS_AT_ONCE = 4
ZERO_WORD = tl.constexpr(_shared.ZERO_LOG_WORD)

from_log = _shared.nan_to_poison


def serves(semiring: Semiring, precise: bool) -> bool:
    return isinstance(semiring, Tropical)


@helper
def zeros(SIZE: tl.constexpr) -> Any:
    return tl.full((SIZE,), -INFINITY, tl.float64)


@helper
def to_log(value: tl.tensor) -> Any:
    return tl.where(_shared.is_poisoned(value), float("nan"), value)


@helper
def times(a: tl.tensor, b: tl.tensor) -> Any:
    return a + b


@helper
def plus(a: tl.tensor, b: tl.tensor) -> Any:
    return tl.maximum(a, b)


@helper
def plus_along(value: tl.tensor) -> Any:
    return tl.max(value, 0)


@helper
def key(value: tl.tensor) -> Any:
    return value
