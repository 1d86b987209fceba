"""The searches through one sequence. They call no model, but say what they need of it.

A node is a frame and the tokens so far. Nodes are taken in the order of their frames, and then of
their lengths. So all paths into a node are added up before it moves on, and only nodes that are
as far on can prune it. What a search does depends neither on its batch nor on a stream's chunks.
"""

import math
import sys
from functools import reduce
from itertools import count, repeat
from operator import add, attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from lattice.decode.hotwords import MOST_HOPE
from lattice.decode.token_scorer import TokenScorer
from lattice.decode.transducer.model import Choices
from lattice.decode.transducer.nodes import Node, Prefix, Trace
from lattice.limits import limit_on, require_within

_Option = tuple[float, float, int, float]
"""What a token gains in all, its log-probability, its class, and the hope after it."""

_CANDIDATES_IN_A_NODE = 32
"""A node takes the memory of so many of the graph search's candidates, which the limit counts."""
_CLASSES_FOR_BONUSES, _REACH_FOR_BONUSES = 64, 8.0
"""Unless the beam is wider, no bonus can bring a token that lies further down or behind."""
_LOWEST = -sys.float_info.max
_ONE_FRAME = [(0.0, 1)]
_SCORE, _PLACE, _FIRST = attrgetter("score"), attrgetter("place"), itemgetter(0)


class Rules(NamedTuple):
    blank: int
    durations: tuple[int, ...]  # none without TDT
    token_frames: int  # without TDT, how far a token advances
    max_symbols: int
    beam: float
    max_active: int
    exact_end: bool
    token_credit: float


def _with_hope(option: _Option) -> float:
    return option[0] + option[3]


def _log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high + math.log1p(math.exp(low - high)) if low > -math.inf else high


