"""Tensors that stand for Python objects.

A torch operator takes only tensors and numbers. Passing a graph by handle lets the operator
compile it when it runs, so `torch.compile` never traces that work and a new graph costs no
new trace.
"""

import itertools
import weakref
from typing import Any

import torch

_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(owner: object) -> torch.Tensor:
    """Return a tensor that `owner_of` maps back to `owner` for as long as that lives."""
    number = next(_numbers)
    _owners[number] = owner
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def owner_of(handle: torch.Tensor) -> Any:
    """Return the object that `handle` stands for."""
    owner = _owners.get(int(handle))
    if owner is None:
        raise RuntimeError("a traced program uses a Graph that no longer exists in this process")
    return owner
