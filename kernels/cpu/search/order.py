"""Hashing, searching, sorting and selecting, without allocating."""

from typing import Any

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline


@inline
def mix(bits: Any, more: Any) -> Any:
    """Return a hash of `bits`, which are one, and `more`."""
    bits = (np.uint64(bits) ^ np.uint64(more)) * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ (bits >> np.uint64(29))


@inline
def first_at_least(keys: Array, begin: int, end: int, key: int) -> int:
    """Return the first place from `begin` to `end` whose key is `key` or more. The keys rise."""
    guess = begin + key  # Right at once if the keys count from 0, as a dense state's do.
    if begin < guess < end and keys[np.uint64(guess - 1)] < key <= keys[np.uint64(guess)]:
        return guess
    size = end - begin
    while size > 1:  # The comparison is a mask, as a branch on it would be mispredicted.
        half = size >> 1
        begin += half & ((keys[np.uint64(begin + half - 1)] - key) >> 63)
        size -= half
    return begin + (size > 0 and keys[np.uint64(begin)] < key)


@inline
def list_columns(frame: Array, low: float, high: float, columns: Array, count: int) -> int:
    """Add those that score from `low` to below `high` to `columns[:count]`, best first."""
    begin = count
    for column in range(len(frame)):
        if low <= frame[column] < high:
            columns[count] = column
            count += 1
    gap = count - begin
    while gap > 1:  # Shell's sort, which is quick for the usual few and bearable for thousands.
        gap = max(gap * 5 // 11, 1)
        for at in range(begin + gap, count):
            moved, place = columns[at], at
            while place - gap >= begin and frame[columns[place - gap]] < frame[moved]:
                columns[place] = columns[place - gap]
                place -= gap
            columns[place] = moved
    return count


@inline
def select(values: Array, count: int, rank: int) -> float:
    """Return the value that `rank` of `values[:count]` come before, in falling order."""
    low, high = 0, count - 1
    while low < high:
        pivot, left, right = values[(low + high) >> 1], low, high
        while left <= right:
            while values[left] > pivot:
                left += 1
            while values[right] < pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        if rank > right:
            low = left
        if rank < left:
            high = right
    found: float = values[rank]
    return found


@inline
def push(heap: Array, size: int, keys: Array, item: int) -> None:
    """Add `item` to `heap[:size]`, whose top is the item with the lowest key."""
    while size and keys[heap[(size - 1) >> 1]] > keys[item]:
        heap[size] = heap[(size - 1) >> 1]
        size = (size - 1) >> 1
    heap[size] = item


@inline
def pop(heap: Array, size: int, keys: Array) -> int:
    """Remove the top of `heap[:size]`, and return it."""
    top: int = heap[0]
    last, place = heap[size - 1], 0
    while 2 * place + 2 < size:
        child = 2 * place + 1
        if child + 2 < size and keys[heap[child + 1]] < keys[heap[child]]:
            child += 1
        if keys[heap[child]] >= keys[last]:
            break
        heap[place], place = heap[child], child
    heap[place] = last
    return top
