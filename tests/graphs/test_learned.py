"""Learned weights obey autograd whatever made them, and are never silently stale."""

import copy
import pickle
import random
import warnings

import pytest
import torch
from torch import nn

import lattice
from lattice import Graph, GraphBatch, InputError, Leaky, total_score
from lattice.graphs import Topology
from lattice.losses import LFMMILoss, TopologyLoss

G = Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 1)], final=1)
X = torch.arange(6.0).double().sin().view(1, 3, 2)


def graph_paths(weight):
    """The total of `G` on `X`, in plain torch: a path loops, crosses and loops."""
    paths = [
        weight[0] * at + weight[1] + weight[2] * (2 - at) + X[0, :at, 0].sum() + X[0, at:, 1].sum()
        for at in range(3)
    ]
    return torch.stack(paths).logsumexp(0)


def topology_paths(weight):
    """Likewise for one unit of `topology_of`."""
    paths = [
        weight[0] * (at - 1) + weight[1] + weight[2] * (2 - at)
        + X[0, :at, 0].sum() + X[0, at:, 1].sum()
        for at in (1, 2)
    ]  # fmt: skip
    return torch.stack(paths).logsumexp(0)


def topology_of(weight):
    return Topology(labels=[0, 1], arcs=[(0, 0, weight[0]), (0, 1, weight[1]), (1, 1, weight[2])])


def total_of(owner, **options):
    return total_score(X, owner.expand([[0]]) if isinstance(owner, Topology) else owner, **options)


OWNERS = {
    "vector": (lambda weight: G.replace(weight=weight), graph_paths),
    "numbers": (lambda weight: G.replace(weight=list(weight)), graph_paths),
    "batch": (lambda weight: GraphBatch([G.replace(weight=weight)]), graph_paths),
    "topology": (topology_of, topology_paths),
}
every_owner = pytest.mark.parametrize(("build", "paths"), OWNERS.values(), ids=OWNERS)


class Scale(torch.autograd.Function):
    """The identity, as a view or not, whose gradient is multiplied."""

    @staticmethod
    def forward(ctx, x, factor, is_view):
        ctx.factor = factor
        return x.view_as(x) if is_view else x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None, None


def hooked(x):
    x.register_hook(lambda gradient: gradient * 3)
    return x


LINKS = [  # Each keeps three numbers or more.
    lambda x: x.view(-1) if x.is_contiguous() else x.flatten(),
    lambda x: x.transpose(0, -1),
    lambda x: x[None].expand(2, *x.shape)[1],
    lambda x: x[None].unbind()[0],
    lambda x: x.flatten()[1:] if x.numel() > 3 else x,
    lambda x: x.flatten()[::2] if x.numel() > 5 else x,
    lambda x: hooked(x.view_as(x)),
    lambda x: Scale.apply(x, -1.0, True),
    lambda x: Scale.apply(x, 0.5, False),
    lambda x: x + 1,
]


@every_owner
def test_random_chains_of_views_hooks_and_functions(build, paths):
    for seed in range(100):
        rng, results = random.Random(seed), []
        links = [rng.choice(LINKS) for _ in range(rng.randrange(4))]
        values, is_parameter = torch.randn(2, 4, dtype=torch.float64), rng.random() < 0.8
        for total in (lambda weight: total_of(build(weight)).sum()), paths:
            chain = [values.clone().requires_grad_()]
            chain = [nn.Parameter(chain[0])] if is_parameter else chain
            for link in links:
                chain.append(link(chain[-1]))
            chain.append(chain[-1].flatten()[:3])
            value = total(chain[-1])
            results.append((value, torch.autograd.grad(value, chain)))
        torch.testing.assert_close(*results, msg=lambda text, seed=seed: f"{seed}: {text}")


@every_owner
def test_a_hook_that_is_added_later_runs(build, paths):
    table = nn.Parameter(torch.randn(2, 3).double())
    view = table[1]
    owner = build(view)
    hooked(view)
    torch.testing.assert_close(
        torch.autograd.grad(total_of(owner), table)[0][1],
        3 * torch.autograd.grad(paths(table[1]), table)[0][1],
    )


@every_owner
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", ["step", "data", "type", "frozen"])
def test_a_slice_follows_its_parameter(build, paths, mode, change):
    model = nn.Linear(3, 2).requires_grad_(change != "frozen")
    with mode():
        owner = build(model.weight[1])
    for _ in range(2):
        if change == "data":
            model.weight.data = torch.randn(2, 3)
        elif change == "type":
            model.double()
        model.load_state_dict(nn.Linear(3, 2).state_dict())
        found, expected = total_of(owner)[0], paths(model.weight[1].double())
        torch.testing.assert_close(found, expected)
        if model.weight.requires_grad:
            gradients = (torch.autograd.grad(each, model.weight) for each in (found, expected))
            torch.testing.assert_close(*gradients)
        model.requires_grad_()


@every_owner
def test_a_computed_weight_warns_once_its_source_has_changed(build, paths):
    source = nn.Parameter(torch.randn(3).double())
    owner, detached, before = build(-source), build((-source).detach()), paths(-source)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        total_of(owner).backward()
        source.detach().add_(1)
        total_of(detached)
    with pytest.warns(UserWarning, match="has changed since") as caught:
        torch.testing.assert_close(total_of(owner)[0], before)
    assert caught[0].filename == __file__


