"""What the losses' modules have in common."""

from collections.abc import Callable
from typing import Any

import torch


class LossModule(torch.nn.Module):
    """Keeps a function's options as attributes, which users may change between calls."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _call(
        self, function: Callable[..., torch.Tensor], *tensors: Any, **more: Any
    ) -> torch.Tensor:
        return function(
            *tensors, **more, **{name: getattr(self, name) for name in self._option_names}
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._option_names)
