"""Decoding scores as they arrive."""

import math
from typing import NoReturn

import torch

from lattice._checks import whole
from lattice.decode.decoding import STREAM_NBEST, Decoding, Setup, in_blocks
from lattice.decode.hypothesis import Hypothesis, Passage, hypothesis
from lattice.decode.reading import Bookmark, Event, read
from lattice.errors import InputError
from lattice.kernels.interface.search import MEETING, NONE

_PASSAGE = 24
"""Events. When the best way has twice as many new ones, the earlier are not read again."""
_MOST_MERGED = 4096
"""Labels. Older passages are joined up to this size, so that there are few."""
_NOW = Event(NONE, NONE, NONE, NONE, 0, 0, 0, 0.0, 0, math.inf)
"""Stands for the sequence's end, so that the word that is being said is read too."""


class Stream:
    """One sequence, decoded in chunks of any size. `Decoder.stream` makes it.

    The result is that of decoding all the chunks at once. Each step costs the same however long the
    stream is. It belongs to one thread at a time, and does not pickle.

    >>> from lattice.decode import ctc_decoder
    >>> stream, scores = ctc_decoder("-|ab").stream(), torch.eye(4)[[2, 3, 1, 3]].log()
    >>> stream.feed(scores[:1]).text, stream.feed(scores[1:]).text, stream.finish()
    ('a', 'ab b', [Hypothesis('ab b', score=0)])
    """

    _decoding: Decoding
    _setup: Setup
    _passages: list[Passage]  # of the best way when it was last read
    _anchors: list[tuple[int, int, Bookmark]]  # after each: the next event's step and serial

    def feed(self, chunk: torch.Tensor) -> Hypothesis:
        """Take [T, C] more scores, and return the best hypothesis so far.

        Later chunks may change any of its words. Its score and confidences are provisional, and
        the score is `-inf` if no path survives. A refused chunk leaves the stream as it was.
        """
        if self._decoding.is_finished:
            raise InputError("this stream is finished: make another with decoder.stream()")
        scores = self._setup.read_scores(chunk, "chunk", "T, C")
        for _ in in_blocks(scores, "chunk["):  # Only to check them all first.
            pass
        for block in in_blocks(scores, "chunk["):
            self._decoding.advance(block)
        return self._best_so_far()

    def finish(self, nbest: int = 1) -> list[Hypothesis]:
        """End the sentence, and return up to `nbest` hypotheses, best first."""
        return self._decoding.hypotheses(whole(nbest, "nbest", least=1))

    def _best_so_far(self) -> Hypothesis:
        search, vocabulary = self._decoding.search, self._setup.vocabulary
        if (best := search.best) is None:
            return hypothesis((), -math.inf, False, vocabulary.blank)
        while self._anchors and not search.passes(*self._anchors[-1][:2]):
            del self._anchors[-1], self._passages[-1]
        *anchor, mark = self._anchors[-1] if self._anchors else (Bookmark(),)
        so_far = {name: best[name].item() for name in ("end", "sounded", "heard")}
        events = [*search.events_on(search.best_way(*anchor)).tolist(), _NOW._replace(**so_far)]
        cut = len(events) - _PASSAGE
        if cut >= _PASSAGE and (following := Event._make(events[cut])).output != MEETING:
            passage, mark = read(events[:cut], vocabulary, mark, is_whole=False)
            self._settle(passage, (following.step, following.serial, mark))
            del events[:cut]
        latest, _ = read(events, vocabulary, mark)
        return hypothesis((*self._passages, latest), float(best["score"]), False, vocabulary.blank)

    def _settle(self, passage: Passage, anchor: tuple[int, int, Bookmark]) -> None:
        self._passages.append(passage)
        self._anchors.append(anchor)
        # The last passage stays short, as it is the likeliest to be read again.
        if len(self._passages) > 2 and len(self._passages[-3].output_labels) < _MOST_MERGED:
            first, second = self._passages[-3:-1]
            self._passages[-3:-1] = [_joined(first, second)]
            del self._anchors[-3]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be pickled or copied, but its decoder and results can")


def open_stream(setup: Setup) -> Stream:
    stream = Stream()
    stream._setup, stream._decoding = setup, Decoding(setup, STREAM_NBEST)
    stream._passages, stream._anchors = [], []
    return stream


def _joined(first: Passage, second: Passage) -> Passage:
    return Passage(
        text=" ".join([each.text for each in (first, second) if each.words]),
        words=first.words + second.words,
        output_labels=first.output_labels + second.output_labels,
        spans=first.spans + second.spans,
        confidences=first.confidences + second.confidences,
    )