class Model(nn.Module):
    def __init__(self, build):
        super().__init__()
        self.w = nn.Parameter(torch.randn(3, dtype=torch.float64))
        self.owner = build(self.w)


@every_owner
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("twin", [lambda model: model, copy.deepcopy], ids=["itself", "copy"])
def test_a_modules_graph_follows_an_assigned_parameter(build, paths, device, twin):
    with torch.device(device):
        model = twin(Model(build))
    trained = Model(build)
    model.load_state_dict(trained.state_dict(), assign=True)
    found, expected = total_of(model.owner)[0], paths(trained.w)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, model.w), torch.autograd.grad(expected, trained.w)
    )
    torch.testing.assert_close(total_of(pickle.loads(pickle.dumps(model)).owner)[0], expected)


def test_replacing_in_forward_follows_functional_call():
    class Functional(Model):
        def forward(self):
            return total_of(self.owner.replace(weight=self.w))[0]

    model, other = Functional(OWNERS["vector"][0]), torch.randn(3).double()
    found = torch.func.grad_and_value(lambda w: torch.func.functional_call(model, {"w": w}, ()))
    torch.testing.assert_close(found(other), torch.func.grad_and_value(graph_paths)(other))


@pytest.mark.parametrize("name", ["den_graph", "topology"])
def test_a_graph_that_is_set_later_gives_the_module_its_weights(name):
    first, second = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))
    build = OWNERS["vector" if name == "den_graph" else "topology"][0]
    loss = (LFMMILoss if name == "den_graph" else TopologyLoss)(build(torch.zeros(3)))
    for weight in first, second:
        setattr(loss, name, build(weight))
        assert [each is weight for each in loss.parameters()] == [True]
    with pytest.warns(UserWarning, match=r"no weights\.0"):
        loss.load_state_dict({})  # As earlier releases saved it.
    loss.load_state_dict({"weights.0": torch.full((3,), 2.0)})
    assert second.tolist() == [2, 2, 2]
    setattr(loss, name, build(-second))
    assert list(loss.state_dict()) == ["weights.0"]


def test_a_loss_saves_the_weights_that_earlier_releases_did():
    assert not LFMMILoss(G.replace(weight=nn.Parameter(torch.zeros(3), False))).state_dict()
    loss = LFMMILoss(G.replace(weight=nn.Parameter(torch.zeros(3))))
    loss.den_graph = loss.den_graph
    with pytest.raises(RuntimeError, match=r"Missing.*weights\.0"):
        loss.load_state_dict({})


def test_graphs_follow_exchanged_parameters_also_in_inner_modules():
    model, zeros, ones = nn.Module(), torch.zeros(3), torch.ones(3)
    model.a, model.b = nn.Parameter(zeros, False), nn.Parameter(ones)
    model.inner, model.graph = LFMMILoss(G.replace(weight=model.a)), G.replace(weight=model.b)
    model.a, model.b = model.b, model.a
    assert (model.inner.den_graph.weight.sum(), model.graph.weight.sum()) == (3, 0)


def test_a_sliced_parameter_can_be_swapped(monkeypatch):
    model = nn.Linear(3, 2)
    graph = G.replace(weight=model.weight[1])
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    for change in lambda: model.load_state_dict(nn.Linear(3, 2).state_dict()), model.double:
        change()
        found, expected = total_of(graph)[0], graph_paths(model.weight[1].double())
        gradients = (torch.autograd.grad(each, model.weight) for each in (found, expected))
        torch.testing.assert_close(*gradients)


def test_a_custom_function_that_recorded_nothing_passes_no_gradient():
    weight = nn.Parameter(torch.zeros(3), False)
    graph = G.replace(weight=Scale.apply(weight, -1.0, True))
    weight.requires_grad_()
    assert not total_of(graph).requires_grad


def test_a_frozen_parameter_beside_an_epsilon_is_copied_with_a_warning():
    graph = Graph.from_arcs([(0, 1, -1), (1, 1, 0)], final=1)
    with pytest.warns(UserWarning, match="will not follow"):
        graph = graph.replace(weight=nn.Parameter(torch.tensor([1.0, 2.0]), False))
    torch.testing.assert_close(total_of(graph)[0], 7 + X[0, :, 0].sum())
    with pytest.raises(InputError, match="arc 0 is an epsilon"):
        graph.replace(weight=nn.Parameter(torch.zeros(2)))


@pytest.mark.parametrize("build", [each for each, _ in OWNERS.values()], ids=OWNERS)
def test_a_second_derivative_has_the_leak_of_the_forward_pass(build):
    def second(change):
        weight, scores = nn.Parameter(torch.tensor([0.1, -1.0, 0.3])), X.clone().requires_grad_()
        owner = build(weight)
        graphs = owner.expand([[0]]) if isinstance(owner, Topology) else owner
        shares = lattice.posteriors(scores, graphs, semiring=Leaky(0.5))
        weight.data += torch.tensor([change, 0, 0])
        return torch.autograd.grad(shares.square().sum(), scores)

    torch.testing.assert_close(second(3.0), second(0.0))
