"""The CPU back end: Numba, with explicit vectors, on as many threads as torch uses."""

from lattice.kernels.cpu.gradient import spread
from lattice.kernels.cpu.launch import advance, alphas, best_path, posteriors, row_bytes, total
from lattice.kernels.cpu.picks import pick, unpick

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
