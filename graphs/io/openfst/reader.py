"""A place in a stream of bytes, which may be far larger than memory."""

import gzip
import io
import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lattice.errors import InputError
from lattice.limits import require_within

_BLOCK = 1 << 16
_LARGEST_FILE = 1 << 62
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n)?")
_BLANK_LINE = re.compile(rb"\n[ \t]*[\r\n]|\r(?:[ \t]*\r|[ \t]+\n)")

LONGEST_LINE = 1 << 20
"""No line of an archive or a script is this long, so one that is need not be read to its end."""


class Reader:
    """Reads ahead in blocks, so nothing is allocated for bytes that are not there.

    `window` holds the bytes that are read and not yet dropped, and `place` is the next of them.
    In a gzipped stream, the bytes since the last drop count against the limit on unzipped size.
    """

    def __init__(self, stream: io.BufferedIOBase, size: int | None) -> None:
        """`size` is that of the whole stream, if known."""
        self.window, self.place = bytearray(), 0
        self._stream, self._size, self._dropped = stream, size, 0

    @classmethod
    def of(cls, data: bytes) -> "Reader":
        return cls(io.BytesIO(data), len(data))

    @property
    def at(self) -> int:
        return self._dropped + self.place

    def drop(self) -> None:
        """Forget the bytes that lie behind."""
        del self.window[: self.place]
        self._dropped, self.place = self.at, 0

    def seek(self, at: int) -> None:
        """Go to byte `at`. Within the window that reads nothing, so gzip need not start again."""
        if not 0 <= at - self._dropped <= len(self.window):
            if at > (_LARGEST_FILE if self._size is None else self._size):
                raise InputError(f"byte {at} lies past the end of the file")
            self._stream.seek(at)
            self.window.clear()
            self._dropped = at
        self.place = at - self._dropped
        self.drop()

    def _fill(self, size: int) -> int:
        """Try to hold the next `size` bytes, and return how many are held."""
        while len(self.window) < self.place + size and (block := self._stream.read1(_BLOCK)):
            self.window += block
        return len(self.window) - self.place

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer at the end, and stay here."""
        self._fill(size)
        return bytes(self.window[self.place : self.place + size])

    def refuse_past_limit(self, size: int = 0) -> None:
        """Refuse to unzip `size` more bytes, if the entry would then be too large."""
        if isinstance(self._stream, gzip.GzipFile):
            what = f"byte {self._dropped}: unzipped, the entry has {{}} bytes or more"
            require_within("unzipped_bytes", self.place + size, what)

    def hold_paragraph(self) -> None:
        """Unzip up to a blank line, so that a huge text is refused before any of it is parsed."""
        held = 0
        while isinstance(self._stream, gzip.GzipFile) and held < (more := self._fill(held + 1)):
            if _BLANK_LINE.search(self.window, max(self.place + held - 16, self.place - 1, 0)):
                return
            self.refuse_past_limit(held := more)

    def rest(self) -> bytes:
        """Return all the bytes from here on."""
        begin = self.place
        while held := self._fill(_BLOCK):
            self.skip(held, "the text")
        return bytes(self.window[begin:])

    def refuse_past_end(self, size: int, what: str) -> None:
        """Refuse a claim of `size` more bytes without reading them, where the end is known."""
        if size < 0:
            raise InputError(f"byte {self.at}: {what} has a negative size: the file is damaged")
        if self._size is not None and size > self._size - self.at:
            raise InputError(
                f"byte {self.at}: {what} should take {size} bytes, but {self._size - self.at} "
                "are left: the file is truncated or damaged"
            )
        self.refuse_past_limit(size)

    def skip(self, size: int, what: str) -> int:
        """Step over `size` bytes, and return where in the window they begin."""
        self.refuse_past_end(size, what)
        if (held := self._fill(size)) < size:
            self._size = self.at + held
            self.refuse_past_end(size, what)
        self.place += size
        return self.place - size

    def numbers(self, layout: str, what: str) -> tuple[Any, ...]:
        layout = "<" + layout
        return struct.unpack_from(layout, self.window, self.skip(struct.calcsize(layout), what))

    def string(self, what: str) -> bytes:
        (size,) = self.numbers("i", what)
        return bytes(self.window[self.skip(size, what) : self.place])

    def records(self, dtype: np.dtype[Any], count: int, what: str) -> NDArray[Any]:
        begin = self.skip(count * dtype.itemsize, what)
        return np.frombuffer(self.window[begin : self.place], dtype)

    def align(self, size: int) -> None:
        self.skip(-self.at % size, "the padding")

    def line(self) -> bytes:
        """Return the next line with its end, of any system's kind; nothing after the last."""
        while True:
            match, held = _LINE.match(self.window, self.place), len(self.window) - self.place
            assert match is not None
            if match.end() - self.place > LONGEST_LINE:
                raise InputError(
                    f"byte {self.at}: a line of over {LONGEST_LINE:,} bytes begins here: "
                    "the file is damaged"
                )
            if match.end() < len(self.window) or self._fill(2 * held + 1) == held:
                self.place = match.end()
                return bytes(match[0])


def narrow(encoding: str) -> str:
    """Return the encoding of the names inside a binary file, which are never UTF-16 or UTF-32."""
    return "utf-8" if encoding.startswith(("utf-16", "utf-32")) else encoding


def string_bytes(text: str) -> bytes:
    """Return what `Reader.string` reads."""
    encoded = text.encode()
    return struct.pack("<i", len(encoded)) + encoded
