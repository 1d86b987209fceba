"""The search through one sequence, from its scores to its hypotheses."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from lattice._checks import refuse_probabilities, scores_tensor
from lattice.decode.hypothesis import Hypothesis, hypothesis
from lattice.decode.nbest import best_ways
from lattice.decode.reading import Bookmark, Event, read
from lattice.decode.vocabulary import Vocabulary
from lattice.decode.word_lattice import WordLattice, empty_lattice, word_lattice
from lattice.engine.backends import searcher
from lattice.errors import InputError
from lattice.graphs.core.arcs import FloatArray
from lattice.kernels.interface.search import Array, Problem
from lattice.limits import require_within

_SCORES_AT_ONCE = 1 << 17
"""So many are converted to float64 at a time, so that they stay in the processor's cache."""
_RIVALS, _RIVALS_FOR_EACH = 1 << 13, 32
"""A trace keeps this many of the closest, and more for each hypothesis or a lattice's step."""
STREAM_NBEST = 128
"""A stream does not know how many hypotheses will be asked for, and provides for this many."""
_LATTICE_WORK, _LATTICE_WORK_FOR_EACH_STEP = 200_000, 200


class Setup(NamedTuple):
    """All that a search needs, but for the scores."""

    problem: Problem
    vocabulary: Vocabulary

    def read_scores(self, value: object, name: str, axes: str) -> torch.Tensor:
        """Return a tensor or an array of scores on the CPU, after checking its shape."""
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            value = torch.from_numpy(np.require(value, requirements=["C", "W"]))
        scores, needed = scores_tensor(value, name, axes), len(self.problem.graph.is_silence)
        if (width := scores.shape[-1]) != needed and self.vocabulary.blank is not None:
            raise InputError(f"{name} has {width} columns, but there are {needed} tokens")
        if width < needed:
            raise InputError(
                f"graph has label {needed - 1}, but {name} has {width} columns (0 to {width - 1})"
            )
        if scores.is_meta:
            raise InputError(f"{name} is on the meta device, but its values are needed")
        return scores.detach().cpu()


def in_blocks(scores: torch.Tensor, place: str) -> Iterator[FloatArray]:
    """Yield [T, C] scores as the search takes them. `place` names them, as in "scores[3, "."""
    rows = max(_SCORES_AT_ONCE // scores.shape[1], 1)
    for begin in range(0, len(scores), rows):
        block = scores[begin : begin + rows].double().contiguous().numpy(force=True)
        if begin == 0 and block[0, 0] >= 0:
            refuse_probabilities(scores, place.partition("[")[0])
        if not block.max() < math.inf:
            step, column = np.argwhere(~(block < math.inf))[0]
            value = "NaN" if math.isnan(block[step, column]) else "+inf"
            raise InputError(f"{place}{begin + step}, {column}] is {value}, so no path is best")
        yield block


class Decoding:
    """`nbest` is how many hypotheses may be asked for, or None for a lattice of so many `steps`."""

    def __init__(self, setup: Setup, nbest: int | None, steps: int = 0) -> None:
        self._vocabulary, self._beam = setup.vocabulary, setup.problem.beam
        rivals = _RIVALS + _RIVALS_FOR_EACH * (steps if nbest is None else max(nbest, STREAM_NBEST))
        is_exact = self._beam == math.inf and nbest != 1
        self.search = searcher().start(
            setup.problem, math.inf if is_exact else rivals, _require_room
        )
        self.is_finished = self._is_final = False

    def advance(self, block: FloatArray, is_stopped: Callable[[], bool] = bool) -> None:
        self.search.advance(block, is_stopped)

    def _finish(self) -> float | None:
        """Return the best score, if there is any."""
        if not self.is_finished:
            self._is_final, self.is_finished = self.search.finish(), True
        return None if self.search.best is None else float(self.search.best["score"])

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
        ways = itertools.islice(best_ways(*self._trace(), self._vocabulary), nbest)
        return [self._hypothesis(np.array(way, np.int32), score - deficit) for deficit, way in ways]

    def _hypothesis(self, way: Array, score: float) -> Hypothesis:
        passage, _ = read(self.search.events_on(way).tolist(), self._vocabulary, Bookmark())
        return hypothesis((passage,), score, self._is_final, self._vocabulary.blank)

    def lattice(self, beam: float) -> WordLattice:
        if (score := self._finish()) is None:
            return WordLattice(empty_lattice(self._vocabulary), beam)
        work = _LATTICE_WORK + _LATTICE_WORK_FOR_EACH_STEP * self.search.steps
        trace, last = self._trace()
        beam = min(beam, self.search.complete_within)
        return word_lattice(trace, last, score, self._vocabulary, beam, work)


def _require_room(count: int) -> None:
    what = "with this beam and max_active, the search needs room for {} candidates"
    require_within("candidates", count, what)
