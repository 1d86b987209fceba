"""From an operator's arguments to a back end's kernels and their `Sweep`."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice._tensors import kept_on
from lattice.engine.backends import offered
from lattice.engine.call import Call, result_type
from lattice.engine.checkpoints import best_path_within_budget, posteriors_within_budget
from lattice.engine.operators.packing import unpack
from lattice.graphs.layouts.layout import Incoming, Layout
from lattice.graphs.structure.base import Batch, Target
from lattice.kernels.interface.jobs import ChainPaths, Reduction
from lattice.kernels.interface.sweeps import Backtrace, Posteriors, Sweep, Swept
from lattice.kernels.reference.sweeps import end_counts
from lattice.semirings import Folding

_MOST_BYTES = 256
"""No back end needs more for one state at one step. A sweep that fits at that rate is not asked."""

_LEAST_TOTAL, _MILD_MASK = -(2.0**42), -(2.0**30)


class Totals(NamedTuple):
    """Each sequence's total, its derivatives, and what their gradients need."""

    total: Tensor  # [B] float64; or a loss, or a mean over the paths
    values: Tensor | None  # [B, T, W]: see `Posteriors`
    counts: Tensor | None  # [B, L] float64: by the weights
    columns: Tensor | None  # [B, W] int64, unless W is C
    normalisers: Tensor | None  # [B, T, 2] float64, from logits: see `Normalised`
    factors: Tensor | None = None  # [B] float64: a loss's derivative by each total


