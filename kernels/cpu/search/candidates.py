"""The table in which ways meet, and pruning it.

A new candidate is drafted in the first free place of `Memory.fresh`, and then offered to the table.
"""

from typing import Any

import numpy as np

from lattice.kernels.cpu.jit import inline
from lattice.kernels.cpu.search.order import mix, push, select
from lattice.kernels.cpu.search.records import Memory, wide
from lattice.kernels.interface.search import MEETING, NONE, Problem

ROUNDS = 1 << 32
"""A candidate's turn is its state's level times this, plus a count of rounds."""
_ROUNDS_FOR_RIVALS = 16
"""Around a cycle of epsilons, a way meets itself without end. So many rounds pass that news on."""


@inline
def _add_event(memory: Memory, candidate: Any, output: int, step: int) -> Any:
    progress = memory.progress[0]
    event = memory.trace[progress.events]
    event.before, event.output, event.step = candidate.event, output, step
    event.rival, event.word, event.deficit, event.serial = NONE, NONE, np.inf, progress.serial
    candidate.event = progress.events
    progress.events += 1
    progress.serial += 1
    return event


@inline
def write(memory: Memory, candidate: Any, output: int, word: int, step: int, bonus: float) -> None:
    """Note in the trace that `candidate` has written `output` at `step`."""
    event = _add_event(memory, candidate, output, step)
    event.word, event.end = word, candidate.end
    event.bonus, event.modelled = bonus, candidate.modelled
    event.sounded, event.heard = candidate.sounded, candidate.heard
    candidate.sounded, candidate.heard = 0, 0.0
    candidate.shape = mix(mix(candidate.shape, output + 2), word + 3)


@inline
def _meet(memory: Memory, winner: Any, rival: Any) -> None:
    event = _add_event(memory, winner, MEETING, memory.progress[0].step + 1)
    event.bonus = event.modelled = 0.0
    event.rival, event.end, event.deficit = rival.event, rival.end, winner.score - rival.score
    event.sounded, event.heard = rival.sounded - winner.sounded, rival.heard - winner.heard
    # Rounded, so that one meeting has one shape, whichever alignment leads to it.
    rounded = wide(min(event.deficit, 1e9) * 2.0**32)
    winner.shape = mix(mix(mix(winner.shape, 1), rival.shape), rounded)


@inline
def _find_slot(memory: Memory, draft: Any) -> int:
    """Return the slot of the fresh candidate that is where `draft` is, or else a free one."""
    bits = mix(draft.place, draft.state)
    mask = len(memory.table) - 1
    slot: int = wide(bits >> np.uint64(20)) & mask
    while memory.table[slot] != NONE:
        other = memory.fresh[memory.table[slot]]
        if (other.place == draft.place) & (other.state == draft.state):
            break
        slot = (slot + 1) & mask
    return slot


@inline
def offer(problem: Problem, memory: Memory, rounds: int) -> bool:
    """Add the draft, or let it meet the candidate in its place. Return whether it left any mark.

    It came by `rounds` epsilons among the states of its level.
    """
    progress, fresh = memory.progress[0], memory.fresh
    draft = fresh[progress.fresh]
    slot = _find_slot(memory, draft)
    at = wide(memory.table[slot])
    is_better = at == NONE or draft.score > fresh[at].score
    if at == NONE:
        at = memory.table[slot] = progress.fresh
        memory.slots[at], memory.turns[at] = slot, NONE
        progress.fresh += 1
    else:
        # A way of the same shape is another alignment of the same outputs, and adds nothing.
        old = fresh[at]
        old.in_debt = draft.in_debt = old.in_debt & draft.in_debt
        is_rival = draft.shape != old.shape
        if not (is_better or is_rival):
            return False
        if is_rival:
            _meet(memory, draft if is_better else old, old if is_better else draft)
        if is_better:
            fresh[at] = draft

    kept = fresh[at]
    state = problem.graph.states[kept.state]
    if kept.score > progress.best and state.first < state.end and not kept.in_debt:
        progress.best = kept.score
        progress.cutoff = max(progress.cutoff, progress.best - progress.beam)
    is_news = is_better or rounds <= _ROUNDS_FOR_RIVALS
    if state.end < state.epsilons_end and memory.turns[at] == NONE and is_news:
        memory.turns[at] = state.level * ROUNDS + rounds
        push(memory.queue, progress.queued, memory.turns, at)
        progress.queued += 1
    return True


