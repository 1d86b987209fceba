"""What is particular to the CPU back end."""

import math
import os
import subprocess
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from lattice import (
    Graph,
    GraphBatch,
    Leaky,
    entropy,
    forward_scores,
    memory_budget,
    posteriors,
    total_score,
)
from lattice.graphs import leak_distribution
from lattice.semirings import Semiring
from tests.support.backends import assert_accurate, on, value_and_gradient
from tests.support.random_graphs import random_batch
from tests.support.sampling import FULL


@pytest.fixture
def formats(monkeypatch):
    """Lists each run's number format and sequences."""
    from lattice.kernels.cpu.sweep import driver

    runs, run = [], driver.run

    def listed(sweep, numbers, sequences, *rest, **options):
        runs.append((numbers.__name__.rpartition(".")[2], sorted(sequences.tolist())))
        return run(sweep, numbers, sequences, *rest, **options)

    monkeypatch.setattr(driver, "run", listed)
    return runs


@pytest.fixture
def any_graph_in_float32(monkeypatch):
    """Lets small and slowly mixing graphs try float32 too."""
    from lattice.kernels.cpu.formats import scaled

    monkeypatch.setattr(scaled, "_FEWEST_STATES", 0)
    monkeypatch.setattr(scaled, "mixes_quickly", lambda *graph: True)


def sticky(states, others, partner=1):
    """Return a graph whose states are rarely left, and scores that tie state 0 with `partner`."""
    stay = np.linspace(0.3, 0.9, states)
    src = np.arange(states).repeat(others + 1)
    dst = (src + np.tile(np.arange(others + 1), states)) % states
    weight = np.log(np.where(src == dst, stay[src], 1e-6 / (others + 1)))
    ends = {"start": np.zeros(states), "final": np.zeros(states)}
    graph = Graph(src=src, dst=dst, label=dst, weight=weight, **ends)
    is_behind = ~np.isin(np.arange(states), (0, partner))
    return graph, torch.tensor(-np.log(stay) - 1 - is_behind).float()


def leaky_by_matrices(scores, graph, leak):
    """Return the totals and posteriors in float64, from the graph's transition matrix."""
    scores = scores.double().requires_grad_()
    size, label = graph.num_states, torch.zeros(graph.num_states, dtype=torch.int64)
    matrix = torch.zeros(size, size, dtype=torch.float64)
    matrix.index_put_((graph.src, graph.dst), graph.weight.exp(), accumulate=True)
    label[graph.dst] = graph.label
    into = leak * leak_distribution(graph)
    alpha, total = graph.start.exp().expand(len(scores), -1), 0
    for frame in scores.exp()[:, :, label].unbind(1):
        mass = alpha.sum(1, keepdim=True)
        alpha, total = (alpha / mass + into) @ matrix * frame, total + mass[:, 0].log()
    total = total + ((alpha + into * alpha.sum(1, keepdim=True)) @ graph.final.exp()).log()
    return total.detach(), torch.autograd.grad(total.sum(), scores)[0]


