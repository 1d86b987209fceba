"""Weights that require gradients. They are kept as the user's own tensors, and read afresh."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lattice.errors import InputError
from lattice.graphs.constants import moved


class Learned(NamedTuple):
    """A vector: one tensor, or else `constants` with a single-number tensor at each of `places`."""

    parts: list[torch.Tensor]
    places: torch.Tensor | None = None
    constants: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        """Return the vector as it is now, in float64, on its tensors' device."""
        if self.places is None or self.constants is None:
            return self.parts[0].double()
        own = torch.stack([part.reshape(()).double() for part in self.parts])
        return moved(self.constants, own.device).index_put((moved(self.places, own.device),), own)


def requires_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def find_learned(values: Any, name: str) -> tuple[Learned | None, Any]:
    """Return what is learned in `values`, if anything, and `values` with 0 in place of that."""
    if requires_grad(values) and values.is_floating_point():
        return Learned([values]), torch.zeros(values.shape, device="cpu")
    if not isinstance(values, (list, tuple)):
        return None, values
    places = [at for at, value in enumerate(values) if requires_grad(value)]
    for at in places:
        if values[at].numel() != 1:
            raise InputError(f"{name}[{at}] must be one number, but is {list(values[at].shape)}")
    rest = [0.0 if requires_grad(value) else value for value in values]
    parts = [values[at] for at in places]
    return Learned(parts, torch.tensor(places, device="cpu")) if places else None, rest


def parameters_of(tensors: Iterable[torch.Tensor]) -> list[torch.nn.Parameter]:
    """Return the distinct parameters that `tensors` are, or are views of."""
    bases = (each if each._base is None else each._base for each in tensors)
    return list({id(each): each for each in bases if isinstance(each, torch.nn.Parameter)}.values())
