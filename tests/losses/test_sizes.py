"""Absurd sizes: work in proportion to the job, or a refusal that names the size."""

import math
import subprocess
import sys

import pytest
import torch

import lattice
from lattice import Graph, InputError
from lattice.losses import multi_blank_rnnt_loss, rnnt_loss, simple_rnnt_loss, tdt_loss
from lattice.losses.transducer import grid
from tests.support.backends import value_and_gradient

TALL = (
    [[1, 2, 3, 1, 1], [3, 2, 0, 0, 0], [0] * 5, [1] * 5, [1] * 5],
    [2, 2, 1, 1, 0],
    [5, 2, 0, 4, 1],
)


@pytest.fixture
def by_frame(monkeypatch):
    """Compute something with states as positions, and again with states as frames."""

    def both(compute):
        expected, kinds, query = compute(), [], grid.Grid.query
        monkeypatch.setattr(grid, "_FEWEST_BY_FRAME", 0)
        monkeypatch.setattr(
            grid.Grid, "query", lambda own, *rest: kinds.append(own.by_frame) or query(own, *rest)
        )
        torch.testing.assert_close(compute(), expected)
        assert kinds
        assert all(kinds)

    return both


@pytest.mark.parametrize(
    "options",
    [{}, {"delay_penalty": 0.3, "fastemit": 0.2}, {"clamp": 0.1}, {"fused_log_softmax": False}],
    ids=str,
)
def test_frames_as_states_change_no_rnnt_loss(backend, by_frame, options):
    logits = torch.randn(5, 2, 6, 4).double()
    logits[1, :, 3:] = logits[2, 1:] = math.nan  # Padding.
    options = {"blank": 0, "reduction": "none", **options}
    by_frame(lambda: value_and_gradient(backend, rnnt_loss, logits, *TALL, **options))


@pytest.mark.parametrize("name", ["simple", "joint", "pruned"])
def test_frames_as_states_change_no_other_transducer(by_frame, name):
    inputs = [torch.randn(5, length, 4).double().requires_grad_() for length in (2, 6)]
    options = {"blank": 0, "reduction": "none", "delay_penalty": 0.2, "zero_infinity": True}

    def compute():
        loss, ranges = simple_rnnt_loss(*inputs, *TALL, window=2, **options)
        if name == "joint":
            loss = lattice.losses.joint_rnnt_loss(*inputs, torch.mul, *TALL, tile_size=4, **options)
        if name == "pruned":
            logits = torch.mul(*lattice.losses.gather_ranges(*inputs, ranges))
            loss = lattice.losses.pruned_rnnt_loss(logits, TALL[0], ranges, *TALL[1:], **options)
        return loss, ranges, torch.autograd.grad(loss.sum(), inputs)

    by_frame(compute)


CAPPED = """
import math, resource, torch, lattice
from lattice.losses import rnnt_loss, tdt_loss

def rnnt(count):
    logits = torch.zeros(1, 10, count + 1, 10, requires_grad=True)
    loss = rnnt_loss(logits, torch.zeros(1, count).long(), [10], [count])
    loss.backward()
    return loss.item()

rnnt(300)
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**27,) * 2)
paths = math.comb(9 + 6000, 9)
assert math.isclose(rnnt(6000), 6010 * math.log(10) - math.log(paths), rel_tol=1e-6)
for absurd in (
    lambda: lattice.Graph.from_arcs([(0, 2_000_000_000, 0)], final=0),
    lambda: lattice.Graph.from_arcs([], final=[2_000_000_000]),
    lambda: tdt_loss(torch.zeros(1, 5, 2, 5), [[0]], [5], [1], [1, 100_000]),
):
    try:
        absurd()
    except lattice.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory as Linux does")
def test_absurd_sizes_under_a_cap_on_memory():
    program = "import torch; torch.set_num_threads(1)" + CAPPED
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    sizes = ["2,000,000,001 states", "2,000,000,001 states", "100,000 frames"]
    assert all(size in line for size, line in zip(sizes, lines, strict=True))


@pytest.mark.parametrize("loss", [tdt_loss, multi_blank_rnnt_loss])
def test_a_limit_can_be_changed_for_a_while(loss):
    def run():
        return loss(torch.zeros(1, 5, 2, 6), [[0]], [5], [1], [1, 4])

    expected = run()
    with lattice.size_limits(duration=3):
        with pytest.raises(InputError, match=r"is 4 frames, but the limit is 3.*duration=\.\.\."):
            run()
        with lattice.size_limits(duration=math.inf):
            assert run() == expected
        assert Graph.from_arcs([(0, 9, 0)], final=0).num_states == 10
    assert run() == expected
    with pytest.raises(InputError, match="arcs is -1"), lattice.size_limits(arcs=-1):
        pass
