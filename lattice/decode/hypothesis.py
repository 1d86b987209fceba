"""What a search found."""

import functools
import itertools
from typing import Any, NamedTuple

from lattice._checks import require_known_format

FORMAT_VERSION = 1
"""Of a pickled hypothesis. Every earlier version must stay readable."""


class Passage(NamedTuple):
    """A run of words. A stream's hypotheses share the earlier ones, so each costs the same."""

    text: str
    words: list[str]
    output_labels: list[int]
    spans: list[tuple[int, int]]
    confidences: list[float]


class Hypothesis:
    """A sequence of words, as a decoder returns it. Equal ones agree in every attribute.

    Attributes:
        text: the words, with spaces between them.
        words: a list of strings. A graph's label that has no symbol is written as its number.
        output_labels: the graph's, one for each word. From `ctc_decoder`, they are the tokens that
            spell the words, as `ctc_loss` takes them.
        score: that of the best path, with the language model's and all bonuses.
        spans: for each word, its first step and one more than its last.
        confidences: for each word, from 0 to 1.
        is_final: whether the path ends in a final state. If not, it is the best unfinished one.

    >>> from lattice.decode import ctc_decoder
    >>> ctc_decoder("-|ab")(torch.eye(4)[None, [2, 2, 1, 0, 3]].log())[0][0].spans
    [(0, 2), (4, 5)]
    """

    _FIELDS = ("words", "output_labels", "score", "spans", "confidences", "is_final")

    score: float
    is_final: bool
    _passages: tuple[Passage, ...]
    _blank: int | None  # if it comes from `ctc_decoder`

    def _joined(self, name: str) -> list[Any]:
        return list(itertools.chain.from_iterable(getattr(each, name) for each in self._passages))

    @functools.cached_property
    def text(self) -> str:
        return " ".join([each.text for each in self._passages if each.words])

    @functools.cached_property
    def words(self) -> list[str]:
        return self._joined("words")

    @functools.cached_property
    def output_labels(self) -> list[int]:
        return self._joined("output_labels")

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        return self._joined("spans")

    @functools.cached_property
    def confidences(self) -> list[float]:
        return self._joined("confidences")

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
        fields = {name: getattr(self, name) for name in self._FIELDS}
        return {"version": FORMAT_VERSION, "blank": self._blank, **fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state, "hypothesis", FORMAT_VERSION)
        lists = {name: state[name] for name in Passage._fields[1:]}
        passage = Passage(text=" ".join(state["words"]), **lists)
        vars(self).update(vars(hypothesis((passage,), state["score"], state["is_final"], None)))
        self._blank = state["blank"]


def hypothesis(
    passages: tuple[Passage, ...], score: float, is_final: bool, blank: int | None
) -> Hypothesis:
    made = Hypothesis()
    made._passages, made.score, made.is_final, made._blank = passages, score, is_final, blank
    return made
