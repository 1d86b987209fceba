"""The first try on a large shared graph: right where it serves, and given up where it cannot be."""

import math
from functools import partial

import pytest
import torch

from lattice import Graph, Leaky, memory_budget, total_score
from lattice.graphs import topologies
from lattice.losses import ctc_loss
from tests.support.backends import (
    assert_accurate,
    emulator_only,
    on,
    running_on,
    value_and_gradient,
)
from tests.support.random_graphs import random_batch
from tests.support.sampling import combinations

pytest.importorskip("triton")

CLASSES, LENGTHS = 7, [5, 0, 1, 4]
HARDSHIPS = ("none", "masks", "sharp scores", "tiny weights", "far ends", "no path", "checkpoints")


def denominator(by_state, states=530):
    graph = random_batch("shared", 1, states, CLASSES, by_state=by_state, degree=4)[0]
    return graph.replace(start=torch.randn(states), final=torch.randn(states))


def compare(scores, graph, lengths, leak):
    run = partial(value_and_gradient, semiring=Leaky(leak), upstream=torch.randn(len(scores)))
    expected = run("reference", total_score, scores.double(), graph, lengths)
    assert_accurate(run("triton", total_score, scores, graph, lengths), expected)


@pytest.mark.slow
@combinations(by_state=(True, False), leak=(0.0, 1e-5), hardship=HARDSHIPS)
def test_a_large_shared_graph(by_state, leak, hardship):
    graph, scores = denominator(by_state), torch.randn(4, 5, CLASSES)
    if hardship == "masks":
        scores[0, :, 0], scores[3, 2, 1:] = -math.inf, -1e30
    elif hardship == "sharp scores":
        scores *= torch.tensor([50, 1, 1, 300])[:, None, None]
    elif hardship == "tiny weights":
        graph = graph.replace(weight=graph.weight - 200 * (graph.src % 3 > 0))
    elif hardship == "far ends":
        graph = graph.replace(start=graph.start * 60 + 5000, final=graph.final - 9000)
    elif hardship == "no path":
        scores[0, 3] = -math.inf
    with memory_budget(0 if hardship == "checkpoints" else math.inf):
        compare(scores, graph, LENGTHS, leak)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [2, 4, 6, 8, 12])
