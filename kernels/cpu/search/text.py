"""Reading an output's characters: as words of the vocabulary, and apart from that as hotwords.

The hotwords read letters, with one BOUNDARY on each side of a word or a mark. There is none beside
the letters of a script without spaces. A mark that no phrase has there is skipped.
"""

from typing import Any

import numpy as np

from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.search.order import mix
from lattice.kernels.cpu.search.phrases import follow_phrases
from lattice.kernels.cpu.search.records import wide
from lattice.kernels.cpu.search.words import (
    apply_model,
    child,
    count_words,
    end_spelling,
    guess,
    score_word,
    word_node,
)
from lattice.kernels.interface.search import (
    APOSTROPHE,
    BOUNDARY,
    BYTE,
    CUT,
    LETTER,
    MARK,
    NONE,
    OUTSIDE,
    SPACE,
    UNSPACED,
    Alphabet,
    Problem,
)

_REPLACEMENT = 0xFFFD
_SURE = 3
"""After so many of a hotword's letters, hope makes up for all that its word is guessed to cost."""


@inline
def place_of(candidate: Any) -> Any:
    """Return its `place`. Outside the tree, the guess has paid for the letters."""
    letters = candidate.letters * (candidate.core != OUTSIDE)
    bits = mix(
        mix(0, _pair(candidate.node, candidate.core)), _pair(candidate.history, candidate.phrase)
    )
    bits = mix(
        mix(bits, _pair(candidate.hot_node, letters)), _pair(candidate.credit, candidate.last)
    )
    return mix(bits, _pair(candidate.opening, candidate.pending))


@inline
def _pair(high: int, low: int) -> int:
    return (wide(high) << 32) + low


@inline
def read_output(problem: Problem, candidate: Any, output: int, choice: int) -> tuple[int, int]:
    """Score `output`. Return the last word that it ends or NONE, and how many choices there are.

    The text may be read in several ways, as when two words have one spelling. `choice` picks one.
    """
    scoring, word, choices = problem.scoring, output, 1
    candidate.modelled = 0.0
    if len(problem.spelling.has_letters):
        word, choices = _read_text(problem, candidate, output, choice, False)
    else:
        score_word(problem, candidate, output)
    if len(scoring.model_output):
        candidate.score += scoring.output_bonus[output]
        apply_model(problem, candidate, wide(scoring.model_output[output]))
    if len(problem.hotwords.phrases.symbol) > 1:
        candidate.hope = _hope(problem, candidate)
    candidate.place = place_of(candidate)
    return word, choices


@inline
def read_end(problem: Problem, candidate: Any, choice: int, may_drop: bool) -> tuple[int, int]:
    """As `read_output`, for the sentence's end. With `may_drop`, it may end within a word."""
    space, word, choices = len(problem.spelling.has_letters), NONE, 1
    candidate.modelled = 0.0
    if space:
        word, choices = _read_text(problem, candidate, space, choice, may_drop)
    if candidate.node or candidate.in_debt:
        candidate.score = -np.inf
    apply_model(problem, candidate, problem.scoring.end)
    candidate.place = candidate.hope = 0
    return word, choices


@inline
def _read_text(
    problem: Problem, candidate: Any, output: int, choice: int, may_drop: bool
) -> tuple[int, int]:
    spelling, word, choices = problem.spelling, wide(NONE), wide(1)
    has_phrases = problem.hotwords.reads_text and len(problem.hotwords.phrases.symbol) > 1
    candidate.score -= guess(problem, candidate, wide(candidate.letters))
    for at in range(spelling.first[output], spelling.first[output + 1]):
        character = _complete(spelling.alphabet, candidate, wide(spelling.text[at]))
        if character == NONE:
            continue
        kind = wide(spelling.alphabet.characters[character].kind)
        if has_phrases and _is_boundary(candidate.last, kind):
            _match(problem, candidate, BOUNDARY)
            _spare_letters(problem, candidate)
        if _ends_word(problem, candidate, character, kind, may_drop):
            ended, count = _end_word(problem, candidate, kind, choice * (choices == 1), may_drop)
            word, choices = word if ended == NONE else ended, count if choices == 1 else choices
        if kind < SPACE:
            _spell(problem, candidate, character, kind)
            if has_phrases:
                _match_character(problem, candidate, character, kind)
        if kind != CUT:
            candidate.last = kind
    candidate.score += guess(problem, candidate, wide(candidate.letters))
    return word, choices


@inline
def _complete(alphabet: Alphabet, candidate: Any, character: int) -> int:
    """Return `character`, or the one that this byte completes, or NONE if more bytes must come."""
    pending, candidate.pending = wide(candidate.pending), 0
    if alphabet.characters[character].kind != BYTE:
        return character
    byte = character & 0xFF
    if byte >= 0xC0:
        lacking = 1 + (byte >= 0xE0) + (byte >= 0xF0)
        candidate.pending = (byte & (0x3F >> lacking)) << 2 | lacking
        return NONE
    bits, lacking = (pending >> 2) << 6 | (byte & 0x3F), (pending & 3) - 1
    if lacking > 0:
        candidate.pending = bits << 2 | lacking
        return NONE
    is_text = lacking == 0 and bits < len(alphabet.characters) and bits >> 11 != 0xD800 >> 11
    return bits if is_text else _REPLACEMENT


