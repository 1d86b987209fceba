"""What a source of speech gives to training, and how a transcript is scored."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from audio import Samples


class Utterance(NamedTuple):
    name: str
    samples: Samples
    words: tuple[str, ...]


class Corpus(NamedTuple):
    """`train(random)` gives an epoch: always the same names and words, perhaps in new audio.

    `test` is the same in every run. `skipped` names whatever was left out, each with its cause.
    """

    description: str
    train: Callable[[np.random.Generator], list[Utterance]]
    test: list[Utterance]
    skipped: list[str]


def word_errors(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Return the fewest substitutions, deletions and insertions that turn one into the other."""
    row = list(range(len(hypothesis) + 1))
    for done, wanted in enumerate(reference, 1):
        above, row = row, [done]
        for at, word in enumerate(hypothesis):
            row.append(min(above[at] + (word != wanted), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def word_error_rate(
    references: Sequence[Sequence[str]], hypotheses: Sequence[Sequence[str]]
) -> float:
    """Return all the errors as a percentage of all the references' words."""
    errors = sum(word_errors(*pair) for pair in zip(references, hypotheses, strict=True))
    return 100 * errors / max(sum(map(len, references)), 1)
