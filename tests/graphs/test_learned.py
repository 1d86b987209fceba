"""Learned weights obey autograd whatever made them, and are never silently stale."""

import copy
import io
import math
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lattice
from lattice import Graph, GraphBatch, InputError, Leaky, total_score
from lattice.graphs import Topology, markov_chain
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


STALE = r"build it in `forward`"


@every_owner
@pytest.mark.parametrize("compute", [lambda x: x, lambda x: x[:], lambda x: x + 1, torch.tanh])
@pytest.mark.parametrize("change", ["in place", "data", "data in place", "type", "backward"])
def test_a_graph_is_refused_once_it_is_out_of_date(build, paths, compute, change):
    model = nn.ParameterList([torch.randn(3)])
    owner, before = build(compute(model[0])), paths(compute(model[0]).double())
    constant = owner.detach()
    total_of(owner).backward(retain_graph=True)
    torch.testing.assert_close(total_of(owner)[0], before)
    {
        "in place": lambda: model.load_state_dict({"0": torch.randn(3)}),
        "data": lambda: setattr(model[0], "data", torch.randn(3)),
        "data in place": lambda: model[0].data.add_(1),
        "type": model.double,
        "backward": lambda: total_of(owner).backward(),
    }[change]()
    with pytest.raises(InputError, match=STALE):
        total_of(owner)
    torch.testing.assert_close(total_of(constant)[0], before)
    torch.testing.assert_close(
        total_of(build(compute(model[0])))[0], paths(compute(model[0]).double())
    )


@every_owner
def test_a_graph_serves_many_calls_before_one_backward_pass(build, paths):
    weight = nn.Parameter(torch.randn(3).double())
    owner = build(weight)
    (total_of(owner) + total_of(owner)).backward()
    torch.testing.assert_close(weight.grad, 2 * torch.autograd.grad(paths(weight), weight)[0])


@every_owner
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, None])
def test_a_graph_that_recorded_nothing_cannot_be_trained(build, paths, mode):
    weight = nn.Parameter(torch.randn(3).double(), requires_grad=mode is not None)
    with (mode or torch.enable_grad)():
        owner = build(weight)
        torch.testing.assert_close(total_of(owner)[0], paths(weight))
    weight.requires_grad_()
    with pytest.raises(InputError, match=STALE):
        total_of(owner)


@every_owner
def test_a_plain_tensor_is_copied(build, paths):
    weight = torch.randn(3).double()
    owner, before = build(weight), paths(weight)
    weight += 1
    torch.testing.assert_close(total_of(owner)[0], before)


KEPT = {
    "chain": markov_chain,
    "computed chain": lambda a: markov_chain(a + torch.tensor([0, 0, -math.inf])),
    "graph": lambda a: G.replace(weight=a[0]),
    "batch from arcs": lambda a: GraphBatch.from_arcs([0], [0], [0], a[0, :1], start=0, final=0),
    "expanded topology": lambda a: topology_of(a[0]).expand([[0]]),
}
every_kept = pytest.mark.parametrize("build", KEPT.values(), ids=KEPT)


class Keeper(nn.Module):
    """Keeps a graph from its constructor, which is the mistake."""

    def __init__(self, build):
        super().__init__()
        self.A = nn.Parameter(torch.randn(3, 3))
        self.kept = [build(self.A)]

    def forward(self):
        return total_score(torch.ones(1, 3, 3), self.kept[0]).sum()


class Parent(nn.Module):
    def __init__(self, build):
        super().__init__()
        self.child = nn.Linear(3, 3)
        self.graph = build(self.child.weight)

    def forward(self):
        return total_score(torch.ones(1, 3, 3), self.graph).sum()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@every_kept
