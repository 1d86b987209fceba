import itertools
import math
import shutil
import subprocess

import numpy as np
import pytest
import torch
from scipy import sparse

import lattice
from lattice import Graph, InputError
from lattice.graphs import (
    closure,
    compose,
    concatenate,
    connect,
    from_matrix,
    read_fst,
    remove_epsilon,
    to_matrix,
    union,
)
from tests.support.paths import enumerated_total
from tests.support.relations import (
    arc_list,
    assert_same_paths,
    line,
    paths,
    random_transducer,
    summed,
)

NOTHING = connect(Graph.from_arcs([(0, 0, 0)], final=1))


def pairs(count, **options):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield [random_transducer(rng, acceptor=rng.random() < 0.3, **options) for _ in range(2)]


def test_composition_has_one_path_for_each_pair_that_agrees():
    seen = 0
    for first, second in pairs(150):
        both = itertools.product(paths(first), paths(second))
        expected = [(x, z, v + w) for (x, y, v), (read, z, w) in both if y == read]
        result = compose(first, second)
        assert_same_paths(paths(result), expected)
        assert connect(result).num_states == result.num_states
        accepts = first.output_labels is None and second.output_labels is None
        assert (result.output_labels is None) == accepts
        seen += len(expected)
    assert seen > 2000


def test_a_graph_composes_with_itself_and_on_either_side():
    graph = Graph.from_arcs([(0, 0, 0, -1.0), (0, 1, 1, -2.0), (1, 0, -1, -3.0)], final=0)
    twice = [(x, y, 2 * weight) for x, y, weight in paths(graph, 3)]
    assert_same_paths(paths(compose(graph, graph), 3), twice)
    for result in compose(line([1, 0]), graph), compose(graph, line([1, 0])):
        assert_same_paths(paths(result), [((1, 0), (1, 0), -6.0)])


def test_union_and_concatenation():
    for first, second in pairs(30, arcs=5):
        assert_same_paths(paths(union(first, second)), paths(first) + paths(second))
        parts = [first, second, first]
        expected = [
            (a[0] + b[0] + c[0], a[1] + b[1] + c[1], a[2] + b[2] + c[2])
            for a, b, c in itertools.product(*map(paths, parts))
        ]
        assert_same_paths(paths(concatenate(parts)), expected)


def test_closure_repeats_whole_paths_only():
    graph = Graph.from_arcs([(0, 0, 0, -1.0), (0, 1, 1, -2.0)], start={0: -0.25}, final={1: -0.5})
    weights = {(): 0, (1,): -2.75, (0, 1): -3.75, (1, 1): -5.5}
    assert_same_paths(paths(closure(graph), 2), [(x, x, w) for x, w in weights.items()])
    optional = Graph.from_arcs([(0, 1, 0)], final={0: math.log(0.5), 1: 0.0})
    assert summed(paths(remove_epsilon(closure(optional)), 1)) == pytest.approx(
        {((), ()): 2, ((0,), (0,)): 4}
    )


def test_connect_keeps_exactly_what_paths_use():
    arcs = [(0, 1, 0), (0, 2, 1), (3, 2, 2), (2, 4, 3, -math.inf), (4, 2, 4), (2, 2, 5)]
    graph = Graph.from_arcs(arcs, final=2).replace(leak=[0.1, 0.2, 0.3, 0.2, 0.2])
    assert arc_list(connect(graph)) == [(0, 1, 1, 1, 0), (1, 1, 5, 5, 0)]
    assert connect(graph).leak.tolist() == [0.1, 0.3]


def test_removing_epsilons_keeps_every_input_and_output():
    for graph in itertools.chain(*pairs(60)):
        result = remove_epsilon(graph)
        assert summed(paths(result)) == pytest.approx(summed(paths(graph)))
        assert all(label >= 0 or output >= 0 for _, _, label, output, _ in arc_list(result))
        assert result.num_states == graph.num_states


