"""Entropy, expected cost, second derivatives and learned weights, beside enumerated paths."""

import math

import pytest
import torch

from lattice import (
    Graph,
    GraphBatch,
    Tropical,
    entropy,
    expected_cost,
    memory_budget,
    posteriors,
    total_score,
)
from lattice.graphs import Topology, topologies
from lattice.kernels.cpu import launch
from tests.engine.test_contract import DTYPES, LENGTHS, every_backend, semiring, tiny
from tests.support.backends import is_interpreted, on, running_on, value_and_gradient
from tests.support.random_graphs import LAYOUTS, random_batch
from tests.support.sampling import combinations
from tests.support.walks import enumerated

STRUCTURES = {"layout": LAYOUTS, "by_state": (True, False)}
WEIGHTS = ("weight", "start", "final")


def ask(backend, query, scores, graphs, lengths, costs=None, leak=0.0):
    """As `enumerated`."""
    if query == "cost":
        return on(backend, expected_cost)(scores, costs, graphs, lengths)
    if query == "entropy":
        return on(backend, entropy)(scores, graphs, lengths)
    ring = Tropical() if query == "best" else semiring(leak)
    return on(backend, total_score)(scores, graphs, lengths, semiring=ring)


def learning(graphs, names=WEIGHTS):
    """Return the graphs with weights that require gradients, and those."""
    leaves = {id(g): {name: getattr(g, name).requires_grad_() for name in names} for g in graphs}
    changed = {id(graph): graph.replace(**leaves[id(graph)]) for graph in graphs}
    return [changed[id(g)] for g in graphs], [x for own in leaves.values() for x in own.values()]


def derivatives(value, inputs, order=1):
    """Return the value, its gradients along a fixed upstream, and so on."""
    generator, found, outputs = torch.Generator().manual_seed(1), [value], [value]
    for _ in range(order):
        upstream = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in outputs]
        upstream = [x.transpose(0, -1).contiguous().transpose(0, -1) for x in upstream]
        pairs = [pair for pair in zip(outputs, upstream, strict=True) if pair[0].requires_grad]
        outputs, upstream = zip(*pairs, strict=True)
        outputs = torch.autograd.grad(
            outputs, inputs, upstream, create_graph=True, materialize_grads=True
        )
        found += outputs
    return [x.detach().double() for x in found]


def assert_agree(found, expected, dtype):
    tolerance = 1e-11 if dtype == torch.float64 else 5e-6
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@every_backend(**STRUCTURES, dtype=DTYPES, query=("entropy", "cost"), classes=(3, 40))
@pytest.mark.core
def test_means_match_enumerated_paths(backend, layout, by_state, dtype, query, classes):
    graphs = tiny(layout, by_state)[1]
    scores, costs = torch.randn(4, 3, classes, dtype=dtype), torch.randn(classes, 3, 4).to(dtype)
    costs = costs.permute(2, 1, 0)
    scores[2, 1, 0], costs[2, 1, 0], scores[2, 0, 1] = -math.inf, math.inf, -math.inf
    if query == "cost" or enumerated("total", scores, graphs, LENGTHS)[2] > -math.inf:
        scores[2, 0, 1] = -1e30  # An entropy is only promised if some path avoids such a mask.
    scores[1] = scores[0, 2] = costs[1] = costs[0, 2] = math.nan
    inputs = scores.requires_grad_(), costs.requires_grad_()
    expected = derivatives(enumerated(query, scores, graphs, LENGTHS, costs), inputs)
    with running_on(backend):
        found = derivatives(ask(backend, query, scores, graphs, LENGTHS, costs), inputs)
        with torch.no_grad():
            assert_agree(
                ask(backend, query, scores, graphs, LENGTHS, costs).double(), found[0], dtype
            )
    assert_agree(found, expected, dtype)
    assert expected[0].count_nonzero() >= 1


