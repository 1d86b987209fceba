"""Where a random walk through a graph spends its first steps: the default leak."""

import numpy as np

from lattice.graphs.core.arcs import Arcs, FloatArray, log_sum_by
from lattice.graphs.epsilon.routes import Routes

_STEPS = 100


def mean_occupancy(arcs: Arcs, entries: Routes | None = None) -> FloatArray:
    """Return [S] probabilities, as `leak_distribution` defines them. `arcs` has no epsilons.

    If it has hubs, `entries` are those of `Folded`.
    """
    places = size = len(arcs.start)
    owner = place = np.arange(size)
    weight = np.zeros(size)
    if entries is not None:
        (owner, place, weight, _), size = entries, entries.src.max() + 1
        arcs = arcs.select(arcs.dst < size)
    if not (arcs.start > -np.inf).any():
        return np.zeros(size)
    leaving = log_sum_by(arcs.src, arcs.weight, places)
    outgoing = np.logaddexp(log_sum_by(owner, weight + leaving[place], size), arcs.final[:size])
    share = np.exp(weight + leaving[place] - np.where(outgoing > -np.inf, outgoing, 0)[owner])
    probability = np.exp(arcs.weight - leaving[arcs.src])
    vector, total = np.exp(arcs.start[:size] - arcs.start[:size].max()), np.zeros(size)
    for _ in range(_STEPS):
        mass = vector.sum()
        if mass == 0:
            break
        vector = vector / mass
        total += vector
        departing = np.bincount(place, vector[owner] * share, places)
        vector = np.bincount(arcs.dst, departing[arcs.src] * probability, size)
    mean: FloatArray = total / total.sum()
    return mean
