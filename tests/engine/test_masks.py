"""Huge finite masks that no path avoids."""

import math

import pytest
import torch

from lattice import memory_budget, total_score
from lattice.graphs import topologies
from lattice.losses import ctc_loss
from tests.support.backends import assert_accurate, on, running_on, value_and_gradient
from tests.support.random_graphs import random_batch
from tests.support.sampling import combinations

CLASSES = 7
HUGE = [-1e7, -1e9, -1e30, torch.finfo(torch.float32).min]


def compare_masked(backend, function, scores, is_masked, mask, *arguments, **options):
    """Once a mask is far below all else, its size changes no posterior."""
    mild = scores.double().masked_fill(is_masked, -1000)
    total, gradient = value_and_gradient("reference", function, mild, *arguments, **options)
    masked = scores.masked_fill(is_masked, mask)
    found = value_and_gradient(backend, function, masked, *arguments, **options)
    mask, uses = masked.min().double(), (gradient * is_masked).flatten(1).sum(1).round()
    assert uses.any()
    expected = (total + uses * (mask + 1000)).to(scores.dtype).double()
    assert_accurate((found[0], found[1].double()), (expected, gradient))
    with torch.no_grad():
        assert torch.equal(on(backend, function)(masked, *arguments, **options), found[0])


@pytest.mark.slow
@combinations(
    mask=HUGE,
    layout=("ctc", "neighbours", "sparse", "shared"),
    dtype=(torch.float32, torch.float64),
    budget=(math.inf, 0),
)
@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.unsampled
def test_masks_that_no_path_avoids(backend, mask, layout, dtype, budget):
    scores, is_masked = torch.randn(3, 9, 4, dtype=dtype), torch.zeros(3, 9, 4, dtype=torch.bool)
    is_masked[0, 3] = is_masked[1, :, 2] = True
    if layout == "ctc":
        graphs = list(topologies.ctc().expand([[1, 2, 3], [1, 2, 3], [3]]))
    elif layout == "shared":
        graphs, is_masked[2, 5] = random_batch(layout, 1, 400, 4, by_state=False, degree=8)[0], True
    else:
        graphs = random_batch(layout, 3, 9, 4, by_state=False)
        graphs = [each.replace(final=torch.zeros(each.num_states)) for each in graphs]
    # Checkpoints are float64 logs, on every back end.
    with memory_budget(budget if mask >= -1e9 and dtype == torch.float32 else math.inf):
        compare_masked(backend, total_score, scores, is_masked, mask, graphs, [9, 8, 9])


@pytest.mark.slow
@pytest.mark.parametrize("mask", HUGE)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.unsampled
def test_a_masked_target_keeps_the_posteriors_of_ctc(backend, mask, fused):
    def loss(scores, mask):
        scores = scores + torch.zeros(4).index_fill(0, torch.tensor(2), mask).to(scores.device)
        return ctc_loss(scores, [[1, 2, 3], [1, 3, 1]], [8, 7], [3, 3], fused_log_softmax=fused)

    scores = torch.randn(8, 2, 4).index_fill(2, torch.tensor(2), 0)
    value, gradient = value_and_gradient(backend, loss, scores, mask)
    mild, expected = value_and_gradient("reference", loss, scores.double(), -1000)
    assert value.item() == pytest.approx(mild.item() - (mask + 1000) / 6, rel=1e-6)
    torch.testing.assert_close(gradient, expected.float(), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["neighbours", "sparse", "shared"])
@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.unsampled
def test_huge_scores_that_cancel(backend, layout):
    graphs = (
        random_batch(layout, 1, 530, CLASSES, by_state=True, degree=4)[0]
        if layout == "shared"
        else random_batch(layout, 2, 9, CLASSES, by_state=True)
    )
    scores = torch.randn(2, 6, CLASSES)
    scores[:, 1] = scores[:, 4] = 0
    expected = value_and_gradient("reference", total_score, scores.double(), graphs)
    scores[:, 1], scores[:, 4] = (torch.tensor([[sign], [-sign]]) * 1e9 for sign in (1, -1))
    assert_accurate(value_and_gradient(backend, total_score, scores, graphs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_the_counts_of_arcs_under_a_masked_frame(backend):
    def counts(mask):
        weight = graph.weight.requires_grad_()
        with running_on(backend) as device:
            masked = scores.index_fill(1, torch.tensor(3), mask).to(device)
            return torch.autograd.grad(total_score(masked, graph.replace(weight=weight)), weight)

    graph, scores = (
        random_batch("shared", 1, 6, 4, by_state=False, degree=3)[0],
        torch.randn(1, 8, 4),
    )
    torch.testing.assert_close(counts(-1e30), counts(0), rtol=0, atol=1e-5)
