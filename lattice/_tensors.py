"""Getting tensors onto a device and into a type cheaply, without disturbing `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from lattice._torch import has_modes, is_plain, is_transformed

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Cache `function` for good, except while tracing, where its tensors have no values."""
    results: dict[Any, Result] = {}

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or (
            has_modes() and type(torch.empty(0)) is not torch.Tensor
        ):
            return function(*args, **kwargs)
        key = args, *kwargs.items()
        result = results.get(key)
        if result is None:
            with torch.inference_mode(False):  # A later call may be recorded by autograd.
                result = function(*args, **kwargs)
            if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
                results[key] = result
        return result

    return call


@remembered
def constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return nested tuples as a tensor. Only the first call copies to the device."""
    return torch.tensor(values, dtype=dtype, device=device)


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. A copy to a GPU does not synchronise with it."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=device.type == "cuda")


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return contiguous zeros. On a CPU they are NumPy's, which are several times cheaper."""
    if (
        torch.compiler.is_compiling()
        or is_transformed()
        or not (is_plain(tensor) and tensor.is_cpu)
    ):
        return tensor.new_zeros(tensor.shape)
    memory = np.zeros(max(tensor.numel(), 1) * tensor.itemsize, np.uint8)
    return torch.from_numpy(memory).view(tensor.dtype)[: tensor.numel()].view(tensor.shape)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return half types as float32, and other types as they are."""
    return tensor if tensor.dtype.itemsize > 2 else tensor.float()
