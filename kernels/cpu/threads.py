"""Running a kernel on as many threads as torch uses.

Kernels release the GIL and take their work from a shared counter, so plain Python threads will do.
Unlike Numba's own pools, these survive a fork and calls from several threads at once.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

_WORTH_A_THREAD = 200_000
"""Waking a thread takes as long as this many operations on single numbers."""


def run(work: Callable[[NDArray[np.int64]], None], most: int, operations: int) -> None:
    """Call `work(counter)` on 1 to `most` threads. Each draws its items from `counter`."""
    counter = np.zeros(1, np.int64)
    if most < 2 or operations < 2 * _WORTH_A_THREAD:
        work(counter)
        return
    helpers = []
    with contextlib.suppress(RuntimeError):  # While Python exits, no thread can start.
        for _ in range(min(torch.get_num_threads(), most, operations // _WORTH_A_THREAD) - 1):
            helpers.append(_pool(os.getpid()).submit(work, counter))  # noqa: PERF401
    work(counter)
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has its own pool."""
    return ThreadPoolExecutor(max(os.cpu_count() or 1, 2), thread_name_prefix="lattice")
