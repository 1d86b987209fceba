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

__all__ = [
    "advance",
    "alphas",
    "best_path",
    "pick",
    "posteriors",
    "row_bytes",
    "spread",
    "total",
    "unpick",
]
