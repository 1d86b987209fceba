"""Every name that lattice needs and torch keeps private, each behind a guard.

If a later torch drops one, importing lattice still works. Where there is a slower way that is
right, the fallback takes it; where there is none, it raises. A test lists any that are missing.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

MISSING: list[str] = []
"""The private names that this torch lacks."""


def _private(path: str, fallback: Any = None) -> Any:
    """Return `torch.<path>`, or else `fallback`, which by default raises when it is called."""
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING.append(path)
        return functools.partial(_unsupported, path) if fallback is None else fallback


def _unsupported(path: str, *_: object) -> NoReturn:
    raise RuntimeError(
        f"this call needs torch.{path}, which torch {torch.__version__} lacks: upgrade lattice"
    )


# Without any one of these three, every call goes through torch's dispatcher.
has_modes: Callable[[], bool] = _private("_C._len_torch_dispatch_stack", lambda: True)
is_transformed: Callable[[], bool] = _private("_C._are_functorch_transforms_active", lambda: True)
_is_tracing = _private("_C._is_tracing", lambda: True)

retains_graph: Callable[[], bool] = _private(
    "_C._autograd._get_current_graph_task_keep_graph", lambda: True
)
"""Whether the running backward pass was called with `retain_graph`."""

_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: True)

assume: Callable[[bool], None] = _private("_check", lambda _: None)
"""Tell `torch.compile` a fact about a size that depends on a tensor's values."""

BatchNorm: Any = _private(
    "nn.modules.batchnorm._BatchNorm",
    (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm),
)
"""For `isinstance`: every kind of batch normalisation."""

view_base: Callable[[torch.Tensor], torch.Tensor | None] = _private("Tensor._base.__get__")
"""Return the tensor of which this one is a view, if any."""

raw_stream: Callable[[int], int] = getattr(  # A build for CPUs alone lacks it.
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)

_version = _private("Tensor._version.__get__")
_running_backward = _private("_C._current_graph_task_id", lambda: -1)
_view_origin = _private("_C._autograd._get_creation_meta")

# `torch.func` wraps a tensor once for each transform that is running.
_is_wrapper = _private(
    "_C._functorch.is_functorch_wrapped_tensor",
    lambda _: is_transformed() and _unsupported("_C._functorch.is_functorch_wrapped_tensor"),
)
_is_mapped = _private("_C._functorch.is_batchedtensor")
_unwrapped = _private("_C._functorch.get_unwrapped")
_running_transforms = _private("_C._functorch.get_interpreter_stack")
_FORWARD_MODE = _private("_C._functorch.TransformType.Jvp", "any")  # Else suspect every transform.

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def is_constant(function: Callable[[], str]) -> Callable[[], str]:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def break_trace(reason: str) -> None:
    """End the graph that `torch.compile` is tracing. With `fullgraph`, its error gives `reason`."""
    if hasattr(torch._dynamo, "graph_break"):  # Looking it up earlier would import the compiler.
        torch._dynamo.graph_break(msg=reason)


def is_eager(*tensors: torch.Tensor | None) -> bool:
    """Return whether nothing traces or transforms this call, so that the host may read values."""
    if is_dynamo_compiling() or is_transformed() or has_modes() or _is_tracing():
        return False
    try:
        for each in tensors:
            # What a transform has wrapped has no address, even after the transform has ended.
            if each is not None and (
                type(each) not in _PLAIN_TYPES
                or not (each.data_ptr() or each.is_cpu or each.is_cuda)
            ):
                return False
    except RuntimeError:
        return False
    return True


def view_origin(view: torch.Tensor) -> str:
    """Return what made a view, such as "IN_CUSTOM_FUNCTION" or "MULTI_OUTPUT_NODE"."""
    return str(_view_origin(view).name)


def is_in_backward() -> bool:
    """Return whether a backward pass is running."""
    return bool(_running_backward() != -1)


def versions_of(*tensors: torch.Tensor | None) -> list[int]:
    """Return how often each tensor has been changed in place, where torch counts that."""
    found = []
    for each in tensors:
        found.append(-1 if each is None or each.is_inference() else _version(each))  # noqa: PERF401
    return found


def is_batched(tensor: torch.Tensor) -> bool:
    """Return whether `vmap` maps over `tensor`, so that its values cannot be read."""
    while _is_wrapped(tensor):
        if _is_mapped(tensor):
            return True
        tensor = _unwrapped(tensor)
    return False


def is_readable(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` has values for the host, even under a mode or a transform."""
    return type(tensor) in _PLAIN_TYPES and not (
        torch.compiler.is_compiling() or tensor.is_meta or is_batched(tensor)
    )


def has_saved_tensor_hooks() -> bool:
    """Return whether something, such as a checkpoint, sees the tensors that autograd saves."""
    return not is_dynamo_compiling() and _saved_tensor_hooks(True) is not None


def requires_grad(value: object) -> bool:
    """Return whether anything records a gradient by `value`.

    Inside `torch.func`, a tensor's own attribute speaks only for the innermost transform.
    """
    if not isinstance(value, torch.Tensor):
        return False
    tensor = value
    while not tensor.requires_grad and _is_wrapped(tensor):
        tensor = _unwrapped(tensor)
    return tensor.requires_grad


def refuse_tangent(tensor: torch.Tensor, name: str) -> None:
    """Raise if a forward-mode derivative is wanted, which would otherwise come out as 0."""
    if getattr(forward_ad, "_current_level", 0) < 0:  # No tensor can have a tangent.
        return
    is_hidden = _is_wrapped(tensor) and any(
        _FORWARD_MODE in (each.key(), "any") for each in (_running_transforms() or [])[:-1]
    )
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
    return not torch.compiler.is_compiling() and _is_wrapper(tensor)
