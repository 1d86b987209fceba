"""Counting word errors."""

from collections.abc import Iterable

from lattice._checks import word_list
from lattice.errors import InputError


def word_errors(hypothesis: str | Iterable[str], reference: str | Iterable[str]) -> int:
    """Return the fewest substitutions, insertions and deletions that turn one into the other.

    Each is a list of words, or a string with spaces between them.

    >>> word_errors(["the", "cat", "sat"], "a cat sat down")
    2
    """
    from rapidfuzz.distance import Levenshtein

    texts = read_words(hypothesis, "hypothesis"), read_words(reference, "reference")
    numbers: dict[str, int] = {}  # The library would compare the words by their hashes.
    found, wanted = ([numbers.setdefault(word, len(numbers)) for word in each] for each in texts)
    return Levenshtein.distance(found, wanted)


def read_words(text: object, name: str) -> list[str]:
    """As `word_list`, but an error names the argument."""
    try:
        return word_list(text)
    except InputError:
        raise InputError(
            f"{name} is {text!r:.40}, but must be a string or a list of words"
        ) from None
