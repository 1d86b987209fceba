"""The fast first try for `Leaky`: float32 probabilities, with one scale for a whole row.

After the leak, every state holds at least `coefficient * leak[state]` of its row's mass. While
that is far above float32's smallest number, underflow loses nothing. A step where it is not turns
the scale into NaN, and the driver repeats that sequence in an exact format.

A weight rounds the same way at every step, and so does a constant score. The errors of two groups
of paths therefore drift apart for as long as little mass passes between them, and that moves the
posteriors. So this format serves only graphs that mix quickly. Scores can keep paths apart in any
graph, so it also leaves the small ones, which cost little, to the exact format.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from lattice._tensors import kept
from lattice.graphs.layouts.layout import CompiledBatch
from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array, packed
from lattice.kernels.cpu.formats._single import broadcast, gather, load, select, store
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.mixing import mixes_quickly
from lattice.kernels.cpu.simd.exponential import power_of_two, split_exp
from lattice.kernels.interface.sweeps import Sweep
from lattice.semirings import Leaky

__all__ = ["broadcast", "gather", "load", "select", "store"]  # It never serves a band.

LANES = 8
SEMIRINGS = Leaky
DTYPE = np.float32
PARTS = 1
EXACT = False
SHARES_A_SCALE = True
TAKES_FANS = True

_DRIFT = 6.5e-8
"""The error that each step adds if float32 always rounds the same way, as with constant scores."""

_MOST_SHORT_STEPS = 100
"""Over this many steps, `_DRIFT` adds up to a third of what the contract allows, on any graph."""

_MOST_STEPS, _MOST_STILL_STEPS = 700, 240
"""Scores that never change can keep paths apart even in a graph that mixes, and errors then grow
with T. So this format takes no more steps than these: the second, if scores seem to stand still."""

_STRIDE, _ALIKE = 60, 0.5
"""Frames this many steps apart are compared, and are alike if no score differs by this much."""

_FEWEST_STATES = 500
"""A longer sweep of a graph with fewer states than this is always exact."""

_LARGEST_WEIGHT = 5.0


class _Ends(NamedTuple):
    """The ends of a graph's possible arcs."""

    src: Array  # [A] int32
    dst: Array  # [A] int32


def tries(sweep: Sweep) -> bool:
    """Return whether to sweep in this format first."""
    graphs = sweep.graphs
    if sweep.precise or sweep.counts or graphs.leak is None or graphs.tensors.arcs.name != "shared":
        return False
    # A checkpoint's piece has other ends than its graph, and its errors join those of the rest.
    is_whole = sweep.start is graphs.tensors.start and sweep.final is graphs.tensors.final
    is_short = is_whole and sweep.scores.shape[1] <= _MOST_SHORT_STEPS
    if max(sweep.scores.shape[1], sweep.all_steps) > _MOST_STEPS or _stands_still(sweep):
        return False
    if not (is_short or kept(graphs.arcs_cache, _forgets_errors, lambda: _forgets_errors(graphs))):
        return False
    return kept(graphs.arcs_cache, _is_tame, lambda: _is_tame(graphs)) and least_mass(sweep) > 0


