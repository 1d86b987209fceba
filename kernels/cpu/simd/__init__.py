"""Explicit SIMD vectors for Numba.

`vector.py` defines the type and its operators, and `operations.py` the functions of lanes that are
listed here. `memory.py` loads and stores vectors, and `exponential.py` has their exp and log.
"""

from lattice.kernels.cpu.simd.operations import (
    NO_DENORMALS,
    any_lane,
    convert,
    either,
    keep_rolled,
    lane,
    larger,
    largest_lane,
    multiply_add,
    nearest,
    reinterpret,
    select,
    set_float_mode,
    slide,
    smaller,
    splat,
    sum_of_lanes,
    transposed,
    unzip,
    zip_lanes,
)

__all__ = [
    "NO_DENORMALS",
    "any_lane",
    "convert",
    "either",
    "keep_rolled",
    "lane",
    "larger",
    "largest_lane",
    "multiply_add",
    "nearest",
    "reinterpret",
    "select",
    "set_float_mode",
    "slide",
    "smaller",
    "splat",
    "sum_of_lanes",
    "transposed",
    "unzip",
    "zip_lanes",
]
