"""Lattice-free maximum mutual information."""

import math
from functools import partial

import torch

from lattice._checks import (
    Integers,
    flag,
    instance,
    length_vector,
    number,
    read_reduction,
    require_like_scores,
    scores_tensor,
)
from lattice._tensors import moved, widened
from lattice._torch import is_eager
from lattice.engine.call import make_query, result_for, to_working_device
from lattice.engine.queries.totals import totals
from lattice.engine.validation import checked_graphs
from lattice.graphs.batch import Graphs
from lattice.graphs.graph import Graph
from lattice.losses.base import OwnsWeights
from lattice.losses.lfmmi_guards import (
    LIMIT,
    apply_failure_policy,
    check_lfmmi,
    clamp_finite,
    is_within_limit,
)
from lattice.semirings import LOG, Leaky, Semiring


def lfmmi_loss(
    scores: torch.Tensor,
    lengths: Integers,
    num_graphs: Graphs,
    den_graph: Graph,
    leaky_coefficient: float = 1e-5,
    reduction: str | int = "mean",
    *,
    l2: float = 0.0,
    xent: float = 0.0,
    out_of_range: float = 0.0,
    failure_loss: float | None = 10.0,
    xent_scores: torch.Tensor | None = None,
    validate: bool = True,
) -> torch.Tensor:
    """Return the denominator's total, in `Leaky`, minus the numerator's, in `Log`.

    Finite scores are clamped to +-30, and the gradient passes through the clamp unchanged.

    Args:
        scores: [B, T, D], a network's output for each pdf. They need no normalising.
        lengths: [B] frames of each sequence.
        num_graphs: the numerator of each sequence, as a list or a `GraphBatch`.
        den_graph: the denominator.
        leaky_coefficient: the denominator's leak. 0 means `Log`.
        reduction: "none", "sum", or "mean": the sum divided by all frames.
        l2: adds `0.5 * l2 * sum(scores^2)`.
        xent: adds `-xent * sum(numerator posteriors * xent_scores)`. The posteriors are detached.
        out_of_range: adds `0.5 * out_of_range * sum(max(|scores| - 30, 0)^2)`.
        failure_loss: what a frame counts if its sequence's numerator or denominator total is not
            finite. That sequence gets gradient 0, and a warning names it. `None` lets `inf` or
            NaN through.
        xent_scores: [B, T, D], the log-softmax of a second head. Needed if `xent` is not 0.
        validate: whether to check lengths and labels and to warn, which synchronises a GPU.

    >>> anything = Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    >>> zero_one = Graph.from_arcs([(0, 1, 0), (1, 2, 1)], final=2)
    >>> lfmmi_loss(torch.zeros(1, 2, 2), [2], [zero_one], anything)  # ln 2 for each frame
    tensor(0.6932)
    """
    graphs = num_graphs, instance(den_graph, Graph, "den_graph")
    semirings = LOG, Leaky(number(leaky_coefficient, "leaky_coefficient", least=0))
    options = l2, xent, out_of_range, failure_loss, xent_scores, validate
    return mmi_loss(scores, lengths, graphs, semirings, read_reduction(reduction), *options)


def mmi_loss(
    scores: torch.Tensor,
    lengths: Integers,
    graphs: tuple[Graphs, Graph],
    semirings: tuple[Semiring, Semiring],
    reduction: str,
    l2: float = 0.0,
    xent: float = 0.0,
    out_of_range: float = 0.0,
    failure_loss: float | None = 10.0,
    xent_scores: torch.Tensor | None = None,
    validate: bool = True,
) -> torch.Tensor:
    """`lfmmi_loss`, with the graphs and the semiring of the numerators and of the denominator."""
    x = widened(to_working_device(scores_tensor(scores, "scores", "B, T, D")))
    size, steps, classes = x.shape
    lengths = moved(length_vector(lengths, "lengths", size), x.device)
    numerators = checked_graphs(graphs[0], "num_graphs", x)
    denominator = checked_graphs(graphs[1], "den_graph", x)
    l2, out_of_range = number(l2, "l2", least=0), number(out_of_range, "out_of_range", least=0)
    xent = number(xent, "xent", least=0)
    if xent != 0:
        require_like_scores(xent_scores, "xent_scores", "B, T, D", scores)

    failure_loss = None if failure_loss is None else number(failure_loss, "failure_loss")

    has_terms, precise = l2 != 0 or out_of_range != 0 or xent != 0, x.dtype == torch.float64
    clamped = x if not has_terms and is_within_limit(x) else clamp_finite(x)
    den, _ = totals(make_query(clamped, denominator, lengths, semirings[1], precise))
    query = make_query(clamped, numerators, lengths, semirings[0], precise)
    num, posteriors = totals(query, with_posteriors=xent != 0)
    if flag(validate, "validate"):
        weights = None if query.weights is None else query.weights.detach()
        given = num.detach(), den.detach(), weights, numerators[0], denominator[0]
        lengths = check_lfmmi(lengths, *given, steps, classes, failure_loss)
    losses = den - num
    is_on_host = losses.is_cpu and is_eager(losses)
    if has_terms or not (is_on_host and math.isfinite(sum(losses.tolist()))):
        losses, is_sound = apply_failure_policy(losses, lengths, num, den, failure_loss)

    if l2 != 0 or out_of_range != 0:
        is_real = (torch.arange(steps, device=x.device) < lengths[:, None]) & is_sound[:, None]
        real = torch.where(is_real[:, :, None] & x.isfinite(), x, 0.0).double()
        if l2 != 0:
            losses = losses + 0.5 * l2 * real.square().sum((1, 2))
        if out_of_range != 0:
            excess = (real.abs() - LIMIT).clamp(min=0)
            losses = losses + 0.5 * out_of_range * excess.square().sum((1, 2))
    if xent != 0 and xent_scores is not None:
        shares = torch.where(is_sound[:, None, None], posteriors.detach(), 0.0)
        head = torch.where(shares > 0, xent_scores.to(x.device), 0.0)
        losses = losses - xent * (shares * head).sum((1, 2), dtype=torch.float64)
    if reduction == "mean":
        frames = max(sum(lengths.tolist()), 1) if is_on_host else lengths.sum().clamp(min=1)
        return result_for(scores, losses.sum() / frames)
    return result_for(scores, losses if reduction == "none" else losses.sum())


class LFMMILoss(
    OwnsWeights, function=lfmmi_loss, den_graph=partial(instance, kind=Graph, name="den_graph")
):
    """`lfmmi_loss` as a module. The denominator follows the scores to any device by itself.

    >>> anything = Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    >>> zero_one = Graph.from_arcs([(0, 1, 0), (1, 2, 1)], final=2)
    >>> LFMMILoss(anything)(torch.zeros(1, 2, 2), [2], [zero_one])
    tensor(0.6932)
    """

    den_graph = property(OwnsWeights._rebuilt, OwnsWeights._own)

    def forward(
        self,
        scores: torch.Tensor,
        lengths: Integers,
        num_graphs: Graphs,
        xent_scores: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._call(scores, lengths, num_graphs, xent_scores=xent_scores)
