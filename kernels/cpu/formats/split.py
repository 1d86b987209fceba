"""The format for `Log` and `Leaky`: probabilities as a float64 mantissa and their own exponent.

They have the range of logs and the relative precision of probabilities, and the sweeps need no
`exp` or `log`. Zero has the exponent `-inf`, and a score of NaN or `+inf` the exponent `POISON`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array, Values
from lattice.kernels.cpu.formats import _single
from lattice.kernels.cpu.formats._poison import POISON
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd import memory
from lattice.kernels.cpu.simd.exponential import LN2, log_double, power_of_two, rough_log, split_exp
from lattice.semirings import Leaky, Log

LANES = 8
SEMIRINGS = (Log, Leaky)
DTYPE = np.float64
PARTS = 2
PLAIN_PARTS = 1
IN_PAIRS = True
NEEDS_TIDYING = True

_PAIRS = 2 * LANES

_LARGEST_PLAIN = 200
"""The largest exponent of a weight that a step in plain numbers can take."""


class Split(NamedTuple):
    """The probabilities `mantissa * 2^exponent`."""

    mantissa: Any  # [LANES] float64
    exponent: Any  # [LANES] float64: whole numbers


@inline
def load(values: Any, at: int) -> Split:
    """`values` is two arrays, or one array of pairs, which takes half the loads to gather."""
    if len(values) == 1:
        mantissa, exponent = simd.unzip(memory.load(values[0], 2 * at, _PAIRS))
        return Split(mantissa, exponent)
    return Split(memory.load(values[0], at, LANES), memory.load(values[-1], at, LANES))


@inline
def broadcast(values: Any, at: int) -> Split:
    mantissa, exponent = memory.read(values[0], at), memory.read(values[1], at)
    return Split(simd.splat(mantissa, LANES), simd.splat(exponent, LANES))


@inline
def gather(values: Any, base: int, index: Any, at: int) -> Split:
    (pairs,) = values
    mantissa, exponent = simd.unzip(memory.gather(pairs, base, index, at, LANES, 2))
    return Split(mantissa, exponent)


@inline
def store(values: Any, at: int, value: Split) -> None:
    if len(values) == 1:
        memory.store(values[0], 2 * at, simd.zip_lanes(value.mantissa, value.exponent))
    else:
        memory.store(values[0], at, value.mantissa)
        memory.store(values[-1], at, value.exponent)


@inline
def shifted_up(lower: Split, upper: Split) -> tuple[Split, Split]:
    mantissas = _single.shifted_up(lower.mantissa, upper.mantissa)
    exponents = _single.shifted_up(lower.exponent, upper.exponent)
    return Split(mantissas[0], exponents[0]), Split(mantissas[1], exponents[1])


@inline
def shifted_down(lower: Split, upper: Split) -> tuple[Split, Split]:
    mantissas = _single.shifted_down(lower.mantissa, upper.mantissa)
    exponents = _single.shifted_down(lower.exponent, upper.exponent)
    return Split(mantissas[0], exponents[0]), Split(mantissas[1], exponents[1])


@inline
def select(mask: Any, a: Split, b: Split) -> Split:
    mantissa = simd.select(mask, a.mantissa, b.mantissa)
    return Split(mantissa, simd.select(mask, a.exponent, b.exponent))


@inline
def zero() -> Split:
    return Split(simd.splat(0.0, LANES), simd.splat(-math.inf, LANES))


@inline
def times(a: Split, b: Split) -> Split:
    return Split(a.mantissa * b.mantissa, a.exponent + b.exponent)


@inline
def plus(a: Split, b: Split) -> Split:
    top = simd.larger(a.exponent, b.exponent)
    first = a.mantissa * power_of_two(a.exponent - top)
    return Split(first + b.mantissa * power_of_two(b.exponent - top), top)


@inline
def plus_two(a: Split, b: Split, c: Split) -> Split:
    """Return `a + (b + c)`."""
    top = simd.larger(a.exponent, simd.larger(b.exponent, c.exponent))
    rest = b.mantissa * power_of_two(b.exponent - top) + c.mantissa * power_of_two(c.exponent - top)
    return Split(a.mantissa * power_of_two(a.exponent - top) + rest, top)


@inline
def plus_lanes(a: Split) -> Split:
    """Return the sum of all lanes, in every lane."""
    top = simd.splat(simd.largest_lane(a.exponent), LANES)
    mantissa = simd.sum_of_lanes(a.mantissa * power_of_two(a.exponent - top))
    return Split(simd.splat(mantissa, LANES), top)


@inline
def tidy(a: Split) -> Split:
    """Move the mantissa's own exponent into `exponent`. Every few steps is often enough."""
    bits = simd.reinterpret(a.mantissa, np.int64)
    mantissa = simd.reinterpret((bits & (2**52 - 1)) | (1023 << 52), np.float64)
    own = simd.reinterpret((bits >> 52) | (1075 << 52), np.float64) - (2.0**52 + 1023)
    return Split(mantissa, a.exponent + own)


