"""`GraphBatch.from_arcs` gives what the same graphs give one by one."""

import itertools
import math
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import lattice
from lattice import Graph, GraphBatch, InputError, Leaky, Tropical
from tests.support.backends import running_on
from tests.support.layouts import layout_of
from tests.support.sampling import combinations
from tests.support.walks import enumerated

LENGTHS = [3, 0, 2]
STRUCTURES = {
    "band": [(1, 2), (0, 0), (0, 1), (2, 2), (0, 1), (1, 1), (2, 0)],
    "sparse": [(0, 1)] * 4 + [(2, 0)] * 3 + [(1, 0), (0, 2), (1, 2), (0, 0)],
    "dense": [(src, dst) for dst in range(8) for src in range(8) if (src + dst) % 3],
}


def arguments(layout, *, by_state=False, shared=()):
    """Return those of `from_arcs` for three graphs. The ones in `shared` have no batch axis."""
    src, dst = torch.tensor(STRUCTURES[layout]).T
    states = int(dst.max()) + 1
    given = {"label": torch.randint(4, (3, len(src))), "weight": torch.randn(3, len(src))}
    if by_state or layout == "dense":
        given["label"] = torch.randint(4, (3, states))[:, dst]
    given["weight"][:, 3] = given["weight"][0, 1] = -math.inf
    given.update(start=torch.randn(3, states), final=torch.randn(3, states))
    given = {name: each[0] if name in shared else each for name, each in given.items()}
    return {"src": src, "dst": dst, **given}


def one_by_one(given):
    def own(each, at):
        return each[at] if each.dim() == 2 else each

    return [Graph(**{name: own(each, at) for name, each in given.items()}) for at in range(3)]


def learning(given):
    return [given[name].requires_grad_() for name in ("weight", "start", "final")]


SHARED = ((), ("label", "start"), ("weight", "final"), ("label", "weight", "start", "final"))


@combinations(layout=tuple(STRUCTURES), by_state=(False, True), shared=SHARED)
def test_totals_and_gradients_match_enumerated_paths(backend, layout, by_state, shared):
    given = arguments(layout, by_state=by_state, shared=shared)
    scores = torch.randn(3, 3, 4, dtype=torch.float64, requires_grad=True)
    constant = GraphBatch.from_arcs(**given)
    assert layout_of(constant).replace("shared", "sparse") == layout
    inputs, upstream = [scores, *learning(given)], torch.randn(3, dtype=torch.float64)
    expected = enumerated("total", scores, one_by_one(given), LENGTHS)
    with running_on(backend) as device:
        on_device = {name: each.to(device) for name, each in given.items()}
        found = lattice.total_score(scores.to(device), GraphBatch.from_arcs(**on_device), LENGTHS)
        assert_close(found.cpu(), expected)
        assert_close(*(torch.autograd.grad(x, inputs, upstream) for x in (found.cpu(), expected)))
        assert_close(lattice.total_score(scores.to(device), constant, LENGTHS).cpu(), expected)


def answers(scores, graphs):
    arguments = scores, graphs, LENGTHS
    best, generator = lattice.best_path(*arguments), torch.Generator().manual_seed(0)
    differentiable = [
        lattice.total_score(*arguments, semiring=Leaky(0.1)),
        lattice.posteriors(*arguments),
        lattice.entropy(*arguments),
        lattice.arc_counts(*arguments),
        best.score,
        lattice.top_paths(*arguments, k=3).score,
        lattice.sample_paths(*arguments, samples=3, generator=generator).score,
    ]
    rows = lattice.forward_scores(*arguments), lattice.backward_scores(*arguments)
    taken = lattice.arc_counts(*arguments, semiring=Tropical())
    return differentiable, [*rows, taken, best.labels, best.states, best.output_labels]


