"""From posteriors to a gradient."""

import torch

import triton
import triton.language as tl
from lattice.kernels.interface import GradientShape
from lattice.kernels.triton.jit import kernel, launch, size_class

_TILE = 1024


def spread(
    values: torch.Tensor, columns: torch.Tensor, upstream: torch.Tensor, shape: GradientShape
) -> torch.Tensor:
    """See `Backend.spread`."""
    gradient = shape.empty(values)
    size, steps, classes = shape.sizes
    block = size_class(classes, (32, 128, _TILE))
    launch(
        scale_frames,
        programs=size * triton.cdiv(steps, _TILE // block),
        threads=128,
        values=values.contiguous(),
        upstream=upstream,
        upstream_stride=upstream.stride(0),
        gradient=gradient,
        batch_stride=gradient.stride(0),
        step_stride=gradient.stride(1),
        steps=steps,
        classes=classes,
        FRAMES=_TILE // block,
        BLOCK=block,
    )
    return gradient


@kernel
def scale_frames(
    values: tl.tensor,  # [B, T, C]: the posteriors
    upstream: tl.tensor,  # [B]
    upstream_stride: tl.int64,
    gradient: tl.tensor,  # [B, T, C]: the result
    batch_stride: tl.int64,
    step_stride: tl.int64,
    steps: tl.int64,
    classes: tl.int64,
    FRAMES: tl.constexpr,  # the frames that one program takes
    BLOCK: tl.constexpr,  # the classes in a tile
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), (steps + FRAMES - 1) // FRAMES
    sequence, step = program // tiles, (program % tiles * FRAMES + tl.arange(0, FRAMES))[:, None]
    scale = tl.load(upstream + sequence * upstream_stride).to(gradient.dtype.element_ty)
    begin = classes * 0
    while begin < classes:
        column = begin + tl.arange(0, BLOCK)[None, :]
        is_inside = (step < steps) & (column < classes)
        share = tl.load(values + (sequence * steps + step) * classes + column, is_inside, other=0)
        place = gradient + sequence * batch_stride + step * step_stride + column
        tl.store(place, tl.where(scale == 0, 0, share * scale), is_inside)
        begin += BLOCK
