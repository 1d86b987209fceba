"""From each sequence's total to a loss: in a launch of its own, or at the end of a sweep's."""

from typing import Any

import torch

import triton.language as tl
from lattice.kernels.interface.jobs import Reduction
from lattice.kernels.triton.jit import INFINITY, helper, kernel, launch

_BLOCK = tl.constexpr(128)
_KINDS = {"": 0, "none": 1, "sum": 2, "mean": 3}
_NONE, _MEAN = tl.constexpr(_KINDS["none"]), tl.constexpr(_KINDS["mean"])


def reduce(
    totals: torch.Tensor, offsets: torch.Tensor | None, reduction: Reduction
) -> tuple[torch.Tensor, torch.Tensor]:
    own = arguments_for(totals.contiguous(), offsets, reduction, totals.view(torch.int64))
    launch(
        reduce_totals,
        1,
        {
            "threads": _BLOCK.value,
            **own,
        },
    )
    return own["loss"], own["factors"]


def arguments_for(
    totals: torch.Tensor,
    offsets: torch.Tensor | None,
    reduction: Reduction,
    integers: torch.Tensor,
) -> dict[str, Any]:
    """Return the parameters of `reduce_totals`. Any `integers` stand in for a missing `per`."""
    (kind, zero_infinity, per, dtype), size = reduction, totals.shape[0]
    return {
        "totals": totals,
        "size": size,
        "added": totals if offsets is None else offsets.contiguous(),
        "has_added": int(offsets is not None),
        "per": integers if per is None else per.contiguous(),
        "has_per": int(per is not None),
        "kind": _KINDS[kind],
        "zero_infinity": int(zero_infinity),
        "loss": totals.new_empty(size if kind == "none" else (), dtype=dtype),
        "factors": totals.new_empty(size),
    }


@kernel
def reduce_totals(
    totals: tl.tensor,  # [B]
    size: tl.int64,  # B
    added: tl.tensor,  # [B]: the offsets
    has_added: tl.int64,
    per: tl.tensor,  # [B]: each total is divided by this, or at least by 1
    has_per: tl.int64,
    kind: tl.int64,  # a value of `_KINDS`
    zero_infinity: tl.int64,
    loss: tl.tensor,  # [] or [B]
    factors: tl.tensor,  # [B]
) -> None:
    reduce_all((totals, size, kind, added, has_added, per, has_per, zero_infinity, loss, factors))


@helper
def reduce_all(given: tl.tuple) -> None:
    totals, size, kind, added, has_added, per, has_per, zero_infinity, loss, factors = given
    begin, sums = size * 0, tl.zeros((_BLOCK,), tl.float64)
    while begin < size:
        at = begin + tl.arange(0, _BLOCK)
        # Other programs of this launch may have written the totals.
        total = tl.load(totals + at, at < size, 0, volatile=True)
        total += tl.load(added + at, at < size * has_added, 0)
        own = tl.load(per + at, at < size * has_per, 1)
        divisor = tl.maximum(own, 1).to(tl.float64) * tl.where(kind == _MEAN, size, 1)
        is_zeroed = (total == -INFINITY) & (at < size * zero_infinity)
        value = 0 - tl.where(is_zeroed, 0, total) / divisor
        tl.store(
            factors + at, tl.where(is_zeroed | (total == INFINITY), 0, -1 / divisor), at < size
        )
        tl.store(loss + at, value, at < tl.where(kind == _NONE, size, 0))
        sums += value
        begin += _BLOCK
    tl.store(loss, tl.sum(sums, 0), kind != _NONE)
