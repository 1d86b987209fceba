"""How a model's tokens make words: letter by letter, or by a lexicon's pronunciations."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lattice.decode.keys import CUT, has_one_case, is_mark, key, without_marks
from lattice.decode.language_model import is_marker
from lattice.decode.tokens import Speller, Tokens, is_special
from lattice.errors import InputError, warn
from lattice.graphs.language.lexicon import Lexicon, pronunciations_of
from lattice.kernels.interface import search
from lattice.kernels.interface.search import BOUNDARY, CHARACTER, OPENING, Alphabet


class Spellings(NamedTuple):
    """W words with E spellings. A letter is a character, whatever it stands for."""

    words: list[str]  # [W]
    spellings: list[str]  # [E]
    owners: Sequence[int]  # [E] the word of each
    weights: Sequence[float]  # [E]
    texts: list[str]  # [C] what each column spells
    spell: Callable[[str], Sequence[str]]  # returns the spellings of any word
    folds: bool  # whether they have no letter case
    has_quotes: bool  # as in `Spelling`


def by_letters(tokens: Tokens, texts: list[str], words: list[str], owner: str) -> Spellings:
    """Spell `words`, which are those of `owner`, with whichever tokens hold their letters."""
    folds = tokens.has_one_case or has_one_case(words)
    speller = Speller(texts, folds)
    keys = key("\n".join(words), folds).split("\n")[: len(words)]
    listed = set(keys)
    # A model that writes no other punctuation writes no quotation marks either.
    has_quotes = owner != "lm" or any(map(is_mark, speller.letters - {"'", "-"}))

    def spell(own: str) -> list[str]:
        """Besides its key, a word has the forms that it may take and that no other word has."""
        if folds and own.isalnum() and speller.letters.issuperset(own):  # as most words are
            return [own]
        ways, bare = [], own
        if not (own[:1].isalnum() and own[-1:].isalnum()):
            before, bare, after = without_marks(own, "'" * (not has_quotes))
            if before and speller.has_letters(own):
                ways.append(f"{bare}{after}{chr(OPENING)}{before[-1]}")
        if speller.has_letters(own) and not ways:
            ways.append(own)
        if bare not in listed and (owner == "lm" or not ways) and speller.has_letters(bare):
            ways.append(bare)
        if not folds and bare.islower() and bare.capitalize() not in listed:
            ways += [way.capitalize() for way in ways]  # as at a sentence's beginning
        return list(filter(None, ways))

    found = dict(zip(words, map(spell, keys), strict=True))
    kept = [word for word, ways in found.items() if ways]
    if others := [word for word, ways in found.items() if not ways]:
        # A language model has many words that a model cannot spell, such as numbers.
        _note_left_out(len(kept), others, owner, is_expected=owner == "lm")
    owners = [at for at, word in enumerate(kept) for _ in found[word]]
    return Spellings(
        words=kept,
        spellings=[way for word in kept for way in found[word]],
        owners=owners,
        weights=[0.0] * len(owners),
        texts=texts,
        spell=lambda word: spell(key(word, folds)),
        folds=folds,
        has_quotes=has_quotes,
    )


def spelled_as_written(lexicon: Lexicon, delimiter: str | None) -> list[str] | None:
    """Return the words of a lexicon that only spells them out, as flashlight's often do."""
    choices, silence = pronunciations_of(lexicon)
    is_plain = all(
        [phone for phone in phones if phone != delimiter] == list(word)
        for word, odds in choices.items()
        for phones in odds
    )
    return list(choices) if is_plain and silence is None else None


def by_lexicon(tokens: Tokens, delimiter: str | None, lexicon: Lexicon) -> Spellings:
    """Spell each word as `lexicon` does, whose phones are tokens. The letters are their columns."""
    choices, silence = pronunciations_of(lexicon)
    gaps, names, blank = {delimiter, silence} - {None}, tokens.names, tokens.blank
    letter = {
        name: chr(_letter(at)) for at, name in enumerate(names) if at != blank and name not in gaps
    }

    def spelled(phones: Sequence[str]) -> str:
        """Return "" if that is impossible. flashlight's lexicons end each word with a delimiter."""
        inner = phones[phones[0] in gaps : len(phones) - (phones[-1] in gaps)]
        return "".join(map(letter.__getitem__, inner)) if letter.keys() >= set(inner) else ""

    ways: dict[str, dict[str, float]] = {}
    for word, odds in choices.items():
        total = sum(odds.values())
        own = {spelled(phones): math.log(each / total) for phones, each in odds.items()}
        ways[word] = {spelling: weight for spelling, weight in own.items() if spelling}
    words = [word for word, own in ways.items() if own]
    if others := [word for word, own in ways.items() if not own and not is_marker(word)]:
        phones = [phone for phone in next(iter(choices[others[0]])) if phone not in letter]
        _note_left_out(len(words), others, "lexicon", f", for want of {phones[0]!r}")

    def spell(word: str) -> list[str]:
        if word in ways:
            return list(ways[word])
        return [spelling] if delimiter in names and (spelling := spelled(word)) else []

    used = {phone for odds in choices.values() for phones in odds for phone in phones}

    def text(at: int, name: str) -> str:
        if at != blank and name in gaps:
            return " "
        return letter[name] if at != blank and (name in used or not is_special(name)) else ""

    return Spellings(
        words=words,
        spellings=[spelling for word in words for spelling in ways[word]],
        owners=[at for at, word in enumerate(words) for _ in ways[word]],
        weights=[weight for word in words for weight in ways[word].values()],
        texts=list(map(text, range(len(names)), names)),
        spell=spell,
        folds=False,
        has_quotes=False,
    )


def _letter(column: int) -> int:
    """Past U+FFFF, no character is a space or a surrogate."""
    return 0x10000 + column


def alphabet_of_columns(size: int) -> Alphabet:
    """Return the alphabet of `by_lexicon`, in which every column is a plain letter."""
    characters = np.zeros(_letter(size), CHARACTER)
    characters["kind"][[BOUNDARY, ord(CUT)]] = search.SPACE, search.CUT
    return Alphabet(characters, np.zeros(0, np.int32))


def _note_left_out(
    kept: int, others: list[str], owner: str, cause: str = "", is_expected: bool = False
) -> None:
    example = f"of {owner}, such as {others[0]!r}{cause}"
    if not kept:
        raise InputError(f"the tokens cannot spell any word {example}")
    if len(others) > kept or not is_expected:
        warn(f"the tokens cannot spell {len(others)} words {example}")