def test_paths_that_fall_far_behind_and_then_win(steps):
    """Two parts of the graph never meet. One is e^100 worse at early steps, and better at late."""
    half = random_batch("shared", 1, 300, 1, by_state=True, degree=4)[0]
    graph = Graph(
        src=torch.cat([half.src, half.src + 300]),
        dst=torch.cat([half.dst, half.dst + 300]),
        label=torch.cat([half.label, half.label + 1]),
        weight=half.weight.repeat(2),
        start=torch.zeros(600),
        final=torch.zeros(600),
    )
    scores = torch.randn(2, steps, 2)
    scores[:, : steps // 2, 0] -= torch.tensor([[100], [190]])
    scores[:, steps // 2 :, 1] -= torch.tensor([[100], [190]])
    compare(scores, graph, None, 0.0)


@pytest.mark.slow
def test_nan_reaches_only_the_sequence_that_reads_it():
    graph, scores = denominator(by_state=False), torch.randn(3, 4, CLASSES + 1)
    expected = value_and_gradient("reference", total_score, scores.double(), graph)
    scores[0, 2, 3], scores[1, :, CLASSES] = math.nan, math.nan
    total, gradient = value_and_gradient("triton", total_score, scores, graph)
    assert total[0].isnan()
    assert gradient[0].isnan().all()
    assert_accurate((total[1:], gradient[1:]), [each[1:] for each in expected])


@emulator_only
@pytest.mark.parametrize("by_state", [True, False])
def test_only_a_sequence_out_of_range_is_swept_again(by_state):
    from tests.support.emulator.device import recording

    def second_try(scores):
        with running_on("triton") as device, recording() as done:
            total_score(scores.to(device).requires_grad_(), graph, semiring=Leaky(1e-5))
        sweeps = [each for each in done.launches if each.name == "tiled_sweep"]
        assert [each.programs for each in sweeps] == [2 * len(scores)] * 4
        assert "ld.global.v4.b32" in sweeps[0].ptx
        return sum(each.instructions for each in sweeps[2:])

    graph, scores = denominator(by_state), torch.randn(4, 6, CLASSES) * 10
    idle, everything = second_try(scores), second_try(scores - 1000)
    scores[2, 3, 1] = -1000
    assert idle < everything / 50
    assert second_try(scores) - idle == pytest.approx((everything - idle) / 4, rel=0.05)


@pytest.mark.slow
def test_a_try_that_fails_between_checkpoints():
    graph, scores = denominator(by_state=True), torch.randn(1, 7, CLASSES)
    scores[0, 2, 3] = -1e4
    with memory_budget(1):
        compare(scores, graph, None, 1e-3)


HUGE = [-1e7, -1e9, -1e30, torch.finfo(torch.float32).min]


def compare_masked(function, scores, is_masked, mask, *arguments, **options):
    """Once a mask is far below all else, its size changes no posterior."""
    mild = scores.double().masked_fill(is_masked, -1000)
    total, gradient = value_and_gradient("reference", function, mild, *arguments, **options)
    masked = scores.masked_fill(is_masked, mask)
    found = value_and_gradient("triton", function, masked, *arguments, **options)
    mask, uses = masked.min().double(), (gradient * is_masked).flatten(1).sum(1).round()
    assert uses.any()
    expected = (total + uses * (mask + 1000)).to(scores.dtype).double()
    assert_accurate((found[0], found[1].double()), (expected, gradient))
    with torch.no_grad():
        assert torch.equal(on("triton", function)(masked, *arguments, **options), found[0])


@pytest.mark.slow
@combinations(
    mask=HUGE,
    layout=("ctc", "neighbours", "sparse"),
    dtype=(torch.float32, torch.float64),
    budget=(math.inf, 0),
)
def test_masks_that_no_path_avoids(mask, layout, dtype, budget):
    scores, is_masked = torch.randn(3, 9, 4, dtype=dtype), torch.zeros(3, 9, 4, dtype=torch.bool)
    is_masked[0, 3] = is_masked[1, :, 2] = True
    if layout == "ctc":
        graphs = list(topologies.ctc().expand([[1, 2, 3], [1, 2, 3], [3]]))
    else:
        graphs = random_batch(layout, 3, 9, 4, by_state=False)
        graphs = [each.replace(final=torch.zeros(each.num_states)) for each in graphs]
    # Checkpoints are float64 logs, on every back end.
    with memory_budget(budget if mask >= -1e9 and dtype == torch.float32 else math.inf):
        compare_masked(total_score, scores, is_masked, mask, graphs, [9, 8, 9])


@pytest.mark.slow
@pytest.mark.parametrize("mask", HUGE)
@pytest.mark.parametrize("fused", [False, True])
def test_a_masked_target_keeps_the_posteriors_of_ctc(mask, fused):
    def loss(scores, mask):
        scores = scores + torch.zeros(4).index_fill(0, torch.tensor(2), mask).to(scores.device)
        return ctc_loss(scores, [[1, 2, 3], [1, 3, 1]], [8, 7], [3, 3], fused_log_softmax=fused)

    scores = torch.randn(8, 2, 4).index_fill(2, torch.tensor(2), 0)
    value, gradient = value_and_gradient("triton", loss, scores, mask)
    mild, expected = value_and_gradient("reference", loss, scores.double(), -1000)
    assert value.item() == pytest.approx(mild.item() - (mask + 1000) / 6, rel=1e-6)
    torch.testing.assert_close(gradient, expected.float(), rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["neighbours", "sparse", "shared"])
def test_huge_scores_that_cancel(layout):
    graphs = (
        [denominator(True)] * 2
        if layout == "shared"
        else random_batch(layout, 2, 9, CLASSES, by_state=True)
    )
    scores = torch.randn(2, 6, CLASSES)
    scores[:, 1] = scores[:, 4] = 0
    expected = value_and_gradient("reference", total_score, scores.double(), graphs)
    scores[:, 1], scores[:, 4] = (torch.tensor([[sign], [-sign]]) * 1e9 for sign in (1, -1))
    assert_accurate(value_and_gradient("triton", total_score, scores, graphs), expected)
