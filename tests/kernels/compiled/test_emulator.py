"""The emulator computes what torch does, and it and its device catch each kind of fault."""

import re

import pytest
import torch

from lattice import total_score
from tests.support.backends import IS_EMULATED, running_on
from tests.support.random_graphs import random_batch

if not IS_EMULATED:
    pytest.skip("needs Triton with TRITON_INTERPRET=0, and no GPU", allow_module_level=True)

import triton
import triton.language as tl

from tests.support.emulator import native
from tests.support.emulator.device import MixedDevices, recording
from tests.support.emulator.driver import KernelFault, emulator


@pytest.fixture
def device():
    with running_on("triton") as device:
        yield device


@triton.jit
def calculate(x, out, halves, whole):
    at = tl.arange(0, 256)
    value = tl.load(x + at)
    tl.store(out + at, tl.log(tl.abs(value)) + tl.exp(value) / 3)
    tl.store(out + 256 + at, tl.gather(value, 255 - at, 0) - tl.max(value, 0) + tl.sum(value, 0))
    square = tl.reshape(value.to(tl.float32), (16, 16))
    tl.store(halves + at, tl.reshape(tl.trans(square.to(halves.dtype.element_ty)), (256,)))
    number = tl.floor(value * 1000).to(tl.int32)
    tl.store(whole + at, (number >> 3) * number // 7 - tl.min(number, 0))


@pytest.mark.parametrize(
    ("dtype", "half"), [(torch.float32, torch.float16), (torch.float64, torch.bfloat16)]
)
def test_arithmetic_and_changes_of_layout_match_torch(device, dtype, half):
    x = torch.randn(256, dtype=dtype)
    out, halves, whole = (
        torch.empty(size, dtype=kind, device=device)
        for size, kind in ((512, dtype), (256, half), (256, torch.int32))
    )
    calculate[(1,)](x.to(device), out, halves, whole)
    wide, number = x.double(), (x * 1000).floor().int()
    expected = torch.cat(
        [wide.abs().log() + wide.exp() / 3, wide.flip(0) - wide.max() + wide.sum()]
    )
    torch.testing.assert_close(out.cpu(), expected.to(dtype))
    assert torch.equal(halves.cpu(), x.float().to(half).view(16, 16).T.flatten())
    quotient = ((number >> 3) * number).div(7, rounding_mode="trunc")
    assert torch.equal(whole.cpu(), quotient - number.min())


@triton.jit
def extremes(x, out):
    value = tl.load(x + tl.arange(0, 128))
    tl.store(out, tl.max(value, 0))
    tl.store(out + 1, tl.min(value, 0))


def test_minus_zero_is_below_zero_and_nan_is_dropped(device):
    x, out = torch.randn(128) * 0, torch.empty(2, device=device)
    x[::7] = torch.nan
    extremes[(1,)](x.to(device), out)
    assert str(out.tolist()) == "[0.0, -0.0]"


@triton.jit
def faulty(row, out, FAULT: tl.constexpr):
    at = tl.arange(0, 128)
    own = row + tl.program_id(0) * 128
    if FAULT == "race between programs: one writes":
        tl.store(row + at, at + tl.program_id(0))
    elif FAULT == "race between programs: one reads":
        tl.store(own + at, at)
        tl.store(out + tl.program_id(0), tl.load(row + 128 - tl.program_id(0) * 128))
    elif FAULT == "race between threads: one writes global memory that another writes":
        tl.store(own + at // 2, at)
    elif FAULT == "out of bounds: a thread reads global":
        tl.store(out + tl.program_id(0) * 128 + at, tl.load(own + at + 1))
    elif FAULT == "out of bounds: a thread writes global":
        tl.store(own + at - 1, at)
    elif FAULT == "misaligned":
        wide = tl.multiple_of(row + 1, 16) + tl.arange(0, 512)
        tl.store(wide, 1, tl.arange(0, 512) < 128 * tl.program_id(0))
    else:
        if FAULT == "adds to":
            tl.atomic_add(own + at, at, sem="relaxed")
        else:
            tl.store(own + at, at)
        if FAULT == "none":
            tl.debug_barrier()
        tl.store(out + tl.program_id(0) * 128 + at, tl.load(own + (at + 1) % 128))


def run_faulty(device, fault):
    row, out = (torch.zeros(512, dtype=torch.int32, device=device)[:256] for _ in range(2))
    faulty[(2,)](row, out, FAULT=fault)
    return out.tolist()


@pytest.mark.parametrize(
    "fault",
    [
        "race between programs: one writes",
        "race between programs: one reads",
        "race between threads: one writes global memory that another writes",
        "race between threads",
        "adds to",
        "out of bounds: a thread reads global",
        "out of bounds: a thread writes global",
        "misaligned",
    ],
)
def test_a_fault_is_caught_in_either_order_of_programs(device, fault):
    for _ in range(2):
        with pytest.raises(KernelFault, match=fault.removesuffix(": one reads")):
            run_faulty(device, fault)


def test_a_barrier_puts_the_race_right(device):
    assert run_faulty(device, "none") == [*range(1, 128), 0] * 2


@pytest.mark.parametrize("threads", [1, 32])
def test_a_barrier_that_some_threads_skip_is_caught(device, monkeypatch, threads):
    leaving = f"setp.lt.u32 leaves, %tid.x, {threads}; @leaves ret; \\g<0>"
    monkeypatch.setattr(emulator(), "edit", lambda ptx: re.sub(r"bar\.sync.*;", leaving, ptx))
    for _ in range(2):
        with pytest.raises(KernelFault, match="divergent barrier"):
            run_faulty(device, "none")


@triton.jit
def gather(index, out):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.gather(at * 2, tl.load(index + at), 0))


def test_shared_memory_is_checked(device, monkeypatch):
    index = torch.arange(128, dtype=torch.int32).flip(0).to(device)
    out = torch.empty_like(index)
    gather[(1,)](index, out)
    assert torch.equal(out, 2 * index)
    with pytest.raises(KernelFault, match="out of bounds: a thread reads shared"):
        gather[(1,)](index - 1, out)
    monkeypatch.setattr(emulator(), "edit", lambda ptx: re.sub(r"bar\.sync.*;", "", ptx))
    with pytest.raises(KernelFault, match=r"race between threads: .* shared"):
        gather[(1,)](index, out)


@pytest.mark.parametrize("layout", ["neighbours", "sparse"])
def test_the_sweeps_are_caught_without_their_barriers(device, monkeypatch, layout):
    graphs = random_batch(layout, 2, 40, 3, by_state=True)
    monkeypatch.setattr(emulator(), "edit", lambda ptx: re.sub(r"bar\.sync.*;", "", ptx))
    with pytest.raises(KernelFault, match="race between threads"):
        total_score(torch.randn(2, 3, 3, device=device, requires_grad=True), graphs)


def test_an_unknown_instruction_is_refused(device, monkeypatch):
    monkeypatch.setattr(emulator(), "edit", lambda ptx: ptx.replace("ret;", "sin.f32 %r1, %r1;"))
    with pytest.raises(NotImplementedError, match=r"sin\.f32"):
        run_faulty(device, "none")


def test_instructions_count_once_for_each_thread(device, monkeypatch):
    with recording() as done:
        run_faulty(device, "none")
        more = "add.f64 %rd1, %rd1, %rd1; mov.b64 {%r1, %r2}, %rd1; ret;"
        monkeypatch.setattr(emulator(), "edit", lambda ptx: ptx.replace("ret;", more))
        run_faulty(device, "none")
    plain, longer = done.launches
    assert (plain.name, plain.programs, plain.float64_instructions) == ("faulty", 2, 0)
    assert longer.instructions - plain.instructions == 2 * 256
    assert longer.float64_instructions == 256


def test_a_kernel_refuses_a_cpu_tensor(device):
    with pytest.raises(KernelFault, match="is given index on cpu"):
        gather[(1,)](torch.zeros(128).int(), torch.zeros(128, device=device).int())


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, host: x + host,
        lambda x, host: torch.cat([host, x]),
        lambda x, host: x.gather(0, host.long()),
        lambda x, host: host[x.long()],
        lambda x, host: host.sum().add_(x.sum()),
        lambda x, host: x.numpy(),
    ],
)
def test_the_device_refuses_to_mix(device, mix):
    with pytest.raises(MixedDevices):
        mix(torch.zeros(3, device=device), torch.zeros(3))


