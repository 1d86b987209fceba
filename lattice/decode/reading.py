"""From the events on one way through the trace to its text, spans and confidences."""

import copy
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lattice.decode.hypothesis import Passage, Timing
from lattice.decode.keys import CUT
from lattice.decode.vocabulary import Vocabulary
from lattice.kernels.interface.search import MEETING, NONE, Array

_MARGIN_SCALE = 3.0
"""Models are too sure of themselves, so a lead of this much counts as odds of e to 1."""


class Event(NamedTuple):
    """A row of the trace: see `EVENT` in the search's records."""

    before: int
    rival: int
    output: int
    word: int
    step: int
    end: int
    sounded: int
    heard: float
    serial: int
    deficit: float
    bonus: float
    modelled: float


@dataclass(slots=True)
class _Word:
    """A word that is being read."""

    begin: int
    end: int
    margin: float
    sounded: int = 0
    heard: float = 0.0

    def confidence(self) -> float:
        """Return the mean probability of its labels, lowered by how close its closest rival is."""
        mean = min(max(self.heard / self.sounded, 0.0), 1.0) if self.sounded else 1.0
        return mean * math.sqrt(0.5 + 0.5 * math.tanh(0.5 * self.margin / _MARGIN_SCALE))


class Bookmark(NamedTuple):
    """How far the events of a way have been read. Later ones still change its latest word."""

    word: _Word | None = None
    is_spelling: bool = False
    met_at: int = -1
    rival_end: int = 0
    gap_margin: float = math.inf


def passage(
    events: Array, vocabulary: Vocabulary, timings: Callable[[], list[Timing]] | None = None
) -> Passage:
    """Return the passage of what `Search.events_on` returns. By default it is a whole way."""
    outputs, labels = events["output"], vocabulary.labels
    outputs = outputs[outputs >= 0].tolist()
    spelled = vocabulary.spelled(outputs, events["word"])
    return Passage(
        spelled=spelled,
        text=vocabulary.text_of(spelled),
        output_labels=[labels[at] for at in outputs],
        bonus=float(np.add.reduce(events["bonus"])),
        modelled=float(np.add.reduce(events["modelled"])),
        timings=timings or (lambda: read(events.tolist(), vocabulary, Bookmark())[0]),
    )


@functools.lru_cache(1 << 16)
def _shape(piece: str) -> tuple[bool, int, bool]:
    """Return whether a word ends before its letters, their runs, and whether one ends after."""
    spaced = piece.replace(CUT, " ")
    return spaced[0].isspace(), len(spaced.split()), spaced[-1].isspace()


def read(
    events: Iterable[Event], vocabulary: Vocabulary, mark: Bookmark, is_whole: bool = True
) -> tuple[list[Timing], Bookmark]:
    """Return the timings of a way's words from `mark` on, given what `Search.events_on` returns.

    Unless the events reach the way's end, the last word is left to the new bookmark.

    An event tells how the word before it ended. So the last only does that. Scores that say
    "ab|c" leave five events:

    | `output` | a | b | the delimiter | c | NONE |
    |---|---|---|---|---|---|
    | `end` is that of | nothing | a | b | b | c |
    """
    pieces, (_, is_spelling, met_at, rival_end, gap_margin) = vocabulary.pieces, mark
    found = [] if mark.word is None else [copy.copy(mark.word)]
    word = found[0] if found else _Word(0, 0, math.inf)
    for _, _, output, _, step, end, sounded, heard, _, margin, _, _ in events:
        # The event's end is the winner's, if nothing has been said since this way lost to it.
        word.end = rival_end if end <= met_at else end
        word.sounded += sounded
        word.heard += heard
        if output == MEETING:
            met_at, rival_end = step, word.end
            continue
        ends_before, runs, ends_after = _shape(
            " " if output == NONE else pieces[output] if pieces else " a "
        )
        goes_on, is_spelling = is_spelling and not ends_before, not ends_after
        if (goes_on or not runs) and margin < word.margin:
            word.margin = margin
        for run in range(goes_on, runs):
            if run:  # The word before ends within this output.
                word.end = step + 1
            found.append(word := _Word(step, step, min(margin, gap_margin)))
            gap_margin = math.inf
        if not runs:  # Doubt about a delimiter is doubt about the words on both sides.
            gap_margin = min(gap_margin, margin)
    mark = Bookmark(word if found else None, is_spelling, met_at, rival_end, gap_margin)
    done = found if is_whole else found[:-1]
    return [((each.begin, max(each.begin, each.end)), each.confidence()) for each in done], mark
