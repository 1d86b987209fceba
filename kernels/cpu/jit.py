"""How functions are handed to Numba: options, the disk cache, and variants of one source."""

import functools
import hashlib
import logging
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, TypeVar, cast

import numba
from numba import extending
from numba.core import compiler, registry

from lattice.graphs.expand import periodic
from lattice.graphs.layouts import sparse
from lattice.kernels import interface
from lattice.kernels.cpu.cache import cache_on_disk
from lattice.kernels.cpu.helpers import as_helper
from lattice.kernels.loading import collection_paused

Function = TypeVar("Function", bound=Callable[..., Any])


class _Announced(compiler.Compiler):  # type: ignore[misc]
    """Numba's compiler. It runs only for a kernel that its cache lacks."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        _announce()
        with collection_paused():
            return super().compile_extra(function)


@functools.cache
def _announce() -> None:
    """Say once why the process pauses. As a warning, it shows even where logging is not set up."""
    logging.getLogger("lattice").warning(
        "lattice is compiling the CPU kernels for this call. Each new kind of graph, semiring or "
        "score type takes some seconds, and is then cached on disk. "
        "`python -m lattice compile` does it ahead of time."
    )


def has_feature(name: str) -> bool:
    """Return whether Numba compiles for a processor with this feature, by LLVM's name for it."""
    *_, features = registry.cpu_target.target_context.codegen().magic_tuple()
    return f"+{name}" in features.split(",")


def inline(function: Function) -> Function:
    """Mark a helper, which only compiled code can call."""
    return cast(Function, as_helper(function))


def kernel(function: Function) -> Function:
    """Mark a function that Python calls. It cannot allocate, and so counts no references."""
    # Numba's cache notices neither a change in another file nor the bounds-checking switch.
    function.__qualname__ += f"_{_fingerprint()}"
    dispatcher = numba.njit(
        nogil=True,
        error_model="numpy",
        no_cfunc_wrapper=True,
        pipeline_class=_Announced,
        _nrt=False,
    )(function)
    cache_on_disk(dispatcher, function)
    return cast(Function, dispatcher)


class Launcher(dict[Hashable, Callable[..., Any]]):
    """Holds a kernel's machine code by a key that must decide the types of all its arguments.

    `launcher[key](*arguments)` skips Numba's search for those types, which takes longer than a
    small sweep does if they are records. With `NUMBA_BOUNDSCHECK=1`, the key is checked.
    """

    def __init__(self, function: Any) -> None:
        self._function, self._types = function, dict[Hashable, Any]()

    def __missing__(self, key: Hashable) -> Callable[..., Any]:
        def launch(*arguments: Any) -> Any:
            types = tuple(map(numba.typeof, arguments))
            assert self._types.setdefault(key, types) == types
            entry = self._function.compile(types)
            if not numba.config.BOUNDSCHECK:
                self[key] = entry
            return entry(*arguments)

        return launch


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
                mark = kernel if extending.is_jitted(value) else inline
                namespace[key] = copies[key] = mark(copy)
    variant = ModuleType(name)
    vars(variant).update({key: value for key, value in namespace.items() if key[:2] != "__"})
    return variant


@functools.cache
def _fingerprint() -> str:
    """Return a hash of every source file whose code or constants are compiled into a kernel."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    sources += sorted(Path(interface.__file__).parent.glob("*.py"))
    sources += Path(periodic.__file__), Path(sparse.__file__)
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for path in sources:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]
