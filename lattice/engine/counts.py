"""Arc counts as an operator: a sweep in which every weight counts as learned.

That gives a count for each place of the `WeightTable`. What remains is to find the user's own arcs
there, whose epsilons were folded away, or which lie in the slots of a band.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import pad

from lattice._tensors import moved, tensor_on
from lattice.engine.best_path import trace_best
from lattice.engine.call import Call, Query, needs_gradient
from lattice.engine.checkpoints import using_budget
from lattice.engine.expectations import sweep_along
from lattice.engine.gradients import gradients, save_sweep, saved_sweep
from lattice.engine.operator import Gradients, operator
from lattice.engine.packing import unpack
from lattice.engine.refusal import refuse
from lattice.engine.sweeper import Sweeper, Totals, empty_totals
from lattice.graphs.core.stand_ins import StandIn, arcs_along, num_own_arcs
from lattice.graphs.core.tape import TapedGraph
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.weight_table import all_learned
from lattice.semirings import Log, Selective

Tensor = torch.Tensor


def counts(query: Query) -> Tensor:
    """Return [B, N] float64, which is differentiable unless the semiring is `Selective`."""
    scores, learned, call = query.scores, query.learned, query.call
    if isinstance(call.semiring, Selective):
        weights = None if learned is None else learned.detach()
        return _path_counts(scores.detach(), weights, call, query.most_arcs)
    return _arc_counts(scores, learned, call, query.most_arcs, needs_gradient(learned)).counts


class _OwnArcs:
    """Moves numbers between the places of a batch's table, [B, P], and the user's arcs, [B, N].

    Here each slot is the arc of that number, as in a Markov chain or in `Listed` arcs.
    """

    def __init__(self, batch: CompiledBatch, arcs: int) -> None:
        self._states, self._arcs = batch.tensors.start.shape[1], arcs

    def of_slots(self, by_slot: Tensor) -> Tensor:
        """Return [B, N], given the arcs' part of a table of graphs without epsilons."""
        return pad(by_slot, (0, self._arcs - by_slot.shape[1]))

    def of_table(self, table: Tensor) -> Tensor:
        """Return the counts of the user's arcs."""
        return self.of_slots(table[:, 2 * self._states :])

    def to_table(self, values: Tensor, width: int) -> Tensor:
        """The transpose of `of_table`, for `masked` values."""
        return pad(values, (2 * self._states, width - 2 * self._states - self._arcs))

    def masked(self, values: Tensor) -> Tensor:
        """Return [B, N] `values` with 0 in padding."""
        return values

    def finished(self, counts: Tensor, total: Tensor) -> Tensor:
        """Return `counts` with 0 in padding, and NaN for a sequence whose `total` is."""
        return self.masked(counts.add_(torch.where(total.isnan(), math.nan, 0.0)[:, None]))


class _BandArcs(_OwnArcs):
    """Those of a band that tensor operations built. `batch[b]` leaves out its empty slots."""

    def __init__(self, batch: CompiledBatch, arcs: int, device: torch.device) -> None:
        super().__init__(batch, arcs)
        is_arc = batch.to(device).arc_list().weight != -math.inf
        self._is_arc, self._slot = is_arc.sort(dim=1, descending=True, stable=True)

    def of_slots(self, by_slot: Tensor) -> Tensor:
        found = super().of_slots(by_slot)
        return found.gather(1, self._slot.expand_as(found))

    def to_table(self, values: Tensor, width: int) -> Tensor:
        by_slot = torch.zeros_like(values).scatter_(1, self._slot.expand_as(values), values)
        return super().to_table(by_slot, width)

    def masked(self, values: Tensor) -> Tensor:
        return torch.where(self._is_arc, values, 0.0)


class _GraphArcs(_OwnArcs):
    """Those of `Graph`s, which differ in size, and whose epsilons may have been folded away."""

    def __init__(self, batch: CompiledBatch, arcs: int, device: torch.device) -> None:
        super().__init__(batch, arcs)
        self._graphs, self._device = batch.distinct_graphs(), device

    def of_table(self, table: Tensor) -> Tensor:
        found = super().of_table(table)
        for rows, graph, places in self._taped():
            own = graph.unfold_counts(table[rows].cpu()[:, places].numpy())
            found[rows, : own.shape[1]] = moved(torch.from_numpy(own), table.device)
        return found

    def to_table(self, values: Tensor, width: int) -> Tensor:
        table = super().to_table(values, width)
        for rows, graph, places in self._taped():
            own = values[rows, : num_own_arcs(graph)].numpy(force=True)
            table[rows, places] = moved(torch.from_numpy(graph.fold_values(own)), table.device)
        return table

    def masked(self, values: Tensor) -> Tensor:
        sizes = [num_own_arcs(graph) for graph in self._graphs]
        if min(sizes) == self._arcs:
            return values
        ends = tensor_on(sizes, torch.int64, self._device)[:, None]
        return torch.where(torch.arange(self._arcs, device=self._device) < ends, values, 0.0)

    def _taped(self) -> Iterator[tuple[slice, TapedGraph, Tensor]]:
        """Yield each graph that had epsilons, after its sequences and before its places."""
        for at, graph in enumerate(self._graphs):
            if isinstance(graph, TapedGraph):
                state, arc = (
                    torch.arange(count, device="cpu")
                    for count in (graph.num_states, graph.num_arcs)
                )
                places = torch.cat([state, self._states + state, 2 * self._states + arc])
                yield slice(at, None, len(self._graphs)), graph, places


