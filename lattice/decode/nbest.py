"""The best ways through a finished trace that have distinct words."""

import heapq
from collections.abc import Iterator

from lattice.decode.reading import Event
from lattice.decode.vocabulary import Vocabulary
from lattice.kernels.interface.search import MEETING, NONE, UNLISTED

_Rivals = tuple[int, "_Rivals"] | None
"""The meetings at which a way was the rival: the earliest, and the others."""


def best_ways(
    trace: list[Event], last: int, vocabulary: Vocabulary
) -> Iterator[tuple[float, list[int]]]:
    """Yield how far each way to the event `last` is behind the best, and its events, best first.

    Ways are walked backwards. Going on with the winners costs nothing, so a walk runs to the start
    at once, and only queues the rivals that it passes. It is given up if a better walk has been at
    the same event with the same words ahead, for then every way on from there is a repeat.
    """
    # Each sequence of words has a number. A word that is UNLISTED is told by its letters.
    sequences: dict[tuple[int, int | str], int] = {}
    seen: set[tuple[int, int]] = set()
    queue: list[tuple[float, int, int, int, bool, _Rivals]] = [(0.0, 0, last, 0, False, None)]
    pushed = 0
    while queue:
        deficit, _, at, ahead, is_spelled, rivals = heapq.heappop(queue)
        while (at, ahead) not in seen:
            seen.add((at, ahead))
            if at == NONE:
                yield deficit, _way(trace, last, rivals)
                break
            event = trace[at]
            if event.output == MEETING:
                pushed += 1
                walk = event.rival, ahead, is_spelled, (at, rivals)
                heapq.heappush(queue, (deficit + event.deficit, pushed, *walk))
            elif is_spelled:
                for letter in reversed(vocabulary.pieces[event.output]):
                    ahead = sequences.setdefault((ahead, letter), len(sequences) + 1)
            if event.word != NONE:
                ahead = sequences.setdefault((ahead, event.word), len(sequences) + 1)
                is_spelled = event.word == UNLISTED
            at = event.before


def _way(trace: list[Event], at: int, rivals: _Rivals) -> list[int]:
    taken, way = set(), []
    while rivals is not None:
        meeting, rivals = rivals
        taken.add(meeting)
    while at != NONE:
        way.append(at)
        at = trace[at].rival if at in taken else trace[at].before
    return way