def test_removing_epsilon_cycles_matches_the_matrix_inverse():
    rng = np.random.default_rng(1)
    for _ in range(20):
        graph = random_transducer(rng, acceptor=True, cycles=True, arcs=14)
        step = np.zeros((3, 5, 5))
        for src, dst, label, _, weight in arc_list(graph):
            step[label, src, dst] += math.exp(weight)
        star, result = np.linalg.inv(np.eye(5) - step[-1]), remove_epsilon(graph)
        for label in 0, 1:
            actual = to_matrix(result, label=label).toarray()
            np.testing.assert_allclose(actual, star @ step[label], atol=1e-12)
        np.testing.assert_allclose(result.final.exp(), star @ graph.final.exp().numpy(), atol=1e-12)


def test_a_divergent_cycle_is_refused():
    with pytest.raises(InputError, match="diverges"):
        remove_epsilon(Graph.from_arcs([(0, 1, -1), (1, 0, -1), (1, 2, 0)], final=2))


def test_graphs_without_paths():
    assert (NOTHING.num_states, compose(line([0]), line([1])).num_states) == (0, 0)
    for result in compose(NOTHING, line([0])), compose(line([0]), NOTHING), connect(NOTHING):
        assert result.num_states == 0
    assert paths(concatenate(line([0]), NOTHING)) == paths(remove_epsilon(NOTHING)) == []
    assert paths(closure(NOTHING)) == paths(union(NOTHING, line([]))) == [((), (), 0)]
    assert paths(remove_epsilon(line([-1]))) == paths(compose(line([]), line([]))) == [((), (), 0)]
    assert from_matrix(to_matrix(NOTHING), start=[]).num_states == 0
    with lattice.use_backend("reference"):
        assert lattice.total_score(torch.zeros(1, 2, 1), NOTHING).item() == -math.inf


def openfst(command, folder, **graphs):
    """Run OpenFst's tools on `graphs` in the log semiring, and return the graph that they print."""
    if shutil.which("fstcompile") is None:
        pytest.skip("OpenFst's tools are not installed")
    for name, graph in graphs.items():
        rows = [(-1, at, -1, -1, w) for at, w in enumerate(graph.start.tolist())] + arc_list(graph)
        rows += enumerate(graph.final.tolist())
        rows = [[*(x + 1 for x in row[:-1]), -row[-1]] for row in rows if row[-1] > -math.inf]
        (folder / f"{name}.txt").write_text("".join(" ".join(map(str, r)) + "\n" for r in rows))
        command = f"fstcompile --arc_type=log64 {name}.txt | fstarcsort > {name} && {command}"
    subprocess.run(f"{command} > out", shell=True, cwd=folder, check=True, timeout=60)
    return read_fst(folder / "out")


def mass(graph, rng):
    """Return the sum over all paths, with a random factor for each input and output label."""
    factor, size = rng.uniform(0.02, 0.1, (2, 8000)), graph.num_states
    factor[:, -1] = 1
    step = np.zeros((size, size))
    for src, dst, label, output, weight in arc_list(graph):
        step[src, dst] += math.exp(weight) * factor[0, label] * factor[1, output]
    return graph.start.exp().numpy() @ np.linalg.solve(
        np.eye(size) - step, graph.final.exp().numpy()
    )


def test_cyclic_graphs_agree_with_openfst(tmp_path):
    command = "fstcompose a b | fstrmepsilon --delta=1e-14"
    for first, second in pairs(8, cycles=True, arcs=12):
        theirs = remove_epsilon(openfst(command, tmp_path, a=first, b=second))
        ours = remove_epsilon(compose(first, second))
        expected = summed(paths(theirs, 2))
        assert summed(paths(ours, 2)) == pytest.approx(expected, rel=1e-6)


