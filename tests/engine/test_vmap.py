"""`vmap`, `jacrev` and batched backward passes, beside a loop over the same calls."""

import pytest
import torch
from torch.func import grad, jacrev, vmap

import lattice
from lattice import GraphBatch, InputError, Leaky, Tropical
from lattice.graphs import Topology, topologies
from lattice.losses import ctc_loss
from tests.losses.test_contract import BATCH
from tests.support.backends import running_on
from tests.support.losses import LFMMI, LOSSES
from tests.support.random_graphs import random_batch
from tests.support.transducers import TRANSDUCERS, Joint

QUERIES = {
    "total": lattice.total_score,
    "leaky": lambda *given: lattice.total_score(*given, semiring=Leaky(0.1)),
    "tropical": lambda *given: lattice.total_score(*given, semiring=Tropical()),
    "posteriors": lambda *given: lattice.posteriors(*given).square().sum((1, 2)),
    "entropy": lattice.entropy,
    "cost": lambda x, *given: lattice.expected_cost(x, x.sin(), *given),
    "path": lambda *given: (path := lattice.best_path(*given)).score * path.labels[:, 0],
}
GRAPHS = {
    "one": lambda size: random_batch("shared", 1, 5, 9, by_state=False)[0],
    "list": lambda size: random_batch("sparse", 2, 5, 9, by_state=False)[:size],
    "batch": lambda size: GraphBatch(random_batch("band", size, 5, 9, by_state=True)),
    "topology": lambda size: topologies.ctc().expand([[1, 2], [3, 3]][:size]),
}
every_query = pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
every_loss = pytest.mark.parametrize("loss", [*LOSSES, *TRANSDUCERS], ids=repr)


def by_loop(function, *inputs):
    """Return each sample's values, and the gradient of their sum by its first input."""
    results = []
    for first, *rest in zip(*inputs, strict=True):
        leaf = first.clone().requires_grad_()
        value = function(leaf, *rest)
        results.append((value.detach(), torch.autograd.grad(value.sum(), leaf)[0]))
    return [torch.stack(each) for each in zip(*results, strict=True)]


def assert_maps(function, first, *rest):
    values, gradients = by_loop(function, first, *rest)
    torch.testing.assert_close(vmap(function)(first, *rest), values)
    summed = grad(lambda *inputs: function(*inputs).sum())
    last = (-1, *[0] * len(rest))
    torch.testing.assert_close(vmap(summed, last)(first.movedim(0, -1), *rest), gradients)
    leaf = first.clone().requires_grad_()
    vmap(function)(leaf, *rest).sum().backward()
    torch.testing.assert_close(leaf.grad, gradients)


def assert_jacobians(function, x):
    expected = torch.autograd.functional.jacobian(function, x)
    torch.testing.assert_close(jacrev(function)(x), expected)
    batched = torch.autograd.functional.jacobian(function, x, vectorize=True)
    torch.testing.assert_close(batched, expected)


@every_query
@pytest.mark.parametrize("graphs", GRAPHS.values(), ids=GRAPHS)
@pytest.mark.parametrize("size", [1, 2])
def test_queries_map_over_scores(query, graphs, size):
    graphs, scores = graphs(size), torch.randn(3, size, 5, 9).double()
    assert_maps(lambda x: query(x, graphs, [5, 4][:size]), scores)
    assert_maps(lambda x, n: query(x, graphs, n), scores, torch.randint(4, 6, (3, size)))
    assert_jacobians(lambda x: query(x, graphs), scores[0])


@every_query
@pytest.mark.parametrize("kind", ["one", "list", "topology"])
def test_queries_map_over_learned_weights(query, kind):
    graph, other = GRAPHS["list"](2)
    scores, weights = torch.randn(3, 2, 5, 9).double(), torch.randn(3, graph.num_arcs).double()

    def function(weight, x=scores[0]):
        if kind == "topology":
            return query(x, Topology(labels=[0], arcs=[(0, 0, weight)]).expand([[1, 2], [3, 0]]))
        learned = graph.replace(weight=weight)
        return query(x, learned if kind == "one" else [other, learned])

    assert_maps(function, weights)
    assert_jacobians(function, weights[0])
    each_sample = vmap(grad(lambda *given: function(*given).sum()), (None, 0))(weights[0], scores)
    torch.testing.assert_close(each_sample, by_loop(function, weights[:1].expand(3, -1), scores)[1])


