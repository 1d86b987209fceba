"""Tensors that stand for Python objects.

A torch operator takes only tensors and numbers. Passing a graph by handle lets the operator
compile it when it runs, so `torch.compile` never traces that work and a new graph costs no
new trace.
"""

import secrets
import weakref
from typing import Any

import torch

from lattice._torch import has_modes
from lattice.errors import InputError

_by_number: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_by_tensor: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(owner: object) -> torch.Tensor:
    """Return a tensor that `owners_of` maps back to `owner`, which must keep it, while that lives.

    Its number is random, so that in a program that was saved and loaded by another process it
    cannot stand for some other object.
    """
    number = secrets.randbits(63)
    with torch.inference_mode(False):
        handle = torch.tensor(number, device="cpu")
    _by_number[number] = _by_tensor[id(handle)] = owner
    return handle


def owners_of(handles: torch.Tensor) -> list[Any]:
    """Return the objects that one handle, or a vector of them, stands for."""
    numbers = handles.tolist() if handles.dim() else [int(handles)]
    owners = [_by_number.get(number) for number in numbers]
    if any(owner is None for owner in owners):
        raise InputError(
            "a traced or exported program uses a Graph that does not exist in this process. Such a "
            "program only refers to its graphs: keep them alive, and trace it where it is to run"
        )
    return owners


def owners_if_known(handles: torch.Tensor) -> object:
    """Return something that keeps the objects alive. Under a mode, `handles` may have no values."""
    if has_modes() or handles.dim() > 1:  # Handles are never a matrix.
        return _by_tensor.get(id(handles))
    return owners_of(handles)
