"""The kernels that walk logits, in each tiling, beside float64 torch."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from lattice.losses import ctc_loss, rnnt_loss
from tests.support.backends import emulator_only, running_on, value_and_gradient
from tests.support.sampling import combinations

pytest.importorskip("triton")

VIEWS = ("whole", "shifted", "cut", "strided")
tilings = combinations(classes=(5, 264, 500), dtype=(torch.float32, torch.bfloat16), view=VIEWS)


def stored(logits, view):
    """Return the same values, in memory that allows wide loads only if it is whole."""
    if view == "shifted":
        return F.pad(logits.flatten(), (1, 0))[1:].view(logits.shape)
    if view == "cut":
        return F.pad(logits, (0, 1))[..., :-1]
    return torch.stack([logits, logits], -1)[..., 0] if view == "strided" else logits


def compare(loss, reference, logits, view, upstream):
    """The gradient may differ by its rounding to the logits' type."""
    true_value, true_gradient = value_and_gradient(
        "reference", reference, logits.double().nan_to_num(0, neginf=-math.inf), upstream=upstream
    )
    value, gradient = value_and_gradient(
        "triton", lambda x: loss(stored(x, view)), logits, upstream=upstream
    )
    torch.testing.assert_close(value.double(), true_value, rtol=1e-6, atol=1e-5)
    rounding = torch.finfo(logits.dtype).eps
    torch.testing.assert_close(gradient.double(), true_gradient, rtol=rounding, atol=2e-5)


@pytest.mark.slow
@tilings
def test_ctc_from_logits(classes, dtype, view):
    logits, targets = torch.randn(6, 4, classes) * 3, torch.randint(1, classes, (4, 2))
    targets[0] = torch.tensor([classes - 1, classes - 2])
    logits[1, 0] += 1e4
    logits[2, 0, 0], logits[3:, 1] = -1e4, math.nan
    batch = targets, torch.tensor([6, 3, 1, 5]), torch.tensor([2, 1, 2, 2])
    options = {"reduction": "none", "zero_infinity": True}
    compare(
        lambda x: ctc_loss(x, *batch, **options, fused_log_softmax=True),
        lambda x: F.ctc_loss(x.log_softmax(2), *batch, **options),
        logits.to(dtype),
        view,
        upstream=torch.tensor([1, -0.5, 1, 0]),
    )


@pytest.mark.slow
@tilings
def test_rnnt(classes, dtype, view):
    """With more positions than frames, each frame fills several steps that the skew leaves."""
    logits, targets = torch.randn(2, 2, 6, classes) * 3, torch.randint(classes - 1, (2, 5))
    logits[0, 1, 2, 1], logits[1, 1:], logits[1, :, 4:] = 40, math.nan, math.nan
    batch = {"logit_lengths": [2, 1], "target_lengths": [5, 3], "reduction": "none"}
    loss = partial(rnnt_loss, targets=targets, **batch)
    compare(loss, loss, logits.to(dtype), view, upstream=torch.tensor([1, -0.5]))


@emulator_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_aligned_logits_are_read_and_written_128_bits_at_a_time(dtype):
    from tests.support.emulator.device import recording

    with running_on("triton") as device, recording() as done:
        logits = torch.zeros(1, 2, 2, 1024, dtype=dtype, device=device, requires_grad=True)
        rnnt_loss(logits, [[1]], [2], [1]).backward()
    ptx = {each.name: each.ptx for each in done.launches}
    assert "ld.global.v4.b32" in ptx["pick_nodes"]
    assert "ld.global.v4.b32" in ptx["unpick_nodes"]
    assert "st.global.v4.b32" in ptx["unpick_nodes"]
