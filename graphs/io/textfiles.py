"""Reading files as people save them: gzipped or not, with a BOM, and with any line ends."""

import codecs
import contextlib
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from lattice.errors import InputError

FilePath = str | os.PathLike[str]

LINE_END = re.compile(r"\r\n?|\n")
_OTHER_PACKERS = re.compile(
    rb"(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<zip>PK\x03\x04)"
)


@contextlib.contextmanager
def naming(path: FilePath) -> Iterator[None]:
    """Begin the message of every `InputError` with `path`."""
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"path must be a file's path, but is {type(path).__name__}")
    try:
        yield
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def read_bytes(path: FilePath) -> bytes:
    """Return a file's content, unzipped if it is gzip."""
    data = Path(path).read_bytes()
    if packed := _OTHER_PACKERS.match(data):
        raise InputError(f"{packed.lastgroup} is not read, only gzip: unpack the file first")
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        return gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"the gzip data is damaged: {error}") from None


def decode(data: bytes, fallback: str | None = None) -> str:
    """Return UTF-8, or UTF-16 with a BOM, as text. Anything else is read as `fallback`."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        if fallback is None or is_wide:
            raise InputError(f"byte {error.start} is not text in UTF-8") from None
        return data.decode(fallback)


def numbered_fields(text: str) -> list[tuple[int, list[str]]]:
    """Return the number and the fields of each line that is not blank.

    Only spaces and tabs part fields, so a symbol may be any other kind of space.
    """
    split = str.split if text.isascii() else re.compile(r"[^ \t\f\v]+").findall
    lines = enumerate(LINE_END.split(text), start=1)
    return [(number, fields) for number, line in lines if (fields := split(line))]
