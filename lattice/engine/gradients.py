"""From what a sweep found for each sequence to the gradients by its arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice._tensors import widened
from lattice._torch import has_saved_tensor_hooks, is_eager, retains_graph, versions_of
from lattice.engine.backends import kernels
from lattice.engine.call import Call
from lattice.engine.operators.operator import Gradients, operator
from lattice.engine.operators.packing import PackedBatch
from lattice.engine.picks import unpick
from lattice.engine.prepared import Totals
from lattice.graphs.core.handles import owners_if_known
from lattice.kernels.interface.sweeps import GradientShape, Upstream
from lattice.kernels.reference.logits import likeliest

_WORTH_OVERWRITING = 2**17
"""The fewest posteriors for which scaling them in place beats writing a new tensor."""


class SavedSweep(NamedTuple):
    """What a backward pass has: the operator's arguments, and all of `Totals` but the total."""

    scores: Tensor
    weights: Tensor | None
    values: Any
    counts: Any
    columns: Tensor | None
    normalisers: Any
    factors: Tensor | None
    call: Call


def save_sweep(
    ctx: Any,
    result: Totals,
    scores: Tensor,
    weights: Tensor | None,
    call: Call,
    hidden: bool = False,
) -> None:
    """Keep what `gradients` needs, and what it takes to sweep again for a second derivative."""
    ctx.call, ctx.owns_values, graphs = call, False, call.graphs
    if type(graphs) is PackedBatch:  # Only what is saved outlives a transform such as vmap.
        ctx.save_for_backward(scores, weights, *result[1:], call.lengths, *graphs[2:])
        if graphs.key is not None:  # A handle does not keep its graph alive.
            ctx.owners = owners_if_known(graphs.key)
    else:
        ctx.save_for_backward(scores, weights, *result[1:])
        ctx.versions = versions_of(call.lengths, graphs.labels, graphs.sizes)
        if hidden and scores.is_cpu and scores.numel() >= _WORTH_OVERWRITING:
            ctx.owns_values = not has_saved_tensor_hooks()  # A hook may keep what it is given.


def saved_sweep(ctx: Any, *, to_sweep_again: bool) -> SavedSweep:
    """Return what `save_sweep` kept."""
    tensors, call = ctx.saved_tensors, ctx.call
    if len(tensors) > 7:
        graphs = PackedBatch._make([*call.graphs[:2], *tensors[8:]])
        call = call._replace(lengths=tensors[7], graphs=graphs)
    elif to_sweep_again and ctx.versions != versions_of(call.lengths, *call.graphs[1:3]):
        raise RuntimeError(
            "a second derivative needs the lengths and targets of its forward pass, but they have "
            "been modified by an inplace operation"
        )
    return SavedSweep(*tensors[:7], call)  # type: ignore[call-arg]


def gradients(ctx: Any, sweep: SavedSweep, given: Upstream | Tensor) -> Gradients:
    """Return those by the scores and by the weights, given that by each total."""
    by_scores = by_weights = None
    needs, upstream = (
        ctx.needs_input_grad,
        given if isinstance(given, Upstream) else Upstream(given),
    )
    if needs[0]:
        is_plain = not torch.is_grad_enabled() and is_eager(sweep.values, upstream[0])
        is_plain = is_plain and sweep.values.shape[0] > 0
        by_scores = (
            _at_once(ctx, sweep, upstream) if is_plain else _recorded(sweep, upstream.whole())
        )
    if needs[1] and sweep.weights is not None and sweep.counts is not None:
        by_weights = weighted_counts(sweep.counts, upstream.whole(), sweep.weights.shape[0] == 1)
    return by_scores, by_weights


def weighted_counts(counts: Tensor, upstream: Tensor, is_shared: bool) -> Tensor:
    """Return the [B, L] counts times `upstream`, added up if the weights are shared."""
    if not (upstream.is_cpu and is_eager(upstream) and all(upstream.tolist())):
        is_unused = upstream.logical_not().unsqueeze(
            1
        )  # Its counts may be NaN, or else have a derivative.
        is_void = is_unused & counts.isnan() if torch.is_grad_enabled() else is_unused
        counts = counts.masked_fill(is_void, 0.0)
    return upstream.unsqueeze(0).mm(counts) if is_shared else upstream[:, None] * counts


