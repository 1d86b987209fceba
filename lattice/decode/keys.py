"""Keys: the form in which text is matched, whatever the model wrote it as.

A key has its accents apart, so that it matches however the tokens cut a letter, and one kind of
apostrophe. A folded key has no letter case.
"""

import functools
import re
import unicodedata
from collections.abc import Collection

import numpy as np

from lattice.decode.tree import code_points
from lattice.kernels.interface import search
from lattice.kernels.interface.search import CHARACTER, Alphabet

CUT = "\ud800"
"""Ends a word where the text shows nothing. No text has it, as it is half a surrogate pair."""
BYTES = re.compile("[\udc80-\udcff]+")
"""Parts of characters, which tokens may spell. They are held as by Python's `surrogateescape`."""
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
    "\uff66-\uff9f\U00020000-\U0003ffff]"
)
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese, which are written without spaces."""
_FIRST_PLANES, _ALL_PLANES = 0x20000, 0x40000
"""Unicode has only Chinese characters between these, and nothing that is spoken beyond."""
_STRAYS = 0.01
"""Words are in one letter case if no more than this share of them is not."""


def key(text: str, folds: bool) -> str:
    text = text.replace("\u0130", "i").casefold() if folds else text  # Turkish has a dotted I.
    return unicodedata.normalize("NFD", text).replace("\u2019", "'")


def has_unspaced(text: str) -> bool:
    """Return whether `text` has a character of a script without spaces."""
    return _UNSPACED.search(text) is not None


def is_mark(character: str) -> bool:
    """Return whether it is punctuation, or a sign such as `$`, `+` or an emoji."""
    category = unicodedata.category(character)
    return category[0] == "P" or (category in ("Sc", "Sm", "So") and character != "\ufffd")


def without_marks(word: str, but: str = "") -> tuple[str, str, str]:
    """Return the punctuation before a word, the word, and the punctuation after it."""
    if word.isalnum():
        return "", word, ""
    marks = "".join([each for each in word if is_mark(each) and each not in but])
    bare = (rest := word.lstrip(marks)).rstrip(marks)
    return word[: len(word) - len(rest)], bare, rest[len(bare) :]


def has_one_case(words: Collection[str]) -> bool:
    if (joined := "".join(words)).isupper() or joined.islower():
        return True
    cased = [word for word in words if word.lower() != word.upper()]
    most = max(sum(map(str.islower, cased)), sum(map(str.isupper, cased)))
    return most >= (1 - _STRAYS) * len(cased)


def kind_of(character: str, is_unspaced: bool = False) -> int:
    """With `is_unspaced`, every script counts as one without spaces."""
    if character.isspace() or character == CUT:
        return search.CUT if character == CUT else search.SPACE
    if is_mark(character):
        return search.APOSTROPHE if character in "'\u2019" else search.MARK
    if "\udc80" <= character <= "\udcff":
        return search.BYTE
    return search.UNSPACED if is_unspaced or has_unspaced(character) else search.LETTER


def alphabet(text: str, folds: bool, is_unspaced: bool) -> Alphabet:
    """Return the keys of the characters of `text`, or of all characters if it has bytes."""
    if BYTES.search(text):
        return _whole_alphabet(folds, is_unspaced)
    return _alphabet(sorted(set(text)), 0, folds, is_unspaced)


@functools.cache
def _whole_alphabet(folds: bool, is_unspaced: bool) -> Alphabet:
    return _alphabet(list(map(chr, range(_FIRST_PLANES))), _ALL_PLANES, folds, is_unspaced)


def _alphabet(listed: list[str], least: int, folds: bool, is_unspaced: bool) -> Alphabet:
    at, characters = (
        code_points("".join(listed)),
        np.zeros(max(least, ord(listed[-1]) + 1), CHARACTER),
    )
    keys = ["" if (own := key(each, folds)) == each else own for each in listed]
    sizes = np.fromiter(map(len, keys), np.int32)
    characters["kind"][_FIRST_PLANES:] = search.UNSPACED
    characters["kind"][at] = [kind_of(each, is_unspaced) for each in listed]
    characters["first"][at], characters["size"][at] = sizes.cumsum() - sizes, sizes
    return Alphabet(characters, code_points("".join(keys)))


def as_text(pieces: str) -> str:
    """Return what some pieces spell, with their bytes decoded."""
    return BYTES.sub(
        lambda held: held[0].encode(errors="surrogateescape").decode(errors="replace"), pieces
    )
