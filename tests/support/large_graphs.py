"""Graphs whose epsilons connect very many pairs of states, and calls on them.

`python -m tests.support.large_graphs NAME...` makes the calls under a cap on memory.
"""

import math
import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lattice
from lattice import Graph, GraphBatch, InputError
from lattice.graphs import closure, compose, for_chunks, remove_epsilon, topologies, union

N, STEPS = 20_000, 3
CAP = 2_000_000_000
"""Bytes, most of them for the reference back end. N * N numbers would take 3.2 GB."""
EACH = np.arange(N)


def graph_of(*groups, start=0, final):
    """Each group is (src, dst, label), of arrays or numbers. Each arc writes its own index."""
    arcs = np.concatenate([np.broadcast_arrays(*map(np.atleast_1d, x)) for x in groups], axis=1)
    states = np.arange(arcs[:2].max() + 1)
    src, dst, label = arcs
    start, final = (np.where(np.isin(states, each), 0.0, -np.inf) for each in (start, final))
    ends = {"start": start, "final": final, "output_labels": np.arange(len(src))}
    return Graph(src=src, dst=dst, label=label, weight=np.zeros(len(src)), **ends)


def check(graph, paths):
    """Compare the queries with the number of `paths`, all of which read label 0 and weigh 0."""
    scores, log = torch.zeros(2, STEPS, 1, dtype=torch.float64), math.log(paths)
    for graphs in graph, GraphBatch([graph, graph]):
        assert lattice.total_score(scores, graphs).tolist() == pytest.approx([log] * 2)
    assert lattice.entropy(scores, graph).tolist() == pytest.approx([log] * 2, abs=1e-9)
    assert lattice.expected_cost(scores, scores + 1, graph).tolist() == pytest.approx([STEPS] * 2)
    torch.testing.assert_close(lattice.posteriors(scores, graph), scores + 1)
    path = lattice.best_path(scores, [graph, graph])
    assert path.score.tolist() == [0, 0]
    taken = path.output_labels[0]
    src, dst, label = graph.src[taken], graph.dst[taken], graph.label[taken]
    assert (graph.start[src[0]], graph.final[dst[-1]]) == (0, 0)
    assert src[1:].equal(dst[:-1])
    assert path.states[0].equal(dst[label >= 0])


def refused(call, message):
    with pytest.raises(InputError, match=f"{message}.*size_limits"):
        call()


def epsilons_in_and_arcs_out():
    check(graph_of((1 + EACH, 0, -1), (0, 1 + EACH, 0), final=0), N**STEPS)


def arcs_in_and_epsilons_out():
    check(graph_of((1 + EACH, 0, 0), (0, 1 + EACH, -1), final=0), N**STEPS)


def closure_of_a_union():
    loop = closure(union([Graph.from_arcs([(0, 1, 0)], final=1)] * N))
    check(graph_of((loop.src, loop.dst, loop.label), start=2 * N, final=2 * N), N**STEPS)


def hubs_in_a_row():
    ends, between = 2 + EACH, 2 + N + EACH
    groups = (ends, 0, -1), (0, between, -1), (between, 1, -1), (1, ends, 0)
    check(graph_of(*groups, start=2, final=ends), N ** (2 * STEPS))


def back_off():
    """N histories back off to N / 100 shorter ones, and those to state 0."""
    long, short = 1 + EACH, 1 + N + EACH // 100
    groups = (long, short, -1), (short[::100], 0, -1), (long, long, 0), (short, long, 0)
    check(graph_of(*groups, (0, long, 0), start=1, final=long), (1 + 100 + N) ** STEPS)


def chain():
    graph = graph_of((EACH, EACH + 1, -1), (N, 0, 0), final=N)
    check(graph, 1)
    alpha = lattice.forward_scores(torch.zeros(1, 1, 1), graph)
    assert alpha[0, 1].isfinite().nonzero().tolist() == [[0]]
    plain = Graph.from_arcs([(s, s + 1, -1) for s in range(N)] + [(N, 0, 1)], final=N)
    assert remove_epsilon(plain).num_arcs == N + 1
    blank_or_one = lattice.total_score(torch.zeros(1, 1, 2), topologies.ctc().expand(plain))
    assert blank_or_one.item() == pytest.approx(math.log(2))


def chain_with_loops():
    check(graph_of((EACH[:-1], EACH[1:], -1), (EACH, EACH, 0), final=N - 1), math.comb(N + 2, 3))


def too_much_folding():
    scores = torch.zeros(1, 1, 1)
    hub = graph_of((1 + EACH, 0, -1), (0, 1 + EACH, 0), final=0)
    looped = graph_of((EACH[:-1], EACH[1:], -1), (EACH, EACH, 0), final=N - 1)
    for graph, size in (hub, "400,020,000"), (looped, "200,010,000"):
        fields = "src", "dst", "label", "weight", "start", "final"
        acceptor = Graph(**{name: getattr(graph, name) for name in fields})
        for call in for_chunks, remove_epsilon:
            refused(lambda: call(acceptor), f"folding the epsilons would make {size} arcs")  # noqa: B023
    words = 1 + np.arange(3000)
    loop = graph_of((words, 0, -1), (0, words, 0), final=0)
    refused(lambda: lattice.arc_counts(scores, loop, semiring=lattice.Leaky(0.1)), "the room of")


def a_tangle():
    src, dst = np.random.default_rng(0).integers(N, size=(2, 3 * N))
    graph = graph_of((src, dst, -1), (EACH, EACH, 0), final=0).replace(weight=np.full(4 * N, -5.0))
    refused(lambda: lattice.total_score(torch.zeros(1, 1, 1), graph), "folding the epsilons")


def too_much_learned_folding():
    weight = torch.zeros(1, requires_grad=True)
    word = Graph.from_arcs([(0, 1, 0)], final=1).replace(weight=weight)
    refused(lambda: closure(union([union([word] * 200)] * 100)), "would make [0-9,]{11} arcs")
    chain = Graph.from_arcs([(s, s + 1, -1) for s in range(N)], final=N)
    refused(lambda: union(chain, word), "would make 200,010,001 arcs")


def too_much_composing():
    many = np.arange(30_000)
    loops = Graph.from_arcs([(0, 0, 0)] * len(many), final=0)
    refused(lambda: compose(loops, loops), "at least 900,000,000 arcs")
    starts = graph_of((many, many, 0), start=many, final=many)
    refused(lambda: compose(starts, starts), "at least 900,000,000 states")
    distinct = graph_of((0, 0, many), final=0)
    assert compose(distinct, distinct).num_arcs == len(many)


def too_much_expanding():
    units = 1 + EACH
    ctc = topologies.ctc()
    refused(lambda: ctc.expand(graph_of((0, 0, units), final=0)), "400,060,001 arcs")
    words = graph_of((0, units, -1), (units, N + 1, units), (N + 1, 0, -1), final=0)
    refused(lambda: ctc.expand(words), r"400,0\d\d,\d+ arcs")
    looped = graph_of((EACH[:-1], EACH[1:], -1), (EACH, EACH, units), final=N - 1)
    refused(lambda: ctc.expand(looped), r"at least 100,0\d\d,\d+ states")
    long = graph_of((EACH, EACH + 1, 1), final=N)
    refused(lambda: topologies.hmm(6000).expand(long), "120,000,001 states")


if __name__ == "__main__":
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + CAP,) * 2)
    with lattice.use_backend("reference"):
        for name in sys.argv[1:]:
            globals()[name]()
