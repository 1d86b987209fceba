"""Walking K paths of each sequence back through alpha. Each thread is one walker.

A walker looks at the arcs into its state one after the other, so a step takes as many rounds as the
busiest state of a program has arcs.
"""

from typing import Any

import torch

import triton.language as tl
from lattice.kernels.interface.sweeps import MIXING, Trail, Walkers, Walks
from lattice.kernels.reference import walks as plain
from lattice.kernels.triton.jit import INFINITY, cdiv, double, helper, kernel, launch, size_class

_DRAWN_TOGETHER = tl.constexpr(128)

_RANKED_TOGETHER = (128, 1024)
"""Ranked walkers compete, so one program holds all those of a sequence."""

_FIRST_MIX, _SECOND_MIX = map(tl.constexpr, MIXING)


def draw_back(trail: Trail, walkers: Walkers, seeds: torch.Tensor) -> Walks:
    (size, count), moving = walkers.state.shape, _copy(walkers)
    arcs = walkers.state.new_full((size, count, trail.scores.shape[1]), -1)
    given = dict(
        threads=_DRAWN_TOGETHER.value,
        **_arguments(trail, moving),
        arcs=arcs,
        seeds=seeds.contiguous(),
    )
    launch(draw, size * cdiv(count, _DRAWN_TOGETHER.value), given)
    return plain.read_out(trail, moving, arcs, None)


def best_back(trail: Trail, walkers: Walkers) -> Walks:
    (size, count), steps = walkers.state.shape, trail.scores.shape[1]
    if count > _RANKED_TOGETHER[-1]:
        return plain.best_back(trail, walkers)
    moving, block = _copy(walkers), size_class(count, _RANKED_TOGETHER)
    arcs, origin = walkers.state.new_full((size, count, steps), -1), torch.zeros_like(moving.state)
    given = dict(
        threads=block,
        **_arguments(trail, moving),
        arcs=arcs,
        origin=origin,
        history=arcs.new_empty(size, steps, 2, count, dtype=torch.int32),
        BLOCK=block,
    )
    launch(keep_best, size, given)
    return plain.read_out(trail, moving, arcs, origin)


def _copy(walkers: Walkers) -> Walkers:
    return Walkers(*(part.clone(memory_format=torch.contiguous_format) for part in walkers))


def _arguments(trail: Trail, walkers: Walkers) -> dict[str, Any]:
    """Return what both kernels begin with."""
    scores, incoming = trail.scores, trail.incoming
    return {
        "scores": scores,
        "batch_stride": scores.stride(0),
        "step_stride": scores.stride(1),
        "class_stride": scores.stride(2),
        "lengths": trail.lengths.contiguous(),
        "steps": scores.shape[1],
        "classes": scores.shape[2],
        "alpha": trail.alpha.contiguous(),
        "states": trail.alpha.shape[2],
        "first_arc": incoming.first,
        "src": incoming.src,
        "label": incoming.label,
        "weight": incoming.weight,
        "graphs": len(incoming.first),
        "most_arcs": incoming.src.shape[1],
        "walker_state": walkers.state,
        "walker_score": walkers.score,
        "count": walkers.state.shape[1],
    }


