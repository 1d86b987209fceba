"""Turning a word as it is written into the letters that a model knows."""

import re
import unicodedata
from collections.abc import Collection

from anyascii import anyascii
from num2words import num2words

from lattice import InputError

_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc\u00b4`", "'"))
_SIGNS = {
    "&": "and",
    "%": "percent",
    "+": "plus",
    "=": "equals",
    "@": "at",
    "°": "degrees",
    "$": "dollars",
    "£": "pounds",
    "€": "euros",
}
_PRICE = re.compile(r"([$£€])(\d+(?:[.,]\d+)*)")
_ENGLISH_NUMBER = re.compile(
    r"(?P<whole>\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.(?P<fraction>\d+)|(?P<nth>st|nd|rd|th)\b)?",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\d{1,3}(?:[.,]\d{3})+(?!\d)|\d+")
_MOST_DIGITS = 12
"""A longer number is a code, and is read digit by digit."""


def require_language(language: str) -> None:
    try:
        num2words(1, lang=language)
    except NotImplementedError:
        raise InputError(
            f"--language is {language!r}, but must be one that num2words has, such as en, de or fr"
        ) from None


def say(word: str, language: str) -> str:
    """Return `word` with its numbers written out, and in English its signs too.

    >>> say("$1,200", "en").split(), say("21", "de").split()
    (['one', 'thousand,', 'two', 'hundred', 'dollars'], ['einundzwanzig'])
    """
    word = "".join(
        unicodedata.normalize("NFKC", char) if char.isnumeric() else char
        for char in word.translate(_APOSTROPHES)
    )
    if not language.startswith("en"):
        return _NUMBER.sub(lambda match: f" {_whole_number(match[0], language)} ", word)
    word = _ENGLISH_NUMBER.sub(_english_number, _PRICE.sub(r"\2\1", word))
    return "".join(f" {_SIGNS[char]} " if char in _SIGNS else char for char in word)


def _english_number(match: re.Match[str]) -> str:
    whole = match["whole"]
    if match["fraction"]:
        return f" {_whole_number(whole, 'en')} point {_digits(match['fraction'], 'en')} "
    is_year = re.fullmatch(r"(1[1-9]|20)\d\d", whole)
    kind = "ordinal" if match["nth"] else "year" if is_year else "cardinal"
    return f" {_whole_number(whole, 'en', kind)} "


def _whole_number(written: str, language: str, kind: str = "cardinal") -> str:
    digits = re.sub(r"\D", "", written)
    if len(digits) > _MOST_DIGITS or int(digits[0]) == 0:
        return _digits(digits, language)
    try:
        return str(num2words(int(digits), lang=language, to=kind))
    except (OverflowError, TypeError):  # Some languages have no words for some numbers.
        return _digits(digits, language)


def _digits(digits: str, language: str) -> str:
    return " ".join(num2words(int(digit), lang=language) for digit in digits)


def spell(said: str, alphabet: Collection[str]) -> str:
    """Return `said` in characters of `alphabet`, with one space between its parts.

    >>> spell("Café-au-lait!", set("ACEFILTU")), spell("'l'eau'", set("aelu'"))
    ('CAFE AU LAIT', "l'eau")
    """
    letters = []
    for at, char in enumerate(said):
        kind = unicodedata.category(char)
        if kind[0] in "LM":
            letters.append(_nearest(char, alphabet))
        elif char == "'":  # Inside a word it is spelling, and outside a quotation mark.
            is_inside = said[at - 1 : at].isalpha() and said[at + 1 : at + 2].isalpha()
            letters.append(char if is_inside and char in alphabet else "")
        elif kind != "Cf":  # Soft hyphens and joiners part nothing.
            letters.append(" ")
    return " ".join("".join(letters).split())


def _nearest(letter: str, alphabet: Collection[str]) -> str:
    """Return the letter in any case, or else without its accent, or else in Latin letters."""
    parts = unicodedata.normalize("NFKD", letter)
    bare = "".join(part for part in parts if not unicodedata.combining(part))
    for form in letter, parts, bare, "".join(filter(str.isalpha, anyascii(letter))):
        for cased in form, form.lower(), form.upper():
            if all(char in alphabet for char in cased):
                return cased
    return ""
