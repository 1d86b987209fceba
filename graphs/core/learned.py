"""Weights that require gradients. They are kept as the user's own tensors, and read afresh."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from lattice._tensors import moved
from lattice._torch import refuse_tangent, requires_grad, view_base
from lattice.errors import InputError


class Held(NamedTuple):
    """A weight that is a tensor, or the numbers of a parameter at the flat indices `places`.

    A view is not kept itself: moving or copying its module would leave it on the old values.
    """

    tensor: torch.Tensor
    places: torch.Tensor | None = None

    def size(self) -> int:
        return (self.tensor if self.places is None else self.places).numel()

    def read(self) -> torch.Tensor:
        """Return [size], as it is now."""
        flat = self.tensor.reshape(-1)
        return flat if self.places is None else flat[moved(self.places, flat.device)]


def hold(tensor: torch.Tensor) -> Held:
    refuse_tangent(tensor, "a weight")
    base = None if torch.compiler.is_compiling() else view_base(tensor)
    if not isinstance(base, torch.nn.Parameter):
        return Held(tensor)
    offset = tensor.storage_offset() - base.storage_offset()
    if tensor.numel() == 1 and base.is_contiguous():
        return Held(base, torch.tensor([offset], device="cpu"))
    # Lay the flat indices out as the parameter's numbers are, and look at them as the view does.
    places = torch.empty_strided(base.shape, base.stride(), dtype=torch.int64, device="cpu")
    places.copy_(torch.arange(base.numel(), device="cpu").view(base.shape))
    return Held(base, places.as_strided(tensor.shape, tensor.stride(), offset).flatten().clone())


class Learned(NamedTuple):
    """A vector: one tensor, or else `constants` with a single-number tensor at each of `places`."""

    parts: list[torch.Tensor]
    picks: list[torch.Tensor | None]  # for each part, its `Held.places`
    places: torch.Tensor | None = None
    constants: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        """Return the vector as it is now, in float64, on its tensors' device."""
        parts = [Held(*each).read().double() for each in zip(self.parts, self.picks, strict=True)]
        if self.places is None or self.constants is None:
            return parts[0]
        own = torch.cat(parts)
        return moved(self.constants, own.device).index_put((moved(self.places, own.device),), own)


def find_learned(values: Any, name: str) -> tuple[Learned | None, Any]:
    """Return what is learned in `values`, if anything, and `values` with 0 in place of that."""
    for value in values if isinstance(values, (list, tuple)) else [values]:
        if isinstance(value, torch.Tensor):
            refuse_tangent(value, name)
    if requires_grad(values) and values.is_floating_point():
        return _learned([values], None), torch.zeros(values.shape, device="cpu")
    if not isinstance(values, (list, tuple)):
        return None, values
    places = [at for at, value in enumerate(values) if requires_grad(value)]
    for at in places:
        if values[at].numel() != 1:
            raise InputError(f"{name}[{at}] must be one number, but is {list(values[at].shape)}")
    rest = [0.0 if requires_grad(value) else value for value in values]
    parts = [values[at] for at in places]
    return _learned(parts, torch.tensor(places, device="cpu")) if places else None, rest


def _learned(tensors: list[torch.Tensor], places: torch.Tensor | None) -> Learned:
    held = [hold(each) for each in tensors]
    return Learned([each.tensor for each in held], [each.places for each in held], places)


def parameters_of(tensors: Iterable[torch.Tensor]) -> list[torch.nn.Parameter]:
    """Return the distinct parameters among `tensors`."""
    return list(
        {id(each): each for each in tensors if isinstance(each, torch.nn.Parameter)}.values()
    )