def test_real_graphs_agree_with_openfst(data, tmp_path):
    hcl, g = (read_fst(data / "formats/openfst" / name) for name in ("hcl.fst", "g.fst"))
    for ours, command in (
        (compose(hcl, g), "fstcompose a b"),
        (remove_epsilon(hcl), "fstrmepsilon a"),
    ):
        theirs = openfst(command, tmp_path, a=hcl, b=g)
        masses = [mass(graph, np.random.default_rng(0)) for graph in (ours, theirs)]
        assert masses[0] == pytest.approx(masses[1], rel=1e-6)
        assert masses[0] > 0


def named(symbols, output_symbols=None):
    outputs = None if output_symbols is None else [0]
    return Graph.from_arcs(
        [(0, 1, 0)], final=1, output_labels=outputs, symbols=symbols, output_symbols=output_symbols
    )


def test_symbols_carry_over_where_they_stay_true():
    result = compose(named(["p"], ["w"]), named(["w", "x"], ["W"]))
    assert (list(result.symbols), list(result.output_symbols)) == (["p"], ["W"])
    assert list(compose(line([0]), named(["w"])).symbols) == ["w"]
    assert list(compose(named(["p"], ["w"]), line([0])).output_symbols) == ["w"]
    assert list(union(named(["a"]), named(["a", "b"])).symbols) == ["a", "b"]
    assert union(named(["a"]), line([5])).symbols is None
    for change in closure, connect, lambda graph: remove_epsilon(concatenate(graph, graph)):
        result = change(named(["p"], ["w"]))
        assert (list(result.symbols), list(result.output_symbols)) == (["p"], ["w"])


@pytest.mark.parametrize("combine", [compose, union, concatenate])
def test_tables_that_disagree_are_named(combine):
    with pytest.raises(InputError, match=r"'b' is label 1 in .*, but 0 in"):
        combine(named(["a", "b"]), named(["b", "a"]))
    with pytest.raises(InputError, match=r"label 0 is 'a' in .*, but 'c' in"):
        combine(named(["a"]), named(["c"]))


@pytest.mark.parametrize(
    "change",
    [
        connect,
        remove_epsilon,
        lambda graph: union(graph, line([1, -1, 0])),
        lambda graph: concatenate(graph, union(line([]), line([1])), graph),
        lambda graph: closure(concatenate(graph, line([0]))),
        lambda graph: compose(graph, graph),
        lambda graph: compose(closure(union(line([0]), line([1]))), graph),
    ],
)
def test_learned_weights_keep_their_gradients(change):
    base = Graph.from_arcs([(0, 0, 0), (0, 1, 1), (1, 1, 0), (1, 2, 1)], final=2)
    ends = torch.tensor([0, 0, -math.inf], dtype=torch.float64)
    scores, given = torch.randn(2, 2), torch.randn(10, dtype=torch.float64, requires_grad=True)

    def build(x):
        return change(base.replace(weight=x[:4], start=x[4:7] + ends, final=x[7:] + ends))

    def total(x):
        graph = build(x)
        step = (graph.weight + scores[:, graph.label]).exp()
        alpha = graph.start.exp()
        for arcs in step:
            alpha = torch.zeros_like(alpha).index_add(0, graph.dst, alpha[graph.src] * arcs)
        return (alpha @ graph.final.exp()).log()

    def enumerated(x):
        return enumerated_total(scores, build(x.detach()))

    nudges = 1e-6 * torch.eye(10, dtype=torch.float64)
    expected = torch.stack([enumerated(given + d) - enumerated(given - d) for d in nudges]) / 2e-6
    torch.testing.assert_close(total(given), enumerated(given))
    torch.testing.assert_close(torch.autograd.grad(total(given), given)[0], expected)


def test_a_long_run_of_learned_choices_stays_small():
    half = torch.tensor(math.log(0.5), dtype=torch.float64, requires_grad=True)
    graph = concatenate(*[union(line([]), line([]))] * 40, line([0]).replace(weight=[half]))
    assert summed(paths(graph)) == pytest.approx({((0,), (0,)): 2**39})


