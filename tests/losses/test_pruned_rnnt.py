"""The simple loss, its ranges, and the pruned loss."""

import math

import numpy as np
import pytest
import torch

from lattice import InputError
from lattice.kernels.reference import sums
from lattice.losses import (
    PrunedRNNTLoss,
    SimpleRNNTLoss,
    gather_ranges,
    pruned_rnnt_loss,
    rnnt_loss,
    simple_rnnt_loss,
)
from tests.support.backends import BACKENDS, IS_EMULATED, assert_accurate, running_on
from tests.support.paths import enumerated_transducer
from tests.support.sampling import FULL, combinations

VARIANTS = ("regular", "modified", "constrained")
BATCH = [[1, 2, 2], [3, 1, 1], [2, -100, -100], [-100] * 3], [4, 2, 3, 2], [3, 3, 1, 0]
EACH = {"blank": 0, "reduction": "none"}


def pair(dtype=torch.float32):
    return torch.randn(4, 4, 5, dtype=dtype), torch.randn(4, 4, 5, dtype=dtype)


def run(function, *inputs):
    """Return the losses, and the gradients of their sum end to end."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    losses = function(*inputs)
    gradients = torch.autograd.grad(losses.sum(), inputs)
    return losses.detach(), torch.cat([each.flatten() for each in gradients])


def simple(am, lm, batch=BATCH, **options):
    return run(lambda *both: simple_rnnt_loss(*both, *batch, **EACH, **options), am, lm)


def enumerated(am, lm, lm_only_scale=0.0, **options):
    def losses(am, lm):
        scores = (am[:, :, None] + lm[:, None]).log_softmax(3)
        if lm_only_scale:
            scores = scores * (1 - lm_only_scale) + lm_only_scale * lm.log_softmax(2)[:, None]
        rows = zip(scores, *BATCH, strict=True)
        return -torch.stack(
            [enumerated_transducer(x[:n], y[:u], 0, **options) for x, y, n, u in rows]
        )

    return run(losses, am.double(), lm.double())


@pytest.mark.parametrize(
    ("backend", "variant"),
    [(b, v) for b in BACKENDS for v in VARIANTS if FULL or b != "triton" or v == "regular"],
)
def test_k2s_results(data, backend, variant):
    golden = {k: torch.from_numpy(v) for k, v in np.load(data / "golden/k2_rnnt.npz").items()}
    targets, *lengths = (golden[k] for k in ("targets", "logit_lengths", "target_lengths"))
    options = {**EACH, "variant": variant}

    def check(case, found, *gradients):
        expected = torch.cat([golden[f"{case}/{variant}/{k}"].flatten() for k in gradients])
        expected = golden[f"{case}/{variant}/loss"], expected
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9, check_device=False)

    with running_on(backend) as device:
        am, lm, logits = (golden[name].to(device) for name in ("am", "lm", "logits"))
        for case, scale in ("simple", 0), ("smoothed", 0.25):
            found = simple(am, lm, (targets, *lengths), variant=variant, lm_only_scale=scale)
            check(case, found, "grad_am", "grad_lm")
        _, ranges = simple_rnnt_loss(am, lm, targets, *lengths, **options, window=3)
        is_real = torch.arange(14) < lengths[0][:, None]
        assert torch.equal(ranges.cpu()[is_real], golden[f"pruned/{variant}/ranges"][is_real])

        def pruned(logits):
            kept = logits.take_along_dim(ranges[..., None], 2)
            return pruned_rnnt_loss(kept, targets, ranges, *lengths, **options)

        check("pruned", run(pruned, logits), "grad")


@combinations(
    variant=VARIANTS,
    lm_only_scale=(0.0, 0.3, 1.0),
    delay_penalty=(0.0, 0.2),
    dtype=(torch.float32, torch.float64),
)
def test_simple_options_match_enumerated_paths(variant, lm_only_scale, delay_penalty, dtype):
    am, lm = pair(dtype)
    options = {"variant": variant, "lm_only_scale": lm_only_scale, "delay_penalty": delay_penalty}
    expected = enumerated(am, lm, **options)
    for at, (_, length, count) in enumerate(zip(*BATCH, strict=True)):
        am[at, length:] = lm[at, count + 1 :] = math.nan
    assert_accurate(simple(am, lm, **options), expected)


@pytest.mark.parametrize("gap", [100, 280, 320, 800, 1e4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_am_and_lm_that_peak_far_apart(gap, dtype, monkeypatch):
    monkeypatch.setattr(sums, "_CHUNK", 20)
    am, lm = pair(dtype)
    am[:, 1:, 1] += gap
    lm[:, :3, 2] += gap
    assert_accurate(simple(am, lm), enumerated(am, lm), scale=max(gap / 100, 1))


@pytest.mark.parametrize("mask", [-math.inf, -1e4, -1e30])
def test_am_and_lm_that_mask_each_others_peak(mask):
    am, lm = pair()
    am[0, :, 3], lm[0, :, 3] = 900, mask
    am[0, :, 4], lm[0, :, 4] = mask, 900
    found = simple(am, lm)
    am[0, :, 3:] = lm[0, :, 3:] = -math.inf
    assert_accurate(found, enumerated(am, lm))


def test_a_second_derivative_is_right_or_raises_where_they_peak_far_apart():
    def loss(am, lm):
        return simple_rnnt_loss(am, lm, *BATCH, 0, lm_only_scale=0.25)

    am, lm = pair(torch.float64)
    am[..., 1] += 280
    lm[..., 2] += 280
    inputs = am.requires_grad_(), lm.requires_grad_()
    assert torch.autograd.gradgradcheck(loss, inputs, eps=1e-5, fast_mode=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.functional.vhp(loss, (am * 2, lm * 2), inputs)


def test_a_node_where_am_and_lm_share_no_class_is_impossible():
    am, lm = pair()
    am[0, 1, :2] = lm[0, 0, 2:] = -math.inf
    logits = (am[:, :, None] + lm[:, None]).double()
    losses, gradient = simple(am, lm)
    torch.testing.assert_close(losses, rnnt_loss(logits, *BATCH, **EACH).float())
    assert gradient.isfinite().all()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_lm_score_spoils_its_own_sequence(poison):
    am, lm = pair()
    good = simple(am, lm)
    lm[0, 1, 4] = poison
    losses, gradient = simple(am, lm, zero_infinity=True)
    assert losses[0].isnan()
    assert torch.equal(losses[1:], good[0][1:])
    assert torch.equal(gradient.view(2, 4, -1)[:, 1:], good[1].view(2, 4, -1)[:, 1:])


def test_a_nearly_solved_sample_keeps_its_loss_and_gradient():
    am, lm = torch.randn(1, 3, 40), torch.randn(1, 2, 40)
    am[0, :, 0], am[0, 1, 1], lm[0, 1, 1] = 15, 32, -40
    batch = [[1]], [3], [1]
    found = simple(am, lm, batch)
    expected = run(
        lambda am, lm: rnnt_loss(am[:, :, None] + lm[:, None], *batch, **EACH),
        am.double(),
        lm.double(),
    )
    assert 0 < found[0] < 1e-3
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-10, check_dtype=False)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_full_window_gives_rnnt_loss(variant):
    logits = torch.randn(4, 4, 4, 5)
    _, ranges = simple_rnnt_loss(*pair(), *BATCH, 0, window=9, variant=variant)
    options = {**EACH, "variant": variant, "fastemit": 0.1, "delay_penalty": 0.2}
    torch.testing.assert_close(
        run(lambda x: pruned_rnnt_loss(x, BATCH[0], ranges, *BATCH[1:], **options), logits),
        run(lambda x: rnnt_loss(x, *BATCH, **options), logits),
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_ranges_always_keep_a_path_and_prune_as_a_mask_does(variant):
    rng, options = np.random.default_rng(0), {**EACH, "variant": variant}
    for _ in range(60):
        frames, width, window = rng.integers([1, 0, 1], [9, 12, 5]).tolist()
        targets = torch.randint(1, 5, (3, width))
        lengths = torch.randint(frames + 1, (3,)), torch.randint(width + 1, (3,))
        am, lm = torch.randn(3, frames, 5) * 8, torch.randn(3, width + 1, 5) * 8
        whole, ranges = simple_rnnt_loss(am, lm, targets, *lengths, **options, window=window)
        assert min(window, width + 1) <= ranges.shape[2] <= width + 1
        kept = sum(gather_ranges(am, lm, ranges))
        pruned = pruned_rnnt_loss(kept, targets, ranges, *lengths, **options)
        assert torch.equal(pruned.isfinite(), whole.isfinite())
        mask = torch.full((3, frames, width + 1), -math.inf).scatter(2, ranges, 0.0)
        masked = am[:, :, None] + lm[:, None] + mask[..., None]
        torch.testing.assert_close(pruned, rnnt_loss(masked, targets, *lengths, **options))


def test_a_window_is_widened_no_more_than_needed():
    am, lm, targets = torch.randn(1, 3, 4), torch.randn(1, 11, 4), [[1] * 10]
    for count, width in (0, 2), (3, 2), (4, 3), (6, 3), (7, 4):
        assert simple_rnnt_loss(am, lm, targets, [3], [count], window=2)[1].shape == (1, 3, width)


@pytest.mark.parametrize(("size", "frames"), [(0, 4), (2, 0)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_whole_step_on_nothing(size, frames, variant):
    am, lm = torch.randn(size, frames, 5).requires_grad_(), torch.randn(size, 4, 5).requires_grad_()
    targets, lengths = torch.ones(size, 3).long(), [0] * size
    first, ranges = SimpleRNNTLoss(window=2, variant=variant)(am, lm, targets, lengths, lengths)
    logits = sum(gather_ranges(am, lm, ranges))
    loss = first + PrunedRNNTLoss(variant=variant)(logits, targets, ranges, lengths, lengths)
    loss.backward()
    assert loss == 0
    assert not lm.grad.any()


def test_a_gathered_row_adds_up_its_gradient_in_float32():
    predicted = torch.zeros(1, 2, 3, dtype=torch.bfloat16, requires_grad=True)
    _, rows = gather_ranges(torch.zeros(1, 1024, 3), predicted, torch.zeros(1, 1024, 1).long())
    rows.sum().backward()
    assert rows.dtype == torch.bfloat16
    assert predicted.grad[0, :, 0].tolist() == [1024, 0]


def test_a_long_sequence_keeps_its_accuracy():
    am, lm = torch.randn(1, 3900, 6) * 3, torch.randn(1, 101, 6) * 3
    batch = torch.randint(1, 6, (1, 100)), [3900], [100]
    losses, gradient = simple(am, lm, batch)
    expected = run(
        lambda am, lm: rnnt_loss(am[:, :, None] + lm[:, None], *batch, **EACH),
        am.double(),
        lm.double(),
    )
    torch.testing.assert_close(losses.double(), expected[0], rtol=1e-6, atol=0)
    torch.testing.assert_close(gradient.double(), expected[1], rtol=1e-6, atol=2e-5)


def step(am, lm, targets, *lengths):
    first, ranges = simple_rnnt_loss(am, lm, targets, *lengths, **EACH, window=2)
    logits = sum(gather_ranges(am, lm, ranges)).tanh()
    return first + pruned_rnnt_loss(logits, targets, ranges, *lengths, **EACH)


def test_a_whole_step_ignores_padding_and_passes_gradcheck():
    am, lm = pair(torch.float64)
    assert torch.autograd.gradcheck(
        lambda *both: step(*both, *BATCH),
        (am.requires_grad_(), lm.requires_grad_()),
        fast_mode=not FULL,
    )
    expected = step(am, lm, *BATCH)
    am, lm = am.detach(), lm.detach()
    for at, (_, length, count) in enumerate(zip(*BATCH, strict=True)):
        am[at, length:] = lm[at, count + 1 :] = math.nan
    assert torch.equal(step(am, lm, *BATCH), expected)


@pytest.mark.slow
def test_a_whole_step_compiles():
    torch.compiler.reset()
    compiled = torch.compile(step, backend="inductor" if FULL else "aot_eager", fullgraph=True)
    both, batch = pair(), [torch.tensor(part) for part in BATCH]
    torch.testing.assert_close(
        run(lambda *x: compiled(*x, *batch), *both), run(lambda *x: step(*x, *batch), *both)
    )


def test_bad_input_to_the_simple_loss_is_named():
    am, lm = pair()
    for arguments, options, message in [
        ((am, lm[..., :4]), {}, "lm has 4 classes, but am has 5"),
        ((am, lm[:3]), {}, r"lm has shape \[3, 4, 5\].*the 4 sequences of am"),
        ((am, lm[:, :0]), {}, "needs a row for u = 0"),
        ((am, lm[:, :3]), {}, r"target_lengths\[0\] is 3, but lm has 3 rows"),
        ((am[:, :3], lm), {}, r"logit_lengths\[0\] is 4, but am has 3 frames"),
        ((am[..., :3], lm[..., :3]), {"blank": 0}, r"targets\[1, 0\] is 3, but am has 3 classes"),
        ((am.long(), lm), {}, "am must be a dense float32"),
        ((am, lm[0]), {}, r"lm must have shape \[B, U \+ 1, V\]"),
        ((am, lm), {"blank": 1}, r"targets\[0, 0\] is 1, but that is the blank"),
        ((am, lm), {"blank": 5}, "blank is 5, but am has 5 classes"),
        ((am, lm), {"window": 0}, "window is 0, but must be an integer, 1 or more"),
        ((am, lm), {"window": 2.5}, "window is 2.5"),
        ((am, lm), {"lm_only_scale": 1.5}, "lm_only_scale is 1.5, but must be from 0 to 1"),
        ((am, lm), {"variant": "other"}, "variant is 'other'"),
    ]:
        with pytest.raises(InputError, match=message):
            simple_rnnt_loss(*arguments, *BATCH, **options)


def test_bad_ranges_are_named_but_their_padding_is_not_read():
    logits, good = torch.randn(4, 4, 3, 5), torch.arange(3).repeat(4, 4, 1)

    def loss(ranges, logits=logits, **options):
        return pruned_rnnt_loss(logits, BATCH[0], ranges, *BATCH[1:], **EACH, **options)

    def changed(at, value):
        ranges = good.clone()
        ranges[at] = torch.tensor(value)
        return ranges

    for ranges, message in [
        (changed((2, 1, 2), 3), r"ranges\[2, 1, 2\] is 3, but must be 2"),
        (changed((2, 1), [-1, 0, 1]), r"ranges\[2, 1, 0\] is -1, but a range must begin at"),
        (changed((2, 1), [4, 5, 6]), r"ranges\[2, 1, 0\] is 4, .* from 0 to 3"),
        (good[:, :3], r"ranges must have shape \[4, 4, R\]"),
        (good[..., :2], "ranges has 2 rows for each frame and logits has 3"),
        (good.float(), "ranges must hold integers"),
    ]:
        with pytest.raises(InputError, match=message):
            loss(ranges)
    assert torch.equal(loss(changed((1, slice(2, 4)), -100)), loss(good))
    for wild in -(2**63), -1, 4, 2**63 - 1:
        assert torch.equal(loss(changed(0, wild), validate=False)[1:], loss(good)[1:])
    with pytest.raises(InputError, match=r"ranges\[0, 0, 2\] is 2, but predicted has 2 rows"):
        gather_ranges(torch.zeros(4, 4, 1), torch.zeros(4, 2, 1), good)


@pytest.mark.slow
@pytest.mark.skipif(IS_EMULATED, reason="the emulator's tensors cannot be traced")
def test_tritons_own_kernels_for_the_simple_loss_are_traced_and_mapped():
    def loss(am, lm, *batch):
        return simple_rnnt_loss(am, lm, *batch, 0, lm_only_scale=0.25, window=2)

    def everything(am, lm):
        batch = [torch.tensor(part, device=am.device)[:2] for part in BATCH]
        mapped = torch.func.grad(loss, (0, 1), has_aux=True)
        mapped = torch.vmap(mapped, (0, None, None, None, None))(torch.stack([am, -am]), lm, *batch)
        torch.compiler.reset()
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
        return mapped, run(lambda *both: compiled(*both, *batch)[0], am, lm)

    am, lm = (each[:2] for each in pair())
    with running_on("triton") as device:
        found = everything(am.to(device), lm.to(device))
    torch.testing.assert_close(found, everything(am, lm), check_device=False)
