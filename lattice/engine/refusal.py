"""Derivatives that lattice lacks. They raise when they run, and not when they are only traced."""

from typing import Any

import torch

from lattice.engine.operator import Gradients, needs_gradient_by, operator
from lattice.engine.vmap import one_by_one

Tensor = torch.Tensor


def no_gradient(scores: Tensor, learned: Tensor | None, what: str) -> Tensor:
    """Return a zero whose backward pass raises that lattice has no `what`.

    An operator takes it as an argument, and gives it a gradient in exactly those cases where its
    own gradient by `scores` and `learned` would be incomplete.
    """
    return _guard(scores, learned, what)


def save_shapes(ctx: Any, _: Tensor, scores: Tensor, learned: Tensor | None, **__: Any) -> None:
    """The `save` of an operator whose backward pass is `refuse`."""
    given = {"scores": scores, "learned": learned}
    ctx.shapes = {
        name: (list(each.shape), each.dtype) for name, each in given.items() if each is not None
    }


def refuse(ctx: Any, by_result: Tensor, what: str) -> Gradients:
    """A backward pass whose gradients by the scores and the learned weights raise."""
    return {
        name: _refuse(by_result.detach(), shape, dtype, what)
        for name, (shape, dtype) in ctx.shapes.items()
        if needs_gradient_by(ctx, name)
    }


@operator(
    lambda gradient, shape, dtype, **_: gradient.new_empty(shape, dtype=dtype), vmap=one_by_one
)
def _refuse(gradient: Tensor, shape: list[int], dtype: torch.dtype, what: str) -> Tensor:
    raise NotImplementedError(f"lattice has no {what}")


def _save_guard(ctx: Any, result: Tensor, what: str, **arguments: Any) -> None:
    save_shapes(ctx, result, **arguments)
    ctx.what = what


@operator(
    fake=lambda scores, **_: scores.new_empty(()),
    backward=lambda ctx, by_result: refuse(ctx, by_result, ctx.what),
    save=_save_guard,
    vmap=one_by_one,
)
def _guard(scores: Tensor, learned: Tensor | None, what: str) -> Tensor:
    return scores.new_zeros(())
