"""The text's scores for a search that is not the library's own, and adds one token at a time."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from lattice.decode.decoding import Decoding
from lattice.decode.hotword_lists import GivenHotwords
from lattice.decode.hypothesis import Hypothesis
from lattice.decode.keys import is_mark
from lattice.decode.search_graph import collapsing, in_a_row
from lattice.decode.text import Text
from lattice.engine.backends import searcher
from lattice.graphs.core.arcs import FloatArray
from lattice.kernels.interface.search import NONE, Array, first_candidates

_READINGS = 8
"""Where words may end unseen, a text keeps so many ways to cut it."""
_NO_GRAPH = collapsing([[NONE]], 0, [True])


class TokenScorer:
    """Scores sequences of tokens as `ctc_decoder` does. A state depends on its tokens alone.

    States are an array with the sequences on axis 0, which the caller may index and concatenate.

    Attributes:
        is_indifferent: whether every bonus is 0.
    """

    def __init__(self, text: Text, hotwords: GivenHotwords = ()) -> None:
        self._text, self._setup = text, text.hotwords(hotwords)
        self._problem = self._setup.problem(_NO_GRAPH, math.inf, 1)
        vocabulary, scoring = self._setup.vocabulary, self._problem.scoring
        self.is_indifferent = self._setup is text.hotwords.plain and not (
            vocabulary.words
            or scoring.model_weight
            or scoring.bonus.any()
            or scoring.output_bonus.any()
        )

    def start(self, count: int) -> Array:
        """Return the states of `count` empty sequences."""
        width = _READINGS if self._setup.vocabulary.words else 1
        states = first_candidates(self._problem, count * width).reshape(count, width)
        states["score"][:, 1:] = -np.inf
        return states

    def extend(self, states: Array, tokens: ArrayLike) -> tuple[FloatArray, FloatArray, Array]:
        """Return what each of [N] `tokens` adds to its score, the hope after it, and its state.

        Hope is no part of the score. It is how far behind the beam an unfinished hotword may lie.
        """
        outputs = self._text.output_table[np.asarray(tokens, np.int64)]
        after = searcher().extend(self._problem, states, outputs)
        if (is_mute := outputs[:, 0] == NONE).any():
            after[is_mute] = states[is_mute]
        scores = after["score"]
        hope = _gained(scores[:, 0], (scores + after["hope"]).max(1))
        return _gained(states["score"][:, 0], scores[:, 0]), hope.clip(0), after

    def end(self, states: Array) -> FloatArray:
        """Return what ending adds to each score: its last word's, and the language model's end."""
        after = searcher().extend(self._problem, states, np.full((len(states), 1), NONE, np.int32))
        return _gained(states["score"][:, 0], after["score"][:, 0])

    def hypothesis(
        self,
        labels: Sequence[int],
        starts: Sequence[int],
        ends: Sequence[int],
        probabilities: Sequence[float],
        acoustic_score: float,
        is_final: bool = True,
        extra: float = 0.0,
    ) -> Hypothesis:
        """Return the hypothesis of some tokens, given each one's span of frames and probability.

        Its score is `acoustic_score`, the text's and `extra`. The end counts if it `is_final`.
        """
        text = self._text
        graph = in_a_row([text.outputs[at] for at in labels], [text.is_silent[at] for at in labels])
        problem = self._problem._replace(graph=graph, max_active=4 * _READINGS)
        decoding = Decoding(problem, self._setup.vocabulary, 1)
        decoding.advance(np.zeros((len(labels), 2)))
        found = decoding.hypotheses(1) if is_final else []
        made = found[0] if found else decoding.so_far()
        made.confidences = [math.fsum(probabilities[a:b]) / (b - a) for a, b in made.spans]
        # A full stop is not spoken, and a model may write it only after the pause that follows.
        is_spoken = [not all(map(is_mark, text.tokens.texts[at].strip())) for at in labels]
        spoken = [[at for at in range(a, b) if is_spoken[at]] or [a] for a, b in made.spans]
        made.spans = [(int(starts[each[0]]), int(ends[each[-1]])) for each in spoken]
        made.score += float(acoustic_score + extra)
        made.acoustic_score, made._blank = float(acoustic_score), None
        return made


def _gained(before: FloatArray, after: FloatArray) -> FloatArray:
    """What is impossible stays so."""
    return after - np.where(before > -np.inf, before, 0.0)
