"""How functions are handed to Triton, and launched."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import torch

import triton
import triton.language as tl
from lattice.errors import InputError

INTERPRETED = bool(triton.knobs.runtime.interpret)

INFINITY = tl.constexpr(math.inf)

Opaque: TypeAlias = tl.core.base_value
"""A tile or a tuple of tiles that only its number format looks into. Triton refuses `Any`."""

_REGISTERS = 65_536
"""The registers that the threads of one program share on an NVIDIA GPU."""

_compiled: dict[Any, Any] = {}


def helper(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return triton.jit(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Mark a kernel. It is specialised on its constants alone, so new sizes compile nothing.

    For that, its parameters must be flat: Triton specialises the members of a tuple regardless.
    """
    parameters = inspect.signature(function).parameters.values()
    variable = [each.name for each in parameters if each.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=variable, do_not_specialize_on_alignment=variable)


@helper
def double(value: tl.constexpr) -> Any:
    """Return a float64 constant. A bare one would be rounded to float32."""
    return tl.full((), value, tl.float64)


@helper
def uniform(flag: tl.tensor) -> Any:
    """Return a flag on which all threads agree, in a form that shows ptxas that they do.

    It cannot tell that of a sum of floats. A loop that depended on one would have its counters and
    addresses in every thread's registers, and not once for each warp, and they would spill.
    """
    return tl.max(tl.zeros((32,), tl.int32) + flag.to(tl.int32), 0) != 0


def launch(
    function: Any, *, programs: int, threads: int, together: int = 1, **arguments: Any
) -> None:
    """Run a kernel on the device of its first parameter, and on that device's current stream.

    It gets so few registers that `together` programs fit in a multiprocessor.
    """
    device = arguments[function.arg_names[0]].device
    if programs == 0:
        return
    if INTERPRETED:
        with np.errstate(all="ignore"):  # The kernels rely on infinities.
            function[(programs,)](**arguments)
        return
    # The kernel is specialised on nothing but these, so its compiled form is looked up only once.
    tensors, constants, every = _parameters(function.fn)
    driver, types = _driver(device), [arguments[name].dtype for name in tensors]
    key = function.fn, driver, device, threads, together, *types, *map(arguments.get, constants)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if (compiled := _compiled.get(key)) is not None:
            compiled[programs, 1, 1](*every(arguments))
            return
        target = driver.get_current_target()
        # Were a product fused into a sum across threads, they would not all get the same bits.
        options = {"num_warps": max(threads // target.warp_size, 1), "enable_fp_fusion": False}
        if target.backend == "cuda":
            # Without a stated limit, ptxas spills registers so that more programs fit at once.
            options["maxnreg"] = min(_REGISTERS // (threads * together), 255)
        compiled = function[(programs,)](**arguments, **options)
        if target.backend == "cuda":  # For AMD, Triton also specialises on a tensor's size.
            _compiled[key] = compiled


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], list[str], Any]:
    """Return the names of a kernel's tensors and constants, and what puts arguments in order."""
    kinds = {name: each.annotation for name, each in inspect.signature(function).parameters.items()}
    tensors = [name for name, kind in kinds.items() if kind is tl.tensor]
    return tensors, [name for name in kinds if kinds[name] is tl.constexpr], itemgetter(*kinds)


def _driver(device: torch.device) -> Any:
    try:
        driver = triton.runtime.driver.active
    except RuntimeError:
        if device.type == "cuda":
            raise
        driver = None
    if driver is None or driver.get_active_torch_device().type != device.type:
        raise InputError(
            f"the scores are on {device}, but the triton back end needs them on a GPU, "
            "unless TRITON_INTERPRET=1 is set before Triton is imported"
        )
    return driver


def size_class(size: int, classes: tuple[int, ...]) -> int:
    """Return the first of `classes` that holds `size`, or else the last."""
    return next((each for each in classes if size <= each), classes[-1])
