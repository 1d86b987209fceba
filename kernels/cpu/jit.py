"""How functions are handed to Numba: options, the disk cache, and variants of one source."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba

from lattice.graphs.layouts import sparse
from lattice.kernels import interface
from lattice.kernels.cpu.cache import cache_on_disk

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def inline(function: Function) -> Function:
    """Mark a helper, which only compiled code can call."""
    compile_it = numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)
    return cast(Function, compile_it(function))


def kernel(function: Function) -> Function:
    """Mark a function that Python calls. It cannot allocate, and so counts no references."""
    return _cached(function, _nrt=False)


def allocating_kernel(function: Function) -> Function:
    """As `kernel`, for a function that makes arrays."""
    return _cached(function)


def _cached(function: Function, **options: bool) -> Function:
    # Numba's cache notices neither a change in another file nor the bounds-checking switch.
    function.__qualname__ += f"_{_fingerprint()}"
    dispatcher = numba.njit(nogil=True, **_OPTIONS, **options)(function)
    cache_on_disk(dispatcher, function)
    return cast(Function, dispatcher)


def specialise(modules: Sequence[ModuleType], name: str, **constants: Any) -> ModuleType:
    """Return a copy of the last of `modules`, in which all their functions see `constants`.

    A module must come after those whose functions it imports, so that it calls their copies.
    Functions are matched by name, so no two of these modules may define the same one.
    Closures would be simpler, but Numba cannot cache them reliably.
    """
    copies: dict[str, Any] = {}
    for module in modules:
        namespace = {**vars(module), **copies, **constants}
        for key, value in vars(module).items():
            source = getattr(value, "py_func", None)
            if source is not None and source.__module__ == module.__name__:
                copy = FunctionType(source.__code__, namespace, key)
                copy.__qualname__ = f"{key}_{name}"
                mark = kernel if value.targetoptions.get("nogil") else inline
                namespace[key] = copies[key] = mark(copy)
    variant = ModuleType(name)
    vars(variant).update({key: value for key, value in namespace.items() if key[:2] != "__"})
    return variant


@functools.cache
def _fingerprint() -> str:
    """Return a hash of every source file whose code or constants are compiled into a kernel."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    sources += Path(interface.__file__), Path(sparse.__file__)
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
