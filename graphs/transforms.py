"""Seeing through `torch.func`, which wraps a tensor once for each transform that is running."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._C import _functorch
from torch.autograd import forward_ad

# This is private to torch. Where it is missing, every call takes the general way.
is_transformed = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def requires_grad(value: object) -> bool:
    """Return whether anything records a gradient by `value`.

    Inside a transform, a tensor's own attribute speaks only for the innermost one.
    """
    if not isinstance(value, torch.Tensor):
        return False
    tensor = value
    while not tensor.requires_grad and _is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def refuse_tangent(tensor: torch.Tensor, name: str) -> None:
    """Raise if a forward-mode derivative is wanted, which would otherwise come out as 0."""
    outer = (_functorch.get_interpreter_stack() or [])[:-1] if _is_wrapped(tensor) else []
    is_hidden = any(each.key() == _functorch.TransformType.Jvp for each in outer)
    if is_hidden or forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            f"lattice has no forward-mode derivative, but {name} has a tangent"
        )


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Return the values on the host. They may share the tensor's memory."""
    if torch.compiler.is_compiling() or not (is_transformed() or _is_wrapped(tensor)):
        return tensor.numpy(force=True)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return np.array(tensor.tolist(), dtype).reshape(tensor.shape)


def _is_wrapped(tensor: torch.Tensor) -> bool:
    return not torch.compiler.is_compiling() and _functorch.is_functorch_wrapped_tensor(tensor)
