"""The log-softmax-and-pick of logits that are sums, `left[t] + right[u]`, and its gradient.

A node's normaliser is an entry of one float64 product of exponentials. Where that underflows, the
node is *lost*, and the kernels go through its classes themselves, so the host need not find it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton.language as tl
from lattice.kernels.interface.jobs import LEAST_MASS, Sums, Transcripts, empty_sums
from lattice.kernels.triton.jit import INFINITY, Arguments, cdiv, double, helper, kernel, launch
from lattice.kernels.triton.logit_tiles import store_rounded

_THREADS = 128
_BLOCK = tl.constexpr(128)
_NODES = tl.constexpr(_THREADS)
_FRAMES = tl.constexpr(8)
_LEAST_MASS = tl.constexpr(LEAST_MASS)


class Side(NamedTuple):
    """One of the two terms, in a kernel."""

    terms: tl.tensor  # [B, N, V] of any floating type
    batch_stride: tl.tensor
    row_stride: tl.tensor
    class_stride: tl.tensor
    rows: tl.tensor  # N
    ends: tl.tensor  # [B]: rows from `ends + extra` on are padding
    extra: tl.tensor


def _arguments(
    left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts, sums: Sums
) -> Arguments:
    """Return what all the kernels share. A kernel over rows takes the left ones, then the right."""
    (size, frames, classes), lefts, rights = left.shape, left.stride(), right.stride()
    return {
        "threads": _THREADS,
        "left": left,
        "left_batch_stride": lefts[0],
        "left_row_stride": lefts[1],
        "left_class_stride": lefts[2],
        "right": right,
        "right_batch_stride": rights[0],
        "right_row_stride": rights[1],
        "right_class_stride": rights[2],
        "lengths": batch.lengths.contiguous(),
        "counts": batch.target_lengths.contiguous(),
        "size": size,
        "frames": frames,
        "positions": right.shape[1],
        "classes": classes,
        "columns": columns.contiguous(),
        "picks": sums.picks.contiguous(),
        "normalisers": sums.normalisers.contiguous(),
        "left_exp": sums.left_exp.contiguous(),
        "right_exp": sums.right_exp.contiguous(),
    }


def pick_sums(left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts) -> Sums:
    """See `Jobs.pick_sums`, and `pick_sum_nodes` for the normalisers. Padding is `-inf`."""
    (size, frames, _), positions, sums = left.shape, right.shape[1], empty_sums(left, right)
    given = _arguments(left, right, columns, batch, sums)
    given["tops"] = sums.picks.new_empty(size * (frames + positions))
    launch(exponentiate_rows, size * (frames + positions), given)
    given["masses"] = torch.bmm(sums.left_exp, sums.right_exp.mT)
    launch(pick_sum_nodes, size * cdiv(frames * positions, _THREADS), given)
    return sums


@kernel
def exponentiate_rows(
    left: tl.tensor,  # [B, T, V]
    left_batch_stride: tl.int64,
    left_row_stride: tl.int64,
    left_class_stride: tl.int64,
    right: tl.tensor,  # [B, U, V]
    right_batch_stride: tl.int64,
    right_row_stride: tl.int64,
    right_class_stride: tl.int64,
    lengths: tl.tensor,
    counts: tl.tensor,
    size: tl.int64,
    frames: tl.int64,
    positions: tl.int64,
    classes: tl.int64,
    left_exp: tl.tensor,  # gets exp(left - top), or zeros if the top is not finite
    right_exp: tl.tensor,
    tops: tl.tensor,  # gets each row's maximum; `-inf` in padding, and NaN for NaN or `+inf`
) -> None:
    program = tl.program_id(0).to(tl.int64)
    if program < size * frames:
        side = Side(left, left_batch_stride, left_row_stride, left_class_stride, frames, lengths, 0)
        top = _exponentiate(side, program, classes, left_exp)
    else:
        other = Side(
            right, right_batch_stride, right_row_stride, right_class_stride, positions, counts, 1
        )
        top = _exponentiate(other, program - size * frames, classes, right_exp)
    tl.store(tops + program, tl.where(top < INFINITY, top, float("nan")))


@helper
def _row(side: Side, flat_row: tl.tensor, classes: tl.tensor) -> Any:
    """Return a row's address, and how many classes it has: none if it is padding."""
    sequence, row = flat_row // side.rows, flat_row % side.rows
    count = tl.where(row - side.extra < tl.load(side.ends + sequence), classes, 0)
    return side.terms + sequence * side.batch_stride + row * side.row_stride, count


