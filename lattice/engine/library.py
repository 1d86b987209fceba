"""Registering functions as operators in torch's `lattice` namespace.

Whatever traces or transforms a program sees these operators. A plain eager call goes straight to
the function instead, because torch's dispatcher costs more than a small loss does.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from lattice.graphs.constants import has_modes
from lattice.graphs.transforms import is_transformed

Function = TypeVar("Function", bound=Callable[..., Any])

# This is private to torch. Where it is missing, every call takes the dispatcher.
_is_tracing = getattr(torch._C, "_is_tracing", lambda: True)


def operator(
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
) -> Callable[[Function], Function]:
    """Turn an annotated function, whose first argument is a tensor, into an operator.

    `fake` gives the results' shapes. `backward(ctx, *gradients)` returns the gradient by the first
    argument, whose `shape` and `dtype` are in `ctx`, or a tuple for the first few.
    `save(ctx, inputs, output)` may add more to `ctx`.
    `torch.library.custom_op` does much the same, but adds seconds to the first call.
    """

    def register(function: Function) -> Function:
        name = f"lattice::{function.__name__.lstrip('_')}"
        torch.library.define(name, torch.library.infer_schema(function, mutates_args=()))
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        dispatched = getattr(torch.ops.lattice, name.partition("::")[2]).default
        direct, transformable = function, dispatched
        if backward is not None:
            direct, transformable = _with_derivative(dispatched, function, backward, save)

        def call(*args: Any) -> Any:
            if torch.compiler.is_compiling():
                return dispatched(*args)
            if is_transformed():
                return transformable(*args)
            return (direct if is_plain(args[0]) else dispatched)(*args)

        return cast(Function, call)

    return register


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether `tensor` has values of its own, and nothing traces what is done with it."""
    is_watched = has_modes() or _is_tracing()
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (is_watched or tensor.is_meta)


def _with_derivative(
    dispatched: Any,
    function: Callable[..., Any],
    backward: Callable[..., Any],
    save: Callable[..., None] | None,
) -> tuple[Any, Any]:
    """Register the operator's backward pass. Returns the same for direct calls and `torch.func`."""

    def setup(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.dtype = list(inputs[0].shape), inputs[0].dtype
        ctx.leading = [
            (list(each.shape), each.dtype) if isinstance(each, torch.Tensor) else None
            for each in inputs[:2]
        ]
        if save is not None:
            save(ctx, inputs, output)

    def run_backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        is_unused = all(gradient is None for gradient in gradients)
        rest = [
            [None] * len(each) if isinstance(each, list) else None for each in ctx.needs_input_grad
        ]
        found = None if is_unused else backward(ctx, *gradients)
        found = found if isinstance(found, tuple) else (found,)
        return *found, *rest[len(found) :]

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function(*inputs)
        setup(ctx, inputs, output)
        return output

    def apply_of(**methods: Callable[..., Any]) -> Any:
        members = {
            key: staticmethod(each) for key, each in {**methods, "backward": run_backward}.items()
        }
        derived: Any = type(f"lattice{function.__name__}", (torch.autograd.Function,), members)
        return derived.apply

    torch.library.register_autograd(dispatched, run_backward, setup_context=setup)
    apply = apply_of(forward=forward)

    def direct(*args: Any) -> Any:
        return apply(*args) if torch.is_grad_enabled() else function(*args)

    return direct, apply_of(forward=lambda *args: dispatched(*args), setup_context=setup)  # noqa: PLW0108


@operator(lambda gradient, shape, dtype, what: gradient.new_empty(shape, dtype=dtype))
def _refuse(
    gradient: torch.Tensor, shape: list[int], dtype: torch.dtype, what: str
) -> torch.Tensor:
    raise NotImplementedError(f"lattice has no {what}")


def refusal(what: str) -> Callable[..., Any]:
    """Return a backward pass that raises when it runs, rather than when it is traced.

    It does so for the first two arguments.
    """

    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            _refuse(gradient.detach(), like[0], like[1], what) if is_needed is True else None
            for like, is_needed in zip(ctx.leading, ctx.needs_input_grad, strict=False)
        )

    return backward
