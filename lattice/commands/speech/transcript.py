"""Reading a transcript, and cutting it into segments and words."""

import itertools
import re
import sys
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from lattice.errors import InputError
from lattice.graphs.io.textfiles import read_text

COLOUR_CODE = r"\x1b\[[0-9;]*m"
_GAP = re.compile(rf"(?:{COLOUR_CODE}|[\s\x00-\x1f\x7f-\x9f\u200b\ufeff])+")
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
"""Chinese and Japanese put no spaces between words, so each character gets its own time."""

_AFTER_A_DASH = r"(?:(?<=[—…])|(?<=--)|(?<=\.\.\.))(?=[^\w—….-]?\w)"
_BREAK = re.compile(rf"{_AFTER_A_DASH}|(?<=[{_UNSPACED}])(?=\w)|(?=[{_UNSPACED}])")

_SENTENCE_END = re.compile(r"[.!?…\u3002\uff01\uff1f\u0964\u0965\u061f\u06d4\u1362][^\w,;:]*$")
_ABBREVIATION = re.compile(r"\W*(?:(?:\w\.){2,}|[A-HJ-Z]\.|(?i:[b-df-hj-np-tv-xz]{2,4})\.)")
"""Initials, or a few consonants, as in "Mrs."."""


class Written(NamedTuple):
    """A word as the transcript has it."""

    text: str
    line: int  # counting from 1
    is_joined: bool  # whether no space parts it from the word before it, as after a dash
    is_unspaced: bool  # whether that is so because its script has no spaces, as Chinese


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


def split_segments(text: str, by_lines: bool = False) -> list[list[Written]]:
    """Return the words of each line, or by default of each sentence.

    Text without full stops has no sentences, so there the default gives lines too.
    """
    words = []
    for number, line in enumerate(text.splitlines(), start=1):
        for piece in map(split_words, _GAP.split(line)):
            unspaced = is_unspaced("".join(piece))
            words += [
                Written(each, number, at > 0, unspaced and at > 0) for at, each in enumerate(piece)
            ]
    if by_lines:
        return _cut(words, lambda a, b: a.line != b.line)
    has_capitals = text != text.lower()

    def is_cut(word: Written, following: Written) -> bool:
        beside = following.text if following.line == word.line else ""
        is_end = ends_sentence(word.text, beside if has_capitals else beside.upper())
        return is_end or following.line > word.line + 1

    return [part for sentence in _cut(words, is_cut) for part in _unless_wrapped(sentence)]


def is_unspaced(text: str) -> bool:
    """Whether it has a character of a script without spaces."""
    return bool(re.search(f"[{_UNSPACED}]", text))


def width_of(text: str) -> int:
    """A Chinese character takes the room of two letters."""
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def ends_sentence(word: str, following: str) -> bool:
    """A full stop or the like does, unless it ends an abbreviation or a small letter follows."""
    letter = _first_letter(following)
    is_numbered = letter.isdigit() and word.istitle() and len(word) <= 5  # Jan. 3
    is_end = _SENTENCE_END.search(word[-20:]) and not _ABBREVIATION.fullmatch(word)
    return bool(is_end) and not (letter.islower() or is_numbered)


def _unless_wrapped(words: list[Written]) -> list[list[Written]]:
    """Cut at the ends of lines, but not where a proper sentence runs on in small letters."""
    is_proper = _first_letter(words[0].text).isupper() and _SENTENCE_END.search(
        words[-1].text[-20:]
    )
    return _cut(
        words, lambda a, b: a.line != b.line and not (is_proper and _first_letter(b.text).islower())
    )


def _first_letter(word: str) -> str:
    return next(filter(str.isalnum, word), "")


def _cut(words: list[Written], is_cut: Callable[[Written, Written], bool]) -> list[list[Written]]:
    cuts = [at for at in range(1, len(words)) if is_cut(words[at - 1], words[at])]
    return [words[a:b] for a, b in itertools.pairwise([0, *cuts, len(words)]) if a < b]
