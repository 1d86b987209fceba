"""The one place that keeps three things apart, for every search over a model's tokens.

- The text is what the tokens spell. Nothing that scores it ever changes it.
- A word is what a language model or a lexicon sees of that: the key of the letters between spaces,
  without the punctuation around them.
- Hotwords read the text's letters by keys of their own, wherever the words end.
"""

import functools
import os
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lattice._checks import number, one_of
from lattice.decode.hotwords import HotwordCompiler
from lattice.decode.keys import CUT, alphabet, has_unspaced, is_mark, kind_of
from lattice.decode.language_model import LanguageModel, as_language_model, doubt_own_scores
from lattice.decode.scoring import (
    Weights,
    WordScorer,
    check_words,
    doubt_words,
    token_scoring,
    words_of,
)
from lattice.decode.spellings import (
    Spellings,
    alphabet_of_columns,
    by_letters,
    by_lexicon,
    spelled_as_written,
)
from lattice.decode.tokens import Tokens
from lattice.decode.tree import build_tree, code_points
from lattice.decode.vocabulary import Vocabulary
from lattice.errors import InputError
from lattice.graphs.io.textfiles import FilePath, numbered_fields, read_text
from lattice.graphs.language.lexicon import Lexicon
from lattice.graphs.language.lexicon_file import read_lexicon
from lattice.kernels.interface.search import LETTER, NONE, OTHER, PLAIN, SPACED, Array, Spelling

_WORD_SCORES = {"word": 1.5, "token": 0.75}
_CHINESE_LEADS = "\udce3", "\udce9"
"""The first bytes of Chinese and Japanese characters lie between these."""


