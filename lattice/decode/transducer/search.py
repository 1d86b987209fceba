"""The searches through one sequence. They call no model, but say what they need of it.

A node is a frame and the tokens so far. Nodes are taken in the order of their frames, and then of
their lengths. So all paths into a node are added up before it moves on, and only nodes that are
as far on can prune it. What a search does depends neither on its batch nor on a stream's chunks.
"""

import math
import sys
from functools import reduce
from operator import add, attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from lattice.decode.hotwords import MOST_HOPE
from lattice.decode.token_scorer import TokenScorer
from lattice.decode.transducer.model import Choices
from lattice.engine.validation import Array
from lattice.limits import limit_on, require_within

Trace = tuple[Any, int, int, int, float] | None
"""The trace before a path's last token; that token, its start, its end and its log-probability."""

_Option = tuple[float, float, "Prefix"]
"""What a token gains with its bonuses and without them, and where it leads."""

_CANDIDATES_IN_A_NODE = 32
"""A node takes the memory of so many of the graph search's candidates, which the limit counts."""
_REACH = 8.0
"""With a beam that is no wider, no bonus can bring a token that lies further behind."""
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


class Prefix:
    """A sequence of tokens, and all that depends on it alone.

    It keeps its children, so that each sequence exists once. Nothing keeps its parent.
    """

    __slots__ = (
        "before",
        "bonus",
        "children",
        "choices",
        "excess",
        "hope",
        "length",
        "prediction",
        "text",
        "token",
    )

    def __init__(self, token: int, length: int, before: Any) -> None:
        self.token, self.length = token, length
        self.before = before
        # A hotword's whole bonus would prune the nodes that have spelled it but await its payment.
        # So a token's bonus counts up to their hope, and the excess only in the results.
        self.bonus = self.excess = self.hope = 0.0
        self.prediction: Any = None  # Until the predictor has run, `before` is the parent's.
        self.text: list[Array]  # each scorer's state, if there are bonuses
        self.children: dict[int, Prefix] = {}
        self.choices: dict[int, Choices] = {}  # by frame

    def child(self, token: int) -> "Prefix":
        if (found := self.children.get(token)) is None:
            found = self.children[token] = Prefix(token, self.length + 1, self.prediction)
        return found


class Node:
    __slots__ = "best", "by_blank", "frame", "place", "prefix", "score", "symbols", "trace"

    def __init__(
        self, frame: int, prefix: Prefix, score: float, trace: Trace, symbols: int
    ) -> None:
        self.frame, self.prefix, self.place = frame, prefix, frame << 40 | prefix.length
        self.score = score  # of all its paths, with the prefix's bonus
        self.best, self.trace = score, trace  # of the likeliest move into it
        self.symbols = symbols  # the fewest tokens that a path has emitted at this frame
        self.by_blank = -math.inf  # for an exact end, the score of the paths that end in a blank


def _log_add(a: float, b: float) -> float:
    high, low = (a, b) if a > b else (b, a)
    return high + math.log1p(math.exp(low - high)) if low > -math.inf else high


