"""Seeded graphs whose structure leads to a chosen layout."""

import numpy as np

from lattice import Graph, GraphBatch
from tests.support.layouts import compiled_of

LAYOUTS = ("band", "neighbours", "shared band", "sparse", "shared")
"""A band of any offsets, one of the offsets 0 to 2, one band for all, and the two other layouts."""


def random_graph(rng, states, classes, *, offsets=None, by_state=False, degree=2.0):
    """With `offsets`, a band; else a graph with more slots than a band may have."""
    if offsets is None:
        count = int(degree * states)
        ends = list(
            zip(rng.integers(states, size=count), rng.integers(states, size=count), strict=True)
        )
        # Five offsets, two of them three times over; the ring keeps every state in use.
        ends += [(0, 0), (0, 1), (0, 1), (0, 1), (1, 0), (2, 0), (2, 0), (2, 0), (0, 2)]
        ends += [(s, (s + 1) % states) for s in range(2, states)]
    else:
        ends = [(s, s + o) for s in range(states) for o in offsets if 0 <= s + o < states]
        ends = [end for end in ends if rng.random() < 0.9 or abs(end[1] - end[0]) <= 1]
    own = rng.integers(classes, size=states)
    arcs = [
        (src, dst, own[dst] if by_state else (own[dst] + at) % classes, rng.normal(-1))
        for at, (src, dst) in enumerate(ends)
    ]
    start = {0: rng.normal(), int(rng.integers(states)): rng.normal()}
    final = {states - 1: rng.normal(), int(rng.integers(states)): rng.normal()}
    return Graph.from_arcs(arcs, start=start, final=final)


def random_batch(layout, size, states, classes, *, by_state, seed=0, degree=2.0):
    """Return `size` graphs of about `states` states, which compile to `layout`."""
    rng = np.random.default_rng(seed)
    offsets = {"band": (-1, 0, 1, 1, 3), "neighbours": (0, 1, 2), "shared band": (0, 1)}.get(layout)
    options = {"offsets": offsets, "by_state": by_state, "degree": degree}
    if layout.startswith("shared"):
        graphs = [random_graph(rng, states, classes, **options)] * size
    else:
        least = 3 if offsets is None else 1
        sizes = [max(states - at * (states // 8 + 1), least) for at in range(size)]
        graphs = [random_graph(rng, each, classes, **options) for each in sizes]
    arcs = compiled_of(GraphBatch(graphs)).tensors.arcs
    assert arcs.name == ("band" if offsets else layout)
    assert arcs.by_state == by_state or states < 3
    return graphs
