"""The fused log-softmax-and-pick, and its gradient. A program takes a few rows of one frame."""

import math
from typing import Any

import torch

import triton
import triton.language as tl
from lattice.kernels.interface import TOP_LOGIT, Pick
from lattice.kernels.triton.jit import helper, kernel, launch, size_class
from lattice.kernels.triton.numbers import INFINITY

_TOP_LOGIT = tl.constexpr(TOP_LOGIT)
_SHAPES = {8: (32, 128), 32: (16, 128), 128: (4, 32), 512: (2, 32)}
"""A tile's rows and threads, by its classes. With one warp, a reduction needs no barrier."""


def pick(logits: torch.Tensor, job: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    """See `Backend.pick`."""
    picked = logits.new_full(job.picked_shape(logits), -math.inf, dtype=torch.float64)
    normalisers = picked.new_empty(*logits.shape[:3], 2)
    _launch(pick_rows, logits, job, picked, normalisers)
    return picked, normalisers


def unpick(
    logits: torch.Tensor,
    job: Pick,
    normalisers: torch.Tensor,
    gradient: torch.Tensor,
    limit: torch.Tensor,
) -> torch.Tensor:
    """See `Backend.unpick`."""
    result = logits.new_empty(logits.shape)
    _launch(
        unpick_rows, logits, job, gradient.contiguous(), normalisers, limit.contiguous(), result
    )
    return result


def _launch(function: Any, logits: torch.Tensor, job: Pick, *tensors: torch.Tensor) -> None:
    size, steps, width, classes = logits.shape
    block = size_class(classes, tuple(_SHAPES))
    rows, threads = _SHAPES[block]
    if function is unpick_rows:  # It holds the addresses of two tiles in its registers.
        rows //= 2
    launch(
        function, size * steps * triton.cdiv(width, rows), threads,
        logits, *logits.stride(), job.columns.contiguous(), job.lengths.contiguous(),
        job.last_positions.contiguous(), steps, width, classes, int(job.skew), *tensors,
        K=job.columns.shape[2], ROWS=rows, BLOCK=block, NORMALISE=job.normalise,
        DENSE=logits.stride(3) == 1,
    )  # fmt: skip


@helper
def _locate(
    lengths: tl.tensor,
    last_rows: tl.tensor,
    steps: tl.tensor,
    width: tl.tensor,
    skew: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
) -> Any:
    """Return this program's b, t and u, which of its rows are real, and where their picks lie."""
    program, tiles = tl.program_id(0), ((width + ROWS - 1) // ROWS).to(tl.int32)
    frame, frames = program // tiles, steps.to(tl.int32)  # The grid fits 32 bits, so these do.
    member, step = (frame // frames).to(tl.int64), (frame % frames).to(tl.int64)
    u = (program % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    last = tl.minimum(tl.load(last_rows + member), width - 1)
    is_real = u <= tl.where(step < tl.load(lengths + member), last, -1)
    first_pick = (member * (steps + (width - 1) * skew) + step + u * skew) * (K * width) + u
    return member, step, u, is_real, first_pick


@helper
def _load(logits: tl.tensor, mask: tl.tensor) -> Any:
    """Half types are widened at once."""
    x = tl.load(logits, mask, other=-INFINITY)
    return x if x.dtype == tl.float64 else x.to(tl.float32)


@helper
def _load_tile(
    rows: tl.tensor,
    class_stride: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    DENSE: tl.constexpr,
) -> Any:
    """Return `BLOCK` classes of each row, from `begin` on, and `-inf` past the row's `count`."""
    column, stride = tl.arange(0, BLOCK)[None, :], 1 if DENSE else class_stride
    left = tl.minimum(tl.maximum(count - begin, 0), BLOCK).to(tl.int32)
    return _load((rows + begin * stride)[:, None] + column * stride, column < left[:, None])


@kernel
def pick_rows(
    logits: tl.tensor,
    batch_stride: tl.int64,
    step_stride: tl.int64,
    row_stride: tl.int64,
    class_stride: tl.int64,
    columns: tl.tensor,
    lengths: tl.tensor,
    last_rows: tl.tensor,
    steps: tl.int64,
    width: tl.int64,
    classes: tl.int64,
    skew: tl.int64,
    picked: tl.tensor,
    normalisers: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMALISE: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    member, step, u, is_real, first_pick = _locate(lengths, last_rows, steps, width, skew, K, ROWS)
    rows = logits + member * batch_stride + step * step_stride + u * row_stride
    top, mass = tl.zeros((ROWS,), tl.float64), tl.full((ROWS,), 1, tl.float64)
    if NORMALISE:
        top, mass = _normaliser(rows, class_stride, classes, is_real, ROWS, BLOCK, DENSE)
    own = normalisers + 2 * ((member * steps + step) * width + u)
    tl.store(own, top, u < width)
    tl.store(own + 1, mass, u < width)
    log_mass = tl.log(mass)
    for k in tl.static_range(K):
        column = tl.load(columns + (member * width + u) * K + k, is_real, other=-1)
        is_column = (column >= 0) & (column < classes)
        logit = _load(rows + column * class_stride, is_column).to(tl.float64)
        value = tl.where(is_column, logit - top, 0) - log_mass
        tl.store(picked + first_pick + k * width, value, is_column | (column == _TOP_LOGIT))


@helper
def _normaliser(
    rows: tl.tensor,
    class_stride: tl.tensor,
    classes: tl.tensor,
    is_real: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DENSE: tl.constexpr,
) -> Any:
    """Return each row's maximum, and the sum of its exponentials relative to that, in one pass.

    Terms equal to the maximum are counted apart, or a confident row would lose its small terms.
    """
    kind: tl.constexpr = tl.float64 if rows.dtype.element_ty == tl.float64 else tl.float32
    top, ties, rest = (
        tl.full((ROWS,), -INFINITY, kind),
        tl.zeros((ROWS,), kind),
        tl.zeros((ROWS,), kind),
    )
    begin = classes * 0
    while begin < classes:
        x = _load_tile(rows, class_stride, begin, tl.where(is_real, classes, 0), BLOCK, DENSE)
        higher = tl.maximum(top, tl.max(x, 1))
        base = tl.where(higher > -INFINITY, higher, 0)
        rest = tl.where(higher > top, (rest + ties) * tl.exp(top - base), rest)
        ties = tl.where(higher > top, 0, ties)
        is_tie = x == base[:, None]
        ties += tl.sum(is_tie.to(kind), 1)
        rest += tl.sum(tl.where(is_tie, 0, tl.exp(x - base[:, None])), 1)
        top = higher
        begin += BLOCK
    # Whether or not the maximum keeps a NaN, the sum does.
    mass = tl.where(
        (rest < INFINITY) & (top < INFINITY),
        ties.to(tl.float64) + rest.to(tl.float64),
        float("nan"),
    )
    # A row that is all -inf stays so.
    return tl.where(top > -INFINITY, top, 0).to(tl.float64), tl.where(mass == 0, 1, mass)


@kernel
def unpick_rows(
    logits: tl.tensor,
    batch_stride: tl.int64,
    step_stride: tl.int64,
    row_stride: tl.int64,
    class_stride: tl.int64,
    columns: tl.tensor,
    lengths: tl.tensor,
    last_rows: tl.tensor,
    steps: tl.int64,
    width: tl.int64,
    classes: tl.int64,
    skew: tl.int64,
    by_picks: tl.tensor,
    normalisers: tl.tensor,
    limits: tl.tensor,
    gradient: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMALISE: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    kind: tl.constexpr = tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    member, step, u, is_real, first_pick = _locate(lengths, last_rows, steps, width, skew, K, ROWS)
    rows = logits + member * batch_stride + step * step_stride + u * row_stride
    node = (member * steps + step) * width + u
    by_row = tl.zeros((ROWS,), kind)
    for k in tl.static_range(K):
        by_row += tl.load(by_picks + first_pick + k * width, is_real, other=0).to(kind)
    # A row without a gradient is not even read.
    is_read = by_row != 0
    top = tl.load(normalisers + 2 * node, is_read, other=0).to(kind)
    mass = tl.load(normalisers + 2 * node + 1, is_read, other=1)
    inverse, excess = 1 / mass.to(kind), (mass - 1).to(kind)
    limit = tl.load(limits + member).to(kind)
    own_columns = columns + (member * width + u) * K
    column = tl.arange(0, BLOCK)[None, :]
    begin = classes * 0
    while begin < classes:
        value = tl.zeros((ROWS, BLOCK), kind)
        if NORMALISE:
            x = _load_tile(rows, class_stride, begin, tl.where(is_read, classes, 0), BLOCK, DENSE)
            value = tl.exp(x - top[:, None]) * (-by_row * inverse)[:, None]
        for k in tl.static_range(K):
            chosen = tl.load(own_columns + k, is_real, other=-1)
            is_here = (chosen >= begin) & (chosen < tl.minimum(begin + BLOCK, classes))
            entry, others = tl.zeros((ROWS,), kind), tl.zeros((ROWS,), kind)
            for j in tl.static_range(K):
                by_pick = tl.load(by_picks + first_pick + j * width, is_real, other=0).to(kind)
                is_same = tl.load(own_columns + j, is_real, other=-1) == chosen
                entry, others = (
                    entry + tl.where(is_same, by_pick, 0),
                    others + tl.where(is_same, 0, by_pick),
                )
            if NORMALISE:
                # entry * (1 - softmax) - others * softmax, with no cancelling for a likely class.
                share = tl.exp(_load(rows + chosen * class_stride, is_here & is_read) - top)
                entry = (entry * (excess + (1 - share)) - others * share) * inverse
            place = tl.where(is_here, chosen - begin, -1).to(tl.int32)
            value = tl.where(column == place[:, None], entry[:, None], value)
        value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))
        left = tl.where(u < width, tl.minimum(classes - begin, BLOCK), 0).to(tl.int32)
        out = (gradient + node * classes + begin)[:, None] + column
        tl.store(out, _narrow(value, gradient), column < left[:, None])
        begin += BLOCK


@helper
def _narrow(value: tl.tensor, out: tl.tensor) -> Any:
    """Round to the type of `out`. Triton's interpreter would truncate to bfloat16."""
    if out.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)
        narrow = tl.where(tl.abs(value) <= INFINITY, rounded, 0x7FC0).to(tl.bfloat16, bitcast=True)
    else:
        narrow = value.to(out.dtype.element_ty)
    return narrow
