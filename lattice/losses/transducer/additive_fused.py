"""`additive_plain.joint_picks` on Triton, in few launches and without synchronising."""

from typing import Any, NamedTuple

import torch

from lattice.engine.launches import triton_kernels
from lattice.engine.operator import Gradients, operator
from lattice.losses.transducer import additive_plain

Tensor = torch.Tensor


def joint_picks(
    am: Tensor, lm: Tensor, columns: Tensor, lengths: Tensor, target_lengths: Tensor
) -> Tensor:
    """See `additive_plain.joint_picks`."""
    return _pick_sums(am, lm, _Nodes(columns, lengths, target_lengths)).picks


class _Nodes(NamedTuple):
    columns: Tensor
    lengths: Tensor
    target_lengths: Tensor


class _Picked(NamedTuple):
    """All are float64, and all but the picks are constants for the backward pass."""

    picks: Tensor  # [B, T, U + 1, 2]
    normalisers: Tensor  # [B, T, U + 1, 3]
    am_exp: Tensor
    lm_exp: Tensor


class _ByInputs(NamedTuple):
    am: Tensor
    lm: Tensor


def _sides(am: Tensor, lm: Tensor, nodes: _Nodes, am_exp: Tensor, lm_exp: Tensor) -> list[Any]:
    side = triton_kernels("sums").Side
    return [
        side(am.detach(), nodes.lengths, extra=0, exponentials=am_exp.contiguous()),
        side(lm.detach(), nodes.target_lengths, extra=1, exponentials=lm_exp.contiguous()),
    ]


def _empty(am: Tensor, lm: Tensor, **_: object) -> _Picked:
    grid = *am.shape[:2], lm.shape[1]
    shapes = (*grid, 2), (*grid, 3), am.shape, lm.shape
    return _Picked(*(am.new_empty(each, dtype=torch.float64) for each in shapes))


def _save(ctx: Any, result: _Picked, am: Tensor, lm: Tensor, nodes: _Nodes) -> None:
    ctx.mark_non_differentiable(*result[1:])
    ctx.save_for_backward(am, lm, result.normalisers, result.am_exp, result.lm_exp, *nodes)


def _backward(ctx: Any, by: _Picked) -> Gradients:
    am, lm, normalisers, am_exp, lm_exp, *nodes = ctx.saved_tensors
    return _unpick_sums(am, lm, by.picks, normalisers, am_exp, lm_exp, _Nodes(*nodes))._asdict()


@operator(_empty, _backward, _save)
def _pick_sums(am: Tensor, lm: Tensor, nodes: _Nodes) -> _Picked:
    result = _empty(am, lm)
    triton_kernels("sums").pick(
        *_sides(am, lm, nodes, result.am_exp, result.lm_exp),
        nodes.columns,
        additive_plain.LEAST_MASS,
        picks=result.picks,
        normalisers=result.normalisers,
    )
    return result


def _save_unpick(
    ctx: Any, _: _ByInputs, am: Tensor, lm: Tensor, gradient: Tensor, nodes: _Nodes, **__: object
) -> None:
    ctx.save_for_backward(am, lm, gradient, *nodes)


def _unpick_backward(ctx: Any, by: _ByInputs) -> Gradients:
    """A second derivative is rare enough to be left to autograd, on plain torch."""
    am, lm, gradient, *nodes = ctx.saved_tensors

    def plainly(am: Tensor, lm: Tensor, gradient: Tensor) -> Any:
        picks = lambda am, lm: additive_plain.joint_picks(am, lm, *nodes)  # noqa: E731
        return torch.func.vjp(picks, am, lm)[1](gradient)

    pairs = zip(by, (am, lm), strict=True)
    given = tuple(torch.zeros_like(like) if each is None else each for each, like in pairs)
    by_am, by_lm, by_gradient = torch.func.vjp(plainly, am, lm, gradient)[1](given)
    return {"am": by_am, "lm": by_lm, "gradient": by_gradient}


def _empty_gradients(am: Tensor, lm: Tensor, **_: object) -> _ByInputs:
    return _ByInputs(am.new_empty(am.shape), lm.new_empty(lm.shape))


@operator(_empty_gradients, _unpick_backward, _save_unpick)
def _unpick_sums(
    am: Tensor,
    lm: Tensor,
    gradient: Tensor,
    normalisers: Tensor,
    am_exp: Tensor,
    lm_exp: Tensor,
    nodes: _Nodes,
) -> _ByInputs:
    sides = _sides(am, lm, nodes, am_exp, lm_exp)
    found = triton_kernels("sums").unpick(*sides, nodes.columns, normalisers, gradient.detach())
    return _ByInputs(*found)
