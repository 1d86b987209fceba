"""The Triton kernels at every change of block and path, and the checker that watches them."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lattice import InputError, Leaky, Log, Tropical, total_score
from lattice.losses import ctc_loss
from lattice.semirings import Expectation, Semiring
from tests.support.backends import HAS_GPU, assert_accurate, running_on, value_and_gradient
from tests.support.random_graphs import random_batch
from tests.support.sampling import combinations

triton = pytest.importorskip("triton")
tl = triton.language

interpreter_only = pytest.mark.skipif(HAS_GPU, reason="needs Triton's interpreter")
SIZES = (1, 2, 127, 128, 129, 256, 257, 512, 513, 1023, 1024, 1025, 4097)


@combinations(
    states=SIZES, layout=("neighbours", "band", "sparse"), by_state=(True, False), leak=(0.0, 0.1)
)
def test_triton_at_both_sides_of_every_boundary(states, layout, by_state, leak):
    graphs = random_batch(layout, 2, states, 11, by_state=by_state)
    graphs = [
        g.replace(start=torch.randn(g.num_states), final=torch.randn(g.num_states)) for g in graphs
    ]
    scores, options = torch.randn(2, 3, 11), {"lengths": [3, 2], "semiring": Leaky(leak)}
    expected = value_and_gradient("reference", total_score, scores.double(), graphs, **options)
    assert_accurate(value_and_gradient("triton", total_score, scores, graphs, **options), expected)


def test_triton_sums_very_many_small_posteriors():
    graph = random_batch("shared", 1, 3000, 2, by_state=False, degree=4)[0]
    graph = graph.replace(start=torch.zeros(3000), final=torch.zeros(3000))
    scores = torch.randn(1, 1, 2)
    expected = value_and_gradient("reference", total_score, scores.double(), graph)
    assert_accurate(value_and_gradient("triton", total_score, scores, graph), expected, scale=0.01)


@pytest.mark.parametrize("precise", [False, True])
def test_one_triton_format_serves_each_semiring(precise):
    from lattice.kernels.triton.formats import FORMATS, format_for

    for semiring in Log(), Leaky(0.1), Tropical(), Expectation(0.0):
        assert sum(numbers.serves(semiring, precise) for numbers in FORMATS.values()) == 1
    with pytest.raises(InputError, match="no number format"):
        format_for(SimpleNamespace(semiring=Semiring(), precise=precise))


@triton.jit
def rotate(row, out, BARRIER: tl.constexpr):
    at = tl.arange(0, 4)
    tl.store(row + at, at)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + at, tl.load(row + (at + 1) % 4))


@triton.jit
def faulty(row, FAULT: tl.constexpr):
    at = tl.arange(0, 4)
    if FAULT == "race between programs":
        tl.store(row + at, at)
    if FAULT == "outside a tensor":
        tl.load(row + at + 1)
    if FAULT == "twice":
        tl.store(row + at // 2, at)
    if FAULT == "gather index":
        tl.gather(at, at - 1, 0)
    if FAULT == "no `other`":
        tl.load(row + at, at < 2)
    if FAULT == "atomically changes":
        tl.atomic_add(row + at, at)
        tl.load(row + at)


@interpreter_only
def test_the_checker_catches_a_removed_barrier():
    row, out = torch.zeros(4).int(), torch.zeros(4).int()
    with running_on("triton"):
        rotate[(1,)](row, out, BARRIER=True)
        assert out.tolist() == [1, 2, 3, 0]
        with pytest.raises(Exception, match="missing barrier"):
            rotate[(1,)](row, out, BARRIER=False)


@interpreter_only
def test_the_checker_catches_the_sweeps_without_their_barriers(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    for layout in "neighbours", "sparse":
        graphs = random_batch(layout, 2, 4, 3, by_state=True)
        with running_on("triton"), monkeypatch.context() as patch:
            patch.setattr(InterpreterBuilder, "create_barrier", lambda self: None)
            with pytest.raises(Exception, match="missing barrier"):
                total_score(torch.randn(2, 3, 3, requires_grad=True), graphs)


@interpreter_only
@pytest.mark.parametrize(
    "fault",
    [
        "race between programs",
        "outside a tensor",
        "twice",
        "gather index",
        "no `other`",
        "atomically changes",
    ],
)
def test_the_checker_catches(fault):
    with running_on("triton"), pytest.raises(Exception, match=f"KernelFault.*{fault}"):
        faulty[(2,)](torch.zeros(8).int()[:4], FAULT=fault)
    with running_on("triton"), pytest.raises(Exception, match=f"KernelFault.*{fault}"):
        faulty[(2,)](row=torch.zeros(8).int()[:4], FAULT=fault)


@interpreter_only
def test_fresh_buffers_are_poisoned_by_nan():
    with running_on("triton"):
        assert torch.zeros(1).new_empty(100).isnan().all()


class DeviceOperations(TorchDispatchMode):
    """Lists the operations that would launch something, those inside our operators too."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "lattice":
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        if not op.is_view and "empty" not in op.name():
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("size", [2, 64])
def test_a_ctc_call_is_20_device_operations_and_never_synchronises(monkeypatch, size):
    import lattice
    from lattice.kernels.triton import convert, fixed_point, gradient, launch

    arguments = torch.ones(size, size).long(), torch.full((size,), 9), torch.full((size,), 1)
    log_probs, upstream = torch.zeros(9, size, 5, requires_grad=True), torch.ones(())
    for _ in range(2):  # The first call makes the constants.
        with lattice.use_backend("triton"), DeviceOperations() as operations:
            for module in convert, fixed_point, gradient, launch:
                monkeypatch.setattr(
                    module, "launch", lambda *_, **__: operations.names.append("kernel")
                )
            torch.autograd.grad(
                ctc_loss(log_probs, *arguments, validate=False), log_probs, upstream
            )
    assert operations.names.count("kernel") == 3
    assert "aten::_local_scalar_dense" not in operations.names
    assert len(operations.names) <= 20, operations.names
