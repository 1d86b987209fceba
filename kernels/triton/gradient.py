"""From posteriors to a gradient."""

from typing import Any

import torch

import triton.language as tl
from lattice.kernels.interface.sweeps import GradientShape, Upstream
from lattice.kernels.triton.jit import cdiv, helper, kernel, launch
from lattice.kernels.triton.logit_tiles import (
    exponential,
    load_tiles,
    own_frames,
    store_rounded,
    tiles_at,
    tiling_for,
)


def spread(
    values: torch.Tensor, columns: torch.Tensor | None, upstream: Upstream, shape: GradientShape
) -> torch.Tensor:
    values = values.contiguous()
    return _scaled(values, upstream, shape, logits=values, normalisers=None)


def spread_less_softmax(
    logits: torch.Tensor,
    normalisers: torch.Tensor,
    values: torch.Tensor,
    columns: torch.Tensor | None,
    upstream: Upstream,
    shape: GradientShape,
    overwrite: bool,
) -> torch.Tensor:
    return _scaled(values.contiguous(), upstream, shape, logits, normalisers.contiguous())


def _scaled(
    values: torch.Tensor,
    upstream: Upstream,
    shape: GradientShape,
    logits: torch.Tensor,
    normalisers: torch.Tensor | None,
) -> torch.Tensor:
    gradient, (size, steps, classes) = shape.empty(values), shape.sizes
    (by_result, factors), tiling = upstream, tiling_for(values, gradient, logits)
    given = {
        "values": values,
        "upstream": by_result,
        "upstream_stride": by_result.stride(0) if by_result.dim() else 0,
        "factors": by_result if factors is None else factors,
        "has_factors": int(factors is not None),
        "gradient": gradient,
        "batch_stride": gradient.stride(0),
        "step_stride": gradient.stride(1),
        "steps": steps,
        "classes": classes,
        "logits": logits,
        "logits_batch_stride": logits.stride(0),
        "logits_step_stride": logits.stride(1),
        "logits_class_stride": logits.stride(2),
        "normalisers": values if normalisers is None else normalisers,
        "LESS_SOFTMAX": normalisers is not None,
        **tiling,
    }
    launch(scale_frames, size * cdiv(steps, tiling["ROWS"]), given)
    return gradient


@kernel
def scale_frames(
    values: tl.tensor,  # [B, T, C], contiguous: the posteriors
    upstream: tl.tensor,  # [B]
    upstream_stride: tl.int64,
    factors: tl.tensor,  # [B] float64, contiguous
    has_factors: tl.int64,
    gradient: tl.tensor,  # [B, T, C]: the result
    batch_stride: tl.int64,
    step_stride: tl.int64,
    steps: tl.int64,
    classes: tl.int64,
    logits: tl.tensor,  # [B, T, C], if `LESS_SOFTMAX`
    logits_batch_stride: tl.int64,
    logits_step_stride: tl.int64,
    logits_class_stride: tl.int64,
    normalisers: tl.tensor,  # [B, T, 2] float64, likewise
    LESS_SOFTMAX: tl.constexpr,
    PARTS: tl.constexpr,  # This and the rest are from `tiling_for`.
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    kind: tl.constexpr = values.dtype.element_ty
    sequence, step = own_frames(steps, ROWS)
    frame, out = sequence * steps + step, gradient + sequence * batch_stride + step * step_stride
    shares = values + frame * classes
    factor = tl.load(factors + sequence, has_factors != 0, other=1)
    scale = (tl.load(upstream + sequence * upstream_stride) * factor).to(kind)
    to_write = tl.where(step < steps, classes, 0)
    to_read = tl.where(scale == 0, 0, to_write)
    if LESS_SOFTMAX:
        to_read = tl.where(_has_posteriors(shares, to_read, PARTS, WIDTH, VECTOR), classes, 0)
        top = tl.load(normalisers + 2 * frame, to_read > 0, other=0).to(kind)
        inverse = (1 / tl.load(normalisers + 2 * frame + 1, to_read > 0, other=1)).to(kind)
        logits += sequence * logits_batch_stride
        rows = logits + step * logits_step_stride
    begin = classes * 0
    while begin < classes:
        share = _load_shares(*tiles_at(shares, 1, begin, to_read, PARTS, WIDTH, VECTOR))
        if LESS_SOFTMAX:
            stride = logits_class_stride
            x = load_tiles(*tiles_at(rows, stride, begin, to_read, PARTS, WIDTH, VECTOR))
        places, masks = tiles_at(out, 1, begin, to_write, PARTS, WIDTH, VECTOR)
        for part in tl.static_range(PARTS):
            value = share[part]
            if LESS_SOFTMAX:
                value -= exponential(x[part] - top[:, None]) * inverse[:, None]
            store_rounded(places[part], value * scale, masks[part])
        begin += PARTS * WIDTH


@helper
def _load_shares(places: tl.tuple, masks: tl.tuple) -> Any:
    tiles = ()  # type: Any
    for part in tl.static_range(len(places)):
        tiles += (tl.load(places[part], masks[part], other=0),)
    return tiles


@helper
def _has_posteriors(
    shares: tl.tensor,
    count: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Any:
    """Return which frames are not all 0. Each is read only until that shows."""
    found, last = count < 0, tl.max(count, 0)
    begin = last * 0
    while begin < last:
        tiles = _load_shares(*tiles_at(shares, 1, begin, count, PARTS, WIDTH, VECTOR))
        sums = tiles[0]
        for part in tl.static_range(1, PARTS):
            sums += tiles[part]
        found |= tl.sum(sums, 1) != 0
        count = tl.where(found, 0, count)
        begin, last = begin + PARTS * WIDTH, tl.max(count, 0)
    return found
