"""Reading files as people save them: gzipped or not, and with any line ends."""

import codecs
import contextlib
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lattice.errors import InputError
from lattice.limits import require_within

FilePath = str | os.PathLike[str]

GZIP_MAGIC = b"\x1f\x8b"
LINE_END = re.compile(r"\r\n?|\n")
FIELD = re.compile(r"[^ \t\r\n]+")
"""As in OpenFst and KenLM, only spaces and tabs part fields, so a symbol may be any other space."""

_OTHER_ASCII_SPACES = "\v\f\x1c\x1d\x1e\x1f"
_OTHER_PACKERS = re.compile(
    rb"(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<zip>PK\x03\x04)"
)
_MARKED = "utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"


def read_text(file: FilePath | IO[bytes], *, encoding: str | None = None) -> str:
    """Return a file's text, as every reader here gets it. It may be gzipped.

    Args:
        file: a path, or a file that is open in binary mode.
        encoding: any that Python knows, for a file without a BOM. By default, that must be UTF-8.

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
    encoding = read_encoding(encoding)
    with naming(name):
        return as_text(_unpacked(data), encoding)


def read_encoding(encoding: str | None) -> str:
    try:
        "a".encode(encoding := "utf-8" if encoding is None else encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"encoding is {encoding!r}, but must name a text encoding, such as 'utf-8' or 'gbk'"
        ) from None
    return codecs.lookup(encoding).name


def encoding_of(head: bytes, otherwise: str) -> str:
    """Return the encoding that a BOM names."""
    return next((each for each in _MARKED if head.startswith("\ufeff".encode(each))), otherwise)


def decoded(data: bytes, encoding: str, first_line: int | None = None) -> str:
    """Return exactly what `data` spells. An error names the line, if the first is given."""
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        ends = len(LINE_END.findall(data[: error.start].decode(encoding, "replace")))
        place = "" if first_line is None else f"line {first_line + ends}: "
        raise InputError(
            f"{place}{error.object[error.start : error.end]!r} is not text in {encoding}: "
            "mend it, or pass the file's encoding=, such as 'cp1252', 'gbk' or 'utf-16-le'"
        ) from None


def as_text(data: bytes, encoding: str, first_line: int = 1) -> str:
    """Return a file or some of its lines. Where files were joined, any line may have a BOM."""
    text = decoded(data, encoding := encoding_of(data, encoding), first_line)
    if not encoding.startswith("utf") and b"\n" + codecs.BOM_UTF8 in data:
        raise InputError(f"a file in UTF-8 was joined to this one in {encoding}: convert either")
    if re.match(r"[^\r\n\0]{0,999}[\r\n]?\0", text):
        raise InputError(
            f"line {first_line} holds a NUL, so this is not a text file. If it is UTF-16 without a "
            "BOM, pass encoding='utf-16-le' or 'utf-16-be'"
        )
    # BOMs that begin a line. The pattern begins with the BOM, since that is quick to search for.
    return re.sub("\ufeff(?<![^\r\n]\ufeff)\ufeff*", "", text)


def require_path(path: object) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"path must be a file's path, but is {type(path).__name__}")


@contextlib.contextmanager
def naming(path: FilePath) -> Iterator[None]:
    """Begin the message of every `InputError` with `path`. Damaged gzip data becomes one too."""
    require_path(path)
    try:
        yield
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{os.fspath(path)}: the gzip data is damaged: {error}") from None


def read_bytes(path: FilePath) -> bytes:
    """Return a file's content, unzipped if it is gzip."""
    return _unpacked(Path(path).read_bytes())


def refuse_other_packers(head: bytes) -> None:
    if packed := _OTHER_PACKERS.match(head):
        raise InputError(f"{packed.lastgroup} is not read, only gzip: unpack the file first")


def _unpacked(data: bytes) -> bytes:
    refuse_other_packers(data)
    if not data.startswith(GZIP_MAGIC):
        return data
    stream, whole = gzip.GzipFile(fileobj=io.BytesIO(data)), io.BytesIO()
    while whole.write(stream.read(1 << 20)):
        require_within("unzipped_bytes", whole.tell(), "unzipped, the file has {} bytes or more")
    return whole.getvalue()


def numbered_fields(text: str) -> list[tuple[int, list[str]]]:
    """Return the number and the fields of each line that is not blank or a mere page break."""
    lines = enumerate(LINE_END.split(text), start=1)
    if text.isascii() and not any(space in text for space in _OTHER_ASCII_SPACES):
        return [(number, fields) for number, line in lines if (fields := line.split())]
    blanks = " \t" + _OTHER_ASCII_SPACES
    return [(number, FIELD.findall(line)) for number, line in lines if line.strip(blanks)]