@pytest.mark.parametrize(
    ("call", "operations", "synchronisations"),
    [
        (lambda x: x.view(1, 3).T.new_empty(9), 0, 0),
        (lambda x: (x * torch.tensor(2.0)).sum(), 2, 0),
        (lambda x: torch.arange(3, device=x.device), 1, 0),
        (lambda x: x.to("cpu", non_blocking=True), 1, 0),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 1, 0),
        (lambda x: torch.ones(3).to(x.device), 1, 1),
        (lambda x: torch.tensor([1, 2], device=x.device), 1, 1),
        (lambda x: x.cpu(), 1, 1),
        (lambda x: x.tolist(), 1, 1),
        (lambda x: x[0].item(), 1, 1),
        (lambda x: x.nonzero(), 1, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: torch.cuda.current_stream(x.device).synchronize(), 0, 1),
    ],
)
def test_the_device_counts(device, call, operations, synchronisations):
    x = torch.zeros(3, device=device)
    with recording() as done:
        call(x)
    assert (len(done.operations), len(done.synchronisations)) == (operations, synchronisations)


def test_the_device_lists_atomic_sums_of_floats(device):
    x, index = (
        torch.zeros(3, device=device, requires_grad=True),
        torch.zeros(2, device=device).long(),
    )
    with recording() as done:
        x.gather(0, index).sum().backward()
        index.scatter_add(0, index, index)
    assert done.atomic_float_sums == ["scatter_add"]


def test_without_a_c_compiler_the_tests_skip(monkeypatch):
    monkeypatch.setattr(native, "COMPILER", None)
    with pytest.raises(pytest.skip.Exception, match="needs a C compiler"), running_on("triton"):
        pass
