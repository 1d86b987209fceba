"""Queries and learned weights inside `torch.func` and forward mode."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jvp

from lattice import Graph, Leaky, best_path, entropy, expected_cost, total_score
from lattice.graphs import Topology
from lattice.losses import LFMMILoss, TopologyLoss

GRAPH = Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 2), (1, 0, 1)], final=[0, 1])
TARGETS, LENGTHS = [[1], [2]], [3, 2]


def topology(weight):
    return Topology(labels=[0], arcs=[(0, 0, weight[0])], enter={0: weight[1:]}, blank=0)


GRAPHS = {
    "graph": lambda weight: GRAPH.replace(weight=weight),
    "topology": lambda weight: topology(weight).expand(TARGETS),
}
QUERIES = {
    "total": lambda scores, costs, graphs: total_score(scores, graphs, LENGTHS),
    "leaky": lambda scores, costs, graphs: total_score(scores, graphs, semiring=Leaky(0.1)),
    "best": lambda scores, costs, graphs: best_path(scores, graphs, LENGTHS).score,
    "entropy": lambda scores, costs, graphs: entropy(scores, graphs, LENGTHS),
    "cost": lambda scores, costs, graphs: expected_cost(scores, costs, graphs, LENGTHS),
}


def inputs():
    """Return scores, costs and weights."""
    return [torch.randn(shape, dtype=torch.float64) for shape in ((2, 3, 3), (2, 3, 3), 4)]


@pytest.mark.parametrize("kind", GRAPHS)
@pytest.mark.parametrize("query", QUERIES)
def test_an_inner_transform_hides_no_gradient_from_an_outer_one(query, kind):
    def loss(scores, costs, weight):
        value = QUERIES[query](2 * scores, 2 * costs, GRAPHS[kind](2 * weight))
        return value.square().sum() * costs.sum()

    given = inputs()
    for inner, outer in itertools.product(range(3), repeat=2):
        if query in ("entropy", "cost") and 1 not in (inner, outer):
            continue  # These have no second derivative by scores and weights.
        leaves = [each.clone().requires_grad_() for each in given]
        (first,) = torch.autograd.grad(loss(*leaves), leaves[inner], create_graph=True)
        expected = torch.autograd.grad(first.square().sum(), leaves[outer], materialize_grads=True)
        found = grad(lambda *args, by=inner: grad(loss, by)(*args).square().sum(), outer)(*given)
        torch.testing.assert_close(found, expected[0])


@pytest.mark.parametrize("kind", GRAPHS)
def test_forward_mode_by_weights_raises(kind):
    scores, _, weight = inputs()

    def loss(weight, scores=scores):
        return total_score(scores, GRAPHS[kind](weight)).sum()

    for function in loss, lambda weight: grad(loss, 1)(weight, scores):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            jvp(function, (weight,), (weight,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        loss(forward_ad.make_dual(torch.nn.Parameter(weight), weight.clone()))


@pytest.mark.parametrize("kind", GRAPHS)
def test_forward_mode_by_a_modules_weights_raises(kind):
    scores, _, weight = inputs()
    parameter = torch.nn.Parameter(weight)
    module, batch = LFMMILoss(GRAPHS["graph"](parameter)), (LENGTHS, [GRAPH, GRAPH])
    if kind == "topology":
        module, batch = TopologyLoss(topology(parameter)), (TARGETS, LENGTHS, [1, 1])
    with forward_ad.dual_level():
        weights = {"weights.0": forward_ad.make_dual(weight, weight.clone())}
        with pytest.raises(NotImplementedError, match="forward-mode"):
            functional_call(module, weights, (scores, *batch))
