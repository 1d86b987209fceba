"""Taking a given path on a chain from the sum over all paths. See `Jobs.subtract_paths`."""

from torch import Tensor

import triton.language as tl
from lattice.kernels.interface.jobs import ChainPaths
from lattice.kernels.triton.fixed_point import fill
from lattice.kernels.triton.jit import INFINITY, kernel, launch

_BLOCK = tl.constexpr(64)


def subtract_paths(
    paths: ChainPaths, totals: Tensor, values: Tensor | None, counts: Tensor | None
) -> None:
    scores, lengths, weights, tags = paths
    (size, steps, states), strides = scores.shape, scores.stride()
    given = {
        "threads": 128,
        "scores": scores,
        "batch_stride": strides[0],
        "step_stride": strides[1],
        "class_stride": strides[2],
        "lengths": lengths.contiguous(),
        "steps": steps,
        "states": states,
        "weights": weights,
        "weights_stride": weights.stride(0) if weights.shape[0] > 1 else 0,
        "tags": tags,
        "tags_stride": tags.stride(0),
        "tag_stride": tags.stride(1),
        "totals": totals,
        "values": scores if values is None else values,
        "has_values": int(values is not None),
        "counts": totals if counts is None else counts,
        "has_counts": int(counts is not None),
    }
    launch(subtract_path, size, given)


@kernel
def subtract_path(
    scores: tl.tensor,  # [B, T, S]
    batch_stride: tl.int64,
    step_stride: tl.int64,
    class_stride: tl.int64,
    lengths: tl.tensor,  # [B]
    steps: tl.int64,
    states: tl.int64,
    weights: tl.tensor,  # [G, L]
    weights_stride: tl.int64,
    tags: tl.tensor,  # [B, T]
    tags_stride: tl.int64,
    tag_stride: tl.int64,
    totals: tl.tensor,  # [B]
    values: tl.tensor,  # [B, T, S], contiguous
    has_values: tl.int64,
    counts: tl.tensor,  # [B, L], contiguous
    has_counts: tl.int64,
) -> None:
    sequence, places = tl.program_id(0).to(tl.int64), (states + 1) * (states + 2)
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), steps)
    scores, tags = scores + sequence * batch_stride, tags + sequence * tags_stride
    values, counts = values + sequence * steps * states, counts + sequence * places
    total, begin, terms = tl.load(totals + sequence), length * 0, tl.zeros((_BLOCK,), tl.float64)
    while begin <= length:  # After the steps comes the final weight.
        t = begin + tl.arange(0, _BLOCK)
        tag = tl.load(tags + t * tag_stride, t < length, other=0)
        before = tl.load(tags + (t - 1) * tag_stride, (t > 0) & (t <= length), other=0)
        terms += tl.where((tag < 0) | (tag >= states), float("nan"), 0)
        tag = tl.minimum(tl.maximum(tag, 0), states - 1)
        before = tl.where(t > 0, tl.minimum(tl.maximum(before, 0), states - 1), states)
        arc = tl.where(t < length, 2 * states + 2 + before * states + tag, states + 1 + before)
        terms += tl.load(weights + sequence * weights_stride + arc, t <= length, other=0)
        terms += tl.load(scores + t * step_stride + tag * class_stride, t < length, other=0)

        own, is_own = values + t * states + tag, t < length * has_values
        arc, is_counted = tl.where(t <= length, arc, -1), t < (length + 1) * has_counts
        repeats = tl.sum((arc[:, None] == arc[None, :]).to(tl.int32), 1)
        value, count = tl.load(own, is_own) - 1, tl.load(counts + arc, is_counted) - repeats
        tl.debug_barrier()  # Every thread that names a count must read it before any writes it.
        tl.store(own, value, is_own)
        tl.store(counts + arc, count, is_counted)
        tl.debug_barrier()
        begin += _BLOCK
    score = tl.sum(terms, 0)
    is_impossible = (score == -INFINITY) & (total < INFINITY)
    tl.store(totals + sequence, tl.where(is_impossible, INFINITY, total - score))
    fill(values, length * 0, tl.where(is_impossible, length * states * has_values, 0), 0, _BLOCK)
    fill(counts, length * 0, tl.where(is_impossible, places * has_counts, 0), 0, _BLOCK)
