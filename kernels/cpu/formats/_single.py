"""Storage and lanes for values that are a single vector, kept in a single array."""

from typing import Any

from lattice.kernels.cpu import simd
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd import memory

LANES = 8


@inline
def load(values: Any, at: int) -> Any:
    """Return the numbers from `at` on."""
    return memory.load(values[0], at, LANES)


@inline
def broadcast(values: Any, at: int) -> Any:
    """Return the number at `at`, in every lane."""
    return simd.splat(memory.read(values[0], at), LANES)


@inline
def gather(values: Any, base: int, index: Any, at: int) -> Any:
    """Return the numbers at `base + index[at : at + LANES]`."""
    return memory.gather(values[0], base, index, at, LANES, 1)


@inline
def store(values: Any, at: int, value: Any) -> None:
    memory.store(values[0], at, value)


@inline
def shifted_up(lower: Any, upper: Any) -> Any:
    """Return `upper` moved up by one lane and by two, with lanes from `lower` moving in."""
    return simd.slide(lower, upper, -1), simd.slide(lower, upper, -2)


@inline
def shifted_down(lower: Any, upper: Any) -> Any:
    """Return `lower` moved down by one lane and by two, with lanes from `upper` moving in."""
    return simd.slide(lower, upper, 1), simd.slide(lower, upper, 2)


@inline
def select(mask: Any, a: Any, b: Any) -> Any:
    """Return `a` in the lanes of `mask`, and `b` in the rest."""
    return simd.select(mask, a, b)
