"""Folding epsilons through hubs gives what the paths themselves give."""

import itertools
import math
import pickle

import numpy as np
import pytest
import torch

import lattice
from lattice import Graph, GraphBatch, InputError, Leaky, Log, Tropical
from lattice.graphs import closure, for_chunks, remove_epsilon, union
from lattice.graphs.epsilon.stand_ins import stand_in
from tests.support.backends import running_on
from tests.support.epsilons import CLASSES, force_hubs, random_graph
from tests.support.walks import enumerated, score_walks


@pytest.fixture(autouse=True)
def _reference():
    with lattice.use_backend("reference"):
        yield


def by_label_sequences(scores, graph, power=1.0):
    """Return the total over every sequence of labels, with the epsilons' series as an inverse.

    Each path's probability is raised to `power`.
    """

    def probabilities(weights):
        return torch.where(weights > -math.inf, (weights.nan_to_num(neginf=0) * power).exp(), 0)

    size = graph.num_states
    arcs = torch.zeros(CLASSES + 1, size, size, dtype=torch.float64).index_put(
        (graph.label, graph.src, graph.dst), probabilities(graph.weight), accumulate=True
    )
    routes = torch.linalg.inv(torch.eye(size) - arcs[-1])
    routes = routes * (routes > 1e-13)
    total = 0
    for labels in itertools.product(range(CLASSES), repeat=len(scores)):
        row = probabilities(graph.start) @ routes
        for step, label in enumerate(labels):
            row = row @ arcs[label] @ routes * probabilities(scores[step, label])
        total = total + row @ probabilities(graph.final)
    return total.log()


def as_lists(path):
    return path.score.tolist(), path.labels.tolist(), path.states.tolist(), path.output_labels


@pytest.mark.parametrize("saving", [0, 0.3, 0.7, 2])
@pytest.mark.parametrize("seed", range(8))
def test_sums_and_their_gradients_are_those_of_the_paths(monkeypatch, seed, saving):
    force_hubs(monkeypatch, saving)
    graphs, lengths = [random_graph(3 * seed + at, cycles=False) for at in range(3)], [3, 0, 2]
    scores = torch.randn(3, 3, CLASSES, dtype=torch.float64, requires_grad=True)
    costs = torch.randn_like(scores)
    given = GraphBatch(graphs) if seed % 2 else graphs
    found = {
        "total": lattice.total_score(scores, given, lengths),
        "best": lattice.total_score(scores, given, lengths, semiring=Tropical()),
        "entropy": lattice.entropy(scores, given, lengths),
        "cost": lattice.expected_cost(scores, costs, given, lengths),
    }
    for query, value in found.items():
        expected = enumerated(query, scores, graphs, lengths, costs)
        torch.testing.assert_close(value, expected)
        gradients = (torch.autograd.grad(x[x.isfinite()].sum(), scores) for x in (value, expected))
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("saving", [0, 0.3, 0.7, 2])
@pytest.mark.parametrize("seed", range(12))
def test_cycles_of_epsilons_are_summed(monkeypatch, seed, saving):
    force_hubs(monkeypatch, saving)
    graph = random_graph(seed, cycles=True, epsilons=12)
    scores = torch.randn(1, 3, CLASSES, dtype=torch.float64, requires_grad=True)
    power = torch.ones((), dtype=torch.float64, requires_grad=True)
    expected = by_label_sequences(scores[0], graph, power)
    total, shares = lattice.total_and_posteriors(scores, graph)
    torch.testing.assert_close(total[0], expected)
    torch.testing.assert_close(lattice.total_score(scores, remove_epsilon(graph))[0], expected)
    if expected.isfinite():
        by_scores, mean_score = torch.autograd.grad(expected, (scores, power))
        torch.testing.assert_close(shares, by_scores)
        torch.testing.assert_close(lattice.entropy(scores, graph)[0], expected - mean_score)


def best_walks(graph, scores):
    walks, _, totals = score_walks(scores, graph)
    return [
        list(each.arcs) for each, total in zip(walks, totals, strict=True) if total == totals.max()
    ]


