"""A quick first try for `Log` and `Leaky` on a large shared graph: plain float64 probabilities.

A row has one scale, a power of two, so an arc is one multiply-add. Every value must be 0 or lie
within bounds that keep all products from underflowing. One that does not becomes NaN, which reaches
the scale at the next step, and the sequence is then swept again in an exact format. So a result is
either as accurate as an exact format's, or not used.
"""

from typing import Any

import torch

import triton.language as tl
from lattice.kernels.interface.sweeps import Sweep
from lattice.kernels.triton.formats import _defaults, split
from lattice.kernels.triton.jit import INFINITY, double, helper
from lattice.semirings import Semiring

WORDS = 1
SUM_TYPE = torch.int32
CONVERTS_SLOWLY = True
SHARES_A_SCALE = True
ZERO_WORD = tl.constexpr(0)

_FEWEST_SLOTS = 2048
"""A smaller graph gains less than the second try's launches cost."""

# A score or weight is within 2 ** ±300, and a rescaled row above 2 ** -400. An arc multiplies the
# three. The leak multiplies a weight by a row that is not yet rescaled.
_LARGEST_EXPONENT = tl.constexpr(300)
_LEAST_RESCALED = tl.constexpr(2.0**-400)
_LEAST_ARRIVED = tl.constexpr(-700)  # An exponent, as are the next two.
_IN_RANGE = tl.constexpr(1000)
_BIAS = tl.constexpr(1023)
_LARGEST_DIVISOR = tl.constexpr(2.0**600)


def serves(semiring: Semiring, precise: bool) -> bool:
    return False


def tries(sweep: Sweep) -> bool:
    graphs = sweep.graphs
    is_large = (
        graphs.tensors.arcs.name == "shared" and graphs.tensors.arcs.num_slots >= _FEWEST_SLOTS
    )
    is_plain = split.serves(sweep.semiring, sweep.precise) and not sweep.counts
    return is_large and is_plain and sweep.classes > 0


@helper
def zeros(SIZE: tl.constexpr) -> Any:
    return tl.zeros((SIZE,), tl.float64)


@helper
def from_log(log: tl.tensor) -> Any:
    mantissa, exponent = split.from_log(log)
    value = split.shifted(mantissa, exponent)
    otherwise = tl.where(log == -INFINITY, double(0), float("nan"))
    return tl.where(tl.abs(exponent) <= _LARGEST_EXPONENT, value, otherwise)


@helper
def to_log(value: tl.tensor) -> Any:
    return tl.log(value)


@helper
def times(a: tl.tensor, b: tl.tensor) -> Any:
    return a * b


@helper
def plus(a: tl.tensor, b: tl.tensor) -> Any:
    return a + b


@helper
def plus_along(value: tl.tensor) -> Any:
    return tl.sum(value, 0)


@helper
def dot(values: tl.tuple, weights: tl.tuple) -> Any:
    result = values[0] * weights[0]
    for k in tl.static_range(1, len(values)):
        result = tl.fma(values[k], weights[k], result)
    return result


@helper
def magnitude(value: tl.tensor) -> Any:
    """Return the sign and the biased exponent. Integers are far quicker to compare in a warp."""
    exponent = (value.to(tl.uint64, bitcast=True) >> 52).to(tl.uint32)
    return tl.where((exponent > 0) & (exponent < _BIAS + _LEAST_ARRIVED), 2 * _BIAS, exponent)


@helper
def rescaling(largest: tl.tensor) -> Any:
    """The factor is a power of two, so that it rounds nothing."""
    exponent = largest.to(tl.int32) - _BIAS
    is_in_range = tl.abs(exponent) < _IN_RANGE
    factor = _defaults.unpack((tl.where(is_in_range, -exponent, 0) + _BIAS).to(tl.int64) << 52)
    return factor, tl.where(is_in_range, exponent.to(tl.float64), float("nan"))


@helper
def rescaled(value: tl.tensor, factor: tl.tensor) -> Any:
    result = value * factor
    return tl.where((value > 0) & (result < double(_LEAST_RESCALED)), float("nan"), result)


@helper
def as_divisor(total: tl.tensor, units: tl.tensor, sequence: tl.tensor) -> Any:
    return 1 / total


@helper
def divisor_at(divisor: tl.tensor, scale: tl.tensor) -> Any:
    """Below the bound, a share is negligible wherever its two factors' product underflows."""
    is_in_range = tl.abs(scale) < _IN_RANGE
    result = divisor * split.factor_of(tl.where(is_in_range, scale, 0))
    return result, is_in_range & (tl.maximum(divisor, result) < double(_LARGEST_DIVISOR))


@helper
def posterior(own: tl.tensor, opposite: tl.tensor, divisor: tl.tensor) -> Any:
    """In a try that succeeds, this is NaN only if one of the two values is 0."""
    return (own * (opposite * divisor)).to(tl.float32)