@helper
def _exponentiate(side: Side, flat_row: tl.tensor, classes: tl.tensor, out: tl.tensor) -> Any:
    first, count = _row(side, flat_row, classes)
    begin, highest = classes * 0, tl.full((_BLOCK,), -INFINITY, tl.float64)
    while begin < classes:
        column = begin + tl.arange(0, _BLOCK)
        x = _load(first + column * side.class_stride, column < count)
        highest = tl.maximum(highest, tl.where(x < INFINITY, x, INFINITY))
        begin += _BLOCK
    begin, top = classes * 0, tl.max(highest, 0)
    is_finite = tl.abs(top) < INFINITY
    while begin < classes:
        column = begin + tl.arange(0, _BLOCK)
        x = _load(first + column * side.class_stride, column < tl.where(is_finite, count, 0))
        share = tl.exp(x - tl.where(is_finite, top, 0))
        tl.store(out + flat_row * classes + column, share, column < classes)
        begin += _BLOCK
    return top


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
    tops: tl.tensor,
    size: tl.int64,
    masses: tl.tensor,  # [B, T, U]: the product of the exponentials
    columns: tl.tensor,  # [B, U, 2]
    frames: tl.int64,
    positions: tl.int64,
    classes: tl.int64,
    picks: tl.tensor,  # [B, T, U, 2]
    # [B, T, U, 3]: -1 / mass, and 0 unless the product serves the node. Then a lost node's own
    # maximum and the inverse of its own sum of exponentials, which is 0 for any other node.
    normalisers: tl.tensor,
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), (frames * positions + _NODES - 1) // _NODES
    sequence, own = program // tiles, program % tiles * _NODES + tl.arange(0, _NODES)
    is_node, node = own < frames * positions, sequence * frames * positions + own
    t, u = own // positions, own % positions
    left_top = tl.load(tops + sequence * frames + t, is_node, other=-INFINITY)
    right_top = tl.load(tops + size * frames + sequence * positions + u, is_node, other=-INFINITY)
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
    is_served = is_sound & (mass >= double(_LEAST_MASS))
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
    left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts, sums: Sums
) -> tuple[Tensor, Tensor]:
    given, (size, frames, positions, _) = (
        _arguments(left, right, columns, batch, sums),
        sums.picks.shape,
    )
    given["weights"] = weights = sums.picks.new_empty(size, frames, positions)
    launch(weigh_nodes, cdiv(weights.numel(), _THREADS), given)
    given["by_left"], given["by_right"] = found = (
        left.new_empty(left.shape),
        right.new_empty(right.shape),
    )
    given["left_sums"] = torch.bmm(weights, sums.right_exp)
    given["right_sums"] = torch.bmm(weights.mT, sums.left_exp)
    launch(unnormalise_rows, size * (frames + positions), given)
    launch(add_picks, size * (cdiv(frames, _THREADS) + cdiv(positions, _THREADS)), given)
    return found


@kernel
def weigh_nodes(
    picks: tl.tensor,  # [B, T, U, 2]: the gradient by them, here and below
    normalisers: tl.tensor,
    size: tl.int64,
    frames: tl.int64,
    positions: tl.int64,
    weights: tl.tensor,  # [B, T, U]: gets the gradient by the masses
) -> None:
    node = tl.program_id(0).to(tl.int64) * _NODES + tl.arange(0, _NODES)
    is_node = node < size * frames * positions
    by_node = tl.load(picks + 2 * node, is_node) + tl.load(picks + 2 * node + 1, is_node)
    tl.store(weights + node, by_node * tl.load(normalisers + 3 * node, is_node), is_node)