@pytest.mark.parametrize("saving", [0, 0.3, 0.7, 2])
@pytest.mark.parametrize("seed", range(15))
def test_the_best_path_is_one_of_the_best(monkeypatch, seed, saving):
    force_hubs(monkeypatch, saving)
    graph = random_graph(seed, cycles=False, whole=True)
    scores, lengths = -(torch.rand(3, 3, CLASSES) < 0.2).double(), [3, 0, 2]
    path = lattice.best_path(scores, graph, lengths)
    for at, length in enumerate(lengths):
        taken = path.output_labels[at]
        assert taken in (best_walks(graph, scores[at, :length]) or [[]])
        real = [arc for arc in taken if graph.label[arc] >= 0]
        padding = [-1] * (3 - len(real))
        assert path.labels[at].tolist() == graph.label[real].tolist() + padding
        assert path.states[at].tolist() == graph.dst[real].tolist() + padding


@pytest.mark.parametrize("saving", [0, 2])
@pytest.mark.parametrize("seed", range(10))
def test_ties_fall_alike_each_time_also_with_cycles_and_checkpoints(monkeypatch, seed, saving):
    def graphs():
        sizes = {"states": 14, "real": 25, "epsilons": 20}
        return [random_graph(2 * seed + at, cycles=True, whole=True, **sizes) for at in range(2)]

    scores = -(torch.rand(2, 12, CLASSES) < 0.2).double()
    without_hubs = lattice.best_path(scores, graphs(), [12, 5]).score.tolist()
    force_hubs(monkeypatch, saving)
    expected = lattice.best_path(scores, graphs(), [12, 5])
    assert expected.score.tolist() == without_hubs
    with lattice.memory_budget(0 if seed % 2 else 1e9):
        path = lattice.best_path(scores, graphs(), [12, 5])
    monkeypatch.undo()  # Reading the outputs folds the few epsilons between two steps.
    assert as_lists(path) == as_lists(expected)


@pytest.mark.parametrize("seed", range(6))
def test_what_refers_to_states_sees_no_hubs(monkeypatch, seed):
    scores = torch.randn(2, 4, CLASSES, dtype=torch.float64)

    def results():
        one, other = (random_graph(2 * seed + at, cycles=True) for at in range(2))
        other = other.replace(leak=np.linspace(0, 0.3, 6))
        found = [one.leak, lattice.total_score(scores, for_chunks(one))]
        for graphs in one, [one, other], GraphBatch([other, one]):
            for semiring in Log(), Tropical(), Leaky(0.1):
                found.append(lattice.forward_scores(scores, graphs, semiring=semiring))
                found.append(lattice.total_and_posteriors(scores, graphs, semiring=semiring))
        return found

    expected = results()
    force_hubs(monkeypatch, 0)
    torch.testing.assert_close(results(), expected)


@pytest.mark.parametrize("semiring", [Log(), Tropical(), Leaky(0.1)])
@pytest.mark.parametrize("query", [lattice.total_score, lattice.forward_scores])
def test_a_graph_that_enters_by_its_handle_is_folded_alike(monkeypatch, query, semiring):
    scores = torch.randn(1, 2, 4, CLASSES, dtype=torch.float64)
    expected = query(scores[0], word_loop(6), semiring=semiring)
    force_hubs(monkeypatch, 0)
    graph = word_loop(6)
    found = torch.vmap(lambda each: query(each, graph, semiring=semiring))(scores)
    torch.testing.assert_close(found[0], expected)


def test_a_batch_may_mix_hubs_with_learned_weights(monkeypatch):
    force_hubs(monkeypatch, 0)
    weight = torch.randn(3, dtype=torch.float64, requires_grad=True)
    learned = Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 2)], final=1).replace(weight=weight)
    graphs = [random_graph(1, cycles=False), learned]
    scores = torch.randn(2, 3, CLASSES, dtype=torch.float64)
    found = {
        "total": lattice.total_score(scores, graphs),
        "best": lattice.best_path(scores, graphs).score,
        "entropy": lattice.entropy(scores, graphs),
    }
    for query, value in found.items():
        expected = enumerated(query, scores, graphs, [3, 3])
        torch.testing.assert_close(value, expected)
        gradients = (
            torch.autograd.grad(x.sum(), weight, retain_graph=True) for x in (value, expected)
        )
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("weights", [[0.0], [math.log(0.3), math.log(0.7)], [0.1]])
def test_a_divergent_cycle_is_refused_even_out_of_reach(monkeypatch, weights):
    force_hubs(monkeypatch, 2)
    arcs = [(0, 0, 0), (1, 2, -1), *[(2, 1, -1, weight) for weight in weights]]
    graph, scores = Graph.from_arcs(arcs, final=0), torch.zeros(1, 2, 1)
    with pytest.raises(InputError, match=r"cycles through state [12] .* diverges"):
        lattice.total_score(scores, graph)
    if max(weights) > 0:
        with pytest.raises(InputError, match="no best path"):
            lattice.best_path(scores, graph)
    else:
        assert lattice.best_path(scores, graph).score == 0


