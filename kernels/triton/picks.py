"""The fused log-softmax-and-pick, and its gradient.

Node (t, u) is the V logits of frame t at position u. A program takes `ROWS` neighbouring nodes of
one frame, and walks their logits in the tiles of `logit_tiles`.
"""

import math
from typing import Any, NamedTuple

import torch

import triton.language as tl
from lattice.kernels.interface.sweeps import TOP_LOGIT, Pick
from lattice.kernels.triton.jit import INFINITY, Arguments, cdiv, helper, kernel, launch
from lattice.kernels.triton.logit_tiles import (
    exponential,
    is_among,
    load_logits,
    load_tiles,
    normaliser,
    store_rounded,
    tiles_at,
    tiling_for,
    without,
)

_TOP_LOGIT = tl.constexpr(TOP_LOGIT)


def pick(logits: torch.Tensor, pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    picked = logits.new_empty(*pick.picked_shape(logits), dtype=torch.float64)
    if logits.shape[1] == 0:  # No program runs, but a skew still leaves steps.
        picked.fill_(-math.inf)
    normalisers = picked.new_empty(*logits.shape[:3], 2)
    _launch(pick_nodes, logits, pick, {"picked": picked, "normalisers": normalisers})
    return picked, normalisers


def unpick(
    logits: torch.Tensor,
    pick: Pick,
    normalisers: torch.Tensor,
    gradient: torch.Tensor,
    limit: torch.Tensor | None,
) -> torch.Tensor:
    by_logits = logits.new_empty(*logits.shape)
    own = {
        "by_picks": gradient.contiguous(),
        "normalisers": normalisers,
        "limits": normalisers if limit is None else limit.contiguous(),
        "has_limits": int(limit is not None),
        "gradient": by_logits,
    }
    _launch(unpick_nodes, logits, pick, own)
    return by_logits


def _launch(function: Any, logits: torch.Tensor, pick: Pick, own: Arguments) -> None:
    (size, frames, width, classes), strides, tiling = (
        logits.shape,
        logits.stride(),
        tiling_for(logits),
    )
    columns = pick.columns if pick.columns.stride(2) == 1 else pick.columns.contiguous()
    firsts = columns if pick.firsts is None else pick.firsts
    own |= tiling
    own |= {
        "logits": logits,
        "batch_stride": strides[0],
        "frame_stride": strides[1],
        "position_stride": strides[2],
        "class_stride": strides[3],
        "columns": columns,
        "columns_batch_stride": columns.stride(0),
        "columns_stride": columns.stride(1),
        "lengths": pick.lengths.contiguous(),
        "last_positions": pick.last_positions.contiguous(),
        "firsts": firsts,
        "firsts_batch_stride": firsts.stride(0),
        "firsts_stride": firsts.stride(1),
        "has_firsts": int(pick.firsts is not None),
        "frames": frames,
        "width": width,
        "positions": columns.shape[1],
        "classes": classes,
        "skew": int(pick.skew),
        "apart_begin": pick.apart_begin,
        "apart_end": pick.apart_end,
        "APART": pick.apart_end > 0,
        "K": columns.shape[2],
        "NORMALISE": pick.normalise,
    }
    launch(function, size * frames * cdiv(width, tiling["ROWS"]), own)


class _Grid(NamedTuple):
    """The kernels' parameters that say where nodes are."""

    lengths: tl.tensor
    last_positions: tl.tensor
    firsts: tl.tensor
    firsts_strides: tl.tuple
    has_firsts: tl.tensor
    frames: tl.tensor
    width: tl.tensor
    positions: tl.tensor
    skew: tl.tensor


@helper
def _locate(grid: _Grid, K: tl.constexpr, ROWS: tl.constexpr) -> Any:
    """Return this program's b and t, its window's first position, and for each of its nodes the row
    of the window, whether it is real, and where its first pick lies."""
    # The grid fits 32 bits, so the divisions can use 32 bits too.
    program, tiles = tl.program_id(0), ((grid.width + ROWS - 1) // ROWS).to(tl.int32)
    flat_frame, count = program // tiles, grid.frames.to(tl.int32)
    sequence, frame = (flat_frame // count).to(tl.int64), (flat_frame % count).to(tl.int64)
    row = (program % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    place = grid.firsts + sequence * grid.firsts_strides[0] + frame * grid.firsts_strides[1]
    first = tl.load(place, grid.has_firsts != 0, other=0)
    first = tl.where(first < 0, grid.positions, tl.minimum(first, grid.positions))
    last = tl.minimum(tl.load(grid.last_positions + sequence), grid.positions - 1)
    last = tl.minimum(last, first + grid.width - 1)
    is_real = first + row <= tl.where(frame < tl.load(grid.lengths + sequence), last, -1)
    return sequence, frame, first, row, is_real, _place(grid, sequence, frame, first + row, K)


@helper
def _place(
    grid: _Grid, sequence: tl.tensor, frame: tl.tensor, position: tl.tensor, K: tl.constexpr
) -> Any:
    step = sequence * (grid.frames + (grid.positions - 1) * grid.skew) + frame
    return (step + position * grid.skew) * (K * grid.positions) + position


@helper
def _fill_the_rest(
    picked: tl.tensor,
    grid: _Grid,
    sequence: tl.tensor,
    frame: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
) -> None:
    """Write `-inf` outside the frame's window.

    A skew also leaves U - 1 steps of each position without a node. The frames take them in turn.
    """
    begin = frame * 0
    while begin < grid.positions:
        u, spare = begin + tl.arange(0, 32), frame - grid.frames
        is_outside = (u < first) | (u >= first + grid.width)
        while spare < (grid.positions - 1) * grid.skew:
            t = tl.where(
                (spare >= 0) & (spare < u), spare - u, spare + grid.frames - u * (spare >= 0)
            )
            is_empty = (u < grid.positions) & (is_outside | (spare >= 0))
            for k in tl.static_range(K):
                tl.store(
                    picked + _place(grid, sequence, t, u, K) + k * grid.positions,
                    -INFINITY,
                    is_empty,
                )
            spare += grid.frames
        begin += 32


@kernel
def pick_nodes(
    logits: tl.tensor,  # [B, T, R, V]
    batch_stride: tl.int64,
    frame_stride: tl.int64,
    position_stride: tl.int64,
    class_stride: tl.int64,
    columns: tl.tensor,  # [B, U, K]
    columns_batch_stride: tl.int64,
    columns_stride: tl.int64,
    lengths: tl.tensor,  # [B]
    last_positions: tl.tensor,  # [B]
    firsts: tl.tensor,  # [B, T]
    firsts_batch_stride: tl.int64,
    firsts_stride: tl.int64,
    has_firsts: tl.int64,
    frames: tl.int64,  # T
    width: tl.int64,  # R, which is U without `firsts`
    positions: tl.int64,  # U
    classes: tl.int64,  # V
    skew: tl.int64,  # 1 if node (t, u) belongs to step t + u, and 0 if to step t
    apart_begin: tl.int64,
    apart_end: tl.int64,
    picked: tl.tensor,  # [B, steps, K * U] float64: the result
    normalisers: tl.tensor,  # [B, T, R, 2] float64: each node's maximum and sum of exponentials
    K: tl.constexpr,
    NORMALISE: tl.constexpr,
    APART: tl.constexpr,  # whether any class is
    PARTS: tl.constexpr,  # This and the rest are from `tiling_for`.
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    strides = firsts_batch_stride, firsts_stride
    grid = _Grid(
        lengths, last_positions, firsts, strides, has_firsts, frames, width, positions, skew
    )
    sequence, frame, first, row, is_real, first_pick = _locate(grid, K, ROWS)
    nodes = logits + sequence * batch_stride + frame * frame_stride + row * position_stride
    node = (sequence * frames + frame) * width + row
    own_columns = columns + sequence * columns_batch_stride + (first + row) * columns_stride
    if tl.min(row, 0) == 0:
        _fill_the_rest(picked, grid, sequence, frame, first, K)
    top, mass = tl.zeros((ROWS,), tl.float64), tl.full((ROWS,), 1, tl.float64)
    apart = apart_begin, apart_end
    if NORMALISE:
        top, mass = normaliser(
            nodes, class_stride, classes, is_real, PARTS, WIDTH, VECTOR, apart if APART else ()
        )
    tl.store(normalisers + 2 * node, top, row < width)
    tl.store(normalisers + 2 * node + 1, mass, row < width)
    log_mass = tl.log(mass)
    for k in tl.static_range(K):
        column = tl.load(own_columns + k, is_real, other=-1)
        is_column = (column >= 0) & (column < classes)
        logit = load_logits(nodes + column * class_stride, is_column).to(tl.float64)
        value = tl.where(is_column, logit - top, 0) - log_mass
        if APART:
            value = tl.where(is_among(column, apart), logit, value)
        value = tl.where(is_column | (column == _TOP_LOGIT), value, -INFINITY)
        tl.store(
            picked + first_pick + k * positions, value, row < tl.minimum(width, positions - first)
        )


@kernel
def unpick_nodes(
    logits: tl.tensor,  # [B, T, R, V]
    batch_stride: tl.int64,
    frame_stride: tl.int64,
    position_stride: tl.int64,
    class_stride: tl.int64,
    columns: tl.tensor,  # [B, U, K]
    columns_batch_stride: tl.int64,
    columns_stride: tl.int64,
    lengths: tl.tensor,  # [B]
    last_positions: tl.tensor,  # [B]
    firsts: tl.tensor,  # [B, T]
    firsts_batch_stride: tl.int64,
    firsts_stride: tl.int64,
    has_firsts: tl.int64,
    frames: tl.int64,  # T
    width: tl.int64,  # R, which is U without `firsts`
    positions: tl.int64,  # U
    classes: tl.int64,  # V
    skew: tl.int64,  # 1 if node (t, u) belongs to step t + u, and 0 if to step t
    apart_begin: tl.int64,
    apart_end: tl.int64,
    by_picks: tl.tensor,  # [B, steps, K * U] float64: the gradient by the picks
    normalisers: tl.tensor,  # [B, T, R, 2] float64: each node's maximum and sum of exponentials
    limits: tl.tensor,  # [B] float64: what the gradient is clipped to
    has_limits: tl.int64,
    gradient: tl.tensor,  # [B, T, R, V], contiguous: the result
    K: tl.constexpr,
    NORMALISE: tl.constexpr,
    APART: tl.constexpr,  # whether any class is
    PARTS: tl.constexpr,  # This and the rest are from `tiling_for`.
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    kind: tl.constexpr = tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    strides = firsts_batch_stride, firsts_stride
    grid = _Grid(
        lengths, last_positions, firsts, strides, has_firsts, frames, width, positions, skew
    )
    sequence, frame, first, row, is_real, first_pick = _locate(grid, K, ROWS)
    nodes = logits + sequence * batch_stride + frame * frame_stride + row * position_stride
    node = (sequence * frames + frame) * width + row
    own_columns = columns + sequence * columns_batch_stride + (first + row) * columns_stride
    by_node, apart = tl.zeros((ROWS,), kind), (apart_begin, apart_end)
    for k in tl.static_range(K):
        counts = is_real
        if APART:
            counts &= ~is_among(tl.load(own_columns + k, is_real, other=-1), apart)
        by_node += tl.load(by_picks + first_pick + k * positions, counts, other=0).to(kind)
    # A node whose picks have no gradient is not read at all.
    is_read = by_node != 0
    top = tl.load(normalisers + 2 * node, is_read, other=0).to(kind)
    mass = tl.load(normalisers + 2 * node + 1, is_read, other=1)
    inverse, excess = 1 / mass.to(kind), (mass - 1).to(kind)
    limit = tl.load(limits + sequence, has_limits != 0, other=INFINITY).to(kind)
    out = gradient + node * classes
    begin, factor = classes * 0, -by_node * inverse
    to_read, to_write = tl.where(is_read, classes, 0), tl.where(row < width, classes, 0)
    while begin < classes:
        if NORMALISE:
            x = load_tiles(*tiles_at(nodes, class_stride, begin, to_read, PARTS, WIDTH, VECTOR))
            if APART:
                x = without(x, begin, apart)
        places, masks = tiles_at(out, 1, begin, to_write, PARTS, WIDTH, VECTOR)
        for part in tl.static_range(PARTS):
            value = tl.zeros((ROWS, WIDTH), kind)
            if NORMALISE:
                value = exponential(x[part] - top[:, None]) * factor[:, None]
            store_rounded(places[part], _clipped(value, limit), masks[part])
        begin += PARTS * WIDTH

    # The classes that were picked are written again, with their picks' own gradients.
    tl.debug_barrier()
    chosen, by_pick = (), ()  # type: Any, Any
    for k in tl.static_range(K):
        chosen += (tl.load(own_columns + k, is_real, other=-1),)
        by_pick += (tl.load(by_picks + first_pick + k * positions, is_real, other=0).to(kind),)
    for k in tl.static_range(K):
        is_column = (chosen[k] >= 0) & (chosen[k] < classes)
        # The gradients by the picks of this class, and by the node's other picks.
        entry, others = tl.zeros((ROWS,), kind), tl.zeros((ROWS,), kind)
        for j in tl.static_range(K):
            entry += tl.where(chosen[j] == chosen[k], by_pick[j], 0)
            is_other = chosen[j] != chosen[k]
            if APART:
                is_other &= ~is_among(chosen[j], apart)
            others += tl.where(is_other, by_pick[j], 0)
        if NORMALISE:
            # This is `entry * (1 - softmax) - others * softmax`, arranged so that nothing
            # cancels when the class is very likely.
            logit = load_logits(nodes + chosen[k] * class_stride, is_column & is_read)
            share = exponential(logit - top)
            normalised = (entry * (excess + (1 - share)) - others * share) * inverse
            entry = tl.where(is_among(chosen[k], apart), entry, normalised) if APART else normalised
        store_rounded(out + chosen[k], _clipped(entry, limit), is_column)


@helper
def _clipped(value: tl.tensor, limit: tl.tensor) -> Any:
    at_most = tl.minimum(value, limit, tl.PropagateNan.ALL)
    return tl.maximum(at_most, -limit, tl.PropagateNan.ALL)
