"""The memory that a sweep fills."""

from typing import NamedTuple

import torch

from lattice.kernels.interface.sweeps import Sweep
from lattice.kernels.triton import spans
from lattice.kernels.triton.formats import Format

_MOST_NARROW_SITES = 8192
"""The most states or arcs with posteriors in 32-bit sums, where each rounds by up to 2^-31."""

_WHOLE, _HALVES = (spans.WHOLE.value,), (spans.FIRST_HALF.value, spans.SECOND_HALF.value)


class Wanted(NamedTuple):
    """What a sweep is asked to fill besides its totals. `posteriors` asks for both directions."""

    rows: torch.Tensor | None = None  # [B, T + 1, ...] words: alpha, unless both directions use it
    posteriors: torch.Tensor | None = None  # [B, T, C]; needs `rows`
    sums: torch.Tensor | None = None  # [B, T, C] fixed point, which may be a view of `posteriors`
    units: torch.Tensor | None = None  # [B]: the format's `units` for `sums` and `counts`
    spare_bytes: float = 0  # the memory that may be spent on speed
    last_row: torch.Tensor | None = None  # [B, S] logs: alpha at the end, or else beta at step 0
    counts: torch.Tensor | None = None  # [B, N] fixed-point zeros

    def parts(self) -> tuple[int, ...]:
        """Return each launch's `PART`."""
        return _WHOLE if self.posteriors is None else _HALVES

    def keeps_rows(self, part: int) -> bool:
        return self.rows is not None and part != _HALVES[1]


def with_sums(sweep: Sweep, numbers: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """Return unset posteriors, and their fixed-point sums: in the same memory, if they fit."""
    values = sweep.scores.new_empty(*sweep.scores.shape)
    if values.itemsize == 8:
        return values, values.view(torch.int64)
    if numbers.SUM_TYPE is torch.int32 and sites(sweep) <= _MOST_NARROW_SITES:
        return values, values.view(torch.int32)
    return values, torch.empty_like(values, dtype=torch.int64)


def for_posteriors(sweep: Sweep, tries: list[Format], budget: float) -> Wanted:
    rows = empty_rows(sweep, tries)
    return Wanted(rows, *with_sums(sweep, tries[0]), None, budget - rows.nbytes)


def sites(sweep: Sweep) -> int:
    """Return how many states or arcs have a label and a posterior."""
    arcs = sweep.graphs.tensors.arcs
    return sweep.start.shape[1] if arcs.by_state else arcs.num_slots


def row_words(sweep: Sweep, numbers: Format) -> int:
    return int(sweep.start.shape[1] * numbers.WORDS + numbers.SHARES_A_SCALE)


def sequences_at_once(sweep: Sweep, tries: list[Format], numbers: Format) -> int:
    """A large graph's rows are precious, so its rare try in two words takes half the batch."""
    size = sweep.scores.shape[0]
    return -(-size // numbers.WORDS) if tries[0].SHARES_A_SCALE else size


def step_words(sweep: Sweep, tries: list[Format]) -> int:
    """Return the words that hold the batch's rows of one step, in any of `tries`."""
    if not tries[0].SHARES_A_SCALE:
        return sweep.scores.shape[0] * row_words(sweep, tries[-1])
    return max([sequences_at_once(sweep, tries, each) * row_words(sweep, each) for each in tries])


def empty_rows(sweep: Sweep, tries: list[Format]) -> torch.Tensor:
    return sweep.lengths.new_empty((sweep.scores.shape[1] + 1) * step_words(sweep, tries))
