"""A finished trace as a graph of words, in which each sequence of words has one path.

The trace has a way for every alignment and spelling. They are merged by the subset construction,
run backwards: a state of the lattice is the set of events at which the words ahead can begin, each
with how far it is behind the best of them.
"""

import contextlib
import heapq
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from lattice.decode.nbest import best_ways
from lattice.decode.reading import Event
from lattice.decode.tokens import as_text
from lattice.decode.vocabulary import Vocabulary
from lattice.graphs.graph import Graph
from lattice.graphs.symbols import SymbolTable
from lattice.kernels.interface.search import MEETING, NONE, UNLISTED

_Subset = tuple[tuple[int, float], ...]
"""Events at which a word ends, or NONE for the start, in rising order and with their deficits."""
_Arc = tuple[_Subset, _Subset, int | str, float]

_DECIMALS = 10
"""Deficits that differ only by rounding must not make two states of one."""
_NARROWER_BEAMS = (
    0.0,
    0.25,
    0.5,
    1.0,
    1.5,
    2.0,
    3.0,
    4.0,
    5.0,
    6.0,
    8.0,
    10.0,
    12.0,
    16.0,
    24.0,
    32.0,
)
_TIES = 100
"""So many hypotheses are kept if even those that tie for the best are too many."""


class WordLattice(NamedTuple):
    graph: Graph
    beam: float  # It has every hypothesis that the trace has within this of the best.


class _TooLargeError(Exception):
    """Ends an attempt with too wide a beam."""


def word_lattice(
    trace: list[Event], last: int, score: float, vocabulary: Vocabulary, beam: float, work: int
) -> WordLattice:
    """Return the ways to the event `last`, which has that `score`, that lie within `beam`.

    Flat scores put countless words within any beam. If the lattice takes more than `work` steps to
    make, it gets the widest of the narrower beams that does not.
    """

    def within(beam: float) -> WordLattice:
        final, arcs = _Determiniser(trace, vocabulary, beam, work).run(last)
        return WordLattice(_as_graph(final, arcs, score, vocabulary), beam)

    with contextlib.suppress(_TooLargeError):
        return within(beam)
    widest = None
    with contextlib.suppress(_TooLargeError):
        for narrower in itertools.takewhile(beam.__gt__, _NARROWER_BEAMS):
            widest = within(narrower)
    return widest or WordLattice(_as_graph(*_tree(trace, last, vocabulary), score, vocabulary), 0.0)


def _tree(trace: list[Event], last: int, vocabulary: Vocabulary) -> tuple[_Subset, list[_Arc]]:
    """Return the final state and the arcs of the best few ways, which share only their ends."""
    final: _Subset = ((0, 0.0),)
    before: dict[tuple[_Subset, int | str], _Subset] = {}
    starts: dict[_Subset, float] = {}
    for deficit, way in itertools.islice(best_ways(trace, last, vocabulary), _TIES):
        state = final
        for word in _words_backwards([trace[at] for at in way], vocabulary):
            # In place of events, a state has a number that falls as it lies further back.
            state = before.setdefault((state, word), ((NONE - 1 - len(before), 0.0),))
        starts[state] = deficit

    def marked(state: _Subset) -> _Subset:
        return ((NONE, starts[state]), *state) if state in starts else state

    return marked(final), [(marked(src), marked(dst), w, 0.0) for (dst, w), src in before.items()]


def _words_backwards(way: list[Event], vocabulary: Vocabulary) -> list[int | str]:
    """Return the words of `way`, which lists its last event first: numbers, or else letters."""
    words: list[int | str] = []
    for event in way:
        if event.output >= 0 and words and isinstance(words[-1], str):
            words[-1] = vocabulary.pieces[event.output] + words[-1]
        if event.word != NONE:
            words.append("" if event.word == UNLISTED else event.word)
    return words


def empty_lattice(vocabulary: Vocabulary) -> Graph:
    return Graph.from_arcs([], final=[], symbols=vocabulary.symbols)


