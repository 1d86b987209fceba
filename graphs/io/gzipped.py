"""Unzipping, within the limit on size.

zlib-ng unzips repetitive data over twenty times as fast as zlib, which makes a refusal quick. It
is imported only when a file is gzipped.
"""

import contextlib
import gzip
import io
from collections.abc import Iterator
from typing import IO

from lattice.errors import InputError
from lattice.limits import require_within

MAGIC = b"\x1f\x8b"

_BLOCK = 1 << 20


class Unzipped(io.BufferedIOBase):
    """The stream of what a gzipped file holds. Read it within `naming_damage`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._begin()

    def _begin(self) -> None:
        from zlib_ng.gzip_ng import GzipFile

        self._stream: io.BufferedIOBase = GzipFile(fileobj=self._file, mode="rb")  # type: ignore[no-untyped-call]
        self._at = 0

    def read1(self, size: int = -1) -> bytes:
        block = self._stream.read1(size)
        self._at += len(block)
        return block

    def seek(self, at: int, whence: int = io.SEEK_SET) -> int:
        """Go to byte `at`. zlib-ng's own seek keeps stale input when it goes back."""
        if at < self._at:
            self._file.seek(0)
            self._begin()
        while self._at < at and self.read1(min(at - self._at, _BLOCK)):
            pass
        return self._at


@contextlib.contextmanager
def naming_damage(place: str = "") -> Iterator[None]:
    """Turn the errors of damaged gzip data into an `InputError` that begins with `place`."""
    from zlib_ng import zlib_ng

    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib_ng.error) as error:  # type: ignore[misc]
        raise InputError(f"{place}the gzip data is damaged: {error}") from None


def unzip(data: bytes) -> bytes:
    """Return what `data` holds.

    A first pass only counts, so that a refusal costs no memory. The size that gzip stores is of no
    use for this: it is that of the last member alone, modulo 4 GiB.
    """
    size, stream = 0, Unzipped(io.BytesIO(data))
    with naming_damage():
        while block := stream.read1(_BLOCK):
            size += len(block)
            require_within("unzipped_bytes", size, "unzipped, the file has {} bytes or more")
        stream.seek(0)
        whole = io.BytesIO()
        whole.writelines(iter(lambda: stream.read1(_BLOCK), b""))
    return whole.getvalue()