@inline
def from_log(x: Any, precise: bool) -> Split:
    """Return exp of float64 lanes."""
    mantissa, exponent = split_exp(x, precise)
    return Split(mantissa, simd.smaller(exponent, POISON))


@inline
def to_log(a: Split, lane: int) -> float:
    """Return the log of one lane."""
    exponent = simd.lane(a.exponent, lane)
    if exponent > 0.5 * POISON:
        return math.nan
    result: float = math.log(simd.lane(a.mantissa, lane)) + exponent * LN2
    return result


@inline
def to_logs(a: Split, precise: bool) -> Any:
    """Return `to_log` of all lanes. Unless `precise`, they are good enough for float32."""
    if precise:
        logs = log_double(a.mantissa) + a.exponent * LN2
    else:
        logs = rough_log(a.mantissa, a.exponent)
    logs = simd.select(a.mantissa > 0.0, logs, -math.inf)
    return simd.select(a.exponent > 0.5 * POISON, math.nan, logs)


# Posteriors and counts. `a` is the mass of the paths through some states or arcs.


@inline
def share(a: Split, total: Split) -> Any:
    """Return plain numbers proportional to `a`, near 1 where `a` is near `total`."""
    exponent = simd.smaller(simd.splat(400.0, LANES), a.exponent - total.exponent)  # NaN stays.
    return a.mantissa * power_of_two(exponent)


summand = share
"""What `a` adds to its column's sum, which `normalised` then turns into a posterior."""


@inline
def count(counts: Array, at: int, mask: Any, a: Split, total: Split) -> None:
    """Add `a / total` to `counts` from `at` on, in the lanes of `mask`."""
    posterior = simd.select(mask, share(a, total) * (1.0 / total.mantissa), 0.0)
    memory.store(counts, at, memory.load(counts, at, LANES) + posterior)


# Steps in plain numbers, for `sweep/plain.py`. A plain value is one vector of probabilities.

load_plain, gather_plain, broadcast_plain = _single.load, _single.gather, _single.broadcast


def plain_weights(weight: Values, size: int) -> Values | None:
    """Return the first `size` weights as plain numbers, or None if one is too large."""
    mantissa, exponent, *derivatives = weight
    if (exponent[:size] > _LARGEST_PLAIN).any():
        return None
    scale = np.exp2(exponent[:size])
    return tuple([part[:size] * scale for part in (mantissa, *derivatives)])


@inline
def plain_exponent(a: Split) -> Any:
    """Return the exponent that `store_plain` should take out of `a`, were it the largest."""
    return a.exponent


@inline
def store_plain(plain: Values, at: int, a: Split, top: Any) -> None:
    """Store `a / 2^top` as plain numbers."""
    memory.store(plain[0], at, a.mantissa * power_of_two(a.exponent - top))


@inline
def plain_zero() -> Any:
    return simd.splat(0.0, LANES)


@inline
def plain_multiply_add(mass: Any, source: Any, weight: Any) -> Any:
    return mass + source * weight


@inline
def from_plain(mass: Any, top: Any) -> tuple[Split, Any]:
    """Return the value `mass * 2^top`, and the plain probabilities in `mass`."""
    return tidy(Split(mass, top)), mass
