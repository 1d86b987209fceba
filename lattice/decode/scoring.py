"""What each word or token scores, and the checks that a language model suits them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lattice.decode.keys import without_marks
from lattice.decode.language_model import LanguageModel, is_marker
from lattice.decode.tokens import Tokens
from lattice.errors import InputError, warn
from lattice.graphs.core.arcs import FloatArray, IntArray
from lattice.graphs.language.arpa_text import END
from lattice.kernels.interface.search import NONE, Automaton, Scoring

_NEVER = -98 * math.log(10)
"""Toolkits write a log10 probability of -99 for a word that cannot occur."""
_RARE = 0.05
"""This share of a model's words is rarer than a rare one."""
_NEMO_OFFSET = 100
"""NeMo's models of pieces call token n by the character with the code n + 100."""
_SPACES = "|", "\u2581", "<space>", "<SPACE>", "<sp>", "_"
"""What a model of letters may call the space."""
_NO_INTEGERS, _NO_FLOATS = np.zeros(0, np.int32), np.zeros(0)
_NO_MODEL = Automaton(
    _NO_INTEGERS, _NO_INTEGERS, _NO_FLOATS, _NO_INTEGERS, _NO_INTEGERS, _NO_FLOATS
)


class Weights(NamedTuple):
    """The options that weigh words."""

    lm_weight: float
    word_score: float
    unknown_is_rare: bool = False
    """Whether to scale `<unk>`, which stands for many words, to the probability of a rare one."""


class WordScorer:
    """Scores words as a language model and the weights say."""

    def __init__(self, lm: LanguageModel | None, weights: Weights) -> None:
        # With a weight of 0, an impossible word would score 0 * -inf.
        self._lm, self._weights = lm if weights.lm_weight else None, weights
        self._unknown_bonus = 0.0
        if lm is None:
            return
        unigrams, self._best = lm._unigrams(), lm._best
        if weights.unknown_is_rare and unigrams[lm._unknown] > -np.inf:
            possible = unigrams.clip(_NEVER)[unigrams >= min(_NEVER, unigrams.max())]
            rare = np.quantile(possible, _RARE)
            self._unknown_bonus = weights.lm_weight * (rare - unigrams[lm._unknown])
        # A word that is impossible alone may be possible after others, so its guess is finite.
        self._guesses = weights.lm_weight * np.nan_to_num(unigrams, neginf=_NEVER)

    def __call__(self, words: Sequence[str]) -> tuple[Scoring, FloatArray]:
        """Return the scoring of `words`, and [W + 1] guesses at their scores without a history."""
        numbers = np.full(len(words), -1) if self._lm is None else numbers_in(self._lm, words)
        return self.by_number(np.append(numbers, -1))

    def by_number(self, numbers: IntArray) -> tuple[Scoring, FloatArray]:
        """The same for the model's words of these `numbers`, where -1 is one that it lacks."""
        lm, weights = self._lm, self._weights
        bonus, none = (
            np.full(len(numbers), weights.word_score),
            np.full(len(numbers), NONE, np.int32),
        )
        scoring = Scoring(
            _NO_MODEL, none, bonus, bonus, _NO_INTEGERS, _NO_FLOATS, 0.0, NONE, 0, 0.0
        )
        if lm is None:
            return scoring, bonus
        bonus[numbers < 0] += self._unknown_bonus
        numbers = np.where(numbers < 0, lm._unknown, numbers)
        scoring = scoring._replace(
            model=lm._automaton,
            model_word=numbers.astype(np.int32),
            best=bonus + weights.lm_weight * self._best[numbers],
            model_weight=weights.lm_weight,
            end=int(lm._find([END])[0]),
            start=lm._start,
            start_weight=lm._start_weight,
        )
        return scoring, bonus + self._guesses[numbers]


