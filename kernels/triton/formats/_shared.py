"""What several formats share: the poison, and the arithmetic of a mantissa with an exponent."""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.kernels.triton.jit import INFINITY, double, helper

POISON = tl.constexpr(1e250)
"""The float64 log that stands for NaN and `+inf`."""

ZERO_LOG_WORD = -1 << 52
"""The bits of the float64 `-inf`."""


@helper
def nan_to_poison(log: tl.tensor) -> Any:
    """Return `log` as float64, with the poison for NaN and `+inf`."""
    wide = log.to(tl.float64)
    return tl.where(wide < double(POISON), wide, double(POISON))


@helper
def is_poisoned(log: tl.tensor) -> Any:
    """Half the poison is enough, since other logs have been added to it."""
    return log > double(POISON / 2)


@helper
def is_in_range(total: tl.tensor) -> Any:
    """Whether a first try in `split` or `logs` is right. A float32 counts exactly up to 2^24."""
    return (tl.abs(total) < 5e6) | (total == -INFINITY)


class Scaled(NamedTuple):
    """The mantissa times a factor that the exponent stands for. Zero has the exponent `-inf`.

    Functions that need the factor take the format's helper `factor_of(exponent)`.
    """

    mantissa: tl.tensor  # float64
    exponent: tl.tensor


@helper
def times(a: Scaled, b: Scaled) -> Any:
    a, b = Scaled(*a), Scaled(*b)
    return Scaled(a.mantissa * b.mantissa, a.exponent + b.exponent)


@helper
def plus(a: Scaled, b: Scaled, factor_of: tl.constexpr) -> Any:
    top = tl.maximum(a.exponent, b.exponent)
    b_is_larger, factor = b.exponent > a.exponent, factor_of(-tl.abs(a.exponent - b.exponent))
    return Scaled(add_mantissas(a.mantissa, b.mantissa, b_is_larger, factor), top)


@helper
def add_mantissas(a: tl.tensor, b: tl.tensor, b_is_larger: tl.tensor, factor: tl.tensor) -> Any:
    """Return the mantissa with the larger exponent, plus the other one times `factor`."""
    return tl.where(b_is_larger, b, a) + tl.where(b_is_larger, a, b) * factor


@helper
def plus_along(value: Scaled, factor_of: tl.constexpr) -> Any:
    top = tl.max(value.exponent, 0)
    return Scaled(tl.sum(value.mantissa * factor_of(value.exponent - top), 0), top)
