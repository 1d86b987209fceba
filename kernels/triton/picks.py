"""The fused log-softmax-and-pick, and its gradient.

Node (t, u) is the V logits of frame t at position u. A program takes `ROWS` neighbouring nodes of
one frame, and walks their logits in the tiles of `logit_tiles`.
"""

import math
from typing import Any

import torch

import triton
import triton.language as tl
from lattice._tensors import constant
from lattice.kernels.interface.sweeps import TOP_LOGIT, Pick
from lattice.kernels.triton.jit import INFINITY, helper, kernel, launch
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
    picked = logits.new_empty(pick.picked_shape(logits), dtype=torch.float64)
    if logits.shape[1] == 0:  # No program runs, but a skew still leaves steps.
        picked.fill_(-math.inf)
    normalisers = picked.new_empty(*logits.shape[:3], 2)
    _launch(pick_nodes, logits, pick, picked=picked, normalisers=normalisers)
    return picked, normalisers


def unpick(
    logits: torch.Tensor,
    pick: Pick,
    normalisers: torch.Tensor,
    gradient: torch.Tensor,
    limit: torch.Tensor | None,
) -> torch.Tensor:
    by_logits = logits.new_empty(logits.shape)
    _launch(
        unpick_nodes,
        logits,
        pick,
        by_picks=gradient.contiguous(),
        normalisers=normalisers,
        limits=constant((math.inf,), torch.float64, logits.device) if limit is None else limit,
        limit_stride=0 if limit is None else limit.stride(0),
        gradient=by_logits,
    )
    return by_logits


def _launch(function: Any, logits: torch.Tensor, pick: Pick, **own: Any) -> None:
    size, frames, positions, classes = logits.shape
    batch_stride, frame_stride, position_stride, class_stride = logits.stride()
    tiling = tiling_for(logits)
    launch(
        function,
        programs=size * frames * triton.cdiv(positions, tiling.ROWS),
        **tiling._asdict(),
        logits=logits,
        batch_stride=batch_stride,
        frame_stride=frame_stride,
        position_stride=position_stride,
        class_stride=class_stride,
        columns=pick.columns.contiguous(),
        lengths=pick.lengths.contiguous(),
        last_positions=pick.last_positions.contiguous(),
        frames=frames,
        positions=positions,
        classes=classes,
        skew=int(pick.skew),
        apart_begin=pick.apart_begin,
        apart_end=pick.apart_end,
        **own,
        APART=pick.apart_end > 0,
        K=pick.columns.shape[2],
        NORMALISE=pick.normalise,
    )