class _Determiniser:
    def __init__(self, trace: list[Event], vocabulary: Vocabulary, beam: float, work: int) -> None:
        self._trace, self._pieces, self._beam = trace, vocabulary.pieces, beam
        self._work_left = work + len(trace)

    def run(self, last: int) -> tuple[_Subset, list[_Arc]]:
        """Return the final state and the arcs. The states nearest the best way come first."""
        ends = self._word_ends_before(last, False, self._beam)
        final = _subset({at: deficit for (at, _), deficit in ends.items()})
        queue, done, arcs = [(0.0, final)], set(), []
        while queue:
            behind, state = heapq.heappop(queue)
            if state in done:
                continue
            done.add(state)
            for word, begins in self._words_before(state, self._beam - behind).items():
                before, cost = _subset(begins), min(begins.values())
                arcs.append((before, state, word, cost))
                heapq.heappush(queue, (behind + cost, before))
        return final, arcs

    def _words_before(self, state: _Subset, room: float) -> dict[int | str, dict[int, float]]:
        """Return each word that ends at `state`, with where it can begin and at what deficit."""
        words: dict[int | str, dict[int, float]] = defaultdict(dict)
        for end, owed in state:
            if end == NONE or (owed > 0 and owed > room):
                continue
            event = self._trace[end]
            is_spelled = event.word == UNLISTED
            found = self._word_ends_before(event.before, is_spelled, room - owed)
            for (at, letters), deficit in found.items():
                begins = words[letters if is_spelled else event.word]
                begins[at] = min(owed + deficit, begins.get(at, math.inf))
        return words

    def _word_ends_before(
        self, last: int, is_spelled: bool, room: float
    ) -> dict[tuple[int, str], float]:
        """Return the latest ends of words from `last` back, with the letters since if asked for."""
        queue, seen = [(0.0, last, "")], set()
        found: dict[tuple[int, str], float] = {}
        while queue:
            deficit, at, letters = heapq.heappop(queue)
            while (at, letters) not in seen:
                seen.add((at, letters))
                self._work_left -= 1
                if self._work_left < 0:
                    raise _TooLargeError
                event = None if at == NONE else self._trace[at]
                if event and event.output == MEETING and deficit + event.deficit <= room:
                    heapq.heappush(queue, (deficit + event.deficit, event.rival, letters))
                elif event and event.output >= 0 and is_spelled:
                    letters = self._pieces[event.output] + letters
                if event is None or event.word != NONE:
                    found.setdefault((at, letters), deficit)
                    break
                at = event.before
        return found


def _subset(deficits: dict[int, float]) -> _Subset:
    least = min(deficits.values())
    return tuple((at, round(deficits[at] - least, _DECIMALS)) for at in sorted(deficits))


def _as_graph(final: _Subset, arcs: list[_Arc], score: float, vocabulary: Vocabulary) -> Graph:
    """States are numbered by their latest events, so every arc leads to a higher one."""
    states = sorted({final, *(src for src, *_ in arcs)}, key=lambda state: state[::-1])
    number = {state: at for at, state in enumerate(states)}
    words = [word for _, _, word, _ in arcs]
    if vocabulary.pieces:
        texts = [as_text(w) if isinstance(w, str) else vocabulary.words[w] for w in words]
        symbols = SymbolTable(sorted(set(texts)))
        labels = symbols.encode(texts)
    else:
        labels = [vocabulary.labels[int(word)] for word in words]
    return Graph(
        src=[number[src] for src, *_ in arcs],
        dst=[number[dst] for _, dst, *_ in arcs],
        label=labels,
        weight=[0.0 - cost for *_, cost in arcs],
        start=[0.0 - dict(state).get(NONE, math.inf) for state in states],
        final=np.where(np.arange(len(states)) == number[final], score, -np.inf),
        symbols=symbols if vocabulary.pieces else vocabulary.symbols,
    )
