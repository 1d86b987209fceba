"""Finding the time of each word."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lattice.align import TokenSpan, align_segments, forced_align, merge_tokens
from lattice.commands.aligner.labels import Labelled
from lattice.commands.aligner.mending import Spans, mend
from lattice.commands.speech.model import Model
from lattice.commands.speech.sound import Recording
from lattice.commands.speech.timing import Skipped, Stretch, Timing, Word
from lattice.errors import InputError

Segment = Sequence[Labelled]

BLANK, ANYTHING = 0, 1
"""The first columns of the scores. `ANYTHING` matches whatever is heard, or silence."""

COST_OF_ANYTHING = 0.25
"""For each frame. It keeps that column from spreading over the pauses and words beside it."""

_GAP_PENALTY = 2.5
_UNSPELLED_SPEECH, _UNSPELLED_PAUSE = _GAP_PENALTY - 0.25, 0.1
"""What a frame of a word that cannot be spelled costs. Much less than a gap, and a sentence that is
not spoken would be kept for the speech that this word can swallow."""

_LONGEST_PAUSE, _FEWEST_TOKENS = 2.0, 3
"""A stretch of speech without text ends at a pause of so many seconds, and needs so many tokens."""


class _Targets(NamedTuple):
    """A segment's columns of the scores, and where each of its words lies among them."""

    columns: list[int]
    places: list[slice]


class _Aligner:
    """What both ways of aligning share."""

    def __init__(self, model: Model, recording: Recording, segments: Sequence[Segment]) -> None:
        self._model, self._recording, self.frame = model, recording, model.hop / model.rate
        gap = [] if model.delimiter is None else [model.tokens.index(model.delimiter)]
        # Only the classes in use get a column: a vocabulary may have thousands.
        used = {label for segment in segments for word in segment for label in word.labels}
        self._labels = sorted(used.union(gap))
        self._column = {label: at for at, label in enumerate(self._labels, start=2)}
        self.gap = [self._column[label] for label in gap]
        self.num_columns = 2 + len(self._labels)

    def targets(self, segment: Segment, unspelled: int) -> _Targets:
        """A word that the model cannot spell reads the column `unspelled`."""
        columns, places = list[int](), []
        for written, labels, _ in segment:
            columns += self.gap if columns and not written.is_unspaced else []
            places.append(slice(len(columns), len(columns) + max(len(labels), 1)))
            columns += [self._column[label] for label in labels] or [unspelled]
        return _Targets(columns, places)

    def scores(self, least: Sequence[int], window: float) -> torch.Tensor:
        """Return [T, num_columns] log-probabilities, if the audio has room for columns `least`."""
        recording, blank, parts = self._recording, self._model.blank, []
        self._require_room(least, recording.seconds / self.frame + 1)  # Before the long wait.
        for heard in self._model.listen(recording, window):
            anything = heard.amax(1, keepdim=True) - COST_OF_ANYTHING
            parts.append(torch.cat([heard[:, [blank]], anything, heard[:, self._labels]], 1))
        scores = torch.cat(parts)
        self._require_room(least, len(scores))
        return scores

    def _require_room(self, columns: Sequence[int], frames: float) -> None:
        if (needed := _frames_needed(columns)) > frames:
            raise InputError(
                f"the transcript is too long for the audio: its letters need more than "
                f"{needed * self.frame:.2f} s, but the audio has {self._recording.seconds:.2f} s"
            )

    def seconds(self, frame: int) -> float:
        return round(min(frame * self.frame, self._recording.seconds), 6)

    def word(self, word: Labelled, letters: list[TokenSpan]) -> Word:
        start, end = self.seconds(letters[0].start), self.seconds(letters[-1].end)
        score = sum(letter.score for letter in letters) / len(letters) if word.labels else 0.0
        return Word(word.written.text, start, end, round(score, 3), word.shown)

    def stretches(self, heard: torch.Tensor) -> list[Stretch]:
        """Return where the [T] columns `heard` have speech. Words must be blanked out with -1."""
        columns = heard.numpy()
        frames = np.flatnonzero(~np.isin(columns, [-1, BLANK, *self.gap]))
        is_new_token = np.diff(columns, prepend=BLANK) != 0
        is_after_pause = np.diff(frames) * self.frame > _LONGEST_PAUSE
        is_after_words = np.diff((columns < 0).cumsum()[frames]) > 0
        return [
            Stretch(self.seconds(int(run[0])), self.seconds(int(run[-1]) + 1))
            for run in np.split(frames, np.flatnonzero(is_after_pause | is_after_words) + 1)
            if is_new_token[run].sum() >= _FEWEST_TOKENS
        ]