def test_learned_weights_are_refused_where_they_would_be_lost():
    graph = line([0]).replace(weight=torch.zeros(1, requires_grad=True), final=[0, 1])
    with pytest.raises(InputError, match="cycle"):
        closure(graph)
    with pytest.raises(InputError, match="log=True"):
        to_matrix(graph)
    with torch.no_grad():
        assert to_matrix(graph)[0, 1] == 1


MATRIX = np.array([[0.5, 0.25, 0.25], [0, 0.1, 0.9], [0.3, 0, 0]])


@pytest.mark.parametrize(
    "form", [np.array, np.ndarray.tolist, torch.tensor, sparse.csc_matrix, sparse.coo_array]
)
@pytest.mark.filterwarnings("ignore:from_matrix takes a transition")
def test_a_matrix_is_a_markov_chain(form):
    start, final, labels = np.array([0.2, 0.8, 0]), np.array([0, 0.5, 1]), [1, 0, 1]
    graph = from_matrix(form(MATRIX), start=start, final={1: 0.5, 2: 1}, labels=labels)
    scores, alpha = torch.randn(4, 2, dtype=torch.float64), start
    for frame in scores.exp().numpy():
        alpha = alpha @ MATRIX * frame[labels]
    assert enumerated_total(scores, graph).exp().item() == pytest.approx(alpha @ final)
    np.testing.assert_allclose(to_matrix(graph).toarray(), MATRIX)
    again = from_matrix(to_matrix(graph, log=True), start=graph.start, labels=labels, log=True)
    assert arc_list(again) == arc_list(graph)
    assert torch.equal(again.start, graph.start)


@pytest.mark.filterwarnings("error")
def test_a_start_that_looks_like_an_hmms_gives_a_warning():
    for start in np.array([0.2, 0.8, 0]), [1.0, 0.0, 0.0], {0: 0.2, 1: 0.8}:
        with pytest.warns(UserWarning, match="markov_chain") as caught:
            from_matrix(MATRIX, start=start)
        assert caught[0].filename == __file__
    for start in 1, [0, 1], {0, 1}, {1: 0.5}:
        from_matrix(MATRIX, start=start)
    from_matrix(MATRIX, start=[0.2, 0.8, 0], labels=np.eye(3, dtype=int))


def test_matrices_with_labels_for_arcs_and_with_gradients():
    matrix = torch.tensor(MATRIX, requires_grad=True)
    graph = from_matrix(matrix, start=[0, 1], labels=np.arange(9).reshape(3, 3))
    assert graph.label.tolist() == [0, 1, 2, 4, 5, 6]
    to_matrix(graph, log=True).exp().sum().backward()
    torch.testing.assert_close(matrix.grad, (matrix > 0).double())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: compose(line([0]), "G.fst"), "second must be a Graph"),
        (lambda: union(line([0]), None), r"graphs\[1\] must be a Graph"),
        (lambda: concatenate([]), "graphs is empty"),
        (lambda: to_matrix(line([-1])), "remove_epsilon"),
        (lambda: to_matrix(line([0]).replace(weight=[1e3])), "too large"),
        (lambda: from_matrix(np.ones((2, 3))), r"square.*\[2, 3\]"),
        (lambda: from_matrix([[1, 0], [-0.5, 1]]), r"matrix\[1, 0\] is -0.5.*log=True"),
        (lambda: from_matrix(sparse.csr_array([[0, np.nan], [0, 0]])), r"matrix\[0, 1\] is nan"),
        (lambda: from_matrix([["a"]]), "matrix must be an array of numbers"),
        (lambda: from_matrix(MATRIX, start=[0.5, 0.5]), "start has shape"),
        (lambda: from_matrix(MATRIX, final=3), r"final\[0\] is 3"),
        (lambda: from_matrix(MATRIX, labels=[0, 1]), "labels must have shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
