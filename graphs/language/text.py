"""Words as people's files spell them."""

import re
import unicodedata
from collections.abc import Mapping

from lattice.errors import InputError
from lattice.graphs.io.textfiles import LINE_END, decode

Lines = list[tuple[int, list[str]]]

_WINDOWS = {
    byte: bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(0x80, 0xA0)
}
"""Where Latin-1 has control characters, Windows has curly quotes and some letters."""


def read_text(data: bytes) -> str:
    """Return Unicode, or Latin-1 if no part of the file is UTF-8, as text."""
    try:
        return decode(data)
    except InputError:
        text = decode(data, "latin-1")
    if not data.decode("utf-8", "ignore").isascii():
        good = re.split("[\udc80-\udcff]", data.decode("utf-8", "surrogateescape"), maxsplit=1)[0]
        line = len(LINE_END.findall(good)) + 1
        raise InputError(f"line {line} is not UTF-8, but other text is: save it all as UTF-8")
    return text.translate(_WINDOWS)


def canonical(word: str) -> str:
    """Return one spelling for all that differ only in whether accents are separate characters."""
    return unicodedata.normalize("NFC", word)


def canonical_labels(labels: Mapping[str, int]) -> dict[str, int]:
    """Return the labels by their words' canonical spelling."""
    return {canonical(word): label for word, label in labels.items()}
