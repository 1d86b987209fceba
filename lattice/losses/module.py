"""What the losses' modules have in common."""

from collections.abc import Callable
from typing import Any

import torch

from lattice.graphs.graph import Graph
from lattice.graphs.learned import parameters_of
from lattice.graphs.topology import Topology


class LossModule(torch.nn.Module):
    """Keeps a function's options as attributes, which users may change between calls.

    The parameters of a graph or a topology among them are the module's `weights`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)
        owners = [each for each in options.values() if isinstance(each, (Graph, Topology))]
        if learned := parameters_of(part for each in owners for part in each._learned_tensors()):
            self.weights = torch.nn.ParameterList(learned)

    def _call(
        self, function: Callable[..., torch.Tensor], *tensors: Any, **more: Any
    ) -> torch.Tensor:
        return function(
            *tensors, **more, **{name: getattr(self, name) for name in self._option_names}
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._option_names)
