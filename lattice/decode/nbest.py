"""The best ways through a finished trace that have distinct texts."""

import functools
import heapq
import re
from collections.abc import Iterator

from lattice.decode.keys import CUT
from lattice.decode.reading import Event
from lattice.decode.vocabulary import Vocabulary
from lattice.kernels.interface.search import MEETING, NONE

_SPACE = ord(" ")
_Rivals = tuple[int, "_Rivals"] | None
"""The meetings at which a way was the rival: the earliest, and the others."""


def best_ways(
    trace: list[Event], last: int, vocabulary: Vocabulary
) -> Iterator[tuple[float, list[int]]]:
    """Yield how far each way to the event `last` is behind the best, and its events, best first.

    Ways are walked backwards. Going on with the winners costs nothing, so a walk runs to the start
    at once, and only queues the rivals that it passes. It is given up if a better walk has been at
    the same event with the same text ahead, for then every way on from there is a repeat.
    """
    # Each text has a number. `has_gap` says that a space stands before it.
    texts: dict[tuple[int, int], int] = {}
    seen: set[tuple[int, int, bool]] = set()
    queue: list[tuple[float, int, int, int, bool, _Rivals]] = [(0.0, 0, last, 0, False, None)]
    pushed = 0
    while queue:
        deficit, _, at, ahead, has_gap, rivals = heapq.heappop(queue)
        while (place := (at, ahead, has_gap and at != NONE)) not in seen:
            seen.add(place)
            if at == NONE:
                yield deficit, _way(trace, last, rivals)
                break
            event = trace[at]
            if event.output == MEETING:
                pushed += 1
                walk = event.rival, ahead, has_gap, (at, rivals)
                heapq.heappush(queue, (deficit + event.deficit, pushed, *walk))
            elif not vocabulary.is_text and event.word != NONE:
                ahead = texts.setdefault((ahead, event.word), len(texts) + 1)
            elif vocabulary.is_text and event.output != NONE:
                for byte in _backwards(vocabulary.pieces[event.output]):
                    if byte != _SPACE:
                        ahead = texts.setdefault((ahead, 2 * byte + has_gap), len(texts) + 1)
                    has_gap = byte == _SPACE and ahead > 0
            at = event.before


@functools.lru_cache(1 << 16)
def _backwards(piece: str) -> bytes:
    """A character is the same text, whether one token spells it or several bytes."""
    return re.sub(r"\s", " ", piece.replace(CUT, "")).encode(errors="surrogateescape")[::-1]


def _way(trace: list[Event], at: int, rivals: _Rivals) -> list[int]:
    taken, way = set(), []
    while rivals is not None:
        meeting, rivals = rivals
        taken.add(meeting)
    while at != NONE:
        way.append(at)
        at = trace[at].rival if at in taken else trace[at].before
    return way
