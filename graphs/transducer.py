"""The RNN-T grid as a graph."""

import math

import torch

from lattice.errors import InputError
from lattice.graphs.band import Band
from lattice.graphs.batch import GraphBatch, from_compiled
from lattice.graphs.compiler import Compiled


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
