"""The options that both commands have. Parsing them needs no extra."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path

from lattice.commands import require_writable
from lattice.errors import InputError

SUFFIXES = {
    "txt": ".txt",
    "json": ".json",
    "ctm": ".ctm",
    "textgrid": ".TextGrid",
    "srt": ".srt",
    "vtt": ".vtt",
}
"""Of each format."""

WINDOW = 20.0
"""The seconds that the model hears at once."""


def add_options(parser: argparse.ArgumentParser, model: str, printed: str) -> None:
    """`model` and the format `printed` are the defaults."""
    add = parser.add_argument
    add("--format", type=_format, choices=SUFFIXES,
        help=f"if no file's name says (default: {printed})")  # fmt: skip
    add("--verbatim", action="store_true", help="keep punctuation and numerals in CTM")
    add("--model", default=model, help="a name or a folder (default: %(default)s)")
    add("--language", default="en",
        help="by which numerals are written out (default: %(default)s)")  # fmt: skip
    add("--encoding", help="of the text files, such as gbk (default: Unicode)")
    add("--channel", type=int, help="counting from 1 (default: the mean of all)")
    add("--window", type=float, default=WINDOW, metavar="SECONDS",
        help="how much the model hears at once (default: %(default)s)")  # fmt: skip
    add("--device", help="on which the model runs (default: a GPU if there is one)")


def check_options(options: argparse.Namespace) -> None:
    from lattice.commands.speech.numerals import require_language

    if not 1 <= options.window < 1e6:
        raise InputError(f"--window is {options.window}, but must be 1 second or more")
    require_language(options.language)


def _format(name: str) -> str:
    return {"text": "txt", "webvtt": "vtt"}.get(name.lower(), name.lower())


def type_of(
    path: Path, types: Collection[str], default: str | None, inputs: Sequence[str | Path | None]
) -> str:
    """Return the type of a file to write, after checking that it can be written."""
    suffix = path.suffix.lower().removeprefix(".")
    kind = suffix if suffix in types else default
    if kind is None:
        raise InputError(f"{path}: the name must end in .{', .'.join(types)}")
    require_writable(path, inputs)
    return kind
