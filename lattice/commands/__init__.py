"""The commands of `lattice`, one module each. The subpackages hold their parts.

A module's name is its command's, and the first line of its docstring is its help. It defines
`add_arguments(parser)`, and `run(options)`, which returns the exit status. If it needs an extra,
that has the command's name, and only `run` imports from it.
"""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from lattice.errors import InputError
from lattice.graphs.io.openfst.saving import save


def report(error: InputError | OSError) -> None:
    is_named = isinstance(error, OSError) and error.filename
    text = f"{error.filename}: {error.strerror}" if is_named else error  # type: ignore[union-attr]
    text = re.sub(r" encoding=(,?) ?", r" --encoding\1 ", str(text))  # The readers advise Python.
    print(f"error: {text}", file=sys.stderr)


def note(message: object) -> None:
    print(f"note: {message}", file=sys.stderr)


def show(text: str) -> None:
    """Print a result. It is UTF-8 in any locale, as files are."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def try_to_save(data: bytes, path: Path) -> bool:
    """Report a failure and go on, so that it does not cost the other outputs of a long run."""
    try:
        save(data, path)
    except OSError as error:
        report(error)
        return False
    return True


def require_writable(path: Path, inputs: Sequence[str | Path | None]) -> None:
    """Check an output's name at the start, so that a mistake in it does not cost a whole run."""
    given = [each for each in inputs if each is not None]
    if path.is_file() and any(os.path.exists(each) and path.samefile(each) for each in given):
        raise InputError(f"{path}: this is an input, and would be overwritten")
    is_allowed = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_allowed:
        raise InputError(f"{path}: must be a file in a folder that exists and can be written to")
