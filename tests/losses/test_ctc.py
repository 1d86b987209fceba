import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from lattice import InputError
from lattice.losses import CTCLoss, ctc_loss
from tests.support.backends import assert_accurate, is_interpreted, on, value_and_gradient
from tests.support.losses import ctc_alignments, token_places
from tests.support.paths import sum_paths
from tests.support.sampling import FULL

LN3 = math.log(3)


def summed(backend, log_probs, *args, **options):
    return value_and_gradient(
        backend, ctc_loss, log_probs, *args, **{"reduction": "sum", **options}
    )


def uniform(steps, size=1, classes=3):
    return torch.full((steps, size, classes), -math.log(classes))


def torch_truth(log_probs, *args, **options):
    """float64 torch's losses and true gradient: its own gradient has exp(log_probs) added."""
    wide = log_probs.detach().double().requires_grad_()
    losses = F.ctc_loss(wide, *args, reduction="none", **options)
    (gradient,) = torch.autograd.grad(losses.sum(), wide)
    is_real = torch.arange(len(wide))[:, None] < torch.as_tensor(args[1])
    is_real = (is_real & losses.isfinite())[..., None] & wide.isfinite()
    return losses.detach(), torch.where(is_real, gradient - wide.detach().exp(), 0)


def test_the_gradient_assumes_no_log_softmax(backend):
    loss, gradient = summed(backend, uniform(2), [[1]], [2], [1])
    assert loss == pytest.approx(LN3)
    torch.testing.assert_close(gradient, torch.tensor([-1 / 3, -2 / 3, 0]).expand(2, 1, 3))


def test_a_masked_class(backend):
    loss, gradient = summed(
        backend, torch.tensor([0.5, 0.5, 0]).log().expand(2, 1, 3), [[1]], [2], [1]
    )
    assert loss == pytest.approx(0.287682)
    torch.testing.assert_close(gradient, torch.tensor([-1 / 3, -2 / 3, 0]).expand(2, 1, 3))


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_no_room_for_the_blank_between_repeats(backend, zero_infinity):
    batch = [[1, 1], [1, 0]], [2, 2], [2, 1]
    loss, gradient = summed(
        backend, uniform(2, 2), *batch, reduction="none", zero_infinity=zero_infinity
    )
    assert loss.tolist() == [0 if zero_infinity else math.inf, pytest.approx(LN3)]
    assert not gradient[:, 0].any()
    torch.testing.assert_close(gradient[:, 1], torch.tensor([-1 / 3, -2 / 3, 0]).expand(2, 3))


def test_empty_targets_and_repeats(backend):
    assert summed(backend, uniform(2), [[]], [2], [0])[0] == pytest.approx(2 * LN3)
    assert summed(backend, uniform(2), [], [2], [0])[0] == pytest.approx(2 * LN3)
    assert summed(backend, uniform(3), [[1, 1]], [3], [2])[0] == pytest.approx(3 * LN3)


def test_a_blank_among_the_targets_gives_torchs_value_without_validation(backend):
    log_probs = torch.randn(6, 3, 3).log_softmax(2)
    batch = torch.tensor([[0, 1, 1], [1, 0, 2], [0, 0, 1]]), [6, 6, 6], [1, 3, 3]
    found = on(backend, ctc_loss)(log_probs, *batch, reduction="none", validate=False)
    torch.testing.assert_close(
        found, F.ctc_loss(log_probs.double(), *batch, reduction="none").float()
    )


def test_no_drift_over_4000_uniform_steps(backend):
    if is_interpreted(backend) and not FULL:
        pytest.skip("takes the interpreter over a minute: see make test-full")
    targets = torch.arange(400)[None] % 29 + 1
    loss, gradient = summed(backend, uniform(4000, 1, 30), targets, [4000], [400])
    assert loss == pytest.approx(11522.7376, rel=1e-6)
    torch.testing.assert_close(gradient.sum(2), -torch.ones(4000, 1), rtol=0, atol=2e-6)


