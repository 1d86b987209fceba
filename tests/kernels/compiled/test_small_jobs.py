"""The kernels around a sweep give what plain torch gives, also past one tile and for garbage."""

import math

import pytest
import torch

from lattice.engine import jobs
from lattice.engine.backends import kernels
from lattice.engine.call import backend_for
from lattice.graphs import topologies
from lattice.graphs.transducer import BLANK_OR_LABEL, grid_period
from lattice.kernels.interface.jobs import Reduction, Transcripts
from lattice.losses import simple_rnnt_loss
from lattice.losses.transducer.grid import Grid
from tests.losses import test_pruned_rnnt as pruned
from tests.support.backends import HAS_GPU, IS_EMULATED, assert_accurate, running_on

compiled_only = pytest.mark.skipif(not (HAS_GPU or IS_EMULATED), reason="needs compiled kernels")


def assert_same(function, *tensors, **tolerances):
    """Compare each back end with the reference. Their inputs have gaps between the elements."""
    with running_on("reference"):
        expected, tolerances = list(function(*tensors)), {"rtol": 0, "atol": 0, **tolerances}
    for backend in ["cpu"] + ["triton"] * (HAS_GPU or IS_EMULATED):
        with running_on(backend) as device:
            spaced = [torch.stack([each, each], -1).to(device)[..., 0] for each in tensors]
            found = [each.cpu() for each in function(*spaced)]
        torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)


def expanded(period, units, counts, width):
    num_states, start, final, band = (
        kernels(backend_for(counts)).expand(period, units, counts, width, -0.25, True).tensors
    )
    parts = start, final, band.label, band.weight
    return num_states, *(each.expand(len(counts), *each.shape[1:]) for each in parts)


def transcripts(size, frames, width):
    """The first sequences are garbage."""
    lengths, counts = torch.randint(frames + 1, (size,)), torch.randint(width + 1, (size,))
    targets = torch.randint(1, 4, (size, width))
    lengths[:2] = counts[:2] = torch.tensor([-5, 2**40])
    targets[:2] = torch.tensor([[-100], [2**40]])
    return lengths, targets, counts


@pytest.mark.parametrize("width", [0, 1, 150])
@pytest.mark.parametrize("topology", [topologies.ctc(5), topologies.hmm(3), topologies.chain()])
def test_periodic_bands(topology, width):
    assert_same(lambda *x: expanded(topology._period, *x, width), *transcripts(6, 9, width)[1:])


@pytest.mark.parametrize(
    ("grid", "width"),
    [
        (Grid(9, 1), 0),
        (Grid(9, 140), 150),
        (Grid(9, 9, "modified"), 4),
        (Grid(9, 300, by_frame=True), 299),
    ],
)
def test_grids(grid, width):
    def lay_out(*batch):
        nodes = jobs.node_columns(Transcripts(*batch), 7, grid.positions, grid.skew)
        return *nodes, *expanded(grid_period(BLANK_OR_LABEL), None, batch[2], grid.states - 1)

    assert_same(lay_out, *transcripts(5, 9, width))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_padding_and_widening(dtype):
    counts = torch.randint(3, (300,))
    counts[200] = 140
    for targets in torch.randint(99, (int(counts.sum()),)), torch.randint(99, (300, 140)):
        batch = counts.flip(0).int(), targets.to(dtype), counts.int()
        assert_same(lambda *x: jobs.beside(x[0], Transcripts(*x), 140), *batch)


@pytest.mark.parametrize("size", [1, 3, 300])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_reductions(size, reduction, zero_infinity):
    def reduced(totals, per):
        how = Reduction(reduction, zero_infinity, per, torch.float32)
        return kernels(backend_for(totals)).reduce(totals, per.double(), how)

    totals = torch.randn(size, dtype=torch.float64)
    totals[1:2], totals[299:] = -math.inf, math.nan if reduction == "none" else 1
    assert_same(reduced, totals, torch.randint(4, (size,)), rtol=1e-15)


@pytest.mark.parametrize(
    ("grid", "width"),
    [
        (Grid(270, 9), 3),
        (Grid(9, 140, "modified"), 2),
        (Grid(5, 300, by_frame=True), 90),
        (Grid(4, 3), 3),
    ],
)
def test_ranges(grid, width):
    """Sums of these posteriors are exact, so ties are many and must be broken alike."""
    posteriors = torch.randint(4, (5, grid.steps, 2 * grid.states)).double() / 1024
    batch = transcripts(5, grid.frames, grid.positions - 1)
    rise = width - 1 if grid.skew else 1
    assert_same(
        lambda x, *y: [jobs.windows(x, grid.places, Transcripts(*y), width, rise)],
        posteriors,
        *batch,
    )


def simple(am, lm, *arguments, **options):
    with running_on("triton") as device:
        found = pruned.simple(am.to(device), lm.to(device), *arguments, validate=False, **options)
    return [each.cpu() for each in found]


@compiled_only
@pytest.mark.parametrize("gap", [280, 320, 800, 1e4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sums_that_underflow_are_exact_without_validation(gap, dtype):
    am, lm = pruned.pair(dtype)
    am[:, 1:, 1] += gap
    lm[:, :3, 2] += gap
    assert_accurate(simple(am, lm), pruned.enumerated(am, lm), scale=gap / 100)


@compiled_only
@pytest.mark.parametrize("mask", [-math.inf, -1e30])
def test_sums_that_mask_each_others_peak_or_all_classes(mask):
    am, lm = pruned.pair()
    am[0, :, 3], lm[0, :, 3], am[0, :, 4], lm[0, :, 4] = 900, mask, mask, 900
    am[1, 1, :2] = lm[1, 0, 2:] = am[2, 1] = -math.inf
    assert_accurate(simple(am, lm), pruned.simple(am.double(), lm.double()))


def test_sums_past_one_tile_with_nan_in_the_padding_and_in_one_sequence():
    for frames, width in (131, 2), (2, 131):
        am, lm = torch.randn(3, frames, 130).double(), torch.randn(3, width + 1, 130).double()
        am[0, -1, 129] = lm[0, -1, 128] = 500
        am[1, 1:] = lm[1, 2:] = lm[2, 0, 129] = math.nan
        batch = torch.randint(1, 4, (3, width)), [frames, 1, 2], [width, 1, 1]

        def step(am, lm, batch=batch):
            inputs = am.detach().requires_grad_(), lm.detach().requires_grad_()
            loss = simple_rnnt_loss(*inputs, *batch, **pruned.EACH, lm_only_scale=0.25)
            return loss, *torch.autograd.grad(loss[:2].sum(), inputs)

        assert_same(step, am, lm, rtol=1e-11, atol=1e-11)


@compiled_only
def test_sums_have_a_second_derivative_unless_they_underflow():
    def curvature(am, lm):
        def loss(am, lm):
            return simple_rnnt_loss(am, lm, *pruned.BATCH, 0, lm_only_scale=0.2, am_only_scale=0.1)

        return torch.autograd.functional.vhp(loss, (am, lm), (lm.sin(), am.cos()))[1]

    am, lm = pruned.pair(torch.float64)
    assert_same(curvature, am, lm, rtol=1e-8, atol=1e-9)
    am[..., 1] = lm[..., 2] = 400
    with running_on("triton") as device, pytest.raises(NotImplementedError, match="300 nats"):
        curvature(am.to(device), lm.to(device))
