"""Elementwise kernels, between logs, words and fixed-point sums."""

from typing import Any

import torch

import triton
import triton.language as tl
from lattice.kernels.triton import numbers
from lattice.kernels.triton.jit import helper, kernel, launch

_BLOCK = tl.constexpr(1024)
_THREADS = 256


def as_floats(logs: torch.Tensor) -> torch.Tensor:
    """Return complex logs as kernels take them, with a last axis of 2."""
    return torch.view_as_real(logs) if logs.is_complex() else logs


def to_words(logs: torch.Tensor, form: str) -> torch.Tensor:
    """Return logs as words."""
    floats = as_floats(logs.contiguous())
    words = logs.new_empty(floats.shape, dtype=torch.int64)
    programs = triton.cdiv(logs.numel(), _BLOCK.value)
    launch(encode, programs, _THREADS, floats, words, logs.numel(), FORMAT=form)
    return words


def to_logs(
    alpha: torch.Tensor, lengths: torch.Tensor, num_states: torch.Tensor, form: str
) -> torch.Tensor:
    """Return [B, T + 1, S] words as logs, with `-inf` for the padding, which is not read."""
    logs = alpha.new_empty(alpha.shape, dtype=torch.float64)
    size, rows, states = alpha.shape[:3]
    arguments = alpha, logs, lengths, num_states.expand(size).contiguous(), rows, states
    programs = size * triton.cdiv(rows * states, _BLOCK.value)
    launch(decode, programs, _THREADS, *arguments, FORMAT=form)
    return torch.view_as_complex(logs) if form == "dual" else logs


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
def encode(logs: tl.tensor, words: tl.tensor, count: tl.int64, FORMAT: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    numbers.store(words, at, numbers.load_log(logs, at, at < count, FORMAT), at < count, FORMAT)


@kernel
def decode(
    words: tl.tensor,
    logs: tl.tensor,
    lengths: tl.tensor,
    num_states: tl.tensor,
    rows: tl.int64,
    states: tl.int64,
    FORMAT: tl.constexpr,
) -> None:
    member, at = _tile(rows * states)
    length = tl.minimum(tl.maximum(tl.load(lengths + member), 0), rows - 1)
    is_real = (at < (length + 1) * states) & (at % states < tl.load(num_states + member))
    place = member * rows * states + at
    value = numbers.load(words, place, is_real, FORMAT)
    numbers.store_log(logs, place, value, at < rows * states, FORMAT)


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
