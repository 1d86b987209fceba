"""One sequence's band, laid out for vectors."""

import math
from typing import NamedTuple

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.band.memory import LANES, Memory
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.picks.softmax import largest
from lattice.kernels.cpu.plan.indices import EVEN_ALIKE
from lattice.kernels.cpu.simd.memory import read, write
from lattice.kernels.cpu.sweep.window import Bounds

_WIDEST_SPREAD = 64.0
"""How far a finite weight may lie below the largest of its kind. A wider spread fails."""


class Bands(NamedTuple):
    """The tensors of G graphs. The first size of any of them may be 1 instead."""

    num_states: Array  # [G]
    start: Array  # [G, S] logs
    final: Array  # [G, S] logs
    label: Array  # [G, S, K or 1]
    weight: Array  # [G, S, K] logs
    offsets: Array  # [K] rising


@inline
def _as_probabilities(
    logs: Array, begin: int, stride: int, count: int, top: float, out: Array
) -> bool:
    """Write `count` of the `logs` over `top`. Returns whether all are in range."""
    is_tame, last, value = True, -math.inf, 0.0
    for at in range(count):
        log = read(logs, begin + at * stride)
        if log == -math.inf or log == top:
            write(out, at, log == top > -math.inf)
            continue
        if log != last:
            last, value = log, math.exp(log - top)
        is_tame &= log > top - _WIDEST_SPREAD
        write(out, at, value)
    return is_tame


@inline
def _read_end(logs: Array, sequence: int, size: int, out: Array) -> tuple[float, int, int]:
    """Write start or final weights. Returns the log that they lack, or NaN, and their range."""
    low, high, own = 0, size, logs[sequence % len(logs)]
    while low < high and read(own, low) == -math.inf:
        low += 1
    while low < high and read(own, high - 1) == -math.inf:
        high -= 1
    top = largest(own, low, high - low)
    is_tame = _as_probabilities(own, low, 1, high - low, top, out[low:])
    return top if is_tame else math.nan, low, high


@inline
def read_weights(bands: Bands, sequence: int, steps: int, memory: Memory) -> tuple[Bounds, float]:
    """Fill the ends and the weights, none above 1. Returns the log that they lack, or NaN."""
    (_, states, slots), line, margin = bands.weight.shape, memory.line, memory.margin
    size = min(max(read(bands.num_states, sequence % len(bands.num_states)), 0), states)
    for at in range(2 * line):
        write(memory.ends, at, 0.0)
    for at in range(slots * line):
        write(memory.weights, at, 0.0)
    first, start_low, start_high = _read_end(bands.start, sequence, size, memory.ends[margin:])
    last, final_low, final_high = _read_end(
        bands.final, sequence, size, memory.ends[line + margin :]
    )
    own, is_tame = sequence % len(bands.weight) * states * slots, True
    top = largest(bands.weight, own, size * slots)
    for k in range(slots):
        low, high = max(read(bands.offsets, k), 0), size + min(read(bands.offsets, k), 0)
        out = memory.weights[k * line + margin + low :]
        is_tame &= _as_probabilities(
            bands.weight, own + low * slots + k, slots, high - low, top, out
        )
    least, most = min(read(bands.offsets, 0), 0), max(read(bands.offsets, slots - 1), 0)
    bounds = Bounds(size, steps, start_low, start_high, final_low, final_high, least, most, -1)
    return bounds, first + last + steps * top if is_tame else math.nan


@inline
def read_labels(
    bands: Bands, sequence: int, size: int, class_stride: int, most: int, memory: Memory
) -> int:
    """Fill the columns and the sites, and return W. If `most` allows, the table has all columns."""
    (_, states, labels), slots = bands.label.shape, len(bands.offsets)
    place, sites, users, used = memory.place, memory.sites, memory.users, memory.used
    own, vectors = sequence % len(bands.label) * states, -(-size // LANES) * labels
    for column in range(len(place)):
        write(place, column, 0)
    for at in range(vectors * LANES):
        write(sites, at, -1)
    for state in range(size):
        for k in range(slots):
            arc, site = k * memory.line + memory.margin + state, min(k, labels - 1)
            column = read(bands.label, (own + state) * labels + site)
            if column < 0 or column >= len(place):
                write(memory.weights, arc, 0.0)
            elif read(memory.weights, arc) > 0:
                write(place, column, 1)
                write(sites, ((state >> 3) * labels + site) * LANES + (state & 7), column)
    width = 0
    for column in range(len(place)):
        if read(place, column) or most == len(place):
            if width == most:
                return -1
            write(memory.ceilings, width, math.inf if read(place, column) else -math.inf)
            write(place, column, width)
            write(used, width, column)
            width += 1
    for at in range(width, width + LANES):
        write(used, at, 0)
        write(memory.ceilings, at, -math.inf)
    for at in range(width + LANES):
        write(memory.spaced, at, read(used, at) * class_stride)
    for at in range(0, width + 1, LANES):
        is_run = class_stride == 1 and read(used, at + LANES - 1) == read(used, at) + LANES - 1
        write(memory.spans, at >> 3, read(used, at) if is_run else -1)
        write(users, at >> 2, 0)
        write(users, (at >> 2) + 1, 0)
    for vector in range(vectors):
        write(memory.runs, vector, _place_sites(sites[vector * LANES :], place, width))
        for lane in range(LANES):
            pair, block = 2 * (read(sites, vector * LANES + lane) >> 3), vector // labels
            write(users, pair, read(users, pair) if read(users, pair + 1) else block)
            write(users, pair + 1, block + 1)
    return width


@inline
def _place_sites(sites: Array, place: Array, width: int) -> int:
    """Turn a vector's columns into places, and return its run. An empty site may read any place."""
    begin = even = some = -1
    is_run = is_alike = True
    for lane in range(LANES):
        if read(sites, lane) >= 0:
            own = read(place, read(sites, lane))
            write(sites, lane, own)
            is_run &= some < 0 or own - lane == begin
            begin, some = own - lane, own
            if lane & 1 == 0:
                is_alike, even = is_alike and (even < 0 or own == even), own
    is_run &= 0 <= begin <= width - LANES
    for lane in range(LANES):
        if read(sites, lane) < 0:
            write(sites, lane, begin + lane if is_run else even if even >= 0 else max(some, 0))
    return begin if is_run else EVEN_ALIKE if is_alike else -1