@pytest.mark.parametrize("twin", [saved_and_loaded, copy.deepcopy])
def test_a_kept_graph_trains_its_reloaded_parameter_or_raises(build, twin):
    model = Keeper(build)
    loaded = twin(model)
    torch.testing.assert_close(loaded(), model())
    model().backward()
    if build is KEPT["graph"]:  # A slice of a parameter is taken anew.
        loaded().backward()
        torch.testing.assert_close(loaded.A.grad, model.A.grad)
    with pytest.raises(InputError, match=STALE):
        loaded().backward()
    loaded = twin(Keeper(build))
    loaded.load_state_dict(model.state_dict())
    with pytest.raises(InputError, match=STALE), torch.no_grad():
        loaded()


@every_kept
def test_a_kept_graph_is_refused_under_a_transform(build):
    model = Keeper(build)
    with pytest.raises(InputError, match=STALE):
        torch.func.grad(lambda a: torch.func.functional_call(model, {"A": a}, ()))(model.A.detach())
    with pytest.raises(InputError, match=STALE):
        torch.func.functional_call(model, {"A": torch.zeros(3, 3)}, ())


@every_kept
def test_a_kept_graph_fails_at_the_second_step_of_a_fused_optimiser(build):
    model = Keeper(build)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    model().backward()
    optimiser.step()
    with pytest.raises(InputError, match=STALE):
        model()


@every_kept
@pytest.mark.parametrize("kind", [Keeper, Parent])
@pytest.mark.parametrize("change", ["parametrize", "assign"])
def test_a_kept_graph_is_refused_once_its_parameter_is_replaced(build, kind, change):
    model = kind(build)
    if change == "assign":
        model.load_state_dict(kind(build).state_dict(), assign=True)
    else:
        place = (model, "A") if kind is Keeper else (model.child, "weight")
        nn.utils.parametrize.register_parametrization(*place, nn.Tanh())
    with pytest.raises(InputError, match=STALE):
        model()


def test_a_kept_batch_is_refused_once_its_topologys_parameter_changes():
    weight = nn.Parameter(torch.zeros(3))
    batch = topology_of(weight).expand([[0]])
    weight.detach().add_(1)
    for use in total_of, list, lambda each: each[0]:
        with pytest.raises(InputError, match=STALE):
            use(batch)


def test_importing_lattice_hooks_no_module():
    hooks = [each for name, each in vars(nn.modules.module).items() if name.endswith("_hooks")]
    assert len(hooks) > 5
    assert not any(hooks)


def test_replacing_in_forward_follows_functional_call():
    class Functional(Keeper):
        def forward(self):
            return total_of(self.kept[0].replace(weight=self.A))[0]

    model, other = Functional(KEPT["graph"]), torch.randn(3).double()
    found = torch.func.grad_and_value(lambda a: torch.func.functional_call(model, {"A": a}, ()))
    torch.testing.assert_close(found(other), torch.func.grad_and_value(graph_paths)(other))


LOSSES = {
    "den_graph": (LFMMILoss, OWNERS["vector"][0], ([3], G), {"leaky_coefficient": 0}),
    "topology": (TopologyLoss, topology_of, ([[0]], [3], [1]), {}),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("change", ["nothing", "reload", "copy", "assign", "swap", "parametrize"])
def test_a_loss_module_trains_its_parameters(name, change, monkeypatch):
    kind, build, batch, options = LOSSES[name]
    loss = kind(build(nn.Parameter(torch.randn(2, 3))[1]), **options)
    loss = {"reload": saved_and_loaded, "copy": copy.deepcopy}.get(change, lambda x: x)(loss)
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", change == "swap")
    if change in ("assign", "swap"):
        loss.load_state_dict({"weights.0": torch.randn(2, 3)}, assign=change == "assign")
    if change == "parametrize":
        nn.utils.parametrize.register_parametrization(loss.weights, "0", nn.Tanh())
    (parameter,) = loss.parameters()
    optimiser = torch.optim.AdamW([parameter], lr=0.1, fused=True)
    for _ in range(3):
        optimiser.zero_grad()
        expected = kind(build(loss.weights[0][1] * 1), **options)(X, *batch)
        (found := loss(X, *batch)).backward()
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(parameter.grad, torch.autograd.grad(expected, parameter)[0])
        optimiser.step()


@pytest.mark.parametrize("name", LOSSES)
def test_a_graph_that_is_set_later_gives_the_module_its_weights(name):
    first, second = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))
    kind, build, *_ = LOSSES[name]
    loss = kind(build(torch.zeros(3)))
    for weight in first, second:
        setattr(loss, name, build(weight))
        assert [each is weight for each in loss.parameters()] == [True]
    with pytest.raises(RuntimeError, match=r"Missing.*weights\.0"):
        loss.load_state_dict({})
    loss.load_state_dict({"weights.0": torch.full((3,), 2.0)})
    assert second.tolist() == [2, 2, 2]
    setattr(loss, name, build(-second))
    assert list(loss.state_dict()) == ["weights.0"]


