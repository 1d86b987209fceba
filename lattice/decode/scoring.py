"""What each word scores, and the checks that a language model suits the words."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lattice.decode.language_model import LanguageModel
from lattice.errors import InputError, warn
from lattice.graphs.core.arcs import FloatArray
from lattice.graphs.language.arpa_text import END
from lattice.kernels.interface.search import Automaton, Scoring

_NEVER = -98 * math.log(10)
"""Toolkits write a log10 probability of -99 for a word that cannot occur."""
_RARE = 0.05
"""This share of a model's words is rarer than a rare one."""


class Weights(NamedTuple):
    """The options that weigh words."""

    lm_weight: float
    word_score: float
    unknown_is_rare: bool = False
    """Whether to scale `<unk>`, which stands for many words, to the probability of a rare one."""


def automaton(
    arcs: Sequence[Sequence[tuple[int, float, int]]], back_offs: Sequence[tuple[int, float]]
) -> Automaton:
    """Each state has its `arcs`, as word, weight and destination, and a way to back off."""
    rows = np.array([arc for own in arcs for arc in sorted(own)], np.float64).reshape(-1, 3)
    (word, weight, dst), (shorter, back_off) = rows.T, np.array(back_offs, np.float64).T
    return Automaton(
        first=np.cumsum([0, *map(len, arcs)], dtype=np.int32),
        word=word.astype(np.int32),
        weight=weight.copy(),
        dst=dst.astype(np.int32),
        shorter=shorter.astype(np.int32),
        back_off=back_off.copy(),
    )


INDIFFERENT = automaton([[]], [(0, 0.0)])
"""Gives every word the weight 0."""


class WordScorer:
    """Scores words as a language model and the weights say."""

    def __init__(self, lm: LanguageModel | None, weights: Weights) -> None:
        self._lm, self._weights, self._unknown_bonus = lm, weights, 0.0
        if lm is None:
            return
        unigrams = lm._unigrams()
        if weights.unknown_is_rare and unigrams[lm._unknown] > -np.inf:
            possible = unigrams.clip(_NEVER)[unigrams >= min(_NEVER, unigrams.max())]
            rare = np.quantile(possible, _RARE)
            self._unknown_bonus = weights.lm_weight * (rare - unigrams[lm._unknown])
        # A word that is impossible alone may be possible after others, so its guess is finite.
        self._guesses = weights.lm_weight * np.nan_to_num(unigrams, neginf=_NEVER)

    def __call__(self, words: Sequence[str]) -> tuple[Scoring, FloatArray]:
        """Return the scoring of `words`, and [W + 1] guesses at their scores without a history."""
        lm, weights = self._lm, self._weights
        bonus = np.full(len(words) + 1, weights.word_score)
        if lm is None or weights.lm_weight == 0:  # Else an impossible word would score 0 * -inf.
            return Scoring(
                INDIFFERENT, np.zeros(len(bonus), np.int32), bonus, 0.0, 0, 0, 0.0
            ), bonus
        numbers = np.append(lm._find(words), -1)
        bonus[numbers < 0] += self._unknown_bonus
        numbers[numbers < 0] = lm._unknown
        scoring = Scoring(
            model=lm._automaton,
            model_word=numbers.astype(np.int32),
            bonus=bonus,
            model_weight=weights.lm_weight,
            end=int(lm._find([END])[0]),
            start=lm._start,
            start_score=weights.lm_weight * lm._start_weight,
        )
        return scoring, bonus + self._guesses[numbers]


def check_words(words: Sequence[str], lm: LanguageModel, owner: str) -> None:
    """Refuse a model that is not meant for the `words` of `owner`, and warn if it lacks some."""
    missing = [word for word, number in zip(words, lm._find(words), strict=True) if number < 0]
    if not missing:
        return
    refuse_other_case(
        len(words) - len(missing),
        missing,
        lambda word: word in lm,
        f"the words of {owner} are in one letter case, as in {{}}, and lm's are in the other",
    )
    if len(missing) == len(words):
        raise InputError(f"lm has none of the words of {owner}, such as {missing[0]!r}")
    warn(f"lm lacks {len(missing)} words of {owner}, such as {missing[0]!r}: they count as <unk>")


def refuse_other_case(
    fitting: int, others: Sequence[str], fits: Callable[[str], bool], message: str
) -> None:
    """Refuse words of which more fit only in another case than the number `fitting` as they are."""
    sample = others[:: len(others) // 200 + 1]
    recased = [word for word in sample if fits(word.lower()) or fits(word.upper())]
    if len(recased) * len(others) > fitting * len(sample):
        raise InputError(f"{message.replace('{}', repr(recased[0]))}: convert one of them")
