"""A query's checked arguments, in the form that the operators take."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice._tensors import moved
from lattice._torch import has_saved_tensor_hooks, is_eager, is_transformed, requires_grad
from lattice.engine.backends import NARROWING, choice, gpu_backend, kernels, use_backend
from lattice.engine.checkpoints import CPU_BUDGET, GPU_BUDGET, chosen_budget
from lattice.engine.operators.packing import AnyBatch
from lattice.graphs.structure.base import Batch
from lattice.semirings import Semiring

_FEW_CLASSES = 100
"""With no more logits in a frame, it is quicker to keep a posterior for each than to list some."""


class Call(NamedTuple):
    """An operator's arguments that have no gradient."""

    lengths: Tensor  # [B] int64
    graphs: AnyBatch
    semiring: Semiring
    precise: bool  # whether results need float64's precision
    normalise: bool  # whether the scores are logits, whose log-softmax is meant
    backend: str
    budget: int  # the bytes that alpha may take


class Query(NamedTuple):
    """The two tensors that may have gradients, and the rest."""

    scores: Tensor  # [B, T, C] on the back end's device; of a half type only if they are logits
    weights: Tensor | None  # [G, L] float64: those of the graphs
    call: Call


def make_query(
    scores: Tensor,
    graphs: tuple[Batch, Tensor | None],
    lengths: Tensor,
    semiring: Semiring,
    precise: bool,
    normalise: bool = False,
) -> Query:
    """Check nothing, and bring all to `scores`, which are on their working device."""
    (batch, weights), is_cuda = graphs, scores.is_cuda
    if not scores.is_cpu or not lengths.is_cpu:
        lengths = moved(lengths, scores.device)
    if weights is not None:
        weights = moved(weights, scores.device)
    backend, budget = backend_for(scores), chosen_budget.bytes
    budget = (GPU_BUDGET if is_cuda else CPU_BUDGET) if budget is None else budget
    call = Call(lengths, batch, semiring, precise, normalise, backend, budget)
    is_readable = normalise or scores.dtype.itemsize > 2
    return Query(scores if is_readable else scores.float(), weights, call)


def backend_for(scores: Tensor) -> str:
    """Return the name of the back end that computes on `scores`."""
    return choice.name or (gpu_backend() if scores.is_cuda else "cpu")


def pinned_kernels(scores: Tensor) -> Callable[[], Any]:
    """Return a context in which later work, as of a backward pass, has the present back end."""
    return partial(use_backend, backend_for(scores))


def by_step_kernel(scores: Tensor, *others: Tensor) -> Any:
    """Return the back end's first try for transitions by step, if it has one for this call."""
    is_plain = is_eager(scores, *others) and scores.is_cpu and scores.numel() > 0
    return getattr(kernels(backend_for(scores)), "sweep_by_step", None) if is_plain else None


def to_working_device(scores: Tensor) -> Tensor:
    """Return `scores` on a device that their back end can compute on."""
    stays = scores.is_cpu or scores.is_meta or (scores.is_cuda and backend_for(scores) != "cpu")
    return scores if stays else scores.cpu()


def result_type(scores: Tensor) -> torch.dtype:
    """Return the type of the results that are computed from `scores`."""
    return torch.float64 if scores.dtype == torch.float64 else torch.float32


def result_for(scores: Tensor, result: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `result` on the device of `scores`, as `dtype` or else as their `result_type`."""
    dtype, device = dtype or result_type(scores), scores.device
    result = result if result.dtype == dtype else result.to(dtype)  # Not every device has float64.
    return result if result.device == device else result.to(device)


def posteriors_width(query: Query) -> int:
    """Return how many columns of posteriors to keep for a gradient.

    An activation checkpoint runs the call again, perhaps outside its `use_backend`, and needs the
    same shapes. So there all columns are kept, whatever the back end.
    """
    classes, structure = query.scores.shape[2], query.call.graphs[0]
    most: int | None = structure.most_labels  # type: ignore[union-attr]
    if most is None or query.call.backend != NARROWING or has_saved_tensor_hooks():
        return classes
    return classes if query.call.normalise and classes <= _FEW_CLASSES else min(most, classes)


def needs_gradient(tensor: Tensor | None) -> bool:
    """Return whether autograd records what is now done with `tensor`."""
    if tensor is None or not torch.is_grad_enabled():
        return False
    return tensor.requires_grad or (is_transformed() and requires_grad(tensor))
