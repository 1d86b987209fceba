"""The backward sweep of `Log`, and the arcs' counts.

It carries posteriors rather than beta. They are at most 1, so what underflows does not matter, and
they need no scores. With `ratio[t] = posterior[t] / sums[t]` for the states after t steps:

    posterior[t - 1] = alpha[t - 1] * (matrix @ ratio[t])
    counts           = matrix * sum over t of outer(alpha[t - 1], ratio[t])

A state whose sum is not trusted has the ratio 0, and hands its posterior back in logs instead.
"""

import math

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.dense import counts, product
from lattice.kernels.cpu.dense.counts import BLOCK, count_block, pack_block
from lattice.kernels.cpu.dense.logs import TRUSTED, arrivals, sum_arrivals
from lattice.kernels.cpu.dense.product import Rows, multiply
from lattice.kernels.cpu.dense.task import (
    LANES,
    PANEL,
    REGISTER,
    Scratch,
    Shares,
    Task,
    own,
    row_of,
)
from lattice.kernels.cpu.jit import inline, specialise
from lattice.kernels.cpu.simd.exponential import exp_double
from lattice.kernels.cpu.simd.memory import load, read, store, write
from lattice.kernels.cpu.threads import is_stopped

_SINGLE = specialise([product, counts], "single", REGISTER=2 * REGISTER, PANEL=2 * PANEL)
_pack_single, _count_single = _SINGLE.pack_block, _SINGLE.count_block

_LARGEST_SINGLE = 2.0**64
"""With ratios below this, what float32 loses to underflow counts less than 2^-62."""

_NEGLIGIBLE = 2.0**-100
"""The largest posterior that may be dropped."""


@inline
def backward(task: Task, shares: Shares, scratch: Scratch, sequences: Array) -> None:
    """Sweep back over what `forward` left in `scratch`."""
    entered, width, running = task.weight.shape[2], scratch.width, 0
    for step in range(task.lengths[sequences[0]], -1, -1):
        if is_stopped(scratch.counter):
            return
        while running < len(sequences) and task.lengths[sequences[running]] == step:
            _begin(task, shares, scratch, running, sequences[running])
            running += 1
        for member in range(running):
            if math.isfinite(task.total[sequences[member]]):
                _take_step(task, shares, scratch, member, sequences[member], step)
        if step > 0:
            ratios = Rows(scratch.sums, step * width, scratch.kept * width)
            out = Rows(scratch.product, 0, width)
            multiply(ratios, 1, scratch.transposed, out, (running, entered, width), False)
    for member in range(len(sequences) if len(shares.counts) else 0):
        if math.isfinite(task.total[sequences[member]]):
            _count_arcs(task, shares, scratch, member, sequences[member])


@inline
def _begin(task: Task, shares: Shares, scratch: Scratch, member: int, sequence: int) -> None:
    states, total = task.weight.shape[1], task.total[sequence]
    for state in range(scratch.width):
        write(scratch.product, member * scratch.width + state, 0.0)
    for state in range(states if len(shares.counts) and math.isfinite(total) else 0):
        shares.counts[sequence, states + state] = read(
            scratch.extra, member * scratch.width + state
        )
    if math.isnan(total):
        for place in range(shares.counts.shape[1] if len(shares.counts) else 0):
            shares.counts[sequence, place] = math.nan
        _, steps, columns = shares.posteriors.shape
        for place in range(task.lengths[sequence] * columns):
            write(shares.posteriors, sequence * steps * columns + place, math.nan)


@inline
def _take_step(
    task: Task, shares: Shares, scratch: Scratch, member: int, sequence: int, step: int
) -> None:
    """Put a row's posteriors in `product`, report them, and replace its sums with the ratios."""
    states, mine = task.weight.shape[1], member * scratch.width
    at, untrusted = row_of(scratch, member, step) * scratch.width, simd.splat(0.0, LANES)
    for state in range(0, states, LANES):
        share = load(scratch.alpha, at + state, LANES) * load(scratch.product, mine + state, LANES)
        share = share + load(scratch.extra, mine + state, LANES)
        store(scratch.product, mine + state, share)
        store(scratch.extra, mine + state, simd.splat(0.0, LANES))
        sums = load(scratch.sums, at + state, LANES)
        # The sign marks the states that `_hand_back` must do.
        store(scratch.sums, at + state, simd.select(sums < TRUSTED, 0.0 - share, share / sums))
        untrusted = simd.larger(simd.select(sums < TRUSTED, share, 0.0), untrusted)
    if step == 0:
        _write_start(task, shares, scratch, mine, sequence)
        return
    _write_frame(task, shares, scratch, mine, sequence, step - 1)
    if simd.any_lane(untrusted > 0.0):
        _hand_back(task, shares, scratch, member, sequence, step)


