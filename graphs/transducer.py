"""The grids of transducers as graphs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lattice._checks import shaped_integers, whole
from lattice._tensors import constant
from lattice.graphs.batch import GraphBatch, as_graph_batch
from lattice.graphs.layouts.band import Band, BandTensors
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.compiler import GraphTensors


def transducer_grid(target_lengths: torch.Tensor, width: int) -> GraphBatch:
    """Return the transducer graph of each sequence, given [B] lengths from 0 to `width`.

    State u has emitted u labels. Paths start in state 0 and end in state `target_lengths[b]`.
    Scores have `2 * (width + 1)` columns: the blank keeps u and scores column u, and the label
    moves to u + 1 and scores column `width + 1 + u`.

    For the regular RNN-T a step is an anti-diagonal: step n holds the scores of the nodes
    (n - u, u), `-inf` off the grid, and there are T + U steps. If a step is a frame, the same
    graph is the modified transducer, which emits at most one label a frame.

    >>> transducer_grid(torch.tensor([2]), 2)[0].label
    tensor([0, 1, 3, 2, 4])
    """
    lengths, width = shaped_integers(target_lengths, "target_lengths", "B"), whole(width, "width")
    state = torch.arange(width + 1, device=lengths.device)[None]
    label = torch.stack([state, state + width], dim=2)
    weight = torch.zeros_like(label, dtype=torch.float64)
    start = torch.where(state == 0, weight[:, :, 0], -math.inf)
    final = torch.where(state == lengths[:, None], weight[:, :, 0], -math.inf)
    return grid_batch(BandTensors(lengths + 1, start, final, label, weight))


def grid_batch(tensors: BandTensors) -> GraphBatch:
    """Return `transducer_grid`, given its tensors."""
    num_states, start, final, label, weight = tensors
    graphs = GraphTensors(num_states, start, final, Band((0, 1), label, weight))
    return as_graph_batch(CompiledBatch(num_states.shape[0], graphs))


class Move(NamedTuple):
    """How far one kind of a transducer's arcs advances."""

    frames: int
    labels: int  # 0 or 1


class _Arc(NamedTuple):
    """An arc into one of a position's states. It scores column `kind * positions + u * stride`."""

    offset: int  # dst - src
    dst: int  # among the position's states
    kind: int
    labels: int  # emitted, so that the arc left the position `u = dst's position - labels`
    stride: int


def countdown_grid(
    target_lengths: torch.Tensor, positions: int, moves: Sequence[Move]
) -> GraphBatch:
    """Return grids whose arcs may last several frames, for sweeps over anti-diagonals.

    An arc of kind k leaves position u by `moves[k]`, and scores column `k * positions + u`. It
    lasts `frames + labels` steps: the first enters a countdown state of the position where it
    lands, and the others count down to that position's node. Those score the last column,
    `len(moves) * positions`, which must hold zeros.

    A position's states count down in order, so its node comes last.
    """
    period = max([move.frames + move.labels for move in moves])
    arcs = [_Arc(1, dst, kind=len(moves), labels=0, stride=0) for dst in range(1, period)]
    for kind, move in enumerate(moves):
        dst = period - move.frames - move.labels
        offset = move.labels * period + dst - (period - 1)
        arcs.append(_Arc(offset, dst, kind=kind, labels=move.labels, stride=1))
    # A slot is an offset, and a number among parallel arcs. `torch.compile` sorts only integers.
    ends = [(arc.offset, arc.dst) for arc in arcs]
    keys = [
        arc.offset * len(arcs) + len([other for other in ends[:at] if other == ends[at]])
        for at, arc in enumerate(arcs)
    ]
    slots = {key: at for at, key in enumerate(sorted(set(keys)))}
    table = [[(0, 0, 0, 0)] * len(slots) for _ in range(period)]
    for key, arc in zip(keys, arcs, strict=True):
        table[arc.dst][slots[key]] = (arc.kind, arc.labels, arc.stride, 1)

    device = target_lengths.device
    entries = constant(tuple(tuple(by_slot) for by_slot in table), torch.int64, device)
    kinds, emitted, stride, is_arc = entries.unbind(2)  # [period, K] each
    u = torch.arange(positions, device=device)[:, None, None]
    label = (kinds * positions + (u - emitted).clamp(min=0) * stride).flatten(0, 1)[None]
    weight = is_arc.double().log().repeat(positions, 1)[None]
    state = torch.arange(positions * period, device=device)
    num_states = (target_lengths + 1) * period
    start = (state[None] == period - 1).double().log()
    final = (state == num_states[:, None] - 1).double().log()
    band = Band(tuple(key // len(arcs) for key in slots), label, weight)
    tensors = GraphTensors(num_states, start, final, band)
    return as_graph_batch(CompiledBatch(target_lengths.shape[0], tensors))
