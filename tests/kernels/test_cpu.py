"""What is particular to the CPU back end."""

import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lattice import Leaky, entropy, forward_scores, posteriors, total_score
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


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("leak", [1e-12, 1e-5, 0.1, 5.0])
@pytest.mark.parametrize("spread", [10.0, 100.0])
@pytest.mark.parametrize("weights", [1.0, 40.0])
def test_leaky_is_accurate_however_peaked(size, leak, spread, weights):
    graph = random_batch("shared", 1, 40, 25, by_state=False, degree=0.5)[0]
    graph = graph.replace(weight=-graph.weight.abs() * weights, leak=graph.leak)
    scores, options = torch.randn(size, 60, 25) * spread, {"semiring": Leaky(leak)}
    expected = value_and_gradient("reference", total_score, scores.double(), graph, **options)
    assert_accurate(value_and_gradient("cpu", total_score, scores, graph, **options), expected)


@pytest.mark.parametrize(("layout", "size"), [("shared", 11), ("shared", 1), ("sparse", 3)])
@pytest.mark.parametrize("spread", [1.0, 150.0, 3000.0])
@pytest.mark.parametrize(("weights", "leak"), [(1.0, 0.0), (30.0, 1e-30), (300.0, 0.0)])
def test_plain_steps_lose_nothing_however_peaked(layout, size, spread, weights, leak, monkeypatch):
    from lattice.kernels.cpu.sweep import driver

    used, scratch = [], driver.make_scratch
    monkeypatch.setattr(
        driver, "make_scratch", lambda plan, *rest: used.append(plan) or scratch(plan, *rest)
    )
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
    assert {len(plan.arcs.plain[0]) > 0 for plan in used} == {weights < 300}


def test_a_graph_keeps_nothing_for_each_length_or_as_one_of_a_list():
    graph = random_batch("sparse", 2, 9, 4, by_state=True)[0]
    total_score(torch.randn(1, 5, 4), [graph])
    assert "batch" not in graph._memo
    kept = set()
    for steps in range(3, 9):
        total_score(torch.randn(steps, 4, steps).transpose(1, 2), [graph] * steps)
        kept.add(len(graph._memo["batch"]._memo))
    assert len(kept) == 1


def test_a_semiring_that_no_format_serves_is_refused_by_name():
    from lattice.kernels.cpu.formats import exact_format

    class Unserved(Semiring):
        pass

    with pytest.raises(NotImplementedError, match=r"no number format for .*Unserved"):
        exact_format(SimpleNamespace(semiring=Unserved()))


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


def test_garbage_with_numbas_bounds_checking_on():
    files = "tests/losses/test_contract.py", "tests/engine/test_contract.py", __file__
    chosen = "cpu and (garbage_without or empty or without_arcs or (larger and float32) or overrun)"
    if FULL:  # Each number format and layout takes seconds more to compile.
        files += "tests/engine/test_best_path.py", "tests/engine/test_expectations.py"
        chosen = f"({chosen}) or (cpu and larger)"
    assert " passed" in python("-m", "pytest", "-q", *files, "-k", chosen, NUMBA_BOUNDSCHECK="1")


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="runs inside the test above")
def test_bounds_checking_sees_an_overrun_by_a_vector():
    import numpy as np

    from lattice.kernels.cpu.formats import FORMATS
    from lattice.kernels.cpu.sweep.variants import variant_for

    with pytest.raises(IndexError):
        variant_for(FORMATS["split"], "band").encode(np.zeros(9), (np.zeros(9), np.zeros(9)))


def test_kernels_work_where_nothing_can_be_cached():
    program = """
from numba.core import caching
caching.CacheImpl._locator_classes = []
import numpy
from lattice.kernels.cpu.picks import tiles
print(tiles._ticket(numpy.full(1, 7)))
"""
    assert python("-c", program).strip() == "7"
