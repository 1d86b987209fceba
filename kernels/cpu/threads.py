"""Running a kernel on as many threads as torch uses, and stopping it on Ctrl-C.

Kernels release the GIL and take their work from a shared counter, so plain Python threads will do.
Unlike Numba's own pools, these survive a fork and calls from several threads at once.

Python handles signals only on the main thread, and only outside compiled code. So the main thread
hands its share of a long kernel to another. On any exception, the counter jumps to `STOPPED`. No
item has such a number, and a sweep looks for it at every step.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.simd import memory

Work = Callable[[Array], None]
"""Takes the counter, [1] int64, and draws items from it until none is left."""

STOPPED = 2**62

_WORTH_A_THREAD = 200_000
"""Waking a thread takes as long as this many operations on single numbers."""

WORTH_SHARING = 2 * _WORTH_A_THREAD

_LONG = 100 * _WORTH_A_THREAD
"""Fewer operations than this end within a second, even if each one misses the cache."""

_POLL_SECONDS = 0.05
"""The main thread's longest sleep. A signal that another thread receives does not wake it."""


@inline
def is_stopped(counter: Array) -> bool:
    """Return whether the caller has given up, so that results no longer matter."""
    stopped: bool = memory.peek(counter) >= STOPPED
    return stopped


def run(work: Work, most: int, operations: int) -> None:
    """Call `work`, which stays in one kernel until it is done, on 1 to `most` threads."""
    if operations < _LONG or threading.current_thread() is not threading.main_thread():
        run_items(work, most, operations)
        return
    work(np.full(1, STOPPED))  # This only compiles the kernel, here, where Ctrl-C can stop that.
    _share(work, _threads_for(most, operations), hand_over=True)


def run_items(work: Work, most: int, operations: int) -> None:
    """As `run`, for work that is short, or that returns to Python after each short item."""
    if most < 2 or operations < WORTH_SHARING:
        work(np.zeros(1, np.int64))
    else:
        _share(work, _threads_for(most, operations), hand_over=False)


def _threads_for(most: int, operations: int) -> int:
    return min(torch.get_num_threads(), most, operations // _WORTH_A_THREAD)


def _share(work: Work, threads: int, *, hand_over: bool) -> None:
    """Run `work` on `threads` threads. The calling thread is one of them, unless it hands over."""
    counter, own, process = np.zeros(1, np.int64), None, os.getpid()
    started: list[Future[None]] = []
    try:
        with contextlib.suppress(RuntimeError):  # While Python exits, no thread can start.
            if hand_over:
                own = _deputy(process).submit(work, counter)
                started.append(own)
            for _ in range(threads - 1):
                started.append(_pool(process).submit(work, counter))  # noqa: PERF401
        if own is None:
            work(counter)
        else:
            _finish(own)
        for future in started:
            if not future.cancel():
                _finish(future)
    except BaseException:
        counter[0] = STOPPED
        wait([future for future in started if not future.cancel()])
        raise


def _finish(future: Future[None]) -> None:
    """Return when `future` is done, or raise what it raised."""
    while not future.done():
        wait([future], _POLL_SECONDS)
    future.result()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has its own pool."""
    return ThreadPoolExecutor(max(os.cpu_count() or 1, 2), thread_name_prefix="lattice")


@functools.cache
def _deputy(process: int) -> ThreadPoolExecutor:
    """The thread that works for the main thread. In the pool, it could queue behind other calls."""
    return ThreadPoolExecutor(1, thread_name_prefix="lattice-main")
