"""From the nodes that a transducer's search ends in to hypotheses."""

import functools
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from lattice.decode.hypothesis import Hypothesis
from lattice.decode.text import Text
from lattice.decode.token_scorer import TokenScorer
from lattice.decode.transducer.nodes import Trace
from lattice.decode.transducer.search import BeamSearch
from lattice.decode.vocabulary import Vocabulary


def best_hypotheses(search: BeamSearch, frames: int, nbest: int) -> list[Hypothesis]:
    """End the sentence, and return up to `nbest` hypotheses with distinct texts."""
    found: dict[str, Hypothesis] = {}
    for node in search.endings(frames, True):
        made = _hypothesis(search.scorers, node.trace, node.acoustic, frames, True)
        found.setdefault(made.text, made)
        if len(found) == nbest:
            break
    return list(found.values())


def _hypothesis(
    scorers: list[TokenScorer], trace: Trace, acoustic: float, frames: int, is_final: bool
) -> Hypothesis:
    steps = []
    while trace:
        trace, token, start, duration, score = trace
        steps.append((token, start, min(start + (duration or 1), frames), math.exp(score)))
    labels, starts, ends, shares = zip(*steps[::-1], strict=True) if steps else ((),) * 4
    tokens = labels, starts, ends, shares
    extra = sum(each.hypothesis(*tokens, 0.0, is_final).score for each in scorers[1:])
    return scorers[0].hypothesis(*tokens, acoustic, is_final, extra)


class Transcript:
    """A stream's best tokens so far. Only those that have changed are spelled again."""

    def __init__(self, text: Text) -> None:
        self._text, self._spelled = text, ""
        self._marks: list[tuple[Trace, int]] = [(None, 0)]
        """After each number of tokens, the trace and how much has been spelled."""

    def best_so_far(self, search: BeamSearch, frames: int) -> Hypothesis:
        if not (nodes := search.endings(frames, False)):
            return _hypothesis(search.scorers, None, -math.inf, frames, False)
        best, made = nodes[0], _Provisional()
        self._follow(best.trace, best.prefix.length)
        made.score, made.acoustic_score = best.acoustic + best.prefix.bonuses, best.acoustic
        made._spelled, made._vocabulary = self._spelled, self._text.vocabulary
        made._spell = functools.partial(
            _hypothesis, search.scorers, best.trace, best.acoustic, frames, False
        )
        return made

    def _follow(self, trace: Trace, length: int) -> None:
        marks, new, text = self._marks, [], self._text
        while trace and not (length < len(marks) and marks[length][0] is trace):
            new.append(trace)
            trace, length = trace[0], length - 1
        del marks[length + 1 :]
        pieces = [self._spelled[: marks[-1][1]]]
        for each in reversed(new):
            output = text.outputs[each[1]][0]  # The others differ only in where words end.
            pieces.append(text.vocabulary.pieces[output] if output >= 0 else "")
            marks.append((each, marks[-1][1] + len(pieces[-1])))
        self._spelled = "".join(pieces)


def _on_demand(name: str) -> Any:
    return functools.cached_property(attrgetter(f"_whole.{name}"))


class _Provisional(Hypothesis):
    """It has its text and scores. The rest needs all tokens read again, so it waits until asked."""

    is_final, _blank = False, None
    _spelled: str
    _vocabulary: Vocabulary
    _spell: Callable[[], Hypothesis]
    words, output_labels, spans, confidences, lm_score = map(
        _on_demand, ["words", "output_labels", "spans", "confidences", "lm_score"]
    )

    @functools.cached_property
    def text(self) -> str:
        return self._vocabulary.joined([self._vocabulary.text_of(self._spelled)])

    @functools.cached_property
    def _whole(self) -> Hypothesis:
        return self._spell()

    def __reduce__(self) -> tuple[Any, ...]:
        return Hypothesis, (), self.__getstate__()
