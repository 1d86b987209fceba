"""The scores of a sweep over logits. See `Normalised`."""

import torch

import triton.language as tl
from lattice.kernels.interface.sweeps import LARGE_LOGIT, Normalised, Sweep
from lattice.kernels.triton.jit import INFINITY, cdiv, kernel, launch
from lattice.kernels.triton.logit_tiles import (
    load_tiles,
    normaliser,
    own_frames,
    tiles_at,
    tiling_for,
)

_LARGE_LOGIT = tl.constexpr(LARGE_LOGIT)


def normalise(sweep: Sweep, width: int, reserve: bool) -> Normalised:
    """See `Sweeps.normalise`. The sweep keeps all columns."""
    sweep, shifts, normalisers = normalise_by_frame(sweep)
    return sweep, shifts.sum(1), normalisers


def normalise_by_frame(sweep: Sweep) -> Normalised:
    """The same, with [B, T] shifts."""
    logits, (size, steps, classes) = sweep.scores, sweep.scores.shape
    scores = logits.new_empty(
        logits.shape, dtype=logits.dtype if logits.itemsize > 2 else torch.float32
    )
    shifts = logits.new_empty(size, steps, dtype=torch.float64)
    normalisers, tiling = shifts.new_empty(size, steps, 2), tiling_for(logits, scores)
    given = {
        "logits": logits,
        "batch_stride": logits.stride(0),
        "step_stride": logits.stride(1),
        "class_stride": logits.stride(2),
        "lengths": sweep.lengths.contiguous(),
        "steps": steps,
        "classes": classes,
        "scores": scores,
        "shifts": shifts,
        "normalisers": normalisers,
        **tiling,
    }
    launch(normalise_frames, size * cdiv(steps, tiling["ROWS"]), given)
    return Sweep(scores, *sweep[1:]), shifts, normalisers


@kernel
def normalise_frames(
    logits: tl.tensor,  # [B, T, C]
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    lengths: tl.tensor,  # [B]
    steps: tl.int64,
    classes: tl.int64,
    scores: tl.tensor,  # [B, T, C], contiguous: a result, whose padding stays unset
    shifts: tl.tensor,  # [B, T] float64: what each frame's log-softmax adds to its scores
    normalisers: tl.tensor,  # [B, T, 2] float64: each frame's maximum and sum of exponentials
    PARTS: tl.constexpr,  # This and the rest are from `tiling_for`.
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    sequence, step = own_frames(steps, ROWS)
    is_real = step < tl.minimum(tl.load(lengths + sequence), steps)
    frames, frame = logits + sequence * batch_stride + step * step_stride, sequence * steps + step
    top, mass = normaliser(frames, class_stride, classes, is_real, PARTS, WIDTH, VECTOR, ())
    offset = tl.where((tl.abs(top) > _LARGE_LOGIT) & (top < INFINITY), top, 0)
    tl.store(normalisers + 2 * frame, top, step < steps)
    tl.store(normalisers + 2 * frame + 1, mass, step < steps)
    tl.store(shifts + frame, offset - top - tl.log(mass), step < steps)
    begin, count = classes * 0, tl.where(is_real, classes, 0)
    while begin < classes:
        x = load_tiles(*tiles_at(frames, class_stride, begin, count, PARTS, WIDTH, VECTOR))
        places, masks = tiles_at(scores + frame * classes, 1, begin, count, PARTS, WIDTH, VECTOR)
        for part in tl.static_range(PARTS):
            tl.store(places[part], x[part] - offset.to(x[part].dtype)[:, None], masks[part])
        begin += PARTS * WIDTH
