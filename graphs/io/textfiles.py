"""Reading files as people save them: gzipped or not, in any encoding, and with any line ends."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lattice.errors import InputError
from lattice.graphs.io import gzipped
from lattice.graphs.io.charsets import TextDecoder

FilePath = str | os.PathLike[str]

LINE_END = re.compile(r"\r\n?|\n")
FIELD = re.compile(r"[^ \t\r\n]+")
"""As in OpenFst and KenLM, only spaces and tabs part fields, so a symbol may be any other space."""

_OTHER_ASCII_SPACES = "\v\f\x1c\x1d\x1e\x1f"
_OTHER_PACKERS = re.compile(
    rb"(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<zip>PK\x03\x04)"
)


def read_text(file: FilePath | IO[bytes], *, encoding: str | None = None) -> str:
    """Return a file's text, as every reader here gets it. It may be gzipped.

    Args:
        file: a path, or a file that is open in binary mode.
        encoding: any that Python knows. Without it, a file is UTF-8, or UTF-16 or UTF-32 with a
            BOM. Any other is read as Windows-1252 or Latin-1, with a warning.

    >>> import io
    >>> read_text(io.BytesIO("你好".encode("gbk")), encoding="gbk")
    '你好'
    """
    if isinstance(file, (str, os.PathLike)):
        name, data = os.fspath(file), Path(file).read_bytes()
    elif hasattr(file, "read") and isinstance(data := file.read(), bytes):
        name = str(getattr(file, "name", "the file"))
    else:
        raise InputError(f"file must be a path or a binary file, but is {type(file).__name__}")
    with naming(name):
        return TextDecoder(name, encoding).decode(_unpacked(data))


def require_path(path: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"path must be a file's path, but is {type(path).__name__}")


@contextlib.contextmanager
def naming(path: FilePath) -> Iterator[None]:
    """Begin the message of every `InputError` with `path`."""
    require_path(path)
    try:
        yield
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None


def decoder_for(path: FilePath, encoding: str | None) -> TextDecoder:
    """Check a reader's two arguments, and return the decoder of its file."""
    require_path(path)
    return TextDecoder(os.fspath(path), encoding)


def read_bytes(path: FilePath) -> bytes:
    """Return a file's content, unzipped if it is gzip."""
    return _unpacked(Path(path).read_bytes())


def refuse_other_packers(head: bytes) -> None:
    if packed := _OTHER_PACKERS.match(head):
        raise InputError(f"{packed.lastgroup} is not read, only gzip: unpack the file first")


def _unpacked(data: bytes) -> bytes:
    refuse_other_packers(data)
    return gzipped.unzip(data) if data.startswith(gzipped.MAGIC) else data


def numbered_fields(text: str) -> list[tuple[int, list[str]]]:
    """Return the number and the fields of each line that is not blank or a mere page break."""
    lines = enumerate(LINE_END.split(text), start=1)
    if text.isascii() and not any(space in text for space in _OTHER_ASCII_SPACES):
        return [(number, fields) for number, line in lines if (fields := line.split())]
    blanks = " \t" + _OTHER_ASCII_SPACES
    return [(number, FIELD.findall(line)) for number, line in lines if line.strip(blanks)]
