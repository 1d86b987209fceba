"""Writing a file all at once, so that no reader or crash finds half of it."""

import gzip
import os
import shutil
import uuid
from pathlib import Path

from lattice.graphs.io.textfiles import FilePath


def save(data: bytes, path: FilePath) -> None:
    """Write `data`, gzipped if the name ends in .gz."""
    path = Path(path)
    if path.suffix.lower() == ".gz":
        data = gzip.compress(data, compresslevel=6, mtime=0)
    if path.exists() and not path.is_file():  # A pipe must not be replaced.
        path.write_bytes(data)
        return
    target = path.resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)
