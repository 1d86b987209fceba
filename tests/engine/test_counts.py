"""`arc_counts` and `backward_scores`, beside enumerated paths."""

import math

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import lattice
from lattice import Graph, GraphBatch, Leaky, Log, Tropical, arc_counts, backward_scores
from lattice.graphs import markov_chain, topologies
from tests.support import epsilons
from tests.support.backends import on
from tests.support.random_graphs import LAYOUTS, random_batch
from tests.support.sampling import combinations
from tests.support.walks import score_walks

LENGTHS = [3, 0, 2]
SEMIRINGS = {"log": Log(), "leaky": Leaky(0.3), "tropical": Tropical()}
without_triton = pytest.mark.parametrize("backend", ["reference", "cpu"])


def enumerated_counts(scores, graphs, lengths, semiring, width=0):
    """Return [B, N], differentiably."""
    width, rows = max([width] + [graph.num_arcs for graph in graphs]), []
    for own, graph, length in zip(scores, graphs, lengths, strict=True):
        walks, _, totals = score_walks(own[:length], graph, semiring.leak)
        taken = [torch.tensor(walk.arcs, dtype=torch.long).bincount(None, width) for walk in walks]
        if not walks:
            rows.append(totals.new_zeros(width))
        elif semiring == Tropical():
            rows.append(taken[totals.argmax()].double())
        else:
            rows.append(totals.softmax(0) @ torch.stack(taken).double())
    return torch.stack(rows)


def enumerated_beta(scores, graph, semiring):
    """Return [S]: the total of the walks over all of `scores` that start in each state."""
    everywhere = graph.replace(start=torch.zeros(graph.num_states), leak=graph.leak)
    walks, _, totals = score_walks(scores, everywhere, semiring.leak)
    first = torch.tensor([walk.first for walk in walks])
    own = torch.where(first == torch.arange(graph.num_states)[:, None], totals, -math.inf)
    own = torch.nn.functional.pad(own, (0, 1), value=-math.inf)
    return own.amax(1) if semiring == Tropical() else own.logsumexp(1)


def check(backend, scores, graphs, lengths, semiring, given=None):
    arguments, options = (
        (scores, graphs if given is None else given, lengths),
        {"semiring": semiring},
    )
    close = {"atol": 1e-10 if scores.dtype == torch.float64 else 2e-5, "rtol": 0}
    counts = on(backend, arc_counts)(*arguments, **options)
    assert counts.dtype == scores.dtype
    expected = enumerated_counts(scores, graphs, lengths, semiring, counts.shape[1])
    assert_close(counts.double(), expected, **close)
    beta = on(backend, backward_scores)(*arguments, **options)
    expected = torch.full(beta.shape, -math.inf, dtype=torch.float64)
    for at, (graph, length) in enumerate(zip(graphs, lengths, strict=True)):
        for step in range(length + 1):
            row = enumerated_beta(scores[at, step:length], graph, semiring)
            expected[at, step, : len(row)] = row
    assert_close(beta.double(), expected, **close)


def padded_scores(dtype=torch.float64):
    scores = torch.randn(3, 3, 3, dtype=dtype)
    scores[1], scores[2, 2], scores[0, 1, 0] = math.nan, math.nan, -math.inf
    return scores


@combinations(layout=LAYOUTS, semiring=tuple(SEMIRINGS), dtype=(torch.float32, torch.float64))
def test_every_layout(backend, layout, semiring, dtype):
    graphs = random_batch(layout, 3, 3, 3, by_state=layout in LAYOUTS[1::2], degree=0.4)
    lengths = [min(each, 2) for each in LENGTHS] if semiring == "leaky" else LENGTHS
    check(backend, padded_scores(dtype), graphs, lengths, SEMIRINGS[semiring])


@pytest.mark.parametrize("saving", [None, 0, 0.3])
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_epsilons_are_counted_too(monkeypatch, saving, semiring):
    if saving is not None:
        epsilons.force_hubs(monkeypatch, saving)
    graphs = [
        epsilons.random_graph(seed, cycles=False, states=4, real=5, epsilons=4) for seed in range(6)
    ]
    graphs[1] = random_batch("shared", 1, 3, 3, by_state=False, degree=0)[0]
    scores = torch.randn(6, 2, 3, dtype=torch.float64)
    check("reference", scores, graphs, [2, 1, 2, 0, 2, 1], SEMIRINGS[semiring])
    check("reference", scores[:2], [graphs[0]] * 2, [2, 1], SEMIRINGS[semiring], graphs[0])


@without_triton
@pytest.mark.parametrize("hubs", [False, True])
def test_around_epsilon_cycles_a_count_is_the_totals_slope(monkeypatch, backend, hubs):
    if hubs:
        epsilons.force_hubs(monkeypatch, 0)
    graph, scores = epsilons.random_graph(3, cycles=True), torch.randn(1, 4, 3, dtype=torch.float64)
    change = 1e-6 * torch.randn(graph.num_arcs, dtype=torch.float64)
    up, down = (
        on("reference", lattice.total_score)(scores, graph.replace(weight=graph.weight + each))
        for each in (change, -change)
    )
    assert up.isfinite().all()
    assert_close(
        on(backend, arc_counts)(scores, graph) @ change, (up - down) / 2, atol=1e-13, rtol=0
    )


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_a_topologys_counts_follow_its_graphs_arcs(semiring):
    batch = topologies.ctc().expand([[1, 1], [2, 0], [2, 1]], [2, 0, 1])
    scores = padded_scores().nan_to_num(neginf=0)
    check("cpu", scores, list(batch), LENGTHS, SEMIRINGS[semiring], batch)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("as_graph", [False, True])