@combinations(layout=tuple(STRUCTURES), learned=(False, True), shared=SHARED[::3])
def test_every_query_answers_as_for_a_list(layout, learned, shared):
    given = arguments(layout, shared=shared)
    scores = torch.randn(3, 3, 4, dtype=torch.float64, requires_grad=True)
    inputs = [scores, *(learning(given) if learned else [])]
    batch, results = GraphBatch.from_arcs(**given), []
    for graphs in batch, one_by_one(given), pickle.loads(pickle.dumps(batch)):
        with lattice.use_backend("reference"):
            values, others = answers(scores, graphs)
        loss = sum(each.sin().sum() for each in values)
        wanted = inputs if len(results) < 2 else []  # A pickle's weights are its own.
        results.append((values, others, wanted and torch.autograd.grad(loss, wanted)))
    assert_close(results[0], results[1])
    assert_close(results[0][:2], results[2][:2])


def test_the_documented_asg_shares_all_probability_among_the_transcripts():
    page = (Path(__file__).parents[2] / "docs/hmm.md").read_text()
    blocks, names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    spellings = [each for size in (1, 2, 3) for each in itertools.product(range(3), repeat=size)]
    spellings = [each for each in spellings if all(a != b for a, b in itertools.pairwise(each))]
    targets = torch.tensor([(*each, 0, 0)[:3] for each in spellings])
    scores, sizes = torch.randn(1, 3, 3).expand(21, -1, -1), torch.tensor([*map(len, spellings)])
    with lattice.use_backend("reference"):
        exec(next(code for code in blocks if "def asg_loss" in code), names)
        losses = names["asg_loss"](scores, torch.randn(3, 3), targets, [3] * 21, sizes)
    assert_close((-losses).exp().sum(), torch.tensor(1.0))


def test_ties_go_to_the_first_arc(backend):
    batch = GraphBatch.from_arcs([1, 0, 2], [1, 1, 1], [[0, 1, 2]], start=[0, 1, 2], final=1)
    with running_on(backend) as device:
        assert lattice.best_path(torch.zeros(1, 1, 3, device=device), batch).labels.item() == 0


def test_every_way_to_name_the_ends():
    def finals(final):
        batch = GraphBatch.from_arcs([0, 1], [1, 2], [[0, 1], [1, 0]], start=0, final=final)
        return torch.stack([graph.final for graph in batch]).exp().tolist()

    assert finals(2) == finals(torch.tensor(2)) == finals([2]) == [[0, 0, 1]] * 2
    assert finals([0, 3]) == [[1, 0, 0, 1]] * 2
    assert finals([]) == [[0, 0, 0]] * 2
    assert (
        finals({1: math.log(2)}) == finals([-math.inf, math.log(2), -math.inf]) == [[0, 2, 0]] * 2
    )
    assert finals(torch.tensor([[1], [2]])) == [[0, 1, 0], [0, 0, 1]]


def test_a_batch_copies_its_arguments():
    weight, label, final = (
        torch.nn.Parameter(torch.zeros(2, 1)),
        torch.zeros(1).long(),
        torch.zeros(1),
    )
    batch = GraphBatch.from_arcs([0], [0], label, weight, start=0, final=final)
    label += 7
    final += 7
    assert lattice.best_path(torch.zeros(2, 3, 1), batch).score.tolist() == [0, 0]
    lattice.total_score(torch.zeros(2, 3, 1), batch).sum().backward()
    assert weight.grad.tolist() == [[3], [3]]


@pytest.mark.slow
def test_a_trace_says_how_to_give_it_the_number_of_states():
    def build(label):
        return GraphBatch.from_arcs([0], [0], label, start=0, final=0)

    with pytest.raises(Exception, match="pass start or final as floating-point weights"):
        torch.compile(build, fullgraph=True, backend="eager")(torch.zeros(1).long())


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_no_arcs_no_graphs_and_labels_of_arcs_that_are_left_out(backend):
    with running_on(backend):
        void = GraphBatch.from_arcs([], [], [], start=0, final=0)
        values, _ = answers(torch.zeros(3, 3, 4), void)
        assert values[4].tolist() == [-math.inf, 0, -math.inf]
        none = GraphBatch.from_arcs([0], [0], torch.zeros(0, 1).long(), start=0, final=0)
        assert lattice.total_score(torch.zeros(0, 2, 1), none).shape == (0,)
        weight = torch.tensor([-math.inf, 1.0, -math.inf], requires_grad=True)
        padded = GraphBatch.from_arcs([0] * 3, [0] * 3, [-100, 1, 99], weight, start=0, final=0)
        lattice.total_score(torch.zeros(1, 2, 2), padded).backward()
        assert weight.grad.tolist() == [0, 2, 0]
        assert padded.detach()[0].num_arcs == 3


