"""Numba's disk cache, made to survive damaged files and full disks.

Numba trusts its files: a truncated one raises, and one with a changed byte is run as machine code.
Its index can also point at another signature's data, if writing the data failed. So here each entry
carries its own key and a checksum. One that fails either test is compiled and written again.
"""

import contextlib
import errno
import hashlib
import pickle
from collections.abc import Callable
from typing import Any

from numba.core import caching, serialize

from lattice.kernels.loading import collection_paused

_NO_SPACE = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def cache_on_disk(dispatcher: Any, function: Callable[..., Any]) -> None:
    """Do what `cache=True` does, for the `dispatcher` that compiles `function`."""
    with contextlib.suppress(RuntimeError, OSError):  # No folder can be written to.
        dispatcher._cache = _OptionalCache(function)


class _OptionalCache(caching.FunctionCache):  # type: ignore[misc]
    """A cache whose failures only cost time. Damaged pickles can raise any exception."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(Exception), collection_paused():
            return super().load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(signature, compiled)


class _CheckedFiles:
    """One function's index and data files.

    The index has no checksum, so it holds only text: unpickling a damaged Numba type would register
    that type for the whole process.
    """

    def __init__(self, files: Any) -> None:
        self._files = files

    def load(self, key: Any) -> Any:
        entry = self._files.load(repr(key))
        if entry is None:
            return None
        checksum, payload = entry
        if checksum != hashlib.sha256(payload).digest():
            return None
        own_key, data = pickle.loads(payload)
        return data if own_key == key else None

    def save(self, key: Any, data: Any) -> None:
        payload = serialize.dumps((key, data))
        entry = hashlib.sha256(payload).digest(), payload
        try:
            self._files.save(repr(key), entry)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _NO_SPACE:
                raise
            self.flush()  # Saving reads the index first, so the index is what is damaged.
            self._files.save(repr(key), entry)

    def flush(self) -> None:
        """Empty the index."""
        self._files.flush()
