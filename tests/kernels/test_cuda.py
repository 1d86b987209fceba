"""What only a GPU can show."""

import pytest
import torch

from lattice import GraphBatch, losses
from lattice.compat.torchcrf import CRF
from lattice.losses import LFMMILoss, ctc_loss, rnnt_loss
from tests.support.backends import HAS_GPU
from tests.support.random_graphs import random_batch

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
every_loss = pytest.mark.parametrize("name", ["ctc", "rnnt", "lfmmi", "pruned", "tdt", "crf"])


def problem(name, device="cuda", wrap=lambda loss: loss):
    """Return scores, and a function of them that gives the losses and their gradient."""
    lengths = torch.randint(150, 201, (16,), device=device)
    batch = torch.randint(1, 30, (16, 50), device=device), lengths, lengths // 4
    options = {"reduction": "none", "validate": False}
    den = random_batch("shared", 1, 2000, 30, by_state=False, degree=8)[0]
    nums = GraphBatch(random_batch("sparse", 16, 200, 30, by_state=True)[:4] * 4)
    crf, tags = CRF(30, True).to(device), torch.randint(30, (16, 200), device=device)
    lfmmi = LFMMILoss(den, **options)

    def pruned(x):
        am, lm = x.split([200, 51], 1)
        simple, ranges = losses.simple_rnnt_loss(
            am, lm, *batch, 0, window=5, widen=False, **options
        )
        logits = torch.add(*losses.gather_ranges(am, lm, ranges, validate=False))
        return simple + losses.pruned_rnnt_loss(logits, batch[0], ranges, *batch[1:], 0, **options)

    shape, loss = {
        "pruned": ((16, 251, 30), pruned),
        "tdt": ((16, 200, 51, 33), lambda x: losses.tdt_loss(x, *batch, [0, 1, 2], 0, **options)),
        "crf": ((16, 200, 30), lambda x: crf(x, tags, tags > 5, **options)),
        "ctc": ((200, 16, 30), lambda x: ctc_loss(x, *batch, **options)),
        "rnnt": ((16, 200, 51, 30), lambda x: rnnt_loss(x, *batch, blank=0, **options)),
        "lfmmi": ((16, 200, 30), lambda x: lfmmi(x, lengths, nums)),
    }[name]
    loss = wrap(loss)

    def step(scores):
        leaf = scores.detach().requires_grad_()
        values = loss(leaf)
        return values.detach(), torch.autograd.grad(values.sum(), leaf)[0]

    return torch.randn(shape, device=device), step


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@every_loss
def test_triton_repeats_bit_for_bit_without_waiting(name):
    scores, step = problem(name)
    expected = step(scores)
    torch.cuda.set_sync_debug_mode("error")
    try:
        repeats = [step(scores) for _ in range(10)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(repeats, [expected] * 10)


@every_loss
def test_triton_is_captured_in_a_cuda_graph(name):
    scores, step = problem(name)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(scores)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = step(scores)
    scores.normal_()
    graph.replay()
    assert_same(captured, step(scores))


@every_loss
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile_with_and_without_cuda_graphs(name, mode, device="cuda"):
    def with_a_layer(loss):
        return lambda x: loss(x.tanh() * 2)

    def compiled(loss):
        return torch.compile(with_a_layer(loss), mode=mode, fullgraph=True)

    torch.compiler.reset()
    steps = []
    for wrap in with_a_layer, compiled:
        torch.manual_seed(0)
        scores, step = problem(name, device, wrap)
        steps.append(step)
    for _ in range(4):  # CUDA graphs warm up, are recorded, and are then replayed.
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(
            steps[1](scores.normal_()), steps[0](scores), rtol=1e-4, atol=1e-4
        )


@every_loss
def test_triton_uses_the_tensors_device_and_the_current_stream(name):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    scores, step = problem(name, device)
    expected, late = step(scores), torch.zeros_like(scores)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(10**8)  # A launch on any other stream would overtake the copy.
        late.copy_(scores)
        with torch.cuda.device(0):
            found = step(late)
    torch.cuda.synchronize(device)
    assert_same(found, expected)


def test_triton_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 11 * 2**30:
        pytest.skip("needs 11 GiB of free GPU memory")
    logits = torch.randn(33, 256, 64, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    batch = torch.randint(4095, (33, 63)), torch.full((33,), 256), torch.full((33,), 63)
    values = rnnt_loss(logits, *batch, reduction="none")
    (gradient,) = torch.autograd.grad(values.sum(), logits)
    for piece in slice(0, 1), slice(32, 33):
        part = logits[piece].detach().clone().requires_grad_()
        loss = rnnt_loss(part, *(each[piece] for each in batch), reduction="none")
        assert_same((values[piece], gradient[piece]), (loss, torch.autograd.grad(loss, part)[0]))
