"""What a search keeps between its kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from lattice.kernels.interface.search import Array, record

wide = cast(Callable[[Any], int], np.int64)
"""Widens a stored index, as Numba would compile a function again for each type of integer."""

PROGRESS = record(
    step="i8",  # the next to take; -1 for the start's arcs
    live="i8",  # how many of `Memory.live` are in use
    fresh="i8",  # and so on
    events="i8",
    queued="i8",
    serial="i8",  # of the next event
    collect_at="i8",  # the number of events at which the trace is next cleaned
    plain="i8",  # how many of the live candidates are not in debt
    # Only while a step is being taken.
    beam="f8",
    best="f8",  # among the fresh candidates that can go on
    cutoff="f8",  # A lower score, with its hope, cannot survive.
    trim_at="i8",  # the number of fresh candidates at which `max_active` next raises the cutoff
)


class Memory(NamedTuple):
    """There is room for N candidates."""

    progress: Array  # [1] PROGRESS
    live: Array  # [N] CANDIDATE: after the last step, best first
    fresh: Array  # [N] CANDIDATE: after the step that is being taken
    table: Array  # [2N] int32: finds a fresh candidate by where it is; N is a power of two
    slots: Array  # [N] int32: each fresh candidate's place in the table
    turns: Array  # [N] int64: when its epsilons are due, or NONE
    queue: Array  # [N] int32: a heap of the fresh candidates whose epsilons are due
    scratch: Array  # [N] float64
    columns: Array  # [C] int32: the step's likeliest, in falling order
    odds: Array  # [C] float32: the likeliest columns' probabilities, over the best's
    trace: Array  # EVENT


# Why a kernel returned.
DONE, PAUSED, NEEDS_CANDIDATES, NEEDS_EVENTS = range(4)
