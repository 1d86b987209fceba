"""Derivatives that lattice lacks. They raise when they run, and not when they are only traced."""

from typing import Any

import torch
from torch import Tensor

from lattice.engine.operators.operator import Gradients, operator
from lattice.engine.operators.vmap import one_by_one


def no_gradient(scores: Tensor, weights: Tensor | None, what: str) -> Tensor:
    """Return a zero whose backward pass raises that lattice has no `what`.

    An operator takes it as an argument, and gives it a gradient in exactly those cases where its
    own gradient by `scores` and `weights` would be incomplete.
    """
    return _guard(scores, weights, what)


def save_shapes(ctx: Any, _: object, *arguments: Any) -> None:
    """The `save` of an operator whose backward pass is `refuse`."""
    given = enumerate(arguments[:3])
    ctx.shapes = {at: (list(each.shape), each.dtype) for at, each in given if torch.is_tensor(each)}


def refuse(ctx: Any, *by_output: Tensor | None, what: str) -> Gradients:
    """A backward pass whose gradients raise."""
    used = next(each for each in by_output if each is not None).detach()
    wanted = {at: each for at, each in ctx.shapes.items() if ctx.needs_input_grad[at]}
    return tuple(
        _refuse(used, wanted[at][0], wanted[at][1], what) if at in wanted else None
        for at in range(max(ctx.shapes) + 1)
    )


@operator(lambda gradient, shape, dtype, _: gradient.new_empty(shape, dtype=dtype), vmap=one_by_one)
def _refuse(gradient: Tensor, shape: list[int], dtype: torch.dtype, what: str) -> Tensor:
    raise NotImplementedError(f"lattice has no {what}")


def _save_guard(ctx: Any, _: Tensor, scores: Tensor, weights: Tensor | None, what: str) -> None:
    save_shapes(ctx, None, scores, weights)
    ctx.what = what


@operator(
    fake=lambda scores, *_: scores.new_empty(()),
    backward=lambda ctx, by_result: refuse(ctx, by_result, what=ctx.what),
    save=_save_guard,
    vmap=one_by_one,
)
def _guard(scores: Tensor, weights: Tensor | None, what: str) -> Tensor:
    return scores.new_zeros(())
