"""The likeliest classes in a model's logits, for a search that is not this one."""

import math

import numpy as np

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import Launcher, inline, kernel
from lattice.kernels.cpu.picks.softmax import LANES, largest, mass_below
from lattice.kernels.cpu.simd import memory
from lattice.kernels.interface.search import BestClasses


def best_classes(logits: Array, classes: int, apart: int, most: int, reach: float) -> BestClasses:
    """The interface's `Searcher.best_classes`."""
    (size, width), most = logits.shape, min(most, classes)
    found = BestClasses(
        first=np.zeros(size + 1, np.int64),
        columns=np.empty(size * most, np.int64),
        scores=np.empty(size * most),
        others=np.empty((size, 1 + width - classes)),
    )
    _launcher[logits.dtype](logits.ravel(), classes, apart, most, float(reach), found)
    count = found.first[-1]
    return BestClasses(found.first, found.columns[:count], found.scores[:count], found.others)


@kernel
def _best_classes(
    logits: Array, classes: int, apart: int, most: int, reach: float, found: BestClasses
) -> None:
    extra = found.others.shape[1] - 1
    for row in range(len(found.others)):
        begin, first = row * (classes + extra), found.first[row]
        top, log_mass = _normaliser(logits, begin, classes)
        end = _select(logits, begin, classes, apart, top - reach, found, first, first + most)
        for at in range(first, end):
            found.scores[at] = found.scores[at] - top - log_mass
        found.first[row + 1] = end
        found.others[row, 0] = np.float64(logits[begin + apart]) - top - log_mass
        top, log_mass = _normaliser(logits, begin + classes, extra)
        if extra and math.isnan(log_mass):
            found.others[row, 0] = math.nan
        for at in range(extra):
            found.others[row, 1 + at] = np.float64(logits[begin + classes + at]) - top - log_mass


@inline
def _normaliser(logits: Array, begin: int, count: int) -> tuple[float, float]:
    """Return the largest logit, and the log of the sum of exponentials relative to it, or NaN."""
    top = largest(logits, begin, count)
    mass = mass_below(logits, begin, count, top, count)
    return np.float64(top), math.log(mass) if math.isfinite(top) else math.nan


@inline
def _select(
    logits: Array,
    begin: int,
    classes: int,
    apart: int,
    floor: float,
    found: BestClasses,
    first: int,
    last: int,
) -> int:
    """Sort the best logits of `floor` or more into `found`, from `first` on. Return their end."""
    end = first
    for block in range(0, classes, LANES):
        count = min(classes - block, LANES)
        if (
            simd.largest_lane(memory.load_part(logits, begin + block, count, -math.inf, LANES))
            < floor
        ):
            continue
        for column in range(block, block + count):
            value = np.float64(logits[begin + column])
            if value < floor or value == -math.inf or column == apart:
                continue
            if end == last and not value > found.scores[end - 1]:
                continue
            end = min(end + 1, last)
            at = end - 1
            while at > first and value > found.scores[at - 1]:
                found.scores[at], found.columns[at] = found.scores[at - 1], found.columns[at - 1]
                at -= 1
            found.scores[at], found.columns[at] = value, column
            floor = found.scores[end - 1] if end == last else floor
    return end


_launcher = Launcher(_best_classes)
