"""`Tropical` and `best_path`, on every back end and layout."""

import math

import numpy as np
import pytest
import torch

import lattice
from lattice import Graph, GraphBatch, Tropical, best_path, memory_budget, total_score
from lattice.graphs import topologies
from tests.engine.test_contract import DTYPES, LENGTHS, every_backend, tiny
from tests.support.backends import is_interpreted, on, running_on, value_and_gradient
from tests.support.random_graphs import LAYOUTS, random_batch
from tests.support.sampling import combinations
from tests.support.walks import enumerated, score_walks

STRUCTURES = {"layout": LAYOUTS, "by_state": (True, False)}


def found_on(backend, scores, *args, **options):
    with running_on(backend) as device:
        path = best_path(scores.to(device), *args, **options)
    return path.score.cpu(), path.labels.tolist(), path.states.tolist(), path.output_labels


def with_ties(graphs):
    """Whole weights, arcs in a shuffled order, and each arc's index as its output."""

    def change(graph):
        order = torch.from_numpy(np.random.default_rng(0).permutation(graph.num_arcs))
        arcs = {name: getattr(graph, name)[order] for name in ("src", "dst", "label")}
        weights = {
            name: (getattr(graph, name) / 2).round() for name in ("weight", "start", "final")
        }
        return Graph(**arcs, **weights, output_labels=range(graph.num_arcs))

    changed = {id(graph): change(graph) for graph in graphs}
    return [changed[id(graph)] for graph in graphs]


@every_backend(**STRUCTURES, dtype=DTYPES, budget=(math.inf, 0), spread=(0, 1))
@pytest.mark.core
def test_ties_go_to_the_lowest_final_state_and_arc(
    backend, layout, by_state, dtype, budget, spread
):
    scores, graphs = tiny(layout, by_state, dtype)
    scores, graphs = (scores * spread).round(), with_ties(graphs)
    with memory_budget(budget):
        score, labels, states, outputs = found_on(backend, scores, graphs, LENGTHS)
    assert score.isfinite().sum() >= 2
    for at, (graph, length) in enumerate(zip(graphs, LENGTHS, strict=True)):
        walks, _, totals = score_walks(scores[at, :length], graph)
        best = [walk for walk, total in zip(walks, totals, strict=True) if total == totals.max()]
        arcs = list(min(best, key=lambda walk: (walk.last, walk.arcs[::-1])).arcs) if best else []
        padding = [-1] * (3 - len(arcs))
        assert score[at] == (totals.max() if best else -math.inf)
        assert outputs[at] == arcs
        assert labels[at] == graph.label[arcs].tolist() + padding
        assert states[at] == graph.dst[arcs].tolist() + padding


