import copy
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from lattice import Graph, GraphBatch, InputError, Leaky, total_score
from lattice.graphs import for_chunks, leak_distribution, transducer_grid
from tests.support.backends import assert_accurate, on, value_and_gradient
from tests.support.layouts import layout_of
from tests.support.paths import enumerated_total
from tests.support.random_graphs import random_batch

HALF = math.log(0.5)
FIELDS = ("src", "dst", "label", "weight", "start", "final", "output_labels", "leak")


def fields(graph):
    return {name: getattr(graph, name) for name in FIELDS}


def example():
    arcs = [(0, 1, 2, -0.5), (1, 1, 0), (1, 2, -1, -1.5)]
    return Graph.from_arcs(arcs, start={0: -0.25}, final=[1, 3], output_labels=[7, -1, 8])


def test_from_arcs():
    graph = example()
    assert (graph.num_states, graph.num_arcs) == (4, 3)
    assert [graph.src.tolist(), graph.dst.tolist(), graph.label.tolist()] == [
        [0, 1, 1],
        [1, 1, 2],
        [2, 0, -1],
    ]
    assert graph.weight.tolist() == [-0.5, 0, -1.5]
    assert graph.start.tolist() == [-0.25, -math.inf, -math.inf, -math.inf]
    assert graph.final.tolist() == [-math.inf, 0, -math.inf, 0]
    assert graph.output_labels.tolist() == [7, -1, 8]


def test_arcs_may_be_rows_of_an_array():
    rows = [[0, 1, 2, -0.5], [1, 1, 0, 0]]
    expected = fields(Graph.from_arcs(rows, final=1))
    for arcs in np.array(rows), torch.tensor(rows), iter(rows):
        torch.testing.assert_close(fields(Graph.from_arcs(arcs, final=torch.tensor(1))), expected)


def test_a_graph_cannot_be_changed():
    weight = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
    graph = example().replace(weight=weight)
    weight[0] = graph.weight[1] = 9
    assert graph.weight.tolist() == [1, 2, 3]
    with pytest.raises(AttributeError):
        graph.weight = weight


