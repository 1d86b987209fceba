"""Cutting words into subtitles, by the usual limits: two lines of 42 letters, and 7 seconds."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lattice.commands.speech.timing import Word, running_text
from lattice.commands.speech.transcript import ends_sentence, width_of

_WIDTH, _LONGEST = 42, 7.0
_PAUSE = 0.8
"""Seconds. A longer one always ends a cue."""
_SHORTEST, _LINGER = 1.0, 0.3
"""Where there is room, a cue lasts so long, and stays so long after its last word."""
_CLAUSE_ENDS = tuple(",;:—…\u060c\u3001\uff0c\uff1b\uff1a")


class Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def make_cues(words: Sequence[Word], seconds: float) -> list[Cue]:
    """Return the cues of a recording that lasts `seconds`."""
    cuts = [at for at in range(1, len(words)) if _must_cut(words[at - 1], words[at])]
    runs = [words[a:b] for a, b in itertools.pairwise([0, *cuts, len(words)]) if a < b]
    cues = [cue for run in runs for cue in _fitted(run)]
    limits = [cue.start for cue in cues[1:]] + [seconds]
    return [
        Cue(start, max(end, min(wanted, start + _LONGEST, limit)), lines)
        for (start, end, lines), limit in zip(cues, limits, strict=False)
        for wanted in [max(end + _LINGER, start + _SHORTEST)]
    ]


def _must_cut(word: Word, following: Word) -> bool:
    is_new_line = following.shown.startswith("\n")
    is_pause = following.start - word.end > _PAUSE
    return is_new_line or is_pause or ends_sentence(word.shown.lstrip(), following.word)


def _fitted(words: Sequence[Word]) -> Iterator[Cue]:
    """Cut words at their best gap, and the parts again, until each part fits."""
    start, end = words[0].start, words[-1].end
    if len(words) == 1 or end - start <= _LONGEST:
        if len(words) == 1 or _width(words) <= _WIDTH:
            yield Cue(start, end, [running_text(words)])
            return
        fitting = range(1, len(words)) if _width(words) <= 2 * _WIDTH + 1 else []
        if gaps := [at for at in fitting if max(_width(words[:at]), _width(words[at:])) <= _WIDTH]:
            at = _best_gap(words, gaps)
            yield Cue(start, end, [running_text(words[:at]), running_text(words[at:])])
            return
    quarter = len(words) // 4
    at = _best_gap(words, range(max(quarter, 1), len(words) - quarter))
    yield from _fitted(words[:at])
    yield from _fitted(words[at:])


def _best_gap(words: Sequence[Word], gaps: Sequence[int]) -> int:
    """A long pause is best, a comma is worth half a second, and the middle settles the rest."""

    def worth(at: int) -> float:
        word, following = words[at - 1 : at + 1]
        has_comma = word.shown.endswith(_CLAUSE_ENDS)
        return following.start - word.end + 0.5 * has_comma - abs(at / len(words) - 0.5)

    return max(gaps, key=worth)


def _width(words: Sequence[Word]) -> int:
    return width_of(running_text(words))
