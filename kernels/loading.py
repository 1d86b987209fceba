"""What makes importing, loading and compiling kernels quicker."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Hold back the garbage collector while many lasting objects are made.

    They would set off full collections, each of which visits all of torch's objects too.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
