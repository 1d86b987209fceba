"""The grids of transducers as graphs."""

import math
from collections.abc import Sequence

import torch

from lattice.errors import InputError
from lattice.graphs.band import Band
from lattice.graphs.batch import GraphBatch, from_compiled
from lattice.graphs.compiler import Compiled
from lattice.graphs.constants import constant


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
    lengths = target_lengths if torch.is_tensor(target_lengths) else torch.tensor(target_lengths)
    if lengths.dim() != 1 or (lengths.is_floating_point() and len(lengths)) or lengths.is_complex():
        raise InputError(
            f"target_lengths must be a vector of integers, but is {lengths.dtype} "
            f"with shape {list(lengths.shape)}"
        )
    if not isinstance(width, (int, torch.SymInt)) or width < 0:
        raise InputError(f"width is {width!r}, but must be an integer, 0 or more")
    lengths = lengths.long()
    state = torch.arange(width + 1, device=lengths.device)[None]
    label = torch.stack([state, state + width], dim=2)
    weight = torch.zeros_like(label, dtype=torch.float64)
    start = torch.where(state == 0, weight[:, :, 0], -math.inf)
    final = torch.where(state == lengths[:, None], weight[:, :, 0], -math.inf)
    band = Band((0, 1), label, weight)
    return from_compiled(lengths.shape[0], Compiled(lengths + 1, start, final, band))


def countdown_grid(
    target_lengths: torch.Tensor, rows: int, kinds: Sequence[tuple[int, int]]
) -> GraphBatch:
    """Return grids whose arcs may last several frames, for sweeps over anti-diagonals.

    An arc of kind k moves by `kinds[k]` = (frames, labels), with labels 0 or 1, and scores column
    `k * rows + u`. It lasts frames + labels steps: the first enters a countdown state of the row
    where it lands, and the others count down to that row's node. Those score the last column,
    `len(kinds) * rows`, which must hold zeros.

    A row's states count down in order, so its node comes last.
    """
    period = max([frames + labels for frames, labels in kinds])
    # One row's arcs: (dst - src, dst's place in the row, kind, labels emitted, columns a row).
    arcs = [(1, place, len(kinds), 0, 0) for place in range(1, period)]
    for kind, (frames, labels) in enumerate(kinds):
        place = period - frames - labels
        arcs.append((labels * period + place - (period - 1), place, kind, labels, 1))
    # A slot is an offset, and a rank among parallel arcs. `torch.compile` sorts only integers.
    keys = [
        arc[0] * len(arcs) + len([other for other in arcs[:at] if other[:2] == arc[:2]])
        for at, arc in enumerate(arcs)
    ]
    slots = {key: at for at, key in enumerate(sorted(set(keys)))}
    table = [[(0, 0, 0, 0)] * len(slots) for _ in range(period)]
    for key, arc in zip(keys, arcs, strict=True):
        table[arc[1]][slots[key]] = (*arc[2:], 1)

    device = target_lengths.device
    entries = constant(tuple(tuple(row) for row in table), torch.int64, device)
    block, emitted, stride, is_arc = entries.unbind(2)  # [period, K] each
    u = torch.arange(rows, device=device)[:, None, None]
    label = (block * rows + (u - emitted).clamp(min=0) * stride).flatten(0, 1)[None]
    weight = is_arc.double().log().repeat(rows, 1)[None]
    state, num_states = torch.arange(rows * period, device=device), (target_lengths + 1) * period
    start = (state[None] == period - 1).double().log()
    final = (state == num_states[:, None] - 1).double().log()
    band = Band(tuple(key // len(arcs) for key in slots), label, weight)
    return from_compiled(target_lengths.shape[0], Compiled(num_states, start, final, band))
