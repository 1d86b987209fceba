"""A graph as plain NumPy arrays: what the algorithms on the host work with."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]

EPSILON = -1
LARGEST_INDEX = 2**31 - 2
"""States and labels are stored as 32-bit integers."""
_FEW = 256
"""No way to sort this many numbers is worth looking for."""


class Arcs(NamedTuple):
    """A arcs over S states."""

    src: IntArray  # [A]
    dst: IntArray  # [A]
    label: IntArray  # [A]
    weight: FloatArray  # [A]
    start: FloatArray  # [S]
    final: FloatArray  # [S]

    def select(self, which: NDArray[Any]) -> "Arcs":
        """Keep all states, and the arcs that the mask or index `which` picks."""
        return self._replace(
            src=self.src[which],
            dst=self.dst[which],
            label=self.label[which],
            weight=self.weight[which],
        )


class ArcList(NamedTuple):
    """The arc in each of the N slots of G compiled graphs."""

    src: torch.Tensor  # [G, N] int64
    dst: torch.Tensor  # [G, N] int64
    label: torch.Tensor  # [G, N] int64
    weight: torch.Tensor  # [G, N] float64


def side_by_side(parts: Sequence[Arcs]) -> Arcs:
    """Return one or more graphs as one, in which each one's states follow those before it."""
    if len(parts) == 1:
        return parts[0]
    sizes = [len(part.start) for part in parts]
    whole = Arcs(*map(np.concatenate, zip(*parts, strict=True)))
    shift = np.repeat(np.cumsum(sizes) - sizes, [len(part.src) for part in parts])
    return whole._replace(src=whole.src + shift, dst=whole.dst + shift)


def stack(vectors: Sequence[NDArray[Any]], padding: float) -> torch.Tensor:
    """Return vectors of different lengths as one padded matrix, at least one column wide."""
    width = max(1, *map(len, vectors)) if vectors else 1
    result = np.full((len(vectors), width), padding, dtype=vectors[0].dtype if vectors else None)
    for at, vector in enumerate(vectors):
        result[at, : len(vector)] = vector
    return torch.from_numpy(result)


def log_sum_by(group: IntArray, weight: FloatArray, size: int) -> FloatArray:
    """Return [size]: the logsumexp of `weight` within each `group`, `-inf` for an empty one."""
    top = np.full(size, -np.inf)
    np.maximum.at(top, group, weight)
    top[top == -np.inf] = 0.0
    with np.errstate(divide="ignore"):
        total: FloatArray = top + np.log(np.bincount(group, np.exp(weight - top[group]), size))
    return total


def stable_order(numbers: IntArray) -> IntArray:
    """Return the indices that sort `numbers`, equal ones in the order in which they stand."""
    if len(numbers) > _FEW and numbers.min() >= 0 and numbers.max() < 2**16:
        return numbers.astype(np.uint16).argsort(kind="stable")  # That takes linear time.
    return numbers.argsort(kind="stable")


def inverse(order: IntArray) -> IntArray:
    """Return where each index stands in the permutation `order`."""
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    return place


def distinct(numbers: IntArray) -> IntArray:
    """Return `np.unique(numbers)`. That hashes them first, which takes several times as long."""
    ordered = np.sort(numbers)
    result: IntArray = ordered[_is_new(ordered)]
    return result


def numbered_values(numbers: IntArray) -> tuple[IntArray, IntArray]:
    """Return the `distinct` numbers, and each one's place among them: quickly, if nearly sorted."""
    order = stable_order(numbers)
    ordered = numbers[order]
    is_new, place = _is_new(ordered), np.empty_like(order)
    place[order] = is_new.cumsum() - 1
    return ordered[is_new], place


def _is_new(ordered: IntArray) -> NDArray[np.bool_]:
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return is_new


def rank_within(group: IntArray) -> IntArray:
    """Return, for each element, how many earlier ones are in the same `group`."""
    order = stable_order(group)
    ordered = group[order]
    rank = np.empty_like(order)
    rank[order] = np.arange(len(group)) - np.searchsorted(ordered, ordered)
    return rank


def ranges(begin: IntArray, count: IntArray) -> tuple[IntArray, IntArray]:
    """Return every (i, j) with begin[i] <= j < begin[i] + count[i], in order."""
    owner = np.arange(len(count)).repeat(count)
    return owner, np.arange(len(owner)) + (begin + count - count.cumsum())[owner]


def join(
    left: IntArray, right: IntArray, check: Callable[[int], None] | None = None
) -> tuple[IntArray, IntArray]:
    """Return every (i, j) with left[i] == right[j], sorted by i and then by j.

    `check` is given their number before they are made, and may raise.
    """
    order = stable_order(right)
    size = int(max(left.max(initial=0), right.max(initial=0))) + 1
    if size <= len(left) + len(right) and min(left.min(initial=0), right.min(initial=0)) == 0:
        counts = np.bincount(right, minlength=size)  # A table is quicker than searching.
        begin, count = (counts.cumsum() - counts)[left], counts[left]
    else:
        ordered = right[order]
        begin = np.searchsorted(ordered, left, side="left")
        count = np.searchsorted(ordered, left, side="right") - begin
    if check is not None:
        check(int(count.sum()))
    i, place = ranges(begin, count)
    return i, order[place]


def running_total(check: Callable[[int], None]) -> Callable[[int], None]:
    """Return a function that adds up the counts that it is given, and checks each sum."""
    total = 0

    def add(count: int) -> None:
        nonlocal total
        total += count
        check(total)

    return add


def links(src: IntArray, dst: IntArray, size: int) -> Any:
    """Return the arcs as a [size, size] matrix for `scipy.sparse.csgraph`."""
    ends = src.astype(np.int32), dst.astype(np.int32)
    return csr_array((np.ones(len(src)), ends), shape=(size, size))