def _stands_still(sweep: Sweep) -> bool:
    """Return whether a long sequence has three frames in a row alike, of one in `_STRIDE`."""
    steps = sweep.scores.shape[1]
    if max(steps, sweep.all_steps) <= _MOST_STILL_STEPS or steps < 3:
        return False
    stride = min(_STRIDE, (steps - 1) // 2)
    frames = sweep.scores.detach()[:, ::stride]
    is_alike = frames.diff(dim=1).nan_to_num_(0.0).abs_().amax(2) < _ALIKE
    is_real = torch.arange(2 * stride, steps, stride, device="cpu") < sweep.lengths[:, None]
    return bool((is_alike[:, 1:] & is_alike[:, :-1] & is_real).any())


def lanes_for(layout: str, sequences: int) -> int:
    """Return 16, unless lanes are sequences and half of them would stay empty."""
    return LANES if layout == "shared" and sequences <= LANES else 2 * LANES


def is_accurate(totals: Array, lengths: Array) -> Array:
    """Return [B]: whether each sequence's results can be kept."""
    tolerance = np.maximum(1e-5, 1e-6 * np.abs(totals))
    accurate: Array = np.isfinite(totals) & (lengths * _DRIFT <= tolerance)
    return accurate


def least_mass(sweep: Sweep) -> float:
    """Return the smallest mass of a row at which underflow is harmless, or 0 if there is none."""
    least_leak = kept(sweep.graphs.cache, "least leak", lambda: _least_leak(sweep.graphs))
    floor = min(sweep.semiring.leak, 1.0) * least_leak
    return 1e-27 / floor if floor > 1e-21 else 0.0


def _is_tame(graphs: CompiledBatch) -> bool:
    """Return whether the graph has no weight so large that it could overflow."""
    return bool(packed(graphs.tensors.arc_list().weight).max(initial=0) < _LARGEST_WEIGHT)


def _forgets_errors(graphs: CompiledBatch) -> bool:
    """Return whether the graph is large, and mixes so quickly that errors do not add up."""
    if graphs.tensors.start.shape[1] < _FEWEST_STATES or not _is_tame(graphs):
        return False
    src, dst, _, weight = (packed(part)[0] for part in graphs.tensors.arc_list())
    return mixes_quickly(src, dst, weight, graphs.tensors.start.shape[1])


def _least_leak(graphs: CompiledBatch) -> float:
    """Return the least leak into any state that can hold mass."""
    assert graphs.leak is not None
    leak, start = packed(graphs.leak)[0], packed(graphs.tensors.start)[0]
    holds_mass = (leak > 0) | (start > -np.inf)
    if not holds_mass.all():
        src, dst = kept(graphs.arcs_cache, _ends, lambda: _ends(graphs))
        holds_mass[dst[holds_mass[src]]] = True
    return float(leak[holds_mass].min()) if holds_mass.any() else 0.0


def _ends(graphs: CompiledBatch) -> _Ends:
    src, dst, _, weight = (packed(part)[0] for part in graphs.tensors.arc_list())
    is_possible = weight > -np.inf
    return _Ends(src[is_possible].astype(np.int32), dst[is_possible].astype(np.int32))


@inline
def zero() -> Any:
    return simd.splat(np.float32(0), LANES)


@inline
def times(a: Any, b: Any) -> Any:
    return a * b


@inline
def plus(a: Any, b: Any) -> Any:
    return a + b


@inline
def plus_two(a: Any, b: Any, c: Any) -> Any:
    return a + (b + c)


@inline
def plus_lanes(a: Any) -> Any:
    return simd.splat(simd.sum_of_lanes(a), LANES)


@inline
def from_log(x: Any, precise: bool) -> Any:
    mantissa, exponent = split_exp(x, False)
    return simd.convert(mantissa * power_of_two(simd.smaller(exponent, 1000.0)), np.float32)


@inline
def to_log(a: Any, lane: int) -> float:
    return math.log(np.float64(simd.lane(a, lane)))


@inline
def rescale(a: Any, mass: Any) -> Any:
    return a * (1.0 / mass)


@inline
def log_scale(mass: Any, lane: int, least: float) -> float:
    # This is the log of the factor as it was rounded, so that its rounding adds no error.
    is_safe = least < simd.lane(mass, lane) < 1e30
    return -to_log(1.0 / mass, lane) if is_safe else math.nan


@inline
def share(a: Any, total: Any) -> Any:
    """Return `a` in its row's own scale, which normalising the frame takes out."""
    return a


summand = share


@inline
def count(counts: Array, at: int, mask: Any, a: Any, total: Any) -> None:
    """Do nothing. A count needs the scales of past rows, so `serves` declines such sweeps."""
