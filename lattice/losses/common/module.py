"""What the losses' modules have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lattice.errors import warn
from lattice.graphs.core.following import with_tensors_swapped
from lattice.graphs.graph import Graph
from lattice.graphs.topology import Topology, module_parameters


class LossModule(torch.nn.Module):
    """Keeps a function's options as attributes, which users may change between calls.

    The parameters of a graph or a topology among them are the module's `weights`.
    """

    _held: Sequence[torch.Tensor] = ()  # The parameters that the options hold.

    _is_late: bool = False  # Whether it had no weights until a graph was assigned to it.

    def __init__(self, **options: Any) -> None:
        super().__init__()
        for name, value in options.items():
            setattr(self, name, value)
            self._take_weights(value)
        self._option_names = tuple(options)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in vars(self).get("_option_names", ()):
            had_weights = bool(self._held)
            self._take_weights(value)
            self._is_late |= bool(self._held) and not had_weights

    def _take_weights(self, option: object) -> None:
        """A graph without parameters leaves `weights` alone: it may be computed from them."""
        if isinstance(option, (Graph, Topology)) and (learned := module_parameters(option)):
            if not self._held:
                self.register_load_state_dict_post_hook(_adopt_weights)  # type: ignore[no-untyped-call]
            self.weights, self._held = torch.nn.ParameterList(learned), learned

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Earlier releases did not save the weights of a graph that was assigned late."""
        for at, weight in enumerate(self.weights if self._is_late else ()):
            if (key := f"{prefix}weights.{at}") not in state_dict:
                warn(f"the state dict has no {key}, so that weight is left as it is")
                state_dict[key] = weight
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
    vars(module).update(module._options(), _held=list(module.weights))
