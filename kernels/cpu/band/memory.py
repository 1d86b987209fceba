"""The memory that one thread sweeps its sequences in."""

from typing import NamedTuple

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline

LANES = 8

EPOCH = 8
"""For this many steps, a block of states keeps its exponent."""


class Shape(NamedTuple):
    steps: int  # T
    states: int  # S
    slots: int  # K
    margin: int  # see `Memory`
    classes: int  # C
    width: int  # a bound on W


class Memory(NamedTuple):
    """A *line* has a value for each state, and a margin on both sides.

    A *table* holds a frame's scores, for the W columns that the graph uses. A *site* is what has a
    label: a state, or else an arc.
    """

    margin: int  # in whole blocks, the furthest that an arc falls plus the furthest that one rises
    line: int  # the size of one, with its margins
    ends: Array  # two lines: the start and the final weights, as probabilities
    weights: Array  # a line for each slot, likewise
    scaled: Array  # the same, in the units of the present epoch
    exponent: Array  # a line: each state's in the present epoch
    flows: Array  # [2, K] lines: beta times each slot's arc, at this step and at the one before
    exponents: Array  # [epochs + 1, blocks]
    rows: Array  # the windows of alpha, one after another
    tables: Array  # [T, W]
    sums: Array  # [EPOCH, W] posteriors
    tops: Array  # [EPOCH] the largest log in each table
    ceilings: Array  # [W] `-inf` for a place that no site reads, and else `inf`
    # The rest are integers.
    begins: Array  # [T + 1] where each step's state 0 would lie among the rows
    place: Array  # [C] each column's place in the table
    used: Array  # [W] the columns in rising order
    spaced: Array  # [W] where those lie within a frame
    spans: Array  # [blocks of the table] likewise its first, if the rest follow it, or else -1
    users: Array  # [blocks of the table, 2] the range of blocks of states that read each
    listed: Array  # [blocks of the table] where those begin that an epoch reads
    sites: Array  # [blocks, K or 1, LANES] each site's place in the table
    runs: Array  # [blocks, K or 1] as `Index.run`


@inline
def part_sizes(shape: Shape) -> tuple[int, ...]:
    """Return the size of each array in `Memory`, in whole vectors."""
    steps, states, slots, margin, classes, width = shape
    states, steps, width = (states + 7) & -8, (steps + 8) & -8, (width + 15) & -8
    line, sites = states + 2 * margin, states * slots
    lines = 2 * line, slots * line, slots * line, line, 2 * slots * line
    exponents = ((steps // EPOCH + 1) * (states >> 3) + 7) & -8
    by_step = exponents, (steps + 1) * line, steps * width, EPOCH * width, EPOCH, width, steps
    return lines + by_step + ((classes + 7) & -8, width, width, width, width, width, sites, sites)


@inline
def carved(shape: Shape, reals: Array, integers: Array) -> Memory:
    """Divide memory of the size `sum(part_sizes(shape))`, which is given as both types."""
    sizes = part_sizes(shape)
    return Memory(
        margin=shape.margin,
        line=sizes[3],
        ends=reals[_part(sizes, 0)],
        weights=reals[_part(sizes, 1)],
        scaled=reals[_part(sizes, 2)],
        exponent=reals[_part(sizes, 3)],
        flows=reals[_part(sizes, 4)],
        exponents=reals[_part(sizes, 5)],
        rows=reals[_part(sizes, 6)],
        tables=reals[_part(sizes, 7)],
        sums=reals[_part(sizes, 8)],
        tops=reals[_part(sizes, 9)],
        ceilings=reals[_part(sizes, 10)],
        begins=integers[_part(sizes, 11)],
        place=integers[_part(sizes, 12)][: shape.classes],
        used=integers[_part(sizes, 13)],
        spaced=integers[_part(sizes, 14)],
        spans=integers[_part(sizes, 15)],
        users=integers[_part(sizes, 16)],
        listed=integers[_part(sizes, 17)],
        sites=integers[_part(sizes, 18)],
        runs=integers[_part(sizes, 19)],
    )


@inline
def _part(sizes: tuple[int, ...], number: int) -> slice:
    begin = 0
    for earlier in range(number):
        begin += sizes[earlier]
    return slice(begin, begin + sizes[number])
