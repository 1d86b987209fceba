"""A copy of the sweep's source for each number format, layout and way of labelling."""

import functools
from types import ModuleType

from lattice.kernels.cpu.jit import Launcher, specialise
from lattice.kernels.cpu.sweep import (
    backward,
    forward,
    frames,
    logs,
    plain,
    pull,
    rows,
    shares,
    tiles,
    trace,
    window,
    work,
)

_SOURCE = pull, plain, shares, rows, logs, frames, window, tiles, forward, backward, trace, work


@functools.cache
def variant_for(numbers: ModuleType, layout: str, by_state: bool) -> ModuleType:
    """Return a module with the functions of `_SOURCE`, and the values of `constants.py`."""
    variant = specialise(
        _SOURCE,
        f"{numbers.__name__.rpartition('.')[2]}_{layout}_by_{'state' if by_state else 'arc'}",
        numbers=numbers,
        BAND=layout == "band",
        ACROSS=layout == "shared",
        BY_STATE=by_state,
        FANS=numbers.TAKES_FANS and layout == "sparse" and by_state,
        TILES=numbers.TAKES_TILES and layout != "shared",
        HAS_TO_LOGS=hasattr(numbers, "to_logs"),
        LANES=numbers.LANES,
        SPAN=1 if layout == "shared" else numbers.LANES,
    )
    vars(variant).update(sweeper=Launcher(variant.work_on_items), encoder=Launcher(variant.encode))
    return variant
