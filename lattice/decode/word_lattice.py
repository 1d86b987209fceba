"""A finished trace as a graph of words, in which each sequence of words has one path.

The trace has a way for every alignment and spelling. They are merged by the subset construction,
run backwards: a state of the lattice is the set of places at which the words ahead can begin, each
with how far it is behind the best of them.
"""

import contextlib
import heapq
import itertools
import math
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from lattice.decode.keys import CUT
from lattice.decode.nbest import best_ways
from lattice.decode.reading import Event
from lattice.decode.vocabulary import Vocabulary
from lattice.graphs.graph import Graph
from lattice.graphs.symbols import SymbolTable
from lattice.kernels.interface.search import MEETING, NONE

_Subset = tuple[tuple[int, float], ...]
"""Links at which a word ends, or NONE for the start, in rising order and with their deficits."""
_Arc = tuple[_Subset, _Subset, bytes, float]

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


class _Link(NamedTuple):
    """An event, or a part of one whose output has several words or spaces."""

    before: int
    rival: int
    deficit: float
    letters: (
        bytes | None
    )  # None between words, and none in a meeting. A whole word's are its digits.


class _TooLargeError(Exception):
    """Ends an attempt with too wide a beam."""


def word_lattice(
    trace: list[Event], last: int, score: float, vocabulary: Vocabulary, beam: float, work: int
) -> WordLattice:
    """Return the ways to the event `last`, which has that `score`, that lie within `beam`.

    Flat scores put countless words within any beam. If the lattice takes more than `work` steps to
    make, it gets the widest of the narrower beams that does not.
    """

    links, end = _links(trace, last, vocabulary)

    def within(beam: float) -> WordLattice:
        final, arcs = _Determiniser(links, beam, work).run(end)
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
    before: dict[tuple[_Subset, bytes], _Subset] = {}
    starts: dict[_Subset, float] = {}
    for deficit, way in itertools.islice(best_ways(trace, last, vocabulary), _TIES):
        state = final
        parts = [part for at in reversed(way) for part in _parts(trace[at], vocabulary)]
        for word in reversed(b"".join(b" " if each is None else each for each in parts).split()):
            # In place of links, a state has a number that falls as it lies further back.
            state = before.setdefault((state, word), ((NONE - 1 - len(before), 0.0),))
        starts[state] = deficit

    def marked(state: _Subset) -> _Subset:
        return ((NONE, starts[state]), *state) if state in starts else state

    return marked(final), [(marked(src), marked(dst), w, 0.0) for (dst, w), src in before.items()]


def _parts(event: Event, vocabulary: Vocabulary) -> list[bytes | None]:
    """Return the `letters` of an event's links."""
    if not vocabulary.is_text:
        return [None, b"%d" % event.word] if event.word >= 0 else []
    runs = re.split(rf"[\s{CUT}]+", vocabulary.pieces[event.output] if event.output >= 0 else "")
    parts = [part for run in runs for part in (None, run.encode(errors="surrogateescape"))]
    return [part for part in parts[1:] if part != b""]


def _links(trace: list[Event], last: int, vocabulary: Vocabulary) -> tuple[list[_Link], int]:
    """Return the trace as links, and the last link of the event `last`."""
    links, ends = list[_Link](), {NONE: NONE}
    for at, event in enumerate(trace):
        ends[at] = ends[event.before]
        for letters in [b""] if event.output == MEETING else _parts(event, vocabulary):
            links.append(_Link(ends[at], ends[event.rival], event.deficit, letters))
            ends[at] = len(links) - 1
    return links, ends[last]


def empty_lattice(vocabulary: Vocabulary) -> Graph:
    return Graph.from_arcs([], final=[], symbols=vocabulary.symbols)


class _Determiniser:
    def __init__(self, links: list[_Link], beam: float, work: int) -> None:
        self._links, self._beam, self._work_left = links, beam, work + len(links)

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

    def _words_before(self, state: _Subset, room: float) -> dict[bytes, dict[int, float]]:
        """Return each word that ends at `state`, with where it can begin and at what deficit."""
        words: dict[bytes, dict[int, float]] = defaultdict(dict)
        for end, owed in state:
            if end == NONE or (owed > 0 and owed > room):
                continue
            for (at, letters), deficit in self._word_ends_before(end, True, room - owed).items():
                begins = words[letters]
                begins[at] = min(owed + deficit, begins.get(at, math.inf))
        return words

    def _word_ends_before(
        self, last: int, in_word: bool, room: float
    ) -> dict[tuple[int, bytes], float]:
        """Return the ends of words from `last` back. If that is `in_word`, pass and spell it."""
        queue, seen = [(0.0, last, b"", in_word)], set()
        found: dict[tuple[int, bytes], float] = {}
        while queue:
            deficit, at, letters, in_word = heapq.heappop(queue)
            while (at, letters, in_word) not in seen:
                seen.add((at, letters, in_word))
                self._work_left -= 1
                if self._work_left < 0:
                    raise _TooLargeError
                if at == NONE or ((link := self._links[at]).letters and not in_word):
                    found.setdefault((at, letters), deficit)
                    break
                if link.letters is None:
                    in_word = False
                elif link.letters:
                    letters = link.letters + letters
                elif deficit + link.deficit <= room:
                    heapq.heappush(queue, (deficit + link.deficit, link.rival, letters, in_word))
                at = link.before
        return found


def _subset(deficits: dict[int, float]) -> _Subset:
    least = min(deficits.values())
    return tuple((at, round(deficits[at] - least, _DECIMALS)) for at in sorted(deficits))


def _as_graph(final: _Subset, arcs: list[_Arc], score: float, vocabulary: Vocabulary) -> Graph:
    """States are numbered by their latest links, so every arc leads to a higher one."""
    states = sorted({final, *(src for src, *_ in arcs)}, key=lambda state: state[::-1])
    number = {state: at for at, state in enumerate(states)}
    words = [word for _, _, word, _ in arcs]
    if vocabulary.pieces:
        texts = [
            vocabulary.as_listed(word.decode(errors="replace"))
            if vocabulary.is_text
            else vocabulary.words[int(word)]
            for word in words
        ]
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
