"""From each sequence's total to a loss, in one launch."""

import torch

import triton.language as tl
from lattice.kernels.interface.jobs import Reduction
from lattice.kernels.triton.jit import INFINITY, kernel, launch

_BLOCK = tl.constexpr(128)


def reduce(
    totals: torch.Tensor, offsets: torch.Tensor | None, reduction: Reduction
) -> tuple[torch.Tensor, torch.Tensor]:
    kind, zero_infinity, per, dtype = reduction
    loss = totals.new_empty(totals.shape if kind == "none" else (), dtype=dtype)
    factors = totals.new_empty(totals.shape)
    launch(
        reduce_totals,
        programs=1,
        threads=_BLOCK.value,
        totals=totals,
        totals_stride=totals.stride(0),
        size=len(totals),
        offsets=totals if offsets is None else offsets.contiguous(),
        has_offsets=int(offsets is not None),
        per=totals.new_empty(0, dtype=torch.int64) if per is None else per,
        per_stride=0 if per is None else per.stride(0),
        has_per=int(per is not None),
        count=len(totals) if kind == "mean" else 1,
        zero_infinity=int(zero_infinity),
        is_summed=int(loss.dim() == 0),
        loss=loss,
        factors=factors,
    )
    return loss, factors


@kernel
def reduce_totals(
    totals: tl.tensor,  # [B]
    totals_stride: tl.int64,
    size: tl.int64,
    offsets: tl.tensor,  # [B]
    has_offsets: tl.int64,
    per: tl.tensor,  # [B]: each total is divided by this, or at least by 1
    per_stride: tl.int64,
    has_per: tl.int64,
    count: tl.int64,  # and by this
    zero_infinity: tl.int64,
    is_summed: tl.int64,
    loss: tl.tensor,  # [] or [B]
    factors: tl.tensor,  # [B]
) -> None:
    begin, sums = size * 0, tl.zeros((_BLOCK,), tl.float64)
    while begin < size:
        at = begin + tl.arange(0, _BLOCK)
        total = tl.load(totals + at * totals_stride, at < size, 0).to(tl.float64)
        total += tl.load(offsets + at, at < size * has_offsets, 0)
        own = tl.load(per + at * per_stride, at < size * has_per, 1)
        divisor = tl.maximum(own, 1).to(tl.float64) * count.to(tl.float64)
        is_zeroed = (total == -INFINITY) & (at < size * zero_infinity)
        value = 0 - tl.where(is_zeroed, 0, total) / divisor
        tl.store(factors + at, tl.where(is_zeroed, 0, -1 / divisor), at < size)
        tl.store(loss + at, value, at < size * (1 - is_summed))
        sums += value
        begin += _BLOCK
    tl.store(loss, tl.sum(sums, 0), is_summed != 0)
