"""Markov chains: the graphs of hidden Markov models and of linear-chain CRFs."""

import functools
import math

import numpy as np
import torch
from torch.nn.functional import pad

from lattice._checks import floating
from lattice._tensors import moved
from lattice.errors import InputError
from lattice.graphs.batch import GraphBatch, as_graph_batch
from lattice.graphs.layouts.afresh import from_weights
from lattice.graphs.layouts.compiler import GraphTensors
from lattice.graphs.layouts.dense import Dense

Tensor = torch.Tensor


def markov_chain(
    transitions: Tensor, start: Tensor | None = None, final: Tensor | None = None
) -> GraphBatch:
    """Return the graph of an HMM or a CRF with S states, from log weights. `-inf` forbids.

    The states z_1 to z_T score `start[z_1]`, each `transitions[z_t, z_t+1]`, `final[z_T]` and each
    `scores[t, z_t]`. Labels are the states' numbers, so `posteriors` are the states' marginals and
    a best path's `labels` are Viterbi's. A sequence of length 0 has total 0.

    Before its first step a path is in one more state, number S. The arcs are the S * S transitions,
    row by row, and then the S arcs from that state, which weigh `start`.

    Gradients reach all three arguments. As in a `Graph`, a parameter is read afresh at each use,
    but what was computed from one keeps its value. Building takes a few tensor operations, which
    `torch.compile` traces. If no argument has a batch axis, the result serves a batch of any size.

    Args:
        transitions: [S, S] or [B, S, S], from a row's state to a column's.
        start: [S] or [B, S]; zeros by default.
        final: likewise.

    >>> import lattice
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

    build = functools.partial(_chain_tensors, size)
    chain = from_weights(size, build, matrix=matrix, first=first, last=last)
    return as_graph_batch(chain, serves_all=not sizes)


def _chain_tensors(size: int, matrix: Tensor, first: Tensor, last: Tensor) -> GraphTensors:
    states = matrix.shape[-1]
    first, last = (moved(each, matrix.device).double() for each in (first, last))
    rows = matrix.double().expand(size, -1, -1), first.unsqueeze(-2).expand(size, -1, -1)
    label = torch.arange(states, device=matrix.device).expand(size, -1)
    return GraphTensors(
        num_states=label.new_full((size,), states + 1),
        start=pad(last.new_zeros(size, 1), (states, 0), value=-math.inf),
        final=pad(last.expand(size, -1), (0, 1)),
        arcs=Dense(label, torch.cat(rows, 1)),
    )


def _as_tensor(given: object) -> object:
    return torch.from_numpy(given.copy()) if isinstance(given, np.ndarray) else given


def _ends(given: Tensor | None, name: str, matrix: Tensor) -> Tensor:
    """Return [S] or [B, S]."""
    states = matrix.shape[-1]
    if given is None:
        return matrix.new_zeros(states, dtype=torch.float64)
    weights = floating(_as_tensor(given), name, "S", "B, S")
    if weights.shape[-1] != states:
        raise InputError(f"{name} has shape {list(weights.shape)}, but there are {states} states")
    return weights
