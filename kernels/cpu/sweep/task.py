"""The records that the sweep's kernel takes besides the `Plan`, and the memory that it works in."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from lattice.kernels.cpu.arrays import Array, Values, aligned, borrowed
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.plan.indices import Index

# The storage of rows begins with four that have fixed uses. Those of alpha follow.
FINAL_ROW = 0  # the final weights
LEAKED_ROW = 1  # alpha after the leak, where alpha before it is needed again
WORKING_ROWS = 2  # two rows used in turn, for beta or for the steps of alpha that are not kept
FIXED_ROWS = 4

TILE_STEPS = 8
"""The frames that `tiles.py` reads at once."""

_MOST_KEPT = 80 * 2**10
"""Up to this many numbers of converted scores stay in the cache, and are not converted again."""


class Scores(NamedTuple):
    """The [B, T, C] scores, where they lie."""

    flat: Array  # all the memory that they span
    batch_stride: int
    step_stride: int
    in_frame: Index  # for each graph and block of the columns that it uses, their places in a frame
    precise: bool  # whether to convert them with float64's precision


class Task(NamedTuple):
    """What to compute. Outputs have the format's type `LOG`, and are empty if not wanted."""

    scores: Scores
    lengths: Array  # [B] clipped to T
    items: Array  # [items, LANES // SPAN] sequences, longest first; the last may be repeated
    start: Array  # [B or 1, S] float64 logs
    final: Array  # [B or 1, S] float64 logs
    score_changes: Any  # the derivatives of `scores.flat` along the direction; None without one
    start_changes: Any  # likewise
    final_changes: Any  # likewise
    leak: float  # the coefficient
    least_mass: float  # for the format's `log_scale`
    keep_every: int  # the steps from one kept row of alpha to the next; 0 if none is needed again
    later_steps: int  # the most steps that may follow this sweep, before the final weights
    total: Array  # [B] output
    alphas: Array  # [B, T + 1, S] output, -inf at first
    last_alpha: Array  # [B, S] output, -inf at first; before the leak
    beta: Array  # likewise, at step 0


class BackwardTask(NamedTuple):
    """What the backward sweep writes."""

    posteriors: Array  # [B * T * W] zeros at first
    counts: Array  # [items, a graph's backward slots * LANES] zeros at first; or [items, 0]
    batch_stride: int  # of the posteriors
    step_stride: int
    negligible: float  # on a band, posteriors below this may be dropped


class TraceTask(NamedTuple):
    """What the trace back reads of `Incoming`, and what it writes of `Backtrace`."""

    first_arc: Array  # [G, S + 1]
    src: Array  # [G, A]
    label: Array  # [G, A]
    weight: Array  # [G, A]
    rank_of: Array  # [G, ranks + 1] each state's forward rank; empty for a band
    classes: int
    class_stride: int
    arcs: Array  # [B, T] -1 at first
    first: Array  # [B] -1 at first


class Frame(NamedTuple):
    """Memory for one frame of an item."""

    table: Values  # [(blocks of columns + 2) * LANES] the scores, in the number format
    stride: int  # from one step's table to the next, if all are kept for the backward sweep; else 0
    tile_stride: int  # likewise, if there is a table for each step of a tile; else 0
    sums: Array  # `Columns.copies` such tables of the posteriors, before they are normalised
    begins: Array  # [LANES] int64: where each sequence's frame begins in the scores or posteriors
    log_scale: Array  # [LANES] float64: the log of the scale that each sequence's row shares


class Scratch(NamedTuple):
    """One thread's memory."""

    rows: Values  # [(FIXED_ROWS + rows of alpha) * row_size]
    row_size: int  # with both margins
    plain: Any  # [row_size] a row for `plain.py`; None if the plan has no plain weights
    frame: Frame
    raw: Array  # float64: room for a row of logs, or for a cone of `trace.py`
    lengths: Array  # [LANES] float64: the length of each lane's sequence
    counter: Array  # [1] int64, shared by all threads: the next item, or `threads.STOPPED`


@inline
def row_number(keep_every: int, step: int) -> int:
    """Return which row of storage holds alpha at `step`."""
    if keep_every < 2:
        return FIXED_ROWS + (step if keep_every else step & 1)
    return WORKING_ROWS + (step & 1) if step % keep_every else FIXED_ROWS + step // keep_every


def make_scratch(
    variant: ModuleType,
    row_size: int,
    size: int,
    copies: int,
    plain_parts: int,
    alpha_rows: int,
    cone_size: int,
    steps: int,
    in_tiles: bool,
) -> tuple[Scratch, tuple[Array, ...]]:
    """Return one thread's `Scratch`, and the arrays in it that must be zeroed before another sweep.

    `size` is that of a frame's table. `steps` is the length of a backward sweep, or 0.
    """
    lanes, parts, dtype = variant.LANES, variant.numbers.PARTS, variant.numbers.DTYPE
    # Only storage that is gathered from is kept in pairs: a sparse layout's rows, and any table
    # whose lanes are columns.
    in_pairs = variant.numbers.IN_PAIRS and not variant.ACROSS
    row_arrays = 1 if in_pairs and not variant.BAND else parts
    stored = (FIXED_ROWS + alpha_rows) * row_size * parts
    # A format whose rows share a scale takes each frame's out in both sweeps.
    is_kept = 0 < steps * size * parts <= _MOST_KEPT and not variant.numbers.SHARES_A_SCALE
    first_table = stored + size * copies
    frames = steps if is_kept else TILE_STEPS if in_tiles else 1
    memory = borrowed(first_table + parts * size * frames, dtype)
    rows = _divided(memory[:stored], row_arrays)
    sums, table = memory[stored:first_table], memory[first_table:]
    lengths, log_scale = np.empty(lanes), np.empty(lanes)
    raw = np.empty(max(row_size, cone_size))
    plain = aligned(plain_parts, row_size, np.float64) if plain_parts else None
    tables = _divided(table, 1 if in_pairs else parts)
    frame = Frame(
        tables, size * is_kept, size * in_tiles, sums, np.zeros(lanes, np.int64), log_scale
    )
    scratch = Scratch(rows, row_size, plain, frame, raw, lengths, np.empty(1, np.int64))
    zeroed = memory[stored:], scratch.counter, *(plain or ())
    for each in zeroed:
        each.fill(0)
    return scratch, zeroed


@functools.lru_cache(64)
def reused_scratch(thread: int, *sizes: Any) -> tuple[Scratch, tuple[Array, ...]]:
    """Return `make_scratch` of a small sweep. All of a thread's are views of the same memory."""
    return make_scratch(*sizes)


def _divided(memory: Array, parts: int) -> Values:
    size = len(memory) // parts
    return tuple([memory[at * size : (at + 1) * size] for at in range(parts)])