def test_a_markov_chain_counts_its_forbidden_transitions_as_0(semiring, as_graph):
    weights = torch.randn(11, 9, dtype=torch.float64).masked_fill(
        torch.rand(11, 9) < 0.2, -math.inf
    )
    chain, scores = (
        markov_chain(weights[:9], *weights[9:]),
        torch.randn(3, 2, 9, dtype=torch.float64),
    )
    lengths = [1, 0, 1] if semiring == "leaky" else [2, 0, 1]
    check(
        "cpu", scores, [chain[0]] * 3, lengths, SEMIRINGS[semiring], chain[0] if as_graph else chain
    )


@without_triton
def test_an_impossible_arc_keeps_its_place_and_its_label_takes_no_other_column(backend):
    arcs = [(0, 0, 0, -math.inf), (0, 1, 1, -math.inf), (0, 0, 2), (0, 1, 3), (1, 1, 3)]
    graph = Graph.from_arcs(arcs, final=1)
    check(backend, torch.randn(1, 3, 40), [graph], [3], Log())


@without_triton
@pytest.mark.parametrize("kind", ["learned", "mixed", "topology"])
def test_counts_are_differentiable(backend, kind):
    graphs = random_batch("shared", 3, 3, 3, by_state=False, degree=0)
    weight = torch.randn(3, dtype=torch.float64, requires_grad=True)
    given = graphs = [graphs[0].replace(final=weight)] * 3
    if kind == "mixed":
        graphs[0] = epsilons.random_graph(0, cycles=False, states=4, real=5, epsilons=4)
    if kind == "topology":
        unit = lattice.graphs.Topology(labels=[0], arcs=[(0, 0, weight[0])], leave={0: weight[1]})
        given = unit.expand([[1, 2], [2, 0], [2, 1]], [2, 0, 1])
        graphs = list(given)
    scores = torch.randn(3, 3, 3, dtype=torch.float64, requires_grad=True)
    found = on(backend, arc_counts)(scores, given, LENGTHS)
    expected = enumerated_counts(scores, graphs, LENGTHS, Log(), found.shape[1])
    upstream = torch.randn_like(found)
    slopes = torch.autograd.grad(found, (scores, weight), upstream, create_graph=True)
    assert_close(found, expected)
    assert_close(
        slopes, torch.autograd.grad(expected, (scores, weight), upstream, retain_graph=True)
    )
    with pytest.raises(NotImplementedError, match="second derivative of arc_counts"):
        slopes[0].square().sum().backward()


@without_triton
def test_a_nan_stays_in_its_sequence_and_no_path_counts_nothing(backend):
    graph = Graph.from_arcs([(0, 1, 0), (1, 2, -1), (2, 2, 1)], final=2)
    scores = torch.zeros(3, 2, 2)
    scores[0, 1, 1], scores[1, 0, 0] = math.nan, -math.inf
    for semiring in Log(), Tropical():
        counts = on(backend, arc_counts)(scores, graph, semiring=semiring)
        assert_close(counts, torch.tensor([[math.nan] * 3, [0] * 3, [1] * 3]), equal_nan=True)


def test_long_sequences_within_a_budget():
    batch = topologies.ctc().expand(torch.randint(1, 9, (2, 40)), [40, 25])
    scores, lengths = 5 * torch.randn(2, 300, 9), torch.tensor([300, 170])
    counts = arc_counts(scores, batch, lengths)
    assert_close(counts.sum(1), lengths.float())
    with lattice.memory_budget(0):
        assert_close(arc_counts(scores, batch, lengths), counts)
    both = lattice.forward_scores(scores, batch, lengths) + backward_scores(scores, batch, lengths)
    totals = lattice.total_score(scores, batch, lengths)
    assert_close(both.logsumexp(2)[:, :171], totals[:, None].expand(-1, 171))


@without_triton
def test_empty_batches_graphs_and_scores(backend):
    graph, void = Graph.from_arcs([(0, 0, 0)], final=0), Graph.from_arcs([], start=[], final=[])
    for semiring in SEMIRINGS.values():
        for size, steps, own in (0, 2, graph), (2, 0, graph), (2, 2, void):
            arguments, options = (torch.zeros(size, steps, 1), own), {"semiring": semiring}
            counts = on(backend, arc_counts)(*arguments, **options)
            assert_close(counts, torch.zeros(size, own.num_arcs))
            beta = on(backend, backward_scores)(*arguments, **options)
            assert beta.shape == (size, steps + 1, own.num_states)


@pytest.mark.parametrize("container", [lambda graphs: graphs[0], list, GraphBatch])
def test_vmap(container):
    graphs = container([epsilons.random_graph(seed, cycles=True) for seed in (3, 4)])
    scores = torch.randn(3, 2, 4, 3)

    def slope(x):
        return grad(lambda x: arc_counts(x, graphs).square().sum())(x)

    def best(x):
        return arc_counts(x, graphs, semiring=Tropical())

    with lattice.use_backend("reference"):
        for query in slope, best, lambda x: backward_scores(x, graphs):
            assert_close(vmap(query)(scores), torch.stack([query(x) for x in scores]))


def test_backward_scores_have_no_derivative():
    beta = backward_scores(
        torch.zeros(1, 2, 1, requires_grad=True), Graph.from_arcs([(0, 0, 0)], final=0)
    )
    with pytest.raises(NotImplementedError, match="derivative of backward_scores"):
        beta.sum().backward()