@inline
def _hand_back(
    task: Task, shares: Shares, scratch: Scratch, member: int, sequence: int, step: int
) -> None:
    """Divide the marked states' posteriors among the arcs into them, and clear the marks."""
    (_, states, entered), graph = task.weight.shape, own(task.weight, sequence)
    at, mine = row_of(scratch, member, step) * scratch.width, member * scratch.width
    before = at - scratch.width  # The forward sweep has filled that row's logs.
    for dst in range(0, entered, LANES):
        ratio = load(scratch.sums, at + dst, LANES)
        store(scratch.sums, at + dst, simd.larger(ratio, 0.0))
        wanted = ratio < -_NEGLIGIBLE
        if not simd.any_lane(wanted):
            continue
        top, mass = sum_arrivals(task, scratch, graph, before, dst, wanted)
        for src in range(states):
            logs = arrivals(task, scratch, graph, before, src, dst) - top
            taken = simd.select(wanted, exp_double(logs) * ((0.0 - ratio) / mass), 0.0)
            write(
                scratch.extra,
                mine + src,
                read(scratch.extra, mine + src) + simd.sum_of_lanes(taken),
            )
            for lane in range(min(LANES, entered - dst) if len(shares.counts) else 0):
                shares.counts[sequence, 2 * states + src * entered + dst + lane] += simd.lane(
                    taken, lane
                )


@inline
def _write_frame(
    task: Task, shares: Shares, scratch: Scratch, mine: int, sequence: int, frame: int
) -> None:
    """Write the posteriors at `mine` in `product`, added up by column."""
    (_, steps, columns), entered = shares.posteriors.shape, task.weight.shape[2]
    begin = (sequence * steps + frame) * columns
    if task.is_direct:
        whole = entered - entered % LANES
        for state in range(0, whole, LANES):
            share = simd.smaller(load(scratch.product, mine + state, LANES), 1.0)
            store(shares.posteriors, begin + state, simd.convert(share, shares.posteriors.dtype))
        for state in range(whole, entered):
            simd.keep_rolled()
            write(shares.posteriors, begin + state, min(read(scratch.product, mine + state), 1.0))
        return
    for column in range(columns):
        write(scratch.frame, column, 0.0)
    for state in range(entered):
        column = shares.place[own(shares.place, sequence), state]
        if column >= 0:
            scratch.frame[column] += read(scratch.product, mine + state)
    for column in range(columns):
        write(shares.posteriors, begin + column, min(read(scratch.frame, column), 1.0))


@inline
def _write_start(task: Task, shares: Shares, scratch: Scratch, mine: int, sequence: int) -> None:
    """Write what follows from the posteriors before the first step: their counts, and beta."""
    for state in range(task.weight.shape[1]):
        share = read(scratch.product, mine + state)
        if len(shares.counts):
            shares.counts[sequence, state] = share
        if len(shares.beta) and share > 0:
            rest = task.total[sequence] - task.start[own(task.start, sequence), state]
            shares.beta[sequence, state] = math.log(share) + rest


@inline
def _count_arcs(task: Task, shares: Shares, scratch: Scratch, member: int, sequence: int) -> None:
    at = sequence * shares.counts.shape[1] + 2 * task.weight.shape[1]
    for step in range(0, task.lengths[sequence], BLOCK):
        row, depth = row_of(scratch, member, step), min(task.lengths[sequence] - step, BLOCK)
        block = scratch.single_block
        if not task.precise and _pack_single(task, scratch, block, row, depth) < _LARGEST_SINGLE:
            _count_single(task, scratch, block, depth, shares.counts, at)
        else:
            pack_block(task, scratch, scratch.block, row, depth)
            count_block(task, scratch, scratch.block, depth, shares.counts, at)