def totals(scores, label, weight, final, *, ends):
    graphs = GraphBatch.from_arcs(*ends, label, weight, start=0, final=final)
    return lattice.total_score(scores, graphs) + lattice.best_path(scores, graphs).score


@pytest.mark.parametrize("layout", ["band", "sparse"])
def test_vmap_and_grad(layout):
    src, dst, label, weight, _, final = arguments(layout).values()
    scores, weights = torch.randn(3, 3, 4), torch.stack([weight, weight + torch.randn_like(weight)])

    def slope(label, weight):
        return grad(lambda w: totals(scores, label, w, final, ends=(src, dst)).sum())(weight)

    labels = torch.stack([label, 3 - label])
    with lattice.use_backend("reference"):
        expected = torch.stack([slope(*each) for each in zip(labels, weights, strict=True)])
        assert_close(vmap(slope)(labels, weights), expected)
        assert_close(vmap(slope, (None, 0))(label, weights)[0], expected[0])


@pytest.mark.slow
def test_torch_compile_traces_it_whatever_the_structure():
    function = torch.compile(totals, fullgraph=True, backend="aot_eager", dynamic=True)
    for at, layout in enumerate(["dense", "band", "sparse"]):
        src, dst, label, weight, _, final = arguments(layout).values()
        given = torch.randn(3, 5, 4), label, weight.requires_grad_(), final
        with (
            lattice.use_backend("reference"),
            torch.compiler.set_stance("fail_on_recompile" if at > 1 else "default"),
        ):
            results = [each(*given, ends=(src.clone(), dst.clone())) for each in (function, totals)]
        assert_close(*((each, torch.autograd.grad(each.sum(), weight)) for each in results))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"src": [[0, 1]]}, r"src must be integers of shape \[N\]"),
        ({"dst": [1]}, r"dst has shape \[1\], but src has 2 arcs"),
        ({"dst": [1, -1]}, r"dst\[1\] is -1, but the graphs have 2 states"),
        ({"dst": [1, 7], "final": [0.0, 0.0], "validate": False}, r"dst\[1\] is 7, but must be"),
        ({"final": torch.tensor([1, 1]).numpy()}, "For a state of each sequence"),
        ({"final": torch.zeros(1)}, r"src\[1\] is 1, but the graphs have 1 states"),
        ({"label": [[0, 1], [-1, 0]]}, r"label\[1, 0\] is -1, but these graphs can have no eps"),
        ({"label": [0.5, 1]}, "label must hold integers"),
        ({"label": [[0, 9], [0, 0]]}, r"graphs\[0\] has label 9"),
        (
            {"weight": torch.zeros(3, 2)},
            r"one batch size, but label is \[2, 2\], weight is \[3, 2\]",
        ),
        ({"weight": [torch.ones((), requires_grad=True)] * 2}, "stack them"),
        ({"final": torch.tensor([1, 1])}, r"For a state of each sequence, pass \[B, 1\]"),
        ({"final": [[1], [2]]}, r"final\[1, 0\] is 2, but the graphs have 2 states"),
        ({"start": torch.zeros(2), "final": torch.zeros(3)}, r"but have \[2, 3\]"),
        ({"final": 10**10}, "10,000,000,001 states"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    given = {"src": [0, 1], "dst": [1, 1], "label": [[0, 1], [1, 0]], "start": 0, "final": 1}
    with pytest.raises(InputError, match=message):
        lattice.total_score(torch.zeros(2, 2, 2), GraphBatch.from_arcs(**given | change))
