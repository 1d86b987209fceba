"""The picks of `log_softmax(left[t] + right[u])` as an operator. `Jobs.pick_sums` defines them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice.engine.backends import kernels
from lattice.engine.call import backend_for
from lattice.engine.operators.operator import Gradients, operator
from lattice.kernels.interface.jobs import Sums, Transcripts, empty_sums
from lattice.kernels.reference.sums import product_picks


def pick_sums(left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts) -> Tensor:
    """Return [B, T, U, 2] float64 for the [B, U, 2] `columns`. Padding holds anything."""
    return _pick_sums(left, right, columns, batch, backend_for(left))[0]


def _save(
    ctx: Any, result: Sums, left: Tensor, right: Tensor, columns: Tensor, *given: Any
) -> None:
    batch, ctx.backend = given
    ctx.save_for_backward(left, right, *result[1:], columns, *batch)


def _backward(ctx: Any, by_picks: Tensor) -> Gradients:
    left, right, *saved, columns, lengths, targets, counts = ctx.saved_tensors
    batch = Transcripts(lengths, targets, counts)
    return _unpick_sums(left, right, by_picks, *saved, columns, batch, ctx.backend)[:2]  # type: ignore[call-arg]


@operator(empty_sums, _backward, _save)
def _pick_sums(
    left: Tensor, right: Tensor, columns: Tensor, batch: Transcripts, backend: str
) -> Sums:
    with torch.no_grad():
        return kernels(backend).pick_sums(left, right, columns, batch)


class _ByTerms(NamedTuple):
    left: Tensor
    right: Tensor


def _unpick_backward(ctx: Any, *by_gradients: Tensor | None) -> Gradients:
    """A second derivative is rare enough to be left to autograd, on the reference's plain torch."""
    left, right, by_picks, columns, *batch = ctx.saved_tensors

    def picks(left: Tensor, right: Tensor) -> Tensor:
        found, is_lost = product_picks(left, right, columns, Transcripts(*batch))
        if is_lost is not None and is_lost.any():
            raise NotImplementedError(
                "lattice has no second derivative where am and lm peak 300 nats apart or more"
            )
        return found.picks

    def plainly(left: Tensor, right: Tensor, by_picks: Tensor) -> Any:
        return torch.func.vjp(picks, left, right)[1](by_picks)

    pairs = zip(by_gradients, (left, right), strict=True)
    given = tuple(torch.zeros_like(like) if each is None else each for each, like in pairs)
    return tuple(torch.func.vjp(plainly, left, right, by_picks)[1](given))


@operator(
    fake=lambda left, right, *_: _ByTerms(left.new_empty(left.shape), right.new_empty(right.shape)),
    backward=_unpick_backward,
    save=lambda ctx, _, *given: ctx.save_for_backward(*given[:3], given[6], *given[7]),
    outputs=2,
)
def _unpick_sums(
    left: Tensor,
    right: Tensor,
    by_picks: Tensor,
    normalisers: Tensor,
    left_exp: Tensor,
    right_exp: Tensor,
    columns: Tensor,
    batch: Transcripts,
    backend: str,
) -> _ByTerms:
    sums = Sums(by_picks, normalisers, left_exp, right_exp)
    return _ByTerms(*kernels(backend).unpick_sums(left, right, columns, batch, sums))
