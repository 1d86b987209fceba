"""The specification: plain torch in float64, over the arc list."""

from lattice.kernels.reference.gradient import spread
from lattice.kernels.reference.picks import pick, unpick
from lattice.kernels.reference.sweeps import (
    advance,
    alphas,
    best_path,
    posteriors,
    row_bytes,
    total,
)
from lattice.kernels.reference.walks import draw_back, rank_back

dense_sums = dense_maxima = None

__all__ = [
    "advance",
    "alphas",
    "best_path",
    "dense_maxima",
    "dense_sums",
    "draw_back",
    "pick",
    "posteriors",
    "rank_back",
    "row_bytes",
    "spread",
    "total",
    "unpick",
]