@kernel
def draw(
    scores: tl.tensor,  # [B, T, C]
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    lengths: tl.tensor,  # [B], from 0 to T
    steps: tl.int64,  # T
    classes: tl.int64,  # C
    alpha: tl.tensor,  # [B, T + 1, S] logs
    states: tl.int64,  # S
    first_arc: tl.tensor,  # [G, S + 1]: this and the next three are fields of `Incoming`
    src: tl.tensor,  # [G, A]
    label: tl.tensor,  # [G, A]
    weight: tl.tensor,  # [G, A]
    graphs: tl.int64,  # G
    most_arcs: tl.int64,  # A
    walker_state: tl.tensor,  # [B, K]: is moved back
    walker_score: tl.tensor,  # [B, K]: likewise
    count: tl.int64,  # K
    arcs: tl.tensor,  # [B, K, T], full of -1: gets the arc of each step
    seeds: tl.tensor,  # [B, K]
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), (count + _DRAWN_TOGETHER - 1) // _DRAWN_TOGETHER
    sequence = program // tiles
    walker = program % tiles * _DRAWN_TOGETHER + tl.arange(0, _DRAWN_TOGETHER)
    is_walker, own, graph = walker < count, sequence * count + walker, sequence % graphs
    first_arc += graph * (states + 1)
    listed = src + graph * most_arcs, label + graph * most_arcs, weight + graph * most_arcs
    state = tl.load(walker_state + own, is_walker, other=-1)
    score = tl.load(walker_score + own, is_walker, other=0.0)
    seed = tl.load(seeds + own, is_walker, other=0)

    step = tl.load(lengths + sequence) - 1
    while step >= 0:
        row = alpha + (sequence * (steps + 1) + step) * states
        frame = scores + sequence * batch_stride + step * step_stride, class_stride, classes
        arc, end, rounds = _arcs_into(first_arc, state)
        # The arcs' values add up to the next row's alpha. Should rounding leave some of the
        # walker's number over, it takes the best arc.
        whole, left = tl.load(row + states + state, state >= 0, other=0.0), _uniform(seed + step)
        taken, gained, top = arc * 0 - 1, tl.zeros_like(score), tl.zeros_like(score) - INFINITY
        while rounds > 0:
            value, gain = _value(listed, arc, arc < end, row, frame)
            is_open = (left >= 0) & (value > -INFINITY)
            left -= tl.where(is_open, tl.exp(value - whole), 0.0)
            is_taken = is_open & ((left < 0) | (value > top))
            taken, gained = tl.where(is_taken, arc, taken), tl.where(is_taken, gain, gained)
            top = tl.maximum(top, value)
            arc += 1
            rounds -= 1
        tl.store(arcs + own * steps + step, taken, is_walker)
        state = tl.load(listed[0] + taken, taken >= 0, other=-1)
        score += gained
        step -= 1
    tl.debug_barrier()  # Every thread has read its walker before any is overwritten.
    tl.store(walker_state + own, state, is_walker)
    tl.store(walker_score + own, score, is_walker)


@kernel
def keep_best(
    scores: tl.tensor,  # These are `draw`'s, up to `arcs`.
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    lengths: tl.tensor,
    steps: tl.int64,
    classes: tl.int64,
    alpha: tl.tensor,
    states: tl.int64,
    first_arc: tl.tensor,
    src: tl.tensor,
    label: tl.tensor,
    weight: tl.tensor,
    graphs: tl.int64,
    most_arcs: tl.int64,
    walker_state: tl.tensor,
    walker_score: tl.tensor,
    count: tl.int64,
    arcs: tl.tensor,
    origin: tl.tensor,  # [B, K]: gets `Walks.origin`
    history: tl.tensor,  # [B, T, 2, K] scratch: each walker's arc, and its parent
    BLOCK: tl.constexpr,
) -> None:
    sequence, walker = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    is_walker, own, graph = walker < count, sequence * count + walker, sequence % graphs
    first_arc += graph * (states + 1)
    history += sequence * steps * 2 * count
    listed = src + graph * most_arcs, label + graph * most_arcs, weight + graph * most_arcs
    state = tl.load(walker_state + own, is_walker, other=-1)
    score = tl.load(
        walker_score + own, is_walker, other=INFINITY
    )  # A spare one is never the worst.

    length = tl.load(lengths + sequence)
    step = length - 1
    while step >= 0:
        row = alpha + (sequence * (steps + 1) + step) * states
        frame = scores + sequence * batch_stride + step * step_stride, class_stride, classes
        begin, end, rounds = _arcs_into(first_arc, state)
        best, top, second = _two_best(listed, begin, end, rounds, row, frame)
        taken, parent, before, worst = best, walker, score, tl.min(score, 0)
        if tl.max(_rival(before, top, second), 0) <= worst:
            rounds *= 0
        arc = begin
        while rounds > 0:
            value, _ = _value(listed, arc, (arc < end) & (arc != best), row, frame)
            rival = _rival(before, top, value)
            highest = tl.max(rival, 0)
            while highest > worst:  # The best rival takes the place of the worst walker.
                giver = tl.min(tl.where(rival == highest, walker, BLOCK), 0)
                is_replaced = walker == tl.max(tl.where(score == worst, walker, 0), 0)
                taken = tl.where(is_replaced, tl.max(tl.where(walker == giver, arc, 0), 0), taken)
                parent = tl.where(is_replaced, giver, parent)
                score = tl.where(is_replaced, highest, score)
                rival = tl.where(walker == giver, -INFINITY, rival)
                highest, worst = tl.max(rival, 0), tl.min(score, 0)
            arc += 1
            rounds -= 1
        tl.store(history + 2 * step * count + walker, taken, is_walker)
        tl.store(history + (2 * step + 1) * count + walker, parent, is_walker)
        state = tl.load(listed[0] + taken, taken >= 0, other=-1)
        step -= 1
    tl.debug_barrier()  # A walker now reads the history of others.
    tl.store(walker_state + own, state, is_walker)
    tl.store(walker_score + own, score, is_walker)

    step = length * 0
    while step < length:
        taken = tl.load(history + 2 * step * count + walker, is_walker, other=-1)
        tl.store(arcs + own * steps + step, taken, is_walker)
        walker = tl.load(history + (2 * step + 1) * count + walker, is_walker, other=0)
        step += 1
    tl.store(origin + own, walker, is_walker)


