"""Folding, composing and expanding take memory in proportion, or are refused by their size."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lattice
from lattice import Graph, InputError, size_limits
from lattice.graphs import closure, compose, remove_epsilon, topologies, union
from lattice.graphs.algebra import composition
from lattice.graphs.expand import expansion
from tests.graphs.test_hubs import random_graph

LARGE = {
    "hubs": "epsilons_in_and_arcs_out arcs_in_and_epsilons_out closure_of_a_union hubs_in_a_row",
    "chains": "back_off chain chain_with_loops a_tangle",
    "refused": "too_much_folding too_much_learned_folding too_much_composing too_much_expanding",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory as Linux does")
@pytest.mark.parametrize("kind", LARGE)
def test_large_graphs_under_a_cap_on_memory(kind):
    command = [sys.executable, "-m", "tests.support.large_graphs", *LARGE[kind].split()]
    threads = {**os.environ, "OMP_NUM_THREADS": "1"}  # Each thread reserves address space.
    subprocess.run(command, cwd=Path(__file__).parents[2], env=threads, check=True)


def loops(count):
    return Graph.from_arcs([(0, 0, 1)] * count, final=0)


def ring(count):
    return Graph.from_arcs([(s, (s + 1) % count, 1) for s in range(count)], final=0)


def hub(epsilons, arcs):
    into = [(1 + state, 0, -1) for state in range(epsilons)]
    return Graph.from_arcs(into + [(0, 1, label) for label in range(arcs)], final=0)


@pytest.mark.parametrize(
    ("limit", "size", "build"),
    [
        ("arcs", 12, lambda: compose(loops(3), loops(4))),
        ("arcs", 35, lambda: compose(ring(5), ring(7))),
        ("states", 35, lambda: compose(ring(5), ring(7))),
        ("states", 16, lambda: topologies.hmm(3).expand(ring(5))),
        ("arcs", 31, lambda: topologies.hmm(3).expand(ring(5))),
        ("arcs", 35, lambda: remove_epsilon(hub(6, 5))),
    ],
)
def test_a_limit_admits_its_own_size_and_no_more(limit, size, build):
    with size_limits(**{limit: size - 1}), pytest.raises(InputError, match=rf"\d {limit}, but"):
        build()
    with size_limits(**{limit: size}):
        assert getattr(build(), f"num_{limit}") == size


def test_a_query_under_a_low_limit_takes_hubs_or_is_refused():
    def total():
        word = Graph.from_arcs([(0, 1, 0)], final=1)
        with lattice.use_backend("reference"):
            return lattice.total_score(torch.zeros(1, 2, 1), closure(union([word] * 100))).exp()

    with size_limits(arcs=1000):
        assert total().item() == pytest.approx(100**2)
    with size_limits(arcs=150), pytest.raises(InputError, match="folding the epsilons would make"):
        total()


def fields(graph):
    return [getattr(graph, name) for name in ("src", "dst", "label", "weight", "start", "final")]


@pytest.mark.parametrize("seed", range(5))
def test_composing_in_pieces_changes_nothing(monkeypatch, seed):
    first = random_graph(seed, cycles=True, real=20)
    arcs = np.random.default_rng(seed).integers([3, 3, 28], size=(60, 3)).tolist()
    second = Graph.from_arcs(arcs, start=[0, 1], final=2)
    expected = fields(compose(first, second))
    monkeypatch.setattr(composition, "_MOST_PROBES", 3)
    torch.testing.assert_close(fields(compose(first, second)), expected)


@pytest.mark.parametrize("seed", range(5))
def test_both_searches_for_junctions_agree(monkeypatch, seed):
    graph, ctc = random_graph(seed, cycles=True, states=10, epsilons=12), topologies.ctc(3)
    monkeypatch.setattr(expansion, "_SHALLOW", 100)
    expected = fields(ctc.expand(graph))
    monkeypatch.setattr(expansion, "_SHALLOW", 1)
    torch.testing.assert_close(fields(ctc.expand(graph)), expected)
