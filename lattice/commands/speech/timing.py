"""The words of a recording, with their times in seconds."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Word(NamedTuple):
    """Words never overlap, and none is without duration."""

    word: str
    start: float
    end: float
    score: float  # from 0 to 1
    shown: str  # in running text: after its space or line break, and with signs that are not spoken


class Skipped(NamedTuple):
    """A segment or a part of one that is not spoken, with the line on which it begins."""

    text: str
    line: int
    time: float  # at which the last word before it ends


class Stretch(NamedTuple):
    """Speech that has no text."""

    start: float
    end: float


class Timing(NamedTuple):
    words: Sequence[Word]
    skipped: Sequence[Skipped] = ()
    untranscribed: Sequence[Stretch] = ()


def running_text(words: Iterable[Word]) -> str:
    return "".join(word.shown for word in words).lstrip()
