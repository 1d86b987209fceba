"""A batch that tensor operations build again at each use, so that it follows learned weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from lattice.graphs.core.held import Held, hold
from lattice.graphs.core.learned import is_learned
from lattice.graphs.layouts.compiled import CompiledBatch
from lattice.graphs.layouts.compiler import GraphTensors

Tensor = torch.Tensor


class Afresh(NamedTuple):
    """What makes a `CompiledBatch`: `build`, given the present values of `weights` by name."""

    size: int
    build: Callable[..., GraphTensors]
    weights: dict[str, tuple[Held, tuple[int, ...]]]  # each with its shape
    device: torch.device | None = None  # None leaves it where `build` puts it

    def compiled(self) -> CompiledBatch:
        now = {name: held.read().view(shape) for name, (held, shape) in self.weights.items()}
        batch = CompiledBatch(self.size, self.build(**now))
        return batch if self.device is None else batch.to(self.device)

    def learned_tensors(self) -> list[Tensor]:
        return [held.tensor for held, _ in self.weights.values() if is_learned(held.tensor)]


def from_weights(
    size: int, build: Callable[..., GraphTensors], **weights: Tensor
) -> CompiledBatch | Afresh:
    """Return the batch of `build(**weights)`. It follows those that are learned, and copies others.

    A traced program runs again at each call, so there it is built at once.
    """
    if torch.compiler.is_compiling() or not any(map(is_learned, weights.values())):
        own = {name: each.to(torch.float64, copy=True) for name, each in weights.items()}
        return CompiledBatch(size, build(**own))
    held = {
        name: (hold(each) if is_learned(each) else Held(each.clone()), tuple(each.shape))
        for name, each in weights.items()
    }
    return Afresh(size, build, held)