@every_backend(
    **STRUCTURES,
    dtype=DTYPES,
    leak=(0.0, 0.1),
    learned=((), WEIGHTS, ("final",)),
    budget=(math.inf, 0),
)
def test_two_derivatives_of_the_total_match_enumerated_paths(
    backend, layout, by_state, dtype, leak, learned, budget
):
    graphs, leaves = learning(tiny(layout, by_state)[1], learned)
    lengths = [2, 0, 2 if leak else 3, 1]
    scores = torch.randn(4, 4, 5, dtype=dtype)
    scores[2, 1, 0], scores[1] = -math.inf, math.nan
    inputs = scores.requires_grad_(), *leaves
    expected = derivatives(enumerated("total", scores, graphs, lengths, leak=leak), inputs, 2)
    with running_on(backend), memory_budget(budget):
        found = derivatives(ask(backend, "total", scores, graphs, lengths, leak=leak), inputs, 2)
    assert_agree(found, expected, dtype)


@every_backend(**STRUCTURES, query=("total", "best", "entropy", "cost"), mixed=(True, False))
def test_every_query_has_gradients_by_learned_weights(backend, layout, by_state, query, mixed):
    scores, constant = tiny(layout, by_state)
    forbidden = constant[0].replace(weight=[*constant[0].weight[:-1], -math.inf])
    graphs, leaves = learning([forbidden if each is constant[0] else each for each in constant])
    if mixed:
        graphs[2] = Graph.from_arcs([(0, 1, -1, -1.0), (0, 1, -1), (1, 1, 0), (1, 0, 2)], final=1)
    batch, costs = GraphBatch(graphs), torch.randn_like(scores)
    expected = derivatives(enumerated(query, scores, graphs, LENGTHS, costs), leaves)
    with running_on(backend):
        found = derivatives(ask(backend, query, scores, batch, LENGTHS, costs), leaves)
    assert_agree(found, expected, torch.float64)


@pytest.mark.parametrize("query", ["total", "best", "entropy"])
def test_a_topology_learns_as_its_graphs_do(backend, query):
    stay, enter = (torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    arcs = [(0, 0, stay), (0, 1), (1, 1, 2 * stay)]
    topology = Topology(labels=[0, 1], arcs=arcs, enter={0: enter}, leave={1: -stay})
    graphs = topology.expand([[2, 0], [1, 0], [0, 0]], [2, 1, 0])
    scores, order = torch.randn(3, 5, 6, dtype=torch.float64), 2 if query == "total" else 1
    expected = derivatives(enumerated(query, scores, graphs, [5, 3, 0]), (stay, enter), order)
    with running_on(backend):
        found = derivatives(ask(backend, query, scores, graphs, [5, 3, 0]), (stay, enter), order)
    assert_agree(found, expected, torch.float64)


def test_an_expanded_gradient_reaches_the_posteriors(backend):
    scores, graphs = tiny("band", False)
    upstream = torch.randn(3, dtype=torch.float64).expand_as(scores)
    cost = enumerated("cost", scores.requires_grad_(), graphs, LENGTHS, upstream)
    with running_on(backend) as device:
        shares = posteriors(scores.to(device), graphs, LENGTHS)
        found = torch.autograd.grad(shares, scores, upstream[0, 0].to(device).expand_as(scores))
    assert_agree(found, torch.autograd.grad(cost.sum(), scores), torch.float64)


def test_a_backward_pass_keeps_to_the_budget_of_its_forward_pass(monkeypatch):
    scores, graph = (
        torch.zeros(1, 100, 1, requires_grad=True),
        Graph.from_arcs([(0, 0, 0)], final=0),
    )
    with memory_budget(0):
        shares = posteriors(scores, graph)
    sweep, steps = launch.posteriors, []
    monkeypatch.setattr(
        launch,
        "posteriors",
        lambda job, *rest: steps.append(job.scores.shape[1]) or sweep(job, *rest),
    )
    shares.sum().backward()
    assert max(steps) == 10


def test_a_band_of_one_slot_counts_its_arcs(backend):
    graphs, leaves = learning([Graph.from_arcs([(0, 0, 0, 0.5)], final=0)] * 2)
    with running_on(backend):
        ask(backend, "total", torch.zeros(2, 3, 1), graphs, [3, 2]).sum().backward()
    assert_agree([leaf.grad.item() for leaf in leaves], [5.0, 2.0, 2.0], torch.float32)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@combinations(**STRUCTURES, query=("total", "entropy"), budget=(math.inf, 0), learned=((), WEIGHTS))
def test_larger_graphs_match_the_reference(backend, layout, by_state, query, budget, learned):
    size, steps, states = (3, 7, 5) if is_interpreted(backend) else (11, 90, 75)
    graphs, leaves = learning(random_batch(layout, size, states, 30, by_state=by_state), learned)
    scores = (torch.randn(steps, 30, size, dtype=torch.float64) * 3).permute(2, 0, 1)
    inputs, order = (scores.requires_grad_(), *leaves), 2 if query == "total" else 1
    lengths = torch.randint(steps // 2, steps + 1, (size,))
    expected = derivatives(ask("reference", query, scores, graphs, lengths), inputs, order)
    with running_on(backend), memory_budget(budget):
        found = derivatives(ask(backend, query, scores, graphs, lengths), inputs, order)
    assert expected[1].any()
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@every_backend(**STRUCTURES, bad=("scores", "costs"), poison=(math.nan, math.inf))
def test_bad_values_spoil_one_sequence(backend, layout, by_state, bad, poison):
    scores, graphs = tiny(layout, by_state)
    given = {"scores": scores, "costs": torch.randn_like(scores)}
    mean, gradient = value_and_gradient("reference", expected_cost, *given.values(), graphs)
    given[bad][2, 1], scores[0, 1] = poison, -math.inf
    spoiled, found = value_and_gradient(backend, expected_cost, *given.values(), graphs)
    assert spoiled[2].isnan()
    assert found[2].isnan().any()
    assert spoiled[0] == 0
    assert not found[0].any()
    assert_agree([spoiled[1::2], found[1::2]], [mean[1::2], gradient[1::2]], torch.float64)


def test_entropy_counts_the_turns_of_an_epsilon_cycle():
    graph = Graph.from_arcs([(0, 0, -1, math.log(0.25)), (0, 1, 0)], final=1)
    geometric = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75)) / 0.75
    assert entropy(torch.zeros(1, 1, 1), graph).item() == pytest.approx(geometric)