@every_loss
def test_losses_map_over_scores(loss):
    scores = torch.randn(3, 5, 4, *loss.node_shape).double()
    assert_maps(lambda x: loss(x, *BATCH, reduction="none"), scores)
    assert_jacobians(lambda x: loss(x, *BATCH, reduction="none"), scores[0])


@every_loss
def test_a_hessian_by_batched_backward_passes(loss):
    def total(x):
        return loss(x, [[1, 2]], [3], [2], reduction="sum")

    scores = torch.randn(1, 3, *loss.node_shape).double()
    expected = torch.autograd.functional.hessian(total, scores)
    torch.testing.assert_close(jacrev(jacrev(total))(scores), expected)
    batched = torch.autograd.functional.hessian(total, scores, vectorize=True)
    torch.testing.assert_close(batched, expected)


@pytest.mark.parametrize(
    "loss",
    [each for each in (*LOSSES, *TRANSDUCERS) if not isinstance(each, (LFMMI, Joint))],
    ids=repr,
)
def test_per_sample_gradients_with_each_samples_own_transcript(loss):
    def one(*sample):
        return loss(*(each[None] for each in sample), reduction="sum")

    assert_maps(one, torch.randn(5, 4, *loss.node_shape).double(), *map(torch.tensor, BATCH))


def test_nested_maps_are_one_batch_for_each_back_end(backend):
    scores = torch.randn(2, 3, 4, 2, 5)

    def loss(x):
        return ctc_loss(x, [1, 2, 3], [4, 3], [2, 1], fused_log_softmax=True)

    expected = by_loop(loss, scores.flatten(0, 1))[1].view_as(scores)
    with running_on(backend) as device:
        torch.testing.assert_close(vmap(vmap(grad(loss)))(scores.to(device)).cpu(), expected)


def test_the_axis_is_folded_into_one_sweep(monkeypatch):
    from lattice.kernels.reference import sweeps

    sizes, posteriors = [], sweeps.posteriors
    monkeypatch.setattr(
        sweeps,
        "posteriors",
        lambda sweep, *rest: sizes.append(len(sweep.scores)) or posteriors(sweep, *rest),
    )
    with lattice.use_backend("reference"):
        vmap(grad(lambda x: lattice.total_score(x, GRAPHS["list"](2)).sum()))(
            torch.randn(7, 2, 5, 9)
        )
    assert sizes == [14]


def test_forward_scores_map_and_errors_are_still_raised():
    graphs, scores = GRAPHS["list"](2), torch.randn(3, 2, 5, 9)
    torch.testing.assert_close(
        vmap(lambda x: lattice.forward_scores(x, graphs))(scores),
        torch.stack([lattice.forward_scores(x, graphs) for x in scores]),
    )
    with pytest.raises(NotImplementedError, match="forward_scores"):
        vmap(grad(lambda x: lattice.forward_scores(x, graphs).exp().sum()))(scores)
    with pytest.raises(NotImplementedError, match="second derivative of entropy"):
        jacrev(jacrev(lambda x: lattice.entropy(x, graphs).sum()))(scores[0])
    with pytest.raises(InputError, match="vmap maps over them"):
        vmap(lambda x: lattice.graphs.from_matrix(x).weight)(torch.rand(3, 2, 2))
    with pytest.raises(InputError, match=r"lengths\[1\] is 6"):
        lengths = torch.tensor([[5, 5], [5, 5], [5, 6]])
        vmap(lambda x, n: lattice.total_score(x, graphs, n))(scores, lengths)
