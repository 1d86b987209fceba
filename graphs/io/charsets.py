"""The one place where bytes become text.

charset_normalizer is imported only when there is text to read.
"""

import re

from lattice.errors import InputError, warn

_UNICODE = ("utf_8", "utf_16", "utf_32")
_WESTERN = {"cp1252": "Windows-1252", "latin_1": "Latin-1"}

_NUL_IN_FIRST_LINE = re.compile(r"[^\r\n\0]{0,999}[\r\n]?\0")
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]")


class TextDecoder:
    """Turns a file's bytes into text, whole or piece by piece, and warns at most once."""

    def __init__(self, name: str, encoding: str | None) -> None:
        """`name` is the file's, for the warning. `encoding` is the user's argument."""
        try:
            if encoding is not None:
                "a".encode(encoding)
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"encoding is {encoding!r}, but must name a text encoding, such as 'utf-8' or 'gbk'"
            ) from None
        self._name, self._encoding, self._has_warned = name, encoding, False

    @property
    def is_wide(self) -> bool:
        """Whether the user's encoding spells even ASCII in its own way, as UTF-16 does."""
        return b"key \n".decode(self._encoding or "ascii", "ignore") != "key \n"

    def for_binary(self) -> "TextDecoder":
        """Return the decoder of the names inside a binary file, which are never wide."""
        return TextDecoder(self._name, None) if self.is_wide else self

    def decode(self, data: bytes, first_line: int | None = 1) -> str:
        """Return `data` as text, without a BOM. `first_line` is None if it has no lines."""
        if self._encoding is None:
            text, encoding = _detect(data)
        else:
            text, encoding = _decode_as(data, self._encoding, first_line), None
        if encoding in _WESTERN and (mark := byte_order_mark(data)):  # It names the encoding.
            _decode_as(data, _detect(mark)[1] or "utf-8", first_line)
        if first_line == 1 and _NUL_IN_FIRST_LINE.match(text):
            raise InputError(
                "line 1 holds a NUL, so this is not a text file. If it is UTF-16 without a BOM, "
                "give its encoding, 'utf-16-le' or 'utf-16-be'"
            )
        if encoding in _WESTERN and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._name} is not Unicode, so it was read as {_WESTERN[encoding]}, which gives "
                f"{_first_doubtful_word(text)!r}: give its encoding, such as "
                f"encoding={encoding!r} if that is right"
            )
        return text


def byte_order_mark(head: bytes) -> bytes:
    """Return the mark of UTF-8, UTF-16 or UTF-32 with which a file begins, if any."""
    from charset_normalizer.utils import identify_sig_or_bom

    encoding, mark = identify_sig_or_bom(head)
    return mark if encoding in _UNICODE else b""


def _detect(data: bytes) -> tuple[str, str | None]:
    """Return the text and its encoding: the first of ours in which all the bytes are valid.

    Lexicons and tables do not look like prose, so the library must not judge them by their looks:
    `chunk_size=0` gives it no sample to judge. With one, it reads a small UTF-8 file of rare signs
    or mixed scripts as Windows-1252.
    """
    from charset_normalizer import from_bytes

    match = from_bytes(
        data,
        cp_isolation=[*_UNICODE, *_WESTERN],
        steps=1,
        chunk_size=0,
        threshold=10,
        preemptive_behaviour=False,
    ).best()
    assert match is not None  # Any bytes are valid in Latin-1.
    return str(match), match.encoding


def _decode_as(data: bytes, encoding: str, first_line: int | None) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        place, bad = _place(before, len(before), first_line), error.object[error.start : error.end]
        raise InputError(f"{place}{bad!r} is not text in {encoding}") from None
    except UnicodeError as error:
        raise InputError(f"this is not text in {encoding}: {error}") from None


def _place(text: str, at: int, first_line: int | None) -> str:
    """Return the start of a message about `text[at]`."""
    ends = text.count("\n", 0, at) + text.count("\r", 0, at) - text.count("\r\n", 0, at)
    return "" if first_line is None else f"line {first_line + ends}: "


def _first_doubtful_word(text: str) -> str:
    match = _BEYOND_ASCII.search(text)
    at = match.start() if match else 0
    words = re.split(r"[\0- ]", text[max(at - 20, 0) : at + 20])
    return next((word for word in words if not word.isascii()), "")
