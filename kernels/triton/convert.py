"""Elementwise kernels, between logs, words and fixed-point sums."""

from typing import Any

import torch

import triton
import triton.language as tl
from lattice.kernels.triton import numbers
from lattice.kernels.triton.jit import helper, kernel, launch

_BLOCK = tl.constexpr(1024)
_THREADS = 256


def to_words(logs: torch.Tensor, precise: bool) -> torch.Tensor:
    """Return float64 logs as words."""
    words = logs.new_empty(logs.shape, dtype=torch.int64)
    programs = triton.cdiv(logs.numel(), _BLOCK.value)
    launch(encode, programs, _THREADS, logs.contiguous(), words, logs.numel(), PRECISE=precise)
    return words


def to_logs(
    alpha: torch.Tensor, lengths: torch.Tensor, num_states: torch.Tensor, precise: bool
) -> torch.Tensor:
    """Return [B, T + 1, S] words as logs, with `-inf` for the padding, which is not read."""
    logs = alpha.new_empty(alpha.shape, dtype=torch.float64)
    size, rows, states = alpha.shape
    arguments = alpha, logs, lengths, num_states.expand(size).contiguous(), rows, states
    launch(
        decode,
        size * triton.cdiv(rows * states, _BLOCK.value),
        _THREADS,
        *arguments,
        PRECISE=precise,
    )
    return logs


def to_posteriors(
    sums: torch.Tensor, totals: torch.Tensor, lengths: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return [B, T, C] fixed-point sums as floats, NaN where their sequence's total is."""
    values = sums.new_empty(sums.shape, dtype=dtype)
    size, steps, classes = sums.shape
    programs = size * triton.cdiv(steps * classes, _BLOCK.value)
    launch(finish, programs, _THREADS, sums, values, totals, lengths, steps, classes)
    return values


@kernel
def encode(logs: tl.tensor, words: tl.tensor, count: tl.int64, PRECISE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    m, e = numbers.load_log(logs + at, at < count, PRECISE)
    tl.store(words + at, numbers.pack(m, e, PRECISE), at < count)


@kernel
def decode(
    words: tl.tensor,
    logs: tl.tensor,
    lengths: tl.tensor,
    num_states: tl.tensor,
    rows: tl.int64,
    states: tl.int64,
    PRECISE: tl.constexpr,
) -> None:
    member, at = _tile(rows * states)
    length = tl.minimum(tl.maximum(tl.load(lengths + member), 0), rows - 1)
    is_real = (at < (length + 1) * states) & (at % states < tl.load(num_states + member))
    m, e = numbers.load(words + member * rows * states + at, is_real, PRECISE)
    tl.store(logs + member * rows * states + at, numbers.to_log(m, e, PRECISE), at < rows * states)


@kernel
def finish(
    sums: tl.tensor,
    values: tl.tensor,
    totals: tl.tensor,
    lengths: tl.tensor,
    steps: tl.int64,
    classes: tl.int64,
) -> None:
    member, at = _tile(steps * classes)
    begin, is_inside = member * steps * classes, at < steps * classes
    units = tl.load(sums + begin + at, is_inside, other=0).to(values.dtype.element_ty)
    # Far outside the range of accuracy, a sum may pass 1 or wrap around.
    share = tl.minimum(tl.abs(units) * 2.0 ** (2 - sums.dtype.element_ty.primitive_bitwidth), 1)
    total = tl.load(totals + member)
    spoiled = tl.where(total < numbers.INFINITY, 0, tl.minimum(tl.load(lengths + member), steps))
    tl.store(values + begin + at, tl.where(at < spoiled * classes, float("nan"), share), is_inside)


@helper
def _tile(count: tl.tensor) -> Any:
    """Return this program's sequence, and its places among that sequence's `count`."""
    program, tiles = tl.program_id(0).to(tl.int64), (count + _BLOCK - 1) // _BLOCK
    return program // tiles, program % tiles * _BLOCK + tl.arange(0, _BLOCK)
