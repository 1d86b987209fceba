"""From the events on one way through the trace to its words, with their steps and confidences."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from lattice.decode.hypothesis import Passage
from lattice.decode.tokens import as_text
from lattice.decode.vocabulary import Vocabulary
from lattice.kernels.interface.search import MEETING, NONE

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


class Reading(NamedTuple):
    passage: Passage
    firsts: list[int]  # for each word, the index of its first event


class _Word:
    """A word that is being read."""

    __slots__ = "begin", "end", "first", "heard", "margin", "number", "sounded", "text"

    def __init__(self, first: int, begin: int, number: int, text: str, margin: float) -> None:
        self.first, self.begin, self.end = first, begin, begin
        self.number, self.text = number, text  # The number is NONE until the spelling ends.
        self.margin, self.sounded, self.heard = margin, 0, 0.0

    def confidence(self) -> float:
        """Return the mean probability of its labels, lowered by how close its closest rival is."""
        mean = min(max(self.heard / self.sounded, 0.0), 1.0) if self.sounded else 1.0
        return mean * math.sqrt(0.5 + 0.5 * math.tanh(0.5 * self.margin / _MARGIN_SCALE))


def read(events: Iterable[Event], vocabulary: Vocabulary) -> Reading:
    """Return the words of a way, from what `Search.events_on` returns.

    An event tells how the word before it ended. So the last only does that, and what the first
    tells of earlier words is lost. Scores that say "ab|c" leave five events:

    | `output` | a | b | the delimiter | c | NONE |
    |---|---|---|---|---|---|
    | `word` | NONE | NONE | ab | NONE | c |
    | `end` is that of | nothing | a | b | b | c |
    """
    pieces, ends_word, labels = vocabulary.pieces, vocabulary.ends_word, vocabulary.labels
    found: list[_Word] = []
    word, outputs, is_spelling = _Word(0, 0, NONE, "", math.inf), [], False
    met_at, rival_end, gap_margin = -1, 0, math.inf
    for at, (_, _, output, number, step, end, sounded, heard, _, margin) in enumerate(events):
        # The event's end is the winner's, if nothing has been said since this way lost to it.
        word.end = rival_end if end <= met_at else end
        word.sounded += sounded
        word.heard += heard
        if output == MEETING:
            met_at, rival_end = step, word.end
            continue
        if is_spelling and (output == NONE or ends_word[output]):
            word.number, is_spelling = number, False
        piece = pieces[output] if pieces and output != NONE else ""
        if output != NONE:
            outputs.append(labels[output])
        if output != NONE and not is_spelling and (piece or not pieces):
            word = _Word(at, step, NONE if pieces else number, piece, min(margin, gap_margin))
            found.append(word)
            is_spelling, gap_margin = bool(pieces), math.inf
            continue
        word.text += piece
        if margin < word.margin:
            word.margin = margin
        if not is_spelling:  # Doubt about a delimiter is doubt about the words on both sides.
            gap_margin = min(gap_margin, margin)
    if found and word.number == NONE and vocabulary.spelling.letter_weight == -math.inf:
        del found[-1]  # These letters are no word yet.
    words = [
        vocabulary.words[each.number] if each.number >= 0 else as_text(each.text) for each in found
    ]
    passage = Passage(
        text=" ".join(words),
        words=words,
        output_labels=outputs,
        spans=[(each.begin, max(each.begin, each.end)) for each in found],
        confidences=[each.confidence() for each in found],
    )
    return Reading(passage, [each.first for each in found])
