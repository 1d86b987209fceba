"""Graphs inside real models: compiled, exported, loaded, profiled and checkpointed."""

import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lattice
from lattice import Graph, GraphBatch, InputError, Leaky, graphs, total_score
from lattice.graphs.layouts.band import Band
from lattice.graphs.layouts.sparse import Sparse
from lattice.losses import LFMMILoss, ctc_loss
from tests.graphs.test_learned import KEPT, G, Scale
from tests.support.random_graphs import random_batch


@pytest.fixture
def compiled():
    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, backend="aot_eager", **options)


def run(function, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    value = function(*leaves)
    return value, torch.autograd.grad(value.sum(), leaves, allow_unused=True)


@pytest.mark.parametrize("semiring", [Leaky(0.1), lattice.Tropical()], ids=repr)
@pytest.mark.parametrize("in_list", [False, True])
def test_replace_traces_whole_and_compiles_the_structure_once(
    compiled, monkeypatch, semiring, in_list
):
    graph, other = random_batch("sparse", 2, 6, 3, by_state=False)
    graph = graph.replace(final=nn.Parameter(torch.randn(6)))

    def total(x, weight, start):
        new = graph.replace(weight=2 * weight).replace(start=start.detach())
        return total_score(x, [new, other] if in_list else new, semiring=semiring)

    function = compiled(total, fullgraph=True)
    for at in range(3):
        inputs = torch.randn(2, 4, 3), torch.randn(graph.num_arcs), torch.randn(6)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            torch.testing.assert_close(run(function, *inputs), run(total, *inputs))
        if not in_list:
            monkeypatch.setattr(Sparse, "fit", None)


def test_a_graph_that_a_compiled_function_returns_is_whole(compiled):
    weight, x = nn.Parameter(torch.randn(3)), torch.randn(1, 3, 2)
    graph = compiled(lambda: G.replace(weight=weight), fullgraph=True)()
    expected = G.replace(weight=weight)
    assert repr(graph) == repr(expected)
    for each in graph, graph.replace(symbols=["a", "b"]), graphs.connect(graph):
        torch.testing.assert_close(total_score(x, each), total_score(x, expected))
    found = compiled(lambda: total_score(x, graph), fullgraph=True)()
    torch.testing.assert_close(found, total_score(x, expected))


@pytest.mark.parametrize("build", KEPT.values(), ids=KEPT)
def test_a_graph_that_a_compiled_function_returns_is_for_one_step(compiled, build):
    weight = nn.Parameter(torch.randn(3, 3))
    graph = compiled(lambda: build(weight))()
    total_score(torch.randn(1, 3, 3), graph).backward()
    with pytest.raises(InputError, match="build it in `forward`"):
        total_score(torch.randn(1, 3, 3), graph)


BUILDERS = {
    "from_arcs": lambda w: Graph.from_arcs([(0, 0, 0, w[0]), (0, 1, 1, w[1])], final=1),
    "constructor": lambda w: Graph(
        src=[0, 0], dst=[0, 1], label=[0, 1], weight=w[:2], start=[0.0, 0.0], final=w[2:]
    ),
    "replace": lambda w: G.replace(start={0: w[0]}, leak=[0.5, 0.5]),
    "from_matrix": lambda w: graphs.from_matrix(w.view(2, 2).softmax(1)),
    "algebra": lambda w: graphs.connect(
        graphs.compose(graphs.union(G.replace(weight=w[:3]), G), graphs.remove_epsilon(G))
    ),
    "rational": lambda w: graphs.concatenate(G.replace(weight=w[:3]), graphs.closure(G)),
    "expand": lambda w: graphs.topologies.hmm(1).expand(G.replace(weight=w[:3])),
    "chunks": lambda w: graphs.for_chunks(G.replace(weight=w[:3])),
    "batch": lambda w: GraphBatch([G.replace(weight=w[:3])]),
    "topology": lambda w: graphs.Topology(labels=[0], arcs=[(0, 0, w[0])]).expand([[1]]),
    "lexicon": lambda w: graphs.LFMMIGraphs(
        graphs.Lexicon({"a": "A"}),
        ["a a"],
        topology=graphs.Topology(labels=[0], arcs=[(0, 0, w[0])]),
    ).numerator("a a"),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.slow
def test_building_a_graph_in_a_compiled_function(compiled, build):
    def total(x, w):
        return total_score(x.tanh(), build(2 * w))

    function = compiled(total)
    for _ in range(2):
        inputs = torch.randn(1, 3, 2), torch.randn(4)
        torch.testing.assert_close(run(function, *inputs), run(total, *inputs))


def test_fullgraph_names_what_it_cannot_trace(compiled):
    with pytest.raises(Exception, match="from_matrix builds a graph on the host"):
        compiled(BUILDERS["from_matrix"], fullgraph=True)(torch.randn(4))


@pytest.mark.parametrize("link", ["slice", "numbers", "hook", "hook on one of many", "reversal"])
def test_compiled_training_keeps_the_gradients_of_views(compiled, link):
    table, x = nn.Parameter(torch.randn(2, 3)), torch.randn(1, 3, 2)
    view = Scale.apply(table, -1.0, True)[1] if link == "reversal" else table[1]
    view = table.unbind()[1] if link == "hook on one of many" else view
    is_reversed = link not in ("slice", "numbers")
    if link.startswith("hook"):
        view.register_hook(torch.neg)
    graph = G.replace(weight=list(view) if link == "numbers" else view)
    function = compiled(lambda: total_score(x, graph), fullgraph=True)
    value, (gradient,) = run(lambda w: total_score(x, G.replace(weight=w[1])), table.detach())
    torch.testing.assert_close(found := function(), value)
    torch.testing.assert_close(
        torch.autograd.grad(found, table)[0], -gradient if is_reversed else gradient
    )
    with pytest.raises(InputError, match="a backward pass has finished"):
        function()


META = {
    **BUILDERS,
    "topology": lambda w: graphs.Topology(labels=[0], arcs=[(0, 0, w[0])]),
    "transcripts": lambda w: graphs.topologies.ctc().expand(torch.ones(1, 1).long()),
    "batch of lost graphs": lambda w: GraphBatch([graphs.from_matrix(torch.eye(2))]),
}


@pytest.mark.parametrize("build", META.values(), ids=META)
def test_a_graph_without_values_is_refused_by_its_first_use(build):
    with pytest.raises(InputError, match="meta device"):
        with torch.device("meta"):
            graph = build(torch.randn(4))
        assert repr(graph)
        is_topology = isinstance(graph, graphs.Topology)
        total_score(torch.randn(1, 3, 2), graph.expand([[1]]) if is_topology else graph)


def test_a_model_with_graphs_survives_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "with_graphs"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.w = nn.Parameter(torch.randn(3))
            self.lost = G.replace(weight=self.w)
            self.loss = LFMMILoss(G.replace(final=nn.Parameter(torch.randn(2))))
            self.listed = graphs.from_matrix([[0.5, 0.5], [0.0, 1.0]])
            with torch.device("cpu"):
                self.kept = graphs.from_matrix(torch.eye(2))
            self.post_init()

        def forward(self, x):
            every = self.lost.replace(weight=self.w), self.listed, self.kept
            return torch.cat([total_score(x, each) for each in every]) + self.loss(x, [3], G)

    model, x = Model(Config()), torch.randn(1, 3, 2)
    model.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(x), model(x))
    gradients = (torch.autograd.grad(each(x).sum(), each.parameters()) for each in (loaded, model))
    torch.testing.assert_close(*gradients)
    with pytest.raises(InputError, match="build it in `forward`"):
        total_score(x, loaded.lost)


LOAD = """
import sys, torch, lattice
others = [lattice.Graph.from_arcs([(0, 0, 0, 5.0)], final=0) for _ in range(2000)]
print(torch.export.load(sys.argv[1]).module()(torch.zeros(1, 3, 2)).exp().round().item())
try:
    torch.export.load(sys.argv[2]).module()(torch.zeros(1, 3, 2))
except lattice.InputError as error:
    print(error)
"""


@pytest.mark.slow
def test_an_exported_program_is_right_or_refuses(tmp_path):
    class Total(nn.Module):
        def forward(self, x):
            return total_score(x, G)

    class Loss(nn.Module):
        def forward(self, x):
            return -ctc_loss(x.transpose(0, 1), [[1]], [3], [1])

    x, files = torch.zeros(1, 3, 2), [tmp_path / "loss.pt2", tmp_path / "total.pt2"]
    for module, file in zip((Loss(), Total()), files, strict=True):
        torch.export.save(torch.export.export(module, (x,)), file)
        torch.testing.assert_close(torch.export.load(file).module()(x), module(x))
    printed = subprocess.check_output([sys.executable, "-c", LOAD, *files], text=True)
    assert printed.startswith("6.0\na traced or exported program uses a Graph that does not exist")


@pytest.mark.parametrize("query", [lattice.posteriors, lattice.entropy])
def test_a_list_of_graphs_outlives_the_forward_pass_under_a_mode(query):
    def function(x):
        return query(x, [G.replace(), G.replace(start=[0, 1])]).square()

    x = torch.randn(2, 3, 2)
    with FlopCounterMode(display=False):
        found = run(function, x)
    torch.testing.assert_close(found, run(function, x))


def test_a_checkpoint_inside_use_backend_with_its_backward_pass_outside(backend):
    def loss(x):
        return ctc_loss(x, [[1]], [4], [1])

    def checkpointed(x):
        with lattice.use_backend(backend):
            return checkpoint(loss, x, use_reentrant=False)

    if backend == "triton":
        pytest.importorskip("triton")
    x = torch.randn(4, 1, 9, device="cuda" if torch.cuda.is_available() else "cpu")
    if x.is_cuda and backend == "cpu":
        pytest.skip("the second run would save its tensors on another device")
    torch.testing.assert_close(run(checkpointed, x), run(loss, x))


def test_what_a_saved_tensor_hook_keeps_is_left_alone():
    x, kept = torch.randn(2, 70_000, 2, requires_grad=True), []

    def pack(tensor):
        kept.append((tensor, tensor.clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        total = total_score(x, G)
    (3 * total).sum().backward()
    assert any(each.shape == x.shape and each is not x for each, _ in kept)
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("is_learned", [False, True])
@pytest.mark.parametrize("semiring", [lattice.Log(), Leaky(0.1), lattice.Tropical()], ids=repr)
def test_a_dead_graph_is_freed_without_the_collector(is_learned, semiring):
    def query(graph):
        return total_score(torch.randn(3, 3, 2, requires_grad=True), graph, semiring=semiring).sum()

    weight = torch.randn(3, requires_grad=is_learned)
    query(G.replace(weight=weight)).backward()  # Compiling kernels leaves cycles of its own.
    gc.disable()
    try:
        graph = G.replace(weight=weight)
        query(graph).backward()
        dead = [
            weakref.ref(graph),
            weakref.ref(graph._plain if not is_learned else graph._weight_parts()[0].watch),
        ]
        del graph
        assert [each() for each in dead] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("layout", ["shared band", "shared"])
@pytest.mark.parametrize("is_learned", [False, True])
def test_replace_reuses_the_layout_and_nothing_else(monkeypatch, layout, is_learned):
    graph, x = random_batch(layout, 1, 9, 3, by_state=True)[0], torch.randn(3, 6, 3).double()
    kind = Band if "band" in layout else Sparse
    laid_out, fit = [], kind.fit
    monkeypatch.setattr(kind, "fit", lambda *given: laid_out.append(given) or fit(*given))

    def answers(graph):
        with torch.no_grad():
            leaky = total_score(x, graph, semiring=Leaky(0.1))
        return leaky, run(lambda x: total_score(x, graph), x), lattice.best_path(x, graph).states

    history = []
    for name in ["start", "start", "final", "weight", "start", "leak", "weight", "final"]:
        values = torch.rand_like(getattr(graph, name))
        graph = graph.replace(**{name: values.requires_grad_(is_learned and name != "leak")})
        history.append((graph, answers(graph)))
    assert len(laid_out) <= 2  # The first graph, and its structure.
    for graph, found in history:
        torch.testing.assert_close(found, answers(pickle.loads(pickle.dumps(graph))))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_follows_its_weights_or_is_refused(strict):
    class Model(nn.Module):
        def __init__(self, is_held):
            super().__init__()
            self.w = nn.Parameter(torch.zeros(4))
            self.graph = G.replace(weight=self.w[1:]) if is_held else None

        def forward(self, x):
            return total_score(x, self.graph or G.replace(weight=self.w[1:]))

    x = torch.zeros(1, 3, 2)
    program = torch.export.export(Model(False), (x,), strict=strict).module()
    program.load_state_dict({"w": torch.ones(4)}, assign=True)
    torch.testing.assert_close(program(x), total_score(x, G) + 3)
    with pytest.raises(RuntimeError, match="would freeze a parameter"):
        torch.export.export(Model(True), (x,), strict=strict)


def test_fake_tensors_leave_nothing_in_a_graphs_cache():
    from torch._subclasses import FakeTensorMode

    graph = Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert total_score(torch.zeros(1, 3, 2), graph).shape == (1,)
    assert total_score(torch.zeros(1, 3, 2), graph).exp().round() == 8
