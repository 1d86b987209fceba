"""The traits and functions that a format has unless it defines its own."""

from typing import Any

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.jit import inline

LANES = 8

LOG: type = np.float64
"""The type that `to_log` returns, and so that of totals, alphas and betas."""

EXACT = True
"""Whether every result is accurate. If not, `is_accurate` says which sequences' results are."""

SHARES_A_SCALE = False
"""Whether a whole row has one scale, which is kept apart as a log. If so, `least_mass(sweep)` is
the smallest mass of a row that the format can trust, which `log_scale` is given."""

IN_PAIRS = False
"""Whether storage that is gathered from keeps each number's two parts together, in one array."""

NEEDS_TIDYING = False
"""Whether values overflow unless `tidy` is applied to them every few steps."""

TAKES_FANS = False
"""Whether arcs cost so little beside a gather that `plan/fans.py` pays. It needs a shared graph."""

TAKES_TILES = False
"""Whether a step costs so little beside a gather that `sweep/tiles.py` pays. It needs 8 lanes."""

PLAIN_PARTS = 0
"""The vectors in a value of `sweep/plain.py`; 0 if the format takes no such steps."""


def lanes_for(layout: str, sequences: int) -> int:
    """Return the length of the vectors with which to sweep this many sequences."""
    return LANES


@inline
def tidy(a: Any) -> Any:
    """Return the same numbers, as far from overflow as they can be."""
    return a


@inline
def rescale(a: Any, mass: Any) -> Any:
    """Return `a` in the scale that follows from its row's `mass`."""
    return a


@inline
def log_scale(mass: Any, lane: int, least: float) -> float:
    """Return the log of the factor that `rescale` takes out, or NaN if `mass` cannot be trusted."""
    return 0.0


@inline
def normalised(sums: Any, scale: Any) -> Any:
    """Return posteriors from sums of `summand`. `scale` makes a frame's sums add up to 1."""
    return simd.smaller(sums * scale, 1.0)
