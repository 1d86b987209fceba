"""Keeping the memory of a long run of CPU tiles flat.

glibc cannot reuse an aligned block for another of the same size while a small object lives next
to it, and each tile leaves autograd's small nodes behind. The unused blocks would stay resident,
and add up to half the size of the joiner's whole output.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable

_BETWEEN_RELEASES = 2**25


class Heap:
    """Gives free pages back to the system, whenever enough bytes have passed through."""

    def __init__(self) -> None:
        self.passed = 0

    def note(self, size: int) -> None:
        self.passed += size
        if self.passed >= _BETWEEN_RELEASES:
            self.passed = 0
            _trim()(ctypes.c_size_t(0))


@functools.cache
def _trim() -> Callable[[ctypes.c_size_t], object]:
    with contextlib.suppress(OSError, AttributeError, TypeError):  # Other C libraries lack it.
        return ctypes.CDLL(None).malloc_trim
    return lambda _: None
