"""Reading a transcript, and cutting it into words."""

import codecs
import re
import sys
import unicodedata
import warnings
from pathlib import Path

from lattice import InputError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_COLOUR_CODE = r"\x1b\[[0-9;]*m"
_GAP = re.compile(rf"(?:{_COLOUR_CODE}|[\s\x00-\x1f\x7f-\x9f\u200b\ufeff])+")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""Chinese and Japanese put no spaces between words, so each character gets its own time."""

_AFTER_A_DASH = r"(?:(?<=[—…])|(?<=--)|(?<=\.\.\.))(?=[^\w—….-]?\w)"
_BREAK = re.compile(rf"{_AFTER_A_DASH}|(?<=[{_UNSPACED}])(?=\w)|(?=[{_UNSPACED}])")


def read_transcript(path: str) -> str:
    """Return the text of a file, or of standard input for "-"."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and b"\0" in data:
        raise InputError(f"{path}: byte {data.index(0)} is not text: save the transcript as UTF-8")
    try:
        return data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError as error:
        if encoding is not None:
            raise InputError(f"{path}: byte {error.start} is not text in {encoding}") from None
        warnings.warn(f"{path} is not UTF-8, so it was read as Windows-1252", stacklevel=1)
        return data.decode("cp1252", errors="replace")


def split_words(text: str) -> list[str]:
    """Return the pieces between spaces, dashes and ellipses, each with its punctuation."""
    pieces = _GAP.split(unicodedata.normalize("NFC", text))
    return [word for piece in pieces for word in _BREAK.split(piece) if word]
