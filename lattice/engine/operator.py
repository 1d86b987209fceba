"""Registering functions as operators in torch's `lattice` namespace.

Whatever traces or transforms a program sees these operators, with flat arguments. A plain eager
call goes straight to the function with its arguments as they are, because torch's dispatcher costs
more than a small loss does.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from lattice._torch import has_batched_gradient, is_plain, is_transformed
from lattice.engine.flatten import flat_fields, flatten, is_record, rebuild
from lattice.engine.vmap import Rule, into_batch, marked

Function = TypeVar("Function", bound=Callable[..., Any])

Gradients = dict[str, torch.Tensor]
"""By the name of an operator's argument. One that is left out has no gradient."""


def operator(
    fake: Callable[..., Any],
    backward: Callable[[Any, Any], Gradients] | None = None,
    save: Callable[..., None] | None = None,
    vmap: Rule = into_batch,
    eager: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Turn an annotated function into an operator. Its arguments and result may be NamedTuples.

    The first argument is a tensor, and those that have gradients come before any NamedTuple.
    `torch.library.custom_op` does much the same, but adds seconds to the first call.

    Args:
        fake: takes the arguments by name, and returns empty tensors shaped like the result.
        backward: takes `ctx` and the result's gradient, which is shaped like the result, with None
            for a part that nothing used. `needs_gradient_by(ctx, name)` says which are wanted.
        save: takes `ctx`, the result and the arguments by name, and keeps what `backward` needs.
        vmap: how `torch.vmap` runs it.
        eager: what a plain eager call runs instead, for an operator without a backward pass.
    """

    def register(function: Function) -> Function:
        signature = _Signature(function)
        name = function.__name__.lstrip("_")
        torch.library.define(f"lattice::{name}", signature.schema())
        torch.library.impl(f"lattice::{name}", "default", signature.taking_flat(function))
        torch.library.register_fake(f"lattice::{name}", signature.taking_flat(fake))
        dispatched = getattr(torch.ops.lattice, name).default
        torch.library.register_vmap(dispatched, _batching(dispatched, signature, vmap))
        direct, transformable = eager or function, dispatched
        if backward is not None:
            direct, transformable = _differentiable(dispatched, function, signature, backward, save)
        names, result = signature.names, signature.result_record

        def call(*args: Any, **named: Any) -> Any:
            if named:
                args = (*args, *[named[each] for each in names[len(args) :]])
            if torch.compiler.is_compiling():
                output = dispatched(*flatten(args))
            elif is_transformed():
                output = transformable(*flatten(args))
            elif is_plain(args[0]) and not has_batched_gradient(args):
                output = direct(*args)
            else:
                output = dispatched(*flatten(args))
            return output if result is None else result(*output)

        return cast(Function, call)

    return register


def needs_gradient_by(ctx: Any, name: str) -> bool:
    """Return whether a backward pass is asked for the gradient by the argument `name`."""
    return ctx.needs_input_grad[ctx.argument_names.index(name)] is True


class _Signature:
    """A function's parameters and result, and their flat forms."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.kinds = dict(function.__annotations__)
        self.result = self.kinds.pop("return")
        self.result_record = self.result if is_record(self.result) else None
        self.names = tuple(self.kinds)

    def schema(self) -> str:
        def prototype() -> None: ...

        parameters = [
            inspect.Parameter(flat_name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=leaf)
            for name, kind in self.kinds.items()
            for flat_name, leaf in flat_fields(name, kind).items()
        ]
        results: Any = tuple(flat_fields("result", self.result).values())
        returned = self.result if self.result_record is None else tuple[results]
        vars(prototype)["__signature__"] = inspect.Signature(parameters, return_annotation=returned)
        return torch.library.infer_schema(prototype, mutates_args=())

    def named(self, flat: Sequence[Any]) -> dict[str, Any]:
        remaining = iter(flat)
        return {name: rebuild(kind, remaining) for name, kind in self.kinds.items()}

    def taking_flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            output = function(**self.named(flat))
            return output if self.result_record is None else tuple(output)

        return call

    def as_result(self, parts: Any) -> Any:
        return parts if self.result_record is None else self.result_record(*parts)


def _batching(dispatched: Any, signature: _Signature, rule: Rule) -> Callable[..., Any]:
    """Return `rule` in the form that torch takes."""
    has_parts = signature.result_record is not None

    def run(arguments: dict[str, Any]) -> list[torch.Tensor]:
        output = dispatched(*flatten(tuple(arguments.values())))
        return list(output) if has_parts else [output]

    def batched(info: Any, axes: Sequence[Any], *flat: Any) -> tuple[Any, Any]:
        results = rule(run, signature.named(marked(flat, axes)), info.batch_size)
        return (tuple(results), (0,) * len(results)) if has_parts else (results[0], 0)

    return batched


def _differentiable(
    dispatched: Any,
    function: Callable[..., Any],
    signature: _Signature,
    backward: Callable[[Any, Any], Gradients],
    save: Callable[..., None] | None,
) -> tuple[Any, Any]:
    """Register the backward pass. Returns the operator for eager calls, and for `torch.func`."""
    names, has_parts = signature.names, signature.result_record is not None

    def setup(ctx: Any, arguments: dict[str, Any], result: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.argument_names = names
        if save is not None:
            save(ctx, result, **arguments)

    def setup_flat(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        setup(ctx, signature.named(inputs), signature.as_result(output))

    def run_backward(ctx: Any, *by_result: Any) -> tuple[Any, ...]:
        by_input: list[Any] = [
            [None] * len(each) if isinstance(each, list) else None for each in ctx.needs_input_grad
        ]
        if [each for each in by_result if each is not None]:
            found = backward(ctx, signature.as_result(by_result if has_parts else by_result[0]))
            for name, gradient in found.items():
                by_input[names.index(name)] = gradient
        return tuple(by_input)

    def forward(ctx: Any, *args: Any) -> Any:
        result = function(*args)
        setup(ctx, dict(zip(names, args, strict=True)), result)
        return tuple(result) if has_parts else result

    def autograd_function(**methods: Callable[..., Any]) -> Any:
        members = {
            key: staticmethod(each) for key, each in {**methods, "backward": run_backward}.items()
        }
        derived: Any = type(f"lattice{function.__name__}", (torch.autograd.Function,), members)
        derived.generate_vmap_rule = True
        return derived.apply

    torch.library.register_autograd(dispatched, run_backward, setup_context=setup_flat)
    recorded = autograd_function(forward=forward)

    def direct(*args: Any) -> Any:
        return recorded(*args) if torch.is_grad_enabled() else function(*args)

    return direct, autograd_function(
        forward=lambda *flat: dispatched(*flat),  # noqa: PLW0108
        setup_context=setup_flat,
    )
