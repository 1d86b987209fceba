"""Decoding scores as they arrive."""

import math
from typing import NoReturn

import torch

from lattice._checks import whole
from lattice.decode.decoding import STREAM_NBEST, Decoding, in_blocks, read_scores
from lattice.decode.hypothesis import Hypothesis, Passage, hypothesis
from lattice.decode.reading import Bookmark, Event, passage, read
from lattice.decode.vocabulary import Vocabulary
from lattice.errors import InputError
from lattice.graphs.core.arcs import FloatArray
from lattice.kernels.interface.search import MEETING, Problem

_PASSAGE = 24
"""Events. When the best way has twice as many new ones, the earlier are not read again."""
_MOST_MERGED = 4096
"""Labels. Older passages are joined up to this size, so that there are few."""
_MOST_KEPT = 1 << 21
"""A stream that could lose every whole way keeps up to so many scores, to search them again."""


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
    _kept: list[FloatArray] | None  # all blocks so far, if they are kept
    _kept_size: int
    _passages: list[Passage]  # of the best way when it was last read
    _anchors: list[tuple[int, int, Bookmark]]  # after each: the next event's step and serial

    def feed(self, chunk: torch.Tensor) -> Hypothesis:
        """Take [T, C] more scores, and return the best hypothesis so far.

        Later chunks may change any of its words. Its score and confidences are provisional, and
        the score is `-inf` if no path survives. A refused chunk leaves the stream as it was.
        """
        if self._decoding.is_finished:
            raise InputError("this stream is finished: make another with decoder.stream()")
        width, tokens = (
            len(self._decoding.problem.graph.is_silence),
            self._decoding.vocabulary.tokens,
        )
        scores = read_scores(chunk, "chunk", "T, C", width, tokens)
        for _ in in_blocks(scores, "chunk["):  # Only to check them all first.
            pass
        for block in in_blocks(scores, "chunk["):
            self._decoding.advance(block)
            self._kept_size += block.size
            if self._kept is not None and self._kept_size <= _MOST_KEPT:
                self._kept.append(block.copy())
            else:
                self._kept = None
        return self._best_so_far()

    def finish(self, nbest: int = 1) -> list[Hypothesis]:
        """End the sentence, and return up to `nbest` hypotheses, best first."""
        nbest, kept, self._kept = whole(nbest, "nbest", least=1), self._kept, None
        if kept is not None:
            self._decoding.finish(kept.copy)
        return self._decoding.hypotheses(nbest)

    def _best_so_far(self) -> Hypothesis:
        search, vocabulary = self._decoding.search, self._decoding.vocabulary
        if (best := search.best) is None:
            return self._decoding.so_far()
        while self._anchors and not search.passes(*self._anchors[-1][:2]):
            del self._anchors[-1], self._passages[-1]
        *anchor, mark = self._anchors[-1] if self._anchors else (Bookmark(),)
        events = self._decoding.events_so_far(*anchor)
        cut = len(events) - _PASSAGE
        if cut >= _PASSAGE and _may_begin(following := Event._make(events[cut].item()), vocabulary):
            timings, mark = read(events[:cut].tolist(), vocabulary, mark, is_whole=False)
            settled = passage(events[:cut], vocabulary, timings.copy)
            self._settle(settled, (following.step, following.serial, mark))
            events = events[cut:]
        latest = passage(events, vocabulary, lambda: read(events.tolist(), vocabulary, mark)[0])
        return hypothesis((*self._passages, latest), vocabulary, float(best["score"]), False)

    def _settle(self, settled: Passage, anchor: tuple[int, int, Bookmark]) -> None:
        self._passages.append(settled)
        self._anchors.append(anchor)
        # The last passage stays short, as it is the likeliest to be read again.
        if len(self._passages) > 2 and len(self._passages[-3].output_labels) < _MOST_MERGED:
            first, second = self._passages[-3:-1]
            self._passages[-3:-1] = [_joined(first, second, self._decoding.vocabulary)]
            del self._anchors[-3]

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be pickled or copied, but its decoder and results can")


def open_stream(problem: Problem, vocabulary: Vocabulary) -> Stream:
    stream = Stream()
    stream._decoding = Decoding(problem, vocabulary, STREAM_NBEST)
    stream._passages, stream._anchors, stream._kept_size = [], [], 0
    stream._kept = [] if problem.spelling.letter_weight == -math.inf else None
    return stream


def _may_begin(event: Event, vocabulary: Vocabulary) -> bool:
    """A passage begins with an output, and not with a byte that continues a character."""
    piece = vocabulary.pieces[event.output] if vocabulary.is_text and event.output >= 0 else ""
    return event.output != MEETING and not "\udc80" <= piece[:1] < "\udcc0"


def _joined(first: Passage, second: Passage, vocabulary: Vocabulary) -> Passage:
    return Passage(
        spelled=first.spelled + second.spelled,
        text=vocabulary.text_of(first.spelled + second.spelled),
        output_labels=first.output_labels + second.output_labels,
        bonus=first.bonus + second.bonus,
        modelled=first.modelled + second.modelled,
        timings=(first.timings() + second.timings()).copy,
    )
