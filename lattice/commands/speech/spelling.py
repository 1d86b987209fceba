"""Turning a word as it is written into the letters that a model knows."""

import unicodedata
from collections.abc import Collection

from anyascii import anyascii

from lattice.commands.speech.numerals import language_code, write_out

__all__ = ["lost_letters", "say", "spell", "without_punctuation"]

_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc\u00b4`", "'"))
_DOTTED_I, _DOTLESS_I = "\u0130", "\u0131"
_TURKIC_LOWER = str.maketrans({"I": _DOTLESS_I, _DOTTED_I: "i"})


def say(word: str, language: str) -> str:
    """Return `word` with its numbers written out, and in English its signs too.

    >>> say("$1,200", "en").split(), say("21", "de").split()
    (['one', 'thousand,', 'two', 'hundred', 'dollars'], ['einundzwanzig'])
    """
    word = write_out(word.translate(_APOSTROPHES), language)
    # Python's own case mapping knows no language, and would put a dot on the Turkish I.
    return word.translate(_TURKIC_LOWER) if language_code(language) in ("tr", "az") else word


def _is_inside(text: str, at: int) -> bool:
    """Inside a word an apostrophe is spelling, and outside it is a quotation mark."""
    return text[at - 1 : at].isalpha() and text[at + 1 : at + 2].isalpha()


def without_punctuation(word: str, language: str) -> str:
    """Return `word` as one token of letters, with its numbers written out and its parts hyphenated.

    >>> [without_punctuation(each, "en") for each in ("(Don't!)", "well-known,", "$5")]
    ["Don't", 'well-known', 'five-dollars']
    """
    said = write_out(word.translate(_APOSTROPHES), language)
    kept = [
        char if _kind(char) in "LMN" or (char == "'" and _is_inside(said, at)) else " "
        for at, char in enumerate(said)
        if unicodedata.category(char) != "Cf"
    ]
    return "-".join("".join(kept).split())


def _kind(char: str) -> str:
    """Return L for a letter, M for a mark on one, N for a numeral, and so on."""
    return unicodedata.category(char)[0]


def spell(said: str, alphabet: Collection[str]) -> str:
    """Return `said` in characters of `alphabet`, with one space between its parts.

    >>> spell("Café-au-lait!", set("ACEFILTU")), spell("'l'eau'", set("aelu'"))
    ('CAFE AU LAIT', "l'eau")
    """
    letters = []
    for at, char in enumerate(said):
        if char == "\u03a3" and char not in alphabet:  # A small sigma has its own form at the end.
            char = said[max(at - 1, 0) : at + 2].lower()[min(at, 1)]  # noqa: PLW2901
        if _kind(char) in "LM" or (_kind(char) == "N" and char in alphabet):
            letters.append(_nearest(char, alphabet))
        elif char == "'":
            letters.append(char if _is_inside(said, at) and char in alphabet else "")
        elif unicodedata.category(char) != "Cf":  # Soft hyphens and joiners part nothing.
            letters.append(" ")
    return " ".join("".join(letters).split())


def lost_letters(said: str, alphabet: Collection[str]) -> list[str]:
    """Return the letters and numerals that `spell` leaves out."""
    return [char for char in said if _kind(char) in "LN" and not spell(char, alphabet)]


def _nearest(letter: str, alphabet: Collection[str]) -> str:
    """Return the letter in any case, or else without its accent, or else in Latin letters."""
    if letter == "i" and "i" not in alphabet and _DOTTED_I in alphabet:
        return _DOTTED_I
    parts = unicodedata.normalize("NFKD", letter)
    bare = "".join(part for part in parts if not unicodedata.combining(part))
    for form in letter, parts, bare, "".join(filter(str.isalpha, anyascii(letter))):
        for cased in form, form.lower(), form.upper():
            if all(char in alphabet for char in cased):
                return cased
    return ""