class BeamSearch:
    def __init__(self, rules: Rules, scorers: list[TokenScorer]) -> None:
        """The first of the `scorers` has the hotwords."""
        self.rules, self.scorers, self.limit = rules, scorers, limit_on("candidates")
        self.has_bonuses = not all(each.is_indifferent for each in scorers)
        root = Prefix(rules.blank, 0, None)
        root.text = [each.start(1) for each in scorers]
        self.reach = max(rules.beam, _REACH) if self.has_bonuses else self._plain_reach()
        """How far below a node's best class the tokens that it tries may lie."""
        self.nodes = {(0, root): Node(0, root, 0.0, None, 0)}
        self.needed: list[Node] = []
        """The nodes that move next. `advance` cannot go on without their choices."""
        self.likely: list[Node] = []
        """Those, and the others that have not been pruned so far."""

    def advance(self, frames: int) -> None:
        """Go on until a choice is not known, or until `needed` is empty at the end of `frames`."""
        while all([each.frame in each.prefix.choices for each in self.needed]):  # noqa: C419
            for node in self.needed:
                self._move(node, node.prefix.choices.pop(node.frame))
                if (size := len(self.nodes) * _CANDIDATES_IN_A_NODE) > self.limit:
                    require_within("candidates", size, "the search holds as much as {} candidates")
            self.needed, self.likely = [], self._survivors()
            place = min(map(_PLACE, self.likely), default=frames << 40)
            if place >> 40 >= frames:
                return
            self.needed = [each for each in self.likely if each.place == place]
            self.nodes = {key: each for key, each in self.nodes.items() if each.place > place}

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
        totals = np.array([each.score + each.prefix.excess for each in found])
        for at, scorer in enumerate(
            self.scorers if is_final and found and self.has_bonuses else ()
        ):
            totals += scorer.end(np.concatenate([each.prefix.text[at] for each in found]))
        return [found[at] for at in np.argsort(-totals, kind="stable")]

    def _plain_reach(self) -> float:
        return self.rules.beam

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
        rules, prefix, frame, blank = self.rules, node.prefix, node.frame, choices.blank
        skips, blank_skips = self._skips(choices), _ONE_FRAME
        if rules.durations:
            blank_skips = [each for each in skips if each[1]]
        best, options = blank + blank_skips[0][0], []
        if node.symbols < rules.max_symbols:
            options = self._options(prefix, choices, rules.max_active)
        elif best == -math.inf:  # The frame must end, even if the model forbids that.
            blank, blank_skips, best = 0.0, _ONE_FRAME, 0.0
        if options:
            best = max(best, options[0][0] + skips[0][0])
        floor = max(best - rules.beam, -sys.float_info.max)
        for gain, score, child in options:
            for skip, duration in skips:
                if gain + skip + child.hope < floor:
                    break
                trace = node.trace, child.token, frame, frame + (duration or 1), score
                symbols = 0 if duration else node.symbols + 1
                self._arrive(frame + duration, child, node.score + gain + skip, trace, symbols)
        for skip, duration in blank_skips:
            if blank + skip + prefix.hope < floor:
                break
            total = node.score + blank + skip
            reached = self._arrive(frame + duration, prefix, total, node.trace, 0)
            if rules.exact_end:
                reached.by_blank = _log_add(reached.by_blank, total)

    def _skips(self, choices: Choices) -> list[tuple[float, int]]:
        """Return the log-probability of each number of frames that a token advances, best first."""
        if not self.rules.durations:
            return [(0.0, self.rules.token_frames)]
        return sorted(
            zip(choices.durations, self.rules.durations, strict=True), key=_FIRST, reverse=True
        )

    def _options(self, prefix: Prefix, choices: Choices, most: int) -> list[_Option]:
        """Return the `most` best tokens, best first, and as many more that hotwords hope for."""
        tokens, scores = choices.tokens, choices.scores
        if not self.has_bonuses or not len(tokens):
            best = (-scores).argsort(kind="stable")[:most]
            pairs = zip(tokens[best].tolist(), scores[best].tolist(), strict=True)
            return [(score, score, prefix.child(token)) for token, score in pairs]
        states = zip(self.scorers, prefix.text, strict=True)
        extended = [each.extend(state.repeat(len(tokens), 0), tokens) for each, state in states]
        bonuses, hopes = reduce(add, [each[0] for each in extended]), extended[0][1]
        counted = bonuses.clip(max=MOST_HOPE)
        losses, options = -scores - counted, []
        ranks = [each.argsort(kind="stable")[:most].tolist() for each in (losses, losses - hopes)]
        for at in dict.fromkeys(ranks[0] + ranks[1]):
            child = prefix.child(int(tokens[at]))
            child.bonus, child.hope = prefix.bonus + float(counted[at]), float(hopes[at])
            child.excess = prefix.excess + max(float(bonuses[at]) - MOST_HOPE, 0.0)
            child.text = [each[2][at : at + 1] for each in extended]
            options.append((-float(losses[at]), float(scores[at]), child))
        return options

    def _arrive(self, frame: int, prefix: Prefix, score: float, trace: Trace, symbols: int) -> Node:
        node = self.nodes.get((frame, prefix))
        if node is None:
            node = self.nodes[frame, prefix] = Node(frame, prefix, score, trace, symbols)
            return node
        node.score, node.symbols = _log_add(node.score, score), min(node.symbols, symbols)
        if score > node.best:
            node.best, node.trace = score, trace
        return node


class GreedySearch(BeamSearch):
    """There is one node. The model alone chooses between the blank and a token."""

    def _plain_reach(self) -> float:
        return 0.0

    def _move(self, node: Node, choices: Choices) -> None:
        (skip, duration), prefix, frame = self._skips(choices)[0], node.prefix, node.frame
        # Of equal classes the first wins, as in `argmax`.
        classes = zip(choices.scores.tolist(), (-choices.tokens).tolist(), strict=True)
        if (choices.blank, -self.rules.blank) > max(classes, default=(-math.inf, 0)):
            self._arrive(
                frame + (duration or 1), prefix, node.score + choices.blank + skip, node.trace, 0
            )
            return
        options = self._options(prefix, choices, 1)
        gain, score, child = max(options, key=lambda each: each[0] + each[2].hope)
        trace = node.trace, child.token, frame, frame + (duration or 1), score
        duration = duration or int(node.symbols + 1 == self.rules.max_symbols)
        self._arrive(
            frame + duration,
            child,
            node.score + gain + skip,
            trace,
            0 if duration else node.symbols + 1,
        )