@helper
def _arcs_into(first_arc: tl.tensor, state: tl.tensor) -> Any:
    """Return each walker's range of arcs, and the length of the longest."""
    begin = tl.load(first_arc + state, state >= 0, other=0).to(tl.int32)
    end = tl.load(first_arc + state + 1, state >= 0, other=0).to(tl.int32)
    return begin, end, tl.max(end - begin, 0)


@helper
def _value(
    listed: tl.tuple, arc: tl.tensor, mask: tl.tensor, row: tl.tensor, frame: tl.tuple
) -> Any:
    """Return each arc's value, `-inf` if it is impossible, and its weight plus its score."""
    src, label, weight = listed
    scores, class_stride, classes = frame
    column = tl.load(label + arc, mask, other=-1)
    is_arc = (column >= 0) & (column < classes)
    own = tl.load(weight + arc, is_arc, other=-INFINITY)
    score = tl.load(scores + column * class_stride, is_arc, other=0.0).to(tl.float64)
    value = tl.load(row + tl.load(src + arc, is_arc, other=0), is_arc, other=0.0) + own + score
    return tl.where(value > -INFINITY, value, -INFINITY), own + score


@helper
def _two_best(
    listed: tl.tuple,
    arc: tl.tensor,
    end: tl.tensor,
    rounds: tl.tensor,
    row: tl.tensor,
    frame: tl.tuple,
) -> Any:
    """Return each walker's first best arc or -1, its value, and the next best value."""
    best, top = arc * 0 - 1, tl.full(arc.shape, -INFINITY, tl.float64)
    second = top
    while rounds > 0:
        value, _ = _value(listed, arc, arc < end, row, frame)
        best, second = tl.where(value > top, arc, best), tl.maximum(second, tl.minimum(value, top))
        top = tl.maximum(top, value)
        arc += 1
        rounds -= 1
    return best, top, second


@helper
def _rival(score: tl.tensor, top: tl.tensor, value: tl.tensor) -> Any:
    """Return a walker's score, had it taken the arc of `value` and not the best one, of `top`."""
    return tl.where(value > -INFINITY, score - (top - value), -INFINITY)


@helper
def _uniform(seed: tl.tensor) -> Any:
    """Return a float64 from 0 to 1, exclusive: see `MIXING`."""
    bits = _mixed(_mixed(seed.to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
    return (bits.to(tl.float64) + 0.5) * double(2.0**-32)


@helper
def _mixed(bits: tl.tensor) -> Any:
    bits = (bits ^ (bits >> 16)) * _FIRST_MIX
    bits = (bits ^ (bits >> 15)) * _SECOND_MIX
    return bits ^ (bits >> 15)