class Prepared:
    """All that one call's sweeps need. Whatever will serve again is kept with the graphs.

    Args:
        counts: whether the sweeps count the arcs.
        folding: of the epsilons, if not the semiring's own.
        layouts: those to choose from, if not all that the back end offers.

    Attributes:
        sweeps: the back end's kernels for the graphs' layout.
        arc_map: leads between the layout's slots and the weights.
    """

    def __init__(
        self,
        scores: Tensor,
        weights: Tensor | None,
        call: Call,
        counts: bool = False,
        folding: Folding | None = None,
        layouts: tuple[type[Layout], ...] = (),
    ) -> None:
        lengths, batch, semiring, precise, _, name, budget = call
        size, steps, classes = scores.shape
        self.batch = batch = batch if type(batch) is Batch else unpack(batch, size)
        self.call, self.weights = call, None if weights is None else weights.detach()
        self.backend, sweeps, usual, first_tries = offered(name, semiring.kind)
        how = folding or semiring.folding, semiring.leak > 0, counts
        target = Target(layouts or usual, self.backend.expand, scores.device, *how)
        if batch.cache is None:
            graphs, self.arc_map = batch.structure.compile(batch, self.weights, target)
        else:
            key: Any = target, weights is None or len(weights)
            compile_batch = lambda: batch.structure.compile(batch, self.weights, target)  # noqa: E731
            graphs, self.arc_map = kept_on(target.device, batch.cache, key, compile_batch)
        self.tensors = _, start, final, arcs = graphs.tensors
        self.sweeps, self.first_try = sweeps[type(arcs)], first_tries.get(type(arcs))
        mode = semiring, precise, counts
        self.sweep = Sweep(scores, lengths, graphs, start, final, *mode, classes)
        self._is_small = _MOST_BYTES * size * (steps + 1) * start.shape[1] <= budget

    def incoming(self) -> Incoming | None:
        return self.arc_map.incoming(self.tensors, self.weights)

    def best_path(self) -> Backtrace:
        if self._is_small:
            return self.sweeps.best_path(self.sweep, self.incoming(), self.call.budget)
        return best_path_within_budget(self.sweeps, self.sweep, self.incoming(), self.call.budget)

    def totals(
        self,
        width: int,
        hidden: bool = False,
        offsets: Tensor | None = None,
        reduction: Reduction | None = None,
        whole_table: bool = False,
        tags: Tensor | None = None,
    ) -> Totals:
        """Sweep forward, and unless `width` is 0 also backward, for that many columns' posteriors.

        Posteriors that are `hidden` from the caller may lie in the memory of their gradient. With
        `whole_table`, the counts are those of every place, and not only of the weights. `tags`
        are for `Jobs.subtract_paths`.
        """
        sweep, call, found = self.sweep, self.call, None
        if self.first_try is not None:
            rest = call.budget, partial(self._exactly, width, False), offsets, reduction
            found = self.first_try(sweep, width, call.normalise, hidden, *rest)
        found = found or self._exactly(width, hidden, sweep)
        total, values, counts, columns, normalisers, shifts, factors = found
        if factors is not None:
            return Totals(total, values, counts, columns, normalisers, factors)
        if counts is not None:
            counts = self.arc_map.scatter(counts)
            counts = counts if whole_table else self.arc_map.weights_of(counts)
        if tags is not None and self.weights is not None:
            paths = ChainPaths(sweep.scores, sweep.lengths, self.weights, tags)
            self.backend.subtract_paths(paths, total, values, counts)
        if shifts is not None:
            offsets = shifts if offsets is None else shifts.add_(offsets)
        if reduction is not None and reduction.kind:
            total, factors = self.backend.reduce(total, offsets, reduction)
        elif offsets is not None:
            total = total.add_(offsets)
        return Totals(total, values, counts, columns, normalisers, factors)

    def _exactly(self, width: int, hidden: bool, sweep: Sweep) -> Swept:
        """A mask such as -1e30 that no path avoids swamps the other terms of a float64.

        On the host, where that shows for free, the posteriors are then taken from milder masks.
        They keep their ratios, and still outweigh all else, so no posterior changes.
        """
        found = self._swept(width, hidden, sweep)
        if not (width and found.total.is_cpu and sweep.direction is None):
            return found
        if not any(-math.inf < each < _LEAST_TOTAL for each in found.total.tolist()):
            return found
        scores, is_swamped = sweep.scores, (found.total < _LEAST_TOTAL) & found.total.isfinite()
        scale = torch.where(is_swamped, _LEAST_TOTAL / found.total, 1)[:, None, None]
        milder = scores.maximum((scores * scale).clamp(max=_MILD_MASK).to(scores.dtype))
        again = self._swept(width, False, sweep._replace(scores=milder))
        return found._replace(values=again.values, all_counts=again.all_counts)

    def _swept(self, width: int, hidden: bool, sweep: Sweep) -> Swept:
        sweeps, budget, shifts, normalisers = self.sweeps, self.call.budget, None, None
        if self.call.normalise:
            kept = width or min(sweep.classes, sweep.graphs.most_labels)
            sweep, shifts, normalisers = sweeps.normalise(sweep, kept, hidden)
        if width == 0:
            return Swept(sweeps.total(sweep), None, None, None, normalisers, shifts)
        if self._is_small:
            found = sweeps.posteriors(sweep, width, budget, sweep.counts)
        else:
            found = posteriors_within_budget(sweeps, sweep, width, budget)
        counts = self._all_counts(sweep, found) if sweep.counts else None
        return Swept(found.total, found.values, counts, found.columns, normalisers, shifts)

    def _all_counts(self, sweep: Sweep, found: Posteriors) -> Tensor:
        """Return `Posteriors.all_counts`, also where the back end has not."""
        if found.all_counts is not None:
            return found.all_counts
        assert found.beta is not None
        assert found.counts is not None
        alpha = self.sweeps.advance(sweep, 0) if found.last_alpha is None else found.last_alpha
        ends = end_counts(sweep, found.total, alpha, found.beta)
        total = found.total[:, None]
        otherwise = torch.where(total.isnan(), math.nan, 0.0)
        return torch.where(total.isfinite(), torch.cat([*ends, found.counts], 1), otherwise)


def empty_totals(
    scores: Tensor, weights: Tensor | None, call: Call, width: int, counts: bool
) -> Totals:
    """Return tensors shaped like those of `Prepared.totals`."""
    size, steps, classes = scores.shape
    total = scores.new_empty(size, dtype=torch.float64)
    return Totals(
        total=total,
        values=total.new_empty(size, steps, width, dtype=result_type(scores)) if width else None,
        counts=total.new_empty(size, weights.shape[1]) if counts and weights is not None else None,
        columns=total.new_empty(size, width, dtype=torch.int64) if 0 < width < classes else None,
        normalisers=total.new_empty(size, steps, 2) if call.normalise else None,
    )
