"""One search: it owns the memory, and calls the kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lattice.kernels.cpu import threads
from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import Launcher
from lattice.kernels.cpu.search import records, step, trace
from lattice.kernels.cpu.search.records import Memory
from lattice.kernels.cpu.search.rivals import weigh_rivals
from lattice.kernels.interface.search import (
    CANDIDATE,
    EVENT,
    MEETING,
    NONE,
    Problem,
    first_candidates,
)

_FIRST_CANDIDATES, _FIRST_EVENTS = 1 << 8, 1 << 13
_SPARE_EVENTS = 1 << 14
"""The trace is cleaned when it has grown by half and by this much."""
_NEVER = -2
"""No event has this step."""
_RIVALS_FOR_EACH_CANDIDATE = 32
_LONGEST_DOUBT = 64
"""A rival is compared with a way for at most this many outputs."""
_OPERATIONS_FOR_EACH_STEP = 1000
_ADVANCE, _FINISH = Launcher(step.advance), Launcher(step.finish)
_NO_ROOM = np.empty(0, np.int32)


class Search:
    """The interface's `Search`. Its arguments are those of `Searcher.start`."""

    def __init__(
        self, problem: Problem, most_rivals: float, check_size: Callable[[int], None]
    ) -> None:
        self._problem, self._most_rivals, self._check_size = problem, most_rivals, check_size
        self.complete_within = problem.beam
        self._memory = memory = Memory(
            progress=np.zeros(1, records.PROGRESS),
            trace=np.empty(_FIRST_EVENTS, EVENT),
            **_room_for_columns(len(problem.graph.is_silence)),
            **_room_for_candidates(_FIRST_CANDIDATES),
        )
        self._progress = progress = memory.progress[0]
        progress["step"], progress["live"], progress["collect_at"] = -1, 1, _SPARE_EVENTS
        memory.live[:1] = first_candidates(problem, 1)
        self.advance(np.zeros((1, 1)))

    @property
    def steps(self) -> int:
        return int(self._progress["step"])

    @property
    def best(self) -> Any:
        return self._memory.live[0] if self._progress["live"] else None

    def advance(self, frames: Array, is_stopped: Callable[[], bool] = bool) -> None:
        if frames.shape[1] > len(self._memory.columns):
            self._memory = self._memory._replace(**_room_for_columns(frames.shape[1]))
        first = self.steps
        while not is_stopped():
            status = _ADVANCE[None](self._problem, self._memory, frames[self.steps - first :])
            if status == records.DONE:
                return
            self._make_room(status)
            if self._progress["events"] >= self._progress["collect_at"]:
                self.collect()

    def finish(self) -> bool:
        for anywhere in False, True:
            while (status := _FINISH[None](self._problem, self._memory, anywhere)) != records.DONE:
                self._make_room(status)
            if self._progress["fresh"]:
                break
        self._progress["live"], self._memory.live[0] = (
            self._progress["fresh"],
            self._memory.fresh[0],
        )
        return not anywhere

    def passes(self, step: int, serial: int) -> bool:
        return trace.best_way(self._memory.trace, self.best["event"], step, serial, _NO_ROOM)[1]

    def best_way(self, step: int = _NEVER, serial: int = 0) -> Array:
        events, last, way = self._memory.trace, self.best["event"], np.empty(1 << 10, np.int32)
        count, _ = trace.best_way(events, last, step, serial, way)
        if count > len(way):
            trace.best_way(events, last, step, serial, way := np.empty(count, np.int32))
        return way[:count]

    def events_on(self, way: Array) -> Array:
        events: Array = self._memory.trace.take(way)
        events["deficit"] = self._margins(way)
        is_kept = events["output"] != MEETING
        is_kept[:-1] |= events["before"][:-1] != way[1:]
        return events.compress(is_kept)[::-1]

    def _margins(self, way: Array) -> Array:
        margins, scratch = np.empty(len(way)), np.empty((2, _LONGEST_DOUBT), np.int32)
        letters, beam = self._problem.spelling.has_letters, self._problem.beam
        weigh_rivals(self._memory.trace, letters, way, beam, scratch, margins)
        return margins

    def collect(self) -> Array:
        progress = self._progress
        events = self._memory.trace[: progress["events"]]
        live = self._memory.live[: progress["live"]]
        ends, most, deficits = live["event"].copy(), self._problem.beam, np.empty(len(events))
        trace.measure(events, ends, most, deficits)
        if (kept := self._most_rivals + _RIVALS_FOR_EACH_CANDIDATE * len(live)) < len(events):
            rivals = (deficits + events["deficit"])[events["output"] == MEETING]
            if ((rivals <= most) & (rivals < math.inf)).sum() > kept:
                way = self.best_way()  # Its outputs keep what the rivals say of them.
                is_output = events["output"][way] != MEETING
                events["deficit"][way[is_output]] = self._margins(way)[is_output]
                most = math.nextafter(np.partition(rivals, int(kept))[int(kept)], -math.inf)
                self.complete_within = min(self.complete_within, max(most, 0.0))
                trace.measure(events, ends, most, deficits)
        count = trace.compact(events, ends, most, deficits, np.empty(len(events), np.int32))
        live["event"] = ends
        progress["events"], progress["collect_at"] = count, count * 3 // 2 + _SPARE_EVENTS
        return events[:count]

    def _make_room(self, status: int) -> None:
        memory, events = self._memory, self._progress["events"]
        if status == records.NEEDS_CANDIDATES:
            self._check_size(2 * len(memory.live))
            self._memory = memory._replace(**_room_for_candidates(2 * len(memory.live)))
            self._memory.live[: len(memory.live)] = memory.live
        elif status == records.NEEDS_EVENTS:
            memory.table.fill(NONE)
            self._check_size(len(memory.trace) * 3 // 2)
            self._memory = memory._replace(trace=np.empty(len(memory.trace) * 3 // 2, EVENT))
            self._memory.trace[:events] = memory.trace[:events]


def in_parallel(work: Callable[[Callable[[], bool]], None], most: int, steps: int) -> None:
    def share(counter: Array) -> None:
        work(lambda: bool(counter[0] >= threads.STOPPED))

    threads.run_items(share, most, steps * _OPERATIONS_FOR_EACH_STEP)


def _room_for_columns(count: int) -> dict[str, Array]:
    return {"columns": np.empty(count, np.int32), "odds": np.empty(count, np.float32)}


def _room_for_candidates(count: int) -> dict[str, Array]:
    return {
        "live": np.empty(count, CANDIDATE),
        "fresh": np.empty(count, CANDIDATE),
        "table": np.full(2 * count, NONE, np.int32),
        "slots": np.empty(count, np.int32),
        "turns": np.empty(count, np.int64),
        "queue": np.empty(count, np.int32),
        "scratch": np.empty(count),
    }
