"""What the losses' modules have in common."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lattice.graphs.core.learned import parameters_of
from lattice.graphs.graph import Graph
from lattice.graphs.topology import Topology, held_tensors


class LossModule(torch.nn.Module):
    """Keeps a function's options as attributes, which users may change between calls.

    The parameters of a graph or a topology among them are the module's `weights`.
    """

    _held: Sequence[torch.Tensor] = ()  # The parameters that the options hold.

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)
        owners = [each for each in options.values() if isinstance(each, (Graph, Topology))]
        if learned := parameters_of(part for each in owners for part in held_tensors(each)):
            self.weights, self._held = torch.nn.ParameterList(learned), learned
            self.register_load_state_dict_post_hook(_adopt_weights)  # type: ignore[no-untyped-call]

    def _options(self) -> dict[str, Any]:
        """Return the options, holding whatever now stands in `weights`.

        torch replaces parameters in `functional_call`, `DataParallel` and `load_state_dict`.
        """
        options = {name: getattr(self, name) for name in self._option_names}
        if not self._held or all(a is b for a, b in zip(self._held, self.weights, strict=True)):
            return options
        swaps = dict(zip(map(id, self._held), self.weights, strict=True))
        for name, each in options.items():
            if isinstance(each, (Graph, Topology)):
                kept = {id(part): part for part in held_tensors(each)}
                options[name] = copy.deepcopy(each, kept | swaps)
        return options

    def _call(
        self, function: Callable[..., torch.Tensor], *tensors: Any, **more: Any
    ) -> torch.Tensor:
        return function(*tensors, **more, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._option_names)


def _adopt_weights(module: LossModule, _: object) -> None:
    vars(module).update(module._options(), _held=list(module.weights))
