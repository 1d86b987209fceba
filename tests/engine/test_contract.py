"""One suite for every back end, layout and semiring."""

import math

import pytest
import torch

from lattice import (
    Graph,
    GraphBatch,
    Leaky,
    Log,
    forward_scores,
    memory_budget,
    posteriors,
    total_score,
)
from tests.support.backends import (
    BACKENDS,
    assert_accurate,
    is_interpreted,
    on,
    running_on,
    value_and_gradient,
)
from tests.support.paths import enumerated_alpha, enumerated_total
from tests.support.random_graphs import LAYOUTS, random_batch
from tests.support.sampling import combinations

STRUCTURES = {"layout": LAYOUTS, "by_state": (True, False), "leak": (0.0, 0.1)}
DTYPES = (torch.float32, torch.float64)
LENGTHS = [2, 0, 3, 1]


def semiring(leak):
    return Leaky(leak) if leak else Log()


def every_backend(**options):
    """Run the sample of `options` on each back end."""
    return lambda test: pytest.mark.parametrize("backend", BACKENDS)(combinations(**options)(test))


def tiny(layout, by_state, dtype=torch.float64):
    graphs = random_batch(layout, 4, 4, 3, by_state=by_state, degree=0.5)
    return torch.randn(4, 3, 3, dtype=dtype), graphs


