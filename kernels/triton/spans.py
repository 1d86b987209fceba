"""Which steps each program of a sweep takes, and in which direction.

Posteriors take two launches, with two programs for each sequence. In the first, alpha and beta set
out from their ends, keep their rows, and stop in the middle. There, their product is the total. In
the second, each goes on over the steps that the other has kept, and collects their posteriors. So
the two run side by side in the memory of one, and no program waits for another of its launch.
"""

from typing import Any, NamedTuple

import triton.language as tl
from lattice.kernels.triton.jit import helper

WHOLE = tl.constexpr(0)
"""The launch takes alpha over all steps, with one program for each sequence."""

FIRST_HALF = tl.constexpr(1)
SECOND_HALF = tl.constexpr(2)


class Span(NamedTuple):
    """A program takes the steps from `begin` up to `end`, forward or backward."""

    sequence: tl.tensor
    length: tl.tensor
    is_forward: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    first: tl.tensor  # the step that it takes first
    move: tl.tensor  # from each step to the next: 1 or -1


@helper
def own_span(lengths: tl.tensor, steps: tl.tensor, is_halved: tl.tensor, PART: tl.constexpr) -> Any:
    """Return this program's `Span`. Unless `is_halved`, the two meet at the end of the sequence."""
    PROGRAMS: tl.constexpr = 1 if PART == WHOLE else 2
    sequence = (tl.program_id(0) // PROGRAMS).to(tl.int64)
    is_forward = tl.program_id(0) % PROGRAMS == 0
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), steps)
    middle = length if PART == WHOLE else tl.where(is_halved, length // 2, length)
    is_early = is_forward != (PART == SECOND_HALF)
    begin, end = tl.where(is_early, 0, middle), tl.where(is_early, middle, length)
    first, move = tl.where(is_forward, begin, end - 1), tl.where(is_forward, 1, -1).to(tl.int64)
    return Span(sequence, length, is_forward, begin, end, first, move)
