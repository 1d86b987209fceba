"""The log-softmax-and-pick of logits that are sums, `left[t] + right[u]`, and its gradient.

A node's normaliser is an entry of one float64 product of exponentials. Where that underflows, the
node is *lost*, and the kernels go through its classes themselves, so the host need not find it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl
from lattice.kernels.interface.jobs import LEAST_MASS, Sums, Transcripts, empty_sums
from lattice.kernels.triton.jit import INFINITY, double, helper, kernel, launch

_THREADS = 128
_BLOCK = tl.constexpr(128)
_NODES = tl.constexpr(_THREADS)


class Side(NamedTuple):
    """One of the two terms."""

    values: torch.Tensor  # [B, N, V] of any floating type and strides
    ends: torch.Tensor  # [B]: rows from `ends + extra` on are padding
    extra: int
    exponentials: torch.Tensor  # [B, N, V] float64, contiguous


def _rows(name: str, values: torch.Tensor) -> dict[str, Any]:
    axes = f"{name}_batch_stride", f"{name}_row_stride", f"{name}_class_stride"
    return {name: values, **dict(zip(axes, values.stride(), strict=True))}


def _side(side: Side) -> dict[str, Any]:
    _, rows, classes = side.values.shape
    return dict(
        **_rows("own", side.values),
        ends=side.ends.contiguous(),
        extra=side.extra,
        rows=rows,
        classes=classes,
        exponentials=side.exponentials,
    )


def _sides(left: Tensor, right: Tensor, batch: Transcripts, sums: Sums) -> tuple[Side, Side]:
    return (
        Side(left, batch.lengths, extra=0, exponentials=sums.left_exp.contiguous()),
        Side(right, batch.target_lengths, extra=1, exponentials=sums.right_exp.contiguous()),
    )


def pick_sums(first: Tensor, second: Tensor, columns: Tensor, batch: Transcripts) -> Sums:
    """See `Jobs.pick_sums`, and `pick_sum_nodes` for the normalisers. Padding is `-inf`."""
    (size, frames, classes) = first.shape
    positions = second.shape[1]
    sums = empty_sums(first, second)
    left, right = _sides(first, second, batch, sums)
    tops = [side.exponentials.new_empty(side.values.shape[:2]) for side in (left, right)]
    for side, own in zip((left, right), tops, strict=True):
        launch(exponentiate_rows, programs=own.numel(), threads=_THREADS, **_side(side), tops=own)
    launch(
        pick_sum_nodes,
        programs=size * triton.cdiv(frames * positions, _NODES.value),
        threads=_THREADS,
        **_rows("left", left.values),
        **_rows("right", right.values),
        left_tops=tops[0],
        right_tops=tops[1],
        masses=left.exponentials @ right.exponentials.mT,
        columns=columns.contiguous(),
        frames=frames,
        positions=positions,
        classes=classes,
        picks=sums.picks,
        normalisers=sums.normalisers,
        LEAST_MASS=LEAST_MASS,
    )
    return sums


@kernel
def exponentiate_rows(
    own: tl.tensor,  # This and the next eight are a `Side`.
    own_batch_stride: tl.int64,
    own_row_stride: tl.int64,
    own_class_stride: tl.int64,
    ends: tl.tensor,
    extra: tl.int64,
    rows: tl.int64,
    classes: tl.int64,
    exponentials: tl.tensor,  # gets exp(own - top), or zeros if the top is not finite
    tops: tl.tensor,  # [B, N]: gets each maximum; `-inf` in padding, and NaN for NaN or `+inf`
) -> None:
    program = tl.program_id(0).to(tl.int64)
    sequence, row = program // rows, program % rows
    count = tl.where(row - extra < tl.load(ends + sequence), classes, 0)
    first = own + sequence * own_batch_stride + row * own_row_stride
    begin, highest = classes * 0, tl.full((_BLOCK,), -INFINITY, tl.float64)
    while begin < classes:
        column = begin + tl.arange(0, _BLOCK)
        x = _load(first + column * own_class_stride, column < count)
        highest = tl.maximum(highest, tl.where(x < INFINITY, x, INFINITY))
        begin += _BLOCK
    begin, top = classes * 0, tl.max(highest, 0)
    tl.store(tops + program, tl.where(top < INFINITY, top, float("nan")))
    is_finite = tl.abs(top) < INFINITY
    while begin < classes:
        column = begin + tl.arange(0, _BLOCK)
        x = _load(first + column * own_class_stride, column < tl.where(is_finite, count, 0))
        share = tl.exp(x - tl.where(is_finite, top, 0))
        tl.store(exponentials + program * classes + column, share, column < classes)
        begin += _BLOCK


@helper
def _load(places: tl.tensor, mask: tl.tensor) -> Any:
    x = tl.load(places, mask, other=-INFINITY)
    return x if x.dtype == tl.float64 else x.to(tl.float32).to(tl.float64)


@kernel
def pick_sum_nodes(
    left: tl.tensor,  # [B, T, V]
    left_batch_stride: tl.int64,
    left_row_stride: tl.int64,
    left_class_stride: tl.int64,
    right: tl.tensor,  # [B, U, V]
    right_batch_stride: tl.int64,
    right_row_stride: tl.int64,
    right_class_stride: tl.int64,
    left_tops: tl.tensor,  # [B, T]
    right_tops: tl.tensor,  # [B, U]
    masses: tl.tensor,  # [B, T, U]: the product of the exponentials
    columns: tl.tensor,  # [B, U, 2]
    frames: tl.int64,
    positions: tl.int64,
    classes: tl.int64,
    picks: tl.tensor,  # [B, T, U, 2]
    # [B, T, U, 3]: -1 / mass, and 0 unless the product serves the node. Then a lost node's own
    # maximum and the inverse of its own sum of exponentials, which is 0 for any other node.
    normalisers: tl.tensor,
    LEAST_MASS: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), (frames * positions + _NODES - 1) // _NODES
    sequence, own = program // tiles, program % tiles * _NODES + tl.arange(0, _NODES)
    is_node, node = own < frames * positions, sequence * frames * positions + own
    t, u = own // positions, own % positions
    left_top = tl.load(left_tops + sequence * frames + t, is_node, other=-INFINITY)
    right_top = tl.load(right_tops + sequence * positions + u, is_node, other=-INFINITY)
    is_sound = (tl.abs(left_top) < INFINITY) & (tl.abs(right_top) < INFINITY)
    left += sequence * left_batch_stride + t * left_row_stride
    right += sequence * right_batch_stride + u * right_row_stride

    terms, is_possible = (), own < 0  # type: Any, Any
    for k in tl.static_range(2):
        column = tl.load(columns + 2 * (sequence * positions + u) + k, is_sound, other=-1)
        is_column = (column >= 0) & (column < classes)
        a = _load(left + column * left_class_stride, is_column)
        b = _load(right + column * right_class_stride, is_column)
        terms, is_possible = terms + (a, b), is_possible | (a + b > -INFINITY)  # noqa: RUF005
    mass = tl.load(masses + node, is_node, other=0)
    is_served = is_sound & (mass >= double(LEAST_MASS))
    is_lost = is_possible & ~is_served

    # Each lost node's own normaliser. Most tiles have none, and skip the loop.
    top, own_mass = tl.full((_NODES,), -INFINITY, tl.float64), tl.zeros((_NODES,), tl.float64)
    begin, end = classes * 0, classes * tl.max(is_lost.to(tl.int32), 0)
    while begin < end:
        x = _load(left + begin * left_class_stride, is_lost)
        x += _load(right + begin * right_class_stride, is_lost)
        ratio = tl.where(x > -INFINITY, tl.exp(-tl.abs(x - top)), 0)
        own_mass = tl.where(x > top, own_mass * ratio + 1, own_mass + ratio)
        top = tl.maximum(top, x)
        begin += 1

    mass = tl.where(is_served, mass, own_mass)
    tl.store(normalisers + 3 * node, tl.where(is_served, -1 / mass, 0), is_node)
    tl.store(normalisers + 3 * node + 1, tl.where(is_lost, top, 0), is_node)
    tl.store(normalisers + 3 * node + 2, tl.where(is_lost, 1 / mass, 0), is_node)
    log_mass, is_bad = tl.log(mass), ~((left_top < INFINITY) & (right_top < INFINITY))
    for k in tl.static_range(2):
        a, b = terms[2 * k], terms[2 * k + 1]
        value = tl.where(is_lost, (a + b) - top, (a - left_top) + (b - right_top)) - log_mass
        value = tl.where(is_bad, float("nan"), tl.where(is_possible, value, -INFINITY))
        tl.store(picks + 2 * node + k, value, is_node)


def unpick_sums(
    first: Tensor, second: Tensor, columns: Tensor, batch: Transcripts, sums: Sums
) -> tuple[Tensor, Tensor]:
    (left, right), (by_picks, normalisers, *_) = _sides(first, second, batch, sums), sums
    by_node = by_picks.sum(3)
    weights = by_node * normalisers[..., 0]
    size, _, positions = by_node.shape
    # A left row has the picks of all positions, and a right row those of its own in every frame.
    picks = (
        (columns.reshape(size, 1, 2 * positions), by_picks.flatten(2)),
        (columns, by_picks.sum(1)),
    )
    gradients = []
    for own, other, axis in (left, right, 1), (right, left, 2):
        gradient = weights.movedim(axis, 1) @ other.exponentials
        row_stride, other_stride = (positions, 1) if axis == 1 else (1, positions)
        launch(
            unnormalise_rows,
            programs=size * own.values.shape[1],
            threads=_THREADS,
            **_side(own),
            **_rows("other", other.values),
            others=other.values.shape[1],
            by_node=by_node.contiguous(),
            normalisers=normalisers.contiguous(),
            row_stride=row_stride,
            other_stride=other_stride,
            gradient=gradient,
        )
        own_columns, by_own = (each.contiguous() for each in picks[axis - 1])
        launch(
            add_picks,
            programs=size * triton.cdiv(own.values.shape[1], _BLOCK.value),
            threads=_BLOCK.value,
            by_picks=by_own,
            columns=own_columns,
            column_rows=own_columns.shape[1],
            count=by_own.shape[2],
            ends=own.ends.contiguous(),
            extra=own.extra,
            rows=own.values.shape[1],
            classes=own.values.shape[2],
            gradient=gradient,
        )
        gradients.append(gradient.to(own.values.dtype))
    return gradients[0], gradients[1]


@kernel
def unnormalise_rows(
    own: tl.tensor,  # This and the next eight are a `Side`.
    own_batch_stride: tl.int64,
    own_row_stride: tl.int64,
    own_class_stride: tl.int64,
    ends: tl.tensor,
    extra: tl.int64,
    rows: tl.int64,
    classes: tl.int64,
    exponentials: tl.tensor,
    other: tl.tensor,  # [B, M, V]: the other side
    other_batch_stride: tl.int64,
    other_row_stride: tl.int64,
    other_class_stride: tl.int64,
    others: tl.int64,  # M
    by_node: tl.tensor,  # [B, T, U]: the sum of the gradients by a node's picks
    normalisers: tl.tensor,  # [B, T, U, 3]
    row_stride: tl.int64,  # among the nodes, from a row of this side to the next
    other_stride: tl.int64,  # and of the other
    gradient: tl.tensor,  # [B, N, V] float64: from that by the exponentials, to that by the rows
) -> None:
    program = tl.program_id(0).to(tl.int64)
    sequence, row = program // rows, program % rows
    count = tl.where(row - extra < tl.load(ends + sequence), classes, 0)
    first_node = sequence * rows * others + row * row_stride
    begin, are_lost = others * 0, tl.zeros((_BLOCK,), tl.int32)
    while begin < others:
        at = begin + tl.arange(0, _BLOCK)
        inverse = tl.load(normalisers + 3 * (first_node + at * other_stride) + 2, at < others, 0)
        are_lost |= (inverse != 0).to(tl.int32)
        begin += _BLOCK
    own += sequence * own_batch_stride + row * own_row_stride
    begin, end = classes * 0, others * tl.max(are_lost, 0)
    while begin < classes:
        column = begin + tl.arange(0, _BLOCK)
        place, is_read = program * classes + column, column < count
        value = tl.load(gradient + place, is_read, 0) * tl.load(exponentials + place, is_read, 0)
        partner = others * 0
        while partner < end:
            node = first_node + partner * other_stride
            factor = tl.load(normalisers + 3 * node + 2)
            if factor != 0:
                start = other + sequence * other_batch_stride + partner * other_row_stride
                x = _load(own + column * own_class_stride, is_read)
                x += _load(start + column * other_class_stride, is_read)
                share = tl.exp(x - tl.load(normalisers + 3 * node + 1)) * factor
                value -= tl.load(by_node + node) * share
            partner += 1
        tl.store(gradient + place, value, column < classes)
        begin += _BLOCK


@kernel
def add_picks(
    by_picks: tl.tensor,  # [B, N, count]
    columns: tl.tensor,  # [B, N or 1, count]
    column_rows: tl.int64,
    count: tl.int64,
    ends: tl.tensor,
    extra: tl.int64,
    rows: tl.int64,
    classes: tl.int64,
    gradient: tl.tensor,  # [B, N, V] float64: is added to
) -> None:
    """One thread adds all of a row's picks in turn, so a repeated class needs no atomic sum."""
    program, tiles = tl.program_id(0).to(tl.int64), (rows + _BLOCK - 1) // _BLOCK
    sequence, row = program // tiles, program % tiles * _BLOCK + tl.arange(0, _BLOCK)
    is_real = (row < rows) & (row - extra < tl.load(ends + sequence))
    columns += (sequence * column_rows + tl.minimum(row, column_rows - 1)) * count
    at, flat_row = count * 0, sequence * rows + row
    while at < count:
        column = tl.load(columns + at, is_real, other=-1)
        is_column = (column >= 0) & (column < classes)
        place = gradient + flat_row * classes + column
        added = tl.load(place, is_column) + tl.load(by_picks + flat_row * count + at, is_column)
        tl.store(place, added, is_column)
        at += 1
