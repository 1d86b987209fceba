"""Asking about a batch of very unequal lengths in groups of like length."""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lattice._torch import is_eager

_WORTH_GROUPING = 2**18  # With fewer numbers in a padded batch, one sweep is quicker than several.


class Potentials(NamedTuple):
    """A distribution's tensors on their working device. G is B, or 1 for one that all share."""

    scores: Tensor  # [B, T, ..., S]
    transitions: Tensor  # [G, S, S] or [G, T - 1, S, S]
    start: Tensor  # [G, S]
    final: Tensor  # [G, S]
    lengths: Tensor  # [B] from 0 to T


def in_groups(ask: Callable[..., Tensor], whole: Potentials, padding: Any, *more: Tensor) -> Tensor:
    """Return `ask(whole, *more)`. The kernels skip padding, but tensor operations do not.

    `more` are [B, T, ...]. So is the result, unless its `padding` is None.
    """
    scores, transitions, *_, lengths = whole
    size, steps = scores.shape[:2]
    may_read = scores.is_cpu and is_eager(*whole, *more)
    is_large = may_read and max(scores.numel(), transitions.numel()) >= _WORTH_GROUPING
    if not is_large or 4 * int(lengths.sum()) >= size * steps:
        return ask(whole, *more)
    kinds = lengths.clamp(min=8).log2().floor()
    groups = [(kinds == kind).nonzero()[:, 0] for kind in kinds.unique()]
    longest = [max(int(lengths[rows].max()), 1) for rows in groups]

    def cut(tensor: Tensor, has_steps: bool) -> Any:
        if not has_steps:
            return [tensor[rows] if len(tensor) > 1 else tensor for rows in groups]
        own = [each + tensor.shape[1] - steps for each in longest]
        return _Cut.apply(tensor.expand(size, *tensor.shape[1:]), groups, own)

    parts = [cut(each, each is scores or each.dim() == 4) for each in whole]
    parts += [cut(each, True) for each in more]
    found = [ask(Potentials(*part[:5]), *part[5:]) for part in zip(*parts, strict=True)]
    if padding is None:
        return torch.cat(found)[torch.cat(groups).argsort()]
    return _pasted(found, groups, (size, steps, *found[0].shape[2:]), padding)


def _pasted(parts: Sequence[Tensor], groups: list[Tensor], shape: Any, padding: int) -> Tensor:
    """Undo `_Cut`. Zeros are fresh pages, which cost nothing until something is put there."""
    memory = mmap.mmap(-1, parts[0].itemsize * math.prod(shape) + 8, access=mmap.ACCESS_COPY)
    whole = torch.frombuffer(memory, dtype=parts[0].dtype)[: math.prod(shape)].view(shape).detach()
    whole = whole.fill_(padding) if padding else whole
    for part, rows in zip(parts, groups, strict=True):
        whole[:, : part.shape[1]].index_copy_(0, rows, part)
    return whole


class _Cut(torch.autograd.Function):
    """Takes each group's first steps. Plain indexing would fill a padded gradient for each."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, groups: list[Tensor], steps: list[int]) -> Any:
        ctx.groups, ctx.shape = groups, tensor.shape
        return tuple(tensor[:, :n].index_select(0, at) for at, n in zip(groups, steps, strict=True))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor, None, None]:
        return _pasted(parts, ctx.groups, ctx.shape, 0), None, None
