"""The fused log-softmax-and-pick, and its gradient.

Node (t, u) is the V logits of frame t at position u. A program takes `NODES` neighbouring nodes of
one frame, and walks their logits in tiles of `BLOCK` classes.
"""

import math
from typing import Any

import torch

import triton
import triton.language as tl
from lattice.kernels.interface import TOP_LOGIT, Pick
from lattice.kernels.triton.jit import INFINITY, helper, kernel, launch, size_class

_TOP_LOGIT = tl.constexpr(TOP_LOGIT)
_SHAPES = {8: (32, 128), 32: (16, 128), 128: (4, 32), 512: (2, 32)}
"""A tile's nodes and threads, by its classes. With one warp, a reduction needs no barrier."""


def pick(logits: torch.Tensor, pick: Pick) -> tuple[torch.Tensor, torch.Tensor]:
    """See `Backend.pick`."""
    picked = logits.new_full(pick.picked_shape(logits), -math.inf, dtype=torch.float64)
    normalisers = picked.new_empty(*logits.shape[:3], 2)
    _launch(pick_nodes, logits, pick, tiles_held=1, picked=picked, normalisers=normalisers)
    return picked, normalisers


def unpick(
    logits: torch.Tensor,
    pick: Pick,
    normalisers: torch.Tensor,
    gradient: torch.Tensor,
    limit: torch.Tensor,
) -> torch.Tensor:
    """See `Backend.unpick`."""
    by_logits = logits.new_empty(logits.shape)
    _launch(
        unpick_nodes,
        logits,
        pick,
        tiles_held=2,  # One of the logits, and one of their gradient.
        by_picks=gradient.contiguous(),
        normalisers=normalisers,
        limits=limit.contiguous(),
        gradient=by_logits,
    )
    return by_logits


def _launch(
    function: Any, logits: torch.Tensor, pick: Pick, tiles_held: int, **arrays: torch.Tensor
) -> None:
    """Run a kernel that holds the addresses of `tiles_held` tiles in its registers."""
    size, frames, positions, classes = logits.shape
    batch_stride, frame_stride, position_stride, class_stride = logits.stride()
    block = size_class(classes, tuple(_SHAPES))
    nodes, threads = _SHAPES[block]
    nodes //= tiles_held
    launch(
        function,
        programs=size * frames * triton.cdiv(positions, nodes),
        threads=threads,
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
        **arrays,
        K=pick.columns.shape[2],
        NODES=nodes,
        BLOCK=block,
        NORMALISE=pick.normalise,
        DENSE=class_stride == 1,
    )