def numbers_in(lm: LanguageModel, words: Sequence[str]) -> IntArray:
    """Return each word's number, or -1. If need be, it has another case, or no punctuation."""
    numbers = lm._find(words)
    for is_bare in False, True:
        for recase in str, str.lower, str.upper, str.capitalize:
            missing = np.flatnonzero(numbers < 0).tolist()
            forms = (without_marks(words[at])[1] if is_bare else words[at] for at in missing)
            numbers[missing] = lm._find(list(map(recase, forms)))
    return numbers


def check_words(words: Sequence[str], lm: LanguageModel, owner: str) -> None:
    """Refuse a model that is not meant for the `words` of `owner`, and warn if it lacks some."""
    missing = [words[at] for at in np.flatnonzero(numbers_in(lm, words) < 0).tolist()]
    if missing and len(missing) == len(words):
        raise InputError(f"lm has none of the words of {owner}, such as {missing[0]!r}")
    if missing:
        warn(
            f"lm lacks {len(missing)} words of {owner}, such as {missing[0]!r}: they count as <unk>"
        )


def words_of(lm: LanguageModel | None) -> list[str]:
    return [] if lm is None else [word for word in lm.words if not is_marker(word)]


def token_scoring(
    lm: LanguageModel, weights: Weights, tokens: Tokens, columns: list[int], words: int
) -> Scoring:
    """Return the scoring of outputs with these `columns` by a model of tokens, and of no `words`.

    The model skips the spaces and punctuation that it lacks.
    """
    numbers, scorer = _token_numbers(lm, tokens), WordScorer(lm, weights)
    has_letters = [bool(without_marks(text.strip())[1]) for text in tokens.texts]
    is_scored = ((numbers >= 0) | has_letters)[columns]
    scoring, _ = scorer.by_number(numbers[columns])
    return scoring._replace(
        model_word=np.full(words + 1, NONE, np.int32),
        bonus=np.zeros(words + 1),
        best=np.zeros(words + 1),
        model_output=np.where(is_scored, scoring.model_word, np.int32(NONE)),
        output_bonus=np.where(is_scored, scoring.bonus, 0.0),
    )


def _token_numbers(lm: LanguageModel, tokens: Tokens) -> IntArray:
    """Return each token's number in the model, or -1: by its name, or else by NeMo's coding."""
    words, size = words_of(lm), len(tokens.names)
    named = lm._find(tokens.names)
    for recase in str.lower, str.upper:
        named = np.where(named < 0, lm._find(list(map(recase, tokens.names))), named)
    space = next((each for each in lm._find(_SPACES).tolist() if each >= 0), -1)
    named[(named < 0) & [text == " " for text in tokens.texts]] = space
    coded = lm._find([chr(at + _NEMO_OFFSET) for at in range(size)])
    spells = np.array(list(map(bool, tokens.texts)))
    fits = [len(np.unique(each[(each >= 0) & spells])) for each in (named, coded)]
    if _is_coded(words, size) and fits[1] > fits[0]:
        return coded
    longer = [word for word in words if len(word) > 1]
    if not fits[0] or len(longer) - fits[0] > len(words) / 2 + (len(words) < 3):
        raise InputError(
            f"lm_unit is 'token', but lm's words are not the tokens: it has {max(words, key=len)!r}"
        )
    return named


def _is_coded(words: list[str], size: int) -> bool:
    return all(len(word) == 1 and 0 <= ord(word) - _NEMO_OFFSET < size for word in words)


def doubt_words(words: list[str], tokens: Tokens) -> Iterator[str]:
    """`words` are a language model's. Those of a model of letters or pieces are mostly tokens."""
    texts = dict(zip(map(str.lower, tokens.names), tokens.texts, strict=True))
    shared = [word for word in words if word.lower() in texts]
    is_marked = any(texts[word.lower()].strip().lower() != word.lower() for word in shared)
    is_alphabet = sum(word.isascii() and len(word) == 1 for word in shared) >= 20
    is_like = len(shared) > 0.9 * len(words) and (is_marked or (is_alphabet and len(shared) < 100))
    if is_like or (len(words) > 26 and _is_coded(words, len(tokens.names))):
        yield f"lm is a model of tokens, such as {max(words)!r}: pass lm_unit='token'"
