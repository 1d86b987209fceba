"""TDT and multi-blank transducers."""

import math

import pytest
import torch

import lattice
from lattice import InputError
from lattice.losses import MultiBlankRNNTLoss, TDTLoss, multi_blank_rnnt_loss, rnnt_loss, tdt_loss
from tests.support.backends import assert_accurate, value_and_gradient
from tests.support.sampling import FULL
from tests.support.transducers import enumerated_multi_blank, enumerated_tdt

BATCH = [[0, 1], [1, 1], [1, -100], [-100, -100], [0, 0]], [5, 1, 4, 3, 2], [2, 2, 1, 0, 2]
CASES = [
    *[(tdt_loss, each) for each in ([0, 1, 2, 3, 4], [1], [2], [4, 0, 1], [0, 2], [1, 1, 0, 0, 9])],
    *[(multi_blank_rnnt_loss, each) for each in ([2], [2, 4, 8], [2, 1, 2])],
]
every_case = pytest.mark.parametrize(
    ("loss", "durations"), CASES, ids=lambda each: getattr(each, "__name__", str(each))
)


def enumerated(logits, loss, durations, blank, sigma):
    walk = enumerated_tdt if loss is tdt_loss else enumerated_multi_blank
    rows = zip(logits, *BATCH, strict=True)
    return -torch.stack([walk(x[:n], y[:u], durations, blank, sigma) for x, y, n, u in rows])


@every_case
@pytest.mark.parametrize("backend", ["cpu", "reference", *["triton"] * FULL])
def test_enumerated_paths(backend, loss, durations):
    logits = torch.randn(5, 5, 3, 4 + len(durations)) * 2
    blank, sigma = (-2, 0.05) if durations[0] % 2 else (-1, 0.0)
    logits[2, 0, 0, 1] = -math.inf
    if len(durations) > 1:
        logits[0, 1, 1, -1] = -math.inf
    expected = value_and_gradient("cpu", enumerated, logits.double(), loss, durations, blank, sigma)
    for each in logits, logits.double():
        found = value_and_gradient(
            backend, loss, each, *BATCH, durations, blank, "none", sigma=sigma
        )
        assert_accurate(found, expected)


@every_case
def test_gradcheck(loss, durations):
    logits = torch.randn(5, 5, 3, 3 + len(durations), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: loss(x, *BATCH, durations, reduction="none", sigma=0.1, zero_infinity=True),
        logits,
        fast_mode=not FULL,
    )


def tdt_by_frames(logits, targets, durations):
    """The recursion over nodes in plain torch, for a grid with too many paths to enumerate."""
    frames, rows, count = *logits.shape[:2], len(durations)
    tokens, skips = logits[..., :-count].log_softmax(2), logits[..., -count:].log_softmax(2)
    arrivals = {(0, 0): [logits.new_zeros(())]}
    for t in range(frames):
        for u in range(rows):
            alpha = torch.stack(arrivals[t, u]).logsumexp(0)
            for duration, score in zip(durations, alpha + skips[t, u], strict=True):
                if duration > 0:
                    arrivals.setdefault((t + duration, u), []).append(score + tokens[t, u, -1])
                if u < len(targets) and t + duration < frames:
                    label = tokens[t, u, targets[u]]
                    arrivals.setdefault((t + duration, u + 1), []).append(score + label)
    return -torch.stack(arrivals[frames, rows - 1]).logsumexp(0)[None]


@pytest.mark.parametrize("scale", [1, 30])
def test_a_larger_grid_also_within_a_memory_budget(scale):
    logits, targets, durations = torch.randn(1, 40, 20, 12) * scale, [3, 1] * 9 + [0], [0, 1, 4]
    expected = value_and_gradient(
        "cpu", lambda x: tdt_by_frames(x[0], targets, durations), logits.double()
    )
    for budget in 10**9, 30_000:
        with lattice.memory_budget(budget):
            found = value_and_gradient(
                "cpu", tdt_loss, logits, [targets], [40], [19], durations, reduction="none"
            )
        assert_accurate(found, expected)


def test_without_big_blanks_it_is_rnnt():
    logits = torch.randn(5, 5, 3, 4)
    torch.testing.assert_close(multi_blank_rnnt_loss(logits, *BATCH, []), rnnt_loss(logits, *BATCH))


def test_the_logits_of_durations_keep_the_contract():
    logits = torch.randn(5, 5, 3, 6)

    def run():
        return value_and_gradient("cpu", tdt_loss, logits, *BATCH, [0, 1, 2], reduction="none")

    good = run()
    logits[1, 1:] = logits[2, :, 2] = math.nan
    torch.testing.assert_close(run(), good, rtol=0, atol=0)
    logits[0, 0, 0, -1], logits[2, 0, 0, 3:] = math.nan, -math.inf
    losses, gradient = run()
    assert losses[0].isnan()
    assert losses[2] == math.inf
    assert not gradient[2].any()
    assert torch.equal(gradient[3:], good[1][3:])


@pytest.mark.parametrize(
    ("module", "loss"), [(TDTLoss, tdt_loss), (MultiBlankRNNTLoss, multi_blank_rnnt_loss)]
)
def test_modules_and_forms_of_durations(module, loss):
    logits = torch.randn(5, 5, 3, 5)
    expected = loss(logits, *BATCH, [1, 2], -1, "none", sigma=0.1)
    for durations in range(1, 3), torch.tensor([1, 2]), torch.tensor([1, 2]).numpy():
        assert torch.equal(module(durations, -1, "none", sigma=0.1)(logits, *BATCH), expected)


def test_bad_input_is_named():
    logits = torch.randn(5, 5, 3, 5)
    for loss, durations, options, message in [
        (tdt_loss, [0], {}, r"durations is \[0\], but a blank needs one of 1 or more"),
        (tdt_loss, [], {}, "a blank needs one"),
        (tdt_loss, 4, {}, "durations is 4, but must be a list"),
        (tdt_loss, [1, -1], {}, r"durations\[1\] is -1, but must be an integer, 0 or more"),
        (tdt_loss, [1.5], {}, r"durations\[0\] is 1.5"),
        (tdt_loss, range(5), {}, "logits has 5 classes, but needs one for the blank and 5"),
        (tdt_loss, [1, 2], {"blank": 3}, r"blank is 3, but logits\[...,:-2\] has 3 classes"),
        (tdt_loss, range(3), {}, r"targets\[0, 1\] is 1, but that is the blank"),
        (tdt_loss, [1], {"sigma": math.nan}, "sigma is nan"),
        (multi_blank_rnnt_loss, [0], {}, r"durations\[0\] is 0, but must be an integer, 1 or"),
        (multi_blank_rnnt_loss, [2], {"blank": 0}, "blank is class 0, but needs 1 classes below"),
        (multi_blank_rnnt_loss, [2, 3, 4], {}, r"targets\[0, 1\] is 1, but that is a big blank"),
    ]:
        with pytest.raises(InputError, match=message):
            loss(logits, *BATCH, durations, **options)
    for loss in tdt_loss, multi_blank_rnnt_loss:
        with pytest.raises(InputError, match=r"logit_lengths\[0\] is 5, but logits has 4 frames"):
            loss(logits[:, :4], *BATCH, [2])
        with pytest.raises(InputError, match=r"target_lengths\[0\] is 2, but logits has 2 rows"):
            loss(logits[:, :, :2], *BATCH, [2])
