"""Reading the trace, and dropping what no candidate needs."""

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import kernel
from lattice.kernels.interface.search import MEETING, NONE


@kernel
def best_way(trace: Array, event: int, step: int, serial: int, found: Array) -> tuple[int, bool]:
    """Walk back from `event` to the one with that `step` and `serial`, or else past that step.

    The events on the way go to `found`, as far as they fit. Return their number, and whether the
    walk met that event.
    """
    count = 0
    while event != NONE and trace[event].step >= step:
        if count < len(found):
            found[count] = event
        count += 1
        if trace[event].step == step and trace[event].serial == serial:
            return count, True
        event = trace[event].before
    return count, False


@kernel
def measure(trace: Array, ends: Array, most: float, deficits: Array) -> None:
    """For each event, find how much worse than need be a way through it to one of `ends` is.

    An event for which that is more than `most` gets `inf`.
    """
    for at in range(len(deficits)):
        deficits[at] = np.inf
    for event in ends:
        if event != NONE:
            deficits[event] = 0.0
    for at in range(len(deficits) - 1, -1, -1):
        event = trace[at]
        if event.before != NONE:
            deficits[event.before] = min(deficits[event.before], deficits[at])
        if event.rival != NONE and deficits[at] + event.deficit <= most:
            deficits[event.rival] = min(deficits[event.rival], deficits[at] + event.deficit)


@kernel
def compact(trace: Array, ends: Array, most: float, deficits: Array, moved: Array) -> int:
    """Keep the events that `measure` reached, point `ends` at their new places, and count them."""
    count = 0
    for at in range(len(deficits)):
        if deficits[at] == np.inf:
            continue
        event = trace[at]
        event.before = NONE if event.before == NONE else moved[event.before]
        if event.output == MEETING and not deficits[at] + event.deficit <= most:
            moved[at] = event.before
            continue
        event.rival = NONE if event.rival == NONE else moved[event.rival]
        trace[count] = event
        moved[at] = count
        count += 1
    for at in range(len(ends)):
        ends[at] = NONE if ends[at] == NONE else moved[ends[at]]
    return count
