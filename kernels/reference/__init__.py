"""The specification: plain torch in float64, over the arc list."""

from typing import Any

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.sparse import Sparse
from lattice.kernels.reference import sweeps
from lattice.kernels.reference.gradient import spread
from lattice.kernels.reference.jobs import (
    expand,
    first_bad_label,
    node_columns,
    pad,
    reduce,
    subtract_paths,
    windows,
)
from lattice.kernels.reference.logits import spread_less_softmax
from lattice.kernels.reference.picks import pick, unpick
from lattice.kernels.reference.sums import pick_sums, unpick_sums
from lattice.kernels.reference.walks import best_back, draw_back


def sweeps_for(semiring: type) -> dict[type, Any]:
    return {Band: sweeps, Dense: sweeps, Sparse: sweeps}
