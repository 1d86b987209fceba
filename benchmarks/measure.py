"""Timing, peak memory and tables."""

import ctypes
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

Work = Callable[[], object]


def best_times(works: Sequence[Work], rounds: int, seconds: float = 0.25) -> list[float]:
    """Return each work's best time in seconds. They take turns, so that noise hits all alike.

    In each round a work repeats for about `seconds`, and runs once at least.
    """
    best = [math.inf] * len(works)
    for _ in range(rounds):
        for at, work in enumerate(works):
            end = time.perf_counter() + seconds
            while True:
                begin = time.perf_counter()
                work()
                if torch.cuda.is_initialized():
                    torch.cuda.synchronize()
                now = time.perf_counter()
                best[at] = min(best[at], now - begin)
                if now > end:
                    break
    return best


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