@pytest.mark.parametrize("margin", [10.0, 17.0])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.slow
def test_a_nearly_solved_sample_keeps_its_loss_and_gradient(backend, margin, fused):
    """Constant scores round the same way at every step, which float32 sums cannot survive."""
    steps = 40 if is_interpreted(backend) else 4000
    targets = torch.arange(steps // 4)[None] % 3 + 1
    logits = margin * F.one_hot(targets[0].repeat_interleave(4), 4).float()[:, None]
    scores = logits if fused else logits.double().log_softmax(2).float()
    wide = scores.double().requires_grad_()
    batch = targets, [steps], [steps // 4]
    true_loss = F.ctc_loss(wide.log_softmax(2) if fused else wide, *batch, reduction="sum")
    true_gradient = torch.autograd.grad(true_loss, wide)[0] - (0 if fused else wide.detach().exp())
    loss, gradient = summed(backend, scores, *batch, fused_log_softmax=fused)
    assert loss == pytest.approx(true_loss.item(), rel=1e-6, abs=1e-6)
    torch.testing.assert_close(gradient.double(), true_gradient, rtol=1e-5, atol=1.2e-7)


@pytest.mark.parametrize("offset", [1e6, -2e7, -1e9, -1e30, torch.finfo(torch.float32).min])
def test_a_frames_offset_does_not_reach_the_fused_loss(backend, offset):
    logits, batch = torch.randn(20, 1, 5), (torch.tensor([[1, 2, 3]]), [20], [3])
    logits[3:] += offset
    expected = value_and_gradient(
        "reference",
        lambda x: F.ctc_loss(x.log_softmax(2), *batch, reduction="none"),
        logits.double(),
    )
    assert_accurate(
        summed(backend, logits, *batch, reduction="none", fused_log_softmax=True), expected
    )


def test_matches_float64_torch_at_the_logits(backend):
    size = 2 if is_interpreted(backend) else 64
    logits = torch.randn(128, size, 32)
    batch = (
        torch.randint(1, 32, (size, 59)),
        torch.randint(64, 128, (size,)),
        torch.randint(30, 60, (size,)),
    )

    def loss_of(function):
        return lambda x, *rest: function(x.log_softmax(2), *rest, reduction="none")

    expected = value_and_gradient("reference", loss_of(F.ctc_loss), logits.double(), *batch)
    assert_accurate(value_and_gradient(backend, loss_of(ctc_loss), logits, *batch), expected)
    fused = summed(backend, logits, *batch, reduction="none", fused_log_softmax=True)
    assert_accurate(fused, expected)


@pytest.mark.parametrize("sharpness", [1.0, 20.0])
@pytest.mark.slow
def test_long_sequences_keep_their_accuracy(backend, sharpness):
    steps = (1000 if FULL or sharpness == 1 else 200) if is_interpreted(backend) else 4000
    log_probs = (torch.randn(steps, 1, 32) * sharpness).log_softmax(2)
    batch = torch.randint(1, 32, (1, steps // 4)), [steps], [steps // 4]
    assert_accurate(
        summed(backend, log_probs, *batch, reduction="none"), torch_truth(log_probs, *batch)
    )


@st.composite
def problems(draw, most_steps):
    steps, size = draw(st.integers(1, most_steps)), draw(st.integers(1, 4))
    classes, width = (
        draw(st.sampled_from([2, 3, 9, 40, 200])),
        draw(st.integers(0, most_steps // 2)),
    )
    blank = draw(st.integers(0, classes - 1))
    rng = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    targets = (blank + torch.randint(1, classes, (size, width), generator=rng)) % classes
    lengths = torch.tensor([draw(st.integers(0, steps)) for _ in range(size)])
    target_lengths = torch.tensor([draw(st.integers(0, width)) for _ in range(size)])
    sharpness = draw(st.sampled_from([0.0, 1.0, 10.0]))
    log_probs = (torch.randn(steps, size, classes, generator=rng) * sharpness).log_softmax(2)
    dtype = draw(st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]))
    mask = draw(st.sampled_from([None, -math.inf, -1e4, -1e30, torch.finfo(dtype).min]))
    if mask is not None:
        is_needed = F.one_hot(F.pad(targets, (1, 0), value=blank), classes).any(1)
        log_probs = log_probs.double().masked_fill(~is_needed, mask)
    order = draw(st.permutations(range(3)))
    log_probs = log_probs.to(dtype).permute(order).contiguous().permute(np.argsort(order).tolist())
    return log_probs, targets, lengths, target_lengths, blank, draw(st.booleans())


def test_random_problems_match_float64_torch(backend):
    examples = (15 if is_interpreted(backend) else 200) * (5 if FULL else 1)

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(problems(12 if is_interpreted(backend) else 60))
    def check(problem):
        log_probs, targets, lengths, target_lengths, blank, concatenate = problem
        true_loss, true_gradient = torch_truth(
            log_probs, F.pad(targets, (0, 1)), lengths, target_lengths, blank=blank
        )
        if concatenate:
            targets = targets[torch.arange(targets.shape[1]) < target_lengths[:, None]]
        found = summed(
            backend, log_probs, targets, lengths, target_lengths, blank, reduction="none"
        )
        rounding = max(torch.finfo(log_probs.dtype).eps / 2e-5, 1.0)
        assert_accurate(found, (true_loss, true_gradient), scale=rounding)

    check()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_every_input_form(backend, reduction):
    log_probs = torch.randn(7, 3, 5).log_softmax(2)
    targets, lengths, counts = torch.tensor([[1, 2, 2], [4, 0, 0], [0, 0, 0]]), (7, 5, 2), (3, 1, 0)
    expected = F.ctc_loss(log_probs.double(), targets, lengths, counts, reduction=reduction).float()
    call, code = on(backend, ctc_loss), ["none", "mean", "sum"].index(reduction)
    floats = targets.float().masked_fill(targets == 0, math.nan)
    joined = torch.tensor([1, 2, 2, 4])
    for form in targets, targets.tolist(), floats, floats.bfloat16(), joined, joined.double():
        torch.testing.assert_close(call(log_probs, form, lengths, counts, 0, reduction), expected)
    as_tensors = [torch.tensor(n) for n in lengths], torch.tensor(counts)[:, None]
    torch.testing.assert_close(call(log_probs, targets, *as_tensors, 0, code), expected)
    module = CTCLoss(reduction=code)
    torch.testing.assert_close(on(backend, module)(log_probs, targets, lengths, counts), expected)

    single = F.ctc_loss(
        log_probs[:, 0].double(), targets[0], (7,), (3,), reduction=reduction
    ).float()
    for length, count in (7, 3), (torch.tensor(7), torch.tensor(3)), ((7,), (3,)):
        for form in targets[0], targets[:1]:
            torch.testing.assert_close(
                call(log_probs[:, 0], form, length, count, 0, reduction), single
            )


def test_zeroed_samples_still_count_in_the_mean():
    batch = torch.tensor([[1, 1], [1, 2]]), [2, 2], [2, 2]
    assert ctc_loss(uniform(2, 2), *batch, zero_infinity=True) == pytest.approx(2 * LN3 / 2 / 2)


def test_concatenated_targets_longer_than_the_input(backend):
    found = summed(backend, uniform(2, 2), [1, 2, 1, 2, 1], [2, 2], [4, 1], reduction="none")[0]
    assert found.tolist() == [math.inf, pytest.approx(LN3)]


def test_the_delay_penalty_matches_enumerated_paths(backend):
    scores, targets = torch.randn(5, 2, 4, dtype=torch.float64), [[1, 1], [3, 2]]
    wide, expected = scores.clone().requires_grad_(), []
    for at, length in enumerate([5, 4]):
        paths = []
        for labels in ctc_alignments(length, targets[at]):
            places = token_places(labels)
            paths.append((labels, sum(0.3 * (length // 2 - places.index(u)) for u in range(2))))
        expected.append(-sum_paths(wide[:length, at], paths))
    truth = torch.stack(expected).detach(), torch.autograd.grad(sum(expected), wide)[0]
    assert_accurate(
        summed(backend, scores, targets, [5, 4], [2, 2], reduction="none", delay_penalty=0.3), truth
    )


@pytest.mark.parametrize("penalty", [0.0, 0.1])
def test_matches_k2(backend, data, penalty):
    golden = {k: torch.tensor(v) for k, v in np.load(data / "golden/k2_ctc.npz").items()}
    batch = [golden[key] for key in ("targets", "input_lengths", "target_lengths")]
    log_probs = golden["log_probs"].transpose(0, 1)
    loss, gradient = summed(backend, log_probs, *batch, reduction="none", delay_penalty=penalty)
    torch.testing.assert_close(loss, golden[f"standard/delay{penalty}/loss"])
    torch.testing.assert_close(gradient.transpose(0, 1), golden[f"standard/delay{penalty}/grad"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"log_probs": [[0.0]]}, "log_probs must be a tensor, but is list"),
        ({"log_probs": torch.zeros(3)}, r"shape \[T, B, C\] or \[T, C\], but has \[3\]"),
        ({"targets": [[1], [3]]}, r"targets\[1, 0\] is 3, but log_probs has 3 classes \(0 to 2\)"),
        ({"targets": [1, 7]}, r"targets\[1\], in sequence 1, is 7"),
        ({"targets": [1, 1, 1]}, "target_lengths add up to 2, but the concatenated targets has 3"),
        ({"targets": [[1], [1.5]]}, r"targets\[1, 0\] is 1.5, but a label must be a whole number"),
        ({"targets": [[1], [math.nan]]}, r"targets\[1, 0\] is nan"),
        ({"blank": -1}, r"blank is -1, but log_probs has 3 classes \(0 to 2\)"),
        ({"reduction": 3}, "reduction is 3"),
        ({"delay_penalty": math.nan}, "delay_penalty is nan"),
        ({"zero_infinity": "yes"}, "zero_infinity is 'yes'"),
        ({"fused_log_softmax": None}, "fused_log_softmax is None"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {
        "log_probs": uniform(2, 2),
        "targets": [[1], [2]],
        "input_lengths": [2, 2],
        "target_lengths": [1, 1],
    }
    with pytest.raises(InputError, match=message) as caught:
        ctc_loss(**{**good, **changes})
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, RuntimeError)
