"""The GPU back end. It never synchronises with the device, and never adds floats atomically.

`launch` picks a number format from `formats`, and runs `band_sweep` or `tiled_sweep` with it.
"""

from typing import Any

from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.sparse import Sparse
from lattice.kernels.reference.jobs import first_bad_label
from lattice.kernels.triton import launch
from lattice.kernels.triton.band_launch import whole_loss
from lattice.kernels.triton.dense import sums as dense_sums
from lattice.kernels.triton.gradient import spread, spread_less_softmax
from lattice.kernels.triton.paths import subtract_paths
from lattice.kernels.triton.picks import pick, unpick
from lattice.kernels.triton.ranges import windows
from lattice.kernels.triton.reduction import reduce
from lattice.kernels.triton.sums import pick_sums, unpick_sums
from lattice.kernels.triton.transcripts import expand, node_columns, pad
from lattice.kernels.triton.walks import best_back, draw_back
from lattice.semirings import Log

FIRST_TRIES = {Log: {Band: whole_loss}}


def sweeps_for(semiring: type) -> dict[type, Any]:
    return {Band: launch, **({Dense: dense_sums} if semiring is Log else {}), Sparse: launch}
