"""Sweeps over the dense layout: by matrix products where there are kernels, or else arc by arc."""

from typing import Any

import torch

from lattice.graphs.layouts.dense import Dense
from lattice.graphs.layouts.incoming import Incoming
from lattice.kernels.interface import Backend, Backtrace, Posteriors, Sweep
from lattice.semirings import Log, Semiring, Tropical

_KERNELS: dict[type[Semiring], str] = {Log: "dense_sums", Tropical: "dense_maxima"}
"""The member of a back end that has a semiring's dense kernels, or None."""


class DenseBackend:
    """A back end, whose sweeps take the dense layout in any semiring."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def _choose(self, sweep: Sweep) -> tuple[Backend, Sweep]:
        member = _KERNELS.get(type(sweep.semiring))
        kernels = None if member is None else getattr(self._backend, member)
        return (self._backend, as_sparse(sweep)) if kernels is None else (kernels, sweep)

    def total(self, sweep: Sweep) -> torch.Tensor:
        kernels, sweep = self._choose(sweep)
        return kernels.total(sweep)

    def alphas(self, sweep: Sweep) -> torch.Tensor:
        kernels, sweep = self._choose(sweep)
        return kernels.alphas(sweep)

    def advance(self, sweep: Sweep, later_steps: int) -> torch.Tensor:
        kernels, sweep = self._choose(sweep)
        return kernels.advance(sweep, later_steps)

    def best_path(self, sweep: Sweep, incoming: Incoming, budget: float) -> Backtrace:
        kernels, sweep = self._choose(sweep)
        return kernels.best_path(sweep, incoming, budget)

    def row_bytes(self, sweep: Sweep) -> int:
        kernels, sweep = self._choose(sweep)
        return kernels.row_bytes(sweep)

    def posteriors(self, sweep: Sweep, width: int, budget: float, with_beta: bool) -> Posteriors:
        kernels, chosen = self._choose(sweep)
        found, arcs = (
            kernels.posteriors(chosen, width, budget, with_beta),
            sweep.graphs.tensors.arcs,
        )
        if chosen is sweep or found.counts is None:
            return found
        assert isinstance(arcs, Dense)
        return found._replace(counts=arcs.from_sparse(found.counts))


def as_sparse(sweep: Sweep) -> Sweep:
    """Return `sweep` in the sparse layout, if it is in the dense one."""
    if sweep.graphs.layout != "dense":
        return sweep
    graphs, direction = sweep.graphs.as_sparse(by_arc=sweep.counts), sweep.direction
    if direction is not None:
        assert isinstance(direction.arcs, Dense)
        size = len(graphs.tensors.start)
        arcs = direction.arcs.map(lambda part: part.expand(size, *part.shape[1:])).as_sparse()
        direction = direction._replace(arcs=arcs.by_arc() if sweep.counts else arcs)
    return sweep._replace(graphs=graphs, direction=direction)
