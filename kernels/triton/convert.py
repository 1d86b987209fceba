"""Elementwise kernels between the caller's logs and a number format's words."""

import torch

import triton.language as tl
from lattice.kernels.interface.sweeps import Sweep
from lattice.kernels.triton.formats import Format
from lattice.kernels.triton.jit import cdiv, kernel, launch

BLOCK = tl.constexpr(1024)
THREADS = 256


def as_floats(logs: torch.Tensor) -> torch.Tensor:
    """Return logs as kernels take them: complex ones get a last axis of 2."""
    return torch.view_as_real(logs) if logs.is_complex() else logs


def to_words(logs: torch.Tensor, numbers: Format) -> torch.Tensor:
    """Return logs of any shape as words, with one more axis for the words of a value."""
    words = logs.new_empty(*logs.shape, numbers.WORDS, dtype=torch.int64)
    given = {
        "threads": THREADS,
        "logs": as_floats(logs.contiguous()),
        "words": words,
        "count": logs.numel(),
        "numbers": numbers,
    }
    launch(logs_to_words, cdiv(logs.numel(), BLOCK.value), given)
    return words


def to_logs(sweep: Sweep, words: torch.Tensor, numbers: Format) -> torch.Tensor:
    """Return alpha's words as [B, T + 1, S] logs. Padding is not read, and gives `-inf`."""
    size, rows, states = sweep.scores.shape[0], sweep.scores.shape[1] + 1, sweep.start.shape[1]
    logs = sweep.start.new_empty(size, rows, states)
    given = {
        "threads": THREADS,
        "words": words,
        "logs": as_floats(logs),
        "lengths": sweep.lengths.contiguous(),
        "num_states": sweep.graphs.tensors.num_states.expand(size).contiguous(),
        "rows": rows,
        "states": states,
        "numbers": numbers,
    }
    launch(words_to_logs, size * cdiv(rows * states, BLOCK.value), given)
    return logs


@kernel
def logs_to_words(
    logs: tl.tensor,  # [count] logs
    words: tl.tensor,  # [count] values in words: the result
    count: tl.int64,
    numbers: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    numbers.store(words, at, numbers.load_log(logs, at, at < count), at < count)


@kernel
def words_to_logs(
    words: tl.tensor,  # [B, rows, S] values in words
    logs: tl.tensor,  # [B, rows, S] logs: the result
    lengths: tl.tensor,  # [B]
    num_states: tl.tensor,  # [B]
    rows: tl.int64,
    states: tl.int64,
    numbers: tl.constexpr,
) -> None:
    program, tiles = tl.program_id(0).to(tl.int64), (rows * states + BLOCK - 1) // BLOCK
    sequence, at = program // tiles, program % tiles * BLOCK + tl.arange(0, BLOCK)
    length = tl.minimum(tl.maximum(tl.load(lengths + sequence), 0), rows - 1)
    is_real = (at < (length + 1) * states) & (at % states < tl.load(num_states + sequence))
    place = sequence * rows * states + at
    numbers.store_log(logs, place, numbers.load(words, place, is_real), at < rows * states)
