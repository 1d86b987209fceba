"""Writing a file all at once, so that no reader or crash finds half of it."""

import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from lattice.graphs.io.textfiles import FilePath


def save(data: bytes | Iterable[bytes], path: FilePath) -> None:
    """Write `data`, which may come in parts, gzipped if the name ends in .gz."""
    path, parts = Path(path), [data] if isinstance(data, bytes) else data
    if path.suffix.lower() == ".gz":
        parts = _gzipped(parts)
    if path.exists() and not path.is_file():  # A pipe must not be replaced.
        with path.open("wb") as file:
            file.writelines(parts)
        return
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def _gzipped(parts: Iterable[bytes]) -> Iterator[bytes]:
    packer = zlib.compressobj(wbits=16 + zlib.MAX_WBITS)
    yield from map(packer.compress, parts)
    yield packer.flush()
