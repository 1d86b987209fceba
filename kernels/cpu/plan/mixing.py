"""How quickly a random walk through a graph forgets where it began."""

import numpy as np
import scipy.sparse

from lattice.kernels.cpu.arrays import Array

_MOST_STEPS = 400
_FORGOTTEN = 1e-5
_FADING = _FORGOTTEN ** (1 / _MOST_STEPS)


def mixes_quickly(src: Array, dst: Array, weight: Array, states: int) -> bool:
    """Return whether a walk along these arcs, [A] each, forgets 3% or more at each step.

    The walk takes each state's arcs in proportion to their weights, and leaves a dead end for any
    state. Each state gets a random number, and each step replaces that by its mean over the next
    states. The numbers become equal as fast as the walk forgets. A state that is rarely left, or a
    group of them, keeps its own.

    A state that only loops, as at the end of an n-gram's sentence, counts as a dead end if its loop
    weighs less than a typical state's arcs: what it holds then fades beside the rest.
    """
    probability = np.exp(weight)
    outgoing = np.bincount(src, probability, states)
    shares = probability / np.maximum(outgoing, np.finfo(np.float64).tiny)[src]
    walk = scipy.sparse.csr_array((shares, (src, dst)), shape=(states, states))
    only_loops = np.bincount(src, probability * (src != dst), states) == 0
    dead_ends = np.flatnonzero(only_loops & (outgoing <= _FADING * np.median(outgoing)))
    values = np.random.default_rng(0).standard_normal(states)
    for _ in range(_MOST_STEPS):
        before, values = values, walk @ values
        if len(dead_ends):
            values[dead_ends] = before.mean()
        if np.ptp(values) < _FORGOTTEN:
            return True
    return False
