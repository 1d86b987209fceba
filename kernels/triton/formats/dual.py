"""`Expectation`: a value of the `logs` format, with its derivative along the sweep's direction.

In memory, as two words or as a complex log, a value is its log and then that log's derivative.
What the other formats call a posterior is here the posterior's derivative.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import triton.language as tl
from lattice.kernels.interface.sweeps import LARGEST_CHANGE, Direction, Sweep
from lattice.kernels.triton import fixed_point
from lattice.kernels.triton.formats import _defaults, _shared
from lattice.kernels.triton.formats._shared import POISON, add_mantissas
from lattice.kernels.triton.formats.logs import ZERO_WORD, factor_of, pack, to_log, unpack
from lattice.kernels.triton.jit import INFINITY, double, helper
from lattice.semirings import Expectation, Semiring

WORDS = 2
ARCS_AT_ONCE = 1
SUM_TYPE = torch.int64

_LARGEST_CHANGE = tl.constexpr(LARGEST_CHANGE)

collect = fixed_point.collect_signed


class Dual(NamedTuple):
    """`mantissa * exp(exponent)`, whose derivative is `slope * exp(exponent)`. All are float64."""

    mantissa: tl.tensor
    exponent: tl.tensor
    slope: tl.tensor


class DualDivisor(NamedTuple):
    """A total, ready to be divided by at every step."""

    inverse: tl.tensor  # 1 / mantissa
    exponent: tl.tensor
    derivative: tl.tensor  # of the total's log
    unit: tl.tensor  # this sequence's element of `units`


def serves(semiring: Semiring, precise: bool) -> bool:
    return isinstance(semiring, Expectation)


@helper
def zeros(SIZE: tl.constexpr) -> Any:
    exponent = tl.full((SIZE,), -INFINITY, tl.float64)
    return Dual(tl.zeros((SIZE,), tl.float64), exponent, tl.zeros((SIZE,), tl.float64))


@helper
def from_log(log: tl.tensor) -> Any:
    mantissa, slope = tl.full(log.shape, 1, tl.float64), tl.full(log.shape, 0, tl.float64)
    return Dual(mantissa, _shared.nan_to_poison(log), slope)


@helper
def with_change(value: Dual, changes: tl.tensor, place: tl.tensor, mask: tl.tensor) -> Any:
    """Give a result of `from_log` its derivative. One that is not finite poisons all but zero."""
    change = tl.load(changes + place, mask, other=0).to(tl.float64)
    is_finite, largest = tl.abs(change) < INFINITY, double(_LARGEST_CHANGE)
    exponent = tl.where(is_finite | (value.exponent == -INFINITY), value.exponent, double(POISON))
    slope = tl.where(is_finite, tl.minimum(tl.maximum(change, -largest), largest), 0)
    return Dual(value.mantissa, exponent, slope)


@helper
def _derivative_of_log(value: Dual) -> Any:
    return tl.where(value.exponent > -INFINITY, value.slope / value.mantissa, 0)


@helper
def times(a: Dual, b: Dual) -> Any:
    a, b = Dual(*a), Dual(*b)
    mantissa, exponent = a.mantissa * b.mantissa, a.exponent + b.exponent
    return Dual(mantissa, exponent, a.mantissa * b.slope + a.slope * b.mantissa)


@helper
def plus(a: Dual, b: Dual) -> Any:
    top = tl.maximum(a.exponent, b.exponent)
    b_is_larger, factor = b.exponent > a.exponent, factor_of(-tl.abs(a.exponent - b.exponent))
    mantissa = add_mantissas(a.mantissa, b.mantissa, b_is_larger, factor)
    return Dual(mantissa, top, add_mantissas(a.slope, b.slope, b_is_larger, factor))


@helper
def plus_along(value: Dual) -> Any:
    top = tl.max(value.exponent, 0)
    factor = factor_of(value.exponent - top)
    return Dual(tl.sum(value.mantissa * factor, 0), top, tl.sum(value.slope * factor, 0))


@helper
def load(words: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Any:
    pair = words + index.to(tl.int64) * 2
    mantissa, exponent = unpack(tl.load(pair, mask, other=ZERO_WORD))
    return Dual(mantissa, exponent, tl.load(pair + 1, mask, other=0).to(tl.float64, bitcast=True))


@helper
def store(words: tl.tensor, index: tl.tensor, value: Dual, mask: tl.tensor) -> None:
    pair = words + index.to(tl.int64) * 2
    tl.store(pair, pack(value), mask)
    tl.store(pair + 1, _derivative_of_log(value).to(tl.int64, bitcast=True), mask)


@helper
def load_log(logs: tl.tensor, index: tl.tensor, mask: tl.tensor) -> Any:
    pair = logs + index.to(tl.int64) * 2
    return with_change(from_log(tl.load(pair, mask, other=-INFINITY)), pair, 1, mask)


@helper
def store_log(logs: tl.tensor, index: tl.tensor, value: Dual, mask: tl.tensor) -> None:
    pair = logs + index.to(tl.int64) * 2
    tl.store(pair, to_log(value), mask)
    tl.store(pair + 1, _derivative_of_log(value), mask)


@helper
def as_divisor(total: Dual, units: tl.tensor, sequence: tl.tensor) -> Any:
    return DualDivisor(
        inverse=1 / total.mantissa,
        exponent=total.exponent,
        derivative=_derivative_of_log(total),
        unit=tl.load(units + sequence),
    )


@helper
def posterior(own: Dual, opposite: Dual, divisor: DualDivisor) -> Any:
    """Return the derivative of `paths / total` by the quotient rule, times the sequence's unit."""
    paths = times(own, opposite)
    excess = paths.exponent - divisor.exponent
    factor = factor_of(tl.where(excess > 200, 200, excess))
    share = (paths.slope - paths.mantissa * divisor.derivative) * divisor.inverse * factor
    return share * divisor.unit


@helper
def from_sum(whole: tl.tensor, kind: tl.constexpr, divisor: DualDivisor) -> Any:
    return (fixed_point.as_fraction(whole, tl.float64) / divisor.unit).to(kind)


def units(sweep: Sweep, total: Callable[[Sweep], torch.Tensor]) -> torch.Tensor:
    """Return [B]: 1 over a bound on the posteriors' derivatives, found by one more forward sweep.

    Each derivative is the covariance of an arc's use with the direction's sum along a path. So it
    is at most twice the mean of that sum, taken with the direction's absolute values.
    """
    assert sweep.direction is not None
    scores = sweep.scores.contiguous()
    absolute = Direction(
        scores=sweep.direction.scores.abs().contiguous(),
        arcs=sweep.direction.arcs.reweighted(torch.abs),
    )
    start, final = (torch.complex(end.real, end.imag.abs()) for end in (sweep.start, sweep.final))
    mean = total(sweep._replace(scores=scores, start=start, final=final, direction=absolute)).imag
    return 1 / (2 * mean).nan_to_num(1).clamp(min=1e-200)


def to_counts(sweep: Sweep, sums: torch.Tensor, units: torch.Tensor) -> torch.Tensor:
    return _defaults.to_counts(sweep, sums, None) / units[:, None]
