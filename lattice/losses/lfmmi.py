"""Lattice-free maximum mutual information."""

from typing import Any

import torch

from lattice._checks import Integers, length_vector, number, require_like_scores, scores_tensor
from lattice._tensors import moved, widened
from lattice.engine.backends import result_for, to_working_device
from lattice.engine.packing import Graphs, read_graphs
from lattice.graphs.graph import Graph, require_graph
from lattice.losses.common.module import LossModule
from lattice.losses.common.reduction import read_reduction
from lattice.losses.lfmmi_guards import LIMIT, apply_failure_policy, clamp_finite
from lattice.queries import total_and_posteriors, total_score
from lattice.semirings import Leaky, Log, Semiring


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
    require_graph(den_graph, "den_graph")
    leak = number(leaky_coefficient, "leaky_coefficient", least=0)
    return mmi_loss(
        scores,
        lengths,
        num_graphs,
        den_graph,
        num_semiring=Log(),
        den_semiring=Leaky(leak),
        reduction=read_reduction(reduction),
        l2=l2,
        xent=xent,
        out_of_range=out_of_range,
        failure_loss=failure_loss,
        xent_scores=xent_scores,
        validate=validate,
    )


def mmi_loss(
    scores: torch.Tensor,
    lengths: Integers,
    num_graphs: Graphs,
    den_graph: Graph,
    *,
    num_semiring: Semiring,
    den_semiring: Semiring,
    reduction: str,
    l2: float = 0.0,
    xent: float = 0.0,
    out_of_range: float = 0.0,
    failure_loss: float | None = 10.0,
    xent_scores: torch.Tensor | None = None,
    validate: bool = True,
) -> torch.Tensor:
    """`lfmmi_loss`, with a semiring for the numerators and one for the denominator."""
    x = widened(to_working_device(scores_tensor(scores, "scores", "B, T, D")))
    size, steps, _ = x.shape
    lengths = moved(length_vector(lengths, "lengths", size), x.device)
    num_graphs = read_graphs(num_graphs, "num_graphs", size, num_semiring)
    l2, out_of_range = number(l2, "l2", least=0), number(out_of_range, "out_of_range", least=0)
    xent = number(xent, "xent", least=0)
    if xent != 0:
        require_like_scores(xent_scores, "xent_scores", "B, T, D", scores)

    clamped = clamp_finite(x)
    options: dict[str, Any] = {"lengths": lengths, "validate": False, "dtype": torch.float64}
    den = total_score(clamped, den_graph, semiring=den_semiring, **options)
    if xent == 0:
        num = total_score(clamped, num_graphs, semiring=num_semiring, **options)
    else:
        num, posteriors = total_and_posteriors(
            clamped, num_graphs, semiring=num_semiring, **options
        )
    losses, is_sound = apply_failure_policy(
        x, lengths, (num_graphs, num), (den_graph, den), failure_loss, validate
    )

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
        return result_for(scores, losses.sum() / lengths.sum().clamp(min=1))
    return result_for(scores, losses if reduction == "none" else losses.sum())


class LFMMILoss(LossModule):
    """`lfmmi_loss` as a module. The denominator follows the scores to any device by itself.

    >>> anything = Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    >>> zero_one = Graph.from_arcs([(0, 1, 0), (1, 2, 1)], final=2)
    >>> LFMMILoss(anything)(torch.zeros(1, 2, 2), [2], [zero_one])
    tensor(0.6932)
    """

    def __init__(
        self,
        den_graph: Graph,
        leaky_coefficient: float = 1e-5,
        reduction: str | int = "mean",
        *,
        l2: float = 0.0,
        xent: float = 0.0,
        out_of_range: float = 0.0,
        failure_loss: float | None = 10.0,
        validate: bool = True,
    ) -> None:
        require_graph(den_graph, "den_graph")
        super().__init__(
            den_graph=den_graph,
            leaky_coefficient=leaky_coefficient,
            reduction=read_reduction(reduction),
            l2=l2,
            xent=xent,
            out_of_range=out_of_range,
            failure_loss=failure_loss,
            validate=validate,
        )

    def forward(
        self,
        scores: torch.Tensor,
        lengths: Integers,
        num_graphs: Graphs,
        xent_scores: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._call(lfmmi_loss, scores, lengths, num_graphs, xent_scores=xent_scores)
