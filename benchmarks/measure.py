"""Timing, peak memory and tables."""

import contextlib
import ctypes
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

Work = Callable[[], object]

clock = time.perf_counter

_ARENA_MAX = -8  # glibc's number for this option


def best_times(
    works: Sequence[Work],
    rounds: int,
    seconds: float = 0.25,
    timer: Callable[[], float] | None = None,
) -> list[float]:
    """Return each work's best time in seconds. They take turns, so that noise hits all alike.

    In each round a work repeats for about `seconds`, and runs once at least. The `timer` is `clock`
    by default.
    """
    best, timer = [math.inf] * len(works), timer or clock
    for _ in range(rounds):
        for at, work in enumerate(works):
            end = timer() + seconds
            while True:
                begin = timer()
                work()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                now = timer()
                best[at] = min(best[at], now - begin)
                if now > end:
                    break
    return best


def on_threads(count: int, work: Work) -> Work:
    def run() -> None:
        torch.set_num_threads(count)
        work()
        torch.set_num_threads(1)

    return run


def use_one_heap() -> None:
    """Let all threads share glibc's main heap, the only one that `peak_bytes` can empty first."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)


def peak_bytes(work: Work, device: str = "cpu") -> float:
    """Return how far memory rises during `work`. On a CPU without Linux, that is NaN."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError, TypeError):
        return math.nan
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def row(*cells: object) -> str:
    """Return a line of a Markdown table."""
    return f"| {' | '.join(map(str, cells))} |"


def header(*names: str) -> str:
    return f"{row(*names)}\n{'|---' * len(names)}|"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**short**"


def limit(name: str, found: float, most: float) -> None:
    """Print a row of a table whose columns are a measure, its value and its bound."""
    print(
        row(
            name,
            f"{found:.3g}" if found < 1000 else f"{found:,.0f}",
            f"{most:g}, {verdict(found <= most)}",
        ),
        flush=True,
    )