def test_replace():
    graph = example().replace(start=[1, 2], final=torch.arange(4.0), leak=[0.5, 0.5, 0, 0])
    assert graph.start.tolist() == [-math.inf, 0, 0, -math.inf]
    assert graph.final.tolist() == [0, 1, 2, 3]
    assert graph.replace(final={2: -1.0}).leak.tolist() == [0.5, 0.5, 0, 0]
    assert torch.equal(graph.replace(leak=None).leak, leak_distribution(graph))
    assert graph.to("meta").replace(start=0).weight.is_meta


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: Graph.from_arcs([(0, 1)], final=1),
            r"arcs\[0\] is \(0, 1\), but must be \(src, dst",
        ),
        (lambda: Graph.from_arcs(3, final=1), "arcs must be a list of tuples"),
        (lambda: Graph.from_arcs([(0, 1, 0), (-1, 1, 0)], final=1), r"src\[1\] is -1"),
        (lambda: Graph.from_arcs([(0, 1.5, 0)], final=1), r"dst\[0\] is 1.5, but must be a whole"),
        (lambda: Graph.from_arcs([(0, 1, -2)], final=1), r"label\[0\] is -2"),
        (lambda: Graph.from_arcs([(0, 1, "a")], final=1), "label must hold numbers"),
        (lambda: Graph.from_arcs([(0, 1, 0, math.nan)], final=1), r"weight\[0\] is nan"),
        (
            lambda: Graph.from_arcs([(0, 1, 0)], final={1: math.inf}),
            r"weights of final\[0\] is inf",
        ),
        (lambda: Graph.from_arcs([(0, 1, 0)], final=None), "final must hold numbers"),
        (
            lambda: Graph.from_arcs([(0, 1, 0)], final=1, output_labels=[]),
            "output_labels has 0 values",
        ),
        (
            lambda: example().replace(weight=[0.0]),
            "weight has 1 values, but needs 3: one for each arc",
        ),
        (lambda: example().replace(start=[0.0]), "start has 1 values, but needs 4"),
        (
            lambda: example().replace(final=4),
            r"final\[0\] is 4, but must be a whole number from 0 to 3",
        ),
        (
            lambda: example().replace(leak=[-1.0, 0, 0, 0]),
            r"leak\[0\] is -1.0, but must be a probab",
        ),
        (
            lambda: example().replace(leak=torch.zeros(4, requires_grad=True)),
            "leak requires a gradient, but only weights can be learned",
        ),
        (lambda: GraphBatch([example(), None]), r"graphs\[1\] must be a Graph"),
        (lambda: example().replace(final=[0, 0, 0, 0]), "if they are weights, pass floats"),
        (lambda: Graph.from_arcs([], final=torch.zeros(2)), "final must name states"),
        (lambda: GraphBatch(example()), "graphs must be a list of Graphs"),
        (lambda: for_chunks("den.fst"), "graph must be a Graph, but is str"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_pickles_hold_arcs_and_no_cache():
    graph = example().replace(leak=[0.5, 0.5, 0, 0])
    before = pickle.dumps(graph)
    total_score(torch.zeros(1, 2, 3), graph, semiring=Leaky(0.1))
    assert pickle.dumps(graph) == before
    for twin in pickle.loads(before), copy.deepcopy(graph), copy.copy(graph):
        torch.testing.assert_close(fields(twin), fields(graph))
    with pytest.raises(InputError, match="saved in format 99"):
        Graph.__new__(Graph).__setstate__({**graph.__getstate__(), "version": 99})


def test_graphs_load_with_weights_only(tmp_path):
    graphs = [example(), Graph.from_arcs([], final=0, output_labels=[])]
    torch.save({"one": graphs[0], "batch": GraphBatch(graphs)}, tmp_path / "saved.pt")
    loaded = torch.load(tmp_path / "saved.pt", weights_only=True)
    found = [fields(graph) for graph in (loaded["one"], *loaded["batch"])]
    torch.testing.assert_close(found, [fields(graph) for graph in (graphs[0], *graphs)])


def test_format_1_stays_readable():
    """The file holds `GraphBatch([example()])`. Never write it again."""
    (graph,) = pickle.loads((Path(__file__).parent / "format_1.pickle").read_bytes())
    torch.testing.assert_close(fields(graph), fields(example()))


def test_batches_index_and_pickle():
    scores = torch.randn(3, 4, 8)
    for batch in (
        GraphBatch(random_batch("sparse", 3, 5, 8, by_state=False)),
        transducer_grid(torch.tensor([3, 0, 2]), 3),
    ):
        totals = total_score(scores, batch)
        torch.testing.assert_close(total_score(scores[2:], batch[-1]), totals[2:])
        for index in (
            slice(1, None),
            [2, 0],
            torch.tensor([1, 1]),
            torch.tensor([True, False, True]),
        ):
            torch.testing.assert_close(total_score(scores[index], batch[index]), totals[index])
        for twin in (
            pickle.loads(pickle.dumps(batch)),
            copy.deepcopy(batch),
            batch.to("cpu"),
            list(batch),
        ):
            torch.testing.assert_close(total_score(scores, twin), totals)
        assert len(batch.to("meta")) == 3
        with pytest.raises(IndexError):
            batch[3]


def test_the_layout_follows_the_structure():
    chain = [
        Graph.from_arcs([(s, s + o, s) for s in range(n) for o in (0, 1)], final=n) for n in (3, 9)
    ]
    far = Graph.from_arcs([(s, s + 100, 0) for s in range(5)], final=100)
    star = Graph.from_arcs([(0, s, s) for s in range(20)], final=1)
    layouts = [
        layout_of(GraphBatch(each)) for each in (chain, [*chain, far], [*chain, star], [star] * 3)
    ]
    assert layouts == ["band", "band", "sparse", "shared"]


@pytest.mark.parametrize("seed", range(4))
def test_epsilons_match_enumerated_paths(backend, seed):
    rng = np.random.default_rng(seed)
    arcs = [(*rng.integers(5, size=2), rng.integers(3), rng.normal()) for _ in range(7)]
    arcs += [
        (*sorted(rng.choice(5, 2, replace=False)), -1, rng.normal() * 500 ** (seed % 2))
        for _ in range(6)
    ]
    graph, scores = (
        Graph.from_arcs(arcs, final={4: 0.5, 2: 0.0}),
        torch.randn(1, 3, 3).double().requires_grad_(),
    )
    expected = enumerated_total(scores[0], graph)
    assert expected.isfinite()
    truth = expected.detach()[None], torch.autograd.grad(expected, scores)[0]
    assert_accurate(value_and_gradient(backend, total_score, scores, graph), truth)


def test_parallel_epsilons_keep_their_mass(backend):
    graph = Graph.from_arcs([(0, 1, -1, HALF), (0, 1, -1, HALF), (1, 2, 0)], final=2)
    assert on(backend, total_score)(torch.zeros(1, 1, 1), graph) == pytest.approx(0)


def test_epsilon_cycles():
    def cycle(probability):
        return Graph.from_arcs([(0, 1, 0), (1, 2, -1), (2, 1, -1, math.log(probability))], final=2)

    scores = torch.zeros(1, 1, 1, dtype=torch.float64)
    for probability in 1e-30, 0.5, 0.999999:
        assert total_score(scores, cycle(probability)) == pytest.approx(
            -math.log1p(-probability), abs=1e-8
        )
    for probability in 1.0, 3.0:
        with pytest.raises(InputError, match=r"epsilon cycles through state [12]"):
            total_score(scores, cycle(probability))


def test_the_leak_distribution_follows_its_definition():
    graph = random_batch("shared", 1, 6, 3, by_state=False)[0]
    moves = (
        torch.zeros(6, 6)
        .double()
        .index_put((graph.src, graph.dst), graph.weight.exp(), accumulate=True)
    )
    moves /= (moves.sum(1) + graph.final.exp())[:, None]
    vectors = [graph.start.softmax(0)]
    while len(vectors) < 100:
        vectors.append(vectors[-1] @ moves / (vectors[-1] @ moves).sum())
    leak = torch.stack(vectors).mean(0)
    torch.testing.assert_close(leak_distribution(graph), leak)
    torch.testing.assert_close(
        leak_distribution(graph.replace(weight=graph.weight - 2000, final=graph.final - 2000)), leak
    )
    chunks = for_chunks(graph)
    torch.testing.assert_close(
        (chunks.start, chunks.final, chunks.leak), (leak.log(), 0 * leak, leak)
    )


def test_the_leak_of_a_graph_whose_paths_all_end():
    graph = Graph.from_arcs([(0, 1, -1), (1, 2, 0)], final=2)
    assert leak_distribution(graph).tolist() == [0.5, 0, 0.5]
    assert total_score(torch.zeros(1, 0, 1), for_chunks(graph)) == pytest.approx(0)
