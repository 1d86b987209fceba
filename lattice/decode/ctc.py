"""The decoder of a CTC model, set up from its tokens."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from lattice._checks import number
from lattice.decode.decoder import Decoder, read_weights
from lattice.decode.language_model import LanguageModel, as_language_model
from lattice.decode.scoring import WordScorer, check_words
from lattice.decode.search_graph import collapsing
from lattice.decode.spellings import Spellings, by_letters, by_lexicon, words_of
from lattice.decode.tokens import (
    UNSPACED,
    Pieces,
    doubt_blank,
    doubt_words,
    is_unspaced_script,
    read_tokens,
)
from lattice.decode.tree import build_tree, code_points
from lattice.decode.vocabulary import Vocabulary
from lattice.errors import InputError
from lattice.graphs.io.textfiles import FilePath
from lattice.graphs.language.lexicon import Lexicon
from lattice.graphs.language.lexicon_file import read_lexicon
from lattice.kernels.interface.search import NONE, Spelling

_WORD_SCORE = 1.5


def ctc_decoder(
    tokens: Iterable[str] | Mapping[str, int],
    lm: LanguageModel | FilePath | None = None,
    *,
    lexicon: Lexicon | FilePath | Mapping[str, Any] | Iterable[str] | None = None,
    blank: int = 0,
    word_delimiter: str | None = "|",
    lm_weight: float = 0.5,
    word_score: float | None = None,
    unknown_score: float = -1.5,
    beam: float = 8.0,
    max_active: int | None = 100,
    hotword_weight: float | None = None,
) -> Decoder:
    """Return a `Decoder` of a CTC model's log-probabilities. Its other options are as there.

    Args:
        tokens: each column's, or a dict from tokens to columns. They are letters, or word pieces
            that are marked as in `▁play ing` or `play ##ing`. Those such as `<pad>` spell nothing.
        lm: a `LanguageModel` of words, or an ARPA file's path.
        lexicon: the only words that may be found, besides hotwords: a list of them, or a `Lexicon`
            whose phones are tokens, or a file or dict of such spellings. Without it,
            any spelling is a word.
        blank: the blank's column. It may count from the end, or be `len(tokens)`.
        word_delimiter: the token between words; a space is one too. In a script without spaces,
            such as Chinese, words also end wherever `lm` or `lexicon` finds best. With `None` and
            neither of those, each such token is a word. If no token marks a word's beginning,
            `None` treats every script so.
        word_score: by default 1.5 with `lm`, whose cost it offsets, and 0 without.
        unknown_score: a word that `lm` lacks scores as a rare word would, and this for each of its
            letters, unless it is a hotword or in `lexicon`. `-math.inf` forbids such words.

    >>> scores = torch.tensor([[[0.1, 0, 0.9, 0], [0.6, 0, 0, 0.4]]]).log()
    >>> decoder = ctc_decoder(["<pad>", "|", "a", "b"])
    >>> decoder(scores)[0][0].text, decoder(scores, hotwords=["ab"])[0][0].text
    ('a', 'ab')
    """
    decoder = Decoder.__new__(Decoder)
    doubts = set_up_for_ctc(
        decoder,
        tokens=tokens,
        lm=lm,
        lexicon=lexicon,
        blank=blank,
        word_delimiter=word_delimiter,
        lm_weight=lm_weight,
        word_score=_WORD_SCORE * (lm is not None) if word_score is None else word_score,
        unknown_score=unknown_score,
        beam=beam,
        max_active=max_active,
        hotword_weight=hotword_weight,
    )
    if doubts:
        raise InputError(doubts[0])
    return decoder


def set_up_for_ctc(decoder: Decoder, **given: Any) -> list[str]:
    """Its graph writes tokens, and a tree of spellings makes words of them as they come.

    Returns why the arguments cannot be meant so. A stored decoder loads all the same.
    """
    decoder._set_limits(given["beam"], given["max_active"], given["hotword_weight"])
    unknown_score = number(given["unknown_score"], "unknown_score", finite=False)
    if unknown_score == np.inf:
        raise InputError("unknown_score is inf, but must be a finite number or -inf")
    weights = read_weights(given["lm_weight"], given["word_score"])
    tokens, blank = read_tokens(given["tokens"], given["blank"])
    if not isinstance(delimiter := given["word_delimiter"], str | None):
        raise InputError(f"word_delimiter is {delimiter!r}, but must be a token or None")
    lexicon, lm = _read_lexicon(given["lexicon"]), as_language_model(given["lm"])

    doubts = [*doubt_blank(tokens, blank)]
    if isinstance(lexicon, Lexicon):
        found = by_lexicon(tokens, blank, delimiter, lexicon)
    else:
        pieces = Pieces.of(tokens, blank, delimiter)
        doubts += doubt_words(words_of(lm), tokens, delimiter)
        found = by_letters(pieces, lexicon or words_of(lm), "lexicon" if lexicon else "lm")
    if lm is not None and lexicon is not None:
        check_words(found.words, lm, "lexicon")
    is_unspaced = not found.is_marked and (delimiter is None or lexicon is not None)
    if not found.is_marked and not is_unspaced:
        doubts.append(
            f"word_delimiter is {delimiter!r}, which is not among the tokens, so all text would be "
            "one word: name the token between words, or pass None if there is none"
        )
    weights = weights._replace(unknown_is_rare=True)
    penalty = -np.inf if lexicon else 0.0 if lm is None else unknown_score
    # Which tokens may begin a word though nothing marks it, and what that makes of a text.
    if is_unspaced:
        is_free, word = [True] * len(tokens), r"\S"
    elif found.words or delimiter is None:
        is_free = list(map(is_unspaced_script, found.pieces.texts))
        word = rf"[{UNSPACED}]|[^\s{UNSPACED}]+"
    else:
        is_free, word = [False] * len(tokens), r"\S+"
    scorer = WordScorer(lm, weights)
    vocabulary = _vocabulary(found, scorer, blank, penalty, re.compile(word).findall)
    silence = [at for at, text in enumerate(found.pieces.texts) if not text]
    graph = collapsing(_outputs(found, is_free), blank, silence)
    decoder._set_words(graph, vocabulary, weights)
    decoder._arguments |= {"tokens": tokens, "lm": lm, "lexicon": lexicon, "blank": blank}
    decoder._arguments |= {"word_delimiter": delimiter, "unknown_score": unknown_score}
    return doubts


_CTCDecoder = Decoder  # The name that format 1 has for what `ctc_decoder` returns.
torch.serialization.add_safe_globals([(Decoder, f"{__name__}._CTCDecoder")])


def _read_lexicon(lexicon: object) -> Lexicon | list[str] | None:
    if lexicon is None or isinstance(lexicon, Lexicon):
        return lexicon
    if isinstance(lexicon, (str, os.PathLike)):
        return read_lexicon(lexicon)
    if isinstance(lexicon, Mapping):
        return Lexicon(lexicon)
    words = list(lexicon) if isinstance(lexicon, Iterable) else []
    if not words or not all(isinstance(word, str) for word in words):
        raise InputError(
            f"lexicon is {lexicon!r:.60}, but must be a Lexicon, its file or dict, or some words"
        )
    return sorted(set(words))


def _outputs(found: Spellings, is_free: list[bool]) -> list[list[int]]:
    """Return what each column may write: output c is its token, and C + c that after a word."""
    size = len(found.letters)

    def choices(at: int) -> list[int]:
        if found.pieces.ends_word[at]:
            return [size + at]
        if found.letters[at] and is_free[at]:
            return [at, size + at] if found.words else [size + at]
        return [at if found.letters[at] else NONE]

    return list(map(choices, range(size)))


def _vocabulary(
    found: Spellings,
    scorer: WordScorer,
    blank: int,
    penalty: float,
    cut: Callable[[str], list[str]],
) -> Vocabulary:
    scoring, guesses = scorer(found.words)
    size, letters = len(found.letters), found.letters * 2
    tree = build_tree(
        found.spellings,
        found.owners,
        found.weights,
        guesses.take(np.asarray(found.owners, np.int64)) + found.weights,
    )
    spelling = Spelling(
        ends_word=np.arange(2 * size) >= size,
        first=np.cumsum([0, *map(len, letters)], dtype=np.int32),
        letters=code_points("".join(letters)),
        tree=tree,
        letter_weight=penalty,
        unlisted_guess=float(guesses[-1]),
    )
    return Vocabulary(
        words=found.words,
        scoring=scoring,
        guesses=guesses,
        score=scorer,
        spelling=spelling,
        labels=[*range(size)] * 2,
        pieces=found.pieces.texts * 2,
        spell=found.spell,
        cut=cut,
        blank=blank,
    )