@pytest.mark.parametrize(
    ("states", "others", "partner", "steps", "size"),
    [
        (12, 11, 1, 4000, 1),
        (12, 11, 1, 4000, 3),
        (12, 11, 1, 100, 3),
        (100, 99, 99, 4000, 1),
        pytest.param(500, 11, 499, 4000, 1, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("budget", [math.inf, 0])
@pytest.mark.slow
def test_leaky_does_not_drift_on_a_slowly_mixing_graph(
    states, others, partner, steps, size, budget
):
    graph, frame = sticky(states, others, partner)
    scores = frame.expand(size, steps, -1)
    with memory_budget(budget):
        found = value_and_gradient("cpu", total_score, scores, graph, semiring=Leaky(1e-5))
    assert_accurate(found, leaky_by_matrices(scores, graph, 1e-5))


def test_leaky_does_not_drift_where_the_scores_keep_a_small_graph_from_mixing():
    graph, frame = sticky(12, 11, partner=11)
    stays = graph.src == graph.dst
    arcs = {"src": graph.src, "dst": graph.dst, "start": graph.start, "final": graph.final}
    label, weight = graph.label.where(stays, 12), graph.weight.where(stays, -2)
    mixing = Graph(**arcs, label=label, weight=weight, leak=leak_distribution(graph))
    moving = torch.tensor([math.log(1e-8) + 1])
    scores = torch.cat([frame, moving]).expand(1, 4000, -1)
    expected = value_and_gradient("cpu", total_score, scores.double(), mixing, semiring=Leaky(1e-5))
    found = value_and_gradient("cpu", total_score, scores, mixing, semiring=Leaky(1e-5))
    assert_accurate(found, expected)


def test_only_a_large_graph_that_mixes_quickly_tries_float32(formats):
    def chosen(graph, steps=101):
        total_score(torch.randn(3, steps, graph.num_states), graph, semiring=Leaky(1e-5))
        return formats[-1][0]

    small, large = (random_batch("shared", 1, n, 5, by_state=True)[0] for n in (499, 500))
    assert (chosen(small), chosen(large)) == ("split", "scaled")
    assert chosen(sticky(500, 11)[0]) == "split"
    assert chosen(small, steps=100) == "scaled"
    is_trapped = (large.src == 0) & (large.dst != 0)
    assert chosen(large.replace(weight=large.weight - 14 * is_trapped)) == "split"
    crosses = (large.src < 250) != (large.dst < 250)
    assert chosen(large.replace(weight=large.weight - 14 * crosses)) == "split"


@pytest.mark.parametrize("by_state", [True, False])
@pytest.mark.parametrize("size", [2, 6, 20])
@pytest.mark.parametrize("budget", [math.inf, 0])
@pytest.mark.slow
def test_float32_keeps_the_contract_on_a_large_graph(formats, by_state, size, budget):
    graph = random_batch("shared", 1, 500, 7, by_state=by_state)[0]
    scores, lengths = torch.randn(size, 30, 7), torch.randint(0, 31, (size,))
    lengths[0], lengths[-1], scores[0, 4, :3], scores[1:-1:3, 2] = 30, 0, -math.inf, -math.inf
    scores[torch.arange(30) >= lengths[:, None]] = math.nan
    run = partial(value_and_gradient, semiring=Leaky(1e-3))
    with memory_budget(budget):
        found = run("cpu", total_score, scores, graph, lengths)
    assert formats[0][0] == "scaled"
    assert_accurate(found, run("reference", total_score, scores.double(), graph, lengths))
    scores[0, 9] = math.nan
    total, gradient = run("cpu", total_score, scores, graph, lengths)
    assert total[0].isnan()
    assert gradient[0].isnan().any()
    torch.testing.assert_close((total[1:], gradient[1:]), (found[0][1:], found[1][1:]))


def test_garbage_without_validation_in_float32(formats):
    graph = random_batch("shared", 1, 500, 7, by_state=False)[0]
    scores, options = torch.randn(4, 9, 5), {"semiring": Leaky(0.1), "validate": False}
    lengths = torch.tensor([9, -(2**40), 2**40, 3])
    found = value_and_gradient("cpu", total_score, scores, graph, lengths, **options)
    assert formats[0][0] == "scaled"
    expected = value_and_gradient(
        "reference", total_score, scores.double(), graph, lengths.clamp(0, 9), **options
    )
    assert_accurate(found, expected)


@pytest.mark.usefixtures("any_graph_in_float32")
@pytest.mark.parametrize("by_state", [True, False])
@pytest.mark.parametrize("size", [2, 5, 20])
def test_only_the_sequences_that_float32_cannot_hold_are_repeated(formats, by_state, size):
    graph = random_batch("shared", 1, 30, 5, by_state=by_state)[0]
    scores, options = torch.randn(size, 40, 5), {"semiring": Leaky(1e-5)}
    scores[1, 7, 0] = 120  # Beside this the other columns underflow, and so do its weights.
    graph = graph.replace(weight=graph.weight - 120 * (graph.label == 0))
    graph = graph.replace(leak=torch.full((30,), 1 / 30))
    found = total_score(scores, graph, **options), posteriors(scores, graph, **options)
    expected = value_and_gradient("reference", total_score, scores.double(), graph, **options)
    assert_accurate(found, expected)
    assert formats[-2:] == [("scaled", list(range(size))), ("split", [1])]


@pytest.mark.usefixtures("any_graph_in_float32")
@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("leak", [1e-12, 1e-5, 0.1, 5.0])
@pytest.mark.parametrize("spread", [10.0, 100.0])
@pytest.mark.parametrize("weights", [1.0, 40.0])
@pytest.mark.slow
def test_leaky_is_accurate_however_peaked(size, leak, spread, weights):
    graph = random_batch("shared", 1, 40, 25, by_state=False, degree=0.5)[0]
    graph = graph.replace(weight=-graph.weight.abs() * weights, leak=graph.leak)
    scores, options = torch.randn(size, 60, 25) * spread, {"semiring": Leaky(leak)}
    expected = value_and_gradient("reference", total_score, scores.double(), graph, **options)
    assert_accurate(value_and_gradient("cpu", total_score, scores, graph, **options), expected)


@pytest.mark.parametrize(("layout", "size"), [("shared", 11), ("shared", 1), ("sparse", 3)])
@pytest.mark.parametrize("spread", [1.0, 150.0, 3000.0])
@pytest.mark.parametrize(("weights", "leak"), [(1.0, 0.0), (30.0, 1e-30), (300.0, 0.0)])
@pytest.mark.slow
def test_plain_steps_lose_nothing_however_peaked(layout, size, spread, weights, leak, monkeypatch):
    from lattice.kernels.cpu.sweep import driver

    used, plan_of = [], driver.plan_of
    monkeypatch.setattr(driver, "plan_of", lambda *given: used.append(plan_of(*given)) or used[-1])
    graphs = random_batch(layout, size, 60, 25, by_state=True, degree=7)
    masks = {id(g): -800.0 * (torch.arange(g.num_arcs) % 9 == 0) for g in graphs}
    scaled = {id(g): g.replace(weight=g.weight * weights + masks[id(g)]) for g in graphs}
    arguments = [scaled[id(graph)] for graph in graphs], torch.randint(20, 41, (size,))
    scores = torch.randn(size, 40, 25, dtype=torch.float64) * spread
    scores[0, 3, :20], scores[-1, 5, 7:] = -math.inf, -1e30
    for query in partial(total_score, semiring=Leaky(leak)), entropy:
        expected = value_and_gradient("reference", query, scores, *arguments)
        found = value_and_gradient("cpu", query, scores, *arguments)
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-9 * max(spread, weights))
    alphas = (on(each, forward_scores)(scores, *arguments) for each in ("cpu", "reference"))
    torch.testing.assert_close(*alphas, rtol=1e-12, atol=1e-11)
    assert {plan.arcs.plain is not None for plan in used} == {weights < 300}


def test_a_graph_keeps_nothing_for_each_length():
    graph = random_batch("sparse", 2, 9, 4, by_state=True)[0]
    kept = set()
    for steps in range(3, 9):
        total_score(torch.randn(steps, 4, steps).transpose(1, 2), [graph] * steps)
        kept.add(len(graph._plain.cache) + len(graph._plain.arcs_cache))
    assert len(kept) == 1


@pytest.fixture
def regroupings(monkeypatch):
    """Lists the columns of the scores each time that arcs are regrouped."""
    from lattice.kernels.cpu.plan import plan

    calls, regroup = [], plan.regroup
    monkeypatch.setattr(plan, "regroup", lambda *args: calls.append(args[-1]) or regroup(*args))
    return calls


@pytest.mark.parametrize("layout", ["shared", "shared band"])
@pytest.mark.parametrize("by_state", [True, False])
def test_a_graph_keeps_little_for_many_widths_of_scores(regroupings, layout, by_state):
    graph = random_batch(layout, 1, 2000, 5, by_state=by_state)[0]

    def query(classes):
        total_score(torch.randn(3, 2, classes), graph)
        posteriors(torch.randn(3, 2, classes), graph)

    query(5)
    tracemalloc.start()
    try:
        kept = []
        for widths in range(6, 16), range(16, 106):
            for classes in widths:
                query(classes)
            kept.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert regroupings == ([5] if layout == "shared" else [])
    assert kept[1] - kept[0] < 500_000  # Python fills some small caches of its own.


@pytest.mark.parametrize("layout", ["shared", "sparse", "shared band", "band"])
@pytest.mark.parametrize("by_state", [True, False])
def test_a_kept_plan_is_right_for_every_width_in_any_order(layout, by_state):
    graphs = random_batch(layout, 3, 12, 9, by_state=by_state)
    graphs = GraphBatch(graphs)
    for classes in 7, 20, 9, 5, 9, 10, 11, 12, 13, 20, 7, 8:  # Some are too few for the labels.
        scores = torch.randn(3, 14, classes, dtype=torch.float64)
        found, expected = (
            value_and_gradient(each, total_score, scores, graphs, validate=False)
            for each in ("cpu", "reference")
        )
        assert_accurate(found, expected)


@pytest.mark.parametrize(("layout", "states"), [("shared", 500), ("shared", 9)])
def test_new_ends_or_a_new_leak_regroup_no_arcs(regroupings, layout, states):
    graph, scores = random_batch(layout, 1, states, 5, by_state=True)[0], torch.randn(3, 20, 5)
    value_and_gradient("cpu", total_score, scores, graph, semiring=Leaky(0.1))
    for name in "start", "final", "leak":
        changed = graph.replace(**{name: torch.rand(states).softmax(0)})
        found, expected = (
            value_and_gradient(backend, total_score, x, changed, semiring=Leaky(0.1))
            for backend, x in (("cpu", scores), ("reference", scores.double()))
        )
        assert_accurate(found, expected)
    assert len(regroupings) == 1


def test_a_state_without_a_leak_rules_out_float32_for_that_graph_alone(formats):
    graph = random_batch("shared", 1, 500, 5, by_state=True)[0]
    gap = graph.replace(leak=(torch.arange(500) != 7) / 499)
    for each in graph, gap, graph:
        total_score(torch.randn(3, 20, 5), each, semiring=Leaky(0.1))
    assert [name for name, _ in formats] == ["scaled", "split", "scaled"]


def test_a_semiring_that_no_format_serves_is_refused_by_name():
    from lattice.kernels.cpu.formats import formats_for

    class Unserved(Semiring):
        pass

    with pytest.raises(NotImplementedError, match=r"no number format for .*Unserved"):
        formats_for(Unserved)


def test_a_change_to_any_compiled_source_changes_the_caches_fingerprint(monkeypatch):
    from lattice.graphs.layouts import sparse
    from lattice.kernels import cpu, interface
    from lattice.kernels.cpu import jit

    package = [each for name, each in sys.modules.items() if name.startswith(cpu.__name__)]
    sources = {Path(module.__file__) for module in (*package, interface, sparse)}
    assert {"simd", "formats", "plan", "sweep", "picks"} <= {path.parent.name for path in sources}
    read = Path.read_bytes
    assert jit._fingerprint.__wrapped__() == jit._fingerprint()
    for edited in sources:
        monkeypatch.setattr(
            Path, "read_bytes", lambda path, edited=edited: read(path) + b"#" * (path == edited)
        )
        assert jit._fingerprint.__wrapped__() != jit._fingerprint(), edited


def python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.slow
def test_garbage_with_numbas_bounds_checking_on():
    files = "tests/losses/test_contract.py", "tests/engine/test_contract.py", __file__
    files += ("tests/kernels/test_cpu_band.py",)
    chosen = "cpu and (garbage_without or empty or without_arcs or (larger and float32) or overrun)"
    chosen += " or guards_edge"
    if FULL:  # Each number format and layout takes seconds more to compile.
        files += "tests/engine/test_best_path.py", "tests/engine/test_expectations.py"
        chosen = f"({chosen}) or (cpu and larger)"
    assert " passed" in python("-m", "pytest", "-q", *files, "-k", chosen, NUMBA_BOUNDSCHECK="1")


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="runs inside the test above")
def test_bounds_checking_sees_an_overrun_by_a_vector():
    from lattice.kernels.cpu.formats import FORMATS
    from lattice.kernels.cpu.sweep.variants import variant_for

    with pytest.raises(IndexError):
        variant_for(FORMATS["split"], "band", True).encode(np.zeros(9), (np.zeros(9), np.zeros(9)))


def test_kernels_work_where_nothing_can_be_cached():
    program = """
from numba.core import caching
caching.CacheImpl._locator_classes = []
import numpy
from lattice.kernels.cpu.picks import tiles
print(tiles._ticket(numpy.full(1, 7)))
"""
    assert python("-c", program).strip() == "7"
