"""Questions about all the paths through a batch of graphs."""

from typing import NamedTuple

import torch

from lattice.engine import sweeps
from lattice.engine.arguments import Integers, flag, length_vector, scores_tensor
from lattice.engine.backends import result_for, to_working_device
from lattice.engine.packing import Graphs, Packed, pack
from lattice.engine.validation import check_sweep
from lattice.errors import InputError
from lattice.semirings import Leaky, Log

_LOG = Log()


def total_score(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Log | Leaky = _LOG,
    validate: bool = True,
) -> torch.Tensor:
    """Return [B]: the log of the summed probabilities of each sequence's paths.

    Its gradient by `scores` is `posteriors`. A sequence without a path has total `-inf` and
    gradient 0.

    Args:
        scores: [B, T, C] log scores, normalised or not. An arc's label is a column.
        graphs: one `Graph` for the whole batch, a list of B graphs, or a `GraphBatch`.
        lengths: [B] steps of each sequence; T by default. Later steps are never read.
        semiring: `Log()` or `Leaky(coefficient)`.
        validate: whether to check lengths and labels, which on a GPU means waiting for it.

    >>> import lattice, torch
    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.total_score(torch.zeros(1, 3, 2), graph).exp()  # 001, 011 and 111
    tensor([3.])
    """
    return result_for(scores, sweeps.totals(*_read(scores, graphs, lengths, semiring, validate)))


def posteriors(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Log | Leaky = _LOG,
    validate: bool = True,
) -> torch.Tensor:
    """Return [B, T, C]: the probability that a path takes each label at each step.

    Padding, and a sequence without a path, are 0. The arguments are those of `total_score`. A
    backward pass through the result raises.

    >>> import lattice, torch
    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.posteriors(torch.zeros(1, 2, 2), graph)
    tensor([[[0.5000, 0.5000],
             [0.0000, 1.0000]]])
    """
    query = _read(scores, graphs, lengths, semiring, validate)
    return result_for(scores, sweeps.totals_and_posteriors(*query)[1])


def forward_scores(
    scores: torch.Tensor,
    graphs: Graphs,
    lengths: Integers | None = None,
    *,
    semiring: Log | Leaky = _LOG,
    validate: bool = True,
) -> torch.Tensor:
    """Return alpha, [B, T + 1, S]: the total of the paths that reach each state in t steps.

    S is the most states of any graph, and padding is `-inf`. In `Leaky`, step t's leak is included.
    Epsilons count towards the arc or final weight that follows them. The arguments are those of
    `total_score`. A backward pass through the result raises.

    >>> import lattice, torch
    >>> graph = lattice.Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
    >>> lattice.forward_scores(torch.zeros(1, 2, 2), graph).exp()
    tensor([[[1., 0.],
             [1., 1.],
             [1., 2.]]])
    """
    return result_for(scores, sweeps.alphas(*_read(scores, graphs, lengths, semiring, validate)))


class _Query(NamedTuple):
    scores: torch.Tensor
    graphs: Packed
    lengths: torch.Tensor
    leak: float


def _read(
    scores: torch.Tensor, graphs: Graphs, lengths: Integers | None, semiring: object, validate: bool
) -> _Query:
    scores = to_working_device(scores_tensor(scores, "scores", "B, T, C"))
    size, steps, _ = scores.shape
    if not isinstance(semiring, (Log, Leaky)):
        raise InputError(f"semiring is {semiring!r}, but must be Log() or Leaky(coefficient)")
    packed = pack(graphs, "graphs", size)
    if lengths is None:
        lengths = scores.new_full((size,), steps, dtype=torch.int64)
    lengths = length_vector(lengths, "lengths", size)
    if flag(validate, "validate"):
        lengths = check_sweep(scores, packed, lengths)
    leak = float(semiring.coefficient) if isinstance(semiring, Leaky) else 0.0
    return _Query(scores, packed, lengths, leak)