class Text:
    """A model's tokens, and all that scores what they spell. The arguments are `ctc_decoder`'s.

    Attributes:
        outputs: for each column, the outputs of `vocabulary` that it may be, or only NONE. There
            are several where the text does not show whether a word ends.
        is_silent: for each column, whether it belongs to no word.
        arguments: those that make it again, for a pickle.
    """

    def __init__(
        self,
        tokens: Any,
        lm: LanguageModel | FilePath | None = None,
        *,
        lexicon: object = None,
        blank: int | None = None,
        word_delimiter: str | None = "|",
        lm_unit: str = "word",
        lm_weight: float = 0.5,
        word_score: float | None = None,
        unknown_score: float = -1.5,
        hotword_weight: float | None = None,
        spelling: dict[str, Any] | None = None,
    ) -> None:
        lm_unit = one_of(lm_unit, "lm_unit", tuple(_WORD_SCORES))
        word_score = _WORD_SCORES[lm_unit] * (lm is not None) if word_score is None else word_score
        weights = Weights(number(lm_weight, "lm_weight"), number(word_score, "word_score"), True)
        if (unknown_score := number(unknown_score, "unknown_score", finite=False)) == np.inf:
            raise InputError("unknown_score is inf, but must be a finite number or -inf")
        self.tokens = Tokens(tokens, blank, word_delimiter, spelling)
        self._doubts, self._delimiter = list(self.tokens.doubts), word_delimiter
        listed, lm = _read_lexicon(lexicon, self.tokens), as_language_model(lm)
        self._doubts += doubt_own_scores(lm)

        of_words = lm if lm_unit == "word" else None
        if weights.lm_weight == 0 and unknown_score > -np.inf:
            of_words = None
        found = self._spellings(listed, of_words)
        penalty = -np.inf if listed else 0.0 if of_words is None else unknown_score
        self._make_vocabulary(found, weights, of_words, lm if lm_unit == "token" else None, penalty)
        self.hotwords = HotwordCompiler(self.vocabulary, hotword_weight)
        self.arguments: dict[str, Any] = {
            "hotword_weight": self.hotwords.weight,
            "lm_weight": weights.lm_weight,
            "word_score": weights.word_score,
            "tokens": self.tokens.names,
            "spelling": self.tokens.spelling,
            "lm": lm,
            "lexicon": listed,
            "blank": self.tokens.blank,
            "word_delimiter": word_delimiter,
            "unknown_score": unknown_score,
            "lm_unit": lm_unit,
        }

    def refuse_doubts(self) -> None:
        """Raise if the arguments cannot be meant so. A stored decoder loads all the same."""
        for doubt in self._doubts:
            raise InputError(doubt)

    @functools.cached_property
    def output_table(self) -> Array:
        """`outputs` as [C, M] int32, padded with NONE."""
        width = max(map(len, self.outputs))
        return np.array([own + [NONE] * (width - len(own)) for own in self.outputs], np.int32)

    def _spellings(
        self, lexicon: Lexicon | list[str] | None, lm: LanguageModel | None
    ) -> Spellings:
        tokens, delimiter = self.tokens, self._delimiter
        if isinstance(lexicon, Lexicon) and not tokens.are_phones:
            lexicon = spelled_as_written(lexicon, delimiter) or lexicon
        self._is_text = not isinstance(lexicon, Lexicon)
        if isinstance(lexicon, Lexicon):
            found = by_lexicon(tokens, delimiter, lexicon)
        else:
            self._doubts += doubt_words(modelled := words_of(lm), tokens)
            words = lexicon or modelled
            is_apart = tokens.are_phones and not words
            texts = [" " * (is_apart and bool(text)) + text for text in tokens.texts]
            found = by_letters(tokens, texts, words, "lexicon" if lexicon else "lm")
        if lm is not None and lexicon is not None:
            check_words([each for word in found.words for each in word.split()], lm, "lexicon")
        is_meant = tokens.spelling or tokens.is_unspaced_script or lexicon or delimiter is None
        self._may_lack_marks = bool(is_meant)
        if not tokens.marks_words and not is_meant:
            self._doubts.append(
                f"word_delimiter is {delimiter!r}, which is not among the tokens, so all text "
                "would be one word: name the token between words, or pass None if there is none"
            )
        return found

    def _pieces(self, found: Spellings) -> list[list[str]]:
        """Return each column's text, in each of the ways in which words may end in it."""
        tokens, has_words = self.tokens, bool(found.words)
        if not self._is_text:
            is_free = self._delimiter not in tokens.names
            return [[t, CUT + t] if is_free and t.strip() else [t] for t in found.texts]
        if tokens.are_phones:
            return [[t, f" {t}"] if has_words and t else [t] for t in found.texts]
        is_cut = has_unspaced("".join(found.words)) if has_words else self._delimiter is None
        if not (is_cut if tokens.marks_words else self._may_lack_marks):
            return [[text] for text in found.texts]

        def may_begin(text: str, at: int) -> bool:
            letter = text[at]
            if is_mark(letter) or unicodedata.category(letter)[0] == "M" or text[:at].endswith(" "):
                return False
            is_lead = _CHINESE_LEADS[0] <= letter <= _CHINESE_LEADS[1]
            return is_lead or has_unspaced(letter) or not (at or tokens.marks_words)

        def ways(text: str) -> list[str]:
            places = [at for at in range(len(text)) if may_begin(text, at)]
            if not has_words:
                return [CUT * (0 in places) + text]
            inner = [text, *(text[:at] + CUT + text[at:] for at in places if at)]
            return inner + [CUT + each for each in inner if 0 in places]

        return list(map(ways, found.texts))

    def _make_vocabulary(
        self,
        found: Spellings,
        weights: Weights,
        of_words: LanguageModel | None,
        of_tokens: LanguageModel | None,
        penalty: float,
    ) -> None:
        tokens, ways = self.tokens, self._pieces(found)
        pieces = [piece for own in ways for piece in own if piece]
        columns = [at for at, own in enumerate(ways) for piece in own if piece]
        self.outputs: list[list[int]] = [[] if own[0] else [NONE] for own in ways]
        for output, column in enumerate(columns):
            self.outputs[column].append(output)
        self.is_silent = [not text.strip() for text in found.texts]

        scorer = WordScorer(of_words, weights._replace(word_score=0.0) if of_tokens else weights)
        scoring, guesses = scorer(found.words)
        if of_tokens:
            scoring = token_scoring(of_tokens, weights, tokens, columns, len(found.words))
        text = "".join(pieces) + " "
        is_unspaced = not (tokens.marks_words or tokens.are_phones)
        own_guesses = guesses.take(np.asarray(found.owners, np.int64)) + found.weights
        letters = {each for each in set(text) if kind_of(each, is_unspaced) == LETTER}

        def form(piece: str) -> int:
            is_simple = letters.issuperset(piece.removeprefix(" "))
            return (SPACED if piece[0] == " " else PLAIN) if is_simple else OTHER

        spelling = Spelling(
            has_letters=np.array([bool(piece.strip()) for piece in pieces], bool),
            form=np.array(list(map(form, pieces)), np.uint8),
            first=np.cumsum([0, *map(len, pieces), 1], dtype=np.int32),
            text=code_points(text),
            alphabet=alphabet(text, found.folds, is_unspaced)
            if self._is_text
            else alphabet_of_columns(len(ways)),
            tree=build_tree(found.spellings, found.owners, found.weights, own_guesses),
            has_quotes=found.has_quotes,
            letter_weight=float(penalty),
            unlisted_guess=float(guesses[-1]),
        )
        self.vocabulary = Vocabulary(
            words=found.words,
            scoring=scoring,
            guesses=guesses,
            score=scorer,
            spelling=spelling,
            labels=columns,
            tokens=tokens,
            pieces=pieces,
            is_text=self._is_text,
            is_unspaced=is_unspaced,
            spell=found.spell,
        )


def _read_lexicon(lexicon: object, tokens: Tokens) -> Lexicon | list[str] | None:
    if lexicon is None or isinstance(lexicon, Lexicon):
        return lexicon
    if isinstance(lexicon, Mapping):
        return Lexicon(lexicon)
    if isinstance(lexicon, (str, os.PathLike)):
        rows = [fields for _, fields in numbered_fields(read_text(lexicon))]
        if longer := [fields for fields in rows if len(fields) > 1]:
            names = set(tokens.names)
            others = [fields for fields in longer if names.isdisjoint(fields[1:])]
            if 2 * len(others) > len(longer):
                raise InputError(
                    f"{lexicon}: {' '.join(others[0])!r} is not a word and then its tokens. If "
                    "each line is an entry of several words, pass the lines as a list"
                )
            return read_lexicon(lexicon)
        lexicon = [word for (word,) in rows]
    words = [word for word in lexicon if word != ""] if isinstance(lexicon, Iterable) else []
    if not words or not all(isinstance(word, str) for word in words):
        raise InputError(
            f"lexicon is {lexicon!r:.60}, but must be a Lexicon, its file or dict, or some words"
        )
    return sorted({" ".join(word.split()) for word in words})