def _frames_needed(columns: Sequence[int]) -> int:
    """Each token takes a frame, and so does the blank between two that are equal."""
    return len(columns) + sum(a == b for a, b in itertools.pairwise(columns))


def _align(scores: torch.Tensor, segments: Sequence[Sequence[int]]) -> list[Spans]:
    """`scores` has only some of the model's classes, so a span's score is not normalised."""
    found = align_segments(scores, segments, BLANK, gap_penalty=_GAP_PENALTY)
    logs = scores.numpy()

    def rescored(span: TokenSpan) -> TokenSpan:
        probabilities = np.exp(logs[span.start : span.end, span.token], dtype=np.float64)
        return replace(span, score=float(probabilities.mean()))

    return [spans and list(map(rescored, spans)) for spans in found]


def align_words(
    model: Model, recording: Recording, segments: Sequence[Segment], window: float
) -> Timing:
    """Return the times of the segments that are spoken, the others, and the speech between."""
    aligner = _Aligner(model, recording, segments)
    targets = [aligner.targets(each, unspelled=aligner.num_columns) for each in segments]
    columns = [each.columns for each in targets]
    scores = aligner.scores(min(columns, key=_frames_needed) + aligner.gap, window)
    best = scores[:, ANYTHING] + COST_OF_ANYTHING
    unspelled = torch.maximum(scores[:, BLANK] - _UNSPELLED_PAUSE, best - _UNSPELLED_SPEECH)
    scores = torch.cat([scores, unspelled[:, None]], 1)
    whole = _align(scores, columns)
    found: list[list[Spans]] = [
        [spans and spans[place] for place in own.places]
        for own, spans in zip(targets, whole, strict=True)
    ]
    by_word = [[own.columns[place] for place in own.places] for own in targets]
    mend(scores, by_word, found, _align, aligner.frame)

    words, skipped, heard = list[Word](), [], scores.argmax(1)
    for segment, own in zip(segments, found, strict=True):
        pairs = zip(segment, own, strict=True)
        for is_skipped, run in itertools.groupby(pairs, lambda pair: pair[1] is None):
            if is_skipped:
                written = [word.written for word, _ in run]
                text = "".join(" " * (not each.is_joined) + each.text for each in written)
                time = words[-1].end if words else 0.0
                skipped.append(Skipped(text.lstrip(), written[0].line, time))
                continue
            for word, spans in run:
                assert spans is not None
                words.append(aligner.word(word, spans))
                heard[spans[0].start : spans[-1].end] = -1
    return Timing(words, skipped, aligner.stretches(heard))


def align_strictly(
    model: Model, recording: Recording, segments: Sequence[Segment], window: float
) -> Timing:
    """Return a time for every word, taking the transcript to be all that is said."""
    aligner = _Aligner(model, recording, segments)
    whole = [word for segment in segments for word in segment]
    targets = aligner.targets(whole, unspelled=ANYTHING)
    columns = targets.columns + aligner.gap
    scores = aligner.scores(columns, window)
    tokens, log_probs = forced_align(scores[None], torch.tensor([columns]), blank=BLANK)
    spans = merge_tokens(tokens[0], log_probs[0].exp(), blank=BLANK)
    places = zip(whole, targets.places, strict=True)
    return Timing([aligner.word(word, spans[place]) for word, place in places])
