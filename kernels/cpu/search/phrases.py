"""The automaton of hotwords. It is built by a kernel, as each call may bring new ones."""

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.search.order import first_at_least
from lattice.kernels.cpu.search.records import wide
from lattice.kernels.interface.search import PHRASE, Phrases


@inline
def follow_phrases(phrases: Phrases, state: int, symbol: int) -> int:
    """Return the state after `symbol`."""
    while True:
        begin, end = phrases.states[state].first_child, phrases.states[state + 1].first_child
        child = first_at_least(phrases.symbol, wide(begin), wide(end), symbol)
        if child < end and phrases.symbol[child] == symbol:
            return child
        if state == 0:
            return 0
        state = wide(phrases.states[state].shorter)


def build_phrases(
    symbols: Array, first: Array, bonuses: Array, hopes: Array, boundary: int
) -> Phrases:
    """The interface's `Searcher.phrases`."""
    states, symbol = np.zeros(len(symbols) + 2, PHRASE), np.zeros(len(symbols) + 1, np.int32)
    scratch = np.empty((3, len(symbol)), np.int64)
    lengths = np.add.reduceat(symbols != boundary, first[:-1], dtype=np.int64)
    count = _build(symbols, first, bonuses, hopes / lengths, boundary, scratch, states, symbol)
    return Phrases(states[: count + 1], symbol[:count])


@kernel
def _build(
    symbols: Array,
    first: Array,
    bonuses: Array,
    slopes: Array,
    boundary: int,
    scratch: Array,
    states: Array,
    symbol: Array,
) -> int:
    """Make the states breadth first, and return their number. `slopes` is hope for each letter."""
    # The phrases from `low` to `high` go on from a state, and it has read `done` of their symbols.
    low, high, done = scratch[0], scratch[1], scratch[2]
    low[0], high[0], done[0] = 0, len(bonuses), 0
    phrases, at, count = Phrases(states, symbol), 0, 1
    while at < count:
        parent, phrase = states[at], low[at]
        parent.first_child = count
        while phrase < high[at]:
            state, letter = states[count], wide(symbols[first[phrase] + done[at]])
            symbol[count], done[count] = letter, done[at] + 1
            state.shorter = follow_phrases(phrases, wide(parent.shorter), letter) if at else 0
            suffix = states[state.shorter]
            state.depth = parent.depth + (letter != boundary)
            state.finished, state.earned, state.hope = suffix.finished, suffix.earned, suffix.hope
            if first[phrase] + done[count] == first[phrase + 1]:
                state.finished = state.depth
                state.earned += bonuses[phrase]
                phrase += 1
            low[count] = phrase
            while phrase < high[at] and symbols[first[phrase] + done[at]] == letter:
                state.hope = max(state.hope, slopes[phrase] * state.depth)
                phrase += 1
            high[count] = phrase
            count += 1
        at += 1
    states[count].first_child = count
    return count
