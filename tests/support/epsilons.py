"""Seeded graphs with epsilons, and folding them through hubs although they are small."""

import numpy as np

from lattice import Graph
from lattice.graphs.epsilon import elimination, folding

CLASSES = 3


def force_hubs(monkeypatch, saving):
    """No folding counts as small. With a `saving` of 0, every state that can be a hub is one.

    With 0.3, hubs that cost more than they save are taken out again.
    """
    monkeypatch.setattr(folding, "_SMALL", -1)
    monkeypatch.setattr(folding, "_SMALL_GROWTH", -1)
    monkeypatch.setattr(elimination, "_LEAST_SAVING", saving)
    monkeypatch.setattr(elimination, "_MOST_JOINED", 4)
    if saving != 0.3:
        monkeypatch.setattr(folding, "joined_at_hubs", lambda *_: None)


def random_graph(seed, *, cycles, whole=False, states=6, real=9, epsilons=8):
    """Each arc writes its own index. With `whole`, weights are 0 or -1, so that many paths tie."""
    rng = np.random.default_rng(seed)
    src, dst = rng.integers(states, size=(2, real + epsilons))
    label = rng.permutation(np.append(rng.integers(CLASSES, size=real), [-1] * epsilons))
    if not cycles:
        height = rng.permutation(states)
        is_down = (label < 0) & (height[src] > height[dst])
        src, dst = np.where(is_down, dst, src), np.where(is_down, src, dst)
        label[(label < 0) & (src == dst)] = 0

    def weights(size, impossible):
        weight = -1.0 * (rng.random(size) < 0.3) if whole else rng.normal(size=size)
        return np.where(rng.random(size) < impossible, -np.inf, weight)

    weight = weights(len(src), 0.05)
    if cycles and not whole:  # The epsilons out of a state have a probability below 0.9.
        degree = np.bincount(src[label < 0], minlength=states)[src].clip(1)
        weight = np.where(label < 0, np.log(0.9 / degree) - np.abs(weight), weight)
    ends = {"start": weights(states, 0.5), "final": weights(states, 0.5)}
    outputs = np.arange(len(src))
    return Graph(src=src, dst=dst, label=label, weight=weight, output_labels=outputs, **ends)