@helper
def _locate(
    lengths: tl.tensor,
    last_positions: tl.tensor,
    frames: tl.tensor,
    positions: tl.tensor,
    skew: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
) -> Any:
    """Return this program's b, t and u, which nodes are real, and where their first picks lie."""
    # The grid fits 32 bits, so the divisions can use 32 bits too.
    program, tiles = tl.program_id(0), ((positions + ROWS - 1) // ROWS).to(tl.int32)
    flat_frame, count = program // tiles, frames.to(tl.int32)
    sequence, frame = (flat_frame // count).to(tl.int64), (flat_frame % count).to(tl.int64)
    position = (program % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    last = tl.minimum(tl.load(last_positions + sequence), positions - 1)
    is_real = position <= tl.where(frame < tl.load(lengths + sequence), last, -1)
    step = sequence * (frames + (positions - 1) * skew) + frame + position * skew
    return sequence, frame, position, is_real, step * (K * positions) + position


@kernel
def pick_nodes(
    logits: tl.tensor,  # [B, T, U, V]
    batch_stride: tl.int64,
    frame_stride: tl.int64,
    position_stride: tl.int64,
    class_stride: tl.int64,
    columns: tl.tensor,  # [B, U, K]
    lengths: tl.tensor,  # [B]
    last_positions: tl.tensor,  # [B]
    frames: tl.int64,  # T
    positions: tl.int64,  # U
    classes: tl.int64,  # V
    skew: tl.int64,  # 1 if node (t, u) belongs to step t + u, and 0 if to step t
    apart_begin: tl.int64,
    apart_end: tl.int64,
    picked: tl.tensor,  # [B, steps, K * U] float64: the result
    normalisers: tl.tensor,  # [B, T, U, 2] float64: each node's maximum and sum of exponentials
    K: tl.constexpr,
    NORMALISE: tl.constexpr,
    APART: tl.constexpr,  # whether any class is
    PARTS: tl.constexpr,  # This and the rest are a `Tiling`.
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    sequence, frame, position, is_real, first_pick = _locate(
        lengths, last_positions, frames=frames, positions=positions, skew=skew, K=K, ROWS=ROWS
    )
    nodes = logits + sequence * batch_stride + frame * frame_stride + position * position_stride
    top, mass = tl.zeros((ROWS,), tl.float64), tl.full((ROWS,), 1, tl.float64)
    apart = apart_begin, apart_end
    if NORMALISE:
        top, mass = normaliser(
            nodes, class_stride, classes, is_real, PARTS, WIDTH, VECTOR, apart if APART else ()
        )
    own = normalisers + 2 * ((sequence * frames + frame) * positions + position)
    tl.store(own, top, position < positions)
    tl.store(own + 1, mass, position < positions)
    log_mass = tl.log(mass)
    for k in tl.static_range(K):
        column = tl.load(columns + (sequence * positions + position) * K + k, is_real, other=-1)
        is_column = (column >= 0) & (column < classes)
        logit = load_logits(nodes + column * class_stride, is_column).to(tl.float64)
        value = tl.where(is_column, logit - top, 0) - log_mass
        if APART:
            value = tl.where(is_among(column, apart), logit, value)
        value = tl.where(is_column | (column == _TOP_LOGIT), value, -INFINITY)
        tl.store(picked + first_pick + k * positions, value, position < positions)
    # A skew leaves U - 1 steps of each position without a node. The frames take them in turn.
    spare = frame
    while spare < (positions - 1) * skew:
        from_own = tl.where(spare < position, spare, frames + spare) - (frame + position)
        for k in tl.static_range(K):
            place = first_pick + (from_own * K + k) * positions
            tl.store(picked + place, -INFINITY, position < positions)
        spare += frames


@kernel
def unpick_nodes(
    logits: tl.tensor,  # [B, T, U, V]
    batch_stride: tl.int64,
    frame_stride: tl.int64,
    position_stride: tl.int64,
    class_stride: tl.int64,
    columns: tl.tensor,  # [B, U, K]
    lengths: tl.tensor,  # [B]
    last_positions: tl.tensor,  # [B]
    frames: tl.int64,  # T
    positions: tl.int64,  # U
    classes: tl.int64,  # V
    skew: tl.int64,  # 1 if node (t, u) belongs to step t + u, and 0 if to step t
    apart_begin: tl.int64,
    apart_end: tl.int64,
    by_picks: tl.tensor,  # [B, steps, K * U] float64: the gradient by the picks
    normalisers: tl.tensor,  # [B, T, U, 2] float64: each node's maximum and sum of exponentials
    limits: tl.tensor,  # [B] float64: what the gradient is clipped to
    limit_stride: tl.int64,
    gradient: tl.tensor,  # [B, T, U, V], contiguous: the result
    K: tl.constexpr,
    NORMALISE: tl.constexpr,
    APART: tl.constexpr,  # whether any class is
    PARTS: tl.constexpr,  # This and the rest are a `Tiling`.
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    kind: tl.constexpr = tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    sequence, frame, position, is_real, first_pick = _locate(
        lengths, last_positions, frames=frames, positions=positions, skew=skew, K=K, ROWS=ROWS
    )
    nodes = logits + sequence * batch_stride + frame * frame_stride + position * position_stride
    node = (sequence * frames + frame) * positions + position
    own_columns = columns + (sequence * positions + position) * K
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
    limit = tl.load(limits + sequence * limit_stride).to(kind)
    out = gradient + node * classes
    begin, factor = classes * 0, -by_node * inverse
    to_read, to_write = tl.where(is_read, classes, 0), tl.where(position < positions, classes, 0)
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
