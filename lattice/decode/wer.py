"""Counting word errors."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lattice.errors import InputError


def word_errors(hypothesis: str | Iterable[str], reference: str | Iterable[str]) -> int:
    """Return the fewest substitutions, insertions and deletions that turn one into the other.

    Each is a list of words, or a string with spaces between them.

    >>> word_errors(["the", "cat", "sat"], "a cat sat down")
    2
    """
    wanted = np.array(read_words(reference, "reference"), object)
    row = ramp = np.arange(len(wanted) + 1)
    for word in read_words(hypothesis, "hypothesis"):
        row = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (wanted != word)))
        row = np.minimum.accumulate(row - ramp) + ramp
    return int(row[-1])


def read_words(text: object, name: str) -> list[str]:
    words = text.split() if isinstance(text, str) else text
    listed: list[Any] = list(words) if isinstance(words, Iterable) else [words]
    if not all(isinstance(word, str) for word in listed):
        raise InputError(f"{name} is {text!r:.40}, but must be a string or a list of words")
    return listed
