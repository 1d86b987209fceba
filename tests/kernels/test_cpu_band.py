"""The first try for bands, on both sides of its guard, beside sums of logs."""

import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import lattice
from lattice import Graph, total_score
from lattice.engine.prepared import Prepared
from lattice.losses import ctc_loss
from tests.support.backends import assert_accurate, value_and_gradient


@pytest.fixture
def repeated(monkeypatch):
    """The number of sequences in each exact sweep on the CPU."""
    sizes, exactly = [], Prepared._exactly

    def counted(self, width, hidden, sweep):
        sizes.extend([len(sweep.scores)] * (self.call.backend == "cpu"))
        return exactly(self, width, hidden, sweep)

    monkeypatch.setattr(Prepared, "_exactly", counted)
    return sizes


def random_band(rng, states, classes, by_state):
    offsets = rng.choice([(0, 1), (0, 1, 2), (1, 2), (0, 1, 9), (-1, 0, 1), (-10, 0, 2)])
    labels = [rng.randrange(classes) for _ in range(states)]
    arcs = [
        (dst - offset, dst, labels[dst] if by_state else rng.randrange(classes), rng.gauss(0, 3))
        for dst in range(states)
        for offset in offsets
        if 0 <= dst - offset < states and (offset == 1 or rng.random() < 0.8)
    ]
    return Graph.from_arcs(arcs, final=[states - 1, rng.randrange(states)])


def in_long_logs(scores, graph, lengths):
    """Return the totals and posteriors. Logs of this size lose too much in float64."""
    size, steps, _ = scores.shape
    src, dst, label = (each.numpy() for each in (graph.src, graph.dst, graph.label))
    arcs = scores.permute(1, 2, 0).numpy()[:, label] + np.longdouble(graph.weight.numpy())[:, None]
    alpha, beta = np.full((2, steps + 1, graph.num_states, size), -np.inf, np.longdouble)
    alpha[0], beta[lengths, :, range(size)] = graph.start.numpy()[:, None], graph.final.numpy()
    for t in range(steps):
        np.logaddexp.at(alpha[t + 1], dst, alpha[t, src] + arcs[t])
        np.logaddexp.at(beta[-2 - t], src, beta[-1 - t, dst] + arcs[-1 - t])
    total = np.logaddexp.reduce(alpha[0] + beta[0])
    shares = np.exp(alpha[:-1, src] + arcs + beta[1:, dst] - np.where(total > -np.inf, total, 0))
    by_arc = torch.from_numpy(np.float64(shares)).permute(2, 0, 1)
    return torch.from_numpy(np.float64(total)), torch.zeros_like(scores).double().index_add(
        2, graph.label, by_arc
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cpu_bands_across_the_guards_edge(dtype, repeated):
    """Some frames favour a class by up to 1,000 nats, so that paths underflow and then matter."""
    if dtype == torch.float64 and np.finfo(np.longdouble).nmant < 60:
        pytest.skip("this platform has no type wider than float64")
    rng, size, count = random.Random(0), 12, 0
    for case in range(30):
        steps, states, classes = rng.randint(1, 60), rng.randint(2, 45), rng.randint(2, 40)
        graph = random_band(rng, states, classes, case % 2)
        scores = torch.randn(size, steps, classes, dtype=dtype)
        gaps = torch.logspace(1, 3, size, dtype=dtype)[:, None, None]
        scores = scores - gaps * (torch.rand(steps, classes) < rng.choice([0.1, 0.5, 0.9]))
        lengths = torch.randint(steps // 2, steps + 1, (size,))
        expected = in_long_logs(scores, graph, lengths)
        assert_accurate(value_and_gradient("cpu", total_score, scores, graph, lengths), expected)
        count += size
    assert count / 10 < sum(repeated) < count * 2 / 3


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("classes", [5, 70])
def test_cpu_ctc_across_the_guards_edge(fused, classes, repeated):
    """A model that is ever surer of blanks, and of the wrong labels."""
    steps, size = 90, 64
    batch = (
        torch.randint(1, classes, (size, 25)),
        torch.randint(60, 91, (size,)),
        torch.randint(26, (size,)),
    )
    spelled = torch.randint(classes, (steps, size)) * (torch.rand(steps, size) < 0.3)
    logits = torch.randn(steps, size, classes)
    logits += functional.one_hot(spelled, classes) * torch.logspace(0, 3, size)[:, None]
    logits = logits if fused else logits.log_softmax(2)
    options = {"reduction": "none", "fused_log_softmax": fused}
    expected = value_and_gradient("reference", ctc_loss, logits.double(), *batch, **options)
    assert_accurate(value_and_gradient("cpu", ctc_loss, logits, *batch, **options), expected)
    assert 0 < sum(repeated) < size / 2


def test_only_the_sequences_that_fail_are_swept_again(repeated):
    logits, targets = torch.randn(20, 6, 8) * 10, torch.randint(1, 8, (6, 5))
    logits[3, 1, 2] = math.nan
    loss = ctc_loss(
        logits, targets, [20, 20, 20, 4, 20, 20], [5] * 6, 0, "none", fused_log_softmax=True
    )
    assert repeated == [2]
    assert loss.isfinite().tolist() == [True, False, True, False, True, True]


def test_the_exact_format_agrees_with_the_first_try(repeated):
    """A budget of nothing rules the first try out."""
    logits = torch.randn(3, 3, 40, dtype=torch.float64)
    run = partial(value_and_gradient, "cpu", ctc_loss, logits, [[1], [2], [3]], [3, 2, 1], [1] * 3)
    first = run(reduction="none")
    with lattice.memory_budget(0):
        assert_accurate(run(reduction="none"), first)
    assert repeated == [3]


def test_large_sequences_that_fail_are_not_copied(repeated):
    scores = torch.randn(300, 1, 2000).expand(-1, 5, -1)
    loss = ctc_loss(scores, [[1, 2]] * 5, [300, 1, 300, 1, 300], [2] * 5, reduction="none")
    assert repeated == [1, 1]
    assert loss.isinf().tolist() == [False, True, False, True, False]
