"""`top_paths` and `sample_paths`, beside enumerated paths."""

import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from torch.func import vmap
from torch.testing import assert_close

import lattice
from lattice import Graph, GraphBatch, InputError, Leaky, Paths, Tropical, sample_paths, top_paths
from lattice.graphs import markov_chain, topologies
from tests.support import epsilons
from tests.support.backends import running_on
from tests.support.random_graphs import LAYOUTS, random_batch
from tests.support.sampling import combinations
from tests.support.walks import score_walks

LENGTHS = [3, 0, 2]
without_triton = pytest.mark.parametrize("backend", ["reference", "cpu"])


def ask(backend, query, scores, *args, **options):
    with running_on(backend) as device:
        return Paths(*(part.cpu() for part in query(scores.to(device), *args, **options)))


def draw(backend, *args, seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    return ask(backend, sample_paths, *args, generator=generator, **options)


def enumerated(scores, graph, length, leak=0.0):
    """Return every path, best first, with the axis K first."""
    walks, labels, totals = score_walks(scores[:length], graph, leak)
    dst, label = graph.dst.tolist(), graph.label.tolist()
    states = [[dst[arc] for arc in walk.arcs if label[arc] >= 0] for walk in walks]
    states, order = (
        torch.tensor(states, dtype=torch.long).view(labels.shape),
        totals.argsort(descending=True),
    )
    padded = (
        torch.nn.functional.pad(x, (0, len(scores) - length), value=-1) for x in (labels, states)
    )
    return Paths(totals[order], *(part[order] for part in padded))


def keys(paths):
    """Return something hashable for each path that has a score."""
    rows = zip(*(part.tolist() for part in paths), strict=True)
    return [
        (round(score, 7), *labels, *states) for score, labels, states in rows if score > -math.inf
    ]


def row(paths, at):
    return Paths(*(part[at] for part in paths))


def check_top(backend, scores, graphs, lengths, k, given=None):
    arguments = scores, graphs if given is None else given, lengths
    found = ask(backend, top_paths, *arguments, k=k)
    with running_on("reference"):
        best = lattice.best_path(*arguments)
    assert_close(tuple(part[:, 0] for part in found), (best.score, best.labels, best.states))
    for at, (graph, length) in enumerate(zip(graphs, lengths, strict=True)):
        every, own = enumerated(scores[at], graph, length), row(found, at)
        count = min(k, len(every.score))
        assert_close(own.score[:count], every.score[:count])
        assert not Counter(keys(own)) - Counter(keys(every))  # Each is a path, and none repeats.
        assert (own.score[count:] == -math.inf).all()
        assert (own.labels[count:] == -1).all()
        assert (own.states[count:] == -1).all()


def check_samples(backend, scores, graphs, lengths, samples, given=None, leak=0.0):
    found = draw(
        backend,
        scores,
        graphs if given is None else given,
        lengths,
        samples=samples,
        semiring=Leaky(leak),
    )
    for at, (graph, length) in enumerate(zip(graphs, lengths, strict=True)):
        every, seen = enumerated(scores[at], graph, length, leak), Counter(keys(row(found, at)))
        expected = Counter()
        for key, share in zip(keys(every), every.score.softmax(0).tolist(), strict=True):
            expected[key] += samples * share
        assert seen.keys() <= expected.keys()
        assert seen.total() == (samples if expected else 0)
        assert expected or (found.labels[at] == -1).all()
        common = [key for key, count in expected.most_common() if count >= 5][:-1]
        if common:  # The last bin has all the other paths.
            bins = ([counts[key] for key in common] for counts in (seen, expected))
            assert chisquare(*([*each, samples - sum(each)] for each in bins)).pvalue > 1e-4


def padded_scores():
    scores = torch.randn(3, 3, 3, dtype=torch.float64).transpose(1, 2)
    scores[1], scores[2, 2], scores[0, 1, 0] = math.nan, math.nan, -math.inf
    return scores


@combinations(layout=("band", "neighbours", "shared"), k=(1, 7, 150))
def test_the_best_paths_of_every_layout(backend, layout, k):
    graphs = random_batch(layout, 3, 4, 3, by_state=layout in LAYOUTS[1::2], degree=0.5)
    check_top(backend, padded_scores(), graphs, LENGTHS, k)


@pytest.mark.parametrize("layout", ["band", "shared"])
def test_samples_follow_the_posterior(backend, layout):
    graphs = random_batch(layout, 3, 4, 3, by_state=layout in LAYOUTS[1::2], degree=0.5)
    check_samples(backend, padded_scores(), graphs, LENGTHS, 1500)


@without_triton
def test_a_topology(backend):
    batch = topologies.ctc().expand([[1, 2], [2, 0], [2, 1]], [2, 0, 1])
    scores = torch.randn(3, 5, 3, dtype=torch.float64)
    check_top(backend, scores, list(batch), [5, 2, 4], 12, batch)
    check_samples(backend, scores, list(batch), [5, 2, 4], 1000, batch)


@without_triton
def test_a_markov_chain(backend):
    weights = torch.randn(11, 9, dtype=torch.float64).masked_fill(
        torch.rand(11, 9) < 0.2, -math.inf
    )
    chain, scores = (
        markov_chain(weights[:9], *weights[9:]),
        torch.randn(2, 3, 9, dtype=torch.float64),
    )
    check_top(backend, scores, list(chain) * 2, [3, 1], 12, chain)
    check_samples(backend, scores, list(chain) * 2, [2, 1], 1000, chain)


def test_ties_give_distinct_paths_and_best_paths_first(backend):
    graphs = random_batch("sparse", 3, 4, 3, by_state=False, degree=0.5)
    graphs = [each.replace(weight=each.weight * 0, start=[0, 1], final=[1, 2]) for each in graphs]
    check_top(backend, torch.zeros(3, 3, 3, dtype=torch.float64), graphs, LENGTHS, 9)


@pytest.mark.parametrize("saving", [None, 0, 0.3])
def test_paths_that_differ_in_their_epsilons_are_different(monkeypatch, saving):
    if saving is not None:
        epsilons.force_hubs(monkeypatch, saving)
    scores, lengths = torch.randn(8, 3, 3, dtype=torch.float64), [3, 2, 0, 1, 2, 3, 2, 2]
    for whole in False, True:
        sizes = {"states": 5, "real": 6, "epsilons": 6}
        graphs = [
            epsilons.random_graph(seed, cycles=False, whole=whole, **sizes) for seed in range(8)
        ]
        graphs[1] = random_batch("shared", 1, 3, 3, by_state=False, degree=0)[0]
        for k in 1, 4, 60:
            check_top("reference", scores * (not whole), graphs, lengths, k)
        check_samples("reference", scores, graphs, lengths, 1000)


def test_the_other_semirings():
    plain = random_batch("shared band", 1, 3, 3, by_state=False)[0]
    weight = plain.weight.requires_grad_()
    folded = epsilons.random_graph(0, cycles=False, states=4, real=5, epsilons=4)
    graphs, lengths = [plain.replace(weight=weight), plain, folded], [2, 0, 2]
    scores = padded_scores().requires_grad_()
    check_samples("reference", scores, graphs, lengths, 2000, leak=0.3)
    found = ask("reference", top_paths, scores, graphs, lengths, k=2, semiring=Leaky(0.3))
    for at, (graph, length) in enumerate(zip(graphs, lengths, strict=True)):
        assert_close(found.score[at], enumerated(scores[at], graph, length, 0.3).score[:2])
    assert torch.autograd.grad(found.score.sum(), scores, retain_graph=True)[0].sum() == 8
    with pytest.raises(NotImplementedError, match="by learned weights in Leaky"):
        found.score.sum().backward()
    best = ask("reference", top_paths, scores, graphs, lengths, k=1, semiring=lattice.Log())
    drawn = draw("reference", scores, graphs, lengths, samples=2, semiring=Tropical())
    assert_close(tuple(drawn), tuple(torch.cat([part, part], 1) for part in best))


@pytest.mark.parametrize("hubs", [False, True])
def test_epsilon_cycles(monkeypatch, backend, hubs):
    if hubs:
        epsilons.force_hubs(monkeypatch, 0)

    def looping(weight):
        arcs = [(0, 1, 0), (1, 2, -1, 0.3), (2, 1, -1, weight - 0.3), (2, 3, 0, -0.3)]
        return Graph.from_arcs(arcs, final=3)

    scores, half = torch.zeros(1, 2, 1, dtype=torch.float64), math.log(0.5)
    for weight in half, -1000.0:
        found = ask(backend, top_paths, scores, looping(weight), k=5)
        assert_close(found.score[0], weight * torch.arange(5.0, dtype=torch.float64))
        assert (found.states == torch.tensor([1, 3])).all()
    assert ask(backend, top_paths, scores, looping(0.0), k=3).score.abs().max() < 1e-15
    found = draw(backend, scores, looping(half), samples=1024)
    turns = (found.score[0] / half).round().long()
    assert_close(found.score[0], turns.double() * half)
    assert chisquare(turns.clamp(max=5).bincount(), [512, 256, 128, 64, 32, 32]).pvalue > 1e-4


@pytest.mark.parametrize("kind", ["shared", "list", "topology"])
def test_a_score_has_the_gradient_of_its_own_path(kind):
    graphs = random_batch("shared", 3, 3, 3, by_state=False, degree=0)
    weight = torch.randn(graphs[0].num_arcs, dtype=torch.float64, requires_grad=True)
    given = graphs = [graphs[0].replace(weight=weight, start=weight[:3], final=weight[3:6])] * 3
    if kind == "list":
        graphs[0] = epsilons.random_graph(0, cycles=False, states=4, real=5, epsilons=4)
    if kind == "topology":
        unit = lattice.graphs.Topology(labels=[0], arcs=[(0, 0, weight[0])], leave={0: weight[1]})
        given = unit.expand([[1, 2], [2, 0], [2, 1]], [2, 0, 1])
        graphs = list(given)
    scores = padded_scores().requires_grad_()
    for found in (
        top_paths(scores, given, LENGTHS, k=4),
        sample_paths(scores, given, LENGTHS, samples=4),
    ):
        expected = 0
        upstream = torch.randn_like(found.score)
        for at, (graph, length) in enumerate(zip(graphs, LENGTHS, strict=True)):
            every = enumerated(scores[at], graph, length)
            for key, factor in zip(keys(row(found, at)), upstream[at], strict=False):
                expected = expected + factor * every.score[keys(every).index(key)]
        assert_close(
            torch.autograd.grad(found.score, (scores, weight), upstream, retain_graph=True),
            torch.autograd.grad(expected, (scores, weight), retain_graph=True),
        )


def test_back_ends_and_budgets_draw_and_rank_alike(backend):
    batch = topologies.ctc().expand(torch.randint(1, 9, (3, 6)), [6, 2, 4])
    arguments = torch.randn(3, 20, 9), batch, [20, 3, 11]
    drawn, top = (
        draw("reference", *arguments, samples=9),
        ask("reference", top_paths, *arguments, k=9),
    )
    for budget in math.inf, 0:
        with lattice.memory_budget(budget):
            assert_close(draw(backend, *arguments, samples=9), drawn)
            assert_close(ask(backend, top_paths, *arguments, k=9), top)
    assert not torch.equal(draw(backend, *arguments, samples=9, seed=1).labels, drawn.labels)


def test_samples_repeat_with_torchs_seed_and_match_the_posteriors_of_long_sequences():
    batch = topologies.ctc().expand(torch.randint(1, 9, (2, 100)), [100, 70])
    scores, found = 3 * torch.randn(2, 400, 9), []
    for _ in range(2):
        torch.manual_seed(5)
        found.append(sample_paths(scores, batch, samples=2000))
    assert_close(*found, rtol=0, atol=0)
    shares = torch.zeros(2, 400, 9).scatter_add_(2, found[0].labels.mT, torch.ones(2, 400, 2000))
    assert_close(shares / 2000, lattice.posteriors(scores, batch), atol=0.06, rtol=0)  # 5 sigma


def test_threads_change_nothing():
    batch, found = topologies.ctc().expand(torch.randint(1, 9, (5, 30))), []
    scores, before = torch.randn(5, 200, 9), torch.get_num_threads()
    for threads in 1, 3:
        torch.set_num_threads(threads)
        try:
            found.append(
                (*draw("cpu", scores, batch, samples=600), *top_paths(scores, batch, k=300))
            )
        finally:
            torch.set_num_threads(before)
    assert_close(*found, rtol=0, atol=0)


def test_more_best_paths_than_a_gpu_program_holds(backend):
    graph = Graph.from_arcs([(0, 0, label) for label in range(11)], final=0)
    check_top(backend, torch.randn(1, 3, 11, dtype=torch.float64), [graph], [3], 1100)


@pytest.mark.core
@pytest.mark.parametrize("query", [top_paths, sample_paths])
def test_nan_masks_and_garbage(backend, query):
    graph = Graph.from_arcs([(0, 1, 0), (0, 1, 1), (1, 1, 1), (1, 1, 7)], final=1)
    scores, count = torch.zeros(4, 2, 2), {"k" if query is top_paths else "samples": 2}
    scores[0, 1, 1], scores[1, 0], scores[2:, 0, 0] = math.nan, -math.inf, -1e30
    found = ask(backend, query, scores, graph, [2, 2, 2, 9], validate=False, **count)
    second = -1e30 if query is top_paths else 0.0
    expected = [[math.nan] * 2, [-math.inf] * 2, [0, second], [0, second]]
    assert_close(found.score, torch.tensor(expected), equal_nan=True)
    assert found.labels[:, 0].tolist() == [[-1, -1], [-1, -1], [1, 1], [1, 1]]


def test_empty_batches_graphs_and_scores(backend):
    graph, void = Graph.from_arcs([(0, 0, 0)], final=0), Graph.from_arcs([], start=[], final=[])
    for size, steps, own, count in (
        (0, 2, graph, 1),
        (2, 0, graph, 1),
        (2, 2, void, 2),
        (2, 2, graph, 0),
    ):
        scores = torch.zeros(size, steps, 1, dtype=torch.float16)
        score = torch.full((size, count), -math.inf if own is void else 0.0)
        nothing = torch.full((size, count, steps), -1)
        assert_close(ask(backend, top_paths, scores, own, k=count), (score, nothing, nothing))
        assert_close(draw(backend, scores, own, samples=count), (score, nothing, nothing))


@pytest.mark.parametrize("container", [lambda graphs: graphs[0], list, GraphBatch])
def test_vmap(container):
    graphs = container([epsilons.random_graph(seed, cycles=True) for seed in (3, 4)])
    scores = torch.randn(3, 2, 4, 3)

    def drawn(x):
        return sample_paths(x, graphs, samples=3, generator=torch.Generator().manual_seed(0))

    with lattice.use_backend("reference"):
        for query in drawn, lambda x: top_paths(x, graphs, k=3):
            expected = [torch.stack(parts) for parts in zip(*map(query, scores), strict=True)]
            assert_close(list(vmap(query, randomness="same")(scores)), expected)


def test_bad_options_are_refused():
    arguments = torch.zeros(2, 1000, 1), Graph.from_arcs([(0, 0, 0)], final=0)
    with pytest.raises(InputError, match="k is -1, but must be an integer, 0 or more"):
        top_paths(*arguments, k=-1)
    with pytest.raises(InputError, match="generator is 3"):
        sample_paths(*arguments, generator=3)
    with pytest.raises(
        InputError, match="samples=1000000, the paths would have 2,000,000,000 arcs"
    ):
        sample_paths(*arguments, samples=10**6)
