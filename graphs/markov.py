"""Markov chains: the graphs of hidden Markov models and of linear-chain CRFs."""

import math

import numpy as np
import torch
from torch import Tensor

from lattice._checks import floating
from lattice._tensors import moved, near_float64, remembered
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch
from lattice.graphs.structure.base import Batch
from lattice.graphs.structure.of_tensors import Chain
from lattice.graphs.weights import watch_over


def markov_chain(
    transitions: Tensor, start: Tensor | None = None, final: Tensor | None = None
) -> GraphBatch:
    """Return the graph of an HMM or a CRF with S states, from log weights. `-inf` forbids.

    The states z_1 to z_T score `start[z_1]`, each `transitions[z_t, z_t+1]`, `final[z_T]` and each
    `scores[t, z_t]`. Labels are the states' numbers, so `posteriors` are the states' marginals and
    a best path's `labels` are Viterbi's. A sequence of length 0 has total 0.

    Before its first step a path is in one more state, number S. The arcs are the S * S transitions,
    row by row, and then the S arcs from that state, which weigh `start`.

    Gradients reach all three arguments. Like a `Graph`, a chain copies them, so build one of
    parameters in `forward`. That takes a few tensor operations, which
    `torch.compile` traces. If no argument has a batch axis, the result serves a batch of any size.

    Args:
        transitions: [S, S] or [B, S, S], from a row's state to a column's.
        start: [S] or [B, S]; zeros by default.
        final: likewise.

    >>> chain = markov_chain(torch.tensor([[0.9, 0.1], [0.0, 1.0]]).log(), torch.eye(2)[0].log())
    >>> lattice.posteriors(torch.zeros(1, 2, 2), chain)
    tensor([[[1.0000, 0.0000],
             [0.9000, 0.1000]]])
    """
    matrix = floating(_as_tensor(transitions), "transitions", "S, S", "B, S, S")
    states = matrix.shape[-1]
    if matrix.shape[-2] != states or states == 0:
        raise InputError(
            f"transitions must be square and not empty, but has shape {list(matrix.shape)}"
        )
    first, last = _ends(start, "start", matrix), _ends(final, "final", matrix)
    sizes = [each.shape[0] for each in (matrix.select(-1, 0), first, last) if each.dim() == 2]
    size = sizes[0] if sizes else 1
    if any(each != size for each in sizes):
        shapes = f"{list(matrix.shape)}, {list(first.shape)} and {list(last.shape)}"
        raise InputError(f"transitions, start and final need one batch size, but have {shapes}")

    batch, weights = chain_unchecked(matrix, first, last, size)
    watch = watch_over(weights, matrix, first, last)
    return GraphBatch._of(batch, weights, size if sizes else None, [watch])


def chain_unchecked(
    transitions: Tensor, start: Tensor, final: Tensor, size: int = 1
) -> tuple[Batch, Tensor]:
    """Return `size` chains. Their weights are 2 S + 2 of the states, and then those of the arcs."""
    matrix = near_float64(transitions)
    states, device = matrix.shape[-1], matrix.device
    begins, ends = _last_state(states, matrix.dtype, device)
    parts = [begins, moved(final, device), ends, matrix.flatten(-2), moved(start, device)]
    if max([part.dim() for part in parts]) == 1:
        return Batch(Chain(states)), torch.cat(parts).double().unsqueeze(0)
    return Batch(Chain(states)), torch.cat([part.expand(size, -1) for part in parts], 1).double()


@remembered
def _last_state(states: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the start weights, which allow only state S, and that state's final weight."""
    zero = torch.zeros(1, dtype=dtype, device=device)
    return torch.cat([zero.new_full((states,), -math.inf), zero]), zero


def _as_tensor(given: object) -> object:
    return torch.from_numpy(given.copy()) if isinstance(given, np.ndarray) else given


def _ends(given: Tensor | None, name: str, matrix: Tensor) -> Tensor:
    """Return [S] or [B, S]."""
    states = matrix.shape[-1]
    if given is None:
        return matrix.new_zeros(states)
    weights = floating(_as_tensor(given), name, "S", "B, S")
    if weights.shape[-1] != states:
        raise InputError(f"{name} has shape {list(weights.shape)}, but there are {states} states")
    return weights
