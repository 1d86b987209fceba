"""The GPU back end. It never synchronises with the device, and never adds floats atomically.

`launch` picks a number format from `formats`, and runs `band_sweep` or `tiled_sweep` with it.
"""

from lattice.kernels.triton.dense import sums as dense_sums
from lattice.kernels.triton.gradient import spread, spread_less_softmax
from lattice.kernels.triton.launch import advance, alphas, best_path, posteriors, row_bytes, total
from lattice.kernels.triton.logits import normalise
from lattice.kernels.triton.picks import pick, unpick
from lattice.kernels.triton.walks import draw_back, rank_back

dense_maxima = None

__all__ = [
    "advance",
    "alphas",
    "best_path",
    "dense_maxima",
    "dense_sums",
    "draw_back",
    "normalise",
    "pick",
    "posteriors",
    "rank_back",
    "row_bytes",
    "spread",
    "spread_less_softmax",
    "total",
    "unpick",
]
