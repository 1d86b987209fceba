"""Getting tensors onto a device and into a type cheaply, without disturbing `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from lattice._torch import has_modes, is_eager, is_transformed, raw_stream
from lattice.errors import InputError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

Cache = dict[Any, Any]

_CPU = torch.device("cpu")
_captured: Cache = {}


def current_stream(device: torch.device) -> int | None:
    """Return what tells the stream of the next launch from others, or None during a capture."""
    if device.type != "cuda":
        return 0
    index = torch.cuda.current_device()
    if device.index in (index, None):
        return None if torch.cuda.is_current_stream_capturing() else raw_stream(index)
    with torch.cuda.device(device):
        return current_stream(device)


def kept(cache: Cache, key: object, compute: Callable[[], Result]) -> Result:
    """Return `compute()`, which is called once for each `key`."""
    if key not in cache:
        cache[key] = compute()
    result: Result = cache[key]
    return result


def kept_on(
    device: torch.device, cache: Cache, key: object, compute: Callable[[], Result]
) -> Result:
    """As `kept`, where `compute` makes tensors on `device`. Each stream gets its own result.

    Another stream's could be read before it is written. A capture begins by synchronising the
    device, so it may take any. What it makes itself is not kept, as nothing has written that yet.
    What it takes is kept for good, since every replay reads it.
    """
    by_stream = cache.setdefault((key, device), {})
    stream = 0 if device == _CPU else current_stream(device)
    if stream is not None:
        return kept(by_stream, stream, compute)
    return cast(Result, captured(next(iter(by_stream.values())))) if by_stream else compute()


def captured(value: Result) -> Result:
    """Keep `value` alive to the end of the process, as a CUDA graph points into its tensors."""
    return cast(Result, _captured.setdefault(id(value), value))


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Cache `function` for good, except while tracing, where its tensors have no values.

    If it makes tensors on a device, that must be its last positional argument.
    """
    results: Cache = {}
    compute = torch.inference_mode(False)(function)  # A later call may be recorded by autograd.

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_dynamo_compiling() or (has_modes() and type(torch.empty(0)) is not torch.Tensor):
            return function(*args, **kwargs)
        key = args, *kwargs.items()
        device = args[-1] if args and type(args[-1]) is torch.device else _CPU
        if (found := results.get((key, device))) and (stream := current_stream(device)) in found:
            return found[stream]  # type: ignore[no-any-return]
        # What `torch.func` makes has no memory that a later kernel can read, so it is not kept.
        cache = (
            {(key, device): dict(results.get((key, device), {}))} if is_transformed() else results
        )
        return kept_on(device, cache, key, lambda: compute(*args, **kwargs))

    return call


@remembered
def constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return nested tuples as a tensor. Only the first call copies to the device."""
    return tensor_on(values, dtype, device)


def tensor_on(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return `torch.tensor(values)` on `device`, without synchronising a GPU as that would."""
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return moved(torch.tensor(values, dtype=dtype, device=_CPU), device)


def repeated(value: int, size: int) -> torch.Tensor:
    """Return [size] int64 on the host, from NumPy where that may be, as it is quicker."""
    if is_eager():
        return torch.from_numpy(np.array([value] * size, np.int64))
    return torch.full((size,), value, device="cpu")


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. A copy to a GPU does not synchronise with it."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and not (torch.compiler.is_compiling() or has_modes()):
        is_captured = current_stream(device) is None
        if is_captured and not tensor.is_pinned():
            # Each replay would read host memory that has long been freed.
            raise InputError(
                "a CUDA graph is being captured, but this call copies from the host: keep lengths "
                "and targets on the GPU, give a GraphBatch for a list of graphs, and call it once "
                "before"
            )
        if not is_captured and (is_transformed() or tensor.is_pinned()):  # `vmap` cannot ask.
            # The GPU reads pinned memory later, when the caller may have filled it again.
            tensor = tensor.clone()
    return tensor.to(device, non_blocking=device.type == "cuda")


def near_float64(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` on a device that is sure to have float64. Apple's GPUs have none."""
    return tensor if tensor.is_cpu or tensor.is_cuda or tensor.is_meta else tensor.cpu()


def device_for_graphs(device: torch.device | str | int) -> torch.device:
    """Return where graphs lie that are sent to `device`."""
    return near_float64(torch.empty(0, device=device)).device


def zeros_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return contiguous zeros. On a CPU they are NumPy's, which are several times cheaper."""
    dtype = dtype or tensor.dtype
    if not (is_eager(tensor) and tensor.is_cpu):
        return tensor.new_zeros(tensor.shape, dtype=dtype)
    memory = np.zeros(max(tensor.numel(), 1) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype)[: tensor.numel()].view(tensor.shape)


def rows_at(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Return `values[index]` for a vector `index`, whose gradient has the same bits each time.

    On a GPU, the backward passes of `index_select` and `gather` add floats atomically, and that of
    indexing does not. On a CPU it is the other way round.
    """
    return values[index] if values.is_cuda else values.index_select(0, index)


def rows_of_each(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Return `values[b, index[b]]` for each sequence b. See `rows_at`."""
    (size, rows), flat = values.shape[:2], index.flatten(1)
    sequence = _column_of_numbers(size, values.device)
    if values.is_cuda:
        return values[sequence, flat].view(*index.shape, *values.shape[2:])
    found = values.flatten(0, 1).index_select(0, flat.add(sequence, alpha=rows).flatten())
    return found.view(*index.shape, *values.shape[2:])


@remembered
def _column_of_numbers(size: int, device: torch.device) -> torch.Tensor:
    return torch.arange(size, device=device)[:, None]


def columns_at(values: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return [B, T, K]: each sequence's [B, K] `columns` of [B, T, C] `values`. See `rows_at`."""
    if values.is_cuda:
        return values.mT[_column_of_numbers(values.shape[0], values.device), columns].mT
    return values.gather(2, columns[:, None].expand(-1, values.shape[1], -1))


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return half types as float32, and other types as they are."""
    return tensor if tensor.dtype.itemsize > 2 else tensor.float()