@helper
def _locate(
    lengths: tl.tensor,
    last_positions: tl.tensor,
    frames: tl.tensor,
    positions: tl.tensor,
    skew: tl.tensor,
    K: tl.constexpr,
    NODES: tl.constexpr,
) -> Any:
    """Return this program's b, t and u, which nodes are real, and where their first picks lie."""
    # The grid fits 32 bits, so the divisions can use 32 bits too.
    program, tiles = tl.program_id(0), ((positions + NODES - 1) // NODES).to(tl.int32)
    flat_frame, count = program // tiles, frames.to(tl.int32)
    sequence, frame = (flat_frame // count).to(tl.int64), (flat_frame % count).to(tl.int64)
    position = (program % tiles).to(tl.int64) * NODES + tl.arange(0, NODES)
    last = tl.minimum(tl.load(last_positions + sequence), positions - 1)
    is_real = position <= tl.where(frame < tl.load(lengths + sequence), last, -1)
    step = sequence * (frames + (positions - 1) * skew) + frame + position * skew
    return sequence, frame, position, is_real, step * (K * positions) + position


@helper
def _load(logits: tl.tensor, mask: tl.tensor) -> Any:
    """Read logits, and widen half types to float32."""
    x = tl.load(logits, mask, other=-INFINITY)
    return x if x.dtype == tl.float64 else x.to(tl.float32)


@helper
def _load_tile(
    nodes: tl.tensor,  # [NODES]: the address of each node's first logit
    class_stride: tl.tensor,
    begin: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    DENSE: tl.constexpr,
) -> Any:
    """Return `BLOCK` classes of each node, from `begin` on, and `-inf` past the node's `count`."""
    column, stride = tl.arange(0, BLOCK)[None, :], 1 if DENSE else class_stride
    left = tl.minimum(tl.maximum(count - begin, 0), BLOCK).to(tl.int32)
    return _load((nodes + begin * stride)[:, None] + column * stride, column < left[:, None])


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
    picked: tl.tensor,  # [B, steps, K * U] float64, full of `-inf`: gets the picks
    normalisers: tl.tensor,  # [B, T, U, 2] float64: each node's maximum and sum of exponentials
    K: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMALISE: tl.constexpr,
    DENSE: tl.constexpr,  # whether `class_stride` is 1
) -> None:
    sequence, frame, position, is_real, first_pick = _locate(
        lengths, last_positions, frames=frames, positions=positions, skew=skew, K=K, NODES=NODES
    )
    nodes = logits + sequence * batch_stride + frame * frame_stride + position * position_stride
    top, mass = tl.zeros((NODES,), tl.float64), tl.full((NODES,), 1, tl.float64)
    if NORMALISE:
        top, mass = _normaliser(nodes, class_stride, classes, is_real, NODES, BLOCK, DENSE)
    own = normalisers + 2 * ((sequence * frames + frame) * positions + position)
    tl.store(own, top, position < positions)
    tl.store(own + 1, mass, position < positions)
    log_mass = tl.log(mass)
    for k in tl.static_range(K):
        column = tl.load(columns + (sequence * positions + position) * K + k, is_real, other=-1)
        is_column = (column >= 0) & (column < classes)
        logit = _load(nodes + column * class_stride, is_column).to(tl.float64)
        value = tl.where(is_column, logit - top, 0) - log_mass
        tl.store(picked + first_pick + k * positions, value, is_column | (column == _TOP_LOGIT))


@helper
def _normaliser(
    nodes: tl.tensor,  # [NODES]: the address of each node's first logit
    class_stride: tl.tensor,
    classes: tl.tensor,
    is_real: tl.tensor,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
    DENSE: tl.constexpr,
) -> Any:
    """Return each node's maximum, and the sum of its exponentials relative to that, in one pass.

    Terms equal to the maximum are counted apart, or a confident node would lose its small terms.
    """
    kind: tl.constexpr = tl.float64 if nodes.dtype.element_ty == tl.float64 else tl.float32
    top, ties, rest = (
        tl.full((NODES,), -INFINITY, kind),
        tl.zeros((NODES,), kind),
        tl.zeros((NODES,), kind),
    )
    begin = classes * 0
    while begin < classes:
        x = _load_tile(nodes, class_stride, begin, tl.where(is_real, classes, 0), BLOCK, DENSE)
        higher = tl.maximum(top, tl.max(x, 1))
        base = tl.where(higher > -INFINITY, higher, 0)
        rest = tl.where(higher > top, (rest + ties) * tl.exp(top - base), rest)
        ties = tl.where(higher > top, 0, ties)
        is_tie = x == base[:, None]
        ties += tl.sum(is_tie.to(kind), 1)
        rest += tl.sum(tl.where(is_tie, 0, tl.exp(x - base[:, None])), 1)
        top = higher
        begin += BLOCK
    # A maximum may drop a NaN, depending on the target, but the sum always keeps it.
    mass = tl.where(
        (rest < INFINITY) & (top < INFINITY),
        ties.to(tl.float64) + rest.to(tl.float64),
        float("nan"),
    )
    # A node whose logits are all -inf gets (0, 1), so that its picks are -inf and not NaN.
    return tl.where(top > -INFINITY, top, 0).to(tl.float64), tl.where(mass == 0, 1, mass)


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
    by_picks: tl.tensor,  # [B, steps, K * U] float64: the gradient by the picks
    normalisers: tl.tensor,  # [B, T, U, 2] float64: each node's maximum and sum of exponentials
    limits: tl.tensor,  # [B] float64: what the gradient is clipped to
    gradient: tl.tensor,  # [B, T, U, V], contiguous: the result
    K: tl.constexpr,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMALISE: tl.constexpr,
    DENSE: tl.constexpr,  # whether `class_stride` is 1
) -> None:
    kind: tl.constexpr = tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    sequence, frame, position, is_real, first_pick = _locate(
        lengths, last_positions, frames=frames, positions=positions, skew=skew, K=K, NODES=NODES
    )
    nodes = logits + sequence * batch_stride + frame * frame_stride + position * position_stride
    node = (sequence * frames + frame) * positions + position
    by_node = tl.zeros((NODES,), kind)
    for k in tl.static_range(K):
        by_node += tl.load(by_picks + first_pick + k * positions, is_real, other=0).to(kind)
    # A node whose picks have no gradient is not read at all.
    is_read = by_node != 0
    top = tl.load(normalisers + 2 * node, is_read, other=0).to(kind)
    mass = tl.load(normalisers + 2 * node + 1, is_read, other=1)
    inverse, excess = 1 / mass.to(kind), (mass - 1).to(kind)
    limit = tl.load(limits + sequence).to(kind)
    own_columns = columns + (sequence * positions + position) * K
    column = tl.arange(0, BLOCK)[None, :]
    begin = classes * 0
    while begin < classes:
        value = tl.zeros((NODES, BLOCK), kind)
        if NORMALISE:
            x = _load_tile(nodes, class_stride, begin, tl.where(is_read, classes, 0), BLOCK, DENSE)
            value = tl.exp(x - top[:, None]) * (-by_node * inverse)[:, None]
        for k in tl.static_range(K):
            chosen = tl.load(own_columns + k, is_real, other=-1)
            is_here = (chosen >= begin) & (chosen < tl.minimum(begin + BLOCK, classes))
            # The gradients by the picks of this class, and by the node's other picks.
            entry, others = tl.zeros((NODES,), kind), tl.zeros((NODES,), kind)
            for j in tl.static_range(K):
                by_pick = tl.load(by_picks + first_pick + j * positions, is_real, other=0).to(kind)
                is_same = tl.load(own_columns + j, is_real, other=-1) == chosen
                entry, others = (
                    entry + tl.where(is_same, by_pick, 0),
                    others + tl.where(is_same, 0, by_pick),
                )
            if NORMALISE:
                # This is `entry * (1 - softmax) - others * softmax`, arranged so that nothing
                # cancels when the class is very likely.
                share = tl.exp(_load(nodes + chosen * class_stride, is_here & is_read) - top)
                entry = (entry * (excess + (1 - share)) - others * share) * inverse
            place = tl.where(is_here, chosen - begin, -1).to(tl.int32)
            value = tl.where(column == place[:, None], entry[:, None], value)
        value = tl.where(value > limit, limit, tl.where(value < -limit, -limit, value))
        left = tl.where(position < positions, tl.minimum(classes - begin, BLOCK), 0).to(tl.int32)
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
