"""Building graphs where their values cannot be read: in `torch.compile`, or on the meta device."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from lattice._torch import break_trace, is_batched
from lattice.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])


def require_readable(tensor: torch.Tensor, name: str) -> None:
    """Refuse a tensor that is on the meta device, or that `vmap` maps over."""
    if is_batched(tensor):
        raise InputError(
            f"this needs the values of {name} on the host, but vmap maps over them: build the "
            "graph outside, and give it mapped weights with `replace`"
        )
    require_values(tensor, name)


def require_values(tensor: torch.Tensor, name: str) -> None:
    """Refuse a tensor on the meta device."""
    if tensor.is_meta:
        raise InputError(
            f"a graph's {name} came from a tensor on the meta device, which has no values. In a "
            "model that is made there, as by from_pretrained, build the graph from lists or inside "
            '`with torch.device("cpu"):`, or build it after the model is loaded'
        )


def untraced(function: Function) -> Function:
    """Keep `torch.compile` out of a function that works on the host, by a break in its trace."""
    reason = f"{function.__qualname__} builds a graph on the host: call it before compiling"
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            break_trace(reason)
            return torch.compiler.disable(function)(*args, **kwargs)
        # The compiler may have skipped this frame, and still be watching those that it calls.
        return (disabled() if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    # The compiler limits the traces of each code object, so each function gets its own.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))
