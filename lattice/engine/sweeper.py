"""From an operator's arguments to a back end's `Sweep`, and from its counts back to gradients."""

import math
from typing import NamedTuple, cast

import torch

from lattice.engine.backends import kernels, result_type
from lattice.engine.call import Call
from lattice.engine.checkpoints import posteriors_within_budget
from lattice.engine.dense import DenseBackend
from lattice.engine.logits import normalised
from lattice.engine.packing import unpack
from lattice.graphs.layouts.incoming import Incoming, incoming_arcs
from lattice.graphs.layouts.weight_table import WeightTable
from lattice.kernels.interface import Backend, Posteriors, Sweep
from lattice.kernels.reference.sweeps import end_counts

Tensor = torch.Tensor


class Totals(NamedTuple):
    """Each sequence's total, and its derivatives by the scores and by the learned weights.

    From the expectation operator, `total` is a mean over the paths.
    """

    total: Tensor  # [B] float64
    values: Tensor  # [B, T, W]: see `Posteriors`
    columns: Tensor  # [B, W] int64, or [B, 0] for all columns
    counts: Tensor  # [B, L] float64, or [B, 0] if they are not wanted
    normalisers: Tensor  # [B, T, 2] float64 constants: see `Normalised`; [B, 0] unless from logits


class Sweeper:
    """The back end and the `Sweep` of one call, with the learned weights filled in."""

    def __init__(
        self, scores: Tensor, learned: Tensor | None, call: Call, *, counts: bool = False
    ) -> None:
        self.call, self.backend = call, kernels(call.backend)
        self.given = unpack(call.graphs, call.semiring)
        self.weights = None if learned is None else WeightTable(self.given, learned.detach())
        if self.weights is None:
            assert self.given.structure is None
            graphs = self.given.to(scores.device).laid_out()
        else:
            graphs = self.weights.batch(by_arc=counts, with_leak=call.semiring.leak > 0)
        if graphs.layout == "dense":
            self.backend = cast(Backend, DenseBackend(self.backend))
        self.sweep = Sweep(
            scores=scores.detach(),
            lengths=call.lengths,
            graphs=graphs,
            start=graphs.tensors.start,
            final=graphs.tensors.final,
            semiring=call.semiring,
            precise=call.precise,
            counts=counts,
        )

    def incoming(self) -> Incoming:
        """Return the arcs into each state, with the present weights."""
        if self.weights is None:
            return incoming_arcs(self.given, self.sweep.scores.device)
        return self.weights.incoming()

    def total(self) -> Tensor:
        """Sweep forward alone, and return [B]."""
        sweep = self.sweep
        if not self.call.normalise:
            return self.backend.total(sweep)
        width = min(sweep.classes, sweep.graphs.most_labels())
        logits = normalised(self.call.backend, sweep, width, reserve=False)
        return self.backend.total(logits.sweep) + logits.shifts

    def both_sweeps(self, width: int | None, *, hidden: bool = False) -> Totals:
        """Sweep forward and backward, and keep `width` columns of posteriors, or all.

        Posteriors that are `hidden` from the caller may lie in the memory of their gradient.
        """
        sweep, width, logits = self.sweep, width or self.sweep.classes, None
        if self.call.normalise:
            logits = normalised(self.call.backend, sweep, width, reserve=hidden)
            sweep = logits.sweep
        found = posteriors_within_budget(self.backend, sweep, width)
        counts = self._learned_counts(sweep, found) if sweep.counts else _nothing(sweep)
        if logits is None:
            return Totals(found.total, found.values, found.columns, counts, _nothing(sweep))
        total = found.total.add_(logits.shifts)
        return Totals(total, found.values, found.columns, counts, logits.normalisers)

    def _learned_counts(self, sweep: Sweep, found: Posteriors) -> Tensor:
        assert self.weights is not None
        if found.all_counts is not None:
            return self.weights.learned_counts(found.all_counts)
        assert found.beta is not None
        assert found.counts is not None
        alpha = self.backend.advance(sweep, 0)
        ends = end_counts(sweep, found.total, alpha, found.beta)
        total = found.total[:, None]
        otherwise = torch.where(total.isnan(), math.nan, 0.0)
        return torch.where(total.isfinite(), self.weights.counts(*ends, found.counts), otherwise)


def _nothing(sweep: Sweep) -> Tensor:
    return sweep.scores.new_empty(sweep.scores.shape[0], 0, dtype=torch.float64)


def empty_totals(
    scores: Tensor, learned: Tensor | None, call: Call, width: int | None, counts: bool, **_: object
) -> Totals:
    """Return tensors shaped like those of `Sweeper.both_sweeps`."""
    size, steps, classes = scores.shape
    counted = learned.shape[1] if counts and learned is not None else 0
    return Totals(
        total=scores.new_empty(size, dtype=torch.float64),
        values=scores.new_empty(
            size, steps, classes if width is None else width, dtype=result_type(scores)
        ),
        columns=scores.new_empty(size, 0 if width is None else width, dtype=torch.int64),
        counts=scores.new_empty(size, counted, dtype=torch.float64),
        normalisers=scores.new_empty(
            (size, steps, 2) if call.normalise else (size, 0), dtype=torch.float64
        ),
    )
