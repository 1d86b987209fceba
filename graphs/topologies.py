"""The usual topologies."""

import math

from lattice.graphs.constants import remembered
from lattice.graphs.topology import Topology

_HALF = math.log(0.5)


@remembered
def ctc(blank: int = 0, *, self_loops: bool = True, blank_between_repeats: bool = True) -> Topology:
    """A token lasts one frame or, with `self_loops`, several. Blanks fill the other frames."""
    return Topology(
        labels=[0],
        stride=1,
        arcs={(0, 0): 0.0} if self_loops else {},
        enter={0: 0.0},
        leave={0: 0.0},
        blank=blank,
        blank_between_repeats=blank_between_repeats,
    )


@remembered
def chain() -> Topology:
    """Kaldi's chain: phone y scores column 2y on its first frame, and 2y + 1 on later ones."""
    return Topology(
        labels=[0, 1],
        stride=2,
        arcs={(0, 1): _HALF, (1, 1): _HALF},
        enter={0: 0.0},
        leave={0: _HALF, 1: _HALF},
    )


@remembered
def hmm(states: int = 3) -> Topology:
    """A left-to-right HMM with a column for each state, which stays or advances with equal odds."""
    stay = {(i, i): _HALF for i in range(states)}
    advance = {(i, i + 1): _HALF for i in range(states - 1)}
    return Topology(
        labels=range(states),
        stride=states,
        arcs={**stay, **advance},
        enter={0: 0.0},
        leave={states - 1: _HALF},
    )
