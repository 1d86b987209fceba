"""Walking K paths of each sequence back through alpha, all of them one step at a time."""

import math

import torch
from torch import Tensor

from lattice.kernels.interface.sweeps import MIXING, Trail, Walkers, Walks


class _Choices:
    """The D arcs into the state of each walker, at one step. All fields are [B, K, D]."""

    def __init__(self, trail: Trail, state: Tensor, step: int) -> None:
        first = _look_up(trail.incoming.first, state.clamp(min=0))[:, :, None]
        end = _look_up(trail.incoming.first, state + 1)[:, :, None]
        place = first + torch.arange(max(int((end - first).max()), 1), device=state.device)
        self.arc = torch.where(place < end, place, 0)
        label = _look_up(trail.incoming.label, self.arc)
        is_arc = (place < end) & (label >= 0) & (label < trail.scores.shape[2])
        weight = _look_up(trail.incoming.weight, self.arc)
        score = _look_up(trail.scores[:, step], label * is_arc).double()
        alpha = _look_up(trail.alpha[:, step], _look_up(trail.incoming.src, self.arc))
        value = (alpha + weight) + score
        self.gain = weight + score
        self.value = torch.where(is_arc & (value > -math.inf), value, -math.inf)


def draw_back(trail: Trail, walkers: Walkers, seeds: Tensor) -> Walks:
    state, score = walkers
    arcs = state.new_full((*state.shape, trail.scores.shape[1]), -1)
    for step in reversed(range(arcs.shape[2])):
        choices = _Choices(trail, state, step)
        moves = (step < trail.lengths[:, None]) & (state >= 0)
        taken = drawn_places(choices.value, (seeds + step)[:, :, None])
        is_stuck = choices.value.amax(2) == -math.inf
        arc = choices.arc.gather(2, taken)[:, :, 0].masked_fill(is_stuck, -1)
        arcs[:, :, step] = torch.where(moves, arc, -1)
        score = torch.where(moves, score + choices.gain.gather(2, taken)[:, :, 0], score)
        state = torch.where(moves, along(trail.incoming.src, arc), state)
    return read_out(trail, Walkers(state, score), arcs, None)


def best_back(trail: Trail, walkers: Walkers) -> Walks:
    state, score = walkers
    size, count = state.shape
    arcs = state.new_full((size, count, trail.scores.shape[1]), -1)
    own = torch.arange(count, device=state.device).expand(size, -1)
    parents = own[:, :, None].expand_as(arcs).clone()
    for step in reversed(range(arcs.shape[2])):
        choices = _Choices(trail, state, step)
        value, order = choices.value.sort(dim=2, descending=True, stable=True)
        rivals = score[:, :, None] - (value[:, :, :1] - value)
        rivals = torch.where(value > -math.inf, rivals, -math.inf)
        best, kept = (
            part[:, :count] for part in rivals.flatten(1).sort(descending=True, stable=True)
        )
        arc = choices.arc.gather(2, order).flatten(1).gather(1, kept)
        moves = (step < trail.lengths[:, None]) & (best > -math.inf)
        state = torch.where(step < trail.lengths[:, None], -1, state)
        arcs[:, :, step] = torch.where(moves, arc, -1)
        parents[:, :, step] = torch.where(moves, kept // value.shape[2], own)
        score = torch.where(moves, best, score)
        state = torch.where(moves, along(trail.incoming.src, arc), state)
    for step in range(arcs.shape[2]):
        arcs[:, :, step], own = arcs[:, :, step].gather(1, own), parents[:, :, step].gather(1, own)
    return read_out(trail, Walkers(state, score), arcs, own)


def read_out(trail: Trail, walkers: Walkers, arcs: Tensor, origin: Tensor | None) -> Walks:
    """Return `Walks`, given [B, K, T] indices into `Incoming`."""
    incoming = trail.incoming
    labels, states = along(incoming.label, arcs), along(incoming.dst, arcs)
    numbers = along(incoming.number.int(), arcs if trail.with_arcs else arcs[:, :, :0])
    return Walks(walkers, origin, labels, states, numbers)


def drawn_places(logs: Tensor, seeds: Tensor) -> Tensor:
    """Return a place of `logs` [..., N] for each of `seeds` [..., M], drawn from their softmax."""
    # On a GPU, only a running sum of integers is deterministic.
    ends = (logs.softmax(-1).nan_to_num(0) * 2.0**52).long().cumsum(-1)
    point = (uniform(seeds) * ends[..., -1:]).long()
    return torch.searchsorted(ends, point, right=True).clamp(max=ends.shape[-1] - 1)


def uniform(seeds: Tensor) -> Tensor:
    """Return a float64 from 0 to 1, exclusive, for each int64 of `seeds`."""

    def mixed(bits: Tensor) -> Tensor:
        bits = bits & (2**32 - 1)
        bits = (bits ^ (bits >> 16)) * MIXING[0] & (2**32 - 1)
        bits = (bits ^ (bits >> 15)) * MIXING[1] & (2**32 - 1)
        return bits ^ (bits >> 15)

    return (mixed(mixed(seeds) ^ (seeds >> 32)).double() + 0.5) * 2.0**-32


def along(table: Tensor, places: Tensor) -> Tensor:
    """Return `table` [B or 1, N] at `places` [B, ...], and -1 where those are -1."""
    return _look_up(table, places.clamp(min=0)).masked_fill_(places < 0, -1)


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    return table.expand(len(places), -1).gather(1, places.flatten(1)).view(places.shape)
