"""Which kernels run, and on which device."""

import contextlib
import functools
import importlib
import logging
import threading
from collections.abc import Iterator
from typing import Any, cast

from lattice._checks import one_of
from lattice._torch import is_constant
from lattice.kernels.interface.search import Searcher
from lattice.kernels.interface.sweeps import Backend, FirstTry, Sweeps
from lattice.kernels.loading import collection_paused

NARROWING = "cpu"
"""The back end that can keep the posteriors of just the columns that a graph uses."""


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls on `"cpu"`, `"triton"` or `"reference"`, whatever their device.

    By default, CUDA tensors go to `triton` if Triton works, and all others to `cpu`. A backward
    pass uses what its forward pass used. `triton` takes CPU tensors only with `TRITON_INTERPRET=1`
    in the environment.

    >>> graph = lattice.Graph.from_arcs([(0, 0, 0)], final=0)
    >>> with lattice.use_backend("reference"):
    ...     lattice.total_score(torch.ones(1, 3, 1), graph)
    tensor([3.])
    """
    before = choice.name
    choice.name = one_of(name, "name", ("cpu", "triton", "reference"))
    try:
        yield
    finally:
        choice.name = before


@functools.cache
def offered(
    name: str, semiring: Any
) -> tuple[Backend, dict[Any, Sweeps], Any, dict[Any, FirstTry]]:
    """Return a back end, its `sweeps_for` the semiring, their layouts, and its `FIRST_TRIES`."""
    backend = kernels(name)
    sweeps, tries = backend.sweeps_for(semiring), getattr(backend, "FIRST_TRIES", {})
    return backend, sweeps, tuple(sweeps), tries.get(semiring, {})


def searcher() -> Searcher:
    """Return the kernels that decode. They run on the CPU, whatever the back end."""
    return cast(Searcher, kernels("cpu.search"))


@is_constant
def gpu_backend() -> str:
    """Return the back end for CUDA tensors."""
    return _gpu_backend()


@functools.cache
def _gpu_backend() -> str:
    try:
        kernels("triton")
        _ = importlib.import_module("triton.runtime").driver.active  # This builds its launcher.
    except Exception as error:  # Whatever the cause, the CPU's results are the same.
        logging.getLogger("lattice").warning(
            "lattice computes on the CPU, as Triton does not work here (%s). To use the GPU, "
            "install the Triton that matches torch, a C compiler, and Python's headers",
            " ".join(repr(error.__cause__ or error).split())[:300],
        )
        return "cpu"
    return "triton"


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
            "the triton back end needs Triton, which comes with torch's GPU builds for Linux"
        ) from error