def test_a_graphs_frozen_parameter_is_no_part_of_a_loss():
    assert not LFMMILoss(G.replace(weight=nn.Parameter(torch.zeros(3), False))).state_dict()


def test_a_custom_function_that_recorded_nothing_passes_no_gradient():
    weight = nn.Parameter(torch.zeros(3), False)
    graph = G.replace(weight=Scale.apply(weight, -1.0, True))
    weight.requires_grad_()
    assert not total_of(graph).requires_grad


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_parameter_beside_an_epsilon_is_refused(is_trained):
    graph = Graph.from_arcs([(0, 1, -1), (1, 1, 0)], final=1)
    with pytest.raises(InputError, match="arc 0 is an epsilon"):
        graph.replace(weight=nn.Parameter(torch.zeros(2), is_trained))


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


def test_a_slice_of_a_large_parameter_is_watched():
    weight = nn.Parameter(torch.zeros(2000, 3), False)
    graph = G.replace(weight=weight[7])
    weight.data.add_(1)
    with pytest.raises(InputError, match=STALE):
        total_of(graph)


def test_a_checkpoint_does_not_hide_a_graph_that_recorded_nothing():
    weight = nn.Parameter(torch.zeros(3))
    with torch.no_grad():
        graph = G.replace(weight=weight)
    total = checkpoint(total_score, X.clone().requires_grad_(), graph, use_reentrant=True)
    with pytest.raises(InputError, match=STALE):
        total.backward()


@every_kept
def test_a_stale_graph_can_be_detached_in_a_copy(build):
    (before := (model := Keeper(build))()).backward()
    twin = copy.deepcopy(model)
    twin.kept[0] = twin.kept[0].detach()
    torch.testing.assert_close(twin(), before)


def test_a_constant_chain_from_inference_mode_can_be_trained_through():
    with torch.inference_mode():
        chain = markov_chain(torch.zeros(2, 2))
    total_score(scores := X.clone().requires_grad_(), chain).backward()
    torch.testing.assert_close(scores.grad, X.softmax(2))


class Sharer(nn.Module):
    """Shares a parameter with its loss."""

    def __init__(self, is_trained):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3), is_trained)
        self.loss = LFMMILoss(G.replace(weight=self.weight))

    def forward(self):
        return self.loss(X, [3], G)


def test_a_loss_follows_a_frozen_parameter_that_its_model_replaces():
    model, other = Sharer(False), Sharer(False)
    model.load_state_dict(other.state_dict(), assign=True)
    for each in model, copy.deepcopy(model):
        torch.testing.assert_close(each(), other())


def test_a_loss_refuses_a_trained_parameter_that_only_its_model_has_replaced():
    model = Sharer(True)
    model.weight = nn.Parameter(torch.zeros(3))
    with pytest.raises(InputError, match="new `den_graph`"):
        model()
    model.loss.den_graph = G.replace(weight=model.weight)
    model().backward()
    assert model.weight.grad.any()


def test_a_loss_is_not_silently_cut_off_from_its_parametrised_weights():
    loss = Sharer(True).loss
    nn.utils.parametrize.register_parametrization(loss.weights, "0", nn.Tanh())
    loss.den_graph = loss.den_graph
    loss(X, [3], G).backward()
    with pytest.raises(InputError, match=STALE):
        loss(X, [3], G)