class BeamSearch:
    def __init__(self, rules: Rules, scorers: list[TokenScorer]) -> None:
        """The first of the `scorers` has the hotwords."""
        self.rules, self.scorers, self.limit = rules, scorers, limit_on("candidates")
        self.has_bonuses = not all(each.is_indifferent for each in scorers)
        root = Prefix(None, rules.blank, 0.0)
        root.text = [each.start(1) for each in scorers]
        root.bonuses = sum(float(each["score"][0, 0]) for each in root.text)
        most, reach = self._plain_classes()
        self.classes = (most, reach)
        """How many of a node's classes it needs, and how far below the best they may lie."""
        if self.has_bonuses:
            self.classes = max(most, _CLASSES_FOR_BONUSES), max(rules.beam, _REACH_FOR_BONUSES)
        self.nodes = {(0, root): Node(0, root, 0.0, None, 0)}
        self.needed: list[Node] = []
        """The nodes that move next. `advance` cannot go on without their choices."""
        self.likely: list[Node] = []
        """Those, and the others that have not been pruned so far."""

    def advance(self, frames: int) -> None:
        """Go on until a choice is not known, or until `needed` is empty at the end of `frames`."""
        while True:
            for node in self.needed:
                if node.frame not in node.prefix.choices:
                    return
            for node in self.needed:
                self._move(node, node.prefix.choices.pop(node.frame))
                if (size := len(self.nodes) * _CANDIDATES_IN_A_NODE) > self.limit:
                    require_within("candidates", size, "the search holds as much as {} candidates")
            self.likely = self._survivors()
            place = min(map(_PLACE, self.likely), default=(frames, 0))
            if place[0] >= frames:
                self.needed = []
                return
            self.needed = [each for each in self.likely if each.place == place]
            self.nodes = {key: each for key, each in self.nodes.items() if each.place > place}

    def is_predicted(self) -> bool:
        """Return whether the joiner is all that `advance` waits for."""
        return all(each.prefix.prediction for each in self.needed)

    def endings(self, frames: int, is_final: bool) -> list[Node]:
        """Return a node for each token sequence that has reached `frames`, best first."""
        merged: dict[Prefix, Node] = {}
        for node in sorted(self.nodes.values(), key=_SCORE, reverse=True):
            score = node.score if node.frame >= frames else -math.inf
            if is_final and self.rules.exact_end and frames:
                score = node.by_blank if node.frame == frames else -math.inf
            if node.prefix in merged:
                merged[node.prefix].score = _log_add(merged[node.prefix].score, score)
            elif score > -math.inf:
                merged[node.prefix] = Node(frames, node.prefix, score, node.trace, 0)
        found = list(merged.values())
        totals = np.array([each.acoustic + each.prefix.bonuses for each in found])
        for at, scorer in enumerate(
            self.scorers if is_final and found and self.has_bonuses else ()
        ):
            totals += scorer.end(np.concatenate([each.prefix.text[at] for each in found]))
        return [found[at] for at in np.argsort(-totals, kind="stable")]

    def _plain_classes(self) -> tuple[int, float]:
        return self.rules.max_active, self.rules.beam

    def _survivors(self) -> list[Node]:
        """An unfinished hotword keeps a node alive, but in no other's place."""
        nodes, most = sorted(self.nodes.values(), key=_SCORE, reverse=True), self.rules.max_active
        floor = nodes[0].score - self.rules.beam if nodes else 0.0
        kept = [each for each in nodes[:most] if each.score >= floor]
        if self.has_bonuses:
            others = [each for each in nodes[len(kept) :] if each.prefix.hope]
            others.sort(key=lambda each: -each.score - each.prefix.hope)
            kept += [each for each in others[:most] if each.score + each.prefix.hope >= floor]
        return kept

    def _move(self, node: Node, choices: Choices) -> None:
        rules, prefix, frame = self.rules, node.prefix, node.frame
        (tokens, blank, scores), options = choices, []
        skips, blank_skips = [(0.0, rules.token_frames)], _ONE_FRAME
        if scores:
            skips = list(zip(scores, rules.durations, strict=False))
            blank_skips = [each for each in skips if each[1]]
        best = blank + max(blank_skips)[0]
        if node.symbols == rules.max_symbols:
            if best == -math.inf:  # The frame must end, even if the model forbids that.
                blank, blank_skips, best = 0.0, _ONE_FRAME, 0.0
        elif tokens:
            options = self._options(prefix, tokens, rules.max_active)
            best = max(best, options[0][0] + max(scores or (0.0,)))
        # The further a node is behind, the less may its moves fall short of its best.
        behind = max(self.likely[0].score - node.score - prefix.hope, 0.0)
        floor = max(min(best - rules.beam + behind, best), _LOWEST)
        for gain, score, token, hope in options:
            for skip, duration in skips:
                if gain + skip + hope >= floor:
                    child = prefix.children.get(token) or self._child(prefix, token, gain - score)
                    trace = node.trace, token, frame, duration, score
                    symbols = 0 if duration else node.symbols + 1
                    self._arrive(frame + duration, child, node.score + gain + skip, trace, symbols)
        for skip, duration in blank_skips:
            if blank + skip + prefix.hope >= floor:
                total = node.score + blank + skip
                reached = self._arrive(frame + duration, prefix, total, node.trace, 0)
                if rules.exact_end:
                    reached.by_blank = _log_add(reached.by_blank, total)

    def _options(self, prefix: Prefix, tokens: list[tuple[float, int]], most: int) -> list[_Option]:
        """Return the `most` best tokens, best first, and as many more that hotwords hope for."""
        if prefix.credit is None:
            prefix.credit = min(-tokens[0][0], self.rules.token_credit)
        credit, offers = prefix.credit, prefix.offers
        if not self.has_bonuses:
            return [(score + credit, score, token, 0.0) for score, token in tokens]
        if new := [token for _, token in tokens if token not in offers]:
            pairs = zip(self.scorers, prefix.text, strict=True)
            found = [each.extend(state.repeat(len(new), 0), new) for each, state in pairs]
            bonuses, hopes, states = zip(*found, strict=True)
            rows = zip(reduce(add, bonuses).tolist(), hopes[0].tolist(), repeat(states), count())
            offers.update(zip(new, rows, strict=True))
        # A hotword's whole bonus would prune the nodes that have spelled it and await theirs.
        options = [
            (score + credit + min(offers[token][0], MOST_HOPE), score, token, offers[token][1])
            for score, token in tokens
        ]
        options.sort(key=_FIRST, reverse=True)
        hopeful = [each for each in options[most:] if each[3]]
        return options[:most] + sorted(hopeful, key=_with_hope, reverse=True)[:most]

    def _child(self, prefix: Prefix, token: int, gain: float) -> Prefix:
        child = prefix.children[token] = Prefix(prefix, token, gain)
        if self.has_bonuses:
            bonus, child.hope, states, row = prefix.offers[token]
            child.bonuses, child.text = (
                prefix.bonuses + bonus,
                [each[row : row + 1] for each in states],
            )
        return child

    def _arrive(self, frame: int, prefix: Prefix, score: float, trace: Trace, symbols: int) -> Node:
        node = self.nodes.get((frame, prefix))
        if node is None:
            node = self.nodes[frame, prefix] = Node(frame, prefix, score, trace, symbols)
            return node
        node.score = _log_add(node.score, score)
        node.symbols = symbols and min(node.symbols, symbols)
        if score > node.best:
            node.best, node.trace = score, trace
        return node


class GreedySearch(BeamSearch):
    """There is one node. The model alone chooses between the blank and a token."""

    def _plain_classes(self) -> tuple[int, float]:
        return 1, 0.0

    def _move(self, node: Node, choices: Choices) -> None:
        (tokens, blank, scores), rules, frame = choices, self.rules, node.frame
        skip = max(scores, default=0.0)
        duration = rules.durations[scores.index(skip)] if scores else rules.token_frames
        # Of equal classes the first wins, as in `argmax`.
        if not tokens or (blank, -rules.blank) > (tokens[0][0], -tokens[0][1]):
            self._arrive(
                frame + (duration or 1), node.prefix, node.score + blank + skip, node.trace, 0
            )
            return
        gain, score, token, _ = max(self._options(node.prefix, tokens, 1), key=_with_hope)
        child = self._child(node.prefix, token, gain - score)
        trace = node.trace, token, frame, duration, score
        duration = duration or int(node.symbols + 1 == rules.max_symbols)
        symbols = 0 if duration else node.symbols + 1
        self._arrive(frame + duration, child, node.score + gain + skip, trace, symbols)