@kernel
def unnormalise_rows(
    left: tl.tensor,  # This and the rest, down to `right_exp`, are as in `exponentiate_rows`.
    left_batch_stride: tl.int64,
    left_row_stride: tl.int64,
    left_class_stride: tl.int64,
    right: tl.tensor,
    right_batch_stride: tl.int64,
    right_row_stride: tl.int64,
    right_class_stride: tl.int64,
    lengths: tl.tensor,
    counts: tl.tensor,
    size: tl.int64,
    frames: tl.int64,
    positions: tl.int64,
    classes: tl.int64,
    left_exp: tl.tensor,
    right_exp: tl.tensor,
    picks: tl.tensor,
    normalisers: tl.tensor,
    left_sums: tl.tensor,  # [B, T, V] float64: from the gradient by `left_exp`, to that by `left`
    right_sums: tl.tensor,
    by_left: tl.tensor,  # gets that in the type of `left`
    by_right: tl.tensor,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    a = Side(left, left_batch_stride, left_row_stride, left_class_stride, frames, lengths, 0)
    b = Side(right, right_batch_stride, right_row_stride, right_class_stride, positions, counts, 1)
    if program < size * frames:
        nodes = picks, normalisers, program * positions, positions * 0 + 1
        _unnormalise(a, b, program, classes, nodes, left_exp, left_sums, by_left)
    else:
        row = program - size * frames
        nodes = (
            picks,
            normalisers,
            row // positions * frames * positions + row % positions,
            positions,
        )
        _unnormalise(b, a, row, classes, nodes, right_exp, right_sums, by_right)


@helper
def _unnormalise(
    own: Side,
    other: Side,
    flat_row: tl.tensor,
    classes: tl.tensor,
    nodes: tl.tuple,  # the picks and normalisers, this row's first node, and the stride to its next
    exponentials: tl.tensor,
    sums: tl.tensor,
    gradient: tl.tensor,
) -> None:
    picks, normalisers, first_node, stride = nodes
    first, count = _row(own, flat_row, classes)
    begin, are_lost = classes * 0, tl.zeros((_BLOCK,), tl.int32)
    while begin < other.rows:
        at = begin + tl.arange(0, _BLOCK)
        inverse = tl.load(normalisers + 3 * (first_node + at * stride) + 2, at < other.rows, 0)
        are_lost |= (inverse != 0).to(tl.int32)
        begin += _BLOCK
    partners = other.terms + flat_row // own.rows * other.batch_stride
    begin, end = classes * 0, other.rows * tl.max(are_lost, 0)
    while begin < classes:
        column = begin + tl.arange(0, _BLOCK)
        place, is_read = flat_row * classes + column, column < count
        value = tl.load(sums + place, is_read, 0) * tl.load(exponentials + place, is_read, 0)
        partner = classes * 0
        while partner < end:
            node = first_node + partner * stride
            factor = tl.load(normalisers + 3 * node + 2)
            if factor != 0:
                x = _load(first + column * own.class_stride, is_read)
                x += _load(
                    partners + partner * other.row_stride + column * other.class_stride, is_read
                )
                share = tl.exp(x - tl.load(normalisers + 3 * node + 1)) * factor
                value -= (tl.load(picks + 2 * node) + tl.load(picks + 2 * node + 1)) * share
            partner += 1
        _store(sums, gradient, place, value, column < classes)
        begin += _BLOCK


@helper
def _store(
    sums: tl.tensor, gradient: tl.tensor, place: tl.tensor, value: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(sums + place, value, mask)
    is_wide: tl.constexpr = gradient.dtype.element_ty == tl.float64
    store_rounded(gradient + place, value if is_wide else value.to(tl.float32), mask)


@kernel
def add_picks(
    picks: tl.tensor,  # All are as in `unnormalise_rows`.
    columns: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    frames: tl.int64,
    positions: tl.int64,
    classes: tl.int64,
    left_sums: tl.tensor,
    right_sums: tl.tensor,
    by_left: tl.tensor,
    by_right: tl.tensor,
) -> None:
    """One thread adds all of a row's picks in turn, so a repeated class needs no atomic sum."""
    program, left_tiles = tl.program_id(0).to(tl.int64), (frames + _BLOCK - 1) // _BLOCK
    tiles = left_tiles + (positions + _BLOCK - 1) // _BLOCK
    sequence, tile = program // tiles, program % tiles
    picks, columns = picks + sequence * frames * positions * 2, columns + sequence * positions * 2
    if tile < left_tiles:  # A frame has the picks of all positions.
        t, at = tile * _BLOCK + tl.arange(0, _BLOCK), tile * 0
        is_real = t < tl.minimum(frames, tl.load(lengths + sequence))
        while at < 2 * positions:
            column = tl.load(columns + at + t * 0, is_real, other=-1)
            added = tl.load(picks + t * positions * 2 + at, is_real, other=0)
            _add(left_sums, by_left, sequence * frames + t, column, classes, added)
            at += 1
    else:  # A position has its own in every frame.
        u = (tile - left_tiles) * _BLOCK + tl.arange(0, _BLOCK)
        is_real = u <= tl.minimum(positions - 1, tl.load(counts + sequence))
        for k in tl.static_range(2):
            begin, added = tile * 0, tl.zeros((_BLOCK,), tl.float64)
            while begin < frames:
                for ahead in tl.static_range(_FRAMES):  # So that the loads overlap.
                    place = picks + ((begin + ahead) * positions + u) * 2 + k
                    added += tl.load(
                        place, tl.where(begin + ahead < frames, is_real, False), other=0
                    )
                begin += _FRAMES
            column = tl.load(columns + 2 * u + k, is_real, other=-1)
            _add(right_sums, by_right, sequence * positions + u, column, classes, added)


@helper
def _add(
    sums: tl.tensor,
    gradient: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    classes: tl.tensor,
    added: tl.tensor,
) -> None:
    place, is_column = row * classes + column, (column >= 0) & (column < classes)
    _store(sums, gradient, place, tl.load(sums + place, is_column) + added, is_column)
