"""Spelling a word, and scoring it. Each function changes a candidate's score and place."""

from typing import Any

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.search.order import first_at_least
from lattice.kernels.cpu.search.records import wide
from lattice.kernels.interface.search import NONE, OUTSIDE, UNLISTED, Automaton, Problem, Tree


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
def _child(tree: Tree, node: int, letter: int) -> int:
    begin, end = tree.nodes[node].first_child, tree.nodes[node + 1].first_child
    child = first_at_least(tree.letter, wide(begin), wide(end), letter)
    return child if child < end and tree.letter[child] == letter else OUTSIDE


@inline
def _guess(problem: Problem, candidate: Any) -> float:
    """Return about what the word that is being spelled will score, unless it is a hotword."""
    spelling = problem.spelling
    listed: float = spelling.tree.nodes[candidate.node].advance
    return max(listed, spelling.letter_weight * candidate.letters + spelling.unlisted_guess)


@inline
def _advance(problem: Problem, candidate: Any) -> float:
    """Return what has been paid early for the word that is being spelled."""
    paid = max(_guess(problem, candidate), problem.hotwords.tree.nodes[candidate.hot_node].advance)
    return paid if candidate.letters else 0.0


@inline
def sure_score(problem: Problem, candidate: Any) -> float:
    """Return the score without a hotword's advance, which must not push others out of the beam."""
    score: float = candidate.score
    if candidate.hot_node > OUTSIDE:
        score -= max(problem.hotwords.tree.nodes[candidate.hot_node].advance, 0.0)
    return score


@inline
def count_words(problem: Problem, candidate: Any) -> int:
    """Return how many words of the vocabulary are spelled by the candidate's letters."""
    nodes = problem.spelling.tree.nodes
    count: int = nodes[candidate.node + 1].first_word - nodes[candidate.node].first_word
    return count


@inline
def spell(problem: Problem, candidate: Any, output: int) -> None:
    """Add the letters of `output`. If no word can begin so, the score becomes `-inf`."""
    spelling = problem.spelling
    candidate.score -= _advance(problem, candidate)
    for at in range(spelling.first[output], spelling.first[output + 1]):
        letter = wide(spelling.letters[at])
        candidate.letters += 1
        candidate.node = _child(spelling.tree, candidate.node, letter)
        candidate.hot_node = _child(problem.hotwords.tree, candidate.hot_node, letter)
    candidate.score += _advance(problem, candidate)


@inline
def end_spelling(problem: Problem, candidate: Any, choice: int, may_drop: bool) -> int:
    """Return the word that the letters spell, or NONE, and go back to the roots.

    `choice` picks among the `count_words`. Letters that spell no word are dropped with `may_drop`,
    and otherwise make the score `-inf`.
    """
    tree, hot = problem.spelling.tree, problem.hotwords.tree
    hot_word = hot.nodes[candidate.hot_node].first_word
    word = NONE
    candidate.score -= _advance(problem, candidate)
    if count_words(problem, candidate):
        at = tree.nodes[candidate.node].first_word + choice
        word = tree.word[at]
        candidate.score += tree.weight[at]
    elif hot_word < hot.nodes[candidate.hot_node + 1].first_word:
        word = hot.word[hot_word]
    elif candidate.letters and problem.spelling.letter_weight > -np.inf:
        word = UNLISTED
        candidate.score += problem.spelling.letter_weight * candidate.letters
    elif candidate.letters and not may_drop:
        candidate.score = -np.inf
    candidate.node = candidate.hot_node = candidate.letters = 0
    return word


@inline
def score_word(problem: Problem, candidate: Any, word: int) -> int:
    """Score `word`, and return it as the trace keeps it: UNLISTED if the vocabulary lacks it."""
    if word == NONE:
        return NONE
    scoring, hotwords = problem.scoring, problem.hotwords
    other = len(scoring.bonus) - 1
    entry = word if 0 <= word < other else other
    bonus, model_word = scoring.bonus[entry], scoring.model_word[entry]
    if word >= other:
        bonus, model_word = hotwords.bonus[word - other], hotwords.model_word[word - other]
    earned, phrase = follow(hotwords.phrases, wide(candidate.phrase), word)
    candidate.score += bonus + earned
    candidate.phrase = phrase
    _apply_model(problem, candidate, wide(model_word))
    return UNLISTED if entry == other else word


@inline
def score_end(problem: Problem, candidate: Any) -> None:
    """Score the sentence's end, and take back the bonus of an unfinished phrase."""
    refund, _ = follow(problem.hotwords.phrases, wide(candidate.phrase), wide(NONE))
    candidate.score += refund
    _apply_model(problem, candidate, problem.scoring.end)
    candidate.phrase = candidate.history = 0


@inline
def _apply_model(problem: Problem, candidate: Any, word: int) -> None:
    weight, history = follow(problem.scoring.model, wide(candidate.history), word)
    candidate.score += problem.scoring.model_weight * weight
    candidate.history = history
