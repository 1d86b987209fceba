"""The CPU back end: Numba, with explicit vectors, on as many threads as torch uses.

| Part | What it holds |
|---|---|
| `launch.py` | The back end's functions: they allocate results and choose a number format |
| `formats/` | The number formats, one module each |
| `plan/` | A compiled batch of graphs, regrouped for vectors |
| `sweep/` | The forward and backward sweeps and the trace back, for any format and layout |
| `dense/` | The sweeps of the dense layout, as matrix products |
| `walks/` | Drawing paths and ranking them, on a walk back through alpha |
| `gradient.py` | From posteriors to the gradient by the scores |
| `picks/` | The fused log-softmax: of the transducers' picks, and of a sweep's logits |
| `simd/` | Vectors for Numba |
| `jit.py`, `helpers.py`, `cache.py` | Compiling, and keeping the result on disk |
| `threads.py`, `arrays.py` | Threads and Ctrl-C, and memory shared with torch |
"""

from lattice.kernels.cpu.dense import maxima as dense_maxima
from lattice.kernels.cpu.dense import sums as dense_sums
from lattice.kernels.cpu.gradient import spread
from lattice.kernels.cpu.launch import advance, alphas, best_path, posteriors, row_bytes, total
from lattice.kernels.cpu.picks.launch import pick, unpick
from lattice.kernels.cpu.picks.logits import normalise, spread_less_softmax
from lattice.kernels.cpu.walks.launch import draw_back, rank_back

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
