"""The kernels that take steps, and that finish."""

import math
from typing import Any

import numpy as np

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.search.candidates import ROUNDS, keep_survivors, offer, trim, write
from lattice.kernels.cpu.search.gains import by_any_output, most_gained
from lattice.kernels.cpu.search.order import first_at_least, list_columns, pop
from lattice.kernels.cpu.search.records import (
    DONE,
    NEEDS_CANDIDATES,
    NEEDS_EVENTS,
    PAUSED,
    Memory,
    wide,
)
from lattice.kernels.cpu.search.text import place_of, read_end, read_output
from lattice.kernels.interface.search import NONE, Problem

_FEW_ARCS = 16
"""A state with more arcs is left by the step's likeliest columns, until those fall out of reach."""
_FEW_COLUMNS = 100
"""Under a `column_beam`, a candidate tries no more columns than this or `max_active`."""
_PAUSE_AFTER = 1 << 20
"""Candidates and scores. Python then has a chance to heed Ctrl-C."""
_NEGLIGIBLE = 6.0
"""A score this far below its step's best counts as probability 0 in a confidence."""


@kernel
def advance(problem: Problem, memory: Memory, frames: Array) -> int:
    """Take a step for each row of `frames` [T, C], and return DONE or why it stopped before.

    A step that runs out of memory changes nothing that lasts but the table, and can be taken again.
    """
    progress, work = memory.progress[0], 0
    if progress.step < 0:
        memory.live[0].place = place_of(memory.live[0])
    for row in range(len(frames)):
        if work > _PAUSE_AFTER or progress.events >= progress.collect_at:
            return PAUSED
        frame, top, second, total, listed = frames[row], -np.inf, -np.inf, 1.0, 1
        best = 0
        for column in range(len(frame)):  # No branch here, as it would be mispredicted.
            score = frame[np.uint64(column)]
            lesser, best = score if score < top else top, column if score > top else best
            top, second = score if score > top else top, lesser if lesser > second else second
        memory.columns[0], memory.odds[best] = best, 1.0
        if second >= top - _NEGLIGIBLE:
            listed = list_columns(frame, top - _NEGLIGIBLE, np.inf, memory.columns, 0)
            for column in memory.columns[1:listed]:
                memory.odds[column] = math.exp(frame[column] - top) if frame[column] < top else 1.0
                total += memory.odds[column]
        if _repeat(problem, memory, top, second, 1 / total):
            continue
        events, serial = progress.events, progress.serial
        status = _step(problem, memory, frame, top, second, 1 / total, listed)
        if status != DONE:
            progress.events, progress.serial = events, serial
            return status
        keep_survivors(problem, memory)
        progress.step += 1
        work += progress.fresh + len(frame)
    return DONE


@inline
def _repeat(problem: Problem, memory: Memory, top: float, second: float, heard: float) -> bool:
    """Take a step in which every candidate can only prolong its run of the best column, if so."""
    progress, column = memory.progress[0], memory.columns[0]
    if problem.graph.loops_write or not second < top - problem.column_beam:
        return False
    for at in range(progress.live):
        if memory.live[at].state != column:
            return False
    for at in range(progress.live):
        memory.live[at].score += top
        _hear(problem, memory, memory.live[at], wide(column), heard)
    progress.step += 1
    return True


@inline
def _hear(problem: Problem, memory: Memory, candidate: Any, label: int, heard: float) -> None:
    if label != NONE and not problem.graph.is_silence[label]:
        candidate.end = memory.progress[0].step + 1
        candidate.sounded += 1
        candidate.heard += heard


@inline
def _begin_step(problem: Problem, memory: Memory) -> None:
    progress = memory.progress[0]
    progress.fresh = progress.queued = 0
    progress.best = progress.cutoff = -np.inf
    progress.beam = problem.beam
    if problem.narrowing:
        progress.beam *= 1 - problem.narrowing * math.sqrt(progress.plain / problem.max_active)
    progress.trim_at = 2 * problem.max_active


