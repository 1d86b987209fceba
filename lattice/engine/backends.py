"""Which kernels run, and on which device."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator
from typing import cast

import torch

from lattice._checks import one_of
from lattice.kernels.interface import Backend, FusingBackend
from lattice.kernels.loading import collection_paused


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on `"cpu"`, `"triton"` or `"reference"`, whatever their device.

    By default, GPU tensors go to `triton` and all others to `cpu`. A backward pass uses what its
    forward pass used. `triton` takes CPU tensors only with `TRITON_INTERPRET=1` in the environment.

    >>> import lattice, torch
    >>> graph = lattice.Graph.from_arcs([(0, 0, 0)], final=0)
    >>> with lattice.use_backend("reference"):
    ...     lattice.total_score(torch.ones(1, 3, 1), graph)
    tensor([3.])
    """
    before = _choice.name
    _choice.name = one_of(name, "name", ("cpu", "triton", "reference"))
    try:
        yield
    finally:
        _choice.name = before


def backend_for(scores: torch.Tensor) -> str:
    """Return the name of the back end that computes on `scores`."""
    return _choice.name or ("triton" if scores.is_cuda else "cpu")


def to_working_device(scores: torch.Tensor) -> torch.Tensor:
    """Return `scores` on a device that their back end can compute on."""
    stays = scores.is_cpu or scores.is_meta or (scores.is_cuda and backend_for(scores) != "cpu")
    return scores if stays else scores.cpu()


def result_type(scores: torch.Tensor) -> torch.dtype:
    """Return the type of the results that are computed from `scores`."""
    return torch.float64 if scores.dtype == torch.float64 else torch.float32


def result_for(
    scores: torch.Tensor, result: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Return `result` on the device of `scores`, as `dtype` or else as their `result_type`."""
    dtype, device = result_type(scores) if dtype is None else dtype, scores.device
    return result if result.dtype == dtype and result.device == device else result.to(device, dtype)


@functools.cache
def fusing_kernels(name: str) -> FusingBackend | None:
    """Return the back end, if it has kernels of its own for a sweep over logits."""
    backend = kernels(name)
    return cast(FusingBackend, backend) if hasattr(backend, "normalise") else None


@functools.cache
def kernels(name: str) -> Backend:
    """Import a back end, on first use."""
    try:
        with collection_paused():
            return cast(Backend, importlib.import_module(f"lattice.kernels.{name}"))
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] != "triton":
            raise
        raise RuntimeError(
            "the triton back end needs Triton, which comes with torch's GPU builds for Linux. "
            'Install it, or compute on the CPU inside `with lattice.use_backend("cpu"):`'
        ) from error