@inline
def _can_go_on(problem: Problem, candidate: Any) -> bool:
    state = problem.graph.states[candidate.state]
    has_arcs: bool = state.first < state.end
    return has_arcs


@inline
def _is_plain(memory: Memory, candidate: Any) -> bool:
    """Return whether it is within the beam without any help from hope."""
    return (
        not candidate.in_debt
        and candidate.score >= memory.progress[0].best - memory.progress[0].beam
    )


@inline
def _last_active(problem: Problem, memory: Memory) -> tuple[float, int]:
    """Return the lowest score that `max_active` keeps, and how many with just that score it does.

    Hope does not count here, so that an unfinished hotword takes no other candidate's place.
    """
    progress, count = memory.progress[0], 0
    if progress.fresh > problem.max_active:
        for at in range(progress.fresh):
            candidate = memory.fresh[at]
            memory.scratch[count] = candidate.score
            count += _is_plain(memory, candidate) and _can_go_on(problem, candidate)
    if count <= problem.max_active:
        return -np.inf, 0
    lowest, ties = select(memory.scratch, count, problem.max_active - 1), 0
    for at in range(problem.max_active):
        ties += memory.scratch[at] == lowest
    return lowest, ties


@inline
def _last_hopeful(problem: Problem, memory: Memory, lowest: float) -> float:
    """Up to `max_active` more survive by hope. Return what their score and hope must exceed."""
    progress, count = memory.progress[0], 0
    lowest = max(lowest, progress.best - progress.beam)
    for at in range(progress.fresh if progress.fresh > problem.max_active else 0):
        candidate = memory.fresh[at]
        memory.scratch[count] = candidate.score + candidate.hope
        count += (candidate.in_debt or candidate.score <= lowest) and lowest < memory.scratch[count]
    most = problem.max_active
    return select(memory.scratch, count, most) if count > most else lowest


@inline
def trim(problem: Problem, memory: Memory) -> None:
    """Raise the cutoff to what `max_active` already demands, so that flat scores stay cheap."""
    progress = memory.progress[0]
    lowest, _ = _last_active(problem, memory)
    if lowest > progress.best - progress.beam:
        progress.cutoff = max(progress.cutoff, np.nextafter(lowest, np.inf))
    progress.trim_at = progress.fresh + problem.max_active


@inline
def keep_survivors(problem: Problem, memory: Memory) -> None:
    """Make the fresh candidates that survive the live ones, and empty the table.

    One whose state has no arc that takes a step is of use only if the sequence ends there, so it
    neither counts towards `max_active` nor sets the beam.
    """
    progress, live, count = memory.progress[0], memory.live, 0
    lowest, ties = _last_active(problem, memory)
    progress.plain = 0
    hopeless = _last_hopeful(problem, memory, lowest)
    for at in range(progress.fresh):
        candidate = memory.fresh[at]
        memory.table[memory.slots[at]] = NONE
        survives = _is_plain(memory, candidate)
        if not _can_go_on(problem, candidate):
            survives &= problem.graph.states[candidate.state].final > -np.inf
        elif survives and candidate.score <= lowest:
            survives = candidate.score == lowest and ties > 0
            ties -= survives
        progress.plain += survives
        if not survives and candidate.hope > 0 and candidate.score + candidate.hope > hopeless:
            survives, candidate.in_debt = True, problem.hotwords.reads_text
        if survives:
            live[count] = candidate
            if count and candidate.score > live[0].score:
                live[count] = live[0]
                live[0] = candidate
            count += 1
    progress.live = count