def test_a_long_confident_sequence_keeps_its_small_entropy():
    graphs = topologies.ctc().expand(torch.randint(1, 9, (1, 300)))
    scores = torch.randn(1, 1500, 9) * 60 - 500
    with torch.no_grad():
        expected = entropy(scores.double() + 500, graphs)
    torch.testing.assert_close(entropy(scores, graphs).double(), expected, rtol=1e-6, atol=1e-6)


def test_posteriors_and_hessian_products_pass_gradcheck():
    scores, graphs = tiny("band", False)
    scores.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: posteriors(x, graphs, LENGTHS), scores)

    def loss(x):
        return total_score(x, graphs, LENGTHS).clamp(min=-1e3).square().sum()

    direction, functional = torch.randn_like(scores), torch.autograd.functional
    expected = (functional.hessian(loss, scores) * direction).sum((3, 4, 5))
    torch.testing.assert_close(functional.hvp(loss, scores, direction)[1], expected)


@pytest.mark.parametrize("by", ["scores", "weights"])
@pytest.mark.parametrize(
    ("query", "order", "message"),
    [("total", 3, "third derivative"), ("entropy", 2, "of entropy"), ("cost", 2, "expected_cost")],
)
def test_higher_derivatives_raise(query, order, message, by):
    scores, graphs = tiny("band", False)
    graphs, inputs = learning(graphs) if by == "weights" else (graphs, [scores.requires_grad_()])
    value = ask("cpu", query, scores, graphs, LENGTHS, torch.randn_like(scores))
    with pytest.raises(NotImplementedError, match=message):
        derivatives(value, inputs, order)


@pytest.mark.parametrize(("size", "steps"), [(0, 3), (2, 0)])
def test_empty_batches_and_no_steps(backend, size, steps):
    graph = Graph.from_arcs([(0, 1, 0)], start=[0, 1], final=[0, 1])
    graphs, leaves = learning([graph])
    scores = torch.zeros(size, steps, 2, requires_grad=True)
    with running_on(backend):
        found = derivatives(ask(backend, "entropy", scores, graphs[0], None), (scores, *leaves))
    assert found[0].tolist() == pytest.approx([math.log(2)] * size)
    assert all(x.abs().sum() < 1e-12 for x in found[1:])