@every_backend(**STRUCTURES, dtype=DTYPES)
def test_the_queries_in_the_tropical_semiring(backend, layout, by_state, dtype):
    scores, graphs = tiny(layout, by_state, dtype)
    scores[1], scores[0, 2] = math.nan, math.nan
    expected = enumerated("best", scores.requires_grad_(), graphs, LENGTHS)
    (gradient,) = torch.autograd.grad(expected.sum(), scores)
    arguments, options = (scores.detach(), graphs, LENGTHS), {"semiring": Tropical()}
    total, found = value_and_gradient(backend, total_score, *arguments, **options)
    torch.testing.assert_close(total, expected.to(dtype))
    assert torch.equal(found, gradient)
    assert torch.equal(on(backend, total_score)(*arguments, **options), total)
    assert torch.equal(on(backend, lattice.posteriors)(*arguments, **options), gradient)
    alpha = on(backend, lattice.forward_scores)(*arguments, **options)
    for state in range(graphs[2].num_states):
        ending = [graphs[2].replace(final=state)]
        best = enumerated("best", scores[2:3], ending, [3])
        torch.testing.assert_close(alpha[2, 3, state], best[0].to(dtype))


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@combinations(**STRUCTURES, budget=(math.inf, 20_000, 0), ties=(True, False))
def test_larger_graphs_give_the_very_paths_of_the_reference(
    backend, layout, by_state, budget, ties
):
    size, steps, states = (3, 9, 7) if is_interpreted(backend) else (11, 90, 75)
    graphs = random_batch(layout, size, states, 7, by_state=by_state)
    scores = torch.randn(steps, 7, size).permute(2, 0, 1)
    scores[0, :, 1] = -1e30
    scores, graphs = (scores.round(), with_ties(graphs)) if ties else (scores, graphs)
    lengths = torch.randint(steps // 2, steps + 1, (size,))
    expected = found_on("reference", scores, graphs, lengths)
    with memory_budget(budget):
        found = found_on(backend, scores, graphs, lengths)
    assert expected[0].isfinite().any()
    assert torch.equal(found[0], expected[0])
    assert found[1:] == expected[1:]


@combinations(**STRUCTURES, budget=(math.inf, 20_000), dtype=(torch.float32, torch.float64))
def test_scores_whose_steps_lie_side_by_side(layout, by_state, budget, dtype):
    graphs = random_batch(layout, 7, 40, 21, by_state=by_state)
    scores, lengths = torch.randn(7, 21, 67, dtype=dtype).mT, [67, 64, 63, 57, 8, 7, 0]
    for own, length in zip(scores, lengths, strict=True):
        own[length:] = math.nan
    expected = found_on("reference", scores, graphs, lengths)
    with memory_budget(budget):
        found = found_on("cpu", scores, graphs, lengths)
    assert expected[0][:4].isfinite().any()
    assert torch.equal(found[0], expected[0])
    assert found[1:] == expected[1:]


def test_more_arcs_into_a_state_than_a_tile_holds(backend):
    arcs = [(src, 0, src % 2) for src in range(300)]
    graph = Graph.from_arcs(arcs, start=range(300), final=[0], output_labels=range(300))
    for best in 5, 131, 299:
        start = torch.zeros(300).index_fill(0, torch.tensor([best, 299]), 1)
        assert found_on(backend, torch.zeros(1, 1, 2), graph.replace(start=start))[3] == [[best]]


@every_backend(**STRUCTURES, poison=(math.nan, math.inf, -math.inf), budget=(math.inf, 0))
def test_a_bad_frame_leaves_its_own_sequence_without_a_path(
    backend, layout, by_state, poison, budget
):
    scores, graphs = tiny(layout, by_state)
    _, labels, _, _ = found_on(backend, scores, graphs)
    assert min(labels[2]) >= 0
    scores[2, 1] = poison
    with memory_budget(budget):
        score, found, states, outputs = found_on(backend, scores, graphs)
    assert score[2] == -math.inf if poison < 0 else score[2].isnan()
    assert found == [*labels[:2], [-1] * 3, labels[3]]
    assert (states[2], outputs[2]) == ([-1] * 3, [])


@every_backend(**STRUCTURES)
def test_garbage_without_validation_is_clipped_or_impossible(backend, layout, by_state):
    scores, graphs = tiny(layout, by_state)
    masked = scores.index_fill(2, torch.tensor(2), -math.inf)
    expected = found_on("reference", masked, graphs, [3, 0, 3, 1])
    found = found_on(backend, scores[:, :, :2].clone(), graphs, [2**40, -5, 4, 1], validate=False)
    assert found[1:] == expected[1:]


@pytest.mark.parametrize("seed", range(4))
def test_epsilons_take_their_best_route_and_give_their_outputs(backend, seed):
    rng = np.random.default_rng(seed)
    arcs = [(*rng.integers(4, size=2), rng.integers(3), rng.normal()) for _ in range(7)]
    arcs += [(*sorted(rng.choice(4, 2, replace=False)), -1, rng.normal() + 1) for _ in range(5)]
    graph = Graph.from_arcs(arcs, final=[2, 3], output_labels=range(len(arcs)))
    scores = torch.randn(2, 3, 3, dtype=torch.float64)
    for graphs in graph, [graph, graph.replace()], GraphBatch([graph, graph]):
        score, _, _, outputs = found_on(backend, scores, graphs, [3, 0])
        for at, length in enumerate([3, 0]):
            walks, _, totals = score_walks(scores[at, :length], graph)
            torch.testing.assert_close(score[at], totals.max())
            assert outputs[at] == list(walks[totals.argmax()].arcs)


def test_a_free_epsilon_cycle_has_a_best_path_but_a_rewarded_one_has_none():
    graph = Graph.from_arcs([(0, 1, -1), (1, 0, -1), (1, 1, 0)], final=0, output_labels=[5, 6, 7])
    assert best_path(torch.zeros(1, 2, 1), graph).output_labels == [[5, 7, 7, 6]]
    with pytest.raises(lattice.InputError, match="no best path"):
        best_path(torch.zeros(1, 2, 1), graph.replace(weight=[0.1, 0.0, 0.0]))


def test_a_batch_from_a_topology_ties_as_its_graphs_do(backend):
    graphs = topologies.ctc().expand([[1, 1], [2, 0], [0, 0]], [2, 1, 0])
    scores = torch.zeros(3, 5, 3)
    found = found_on(backend, scores, graphs, [5, 4, 2])
    assert found[1:] == found_on(backend, scores, list(graphs), [5, 4, 2])[1:]
    assert found[3] == [[1, 0, 1, 1, 1], [2, 2, 2, 2], [0, 0]]


@pytest.mark.parametrize(("size", "steps"), [(0, 3), (2, 0), (2, 2)])
def test_nothing_to_trace(backend, size, steps):
    for graph in Graph.from_arcs([], final=0), Graph.from_arcs([], start=[], final=[]):
        score, labels, _, outputs = found_on(backend, torch.zeros(size, steps, 2), graph)
        assert score.tolist() == [0 if graph.num_states and steps == 0 else -math.inf] * size
        assert (labels, outputs) == ([[-1] * steps] * size, [[]] * size)
