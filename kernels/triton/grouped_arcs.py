"""The arcs of a shared graph, regrouped so that a thread reads four of them in a few wide loads.

Each slice of `Slices` is padded to whole groups, with arcs of weight zero from state 0 and column
0. An arc whose label is no column becomes such padding too, so a sweep tests nothing for an arc.
Within a slice, a rank has 16 bytes side by side: four states, four labels, or two weights.
"""

from typing import Any, NamedTuple

import torch

import triton.language as tl
from lattice.graphs.layouts.sparse import SLICE, Slices
from lattice.kernels.triton.formats import Format
from lattice.kernels.triton.jit import helper, kernel, launch

GROUP = tl.constexpr(4)

_SLICE = tl.constexpr(SLICE)
_MOST_PADDING = tl.constexpr((GROUP.value - 1) * SLICE)
"""The slots by which a slice can grow. Each gets them all, so the host need not know its degree."""


class Grouped(NamedTuple):
    """What takes the place of these fields of `Slices`."""

    other: torch.Tensor  # [1, N] int32
    label: torch.Tensor  # [1, N] int32
    weight: torch.Tensor  # [1, N] words


def group(slots: Slices, classes: int, numbers: Format) -> Grouped:
    """Regroup the arcs of one graph, for a format of one word and for at least one column."""
    slices = slots.first.shape[1] - 1
    shape = 1, slots.other.shape[1] + slices * _MOST_PADDING.value
    grouped = Grouped(*(like.new_empty(shape) for like in (slots.other, slots.label, slots.first)))
    given = dict(
        threads=GROUP.value * SLICE,
        weight=slots.weight.contiguous(),
        other=slots.other.contiguous(),
        label=slots.label.contiguous(),
        first_slot=slots.first.contiguous(),
        classes=classes,
        **{f"new_{name}": each for name, each in grouped._asdict().items()},
        numbers=numbers,
    )
    launch(group_slices, slices, given)
    return grouped


@kernel
def group_slices(
    weight: tl.tensor,  # [N] logs
    other: tl.tensor,  # [N]
    label: tl.tensor,  # [N]
    first_slot: tl.tensor,  # [R / SLICE + 1]
    classes: tl.int64,
    new_other: tl.tensor,
    new_label: tl.tensor,
    new_weight: tl.tensor,
    numbers: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64)
    begin, end = tl.load(first_slot + own), tl.load(first_slot + own + 1)
    at = tl.arange(0, GROUP * _SLICE)
    k, lane = at // _SLICE, at % _SLICE
    while begin < end:
        column = tl.load(label + begin + at, begin + at < end, other=-1)
        is_arc = (column >= 0) & (column < classes)
        place = begin + own * _MOST_PADDING
        tl.store(new_label + place + lane * GROUP + k, tl.where(is_arc, column, 0))
        tl.store(new_other + place + lane * GROUP + k, tl.load(other + begin + at, is_arc, other=0))
        word = numbers.pack(numbers.load_log(weight, begin + at, is_arc))
        tl.store(new_weight + place + k // 2 * 2 * _SLICE + lane * 2 + k % 2, word)
        begin += GROUP * _SLICE


@helper
def first_groups(first_slot: tl.tensor, rank: tl.tensor, is_state: tl.tensor) -> Any:
    """Return where each rank's first group lies among states or labels, and among weights."""
    own, lane = (rank // _SLICE).to(tl.int64), rank % _SLICE
    begin = tl.load(first_slot + own, is_state, other=0) + own * _MOST_PADDING
    return begin + lane * GROUP, begin + lane * 2


@helper
def _load_16_bytes(places: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> Any:
    BYTES: tl.constexpr = places.dtype.element_ty.primitive_bitwidth // 8
    tile = tl.multiple_of(places[:, None] + tl.arange(0, 16 // BYTES), (BYTES, 16))
    return tl.load(tile, mask[:, None], other=other)


@helper
def load_integers(places: tl.tensor, mask: tl.tensor) -> Any:
    """Return a tuple of the group's states or labels."""
    even, odd = tl.split(tl.reshape(_load_16_bytes(places, mask, 0), (places.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@helper
def load_weights(places: tl.tensor, mask: tl.tensor, numbers: tl.constexpr) -> Any:
    """Return a tuple of the group's weights."""
    weights = ()  # type: Any
    for half in tl.static_range(2):
        words = _load_16_bytes(places + half * 2 * _SLICE, mask, numbers.ZERO_WORD)
        first, second = tl.split(words)
        weights += (numbers.unpack(first), numbers.unpack(second))
    return weights
