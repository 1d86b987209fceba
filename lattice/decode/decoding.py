"""The search through one sequence, from its scores to its hypotheses."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch

from lattice._checks import refuse_probabilities, scores_tensor
from lattice.decode.hypothesis import Hypothesis, hypothesis
from lattice.decode.nbest import best_ways
from lattice.decode.reading import Event, passage
from lattice.decode.tokens import Tokens
from lattice.decode.vocabulary import Vocabulary
from lattice.decode.word_lattice import WordLattice, empty_lattice, word_lattice
from lattice.engine.backends import searcher
from lattice.errors import InputError
from lattice.graphs.core.arcs import LARGEST_INDEX, FloatArray
from lattice.kernels.interface.search import NONE, Array, Problem
from lattice.limits import require_within

_SCORES_AT_ONCE = 1 << 17
"""So many are converted to float64 at a time, so that they stay in the processor's cache."""
_RIVALS, _RIVALS_FOR_EACH = 1 << 13, 32
"""A trace keeps this many of the closest, and more for each hypothesis or a lattice's step."""
STREAM_NBEST = 128
"""A stream does not know how many hypotheses will be asked for, and provides for this many."""
_WIDER = (4.0, 2), (16.0, 4), (math.inf, 16)
"""If no way ends in a final state, the beam and `max_active` are multiplied by each in turn."""
_LATTICE_WORK, _LATTICE_WORK_FOR_EACH_STEP = 200_000, 200


def read_scores(
    value: object, name: str, axes: str, width: int, tokens: Tokens | None
) -> torch.Tensor:
    """Return a tensor or an array of scores on the CPU, if it suits a graph of `width` labels."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
    scores = scores_tensor(value, name, axes)
    if tokens is not None:
        tokens.require_width(scores.shape[-1], name)
    elif (given := scores.shape[-1]) < width:
        raise InputError(
            f"graph has label {width - 1}, but {name} has {given} columns (0 to {given - 1})"
        )
    if scores.is_meta:
        raise InputError(f"{name} is on the meta device, but its values are needed")
    return (scores.detach() if scores.requires_grad else scores).cpu()


def in_blocks(scores: torch.Tensor, place: str) -> Iterator[FloatArray]:
    """Yield [T, C] scores as the search takes them. `place` names them, as in "scores[3, "."""
    rows = max(_SCORES_AT_ONCE // scores.shape[1], 1)
    for begin in range(0, len(scores), rows):
        part = (scores if len(scores) <= rows else scores[begin : begin + rows]).double()
        block = np.ascontiguousarray(part.numpy(force=True))
        if begin == 0 and block[0, 0] >= 0 and block[0].min() >= 0:
            refuse_probabilities(scores, place.partition("[")[0])
        if not block.max() < math.inf:
            step, column = np.argwhere(~(block < math.inf))[0]
            value = "NaN" if math.isnan(block[step, column]) else "+inf"
            raise InputError(f"{place}{begin + step}, {column}] is {value}, so no path is best")
        yield block


class Decoding:
    """`nbest` is how many hypotheses may be asked for, or None for a lattice of so many `steps`."""

    def __init__(
        self, problem: Problem, vocabulary: Vocabulary, nbest: int | None, steps: int = 0
    ) -> None:
        self.problem, self.vocabulary = problem, vocabulary
        rivals = _RIVALS + _RIVALS_FOR_EACH * (steps if nbest is None else max(nbest, STREAM_NBEST))
        self._rivals = math.inf if problem.beam == math.inf and nbest != 1 else rivals
        self.search = searcher().start(problem, self._rivals, _require_room)
        self.is_finished = self._is_final = False

    def advance(self, block: FloatArray, is_stopped: Callable[[], bool] = bool) -> None:
        if (lacking := len(self.problem.graph.is_silence) - block.shape[1]) > 0:
            block = np.pad(block, [(0, 0), (0, lacking)], constant_values=-np.inf)
        self.search.advance(block, is_stopped)

    def finish(
        self, again: Callable[[], Iterable[FloatArray]], is_stopped: Callable[[], bool] = bool
    ) -> None:
        """End the search. If it lost every whole way, search the blocks `again`, more widely."""
        first, problem = self.search, self.problem
        is_exact = problem.beam == math.inf and problem.max_active == LARGEST_INDEX
        for times, more in () if is_exact else _WIDER:
            if (self._finish() is not None and self._is_final) or not _has_ends(problem):
                return
            first = self.search if first.best is None else first
            wider = problem._replace(
                beam=problem.beam * times,
                column_beam=problem.column_beam * times,
                max_active=min(problem.max_active * more, LARGEST_INDEX),
            )
            self.search = searcher().start(wider, self._rivals, _require_room)
            self.is_finished = False
            for block in again():
                self.advance(block, is_stopped)
        if self._finish() is None or not self._is_final:
            self.search = self.search if first.best is None else first

    def _finish(self) -> float | None:
        """Return the best score, if there is any."""
        if not self.is_finished:
            self._is_final, self.is_finished = self.search.finish(), True
        return None if (best := self.search.best) is None else float(best["score"])

    def events_so_far(self, *anchor: int) -> Array:
        """Return the best way's events, and one for the present, so that its last word is read."""
        best, events = self.search.best, self.search.events_on(self.search.best_way(*anchor))
        now = Event(
            NONE,
            NONE,
            NONE,
            NONE,
            0,
            best["end"],
            best["sounded"],
            best["heard"],
            0,
            math.inf,
            0,
            0,
        )
        events = np.resize(events, len(events) + 1)
        events[-1] = now
        return events

    def so_far(self) -> Hypothesis:
        """Return the best hypothesis, without ending it."""
        if (best := self.search.best) is None:
            return hypothesis((), self.vocabulary, -math.inf, False)
        whole = passage(self.events_so_far(), self.vocabulary)
        return hypothesis((whole,), self.vocabulary, float(best["score"]), False)

    def _trace(self) -> tuple[list[Event], int]:
        """Return the trace of all ways within the beam, and its last event."""
        return list(map(Event._make, self.search.collect().tolist())), int(
            self.search.best["event"]
        )

    def hypotheses(self, nbest: int) -> list[Hypothesis]:
        if (score := self._finish()) is None:
            return []
        if nbest == 1:
            return [self._hypothesis(self.search.best_way(), score)]
        ways = itertools.islice(best_ways(*self._trace(), self.vocabulary), nbest)
        return [self._hypothesis(np.array(way, np.int32), score - deficit) for deficit, way in ways]

    def _hypothesis(self, way: Array, score: float) -> Hypothesis:
        whole = passage(self.search.events_on(way), self.vocabulary)
        return hypothesis((whole,), self.vocabulary, score, self._is_final)

    def lattice(self, beam: float) -> WordLattice:
        if (score := self._finish()) is None:
            return WordLattice(empty_lattice(self.vocabulary), beam)
        work = _LATTICE_WORK + _LATTICE_WORK_FOR_EACH_STEP * self.search.steps
        trace, last = self._trace()
        beam = min(beam, self.search.complete_within)
        return word_lattice(trace, last, score, self.vocabulary, beam, work)


def _has_ends(problem: Problem) -> bool:
    return bool(problem.graph.states["final"].max() > -math.inf)


def _require_room(count: int) -> None:
    what = "with this beam and max_active, the search needs room for {} candidates"
    require_within("candidates", count, what)
