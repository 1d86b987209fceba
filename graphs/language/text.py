"""Words as people's files spell them."""

import unicodedata
from collections.abc import Mapping

Lines = list[tuple[int, list[str]]]


def canonical(word: str) -> str:
    """Return one spelling for all that differ only in whether accents are separate characters."""
    return unicodedata.normalize("NFC", word)


def canonical_labels(labels: Mapping[str, int]) -> dict[str, int]:
    """Return the labels by their words' canonical spelling."""
    return {canonical(word): label for word, label in labels.items()}
