"""How functions are handed to Triton, and launched."""

import bisect
import contextlib
import inspect
import math
from collections.abc import Callable
from operator import attrgetter, itemgetter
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

Arguments = dict[str, Any]

_REGISTERS = 65_536
"""The registers that the threads of one program share on an NVIDIA GPU."""

_get_type = attrgetter("dtype")


def helper(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return triton.jit(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Mark a kernel. It is specialised on its constants alone, so new sizes compile nothing.

    For that, its parameters must be flat: Triton specialises the members of a tuple regardless.
    """
    kinds = {name: each.annotation for name, each in inspect.signature(function).parameters.items()}
    variable = [name for name in kinds if kinds[name] is not tl.constexpr]
    jitted = triton.jit(
        function, do_not_specialize=variable, do_not_specialize_on_alignment=variable
    )
    tensors = [name for name in kinds if kinds[name] is tl.tensor]
    constants = [name for name in kinds if name not in variable]
    # The first two have a name twice, as `itemgetter` gives no tuple for a single one.
    orders = [*tensors, tensors[0]], ["threads", "threads", *constants], kinds
    jitted.getters, jitted.bound = [itemgetter(*each) for each in orders], {}
    return jitted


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


def launch(function: Any, programs: int, arguments: Arguments, together: int = 1) -> None:
    """Run a kernel on the device of its first tensor, and on that device's current stream.

    `arguments` has the kernel's by name, perhaps among others, and a program's `threads`. It gets
    so few registers that `together` programs fit in a multiprocessor.
    """
    if programs == 0:
        return
    get_tensors, get_constants, get_all = function.getters
    if INTERPRETED:
        with np.errstate(all="ignore"):  # The kernels rely on infinities.
            function[(programs,)](*get_all(arguments))
        return
    tensors, values = get_tensors(arguments), get_all(arguments)
    # The kernel is specialised on nothing but these, so it is bound only once.
    key = (
        tensors[0].get_device(),
        together,
        get_constants(arguments),
        tuple(map(_get_type, tensors)),
    )
    run = function.bound.get(key)
    if run is None or not run(programs, values):
        device = tensors[0].device
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            if run is None or not run(programs, values):
                size = arguments["threads"], together
                function.bound[key] = _launch_and_bind(function, programs, values, device, *size)


def _launch_and_bind(
    function: Any, programs: int, values: Any, device: torch.device, threads: int, together: int
) -> Callable[[int, Any], bool] | None:
    """Launch through Triton, which compiles the kernel. Return a direct way to its launcher."""
    active, driver = triton.runtime.driver, _driver(device)
    target = driver.get_current_target()
    # Were a product fused into a sum across threads, they would not all get the same bits.
    options = {"num_warps": max(threads // target.warp_size, 1), "enable_fp_fusion": False}
    if target.backend != "cuda":  # For AMD, Triton also specialises on a tensor's size.
        function[(programs,)](*values, **options)
        return None
    # Without a stated limit, ptxas spills registers so that more programs fit at once.
    registers = min(_REGISTERS // (threads * together), 255)
    compiled = function[(programs,)](*values, **options, maxnreg=registers)
    index, launcher = driver.get_current_device(), compiled.run

    def run(programs: int, values: Any) -> bool:
        """Launch, if the kernel's driver and device are the current ones."""
        try:
            if active.active is not driver or driver.get_current_device() != index:
                return False
        except RuntimeError:  # No driver is active, which `_driver` then explains.
            return False
        # This is the call that Inductor makes too. The three Nones are for a profiler's hooks.
        where = driver.get_current_stream(index), compiled.function, compiled.packed_metadata
        launcher(programs, 1, 1, *where, None, None, None, *values)
        return True

    return run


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


def cdiv(size: int, block: int) -> int:
    """As Triton's own, which takes microseconds as it serves kernels too."""
    return -(-size // block)


def size_class(size: int, classes: tuple[int, ...]) -> int:
    """Return the first of `classes` that holds `size`, or else the last."""
    return classes[min(bisect.bisect_left(classes, size), len(classes) - 1)]
