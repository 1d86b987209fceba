"""How derivatives enter and leave a sweep in the format of `dual.py`.

`sweep.py` says what the constants mean. Each pass follows the one that handles the logs themselves.
"""

from typing import NamedTuple

from lattice.kernels.cpu import dual, memory
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.frames import is_used, raw_scores
from lattice.kernels.cpu.indices import Index
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.memory import read
from lattice.kernels.cpu.plan import Values
from lattice.kernels.cpu.rows import lay_out

LANES = SPAN = 8


class Tangents(NamedTuple):
    """The derivatives of the `Job`'s arrays of the same names."""

    scores: Array
    start: Array
    final: Array
    total: Array
    edge: Array


@inline
def direct(values: Values, at: int, change: object) -> None:
    dual.store(values, at, dual.directed(dual.load(values, at), change))


@kernel
def direct_weights(changes: Array, values: Values) -> None:
    """After `encode`."""
    for at in range(0, len(changes), LANES):
        direct(values, at, memory.load_part(changes, at, min(LANES, len(changes) - at), 0.0, LANES))


@inline
def direct_row(
    changes: Array,
    members: Array,
    state: Array,
    base: int,
    blocks: int,
    raw: Array,
    rows: Values,
    row: int,
) -> None:
    """After `load_logs`."""
    lay_out(changes, members, state, base, blocks, raw)
    for at in range(0, blocks * LANES, LANES):
        direct(rows, row + at, memory.load(raw, at, LANES))


@inline
def direct_frame(
    changes: Array,
    frames: Array,
    ahead: int,
    columns: Index,
    graph: int,
    users: Array,
    low: int,
    high: int,
    table: Values,
) -> None:
    """After `read_frame`."""
    for block in range(len(users)):
        if is_used(users, block, low, high):
            change = raw_scores(changes, frames, columns, graph * len(users) + block, ahead)
            direct(table, (block + 1) * LANES, change)


@inline
def store_derivatives(
    rows: Values, row: int, low: int, high: int, state: Array, base: int, member: int, out: Array
) -> None:
    """After `store_logs`."""
    for block in range(low, high):
        value = dual.load(rows, row + block * LANES)
        for place in range(SPAN):
            number = read(state, (base + block) * SPAN + place)
            if number >= 0:
                out[number] = dual.derivative(value, member + place)
