"""Reading a transcript, and cutting it into words."""

import re
import sys
import unicodedata

from lattice import InputError
from lattice.graphs import read_text

_COLOUR_CODE = r"\x1b\[[0-9;]*m"
_GAP = re.compile(rf"(?:{_COLOUR_CODE}|[\s\x00-\x1f\x7f-\x9f\u200b\ufeff])+")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""Chinese and Japanese put no spaces between words, so each character gets its own time."""

_AFTER_A_DASH = r"(?:(?<=[—…])|(?<=--)|(?<=\.\.\.))(?=[^\w—….-]?\w)"
_BREAK = re.compile(rf"{_AFTER_A_DASH}|(?<=[{_UNSPACED}])(?=\w)|(?=[{_UNSPACED}])")


def read_transcript(path: str, encoding: str | None = None) -> str:
    """Return the text of a file, or of standard input for "-"."""
    text = read_text(sys.stdin.buffer if path == "-" else path, encoding=encoding)
    if "\0" in text:
        raise InputError(f"{path}: holds a NUL, so it is not a text file")
    return text


def split_words(text: str) -> list[str]:
    """Return the pieces between spaces, dashes and ellipses, each with its punctuation."""
    pieces = _GAP.split(unicodedata.normalize("NFC", text))
    return [word for piece in pieces for word in _BREAK.split(piece) if word]
