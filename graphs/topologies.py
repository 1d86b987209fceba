"""The usual topologies."""

import math

from lattice._checks import flag
from lattice._tensors import remembered
from lattice.graphs.expand.periodic import Period
from lattice.graphs.expand.unit import read_index
from lattice.graphs.topology import Topology, period_in

__all__ = ["chain", "ctc", "hmm"]

_HALF = math.log(0.5)


@remembered
def ctc(blank: int = 0, *, self_loops: bool = True, blank_between_repeats: bool = True) -> Topology:
    """A token lasts one frame or, with `self_loops`, several. Blanks fill the other frames.

    Without `blank_between_repeats` this is compact CTC, without `self_loops` selfless CTC, and
    without either minimal CTC.

    >>> ctc().expand([[3, 3]])[0]
    Graph(5 states, 9 arcs)
    """
    return Topology(
        labels=[0],
        arcs=[(0, 0)] if flag(self_loops, "self_loops") else [],
        blank=read_index(blank, "blank"),
        blank_between_repeats=blank_between_repeats,
    )


@remembered
def ctc_period(blank: int) -> Period:
    return period_in(ctc(blank))


@remembered
def chain() -> Topology:
    """Kaldi's chain: phone y scores column 2y on its first frame, and 2y + 1 on later ones.

    >>> chain().num_columns(40)
    80
    """
    return Topology(labels=[0, 1], arcs=[(0, 1, _HALF), (1, 1, _HALF)], leave={0: _HALF, 1: _HALF})


@remembered
def hmm(states: int = 3, *, skips: bool = False) -> Topology:
    """A left-to-right HMM, in which state i of unit y scores column `y * states + i`.

    A state stays or advances with equal odds. With `skips`, any state but the last may also jump
    over the next, again with equal odds.

    >>> hmm(3).num_columns(40)
    120
    """
    states, skips = read_index(states, "states", least=1), flag(skips, "skips")
    arcs, leave = [], {}
    for i in range(states):
        ahead = range(i, min(i + (2 if skips else 1), states) + 1)
        arcs += [(i, j, -math.log(len(ahead))) for j in ahead if j < states]
        if states in ahead:
            leave[i] = -math.log(len(ahead))
    return Topology(labels=range(states), arcs=arcs, leave=leave)
