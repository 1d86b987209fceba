"""The words that a search can find, and how its graph's outputs stand for them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lattice.decode.scoring import WordScorer
from lattice.graphs.core.arcs import FloatArray
from lattice.graphs.language.text import canonical
from lattice.graphs.symbols import SymbolTable
from lattice.kernels.interface.search import Scoring, Spelling


@dataclass(frozen=True)
class Vocabulary:
    """W words. A graph's outputs are their numbers, or else P pieces that spell them."""

    words: Sequence[str]
    scoring: Scoring
    guesses: FloatArray  # [W + 1] about what each word scores, and then any other
    score: WordScorer  # for other words
    spelling: Spelling
    labels: Sequence[int]  # what users call each of the graph's outputs
    symbols: SymbolTable | None = None  # of those, if they are words
    pieces: Sequence[str] = ()  # [P] the text of each output
    spell: Callable[[str], Sequence[str]] = lambda word: ()
    """Returns the ways to spell a word, in the letters of `spelling`."""
    cut: Callable[[str], list[str]] = str.split
    """Returns the words that the search makes of text that is not in the vocabulary."""
    blank: int | None = None  # if the graph is CTC's

    @functools.cached_property
    def ends_word(self) -> list[bool]:
        return list(self.spelling.ends_word.tolist())

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        numbers = range(len(self.words))
        by_canonical = dict(zip(map(canonical, self.words), numbers, strict=True))
        by_canonical.update(zip(self.words, numbers, strict=True))
        return by_canonical

    def find(self, word: str) -> int | None:
        found = self._numbers.get(word)
        return self._numbers.get(canonical(word)) if found is None else found

    @functools.cached_property
    def longest_piece(self) -> int:
        """The most letters that one output spells."""
        return int((self.spelling.first[1:] - self.spelling.first[:-1]).max(initial=0))