def word_loop(words):
    """Word i is one arc with the label i % CLASSES, and writes i."""
    one = [Graph.from_arcs([(0, 1, i % CLASSES)], final=1, output_labels=[i]) for i in range(words)]
    return closure(union(one))


def test_a_word_loop_on_every_back_end(monkeypatch, backend):
    force_hubs(monkeypatch, 2)
    words, scores = 9, torch.randn(4, 5, CLASSES, dtype=torch.float64)
    scores[2, 1], scores[3, 2, 0], scores[1, 4] = -math.inf, math.nan, math.nan
    graph, lengths = word_loop(words), [5, 3, 5, 5]
    assert stand_in(graph._plain, Log().folding).num_arcs <= 2 * words
    with running_on(backend) as device:
        total = lattice.total_score(scores.to(device), graph, lengths).cpu()
        with lattice.memory_budget(0):
            path = lattice.best_path(scores.to(device), graph, lengths)
    real = [scores[at, :length] for at, length in enumerate(lengths)]
    sums = [(each.logsumexp(1) + math.log(words / CLASSES)).sum() for each in real]
    torch.testing.assert_close(total, torch.stack(sums), equal_nan=True)
    best = torch.stack([each.amax(1).sum() for each in real])
    torch.testing.assert_close(path.score.cpu(), best, equal_nan=True)
    labels = [[word % CLASSES for word in words] for words in path.output_labels]
    assert labels == [real[0].argmax(1).tolist(), real[1].argmax(1).tolist(), [], []]
    assert path.states[0].tolist() == [2 * word + 1 for word in path.output_labels[0]]
    assert (path.labels[2:] == -1).all()


@pytest.mark.parametrize(("words", "hubs"), [(100, 0), (600, 1)])
def test_only_a_large_folding_adds_a_state(words, hubs):
    graph = word_loop(words)
    assert stand_in(graph._plain, Log().folding).num_states == graph.num_states + hubs
    assert stand_in(graph._plain, Tropical().folding).num_states == graph.num_states + hubs


def test_hubs_are_not_kept_where_they_cost_arcs():
    size = 80
    arcs = [(a, b, -1, -math.log(2 * size)) for a in range(size) for b in range(size)]
    graph = Graph.from_arcs(arcs + [(a, a, 0) for a in range(size)], final=range(size))
    assert stand_in(graph._plain, Log().folding).num_arcs == size * size
    total = lattice.total_score(torch.zeros(1, 2, 1), graph)  # Each of three routes sums to 2.
    assert total.item() == pytest.approx(math.log(8))


def test_the_label_of_an_arc_out_of_reach_is_checked(monkeypatch):
    force_hubs(monkeypatch, 2)
    graph = Graph.from_arcs([(0, 1, -1), (1, 0, 0), (2, 0, 7)], final=0)
    with pytest.raises(InputError, match="label 7"):
        lattice.total_score(torch.zeros(1, 2, 2), graph)


def test_a_pickled_path_does_not_depend_on_the_folding(monkeypatch):
    scores, graph = torch.randn(1, 4, CLASSES), word_loop(6)
    path = lattice.best_path(scores, graph)
    first_format = {**vars(path), "_last": path.states[:, -1], "_graphs": word_loop(6)}
    del first_format["_first"]
    stored = pickle.dumps(path)
    force_hubs(monkeypatch, 0)
    older = lattice.BestPath.__new__(lattice.BestPath)
    older.__setstate__(first_format)
    assert older.output_labels == scores.argmax(2).tolist()
    assert as_lists(pickle.loads(stored)) == as_lists(path)
