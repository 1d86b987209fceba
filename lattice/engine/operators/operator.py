"""Registering functions as operators in torch's `lattice` namespace.

Whatever traces or transforms a program sees these operators, with flat arguments. A plain eager
call goes straight to the function with its arguments as they are, because torch's dispatcher costs
more than a small loss does.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from lattice._torch import is_eager, is_transformed
from lattice.engine.operators.flatten import flat_fields, flatten, is_record, rebuild
from lattice.engine.operators.vmap import Rule, into_batch, marked

Function = TypeVar("Function", bound=Callable[..., Any])

Gradients = tuple[torch.Tensor | None, ...]
"""Those by an operator's first few arguments."""

_TENSORS = torch.Tensor, torch.Tensor | None

_TAGS = (torch.Tag.cudagraph_unsafe,)
"""`torch.compile` leaves the operators out of its CUDA graphs. They keep tensors from call to call,
which its memory pools forbid, and some read values on the host."""


def operator(
    fake: Callable[..., Any],
    backward: Callable[..., Gradients] | None = None,
    save: Callable[..., None] | None = None,
    *,
    outputs: int = 1,
    vmap: Rule = into_batch,
    eager: Callable[..., Any] | None = None,
) -> Callable[[Function], Function]:
    """Turn an annotated function into an operator. Its arguments and result may be NamedTuples.

    Arguments go by position. Tensors come first, and the very first is not optional.
    `torch.library.custom_op` does much the same, but adds seconds to the first call.

    Args:
        fake: takes the arguments, and returns empty tensors shaped like the result. With the
            default `vmap`, it also serves an empty batch, which the function so never sees.
        backward: takes `ctx`, and the gradient by each output, or None where nothing used it.
        save: takes `ctx`, the result and the arguments, and keeps what `backward` needs.
        outputs: with `backward`, how many fields of the result have gradients. Callers get a plain
            tuple of just those. The other fields are for `save`.
        vmap: how `torch.vmap` runs it.
        eager: what a plain eager call runs instead, for an operator without a backward pass.
    """

    def register(function: Function) -> Function:
        def body(*args: Any) -> Any:
            return fake(*args) if vmap is into_batch and not args[0].shape[0] else function(*args)

        signature, name = _Signature(function), function.__name__.lstrip("_")
        torch.library.define(f"lattice::{name}", signature.schema(), tags=_TAGS)
        torch.library.impl(f"lattice::{name}", "default", signature.taking_flat(body))
        torch.library.register_fake(f"lattice::{name}", signature.taking_flat(fake))
        dispatched = getattr(torch.ops.lattice, name).default
        torch.library.register_vmap(dispatched, _batching(dispatched, signature, vmap))
        direct = recorded = eager or function
        transformable = dispatched
        if backward is not None:
            parts = outputs if signature.record else None
            recorded, transformable = _differentiable(
                dispatched, function, signature, backward, save, parts
            )

        places = [at for at, kind in enumerate(signature.kinds.values()) if kind in _TENSORS]
        count = max(places) + 1  # Tensors come first, so that they are quick to find.
        assert len(places) == count

        def call(*args: Any) -> Any:
            if is_eager(*args[:count]) and args[0].shape[:1] != (0,):
                return recorded(*args) if torch.is_grad_enabled() else direct(*args)
            flat = [leaf for each in args for leaf in flatten(each)]
            is_traced = torch.compiler.is_compiling() or not is_transformed()
            return signature.result_of(dispatched(*flat) if is_traced else transformable(*flat))

        return cast(Function, call)

    return register


