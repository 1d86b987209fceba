"""Compiling a helper, which only ever runs inlined into a kernel.

As a function of Numba's own, a helper would be optimised and turned into machine code together with
all that it calls, and again for each constant that it is given. Here it is translated once for each
list of argument types, and the kernel that uses it is optimised as a whole.
"""

import inspect
from collections.abc import Callable
from typing import Any

from numba import extending, typeof, types
from numba.core import codegen, compiler, registry

_NEEDLESS = "inline_closure_likes", "nopython_rewrites"
"""Numba's passes for inner functions and comprehensions, and for arithmetic on whole arrays."""


class _LinkedOnly(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Code for other libraries to link. If Numba renames these steps, compiling is only slower."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Lean(compiler.Compiler):  # type: ignore[misc]
    """Numba's compiler, without the passes for what no helper has."""

    def define_pipelines(self) -> Any:
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes = [each for each in pipeline.passes if each[0].name() not in _NEEDLESS]
            pipeline.finalize()
        return pipelines


def as_helper(function: Callable[..., Any]) -> Any:
    """Return `function` in a form that compiled code can call. Its `py_func` is `function`."""
    parameters = inspect.signature(function)
    translated: dict[tuple[Any, ...], Any] = {}

    def define(typing: Any, *args: Any, **named: Any) -> Any:
        bound = parameters.bind(*args, **named)
        bound.apply_defaults()
        kinds = tuple(each if isinstance(each, types.Type) else typeof(each) for each in bound.args)
        if kinds not in translated:
            translated[kinds] = _translate(function, kinds)
        result = translated[kinds]

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, signature, values)

        return result.signature, emit

    first = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    vars(define)["__signature__"] = inspect.Signature([first, *parameters.parameters.values()])
    define.__name__, define.__doc__ = function.__name__, function.__doc__
    helper = extending.intrinsic(define)
    helper.py_func = function
    return helper


def _translate(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    flags = compiler.Flags()
    flags.error_model, flags.nrt, flags.forceinline = "numpy", False, True
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    typing, target = registry.cpu_target.typing_context, registry.cpu_target.target_context
    library = _LinkedOnly(target.codegen(), function.__qualname__)
    return compiler.compile_extra(typing, target, function, kinds, None, flags, {}, library, _Lean)
