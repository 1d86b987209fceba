"""What the losses' modules have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lattice.graphs.core.held import with_tensors_swapped
from lattice.graphs.core.learned import parameters_of
from lattice.graphs.graph import Graph
from lattice.graphs.topology import Topology, held_tensors


class LossModule(torch.nn.Module):
    """Keeps a function's options as attributes, which users may change between calls.

    The parameters of a graph or a topology among them are the module's `weights`.
    """

    _held: Sequence[torch.Tensor] = ()  # The parameters that the options hold.

    _unsaved: bool = False  # Whether an earlier release left `weights` out of the state dict.

    def __init__(self, **options: Any) -> None:
        super().__init__()
        for name, value in options.items():
            setattr(self, name, value)
        self._option_names = tuple(options)
        self._gather_weights()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in vars(self).get("_option_names", ()) and isinstance(value, (Graph, Topology)):
            self._gather_weights()
            self._unsaved = True

    def _gather_weights(self) -> None:
        options = [getattr(self, name) for name in self._option_names]
        owners = [each for each in options if isinstance(each, (Graph, Topology))]
        if learned := parameters_of(part for each in owners for part in held_tensors(each)):
            if "_held" not in vars(self):
                self.register_load_state_dict_post_hook(_adopt_weights)  # type: ignore[no-untyped-call]
            self.weights, self._held = torch.nn.ParameterList(learned), learned
        elif self._held:
            del self.weights
            self._held = ()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Do without weights that earlier releases did not save: frozen ones, or those set late."""
        for at, weight in enumerate(self.weights if self._held else ()):
            if self._unsaved or not weight.requires_grad:
                state_dict.setdefault(f"{prefix}weights.{at}", weight)
        super()._load_from_state_dict(state_dict, prefix, *rest)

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
                options[name] = with_tensors_swapped(each, swaps)
        return options

    def _call(
        self, function: Callable[..., torch.Tensor], *tensors: Any, **more: Any
    ) -> torch.Tensor:
        return function(*tensors, **more, **self._options())

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._option_names)


def _adopt_weights(module: LossModule, _: object) -> None:
    vars(module).update(module._options(), _held=list(module.weights) if module._held else ())
