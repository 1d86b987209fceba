import math
import tracemalloc

import numpy as np
import pytest
import torch

import lattice
from lattice import Graph, InputError, Leaky, Log, total_score
from lattice.graphs import for_chunks, leak_distribution, read_fst, transducer_grid
from tests.support.backends import assert_accurate, is_interpreted, value_and_gradient
from tests.support.random_graphs import random_batch, random_graph

LOOP = Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0)


def wsj_case(data, case):
    graph = read_fst(data / f"wsj/{case[:3]}_fsm_wsj.fst")
    semiring = {"den_leaky": Leaky(1e-5), "den_chunk": Leaky(0.1)}.get(case, Log())
    return for_chunks(graph) if case == "den_chunk" else graph, semiring


@pytest.mark.parametrize("case", ["den_leaky", "den_chunk", "den_log", "num_log"])
@pytest.mark.parametrize("copies", [1, 2])
def test_matches_pychain(backend, data, case, copies):
    """Two copies fill enough lanes for the CPU to put sequences in them."""
    if is_interpreted(backend):
        pytest.skip("too long for the interpreter, which runs a few frames in its own tests")
    golden = {k: torch.tensor(v) for k, v in np.load(data / "golden/pychain_wsj.npz").items()}
    graph, semiring = wsj_case(data, case)
    scores, lengths = golden["scores"].repeat(copies, 1, 1), golden["lengths"].repeat(copies)
    total, gradient = value_and_gradient(
        backend, total_score, scores, graph, lengths, semiring=semiring
    )
    # pychain is float32, and its own gradients are off by up to these.
    tolerance = 1e-4 if semiring == Log() else 3e-6
    torch.testing.assert_close(total[-2:].double(), golden[f"{case}/total"], rtol=0, atol=3e-4)
    torch.testing.assert_close(gradient[-2:], golden[f"{case}/grad"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", ["den_chunk", "den_log", "num_log"])
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_a_few_peaked_frames_of_the_wsj_graphs(backend, data, case):
    graph, semiring = wsj_case(data, case)
    graph = graph.replace(final=torch.zeros(graph.num_states))
    scores = torch.randn((1, 3, 84) if is_interpreted(backend) else (4, 30, 84)) * 20
    expected = value_and_gradient(
        "reference", total_score, scores.double(), graph, semiring=semiring
    )
    assert_accurate(
        value_and_gradient(backend, total_score, scores, graph, semiring=semiring), expected
    )


def test_the_wsj_leak_distribution(data):
    expected = torch.tensor(np.load(data / "golden/pychain_wsj.npz")["leak_distribution"])
    found = leak_distribution(read_fst(data / "wsj/den_fsm_wsj.txt"))
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=0)


def test_a_long_chain_whose_leak_reaches_only_its_first_states(backend):
    if is_interpreted(backend):
        pytest.skip("too long for the interpreter")
    half = math.log(0.5)
    arcs = [(s, s + move, 0, half) for s in range(1499) for move in (0, 1)] + [(1499, 1499, 0)]
    graph, scores = Graph.from_arcs(arcs, final=1499), torch.zeros(1, 2000, 1)
    total, gradient = value_and_gradient(backend, total_score, scores, graph, semiring=Leaky(1e-3))
    assert total == pytest.approx(-212.15, abs=0.005)
    torch.testing.assert_close(gradient, torch.ones_like(scores))


@pytest.mark.parametrize("leak", [0.0, 1e-5])
def test_a_stochastic_graph_does_not_drift(backend, leak):
    """Its total is known and near 0, while constant scores round alike at every step."""
    steps = (60 if leak else 500) if is_interpreted(backend) else 4000
    shares = [math.log(share) for share in (0.7, 0.2, 0.1)]
    size = 7 if leak else 3
    arcs = [(s, (s + move) % size, 0, shares[move]) for s in range(size) for move in range(3)]
    arcs += [(0, 0, 0, -200.0)] * (9 if leak else 0)  # Too many slots for a band.
    scores = torch.full((1 if is_interpreted(backend) else 3, steps, 1), 1e-4)
    graph = Graph.from_arcs(arcs, final=range(size))
    total = value_and_gradient(backend, total_score, scores, graph, semiring=Leaky(leak))[0]
    assert total[0] == pytest.approx(
        scores[0].double().sum().item() + (steps + 1) * math.log1p(leak), abs=1e-6
    )


@pytest.mark.parametrize("learned", [False, True])
def test_forward_scores_have_no_derivative(learned):
    graph = LOOP.replace(weight=torch.zeros(2, requires_grad=learned))
    result = lattice.forward_scores(torch.zeros(1, 2, 2, requires_grad=not learned), graph)
    with pytest.raises(NotImplementedError, match="derivative of forward_scores"):
        result.sum().backward()


def test_the_gradient_has_the_layout_of_time_major_scores():
    scores = torch.randn(5, 3, 2, requires_grad=True)
    assert torch.autograd.grad(total_score(scores.transpose(0, 1), LOOP).sum(), scores)[
        0
    ].is_contiguous()


def test_large_posteriors_become_the_gradient_only_when_nothing_else_needs_them():
    scores = torch.randn(3, 50_000, 2)
    scores[1, 7] = math.nan
    upstream = torch.tensor([2.0, 0.0, -1.0])
    expected = scores.softmax(2).nan_to_num(0) * upstream[:, None, None]
    total = total_score(scores.requires_grad_(), LOOP)
    for retain in True, True, False:
        (gradient,) = torch.autograd.grad(total, scores, upstream, retain_graph=retain)
        torch.testing.assert_close(gradient, expected)
    total = total_score(scores, LOOP)
    place = total.grad_fn.next_functions[0][0].saved_tensors[2].data_ptr()
    assert torch.autograd.grad(total, scores, upstream)[0].data_ptr() == place


@pytest.mark.parametrize("by_state", [True, False])
@pytest.mark.parametrize("offsets", [(0, 1), (0, 1, 2), (-1, 0, 1, 3), (1, 2)])
@pytest.mark.parametrize("budget", [math.inf, 0])
def test_a_leak_into_the_first_states_of_a_long_band(by_state, offsets, budget):
    """The CPU drops such a leak at the steps where it lies on no path."""
    graph = random_graph(np.random.default_rng(0), 90, 5, offsets=offsets, by_state=by_state)
    leak = torch.zeros(90).index_fill(0, torch.arange(3, 19), 1 / 16)
    graph = graph.replace(start=0, final=[80, 89], leak=leak)
    scores = torch.randn(8, 150, 5, dtype=torch.float64) * torch.tensor([1, 30] * 4)[:, None, None]
    arguments, options = (graph, [150, 149, 90, 80, 63, 62, 31, 21]), {"semiring": Leaky(0.01)}
    expected = value_and_gradient("reference", total_score, scores, *arguments, **options)
    with lattice.memory_budget(budget):
        found = value_and_gradient("cpu", total_score, scores, *arguments, **options)
    assert expected[0].isfinite().sum() >= 4
    assert_accurate(found, expected, scale=30)


def peak_bytes(function):
    """The CPU back end takes its scratch from NumPy, which tracemalloc sees."""
    function()
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_stored_alpha_is_bounded():
    graph = random_batch("shared band", 1, 1000, 2, by_state=True)[0]
    scores = torch.randn(1, 2500, 2)
    all_rows = peak_bytes(lambda: lattice.posteriors(scores, graph))
    assert all_rows > 2500 * 1000 * 8
    assert peak_bytes(lambda: total_score(scores, graph)) < all_rows / 100
    with lattice.memory_budget(all_rows / 10):
        assert peak_bytes(lambda: lattice.posteriors(scores, graph)) < all_rows / 10


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda x: total_score(x[0], LOOP),
            r"scores must have shape \[B, T, C\], but has \[3, 2\]",
        ),
        (lambda x: total_score(x, [LOOP]), "graphs has 1 graphs, but the batch has 2 sequences"),
        (lambda x: total_score(x, LOOP, [3, 4]), r"lengths\[1\] is 4, but scores has 3 steps"),
        (lambda x: total_score(x[..., :1], LOOP), r"graphs has label 1, but scores has 1 columns"),
        (
            lambda x: total_score(x, transducer_grid(torch.tensor([0, 1]), 1)),
            r"graphs\[1\] has label 2",
        ),
        (lambda x: total_score(x, LOOP, semiring=Log), "semiring is .*, but must be Log"),
        (lambda x: lattice.expected_cost(x, x[:1], LOOP), r"costs must have the shape of scores"),
        (lambda x: lattice.best_path(x[..., :1], LOOP), "graphs has label 1"),
        (lambda x: Leaky(-0.1), "coefficient is -0.1, but must be a finite number, 0 or more"),
        (lambda x: lattice.memory_budget(-1).__enter__(), "bytes is -1"),
        (
            lambda x: transducer_grid(torch.ones(2), 1),
            "target_lengths must be integers of shape",
        ),
        (lambda x: transducer_grid(torch.ones(2).long(), -1), "width is -1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.zeros(2, 3, 2))


@pytest.mark.parametrize("semiring", [lattice.Log(), Leaky(0.1), lattice.Tropical()], ids=repr)
def test_dtype_keeps_or_drops_the_digits_of_float64(backend, semiring):
    graph = Graph.from_arcs([(0, 0, 0, 1e4), (0, 1, 1), (1, 1, 1, 1e4)], final=1)
    scores, options = torch.randn(2, 5, 2), {"semiring": semiring}
    exact, shares = value_and_gradient("reference", total_score, scores.double(), graph, **options)
    for given, dtype, error in (
        (scores, torch.float64, 1e-6),
        (scores.double(), torch.float32, 4e-3),
    ):
        total, gradient = value_and_gradient(
            backend, total_score, given, graph, dtype=dtype, **options
        )
        assert (total.dtype, gradient.dtype) == (dtype, given.dtype)
        torch.testing.assert_close(total.double(), exact, rtol=0, atol=error)
        torch.testing.assert_close(gradient.double(), shares, rtol=0, atol=2e-5)
    total, both = lattice.total_and_posteriors(scores, graph, dtype=torch.float64, **options)
    torch.testing.assert_close((total, both), (exact, shares.float()), rtol=0, atol=1e-6)
    assert lattice.best_path(scores, graph, dtype=torch.float64).score.dtype == torch.float64
    with pytest.raises(lattice.InputError, match=r"dtype is torch\.float16, but must be"):
        total_score(scores, graph, dtype=torch.float16)
