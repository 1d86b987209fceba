"""How a CTC model's tokens make words: letter by letter, or by a lexicon's pronunciations."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lattice.decode.language_model import LanguageModel, is_marker
from lattice.decode.scoring import refuse_other_case
from lattice.decode.tokens import Pieces, is_special, letters_of
from lattice.errors import InputError, warn
from lattice.graphs.language.lexicon import Lexicon, pronunciations_of


class Spellings(NamedTuple):
    """W words with E spellings. A letter is a character, whatever it stands for."""

    words: list[str]  # [W]
    spellings: list[str]  # [E]
    owners: Sequence[int]  # [E] the word of each
    weights: Sequence[float]  # [E]
    pieces: Pieces
    letters: list[str]  # [C] what each column spells
    spell: Callable[[str], Sequence[str]]  # returns the spellings of any word
    is_marked: bool  # whether the tokens show where words end


def by_letters(pieces: Pieces, words: list[str], owner: str) -> Spellings:
    """Spell `words`, which are those of `owner`, with whichever tokens hold their letters."""

    def fits(word: str) -> bool:
        return pieces.alphabet.issuperset(letters_of(word))

    def spell(word: str) -> list[str]:
        return [letters] if pieces.can_spell(letters := letters_of(word)) else []

    kept: list[str] = []
    others: list[str] = []
    for word in words:
        (kept if word and fits(word) else others).append(word)
    if others:
        message = (
            f"the words of {owner} are in one letter case, as in {{}}, and the tokens in the other"
        )
        refuse_other_case(len(kept), others, fits, message)
        # A language model has many words that a model cannot spell, such as numbers.
        _note_left_out(len(kept), others, owner, is_expected=owner == "lm")
    return Spellings(
        words=kept,
        spellings=list(map(letters_of, kept)),
        owners=range(len(kept)),
        weights=[0.0] * len(kept),
        pieces=pieces,
        letters=list(map(letters_of, pieces.texts)),
        spell=spell,
        is_marked=any(pieces.ends_word),
    )


def words_of(lm: LanguageModel | None) -> list[str]:
    return [] if lm is None else [word for word in lm.words if not is_marker(word)]


def by_lexicon(tokens: list[str], blank: int, delimiter: str | None, lexicon: Lexicon) -> Spellings:
    """Spell each word as `lexicon` does, whose phones are tokens. The letters are their columns."""
    choices, silence = pronunciations_of(lexicon)
    gaps = {delimiter, silence} - {None}
    letter = {
        token: chr(at) for at, token in enumerate(tokens) if at != blank and token not in gaps
    }
    is_marked = delimiter in tokens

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
        return [spelling] if is_marked and (spelling := spelled(word)) else []

    used = {phone for odds in choices.values() for phones in odds for phone in phones}
    is_letter = [
        at != blank and token not in gaps and (token in used or not is_special(token))
        for at, token in enumerate(tokens)
    ]
    return Spellings(
        words=words,
        spellings=[spelling for word in words for spelling in ways[word]],
        owners=[at for at, word in enumerate(words) for _ in ways[word]],
        weights=[weight for word in words for weight in ways[word].values()],
        pieces=Pieces(
            [token * is_one for token, is_one in zip(tokens, is_letter, strict=True)],
            [at != blank and token in gaps for at, token in enumerate(tokens)],
        ),
        letters=[letter[token] if is_letter[at] else "" for at, token in enumerate(tokens)],
        spell=spell,
        is_marked=is_marked,
    )


def _note_left_out(
    kept: int, others: list[str], owner: str, cause: str = "", is_expected: bool = False
) -> None:
    example = f"of {owner}, such as {others[0]!r}{cause}"
    if not kept:
        raise InputError(f"the tokens cannot spell any word {example}")
    if len(others) > kept or not is_expected:
        warn(f"the tokens cannot spell {len(others)} words {example}")
