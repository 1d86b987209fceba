"""A graph's vector of weights, where all or some of it is read from the user's tensors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lattice._tensors import moved
from lattice._torch import is_batched, refuse_tangent, requires_grad
from lattice.errors import InputError
from lattice.graphs.core.held import Held, hold, parameter_under

FIELDS = ("weight", "start", "final")
"""The vectors that can be learned, in the order in which an operator takes their values."""


class Learned(NamedTuple):
    """A vector: one tensor, or else `constants` with a single-number tensor at each of `places`."""

    parts: list[Held]
    places: torch.Tensor | None = None
    constants: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        """Return the vector as it is now, in float64, on its tensors' device."""
        parts = [each.read().double() for each in self.parts]
        if self.places is None or self.constants is None:
            return parts[0]
        own = torch.cat(parts)
        return moved(self.constants, own.device).index_put((moved(self.places, own.device),), own)

    def stored(self) -> list[Any]:
        """Return the arguments of `restored`, for a pickle."""
        tensors, picks = [each.tensor for each in self.parts], [each.places for each in self.parts]
        return [tensors, picks, self.places, self.constants]


def restored(
    tensors: list[torch.Tensor],
    picks: list[torch.Tensor | None],
    places: torch.Tensor | None,
    constants: torch.Tensor | None,
) -> Learned:
    """Return what `Learned.stored` was called on."""
    return Learned([Held(*each) for each in zip(tensors, picks, strict=True)], places, constants)


def is_learned(value: object) -> bool:
    """Return whether a weight must be kept as a tensor, because a copy of it would not do.

    A frozen parameter counts, as it can still be loaded or unfrozen. So does a tensor whose values
    come later (on the meta device), or are many at once (under `vmap`).
    """
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return False
    is_parameter = isinstance(value, torch.nn.Parameter) or parameter_under(value) is not None
    return requires_grad(value) or is_parameter or value.is_meta or is_batched(value)


def find_learned(values: Any, name: str) -> tuple[Learned | None, Any]:
    """Return what is learned in `values`, if anything, and `values` with 0 in place of that."""
    is_list = isinstance(values, (list, tuple))
    listed = enumerate(values if is_list else [values])
    tensors = {at: value for at, value in listed if isinstance(value, torch.Tensor)}
    for value in tensors.values():
        refuse_tangent(value, name)
    tensors = {at: value for at, value in tensors.items() if is_learned(value)}
    if not tensors:
        return None, values
    if not is_list:
        return Learned([hold(values)]), torch.zeros(values.shape, device="cpu")
    for at, value in tensors.items():
        if value.numel() != 1:
            raise InputError(f"{name}[{at}] must be one number, but is {list(value.shape)}")
    with torch.inference_mode(False):  # Autograd will save it.
        places = torch.tensor(list(tensors), device="cpu")
    rest = [0.0 if at in tensors else value for at, value in enumerate(values)]
    return Learned([hold(each) for each in tensors.values()], places), rest


def traced_as_learned(vector: torch.Tensor) -> Learned:
    """In a trace every new vector is learned. One that would be copied outside it is cloned."""
    is_followed = vector.requires_grad or isinstance(vector, torch.nn.Parameter)
    return Learned([hold(vector if is_followed else vector.clone())])


def parameters_of(tensors: Iterable[torch.Tensor]) -> list[torch.nn.Parameter]:
    """Return the distinct parameters among `tensors`."""
    return list(
        {id(each): each for each in tensors if isinstance(each, torch.nn.Parameter)}.values()
    )