@pytest.mark.unsampled
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("leak", STRUCTURES["leak"])
@pytest.mark.parametrize("by_state", STRUCTURES["by_state"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.core
def test_totals_and_gradients_match_enumerated_paths(backend, layout, by_state, leak, dtype):
    scores, graphs = tiny(layout, by_state, dtype)
    scores[2, 1, 0] = -math.inf
    upstream = torch.randn(4)
    wide = scores.double().detach().requires_grad_()
    rows = zip(wide, LENGTHS, graphs, strict=True)
    expected = torch.stack([enumerated_total(x[:n], graph, leak) for x, n, graph in rows])
    (gradient,) = torch.autograd.grad(expected, wide, upstream.double())
    assert expected.isfinite().sum() >= 2

    options = {"semiring": semiring(leak), "upstream": upstream}
    found = value_and_gradient(backend, total_score, scores, graphs, LENGTHS, **options)
    assert_accurate(found, (expected.detach(), gradient))


@every_backend(**STRUCTURES, dtype=DTYPES)
def test_forward_scores_match_enumerated_paths(backend, layout, by_state, leak, dtype):
    scores, graphs = tiny(layout, by_state, dtype)
    expected = torch.full((4, 4, 4), -math.inf, dtype=dtype)
    for at, graph in enumerate(graphs):
        for step in range(LENGTHS[at] + 1):
            expected[at, step, : graph.num_states] = enumerated_alpha(
                scores[at, :step], graph, leak
            )
    found = on(backend, forward_scores)(scores, graphs, LENGTHS, semiring=semiring(leak))
    torch.testing.assert_close(found, expected)


@every_backend(**STRUCTURES)
def test_gradcheck(backend, layout, by_state, leak):
    scores, graphs = tiny(layout, by_state)
    batch = GraphBatch(graphs)

    def totals(x):
        return on(backend, total_score)(x, batch, LENGTHS, semiring=semiring(leak)).clamp(min=-1e3)

    with running_on(backend):
        assert torch.autograd.gradcheck(
            totals, scores.requires_grad_(), fast_mode=is_interpreted(backend)
        )


@every_backend(**STRUCTURES, dtype=DTYPES)
def test_the_queries_agree(backend, layout, by_state, leak, dtype):
    scores, graphs = tiny(layout, by_state, dtype)
    arguments, options = (scores, graphs, LENGTHS), {"semiring": semiring(leak)}
    total, gradient = value_and_gradient(backend, total_score, *arguments, **options)
    torch.testing.assert_close(on(backend, total_score)(*arguments, **options), total)
    torch.testing.assert_close(on(backend, posteriors)(*arguments, **options), gradient)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@combinations(**STRUCTURES, dtype=DTYPES, classes=(7, 300), spread=(1.0, 30.0))
def test_larger_graphs_match_the_reference(backend, layout, by_state, leak, dtype, classes, spread):
    size, steps, states = (3, 20, 19) if is_interpreted(backend) else (19, 90, 75)
    graphs = random_batch(layout, size, states, classes, by_state=by_state, seed=classes)
    scores = (torch.randn(steps, classes, size) * spread).to(dtype).permute(2, 0, 1)
    scores[0, :, 1] = -1e30
    lengths = torch.randint(steps // 2, steps + 1, (size,))
    arguments, options = (graphs, lengths), {"semiring": semiring(leak)}
    expected = value_and_gradient("reference", total_score, scores.double(), *arguments, **options)
    found = value_and_gradient(backend, total_score, scores, *arguments, **options)
    in_range = ~(expected[0].abs() > 1e6) | expected[0].isinf()
    assert (expected[0].abs() < 1e6).any()
    assert_accurate([x[in_range] for x in found], [x[in_range] for x in expected], scale=spread)
    torch.testing.assert_close(found[0].double(), expected[0], rtol=1e-6, atol=1e-5)
    assert ((found[1] >= 0) & (found[1] <= 1)).all()


@every_backend(**STRUCTURES, dtype=DTYPES, poison=(math.nan, math.inf))
def test_padding_is_not_read_and_bad_scores_spoil_one_sequence(
    backend, layout, by_state, leak, dtype, poison
):
    scores, graphs = tiny(layout, by_state, dtype)
    arguments, options = (graphs, [2, 0, 3, 3]), {"semiring": semiring(leak)}
    total, gradient = value_and_gradient(backend, total_score, scores, *arguments, **options)
    assert total[2].isfinite()
    scores[0, 2:] = scores[1] = poison
    scores[2, 1, gradient[2, 1].argmax()] = poison
    spoiled, found = value_and_gradient(backend, total_score, scores, *arguments, **options)
    assert spoiled[2].isnan()
    assert found[2][gradient[2] > 0].isnan().all()
    assert torch.equal(spoiled[[0, 1, 3]], total[[0, 1, 3]])
    assert torch.equal(found[[0, 1, 3]], gradient[[0, 1, 3]])
    assert not found[0, 2:].any()
    assert not found[1].any()


@every_backend(**STRUCTURES, dtype=DTYPES)
def test_no_path_gives_minus_infinity_and_no_gradient(backend, layout, by_state, leak, dtype):
    scores, graphs = tiny(layout, by_state, dtype)
    scores[2, 1] = -math.inf
    total, gradient = value_and_gradient(
        backend, total_score, scores, graphs, semiring=semiring(leak)
    )
    assert total[2] == -math.inf
    assert not gradient[2].any()
    assert total[0].isfinite()
    assert gradient.isfinite().all()


@every_backend(**STRUCTURES, dtype=DTYPES, classes=(3, 60))
def test_checkpoints_change_nothing(backend, layout, by_state, leak, dtype, classes):
    steps, states = (7, 4) if is_interpreted(backend) else (70, 40)
    graphs = random_batch(layout, 6, states, classes, by_state=by_state)
    scores = torch.randn(6, steps, classes, dtype=dtype) * 3
    scores[4, 1], scores[5, 1] = -math.inf, math.nan
    arguments = graphs, [steps, 0, steps // 2, math.isqrt(steps) + 1, steps, steps - 1]
    options = {"semiring": semiring(leak)}
    expected = value_and_gradient("reference", total_score, scores.double(), *arguments, **options)
    with memory_budget(0):
        found = value_and_gradient(backend, total_score, scores, *arguments, **options)
    assert_accurate([x[:5] for x in found], [x[:5] for x in expected])
    assert found[0][5].isnan()
    assert found[1][5, :-1].isnan().any(1).all()
    assert not found[1][5, -1].any()


@every_backend(**STRUCTURES)
def test_garbage_without_validation_is_clipped_or_impossible(backend, layout, by_state, leak):
    scores, graphs = tiny(layout, by_state, torch.float32)
    options = {"semiring": semiring(leak)}
    masked = scores.clone()
    masked[:, :, 2] = -math.inf
    total, gradient = value_and_gradient(
        "reference", total_score, masked, graphs, [3, 0, 3, 1], **options
    )
    garbage = scores[:, :, :2].clone(), graphs, [2**40, -5, 4, 1]
    found = value_and_gradient(backend, total_score, *garbage, validate=False, **options)
    assert_accurate(found, (total, gradient[:, :, :2]))


@pytest.mark.parametrize("leak", [0.0, 0.1])
@pytest.mark.parametrize(("size", "steps"), [(0, 3), (2, 0), (0, 0)])
def test_empty_batches_and_no_steps(backend, size, steps, leak):
    graph = Graph.from_arcs([(0, 1, 0)], final={0: -2.0})
    scores, options = torch.zeros(size, steps, 2), {"semiring": semiring(leak)}
    for graphs in graph, [graph.replace() for _ in range(size)]:
        total, gradient = value_and_gradient(backend, total_score, scores, graphs, **options)
        torch.testing.assert_close(total, torch.full((size,), -2 + math.log1p(leak / 2)))
        assert gradient.shape == scores.shape
        assert on(backend, forward_scores)(scores, graphs, **options).shape[:2] == (size, steps + 1)


@pytest.mark.parametrize("leak", [0.0, 0.1])
def test_graphs_without_arcs_or_states(backend, leak):
    lone, void = Graph.from_arcs([], final=0), Graph.from_arcs([], start=[], final=[])
    scores, options = torch.zeros(3, 2, 2), {"semiring": semiring(leak)}
    total, gradient = value_and_gradient(
        backend, total_score, scores, [lone, lone, void], [0, 2, 0], **options
    )
    torch.testing.assert_close(total, torch.tensor([math.log1p(leak), -math.inf, -math.inf]))
    assert not gradient.any()
    assert (on(backend, total_score)(scores, void, **options) == -math.inf).all()
    assert on(backend, forward_scores)(scores, void, **options).shape == (3, 3, 0)


def test_offsets_past_32_bits(backend):
    """The storage is never touched beyond the view, so it takes no real memory."""
    graphs = random_batch("neighbours", 2, 4, 3, by_state=True)
    small = torch.randn(2, 3, 3)
    with running_on(backend) as device:
        view = (
            torch.empty(2**31 + 64, device=device).as_strided((2, 3, 3), (2**31, 3, 1)).copy_(small)
        )
        found = posteriors(view, graphs).cpu()
    assert torch.equal(found, on(backend, posteriors)(small, graphs))
