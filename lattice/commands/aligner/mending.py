"""A second look, word by word, at segments that the audio matches only in part.

A segment is aligned whole or skipped. So a speaker's name at its start can get a spoken sentence
skipped, and a sentence that is missing from its middle can drag half of it onto other speech.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch

from lattice.align import TokenSpan

Spans = list[TokenSpan] | None
"""Those of one word, or None if it is not spoken."""
Align = Callable[[torch.Tensor, Sequence[list[int]]], list[Spans]]

_CLEAR = 0.5
"""The score from which a word counts as heard."""
_RUN, _PAUSE = 3, 1.0
"""Single words are found by chance. So many in a row are not, if no more seconds lie between."""
_LEAST_SHARE = 0.6
"""So many of a skipped segment's words must be heard in such runs."""


def mend(
    scores: torch.Tensor,
    segments: Sequence[Sequence[list[int]]],
    found: list[list[Spans]],
    align: Align,
    frame: float,
) -> None:
    """Improve what was `found` for each word of each segment. A `frame` lasts so many seconds.

    A flaw at a segment's edge takes frames from its neighbour, so such neighbours go together.
    """

    def heard(words: list[Spans]) -> int:
        return _words_in_runs(words, _PAUSE / frame)

    for is_sound, run in itertools.groupby(range(len(found)), lambda at: _is_sound(found[at])):
        group = list(run)
        if is_sound or not any(_is_doubtful(found[at]) for at in group):
            continue
        last = found[group[0] - 1][-1] if group[0] else None
        following = found[group[-1] + 1][0] if group[-1] + 1 < len(found) else None
        begin, end = last[-1].end if last else 0, following[0].start if following else None
        flat = iter(align(scores[begin:end], [word for at in group for word in segments[at]]))
        again = {at: [_shifted(next(flat), begin) for _ in segments[at]] for at in group}
        for at, words in again.items():
            if not any(found[at]) and heard(words) < _LEAST_SHARE * len(words):
                again[at] = found[at]
        gains = [heard(again[at]) - heard(found[at]) for at in group]
        if min(gains) >= 0 and max(gains) > 0:
            found[group[0] : group[-1] + 1] = again.values()


def _is_clear(spans: Spans) -> bool:
    return spans is not None and sum(span.score for span in spans) >= _CLEAR * len(spans)


def _is_doubtful(words: list[Spans]) -> bool:
    runs = itertools.groupby(words, _is_clear)
    return any(not is_clear and len(list(run)) >= _RUN for is_clear, run in runs)


def _is_sound(words: list[Spans]) -> bool:
    return _is_clear(words[0]) and _is_clear(words[-1]) and not _is_doubtful(words)


def _words_in_runs(words: list[Spans], longest_pause: float) -> int:
    runs, end = [0], 0
    for spans in words:
        if not spans or not _is_clear(spans):
            runs.append(0)
            continue
        if spans[0].start - end > longest_pause:
            runs.append(0)
        runs[-1], end = runs[-1] + 1, spans[-1].end
    return sum(run for run in runs if run >= _RUN)


def _shifted(spans: Spans, frames: int) -> Spans:
    return spans and [
        dataclasses.replace(each, start=each.start + frames, end=each.end + frames)
        for each in spans
    ]