def _own_arcs(batch: CompiledBatch, arcs: int, device: torch.device) -> _OwnArcs:
    if batch.graphs is not None:
        return _GraphArcs(batch, arcs, device)
    is_band = isinstance(batch.tensors.arcs, Band)
    return _BandArcs(batch, arcs, device) if is_band else _OwnArcs(batch, arcs)


def _empty(scores: Tensor, call: Call, arcs: int, **_: object) -> Totals:
    found = empty_totals(scores, None, call, width=0, counts=False)
    return found._replace(counts=found.counts.new_empty(scores.shape[0], arcs))


def _backward(ctx: Any, by: Totals) -> Gradients:
    """The counts are the total's gradient, so theirs is its Hessian times `by.counts`."""
    saved = saved_sweep(ctx)
    with using_budget(ctx.budget):
        found = _count_products(saved.scores, saved.learned, by.counts, saved.call, ctx.counts)
    is_used = ~found.total.isnan() | (by.counts != 0).any(1)
    return gradients(
        ctx, saved._replace(values=found.values, counts=found.counts), is_used.double()
    )


@operator(_empty, _backward, save_sweep)
def _arc_counts(
    scores: Tensor, learned: Tensor | None, call: Call, arcs: int, counts: bool
) -> Totals:
    """The result has no posteriors. `counts` is whether the learned weights need a gradient."""
    result = _empty(scores, call, arcs)
    if len(scores) == 0:
        return result
    batch = unpack(call.graphs, Log()).with_tapes(call.semiring)
    whole = all_learned(batch, learned, scores.device)
    sweeper = Sweeper(scores, whole.values, call._replace(graphs=whole.batch), counts=True)
    width = min(whole.batch.most_labels(), scores.shape[2]) if call.backend == "cpu" else None
    found, own = sweeper.both_sweeps(width), _own_arcs(batch, arcs, scores.device)
    by_arc = own.finished(own.of_table(found.counts), found.total)
    return result._replace(total=found.total, counts=by_arc)


def _empty_products(
    scores: Tensor, learned: Tensor | None, call: Call, counts: bool, **_: object
) -> Totals:
    return empty_totals(scores, learned, call, width=None, counts=counts)


def _save_products(ctx: Any, _: Totals, **given: Any) -> None:
    tensors = {name: each for name, each in given.items() if isinstance(each, Tensor)}
    ctx.shapes = {name: (list(each.shape), each.dtype) for name, each in tensors.items()}


def _refuse_products(ctx: Any, by: Totals) -> Gradients:
    used = next(part for part in by if part is not None)
    return refuse(ctx, used, "second derivative of arc_counts")


@operator(_empty_products, _refuse_products, _save_products)
def _count_products(
    scores: Tensor, learned: Tensor | None, change: Tensor, call: Call, counts: bool
) -> Totals:
    """Return how the posteriors and the learned weights' counts covary with `change` [B, N]."""
    result = _empty_products(scores, learned, call, counts)
    if len(scores) == 0:
        return result
    batch = unpack(call.graphs, Log()).with_tapes(call.semiring)
    whole = all_learned(batch, learned, scores.device)
    own = _own_arcs(batch, change.shape[1], scores.device)
    along = own.to_table(own.masked(change.detach()), whole.values.shape[1])
    call = call._replace(graphs=whole.batch)
    found = sweep_along(scores, whole.values, torch.zeros_like(scores), along, call, None, counts)
    if not counts or whole.places is None:
        return found
    return found._replace(counts=found.counts.gather(1, whole.places.expand(len(scores), -1)))


@operator(lambda scores, arcs, **_: scores.new_empty(scores.shape[0], arcs, dtype=torch.float64))
def _path_counts(scores: Tensor, learned: Tensor | None, call: Call, arcs: int) -> Tensor:
    """Return how often the best path takes each arc."""
    size = len(scores)
    if size == 0:
        return scores.new_empty(0, arcs, dtype=torch.float64)
    batch, path = unpack(call.graphs, call.semiring), trace_best(scores, learned, call, False)
    taken, own = path.arcs, _own_arcs(batch, arcs, scores.device)
    graphs = () if batch.graphs is None else batch.distinct_graphs()
    if any(isinstance(graph, StandIn) for graph in graphs):
        listed = zip(graphs * (size // len(graphs)), taken.cpu(), path.first.tolist(), strict=True)
        rows = [
            row[:0]
            if first < 0
            else torch.from_numpy(arcs_along(graph, row[row >= 0].numpy(), first))
            for graph, row, first in listed
        ]
        taken = moved(torch.nn.utils.rnn.pad_sequence(rows, True, -1), scores.device)
    ones = torch.ones_like(taken, dtype=torch.float64)
    found = ones.new_zeros(size, arcs + 1).scatter_add_(1, taken + 1, ones)[:, 1:]
    return own.finished(own.of_slots(found), path.total)
