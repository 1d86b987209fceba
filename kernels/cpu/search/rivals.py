"""How close each output of a way came to losing to a rival."""

from lattice.kernels.cpu.arrays import Array
from lattice.kernels.cpu.jit import inline, kernel
from lattice.kernels.cpu.search.records import wide
from lattice.kernels.interface.search import MEETING, NONE


@inline
def _counts(trace: Array, has_letters: Array, event: int) -> bool:
    """Return whether an event has any bearing on the words, as a repeated delimiter has not."""
    output = trace[event].output
    if output == MEETING:
        return False
    spells = 0 <= output < len(has_letters) and has_letters[output]
    has_bearing: bool = spells or trace[event].word != NONE
    return has_bearing


@kernel
def weigh_rivals(
    trace: Array, has_letters: Array, way: Array, beam: float, scratch: Array, margins: Array
) -> None:
    """Give each output on `way` its lead over the closest rival that differs there.

    A lead is negative where the way itself was the rival. Each meeting's two ways are followed back
    until they join, and what they begin and end with alike is not in doubt.

    Args:
        has_letters: as in `Spelling`.
        way: [N] events, the last first, with the meetings.
        scratch: [2, K] int32. Ways are followed back for at most K outputs.
        margins: [N], the result.
    """
    for at in range(len(way)):
        margins[at] = trace[way[at]].deficit
    places, others = scratch[0], scratch[1]
    for at in range(len(way) - 1):
        meeting = trace[way[at]]
        is_rival = meeting.before != way[at + 1]
        if meeting.output != MEETING or (meeting.deficit > beam and not is_rival):
            continue
        place, other = at + 1, wide(meeting.before if is_rival else meeting.rival)
        own, theirs = 0, 0
        while max(own, theirs) < len(places):
            event = way[place] if place < len(way) else trace[way[-1]].before
            if other > event:  # Later events are stored later.
                others[theirs] = other
                theirs += _counts(trace, has_letters, other)
                other = trace[other].before
            elif other < event and place < len(way):
                places[own] = place
                own += _counts(trace, has_letters, event)
                place += 1
            else:
                break
        alike = 0
        while alike < min(own, theirs) and (
            trace[way[places[alike]]].output == trace[others[alike]].output
        ):
            alike += 1
        while alike < min(own, theirs) and (
            trace[way[places[own - 1]]].output == trace[others[theirs - 1]].output
        ):
            own, theirs = own - 1, theirs - 1
        margin = -meeting.deficit if is_rival else meeting.deficit
        for each in range(alike, own):
            margins[places[each]] = min(margins[places[each]], margin)
        if alike == own < theirs:  # The other way only inserts, so the output before is in doubt.
            place = places[own - 1] + 1 if own else at + 1
            while place < len(way) and not _counts(trace, has_letters, way[place]):
                place += 1
            if place < len(way):
                margins[place] = min(margins[place], margin)
