"""A linear layer's logits for each sequence's own classes, with all other classes merged into one.

The merged class has the log-sum-exp of its members' logits, so a softmax gives the own classes the
same probabilities as among all V. Its members are computed a block at a time, in both passes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from lattice._tensors import moved
from lattice.engine.operators.operator import Gradients, operator
from lattice.engine.operators.vmap import one_by_one

_BLOCKS, _FEWEST_CLASSES = 256, 256
"""The classes make so many blocks, unless a block would be too narrow for a quick product."""
_FEWEST_LOGITS = {True: 2**19, False: 2**22}
"""Nor is a block smaller than this, by whether it is on a CPU. Elsewhere each costs launches."""


class _Layer:
    """The layer, and the frames that it is applied to. The blocks multiply in `dtype`."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        columns: Tensor,
        lengths: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self.weight, self.columns, self.dtype = weight, columns, dtype
        self.wide = torch.promote_types(dtype, torch.float32)
        self.bias, self.hidden = bias.to(self.wide), _unpadded(hidden.to(self.wide), lengths)
        self.own_weight = weight[columns].to(self.wide)  # [B, K, H]
        places = torch.arange(hidden.shape[:2].numel(), device="cpu")
        if lengths.is_cpu:  # Reading them would synchronise a GPU, so there the padding runs too.
            places = places[_is_real(hidden, lengths).flatten()]
        self.places = moved(places, hidden.device)
        self.frames = self.packed(self.hidden).to(dtype)  # [N, H]
        fewest = _FEWEST_LOGITS[hidden.is_cpu] // max(*self.frames.shape, 1)
        self.width = max(len(weight) // _BLOCKS, fewest, _FEWEST_CLASSES) // 64 * 64

    def packed(self, values: Tensor) -> Tensor:
        """Return [N, D] of [B, T, D]."""
        return values.flatten(0, 1).index_select(0, self.places)

    def padded(self, values: Tensor) -> Tensor:
        """The inverse of `packed`, with 0 in padding."""
        result = values.new_zeros(*self.hidden.shape[:2], values.shape[1])
        result.flatten(0, 1).index_copy_(0, self.places, values)
        return result

    def blocks(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """Yield some classes, their weights, their [N, classes] logits, and scratch in `dtype`.

        A frame's own classes are `-inf`. All blocks use the same memory.
        """
        classes, owners = len(self.weight), self.places // max(self.hidden.shape[1], 1)
        is_own = self.columns.new_zeros(len(self.columns), classes, dtype=torch.bool)
        is_own.scatter_(1, self.columns, True)
        logits, product = self.bias.new_empty(0), self.frames.new_empty(0)
        for first in range(0, classes, self.width):
            block = slice(first, first + self.width)
            weight = self.weight[block].to(self.dtype)
            shape = len(owners), len(weight)
            biases = torch.where(is_own[:, block], -math.inf, self.bias[block])
            torch.index_select(biases, 0, owners, out=logits.resize_(shape))
            if self.dtype == self.wide:
                yield block, weight, logits.addmm_(self.frames, weight.T), logits
            else:
                torch.mm(self.frames, weight.T, out=product.resize_(shape))
                yield block, weight, logits.add_(product), product


def _is_real(hidden: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(hidden.shape[1], device=lengths.device) < lengths[:, None]


def _unpadded(hidden: Tensor, lengths: Tensor) -> Tensor:
    return hidden.where(moved(_is_real(hidden, lengths), hidden.device)[:, :, None], 0.0)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _empty(hidden: Tensor, _: Tensor, __: Tensor, columns: Tensor, *others: Any) -> Tensor:
    wide = torch.promote_types(others[-1], torch.float32)
    return hidden.new_empty(*hidden.shape[:2], columns.shape[1] + 1, dtype=wide)


def _save(ctx: Any, logits: Tensor, *given: Any) -> None:
    ctx.save_for_backward(*given[:3], logits, *given[3:5])
    ctx.dtype = given[5]


def _backward(ctx: Any, by_logits: Tensor) -> Gradients:
    hidden, weight, bias, logits, columns, lengths = ctx.saved_tensors
    known = logits.detach(), columns, lengths, ctx.dtype, bool(ctx.needs_input_grad[1])
    return tuple(_layer_gradients(hidden, weight, bias, by_logits, *known))


@operator(_empty, _backward, _save, vmap=one_by_one)
def merged_logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    columns: Tensor,
    lengths: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Return [B, T, K + 1]: the logits of the [B, K] `columns`, and then of the merged class.

    Equal columns must be neighbours, and all but the first of them are `-inf`.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        layer = _Layer(hidden, weight, bias, columns, lengths, dtype)
        is_repeat = pad(columns[:, 1:] == columns[:, :-1], (1, 0))
        biases = layer.bias[columns].masked_fill_(is_repeat, -math.inf)
        own = torch.baddbmm(biases[:, None], layer.hidden, layer.own_weight.mT)
        tops, sums = own.new_empty(2, math.ceil(len(weight) / layer.width), len(layer.frames))
        for top, total, (_, _, logits, _) in zip(tops, sums, layer.blocks(), strict=True):
            torch.amax(logits, 1, out=top).clamp_(min=torch.finfo(layer.wide).min)
            torch.sum(logits.sub_(top[:, None]).exp_(), 1, out=total)
        return torch.cat([own, layer.padded((tops + sums.log()).logsumexp(0)[:, None])], 2)


class _LayerGradients(NamedTuple):
    hidden: Tensor
    weight: Tensor | None
    bias: Tensor


def _empty_gradients(hidden: Tensor, weight: Tensor, bias: Tensor, *others: Any) -> _LayerGradients:
    by_weight = weight.new_empty(weight.shape) if others[-1] else None
    return _LayerGradients(hidden.new_empty(hidden.shape), by_weight, bias.new_empty(bias.shape))


def _save_gradients(ctx: Any, _: _LayerGradients, *given: Any) -> None:
    ctx.save_for_backward(*given[:4], *given[5:7])


def _second_backward(ctx: Any, *by_results: Tensor | None) -> Gradients:
    """A second derivative is rare enough to be left to autograd, which holds all the logits."""
    *inputs, columns, lengths = ctx.saved_tensors

    def plainly(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        layer = [each.to(inputs[3].dtype) for each in (_unpadded(hidden, lengths), weight, bias)]
        logits, own = linear(*layer), columns[:, None].expand(-1, hidden.shape[1], -1)
        others = logits.scatter(2, own, -math.inf).clamp(min=torch.finfo(logits.dtype).min)
        return torch.cat([logits.gather(2, own), others.logsumexp(2, keepdim=True)], 2)

    with torch.autocast(columns.device.type, enabled=False):
        first, second = torch.func.vjp(
            lambda *given: torch.func.vjp(plainly, *given[:3])[1](given[3]), *inputs
        )[:2]
        pairs = zip(by_results, first, strict=True)
        return tuple(second(tuple(torch.zeros_like(of) if by is None else by for by, of in pairs)))


@operator(_empty_gradients, _second_backward, _save_gradients, outputs=3, vmap=one_by_one)
def _layer_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    by_logits: Tensor,
    logits: Tensor,
    columns: Tensor,
    lengths: Tensor,
    dtype: torch.dtype,
    trains_weight: bool,
) -> _LayerGradients:
    with torch.autocast(hidden.device.type, enabled=False):
        # What is not finite counts as 0. `by_logits` is then NaN if it spoils the loss, and 0 if
        # it only masks a class or its sequence is to be ignored.
        layer = _Layer(_finite(hidden), weight, bias, columns, lengths, dtype)
        by_own, by_merged = by_logits[..., :-1], layer.packed(by_logits[..., -1:])
        merged = layer.packed(logits[..., -1:])
        # The gradient scales the frames, because scaled shares would underflow in float16.
        scaled = (by_merged * _finite(layer.frames)).to(dtype)
        _, by_weight, by_bias = _empty_gradients(hidden[:0], weight, layer.bias, trains_weight)
        means, part = torch.zeros_like(scaled, dtype=layer.wide), torch.empty_like(scaled)
        for block, weights, members, rounded in layer.blocks():
            shares = members.sub_(merged).exp_().nan_to_num_(0, 0)
            torch.mv(shares.T, by_merged[:, 0], out=by_bias[block])
            means += torch.mm(rounded.copy_(shares), _finite(weights), out=part)
            if by_weight is not None:
                by_weight[block] = rounded.T @ scaled
        by_hidden = layer.padded(means.mul_(by_merged)).baddbmm_(by_own, _finite(layer.own_weight))
        _add_rows(by_bias, columns, by_own.sum(1))
        if by_weight is not None:
            _add_rows(by_weight, columns, by_own.mT @ layer.hidden)
        return _LayerGradients(by_hidden.to(hidden.dtype), by_weight, by_bias.to(bias.dtype))


def _add_rows(total: Tensor, columns: Tensor, terms: Tensor) -> None:
    """Add [B, K, ...] `terms` to those rows of `total`, in the terms' type and in a fixed order."""
    rows, terms = columns.flatten(), terms.flatten(0, 1)
    first, sums = torch.searchsorted(rows.sort().values, rows), torch.zeros_like(terms)
    if terms.is_cuda:  # See `rows_at`.
        sums.index_put_((first,), terms, accumulate=True)
    else:
        sums.index_add_(0, first, terms)
    total[rows] = (total[rows] + sums[first]).to(total.dtype)
