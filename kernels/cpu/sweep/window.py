"""The window of a step: the blocks that a sweep must visit.

On a band, a sweep skips the states that lie on no path from a start to a final state. A leak widens
the window only at the steps where it lies on such a path. Other layouts visit all states.
"""

from typing import NamedTuple

from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.sweep.constants import SPAN


class Bounds(NamedTuple):
    """What limits the states that an item's paths can visit. Ranges exclude their high end."""

    size: int  # the graph's states
    steps: int  # the item's longest length
    start_low: int  # the range of the start states
    start_high: int
    final_low: int  # the range of the final states
    final_high: int
    least: int  # the least `dst - src` of any arc
    most: int  # and the most
    leaks_until: int  # the last step at which the leak matters; negative if it never does


@inline
def window(bounds: Bounds, step: int) -> tuple[int, int]:
    """Return the range of blocks that paths can visit after `step` steps."""
    size, steps, start_low, start_high, final_low, final_high, least, most, leaks_until = bounds
    if step <= leaks_until:
        start_low, final_low, final_high = 0, 0, size
    low = max(0, start_low + step * least, final_low - (steps - step) * most)
    high = min(size, start_high + step * most, final_high - (steps - step) * least)
    return (low // SPAN, (high + SPAN - 1) // SPAN) if low < high else (0, 0)


@inline
def sources(bounds: Bounds, step: int, low: int, high: int) -> tuple[int, int]:
    """Return the range of blocks from which paths can enter `low` to `high` at `step`."""
    possible_low, possible_high = window(bounds, step - 1)
    next_low = max(possible_low, (low * SPAN - bounds.most) // SPAN)
    next_high = min(possible_high, (high * SPAN - bounds.least + SPAN - 1) // SPAN)
    return (next_low, next_high) if low < high and next_low < next_high else (0, 0)
