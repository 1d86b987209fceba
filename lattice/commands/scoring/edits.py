"""The alignment of two lists of words that NIST's sclite finds.

It is the cheapest at sclite's costs, which favour matches. So it may have one more error than
`word_errors`, whose costs are all 1, and it divides the errors into kinds as papers report them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lattice.errors import InputError

_SUBSTITUTION, _GAP = 4, 3
_DIAGONAL, _INSERTION, _DELETION = range(3)
_MOST_CELLS = 2 * 10**9
"""Each takes a byte."""


class Edit(NamedTuple):
    reference: str  # empty for an insertion
    hypothesis: str  # empty for a deletion
    kind: str  # S, D, I, or a space for a match


def align_words(reference: Sequence[str], hypothesis: Sequence[str]) -> list[Edit]:
    i, j = len(reference), len(hypothesis)
    if i * j > _MOST_CELLS:
        raise InputError(f"a line of {i:,} against {j:,} words is too long to align: divide it")
    moves, edits = _best_moves(reference, hypothesis), []
    while i or j:
        move = moves[i - 1, j - 1] if i and j else _DELETION if i else _INSERTION
        i, j = i - int(move != _INSERTION), j - int(move != _DELETION)
        if move == _DIAGONAL:
            edits.append(Edit(reference[i], hypothesis[j], " S"[reference[i] != hypothesis[j]]))
        else:
            is_lost = move == _DELETION
            edits.append(Edit(reference[i], "", "D") if is_lost else Edit("", hypothesis[j], "I"))
    return edits[::-1]


def _best_moves(reference: Sequence[str], hypothesis: Sequence[str]) -> np.ndarray:
    """Return the last move of the cheapest way to each pair of words. Ties go as in sclite."""
    numbers = {word: at for at, word in enumerate(hypothesis)}
    found = np.array([numbers[word] for word in hypothesis], np.int32)
    moves = np.empty((len(reference), len(hypothesis)), np.int8)
    # Costs are kept less that of inserting each word so far, so that insertions are a running min.
    costs = np.zeros(len(hypothesis) + 1, np.int32)
    for row, word in zip(moves, reference, strict=True):
        diagonal = costs[:-1] + np.where(found == numbers.get(word, -1), 0, _SUBSTITUTION) - _GAP
        costs += _GAP
        np.minimum(costs[1:], diagonal, out=costs[1:])
        np.minimum.accumulate(costs, out=costs)
        gaps = np.where(costs[1:] == costs[:-1], _INSERTION, _DELETION)
        row[:] = np.where(costs[1:] == diagonal, _DIAGONAL, gaps)
    return moves
