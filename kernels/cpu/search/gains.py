"""The most that an output adds to a score and its hope, which is quicker to know than to read it.

Without hotwords these are true bounds. With them they are estimates, which only drop hope early.
"""

from typing import Any

import numpy as np

from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.search.phrases import follow_phrases
from lattice.kernels.cpu.search.records import wide
from lattice.kernels.cpu.search.words import child, count_words, guess
from lattice.kernels.interface.search import (
    BOUNDARY,
    LETTER,
    OTHER,
    OUTSIDE,
    PLAIN,
    SPACED,
    Problem,
)


@inline
def most_gained(problem: Problem, source: Any, output: int) -> float:
    forms, hot_gain = problem.spelling.form, problem.hotwords.letter_gain
    form = forms[output] if len(forms) else OTHER
    if form == PLAIN and source.last == LETTER:
        return problem.inner_gain + (
            hot_gain if source.phrase or source.hot_node > OUTSIDE else 0.0
        )
    if form == SPACED or (form == PLAIN and source.node == 0):
        return _by_ending(problem, source) + problem.first_gain + hot_gain
    return by_any_output(problem, source)


@inline
def by_any_output(problem: Problem, source: Any) -> float:
    hotwords = problem.hotwords
    hot_gain = hotwords.gain if source.hope > 0 or not hotwords.reads_text else hotwords.letter_gain
    return max(_by_ending(problem, source), 0.0) + problem.gain + hot_gain


@inline
def _by_ending(problem: Problem, source: Any) -> float:
    """The same for a space, which ends the word that is being spelled."""
    if source.node == 0 and source.opening == 0:
        return 0.0
    tree, best, core = problem.spelling.tree, problem.scoring.best, wide(source.core)
    taken_back, words = guess(problem, source, wide(source.letters)), count_words(tree, core)
    if words > 1 or source.opening or source.hot_node > OUTSIDE or _may_go_on(problem, source):
        return problem.gain + problem.hotwords.gain - min(taken_back, 0.0)
    ended: float = best[-1] + problem.spelling.letter_weight * source.letters
    if words:
        ended = best[tree.word[tree.nodes[core].first_word]]
    return ended - taken_back


@inline
def _may_go_on(problem: Problem, source: Any) -> bool:
    """Return whether a listed entry or a hotword may go on, or be finished, after a space."""
    phrases, is_closed = problem.hotwords.phrases, problem.spelling.letter_weight == -np.inf
    if is_closed and child(problem.spelling.tree, wide(source.node), BOUNDARY) != OUTSIDE:
        return True
    if source.phrase == 0 or not problem.hotwords.reads_text:
        return bool(source.phrase)
    return bool(phrases.states[follow_phrases(phrases, wide(source.phrase), BOUNDARY)].depth)