@inline
def _letter(alphabet: Alphabet, character: int, at: int) -> int:
    entry = alphabet.characters[character]
    return wide(alphabet.letters[entry.first + at]) if entry.size else character


@inline
def _ends_word(problem: Problem, candidate: Any, character: int, kind: int, may_drop: bool) -> bool:
    """Return whether the word before `character` ends there."""
    if kind >= SPACE:  # A second space, within an entry of several words, changes nothing.
        return bool(candidate.last != SPACE or may_drop)
    is_seam = candidate.last == MARK or (candidate.last <= UNSPACED and candidate.last != kind)
    if kind > UNSPACED or candidate.node == 0 or not is_seam:
        return False
    letter = _letter(problem.spelling.alphabet, character, 0)
    return (
        child(problem.spelling.tree, wide(candidate.node), letter) == OUTSIDE
        and child(problem.hotwords.tree, wide(candidate.hot_node), letter) == OUTSIDE
    )


@inline
def _end_word(
    problem: Problem, candidate: Any, kind: int, choice: int, may_drop: bool
) -> tuple[int, int]:
    """Return the word or NONE, and how many choices there are.

    At a space within a listed entry of several words, the last choice is to go on with that entry.
    """
    tree, node = problem.spelling.tree, word_node(problem, candidate)
    inner = child(tree, wide(candidate.node), BOUNDARY) if kind == SPACE else OUTSIDE
    words = max(count_words(tree, node), 1)
    if inner != OUTSIDE and choice == words:
        candidate.node = candidate.core = inner
        candidate.hot_node = OUTSIDE
        return NONE, words + 1
    word = end_spelling(problem, candidate, node, min(choice, words - 1), may_drop)
    if word != NONE:
        score_word(problem, candidate, word)
    return word, words + (inner != OUTSIDE)


@inline
def _spell(problem: Problem, candidate: Any, character: int, kind: int) -> None:
    alphabet, tree = problem.spelling.alphabet, problem.spelling.tree
    is_mark = kind == MARK or (kind == APOSTROPHE and problem.spelling.has_quotes)
    for at in range(max(alphabet.characters[character].size, 1)):
        letter = _letter(alphabet, character, at)
        if is_mark and candidate.node == 0:
            candidate.opening = letter
            continue
        candidate.node = child(tree, wide(candidate.node), letter)
        hot_node = child(problem.hotwords.tree, wide(candidate.hot_node), letter)
        if not is_mark or count_words(tree, wide(candidate.node)):
            candidate.core = candidate.node
        if not is_mark or hot_node != OUTSIDE:
            candidate.hot_node = hot_node
        candidate.letters += not is_mark


@inline
def _is_boundary(last: int, kind: int) -> bool:
    """Return whether the hotwords read a BOUNDARY between characters of these kinds."""
    if (kind == UNSPACED) | (kind == SPACE):
        return (last != UNSPACED) & (last != SPACE)
    return kind != CUT and (kind != LETTER or last != LETTER)


@inline
def _match(problem: Problem, candidate: Any, symbol: int) -> None:
    phrases = problem.hotwords.phrases
    if symbol != BOUNDARY or phrases.symbol[candidate.phrase] != BOUNDARY:
        depth = phrases.states[candidate.phrase].depth + (symbol != BOUNDARY)
        candidate.phrase = follow_phrases(phrases, wide(candidate.phrase), symbol)
        state = phrases.states[candidate.phrase]
        candidate.score += state.earned
        if state.finished:
            candidate.in_debt = False
        elif candidate.in_debt and state.depth < depth:
            candidate.score = -np.inf


@inline
def _match_character(problem: Problem, candidate: Any, character: int, kind: int) -> None:
    alphabet, phrases = problem.hotwords.alphabet, problem.hotwords.phrases
    for at in range(max(alphabet.characters[character].size, 1)):
        letter = _letter(alphabet, character, at)
        if kind < MARK or follow_phrases(phrases, wide(candidate.phrase), letter):
            _match(problem, candidate, letter)
    _spare_letters(problem, candidate)


@inline
def _spare_letters(problem: Problem, candidate: Any) -> None:
    """Take a finished phrase's letters out of the charge for unlisted words, paid or still due."""
    weight = problem.spelling.letter_weight
    state = problem.hotwords.phrases.states[candidate.phrase]
    if weight == -np.inf:
        return
    candidate.credit = min(candidate.credit, max(state.depth - candidate.letters, 0))
    if state.finished:
        own = min(candidate.letters, state.finished)
        earlier = min(candidate.credit, state.finished - own)
        candidate.letters -= own
        candidate.credit -= earlier
        candidate.score -= weight * earlier


@inline
def _hope(problem: Problem, candidate: Any) -> float:
    """Return its phrase's hope, and what finishing the phrase would spare it."""
    hotwords, weight = problem.hotwords, problem.spelling.letter_weight
    state = hotwords.phrases.states[candidate.phrase]
    hope: float = state.hope + hotwords.hope[candidate.hot_node]
    if hotwords.reads_text and state.depth >= max(candidate.letters, 2) and weight < 0:
        share = min((state.depth - 1) / (_SURE - 1), 1.0)
        hope -= share * min(guess(problem, candidate, wide(candidate.letters)), 0.0)
        hope -= weight * candidate.credit if candidate.credit else 0.0
    return hope if candidate.score > -np.inf else 0.0
