"""Sharing memory between tensors and the flat arrays that kernels take."""

import ctypes
import operator
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[Any]

Values = tuple[Array, ...]
"""Storage for numbers in one of the `formats`: as a rule, one flat array for each of its parts."""

_CACHE_LINE = 64
_TINY = 512
_MOST_KEPT = 2**22

_STORED_AS = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: np.int16,
}


class _Kept(threading.local):
    memory: Array = np.empty(0, np.uint8)


_kept = _Kept()


def flat(tensor: torch.Tensor) -> Array:
    """Return all the memory that `tensor` spans. With its strides, that serves any layout."""
    array = tensor.numpy(force=True)
    if array.flags.c_contiguous or (array.ndim > 1 and array.swapaxes(0, 1).flags.c_contiguous):
        return array.ravel("K")
    strides = tensor.stride()
    last = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return tensor.as_strided((last + 1,), (1,)).numpy(force=True)


def packed(tensor: torch.Tensor) -> Array:
    """Return `tensor` as a contiguous array."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def filled(shape: int | tuple[int, ...], value: float, dtype: Any) -> Array:
    """`np.full`, which takes twice as long on small arrays."""
    array = np.empty(shape, dtype)
    array.fill(value)
    return array


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return zeros from NumPy, whose huge pages make large ones several times cheaper."""
    return _as_tensor(np.zeros(shape, _STORED_AS[dtype]), dtype)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """As `zeros`, but unset."""
    return _as_tensor(np.empty(shape, _STORED_AS[dtype]), dtype)


def _as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    if array.size == 0:  # Its strides would be 0, which are not those of a new tensor.
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype == torch.bfloat16 else tensor


def aligned(parts: int, size: int, dtype: Any) -> tuple[Array, ...]:
    """Return `parts` unset arrays. Unless they are tiny, they begin on cache lines."""
    if size < _TINY:
        return tuple([np.empty(size, dtype) for _ in range(parts)])
    stride = -(-size // _CACHE_LINE) * _CACHE_LINE
    data = _on_a_cache_line(parts * stride, dtype)
    return tuple([data[begin : begin + size] for begin in range(0, parts * stride, stride)])


def borrowed(size: int, dtype: Any) -> Array:
    """Return an unset array on a cache line, which is this thread's until it next calls this.

    Up to `_MOST_KEPT` bytes are kept from call to call, since fresh pages are slow to touch.
    """
    count = size * np.dtype(dtype).itemsize
    if count > _MOST_KEPT:
        return _on_a_cache_line(size, dtype)
    if len(_kept.memory) < count:
        _kept.memory = _on_a_cache_line(min(2 * count, _MOST_KEPT), np.uint8)
    memory: Array = _kept.memory[:count].view(dtype)
    return memory


def _on_a_cache_line(size: int, dtype: Any) -> Array:
    data = np.empty(size + _CACHE_LINE, dtype)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(data.data)) % _CACHE_LINE // data.itemsize
    return data[skip : skip + size]
