"""An FST as OpenFst stores it, before its labels and costs become ours."""

from typing import NamedTuple

from lattice.graphs.arcs import Floats, Integers


class Fst(NamedTuple):
    """Label 0 is epsilon, and a cost is minus a log weight."""

    src: Integers  # [A]
    dst: Integers  # [A]
    input_label: Integers  # [A]
    output_label: Integers  # [A]
    cost: Floats  # [A]
    start: int  # -1 if there is none
    final_cost: Floats  # [S]
