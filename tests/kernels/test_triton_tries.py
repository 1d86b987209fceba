"""The first try on a large shared graph: right where it serves, and given up where it cannot be."""

import math
from functools import partial

import pytest
import torch

from lattice import Graph, Leaky, memory_budget, total_score
from tests.support.backends import (
    assert_accurate,
    emulator_only,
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
        assert [each.programs for each in sweeps] == [8] * 4 + [4] * 4
        assert "ld.global.v4.b32" in sweeps[0].ptx
        return sum(each.instructions for each in sweeps[2:4])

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
