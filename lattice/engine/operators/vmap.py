"""The operators under `torch.vmap`. Every tensor of an operator has the batch as its first axis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lattice.engine.operators.packing import PackedBatch
from lattice.errors import InputError
from lattice.kernels.interface.sweeps import GradientShape

Arguments = list[Any]
Rule = Callable[[Callable[[Arguments], list[Tensor]], Arguments, int], list[Tensor]]
"""Takes the operator, its arguments and vmap's size N. Returns results with N as the first axis."""


@dataclass
class Mapped:
    """A tensor whose first axis is vmap's."""

    tensor: Tensor


def marked(flat: Sequence[Any], axes: Sequence[Any]) -> list[Any]:
    """Return an operator's flat arguments, with a `Mapped` for each tensor that has an axis."""
    return [
        Mapped(value.movedim(axis, 0)) if isinstance(axis, int) else value
        for value, axis in zip(flat, axes, strict=True)
    ]


def into_batch(
    run: Callable[[Arguments], list[Tensor]], given: Arguments, count: int
) -> list[Tensor]:
    """Run N batches of B sequences as one batch of N * B."""
    first = given[0]
    size = first.tensor.shape[1] if isinstance(first, Mapped) else first.shape[0]

    def fold(value: Any) -> Any:
        if isinstance(value, GradientShape):
            return value._replace(sizes=[count * size, *value.sizes[1:]])
        if isinstance(value, PackedBatch):  # Its key is of the structure, which is shared.
            return value._replace(labels=fold(value.labels), sizes=fold(value.sizes))
        if not isinstance(value, (Tensor, Mapped)):
            return _inside(value, fold)
        stacked = value.tensor if isinstance(value, Mapped) else value[None]
        if stacked.dim() == 1:  # The scalar from `no_gradient`, which is always 0.
            return stacked.sum()
        if isinstance(value, Tensor) and value.shape[0] == 1 != size:  # It serves every sequence.
            return value
        return stacked.expand(count, size, *stacked.shape[2:]).flatten(0, 1)

    results = run([fold(value) for value in given])
    return [each.unflatten(0, (count, size)) for each in results]


def one_by_one(
    run: Callable[[Arguments], list[Tensor]], given: Arguments, count: int
) -> list[Tensor]:
    """Run each of the N batches by itself, so that an error counts sequences as the caller does."""

    def take(value: Any, at: int) -> Any:
        if isinstance(value, Mapped):
            return value.tensor[at]
        return _inside(value, lambda part: take(part, at))

    if count == 0:
        raise InputError("vmap maps over an axis of size 0, but lattice needs 1 or more")
    results = [run([take(each, at) for each in given]) for at in range(count)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def _inside(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to the fields of a NamedTuple. Anything else stays as it is."""
    return type(value)(*map(change, value)) if isinstance(value, tuple) else value
