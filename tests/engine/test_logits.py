"""Totals from logits, beside float64 torch's log-softmax."""

import math
import pickle
import tracemalloc
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lattice import InputError, Leaky, Log, Tropical, memory_budget, total_score
from lattice.graphs import topologies
from lattice.losses import TopologyLoss, ctc_loss
from tests.support.backends import assert_accurate, value_and_gradient
from tests.support.random_graphs import random_batch

fused_total = partial(total_score, fused_log_softmax=True)


def in_two_steps(logits, *arguments, **options):
    return total_score(logits.log_softmax(2), *arguments, **options)


@pytest.mark.parametrize("layout", ["band", "sparse", "shared"])
@pytest.mark.parametrize("semiring", [Log(), Leaky(0.1)], ids=repr)
@pytest.mark.parametrize(("classes", "budget"), [(5, math.inf), (37, math.inf), (37, 0)])
def test_any_graph(layout, semiring, classes, budget):
    graphs, lengths = random_batch(layout, 4, 12, 5, by_state=True), torch.tensor([9, 0, 14, 6])
    logits, upstream = torch.randn(4, 14, classes) * 3, torch.randn(4)
    logits[0, 2] += 1e5
    run = partial(value_and_gradient, semiring=semiring, upstream=upstream)
    expected = run("reference", in_two_steps, logits.double(), graphs, lengths)
    logits[torch.arange(14) >= lengths[:, None]] = math.nan
    with memory_budget(budget):
        found = run("cpu", fused_total, logits, graphs, lengths)
        assert_accurate(found, expected)
        alone = fused_total(logits, graphs, lengths, semiring=semiring)
    assert_accurate((alone, found[1]), expected)


@pytest.mark.slow
def test_learned_weights_and_their_second_derivatives():
    graph = random_batch("shared band", 1, 4, 3, by_state=False)[0]
    logits = torch.randn(2, 4, 6, dtype=torch.float64, requires_grad=True)
    weight = graph.weight.clone().requires_grad_()

    def totals(logits, weight):
        return fused_total(logits, graph.replace(weight=weight), [4, 3])

    assert totals(logits, weight).isfinite().all()
    assert torch.autograd.gradcheck(totals, (logits, weight))
    assert torch.autograd.gradgradcheck(totals, (logits, weight))


def large_problem(classes, width, order, dtype=torch.float32):
    """Return logits whose gradient is written over their posteriors, a batch and an upstream."""
    steps, size = 310, 6
    if order == "time first":
        logits = torch.randn(steps, size, classes).to(dtype)
    elif order == "batch first":
        logits = torch.randn(size, steps, classes).to(dtype).transpose(0, 1)
    else:
        logits = torch.randn(steps, classes, size + 1).to(dtype).transpose(1, 2)[:, 1:]
    targets = torch.randint(1, classes, (size, width))
    batch = targets, [steps, 200, 3, steps, 0, 290], [width, 9, 5, width, 0, width]
    return logits, batch, torch.tensor([0.5, -2, 1, 0, 1, 3])


@pytest.mark.parametrize("order", ["time first", "batch first", "strided"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("classes", "width"), [(500, 100), (201, 95), (150, 140)])
def test_a_large_gradient(order, dtype, classes, width):
    logits, batch, upstream = large_problem(classes, width, order, dtype)
    run = partial(
        value_and_gradient, "cpu", upstream=upstream, reduction="none", zero_infinity=True
    )
    wide = logits.double()
    expected = run(lambda x, **options: F.ctc_loss(x.log_softmax(2), *batch, **options), wide)
    value, gradient = run(ctc_loss, logits, *batch, fused_log_softmax=True)
    torch.testing.assert_close(value, expected[0].float(), rtol=1e-6, atol=0)
    rounding = 0.51 * torch.finfo(dtype).eps
    torch.testing.assert_close(gradient.double(), expected[1], rtol=rounding, atol=1e-6)
    assert torch.equal(logits.double(), wide)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_overwriting_threads_and_checkpoints_change_no_gradient(dtype, monkeypatch):
    logits, batch, upstream = large_problem(2000, 60, "time first", dtype)
    logits.requires_grad_()

    def losses():
        return ctc_loss(logits, *batch, reduction="none", fused_log_softmax=True)

    value = losses()
    (kept,) = torch.autograd.grad(value, logits, upstream, retain_graph=True)
    assert torch.equal(torch.autograd.grad(value, logits, upstream)[0], kept)
    with memory_budget(0):
        torch.testing.assert_close(torch.autograd.grad(losses(), logits, upstream)[0], kept)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(torch.autograd.grad(losses(), logits, upstream)[0], kept)


def test_the_backward_pass_takes_no_second_gradient():
    logits, batch, _ = large_problem(2000, 60, "time first")
    ctc_loss(logits.requires_grad_(), *batch, fused_log_softmax=True).backward()
    tracemalloc.start()  # It sees NumPy's memory, of which all large arrays are made.
    try:
        torch.autograd.grad(ctc_loss(logits, *batch, fused_log_softmax=True), logits)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert logits.nbytes <= peak < 1.1 * logits.nbytes


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_logit_that_no_arc_reads_still_spoils_its_frame(backend, poison):
    logits, graphs = torch.randn(2, 3, 20), topologies.ctc().expand([[1], [2]])
    logits[0, 1, 19] = poison
    total, gradient = value_and_gradient(backend, fused_total, logits, graphs)
    assert total.isnan().tolist() == [True, False]
    assert gradient.isnan().any(2).any(1).tolist() == [True, False]


def test_a_topology_loss_from_logits():
    logits, batch = torch.randn(2, 12, 30), ([[1, 2], [3, 0]], [12, 9], [2, 1])
    fused, plain = (
        TopologyLoss(topologies.hmm(3), fused_log_softmax=each) for each in (True, False)
    )
    expected = value_and_gradient(
        "reference", lambda x: plain(x.log_softmax(2), *batch), logits.double()
    )
    assert_accurate(value_and_gradient("cpu", fused, logits, *batch), expected)

    del plain.fused_log_softmax  # A module from an earlier release lacks it.
    old = pickle.loads(pickle.dumps(plain))
    torch.testing.assert_close(old(logits.log_softmax(2), *batch), expected[0].float())
    old.fused_log_softmax = True
    torch.testing.assert_close(old(logits, *batch), expected[0].float())


def test_a_best_path_is_refused():
    with pytest.raises(InputError, match=r"fused_log_softmax serves Log and Leaky.*Tropical"):
        fused_total(torch.zeros(1, 2, 3), topologies.ctc().expand([[1]]), semiring=Tropical())
