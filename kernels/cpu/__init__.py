"""The CPU back end: Numba, with explicit vectors, on as many threads as torch uses.

| Part | What it holds |
|---|---|
| `launch.py`, `paths.py` | The sweeps of bands and sparse layouts: they allocate the results |
| `jobs.py` | The small jobs around a sweep |
| `formats/` | The number formats, one module each |
| `plan/` | A compiled batch of graphs, regrouped for vectors |
| `sweep/` | The forward and backward sweeps and the trace back, for any format and layout |
| `band/` | A first try for bands, in plain float64 |
| `dense/` | The sweeps of the dense layout, as matrix products |
| `walks/` | Drawing paths and ranking them, on a walk back through alpha |
| `gradient.py` | From posteriors to the gradient by the scores |
| `picks/` | The fused log-softmax: of the transducers' picks, and of a sweep's logits |
| `simd/` | Vectors for Numba |
| `jit.py`, `helpers.py`, `cache.py` | Compiling, and keeping the result on disk |
| `threads.py`, `arrays.py` | Threads and Ctrl-C, and memory shared with torch |
"""

from typing import Any

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.sparse import Sparse
from lattice.kernels.cpu import launch
from lattice.kernels.cpu.band.launch import first_try
from lattice.kernels.cpu.dense import maxima, sums
from lattice.kernels.cpu.dense.by_step import sweep_by_step
from lattice.kernels.cpu.gradient import spread
from lattice.kernels.cpu.jobs import (
    expand,
    first_bad_label,
    node_columns,
    reduce,
    subtract_paths,
    windows,
)
from lattice.kernels.cpu.picks.launch import pick, unpick
from lattice.kernels.cpu.picks.logits import spread_less_softmax
from lattice.kernels.cpu.picks.sums import pick_sums, unpick_sums
from lattice.kernels.cpu.walks.launch import best_back, draw_back
from lattice.kernels.reference.jobs import pad
from lattice.semirings import Leaky, Log, Tropical

FIRST_TRIES = {Log: {Band: first_try}, Leaky: {Band: first_try}}


def sweeps_for(semiring: type) -> dict[type, Any]:
    dense: Any = {Log: {Dense: sums}, Tropical: {Dense: maxima}}
    return {Band: launch, **dense.get(semiring, {}), Sparse: launch}
