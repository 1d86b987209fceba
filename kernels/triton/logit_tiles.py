"""Walking rows of logits in tiles, as wide as their alignment allows.

A tile is [ROWS, WIDTH]. Triton deals it out to a warp's lanes along a row first, so with a small
`WIDTH` the rows share a warp, and each thread works on one row alone. It takes `PARTS` neighbouring
tiles at once, so that it has several loads under way.
"""

import functools
import math
from typing import Any

import torch

import triton.language as tl
from lattice.kernels.triton.jit import INFINITY, INTERPRETED, Arguments, helper, size_class

_WIDEST_ACCESS = 16
"""In bytes."""

_SCALAR_TILES = {8: (32, 128), 32: (16, 128), 128: (4, 32), 512: (2, 32)}
"""A tile's rows and threads, by its width. With one warp, a reduction needs no barrier."""

_LOG2_E = tl.constexpr(math.log2(math.e))
_IS_INTERPRETED = tl.constexpr(INTERPRETED)


def tiling_for(*tensors: torch.Tensor) -> Arguments:
    """Return a kernel's threads and constants, for tensors whose last axis has the classes.

    The first tensor is read most. `VECTOR` is the classes in one load or store, or 0 if a row's
    classes are not side by side. The result is shared, and must not be changed.
    """
    classes, is_dense = tensors[0].shape[-1], True
    vector = math.gcd(_WIDEST_ACCESS // tensors[0].itemsize, classes) if classes > 128 else 1
    for each in tensors:
        strides = each.stride()
        is_dense &= strides[-1] == 1
        if vector > 1:
            vector = math.gcd(vector, each.data_ptr() // each.itemsize, *strides[:-1])
    return _tiling(classes, vector if is_dense else 0)


@functools.lru_cache(256)
def _tiling(classes: int, vector: int) -> Arguments:
    if vector >= 4:
        return {
            "threads": 32,
            "PARTS": 32 // vector,
            "ROWS": 4,
            "WIDTH": 8 * vector,
            "VECTOR": vector,
        }
    width = size_class(classes, tuple(_SCALAR_TILES))
    rows, threads = _SCALAR_TILES[width]
    return {"threads": threads, "PARTS": 1, "ROWS": rows, "WIDTH": width, "VECTOR": min(vector, 1)}


@helper
def own_frames(steps: tl.tensor, ROWS: tl.constexpr) -> Any:
    """Return this program's sequence and its `ROWS` steps, in a kernel whose rows are frames."""
    # The grid fits 32 bits, so the division can use 32 bits too.
    program, tiles = tl.program_id(0), ((steps + ROWS - 1) // ROWS).to(tl.int32)
    first = (program % tiles).to(tl.int64) * ROWS
    return (program // tiles).to(tl.int64), first + tl.arange(0, ROWS)


@helper
def tiles_at(
    rows: tl.tensor,  # [ROWS]: the address of each row's first class
    class_stride: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,  # [ROWS]
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Any:
    """Return the addresses of each tile from class `begin` on, and which lie before `count`."""
    BYTES: tl.constexpr = rows.dtype.element_ty.primitive_bitwidth // 8
    stride = 1 if VECTOR else class_stride
    first = (rows + begin * stride)[:, None]
    left = tl.minimum(tl.maximum(count - begin, 0), PARTS * WIDTH).to(tl.int32)
    if VECTOR > 1:
        left = tl.multiple_of(left, VECTOR)
    places, masks = (), ()  # type: Any, Any
    for part in tl.static_range(PARTS):
        column = tl.arange(part * WIDTH, part * WIDTH + WIDTH)[None, :]
        place = first + column * stride
        places += (tl.multiple_of(place, (BYTES, VECTOR * BYTES)) if VECTOR > 1 else place,)
        masks += (column < left[:, None],)
    return places, masks


@helper
def load_tiles(places: tl.tuple, masks: tl.tuple) -> Any:
    tiles = ()  # type: Any
    for part in tl.static_range(len(places)):
        tiles += (load_logits(places[part], masks[part]),)
    return tiles


@helper
def without(tiles: tl.tuple, begin: tl.tensor, apart: tl.tuple) -> Any:
    """Return the tiles from class `begin` on, with `-inf` for the range of classes `apart`."""
    WIDTH: tl.constexpr = tiles[0].shape[1]
    masked = ()  # type: Any
    for part in tl.static_range(len(tiles)):
        column = begin + tl.arange(part * WIDTH, part * WIDTH + WIDTH)[None, :]
        masked += (tl.where(is_among(column, apart), -INFINITY, tiles[part]),)
    return masked


@helper
def is_among(column: tl.tensor, classes: tl.tuple) -> Any:
    return (column >= classes[0]) & (column < classes[1])


@helper
def load_logits(logits: tl.tensor, mask: tl.tensor) -> Any:
    """Read logits, and widen half types to float32."""
    x = tl.load(logits, mask, other=-INFINITY)
    return x if x.dtype == tl.float64 else x.to(tl.float32)


@helper
def exponential(x: tl.tensor) -> Any:
    """Return `exp(x)`. In float32, `tl.exp` would spend most of its work on denormal results."""
    return tl.exp(x) if x.dtype == tl.float64 else tl.exp2(x * _LOG2_E)


@helper
def store_rounded(out: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Store `value`, rounded to the type of `out`."""
    if _IS_INTERPRETED and out.dtype.element_ty == tl.bfloat16:  # The interpreter truncates.
        bits = value.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
        narrow = tl.where(tl.abs(value) <= INFINITY, rounded, 0x7FC0).to(tl.bfloat16, bitcast=True)
    else:
        narrow = value.to(out.dtype.element_ty)
    tl.store(out, narrow, mask)


@helper
def normaliser(
    rows: tl.tensor,  # [ROWS]: the address of each row's first logit
    class_stride: tl.tensor,
    classes: tl.tensor,
    is_real: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    apart: tl.tuple,  # the range of classes to leave out, or nothing
) -> Any:
    """Return each row's maximum, and the sum of its exponentials relative to that, in one pass.

    Terms equal to the maximum are counted apart, or a confident row would lose its small terms.
    """
    kind: tl.constexpr = tl.float64 if rows.dtype.element_ty == tl.float64 else tl.float32
    top = tl.full(rows.shape, -INFINITY, kind)
    ties, rest = tl.zeros(rows.shape, kind), tl.zeros(rows.shape, kind)
    begin, count = classes * 0, tl.where(is_real, classes, 0)
    while begin < classes:
        x = load_tiles(*tiles_at(rows, class_stride, begin, count, PARTS, WIDTH, VECTOR))
        if len(apart) > 0:
            x = without(x, begin, apart)
        largest = x[0]
        for part in tl.static_range(1, PARTS):
            largest = tl.maximum(largest, x[part])
        higher = tl.maximum(top, tl.max(largest, 1))
        base = tl.where(higher > -INFINITY, higher, 0)
        rest = tl.where(higher > top, (rest + ties) * exponential(top - base), rest)
        ties = tl.where(higher > top, 0, ties)
        more_ties, more = _terms(x[0], base)
        for part in tl.static_range(1, PARTS):
            tie, term = _terms(x[part], base)
            more_ties, more = more_ties + tie, more + term
        ties, rest = ties + tl.sum(more_ties, 1), rest + tl.sum(more, 1)
        top = higher
        begin += PARTS * WIDTH
    # A maximum may drop a NaN, depending on the target, but the sum always keeps it.
    mass = tl.where(
        (rest < INFINITY) & (top < INFINITY),
        ties.to(tl.float64) + rest.to(tl.float64),
        float("nan"),
    )
    # A row that is all -inf gets (0, 1), so that its log-softmax is -inf and not NaN.
    return tl.where(top > -INFINITY, top, 0).to(tl.float64), tl.where(mass == 0, 1, mass)


@helper
def _terms(x: tl.tensor, base: tl.tensor) -> Any:
    """Return 1 for each logit that equals its row's `base`, and the others' exponentials."""
    is_tie = x == base[:, None]
    return is_tie.to(x.dtype), tl.where(is_tie, 0, exponential(x - base[:, None]))
