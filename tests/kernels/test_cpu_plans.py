"""The CPU's ways of regrouping a shared graph's arcs, which only some graphs take."""

import numpy as np
import pytest
import torch

from lattice import Graph, Leaky, Log, best_path, total_score
from lattice.graphs import topologies
from lattice.kernels.cpu.plan import plan, slots
from lattice.kernels.cpu.sweep import driver
from tests.support.backends import assert_accurate, on, value_and_gradient
from tests.support.random_graphs import random_batch


@pytest.fixture
def plans(monkeypatch):
    """Lists the plan of each sweep."""
    used, plan_of = [], driver.plan_of
    monkeypatch.setattr(driver, "plan_of", lambda *given: used.append(plan_of(*given)) or used[-1])
    return used


def trigram(phones, topology, parallel):
    """Return a phone trigram with a fifth of its arcs missing, and `parallel` of them twice."""
    rng = np.random.default_rng(0)
    src, label = np.divmod(rng.permutation(phones**3)[: phones**3 * 4 // 5], phones)
    src, label = np.append(src, src[:parallel]), np.append(label, label[:parallel])
    ends = {"start": np.zeros(phones**2), "final": np.zeros(phones**2)}
    dst, weight = src % phones * phones + label, rng.normal(-3, 1, len(src))
    graph = Graph(src=src, dst=dst, label=label, weight=weight, **ends)
    graph = graph if topology is None else topology.expand(graph)
    return graph.replace(leak=torch.full((graph.num_states,), 1 / graph.num_states))


@pytest.mark.parametrize("topology", [None, topologies.chain()], ids=["bare", "chain"])
@pytest.mark.parametrize("parallel", [0, 20])
def test_fans_lose_no_arc(plans, topology, parallel):
    graph, scores = trigram(18, topology, parallel), torch.randn(2, 12, 36) * 3
    found, expected = (
        value_and_gradient(backend, total_score, x, graph, [12, 7], semiring=Leaky(0.01))
        for backend, x in (("cpu", scores), ("reference", scores.double()))
    )
    assert_accurate(found, expected)
    (used,) = plans
    arcs, is_forward = used.arcs, slice(used.arcs.first[used.blocks])
    is_fan = arcs.fans.partner[is_forward] >= used.margin
    is_pair = is_fan & (arcs.fans.partner != arcs.source.run)[is_forward]
    assert is_fan.mean() > 0.5
    is_chain = topology is not None
    assert (is_pair.sum() > is_fan.sum() / 4, used.columns.copies > 1) == (is_chain, is_chain)


@pytest.mark.parametrize("semiring", [Log(), Leaky(0.01)], ids=repr)
def test_a_graph_that_outgrows_the_cache(plans, semiring, monkeypatch):
    monkeypatch.setattr(slots, "_NEIGHBOURS", 16)
    monkeypatch.setattr(plan, "_MOST_CACHED", 1000)
    graph = random_batch("shared", 1, 75, 7, by_state=True)[0]
    graph = graph.replace(leak=torch.full((75,), 1 / 75))
    scores, lengths = torch.randn(5, 30, 7), [30, 9, 0, 21, 30]
    found, expected = (
        value_and_gradient(backend, total_score, x, graph, lengths, semiring=semiring)
        for backend, x in (("cpu", scores), ("reference", scores.double()))
    )
    assert_accurate(found, expected)
    assert plans[0].arcs.prefetches


@pytest.mark.slow
def test_a_best_path_through_states_that_were_ranked_anew(monkeypatch):
    monkeypatch.setattr(slots, "_NEIGHBOURS", 16)
    monkeypatch.setattr(plan, "_MOST_CACHED", 1000)
    graph, scores = random_batch("shared", 1, 75, 7, by_state=True)[0], torch.randn(5, 30, 7)
    found, expected = (
        on(backend, lambda x: best_path(x, graph).labels)(scores)
        for backend in ("cpu", "reference")
    )
    assert torch.equal(found, expected)