def _shape_of(scores: Tensor, dtype: torch.dtype) -> GradientShape:
    strides = scores.stride()
    return GradientShape(list(scores.shape), dtype, bool(strides[0] < strides[1]))


def _at_once(ctx: Any, sweep: SavedSweep, upstream: Upstream) -> Tensor:
    """Return the gradient by the scores, where nothing records or traces how it is made."""
    scores, _, values, _, columns, normalisers, _, call = sweep
    # The gradient may take the place of `values`, which saves touching fresh memory.
    backend, is_free = kernels(call.backend), ctx.owns_values and not retains_graph()
    shape = _shape_of(scores, scores.dtype if call.normalise else values.dtype)
    if call.normalise:
        given = values, columns, upstream, shape, is_free
        return backend.spread_less_softmax(scores, normalisers, *given)
    if not (is_free and columns is None and shape == _shape_of(values, values.dtype)):
        return backend.spread(values, columns, upstream, shape)
    scaled, factors = values.detach(), upstream.whole()
    if (factors != 1).any():
        scaled.mul_(factors.to(scaled.dtype)[:, None, None])
        scaled.index_fill_(0, (factors == 0).nonzero().flatten(), 0)
    return scaled  # type: ignore[no-any-return]


def _recorded(sweep: SavedSweep, upstream: Tensor) -> Tensor:
    """Return the same from operators. From logits, that is the posteriors less the softmax."""
    logits, _, values, _, columns, normalisers, _, call = sweep
    if not call.normalise:
        return spread(sweep, values, upstream)
    if torch.is_grad_enabled():
        factors = torch.where(values.detach().sum(2) == 0, 0.0, upstream[:, None])
        # The gradient of picking each frame's largest logit, as a constant, is minus the softmax.
        grid, pick = widened(logits)[:, None], likeliest(logits, call.lengths)
        softmax = unpick(grid, factors[:, None], None, normalisers[:, None], pick, call.backend)
        return (spread(sweep, values, upstream) + softmax.squeeze(1)).to(logits.dtype)
    shape = _shape_of(logits, logits.dtype)
    return _spread_less_softmax(logits, normalisers, values, columns, upstream, shape, call.backend)


@operator(lambda logits, *given: given[4].empty(logits))
def _spread_less_softmax(
    logits: Tensor,
    normalisers: Tensor,
    values: Tensor,
    columns: Tensor | None,
    upstream: Tensor,
    shape: GradientShape,
    backend: str,
) -> Tensor:
    return kernels(backend).spread_less_softmax(
        logits, normalisers, values, columns, Upstream(upstream), shape, False
    )


def spread(sweep: SavedSweep, values: Tensor, upstream: Tensor) -> Tensor:
    """Return `values` times `upstream`, each in its own column of a tensor like the scores."""
    shape = _shape_of(sweep.scores, sweep.values.dtype)
    return _spread(values, upstream, sweep.columns, shape, sweep.call.backend)


def _spread_backward(ctx: Any, by_result: Tensor) -> Gradients:
    values, upstream, columns = ctx.saved_tensors
    if columns is not None:
        chosen = columns[:, None].expand(values.shape)
        by_result = torch.where(chosen < 0, 0.0, by_result.gather(2, chosen.clamp(min=0)))
    is_void = (values == 0) & ~by_result.isfinite()  # Zero times infinity counts as 0.
    by_upstream = (by_result.masked_fill(is_void, 0).double() * values).sum((1, 2))
    return (by_result * upstream[:, None, None]).to(values.dtype), by_upstream


@operator(
    fake=lambda values, upstream, columns, shape, backend: shape.empty(values),
    backward=_spread_backward,
    save=lambda ctx, _, *given: ctx.save_for_backward(*given[:3]),
)
def _spread(
    values: Tensor, upstream: Tensor, columns: Tensor | None, shape: GradientShape, backend: str
) -> Tensor:
    return kernels(backend).spread(values, columns, Upstream(upstream), shape)
