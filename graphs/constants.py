"""Remembering small constants without getting in the way of `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Cache `function` for good, except while tracing, where it is folded into the program."""
    cached: Any = functools.cache(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = (function if torch.compiler.is_compiling() else cached)(*args, **kwargs)
        return result

    return call


@remembered
def constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return nested tuples as a tensor. Only the first call copies to the device."""
    return torch.tensor(values, dtype=dtype, device=device)
