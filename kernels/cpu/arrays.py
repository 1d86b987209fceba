"""Sharing memory between tensors and the flat arrays that kernels take."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

Values = tuple[Array, ...]
"""Storage for numbers in one of the `formats`: as a rule, one flat array for each of its parts."""

_CACHE_LINE = 64
_LARGE = 2**16


def flat(tensor: torch.Tensor) -> Array:
    """Return all the memory that `tensor` spans. With its strides, that serves any layout."""
    if tensor.is_contiguous():
        return tensor.numpy(force=True).ravel()
    strides = tensor.stride()
    last = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,)).numpy(force=True)


def packed(tensor: torch.Tensor) -> Array:
    """Return `tensor` as a contiguous array."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def filled(shape: int | tuple[int, ...], value: float, dtype: Any) -> Array:
    """`np.full`, which takes twice as long on small arrays."""
    array = np.empty(shape, dtype)
    array.fill(value)
    return array


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return zeros. Large ones are NumPy's, whose huge pages make them several times cheaper."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.zeros(size, np.uint8)).view(dtype).view(shape)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """As `zeros`, but unset. The pages of a large tensor cost nothing until they are touched."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(shape)


def aligned(parts: int, size: int, dtype: Any) -> tuple[Array, ...]:
    """Return `parts` unset arrays that begin on cache lines."""
    stride = -(-size // _CACHE_LINE) * _CACHE_LINE
    data = np.empty(parts * stride + _CACHE_LINE, dtype)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(data.data)) % _CACHE_LINE // data.itemsize
    return tuple([data[begin : begin + size] for begin in range(skip, parts * stride, stride)])
