"""Words and phrases that earn a bonus, as the search takes them."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lattice._checks import number
from lattice.decode.hotword_lists import GivenHotwords, bonuses_of
from lattice.decode.keys import CUT, alphabet, has_one_case, has_unspaced, is_mark, key, kind_of
from lattice.decode.tokens import Speller
from lattice.decode.tree import BARE, build_tree, code_points
from lattice.decode.vocabulary import Vocabulary
from lattice.engine.backends import searcher
from lattice.errors import warn
from lattice.kernels.interface.search import (
    BOUNDARY,
    LETTER,
    NONE,
    PHRASE,
    UNSPACED,
    Alphabet,
    Array,
    Hotwords,
    Phrases,
    Problem,
    SearchGraph,
)

MOST_HOPE = 12.0
"""However large its bonus, a hotword gets no further behind the beam than this."""
_HOPE_FOR_EACH_LETTER = 1.0
"""About the most that a letter adds to a score with its hope."""
_AROUND = ',;:!?"\u201c\u201d\xab\xbb()\u3002\uff0c\u3001 '
"""Punctuation that is no part of a hotword that it surrounds."""
_JOINTS = re.compile(r"[-\u2010-\u2015'.,:;!?/_\xb7\u3001\u30fb\uff0c]")
"""Punctuation that is not spoken, so that a hotword does without it if the tokens lack it."""


class Setup(NamedTuple):
    """All that a search needs, but for its graph, its limits and the scores."""

    vocabulary: Vocabulary
    hotwords: Hotwords

    def problem(self, graph: SearchGraph, beam: float, max_active: int) -> Problem:
        parts = graph, self.vocabulary.spelling, self.vocabulary.scoring, self.hotwords
        return Problem(*parts, *self.vocabulary.gains, beam, np.inf, 0.0, max_active)


class HotwordCompiler:
    """Adds hotwords to a vocabulary, and remembers the latest. `weight` is `hotword_weight`.

    A search may lower `most_hope` and `most_bonus` before its first call.
    """

    def __init__(self, vocabulary: Vocabulary, weight: float | None) -> None:
        self.weight = None if weight is None else number(weight, "hotword_weight")
        self._vocabulary, self.most_hope, self.most_bonus = vocabulary, MOST_HOPE, np.inf
        self._none = Hotwords(
            phrases=Phrases(np.zeros(2, PHRASE), np.zeros(1, np.int32)),
            gain=0.0,
            letter_gain=0.0,
            reads_text=vocabulary.is_text,
            alphabet=vocabulary.spelling.alphabet,
            tree=BARE,
            hope=np.zeros(len(BARE.letter)),
            model_word=np.zeros(0, np.int32),
            bonus=np.zeros(0),
        )
        self.plain = Setup(vocabulary, self._none)
        self._latest: tuple[dict[str, float], Setup] = {}, self.plain
        self._by_case: dict[bool, tuple[Speller, Alphabet]] = {}

    def __call__(self, given: GivenHotwords) -> Setup:
        """Leave out those that the search could never find, with a warning."""
        if (isinstance(given, tuple) and not given) or not (
            bonuses := bonuses_of(given, self.weight)
        ):
            return self.plain
        latest, setup = self._latest
        if bonuses != latest:
            refused: list[str] = []
            read = self._of_letters if self._vocabulary.is_text else self._of_words
            vocabulary, hotwords = read(bonuses, refused)
            if refused:
                cause = "the tokens cannot spell" if vocabulary.pieces else "the graph cannot write"
                warn(f"{cause} the hotword {refused[0]!r}; left out: {len(refused)}")
            self._latest = bonuses, (setup := Setup(vocabulary, hotwords))
        return setup

    def _of_letters(
        self, bonuses: dict[str, float], refused: list[str]
    ) -> tuple[Vocabulary, Hotwords]:
        vocabulary = self._vocabulary
        assert vocabulary.tokens is not None
        folds = vocabulary.tokens.has_one_case or has_one_case(bonuses)
        if folds not in self._by_case:
            pieces = [each.replace(CUT, "") for each in vocabulary.pieces]
            letters = alphabet("".join(vocabulary.pieces) + " ", folds, vocabulary.is_unspaced)
            self._by_case[folds] = Speller(pieces, folds), letters
        speller, letters = self._by_case[folds]
        # Most hotwords are plain, and are made patterns all at once.
        lines = key("\n".join(map(str.strip, bonuses)), folds)
        spaced = f" {lines} ".replace("'", " ' ").replace("\n", " \n ")
        patterns = (re.sub("  +", " ", spaced) if "  " in spaced else spaced).split("\n")
        if vocabulary.is_unspaced or not speller.are_plain(lines):
            patterns = [
                pattern
                if not vocabulary.is_unspaced and speller.are_plain(own)
                else self._pattern(own, speller)
                for own, pattern in zip(lines.split("\n"), patterns, strict=True)
            ]
        phrases = dict(zip(patterns, bonuses.values(), strict=True))
        if phrases.pop("", None) is not None:
            left_out = (text for text, own in zip(bonuses, patterns, strict=True) if not own)
            refused += filter(str.strip, left_out)
        for pattern in [] if folds else list(filter(str.islower, phrases)):
            for capitalised in pattern.title(), pattern[:2].title() + pattern[2:]:
                phrases.setdefault(capitalised, phrases[pattern])
        listed = sorted(phrases)
        symbols = code_points("".join(listed))
        hotwords = self._with(symbols, listed, list(map(phrases.__getitem__, listed)), BOUNDARY)
        hotwords = hotwords._replace(alphabet=letters)
        if vocabulary.spelling.letter_weight > -np.inf:
            return vocabulary, hotwords
        words = {each.strip(_AROUND) for text in bonuses.keys() - refused for each in text.split()}
        ways = {word: vocabulary.spell(word) for word in sorted(words - vocabulary.listed)}
        size = len(vocabulary.words)
        spellings = {size + at: own for at, own in enumerate(ways.values())}
        return vocabulary, self._with_tree(hotwords, spellings, {}, list(ways))

    def _pattern(self, text: str, speller: Speller) -> str:
        """Return the symbols that the search reads where the text has this key, or ""."""
        own = " ".join(text.split()).strip(_AROUND).rstrip(".")
        own = _JOINTS.sub(lambda mark: mark[0] if speller.has_letters(mark[0]) else " ", own)
        spaced = "".join(" " if is_mark(at) and speller.has_letters(at) else at for at in own)
        is_spelled = speller.has_letters if self._vocabulary.is_unspaced else speller.can_spell
        if not all(map(is_spelled, own.split())) and not all(map(is_spelled, spaced.split())):
            return ""
        symbols, before = [], UNSPACED
        for word in own.split():
            for place, letter in enumerate(word):
                kind = kind_of(letter, self._vocabulary.is_unspaced)
                is_inner = kind == before and (kind == UNSPACED or (kind == LETTER and place > 0))
                symbols.append(letter if is_inner else f" {letter}")
                before = kind
        is_open = before == UNSPACED or "\u1100" <= own[-1:] <= "\u11ff"  # Korean adds particles.
        return "".join(symbols) + " " * (not is_open) if spaced.strip() else ""

    def _of_words(
        self, bonuses: dict[str, float], refused: list[str]
    ) -> tuple[Vocabulary, Hotwords]:
        vocabulary = self._vocabulary
        others: dict[str, int] = {}  # Words that the vocabulary lacks are numbered after its own.
        spellings: dict[int, Sequence[str]] = {}

        def find(word: str) -> int | None:
            found = vocabulary.find(word)
            ways = vocabulary.spell(word if found is None else vocabulary.words[found])
            if found is None and ways:
                found = others.setdefault(word, len(vocabulary.words) + len(others))
            if found is not None:
                spellings[found] = ways
            return found

        phrases: dict[tuple[int, ...], float] = {}
        shares: dict[int, float] = {}
        for text, bonus in bonuses.items():
            words = self._split(text)
            numbers = tuple(found for found in map(find, words) if found is not None)
            if len(numbers) < len(words):
                refused.append(text)
            elif numbers:
                phrases[numbers] = bonus
                for each in numbers:
                    shares[each] = max(
                        shares.get(each, 0.0), min(bonus, self.most_hope) / len(numbers)
                    )
        listed = sorted(phrases)
        symbols = np.fromiter(itertools.chain.from_iterable(listed), np.int32)
        hotwords = self._with(symbols, listed, [phrases[each] for each in listed], NONE)
        hotwords = self._with_tree(
            hotwords, {at: spellings[at] for at in shares}, shares, [*others]
        )
        if others:
            vocabulary = dataclasses.replace(vocabulary, words=[*vocabulary.words, *others])
        return vocabulary, hotwords

    def _split(self, text: str) -> list[str]:
        """Return the longest listed words that make up text in a script without spaces."""
        find, words = self._vocabulary.find, []
        for word in [text] if find(text) is not None else text.split():
            rest = word
            while has_unspaced(rest) and find(rest) is None:
                ends = (end for end in range(len(rest), 0, -1) if find(rest[:end]) is not None)
                words.append(rest[: (end := next(ends, len(rest)))])
                rest = rest[end:]
            words += [rest] * bool(rest)
        return words

    def _with(
        self,
        symbols: Array,
        listed: Sequence[Sequence[object]],
        bonuses: list[float],
        boundary: int,
    ) -> Hotwords:
        if not listed:
            return self._none
        first = np.fromiter(itertools.accumulate(map(len, listed), initial=0), np.int64)
        hopes = np.minimum(earned := np.minimum(bonuses, self.most_bonus), self.most_hope)
        phrases = searcher().phrases(symbols, first, earned, hopes, boundary)
        gain = min(_HOPE_FOR_EACH_LETTER * self._vocabulary.longest_piece, self.most_hope)
        return self._none._replace(phrases=phrases, gain=3 * self.most_hope, letter_gain=gain)

    def _with_tree(
        self,
        hotwords: Hotwords,
        spellings: dict[int, Sequence[str]],
        shares: dict[int, float],
        others: list[str],
    ) -> Hotwords:
        """Add the spellings of a closed vocabulary's hotwords, and their `shares` of hope."""
        vocabulary, size = self._vocabulary, len(self._vocabulary.words)
        owners = [word for word, own in spellings.items() for _ in own]
        if not owners:
            return hotwords
        ways = [way for own in spellings.values() for way in own]
        scoring, other_guesses = vocabulary.score(others)
        guesses = [other_guesses[word - size] if word >= size else -np.inf for word in owners]
        build = functools.partial(build_tree, ways, owners, [0.0] * len(ways))
        hope = build([shares.get(word, 0.0) for word in owners], is_gradual=True).nodes["advance"]
        return hotwords._replace(
            tree=build(guesses),
            hope=hope.clip(0),
            model_word=scoring.model_word,
            bonus=scoring.bonus,
        )
