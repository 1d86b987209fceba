"""Cutting the real nodes of a batch into tiles: blocks of sequences, frames and positions."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lattice._tensors import moved, rows_at, widened

_MOST_PADDING = 1.25
"""Sequences share a tile while its nodes are at most this many times the real ones."""


class Group(NamedTuple):
    """Short sequences that share one tile, or a long one that has several."""

    members: list[int]
    frames: int
    positions: int


class Tile(NamedTuple):
    encoded: Tensor  # [N, frames, E], widened
    predicted: Tensor  # [N, positions, P], widened
    members: Tensor  # [N]
    first_frame: int
    first_position: int


def group_sequences(frames: list[int], positions: list[int], nodes: int) -> list[Group]:
    """Return the sequences that have a frame, in groups of like size."""
    groups: list[Group] = []
    real = 0
    for member in sorted(
        range(len(frames)), key=lambda at: (positions[at], frames[at]), reverse=True
    ):
        own = frames[member] * positions[member]
        if own == 0:
            continue
        if groups:
            last = groups[-1]
            joined = Group(
                [*last.members, member], max(last.frames, frames[member]), last.positions
            )
            padded = len(joined.members) * joined.frames * joined.positions
            if padded <= min(nodes, _MOST_PADDING * (real + own)):
                groups[-1], real = joined, real + own
                continue
        groups.append(Group([member], frames[member], positions[member]))
        real = own
    # A joiner may broadcast a tensor of its own over a tile of the whole batch, so keep the order.
    return [each._replace(members=sorted(each.members)) for each in groups]


def cut(
    encoded: Tensor, predicted: Tensor, frames: list[int], positions: list[int], nodes: int
) -> Iterator[Tile]:
    """Yield tiles of at most `nodes` nodes, for sequences with so many `frames` and `positions`.

    The inputs are gathered once and then split, since a slice's gradient has the size of the whole.
    They are widened, so that the tiles' gradients are added up in float32.
    """
    groups = group_sequences(frames, positions, nodes)
    if not groups:
        return
    by_frame = _gather(encoded, frames, [(each.members, each.frames) for each in groups])
    by_position = _gather(predicted, positions, [(each.members, each.positions) for each in groups])
    for group, left, right in zip(groups, by_frame, by_position, strict=True):
        # A tile has about the grid's proportions, so that few tiles touch the likely paths.
        most_positions = max(math.isqrt(nodes * group.positions // group.frames), 1)
        height = _even(group.positions, min(most_positions, nodes))
        width = _even(group.frames, nodes // height)
        members = moved(torch.tensor(group.members, device="cpu"), encoded.device)
        pieces = right.split(height, dim=1)
        for i, some_frames in enumerate(left.split(width, dim=1)):
            for j, some_positions in enumerate(pieces):
                yield Tile(some_frames, some_positions, members, i * width, j * height)


def _even(size: int, most: int) -> int:
    """Return the length of the fewest like pieces, each at most `most`."""
    return math.ceil(size / math.ceil(size / most))


def _gather(values: Tensor, sizes: list[int], groups: list[tuple[list[int], int]]) -> list[Tensor]:
    """Return [N, length, D] for each group. A short sequence is padded with its own end."""
    ends, stride = np.array(sizes)[:, None] - 1, values.shape[1]
    places = [
        np.array(members)[:, None] * stride + np.minimum(np.arange(length), ends[members])
        for members, length in groups
    ]
    index = moved(torch.from_numpy(np.concatenate(places, axis=None)), values.device)
    gathered = rows_at(widened(values.flatten(0, 1)), index)
    parts = gathered.split([each.size for each in places])
    return [part.unflatten(0, each.shape) for part, each in zip(parts, places, strict=True)]
