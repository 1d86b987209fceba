"""Spelling a word, and scoring it. Most functions change a candidate's score and place."""

from typing import Any

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.search.order import first_at_least
from lattice.kernels.cpu.search.phrases import follow_phrases
from lattice.kernels.cpu.search.records import wide
from lattice.kernels.interface.search import (
    NONE,
    OPENING,
    OUTSIDE,
    UNLISTED,
    Automaton,
    Problem,
    Tree,
)


@inline
def follow(automaton: Automaton, state: int, word: int) -> tuple[float, int]:
    """Return the weight of `word` in `state`, and the state after it."""
    weight = 0.0
    while True:
        end = automaton.first[state + 1]
        arc = first_at_least(automaton.word, wide(automaton.first[state]), wide(end), word)
        if arc < end and automaton.word[arc] == word:
            return weight + automaton.weight[arc], wide(automaton.dst[arc])
        if state == 0:
            return weight, 0
        weight += automaton.back_off[state]
        state = automaton.shorter[state]


@kernel
def total_weight(automaton: Automaton, state: int, words: Array) -> tuple[float, int]:
    """Return the weight of `words` from `state` on, and the state after them."""
    total = 0.0
    for word in words:
        weight, state = follow(automaton, state, wide(word))
        total += weight
    return total, state


@inline
def child(tree: Tree, node: int, letter: int) -> int:
    if node == OUTSIDE:
        return OUTSIDE
    begin, end = tree.nodes[node].first_child, tree.nodes[node + 1].first_child
    found = first_at_least(tree.letter, wide(begin), wide(end), letter)
    return found if found < end and tree.letter[found] == letter else OUTSIDE


@inline
def count_words(tree: Tree, node: int) -> int:
    count: int = wide(tree.nodes[node + 1].first_word) - tree.nodes[node].first_word
    return count


@inline
def guess(problem: Problem, candidate: Any, letters: int) -> float:
    """Return about what the word that is being spelled will score, if it has so many `letters`.

    That is paid in advance, and taken back when the word ends.
    """
    if candidate.node == 0:
        return 0.0
    spelling, hot = problem.spelling, problem.hotwords.tree
    listed: float = max(
        spelling.tree.nodes[candidate.core].advance, hot.nodes[candidate.hot_node].advance
    )
    return max(listed, spelling.letter_weight * letters + spelling.unlisted_guess)


@inline
def word_node(problem: Problem, candidate: Any) -> int:
    """Return the node whose words the candidate has spelled: with its opening mark, if listed."""
    tree, core = problem.spelling.tree, wide(candidate.core)
    if candidate.opening:
        opened = child(tree, child(tree, core, OPENING), wide(candidate.opening))
        return opened if count_words(tree, opened) else core
    return core


@inline
def end_spelling(problem: Problem, candidate: Any, node: int, choice: int, may_drop: bool) -> int:
    """Return the word that has been spelled, or NONE, and go back to the roots.

    `choice` picks among the words at `node`. Letters that spell no word are dropped with
    `may_drop`, and otherwise make the score `-inf`.
    """
    tree, hot, word = problem.spelling.tree, problem.hotwords.tree, NONE
    if count_words(tree, node):
        at = tree.nodes[node].first_word + choice
        word = tree.word[at]
        candidate.score += tree.weight[at]
    elif count_words(hot, wide(candidate.hot_node)):
        word = hot.word[hot.nodes[candidate.hot_node].first_word]
    elif candidate.node and problem.spelling.letter_weight > -np.inf:
        word = UNLISTED
        candidate.score += problem.spelling.letter_weight * candidate.letters
        depth = problem.hotwords.phrases.states[candidate.phrase].depth
        candidate.credit += min(candidate.letters, depth)
    elif candidate.node and not may_drop:
        candidate.score = -np.inf
    candidate.node = candidate.core = candidate.hot_node = 0
    candidate.letters = candidate.opening = 0
    return word


@inline
def score_word(problem: Problem, candidate: Any, word: int) -> None:
    scoring, hotwords = problem.scoring, problem.hotwords
    other = len(scoring.bonus) - 1
    entry = word if 0 <= word < other else other
    bonus, model_word = scoring.bonus[entry], scoring.model_word[entry]
    if word >= other:
        bonus, model_word = hotwords.bonus[word - other], hotwords.model_word[word - other]
    if not hotwords.reads_text:
        candidate.phrase = follow_phrases(hotwords.phrases, wide(candidate.phrase), word)
        bonus += hotwords.phrases.states[candidate.phrase].earned
    candidate.score += bonus
    apply_model(problem, candidate, wide(model_word))


@inline
def apply_model(problem: Problem, candidate: Any, word: int) -> None:
    if word != NONE:
        weight, history = follow(problem.scoring.model, wide(candidate.history), word)
        candidate.score += problem.scoring.model_weight * weight
        candidate.modelled += weight
        candidate.history = history
