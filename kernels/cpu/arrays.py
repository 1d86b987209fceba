"""Sharing memory between tensors and the flat arrays that kernels take."""

import ctypes
import functools
import math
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
_HUGE_PAGE = 2**21
_TINY = 1024
_MOST_KEPT = 2**22

STORED_AS: dict[torch.dtype, Any] = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.float16: np.uint16,  # See `simd/halves.py`.
    torch.bfloat16: np.int16,
}


class _Kept(threading.local):
    def __init__(self) -> None:
        self.memory: Array = np.empty(0, np.uint8)
        self.views: dict[Any, Array] = {}  # of all of `memory`, by type


_kept = _Kept()


def as_array(tensor: torch.Tensor) -> Array:
    """Return an array that shares `tensor`, of the type `STORED_AS[tensor.dtype]`."""
    if tensor.itemsize != 2:
        return tensor.numpy(force=True)
    bits: Array = (
        tensor.detach().resolve_neg().view(torch.int16).numpy().view(STORED_AS[tensor.dtype])
    )
    return bits


def flat(tensor: torch.Tensor) -> Array:
    """Return all the memory that `tensor` spans. With its strides, that serves any layout."""
    array = as_array(tensor)
    if array.flags.c_contiguous or (array.ndim > 1 and array.swapaxes(0, 1).flags.c_contiguous):
        return array.ravel("K")
    strides = tensor.stride()
    last = sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
    return as_array(tensor.as_strided((last + 1,), (1,)))


def packed(tensor: torch.Tensor) -> Array:
    """Return `tensor` as a contiguous array."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def filled(shape: int | tuple[int, ...], value: float, dtype: Any) -> Array:
    """`np.full`, which takes twice as long on small arrays."""
    array = np.empty(shape, dtype)
    array.fill(value)
    return array


@functools.lru_cache(maxsize=64)
def constant(values: tuple[int, ...]) -> Array:
    """Return an int64 array that nobody may change."""
    return np.array(values, np.int64)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return zeros from NumPy, whose huge pages make large ones several times cheaper."""
    return as_tensor(np.zeros(shape, STORED_AS[dtype]), dtype)


def as_tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor that shares an array of the type `STORED_AS[dtype]`."""
    if array.size == 0:  # Its strides would be 0, which are not those of a new tensor.
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    tensor = torch.from_numpy(array)
    return tensor.view(dtype) if dtype.itemsize == 2 else tensor


def on_huge_pages(shape: Sequence[int], dtype: Any) -> Array:
    """Return an unset array. A large one lies on whole huge pages, which are quick to touch."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 2 * _HUGE_PAGE:
        return np.empty(shape, dtype)
    data = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
    skip = -data.ctypes.data % _HUGE_PAGE
    array: Array = data[skip : skip + size].view(dtype)
    return array.reshape(shape)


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
    view = _kept.views.get(dtype)
    if view is not None and size <= len(view):
        return view[:size]
    count = int(size) * np.dtype(dtype).itemsize
    if count > _MOST_KEPT:
        return _on_a_cache_line(size, dtype)
    if len(_kept.memory) < count:
        room = min(max(2 ** count.bit_length(), _CACHE_LINE), _MOST_KEPT)
        _kept.memory, _kept.views = _on_a_cache_line(room, np.uint8), {}
    _kept.views[dtype] = _kept.memory.view(dtype)
    return _kept.views[dtype][:size]


def _on_a_cache_line(size: int, dtype: Any) -> Array:
    data = np.empty(size + _CACHE_LINE, dtype)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(data.data)) % _CACHE_LINE // data.itemsize
    return data[skip : skip + size]
