"""What a search found."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from lattice._checks import require_known_format
from lattice.decode.vocabulary import Vocabulary

FORMAT_VERSION = 1
"""Of a pickled hypothesis. Every earlier version must stay readable."""

Timing = tuple[tuple[int, int], float]
"""A word's span and confidence."""


class Passage(NamedTuple):
    """A run of outputs. A stream's hypotheses share the earlier ones, so each costs the same."""

    spelled: str  # see `Vocabulary`
    text: str  # without the tidying of a whole text's ends
    output_labels: list[int]
    bonus: float  # all that they score besides their path
    modelled: float  # the language model's natural log in that
    timings: Callable[[], list[Timing]]  # Many callers want only the text, so these wait.


class Hypothesis:
    """A sequence of words, as a decoder returns it. Equal ones agree in every attribute.

    Attributes:
        text: what the model's tokenizer makes of `output_labels`. Where those are a graph's words
            or a lexicon's phones, it is the words with spaces between them.
        words: the text's, with their punctuation. A label that has no symbol is its number.
        output_labels: the graph's, one for each word. From a decoder of tokens, they are the tokens
            that spell the text, as `ctc_loss` takes them.
        score: that of the best path, with the language model's and all bonuses.
        acoustic_score: that of the path alone, with a graph's weights.
        lm_score: the natural log of the language model's probability, before `lm_weight`. It is 0
            where no model counts. Both are None in a hypothesis that was stored without them.
        spans: for each word, its first step and one more than its last.
        confidences: for each word, from 0 to 1.
        is_final: whether the path ends in a final state. If not, it is the best unfinished one.

    >>> from lattice.decode import ctc_decoder
    >>> ctc_decoder("-|ab")(torch.eye(4)[None, [2, 2, 1, 0, 3]].log())[0][0].spans
    [(0, 2), (4, 5)]
    """

    _FIELDS = ("text", "words", "output_labels", "score", "spans", "confidences", "is_final")

    score: float
    acoustic_score: float
    lm_score: float
    is_final: bool
    _passages: tuple[Passage, ...]
    _vocabulary: Vocabulary
    _blank: int | None  # if it comes from `ctc_decoder`

    @functools.cached_property
    def _timings(self) -> list[Timing]:
        """Phones that are no word yet have a timing too, which is dropped."""
        every = itertools.chain.from_iterable(each.timings() for each in self._passages)
        return list(itertools.islice(every, len(self.words)))

    @functools.cached_property
    def text(self) -> str:
        return self._vocabulary.joined([each.text for each in self._passages])

    @functools.cached_property
    def words(self) -> list[str]:
        return self._vocabulary.words_of("".join([each.spelled for each in self._passages]))

    @functools.cached_property
    def output_labels(self) -> list[int]:
        return list(itertools.chain.from_iterable(each.output_labels for each in self._passages))

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        return [span for span, _ in self._timings]

    @functools.cached_property
    def confidences(self) -> list[float]:
        return [confidence for _, confidence in self._timings]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Hypothesis):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in self._FIELDS)

    def __hash__(self) -> int:
        return hash((self.text, self.score))

    def __repr__(self) -> str:
        unfinished = "" if self.is_final else ", is_final=False"
        return f"Hypothesis({self.text!r}, score={self.score:.6g}{unfinished})"

    def __getstate__(self) -> dict[str, Any]:
        fields = {
            name: getattr(self, name) for name in (*self._FIELDS, "acoustic_score", "lm_score")
        }
        return {"version": FORMAT_VERSION, "blank": self._blank, **fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "hypothesis", FORMAT_VERSION)
        state = {"text": " ".join(state["words"]), "acoustic_score": None, "lm_score": None} | state
        vars(self).update({name: state[name] for name in state.keys() - {"version", "blank"}})
        self._blank = state["blank"]


def hypothesis(
    passages: tuple[Passage, ...], vocabulary: Vocabulary, score: float, is_final: bool
) -> Hypothesis:
    made, scoring = Hypothesis(), vocabulary.scoring
    made._passages, made._vocabulary, made.score, made.is_final = (
        passages,
        vocabulary,
        score,
        is_final,
    )
    made._blank = vocabulary.tokens.blank if vocabulary.tokens else None
    made.lm_score = sum([each.modelled for each in passages], scoring.start_weight)
    start = scoring.model_weight * scoring.start_weight
    made.acoustic_score = score - sum([each.bonus for each in passages], start)
    return made
