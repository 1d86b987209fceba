"""The words that a search can find, and how its graph's outputs stand for them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lattice.decode.keys import CUT, as_text, key
from lattice.decode.scoring import WordScorer
from lattice.decode.tokens import Tokens
from lattice.graphs.core.arcs import FloatArray
from lattice.graphs.language.text import canonical
from lattice.graphs.symbols import SymbolTable
from lattice.kernels.interface.search import Array, Scoring, Spelling


@dataclass(frozen=True)
class Vocabulary:
    """W words. A graph's outputs are their numbers, or else P pieces that spell them.

    What a way through the search has `spelled` is its pieces if they are text, and otherwise its
    words with a CUT after each.
    """

    words: Sequence[str]
    scoring: Scoring
    guesses: FloatArray  # [W + 1] about what each word scores, and then any other
    score: WordScorer  # for other words
    spelling: Spelling
    labels: Sequence[int]  # what users call each of the graph's outputs
    symbols: SymbolTable | None = None  # of those, if they are words
    tokens: Tokens | None = None  # or else their tokens
    pieces: Sequence[str] = ()  # [P] the text of each output
    is_text: bool = False  # whether pieces are what the model writes, as opposed to phones
    is_unspaced: bool = False  # whether every script counts as one without spaces
    spell: Callable[[str], Sequence[str]] = lambda word: ()
    """Returns the ways to spell a word, in the letters of `spelling`."""

    def spelled(self, outputs: list[int], words: Array) -> str:
        """`outputs` and `words` are those of a way's events, with no negative output."""
        if self.is_text:
            return "".join([self.pieces[at] for at in outputs])
        return "".join([self.words[at] + CUT for at in words[words >= 0].tolist()])

    def text_of(self, spelled: str) -> str:
        """Return a part of a text, which must not begin or end within a character."""
        if self.is_text and self.tokens:
            return self.tokens.readable(spelled.replace(CUT, ""))
        return spelled.replace(CUT, " ")

    def joined(self, parts: list[str]) -> str:
        return self.tokens.joined(parts) if self.is_text and self.tokens else "".join(parts)[:-1]

    def words_of(self, spelled: str) -> list[str]:
        if not self.is_text:
            return spelled.split(CUT)[:-1]
        words = spelled.replace(CUT, " ").split()
        if spelled.isascii():
            return words
        return [each if each.isascii() else self.as_listed(as_text(each)) for each in words]

    def as_listed(self, word: str) -> str:
        """Accents may be separate characters in the tokens and not in the list, or the reverse."""
        return self._accented.get(canonical(word), word)

    @functools.cached_property
    def _accented(self) -> dict[str, str]:
        return {canonical(word): word for word in self.words if not word.isascii()}

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        numbers = range(len(self.words))
        by_canonical = dict(zip(map(canonical, self.words), numbers, strict=True))
        by_canonical.update(zip(self.words, numbers, strict=True))
        return by_canonical

    @functools.cached_property
    def listed(self) -> frozenset[str]:
        return frozenset(self.words)

    def find(self, word: str) -> int | None:
        """Return the word's number. If need be, it has another letter case."""
        forms = word, (own := canonical(word)), own.lower(), own.upper(), own.capitalize()
        return next((self._numbers[form] for form in forms if form in self._numbers), None)

    @functools.cached_property
    def longest_piece(self) -> int:
        """The most letters that one output spells."""
        return max((len(key(each, True)) for each in self.pieces), default=0)

    @functools.cached_property
    def gains(self) -> tuple[float, float, float]:
        """The `gain`, `first_gain` and `inner_gain` of a `Problem`."""
        letters = self.longest_piece * max(self.spelling.letter_weight, 0.0)
        inner = float(self.scoring.output_bonus.max(initial=0.0) + letters)
        words = max((len(each.replace(CUT, " ").split()) for each in self.pieces), default=0) or 1
        any_output = inner + words * float(self.scoring.best.max(initial=0.0))
        return any_output, inner + float(self.guesses.max(initial=0.0)), inner