class _Signature:
    """A function's parameters and result, and their flat forms.

    The dispatcher returns only tensors, so a field that is None crosses it as one of shape [B, 0].
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.kinds = dict(function.__annotations__)
        result = self.kinds.pop("return")
        self.record = result if is_record(result) else None
        self.are_optional = [each is not torch.Tensor for each in flat_fields("", result).values()]

    def schema(self) -> str:
        def prototype() -> None: ...

        parameters = [
            inspect.Parameter(flat_name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=leaf)
            for name, kind in self.kinds.items()
            for flat_name, leaf in flat_fields(name, kind).items()
        ]
        results: Any = (torch.Tensor,) * len(self.are_optional)
        returned = torch.Tensor if self.record is None else tuple[results]
        vars(prototype)["__signature__"] = inspect.Signature(parameters, return_annotation=returned)
        return torch.library.infer_schema(prototype, mutates_args=())

    def arguments_of(self, flat: Sequence[Any]) -> list[Any]:
        remaining = iter(flat)
        return [rebuild(kind, remaining) for kind in self.kinds.values()]

    def taking_flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            output = function(*self.arguments_of(flat))
            if self.record is None:
                return output
            return tuple(
                flat[0].new_empty(flat[0].shape[0], 0) if each is None else each for each in output
            )

        return call

    def result_of(self, output: Any) -> Any:
        if self.record is None:
            return output
        pairs = zip(output, self.are_optional, strict=True)
        return self.record(
            *[
                None if may and each.dim() == 2 and each.shape[1] == 0 else each
                for each, may in pairs
            ]
        )


def _batching(dispatched: Any, signature: _Signature, rule: Rule) -> Callable[..., Any]:
    """Return `rule` in the form that torch takes."""
    has_parts = signature.record is not None

    def run(arguments: list[Any]) -> list[torch.Tensor]:
        output = dispatched(*[leaf for each in arguments for leaf in flatten(each)])
        return list(output) if has_parts else [output]

    def batched(info: Any, axes: Sequence[Any], *flat: Any) -> tuple[Any, Any]:
        results = rule(run, signature.arguments_of(marked(flat, axes)), info.batch_size)
        return (tuple(results), (0,) * len(results)) if has_parts else (results[0], 0)

    return batched


def _differentiable(
    dispatched: Any,
    function: Callable[..., Any],
    signature: _Signature,
    backward: Callable[..., Gradients],
    save: Callable[..., None] | None,
    outputs: int | None,
) -> tuple[Any, Any]:
    """Register the backward pass. Returns the operator for eager calls, and for `torch.func`."""
    nothing = (None,) * len(signature.kinds)

    def forward(ctx: Any, *args: Any) -> Any:
        result, ctx.materialize_grads = function(*args), False
        if save is not None:
            save(ctx, result, *args)
        return result if outputs is None else result[:outputs]

    def run_backward(ctx: Any, *by_output: Any) -> Gradients:
        for each in by_output:
            if each is not None:
                found = backward(ctx, *by_output[:outputs])
                return found + nothing[len(found) :]
        return nothing

    def setup_flat(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        if outputs is not None:
            ctx.mark_non_differentiable(*output[outputs:])
        if save is not None:
            save(ctx, signature.result_of(output), *signature.arguments_of(inputs))

    def run_flat_backward(ctx: Any, *by_output: Any) -> tuple[Any, ...]:
        found = dict(enumerate(run_backward(ctx, *by_output[:outputs])))
        needs = enumerate(ctx.needs_input_grad)
        return tuple(
            [None] * len(each) if isinstance(each, list) else found.get(at) for at, each in needs
        )

    def autograd_function(**methods: Callable[..., Any]) -> Any:
        members = {key: staticmethod(each) for key, each in methods.items()}
        derived: Any = type(
            dispatched.name().replace("::", "_"), (torch.autograd.Function,), members
        )
        derived.generate_vmap_rule = True
        return derived.apply

    torch.library.register_autograd(dispatched, run_flat_backward, setup_context=setup_flat)
    return autograd_function(forward=forward, backward=run_backward), autograd_function(
        forward=lambda *flat: dispatched(*flat),  # noqa: PLW0108
        setup_context=setup_flat,
        backward=run_flat_backward,
    )
