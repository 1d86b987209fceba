"""From the events on one way through the trace to its words, with their steps and confidences."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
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


@dataclass(slots=True)
class _Word:
    """A word that is being read."""

    begin: int
    end: int
    number: int  # NONE until the spelling ends
    text: str
    margin: float
    sounded: int = 0
    heard: float = 0.0
    head: str = ""  # what came before `text`, which is decoded already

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


def read(
    events: Iterable[Event], vocabulary: Vocabulary, mark: Bookmark, is_whole: bool = True
) -> tuple[Passage, Bookmark]:
    """Return the words of a way from `mark` on, given what `Search.events_on` returns.

    Unless the events reach the way's end, the last word is left to the new bookmark.

    An event tells how the word before it ended. So the last only does that. Scores that say
    "ab|c" leave five events:

    | `output` | a | b | the delimiter | c | NONE |
    |---|---|---|---|---|---|
    | `word` | NONE | NONE | ab | NONE | c |
    | `end` is that of | nothing | a | b | b | c |
    """
    pieces, ends_word, labels = vocabulary.pieces, vocabulary.ends_word, vocabulary.labels
    (_, is_spelling, met_at, rival_end, gap_margin), outputs = mark, []
    found = [] if mark.word is None else [copy.copy(mark.word)]
    word = found[0] if found else _Word(0, 0, NONE, "", math.inf)
    for _, _, output, number, step, end, sounded, heard, _, margin in events:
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
            word = _Word(step, step, NONE if pieces else number, piece, min(margin, gap_margin))
            found.append(word)
            is_spelling, gap_margin = bool(pieces), math.inf
            continue
        word.text += piece
        if margin < word.margin:
            word.margin = margin
        if not is_spelling:  # Doubt about a delimiter is doubt about the words on both sides.
            gap_margin = min(gap_margin, margin)
    if not is_whole and not "\udc80" <= word.text[-1:] <= "\udcff":  # Bytes may await more.
        word.head, word.text = word.head + as_text(word.text), ""
    mark = Bookmark(word if found else None, is_spelling, met_at, rival_end, gap_margin)
    if not is_whole or (word.number == NONE and vocabulary.spelling.letter_weight == -math.inf):
        del found[-1:]  # These letters are no word yet.
    words = [
        vocabulary.words[each.number] if each.number >= 0 else each.head + as_text(each.text)
        for each in found
    ]
    passage = Passage(
        text=" ".join(words),
        words=words,
        output_labels=outputs,
        spans=[(each.begin, max(each.begin, each.end)) for each in found],
        confidences=[each.confidence() for each in found],
    )
    return passage, mark