@inline
def _step(
    problem: Problem,
    memory: Memory,
    frame: Array,
    top: float,
    second: float,
    scale: float,
    listed: int,
) -> int:
    """Follow the arcs of the live candidates, and then the epsilons of the fresh ones.

    Epsilons are followed in the order of their states' levels, so that all ways into a state have
    met before any leaves it. One loop serves both kinds of arc, as its body is slow to compile.
    `top` and `second` are the frame's best scores, and `listed` of its columns are listed.
    `scale` turns `Memory.odds` into probabilities.
    """
    progress, graph, columns = memory.progress[0], problem.graph, memory.columns
    _begin_step(problem, memory)
    # `columns[:listed]` are all that score `floor` or more.
    most_tried = (
        max(problem.max_active, _FEW_COLUMNS) if problem.column_beam < np.inf else len(frame)
    )
    done, floor, faintest, widenings = 0, top - _NEGLIGIBLE, top - problem.column_beam, 0
    while done < progress.live or progress.queued:
        takes_step = done < progress.live
        if takes_step:
            source, rounds = memory.live[done], 0
            state = graph.states[source.state]
            at, end = wide(state.first), wide(state.end)
            done += 1
        else:
            due = pop(memory.queue, progress.queued, memory.turns)
            source, rounds = memory.fresh[due], memory.turns[due] % ROUNDS + 1
            memory.turns[due] = NONE
            state = graph.states[source.state]
            at, end = wide(state.end), wide(state.epsilons_end)
            progress.queued -= 1
        by_column, tried = takes_step and end - at > _FEW_ARCS, 0
        end = at if by_column else end
        gain = by_any_output(problem, source) if by_column and second >= faintest else np.inf
        reach = source.score + source.hope + state.best_weight + gain
        while at < end or by_column:
            if at == end:
                needed = max(progress.cutoff - reach, faintest)
                if tried < listed:
                    column = wide(columns[tried])
                    if frame[column] < needed or tried == most_tried:
                        break
                    last = wide(state.end)
                    at = end = first_at_least(graph.arcs["label"], wide(state.first), last, column)
                    while end < last and graph.arcs[end].label == column:
                        end += 1
                    tried += 1
                elif floor > needed and second >= needed and listed < len(frame):
                    # First those within the beam: their cutoff spares most others.
                    lower = needed if widenings else min(max(needed, top - problem.beam), floor)
                    listed, floor = list_columns(frame, lower, floor, columns, listed), lower
                    widenings += 1
                else:
                    break
                continue
            arc = graph.arcs[at]
            at += 1
            score = source.score + arc.weight + (frame[arc.label] if takes_step else 0.0)
            writes = arc.output != NONE and (graph.loops_write or arc.dst != source.state)
            is_inner = not takes_step and graph.states[arc.dst].level == state.level
            behind = progress.cutoff - (score + source.hope)
            if behind > 0 and not (
                writes and behind <= most_gained(problem, source, wide(arc.output))
            ):
                continue
            if is_inner * rounds > state.rounds or (takes_step and frame[arc.label] < faintest):
                continue
            is_heard = takes_step and frame[arc.label] >= top - _NEGLIGIBLE
            heard = memory.odds[arc.label] * scale if is_heard else 0.0
            status = _take(problem, memory, source, arc, score, heard, writes, is_inner * rounds)
            if status != DONE:
                return status
    return DONE


@inline
def _shortage(memory: Memory) -> int:
    """Return DONE if there is room for one more candidate, its output and a meeting."""
    if memory.progress[0].fresh == len(memory.fresh):
        return NEEDS_CANDIDATES
    return NEEDS_EVENTS if memory.progress[0].events + 2 > len(memory.trace) else DONE


@inline
def _take(
    problem: Problem,
    memory: Memory,
    source: Any,
    arc: Any,
    score: float,
    heard: float,
    writes: bool,
    rounds: int,
) -> int:
    """Offer what `arc` makes of `source`: a candidate for each word that may end there.

    `score` lacks only what the output adds. `heard` is the label's probability.
    """
    progress, output, choice, choices = memory.progress[0], wide(arc.output), 0, 1
    while choice < choices:
        if _shortage(memory) != DONE:
            return _shortage(memory)
        memory.fresh[progress.fresh] = source
        draft, events, word = memory.fresh[progress.fresh], progress.events, NONE
        draft.state, draft.score = arc.dst, score
        if writes:
            word, choices = read_output(problem, draft, output, choice)
        choice += 1
        if not (draft.score + draft.hope >= progress.cutoff and draft.score > -np.inf):
            continue
        if writes:
            step = progress.step + (arc.label == NONE)
            write(memory, draft, output, word, step, draft.score - score)
        _hear(problem, memory, draft, wide(arc.label), heard)
        if not offer(problem, memory, rounds):
            progress.events = events
        elif progress.fresh >= progress.trim_at:
            trim(problem, memory)
    return DONE


@kernel
def finish(problem: Problem, memory: Memory, anywhere: bool) -> int:
    """End the sentence. All that can end meet in one fresh candidate, if any can.

    With `anywhere`, every state is final, and letters that spell no word are dropped.
    """
    progress = memory.progress[0]
    _begin_step(problem, memory)
    for at in range(progress.live):
        source, choice, choices = memory.live[at], 0, 1
        score = source.score + (0.0 if anywhere else problem.graph.states[source.state].final)
        while choice < choices:
            if _shortage(memory) != DONE:
                return _shortage(memory)
            memory.fresh[progress.fresh] = source
            draft = memory.fresh[progress.fresh]
            draft.state, draft.score = len(problem.graph.states) - 1, score
            word, choices = read_end(problem, draft, choice, anywhere)
            choice += 1
            if draft.score > -np.inf:
                write(memory, draft, NONE, word, progress.step, draft.score - score)
                offer(problem, memory, 0)
    return DONE
