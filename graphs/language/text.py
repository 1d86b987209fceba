"""Words as people's files spell them."""

import unicodedata
from collections.abc import Iterable, Mapping

Lines = list[tuple[int, list[str]]]


def canonical(word: str) -> str:
    """Return one spelling for all that differ only in whether accents are separate characters."""
    return unicodedata.normalize("NFC", word)


def canonical_labels(labels: Mapping[str, int]) -> dict[str, int]:
    """Return the labels by their words' canonical spelling."""
    return {canonical(word): label for word, label in labels.items()}


def in_another_case(words: Iterable[str], known: Iterable[str]) -> list[str]:
    """Return those of `words` that `known` has only in another letter case."""
    exact = set(known)
    folded = {word.casefold() for word in exact}
    return [word for word in words if word not in exact and word.casefold() in folded]
