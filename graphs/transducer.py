"""The grids of transducers as graphs."""

import math
from typing import NamedTuple

import torch

from lattice._checks import shaped_integers, whole
from lattice._tensors import near_float64, remembered
from lattice.graphs.batch import GraphBatch
from lattice.graphs.expand.periodic import LAST, Period
from lattice.graphs.expand.unit import CERTAIN, NEVER


class Move(NamedTuple):
    """How far one kind of a transducer's arcs advances. A kind that does not advance is no arc."""

    frames: int
    labels: int  # 0 or 1


BLANK_OR_LABEL = Move(frames=1, labels=0), Move(frames=0, labels=1)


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
    batch, weights = grid_period(BLANK_OR_LABEL).expand(None, near_float64(lengths).clone(), width)
    return GraphBatch._of(batch, weights, lengths.shape[0])


@remembered
def grid_period(moves: tuple[Move, ...]) -> Period:
    """Return the period of grids whose arcs may last several frames, for steps of anti-diagonals.

    An arc of kind k leaves position u by `moves[k]`, and scores column `k * positions + u`. It
    lasts `frames + labels` steps: the first enters a countdown state of the position where it
    lands, and the others count down to that position's node, which is its last state. Those score
    the column `len(moves) * positions`, which must hold zeros.
    """
    period = max([move.frames + move.labels for move in moves])
    # Each arc is its offset, the state that it enters, and the three terms of its label.
    arcs = [(1, dst, (0, len(moves), 0)) for dst in range(1, period)]
    for kind, (frames, labels) in enumerate(moves):
        if (dst := period - frames - labels) < period:
            arcs.append((labels * period + dst - (period - 1), dst, (1, kind, -labels)))
    # A slot is an offset, and a number among parallel arcs. `torch.compile` sorts only integers.
    ends = [arc[:2] for arc in arcs]
    keys = [
        offset * len(arcs) + len([other for other in ends[:at] if other == ends[at]])
        for at, (offset, _, _) in enumerate(arcs)
    ]
    slots = sorted(set(keys))
    filled = {(dst, key): terms for key, (_, dst, terms) in zip(keys, arcs, strict=True)}
    label = tuple(
        tuple(
            tuple(filled.get((dst, key), (0, 0, 0))[term] for key in slots) for dst in range(period)
        )
        for term in range(3)
    )
    never, certain = (NEVER, CERTAIN), (CERTAIN, CERTAIN)
    by_slot = tuple(
        certain if (dst, key) in filled else never for dst in range(period) for key in slots
    )
    finals = ((never,) * period,) * LAST + ((never,) * (period - 1) + (certain,),) * LAST
    offsets = tuple(key // len(arcs) for key in slots)
    return Period(offsets, 0, label, ((by_slot,) * 2 * LAST, finals), (0.0, -math.inf))
