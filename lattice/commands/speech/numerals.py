"""Numbers and signs, as they are read aloud."""

import locale
import re
import unicodedata
from functools import cache, partial

from num2words import num2words

from lattice.errors import InputError

_SIGNS = {"&": "and", "%": "percent", "+": "plus", "=": "equals", "@": "at", "°": "degrees"}
_MONEY = {
    "$": (("dollar", "dollars"), ("cent", "cents")),
    "£": (("pound", "pounds"), ("penny", "pence")),
    "€": (("euro", "euros"), ("cent", "cents")),
}
_SIGNS |= {sign: units[1] for sign, (units, _) in _MONEY.items()}

_DECIMAL_POINT = {"am", "ar", "bn", "en", "he", "ja", "kn", "ko", "te", "th"}
"""num2words' other languages write a decimal comma, and group digits with points."""

_MOST_DIGITS = 12
"""A longer number is a code, and is read digit by digit."""

_CODE = re.compile(r"(?<=[A-Za-z])\d{3,}|(?<=[A-Za-z]-)\d{5,}")
"""So are digits that follow letters, unless they are as few as in "B52"."""

_NUMBER = r"""
    (?P<minus>(?<![\w.%°-])[-\u2212](?=[$£€]?\d))?
    (?P<money>[$£€])?
    (?P<whole>[1-9]\d{0,2}(?:GROUP\d{3})+(?!\d)|\d+)
    (?:(?<!\d[.,]\d)(?<!\d[.,]\d\d)POINT(?P<fraction>\d+)(?![.,]?\d)|(?P<nth>NTH)\b)?
"""
"""A sign is no hyphen between words, and a fraction is no part of a date such as 1.5.2020."""


def language_code(language: str) -> str:
    """Return "pt" for "pt-BR"."""
    return re.split("[-_]", language.lower())[0]


@cache
def _has_numbers(language: str) -> bool:
    try:
        num2words(1, lang=language)
    except NotImplementedError:
        return False
    return True


def require_language(language: str) -> None:
    """Refuse what is no language's code. Any three letters may be one."""
    code = language_code(language)
    is_known = re.fullmatch("[a-z]{3}", code) or code in map(language_code, locale.locale_alias)
    if not (_has_numbers(language) or (is_known and len(code) in (2, 3))):
        raise InputError(f"--language is {language!r}, but must be a code such as en, de or zh")


def write_out(word: str, language: str) -> str:
    """Return `word` with words for its numbers, if num2words has the language."""
    word = "".join(unicodedata.normalize("NFKC", c) if c.isnumeric() else c for c in word)
    language = language if _has_numbers(language) else language.lower()
    if not _has_numbers(language):
        return word
    is_english = language.startswith("en")
    group, point = (",", r"\.") if language[:2] in _DECIMAL_POINT else (r"\.", "[,.]")
    pattern = _NUMBER.replace("GROUP", group).replace("POINT", point)
    pattern = pattern.replace("NTH", "st|nd|rd|th" if is_english else "(?!)")
    word = _CODE.sub(lambda match: f" {_digits(match[0], language)} ", word)
    read = _in_english if is_english else partial(_in_another, language=language)
    word = re.sub(pattern, lambda match: f" {read(match)} ", word, flags=re.VERBOSE | re.IGNORECASE)
    return "".join(f" {_SIGNS[c]} " if is_english and c in _SIGNS else c for c in word)


def _in_english(number: re.Match[str]) -> str:
    whole, fraction, money = number["whole"], number["fraction"] or "", number["money"]
    sign = "minus " if number["minus"] else ""
    if money and len(fraction) in (0, 2):
        amounts = zip((whole, fraction.lstrip("0")), _MONEY[money], strict=True)
        parts = [f"{_whole(n, 'en')} {units[n != '1']}" for n, units in amounts if n.strip("0")]
        return sign + (" ".join(parts) or f"zero {_SIGNS[money]}")
    if fraction:
        return f"{sign}{_whole(whole, 'en')} point {_digits(fraction, 'en')} {money or ''}"
    is_year = not sign and re.fullmatch(r"(1[1-9]|20)\d\d", whole)
    return sign + _whole(whole, "en", "ordinal" if number["nth"] else "year" if is_year else None)


def _in_another(number: re.Match[str], language: str) -> str:
    whole, fraction = re.sub(r"\D", "", number["whole"]), number["fraction"] or ""
    if (fraction or number["minus"]) and len(whole + fraction) <= _MOST_DIGITS:
        value = float(f"{whole}.{fraction}") if fraction else int(whole)
        if said := _words(-value if number["minus"] else value, language):
            return said
    return f"{_whole(whole, language)} {_digits(fraction, language)}"


def _whole(written: str, language: str, kind: str | None = None) -> str:
    digits = re.sub(r"\D", "", written)
    is_code = len(digits) > _MOST_DIGITS or int(digits[0]) == 0
    return (not is_code and _words(int(digits), language, kind)) or _digits(digits, language)


def _words(value: float, language: str, kind: str | None = None) -> str:
    """Return "" where the language has no words for this number."""
    try:
        return str(num2words(value, lang=language, to=kind or "cardinal"))
    except Exception:  # Each language's converter fails in a way of its own.
        return ""


def _digits(digits: str, language: str) -> str:
    return " ".join(_words(int(digit), language) for digit in digits)
