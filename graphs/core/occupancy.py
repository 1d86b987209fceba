"""Where a random walk through a graph spends its first steps: the default leak."""

import numpy as np

from lattice.graphs.core.arcs import Arcs, FloatArray, log_sum_by

_STEPS = 100


def mean_occupancy(arcs: Arcs) -> FloatArray:
    """Return [S] probabilities, as `leak_distribution` defines them. `arcs` has no epsilons."""
    size = len(arcs.start)
    if not (arcs.start > -np.inf).any():
        return np.zeros(size)
    outgoing = np.logaddexp(log_sum_by(arcs.src, arcs.weight, size), arcs.final)
    probability = np.exp(arcs.weight - outgoing[arcs.src])
    vector = np.exp(arcs.start - arcs.start.max())
    total = np.zeros(size)
    for _ in range(_STEPS):
        mass = vector.sum()
        if mass == 0:
            break
        vector = vector / mass
        total += vector
        vector = np.bincount(arcs.dst, vector[arcs.src] * probability, size)
    mean: FloatArray = total / total.sum()
    return mean
