import math

import numpy as np
import pytest
import torch

from lattice import InputError, forward_scores
from lattice.graphs import transducer_grid
from lattice.losses import RNNTLoss, rnnt_loss
from tests.support.backends import BACKENDS, assert_accurate, is_interpreted, on, value_and_gradient
from tests.support.paths import enumerated_transducer
from tests.support.sampling import combinations

VARIANTS = ("regular", "modified", "constrained")
BATCH = [[1, 2, 2], [3, 1, 1], [2, 0, 0]], [4, 2, 3], [3, 3, 1]


def run(backend, logits, *args, **options):
    return value_and_gradient(
        backend, rnnt_loss, logits, *args, **{"blank": 0, "reduction": "none", **options}
    )


def oracle(logits, batch=BATCH, *, fused=True, fastemit=0.0, **options):
    wide = logits.detach().double().requires_grad_()
    log_probs = wide.log_softmax(3) if fused else wide * 1
    gain = torch.full(wide.shape[3:], 1 + fastemit, dtype=torch.float64).index_fill(
        0, torch.tensor(0), 1
    )
    log_probs.register_hook(lambda gradient: gradient * gain)
    rows = zip(log_probs, *batch, strict=True)
    losses = torch.stack(
        [-enumerated_transducer(x[:n], y[:u], 0, **options) for x, y, n, u in rows]
    )
    return losses.detach(), torch.autograd.grad(losses.sum(), wide)[0]


@pytest.mark.parametrize("backend", BACKENDS)
@combinations(
    variant=VARIANTS,
    fused=(True, False),
    delay_penalty=(0.0, 0.2),
    fastemit=(0.0, 0.5),
    clamp=(-1.0, 0.2),
    dtype=(torch.float32, torch.float64),
)
def test_options_match_enumerated_paths(
    backend, variant, fused, delay_penalty, fastemit, clamp, dtype
):
    logits, upstream = torch.randn(3, 4, 4, 5, dtype=dtype), torch.tensor([2.0, -0.5, 0.25])
    logits[0, 1, 1, 2] = -math.inf
    options = {"variant": variant, "delay_penalty": delay_penalty, "fastemit": fastemit}
    losses, gradient = oracle(logits, fused=fused, **options)
    gradient = (gradient.clamp(-clamp, clamp) if clamp > 0 else gradient) * upstream.view(
        -1, 1, 1, 1
    )
    found = run(
        backend, logits, *BATCH, fused_log_softmax=fused, clamp=clamp, upstream=upstream, **options
    )
    assert_accurate(found, (losses, gradient))


def test_an_empty_target(backend):
    assert run(backend, torch.zeros(1, 2, 1, 3), [[]], [2], [0])[0] == pytest.approx(
        2 * math.log(3)
    )


def test_spare_padding(backend):
    loss, gradient = run(backend, torch.zeros(1, 3, 2, 3), [[1]], [2], [1])
    assert loss == pytest.approx(2.602690)
    assert not gradient[0, 2].any()
    assert run(backend, torch.zeros(1, 3, 5, 3), [[1]], [2], [1])[0] == loss
    assert run(backend, torch.zeros(1, 3, 2, 3), [[1, -100, -100]], [2], [1])[0] == loss


def test_the_gradient_at_the_logits(backend):
    gradient = run(backend, torch.zeros(1, 2, 2, 3), [[1]], [2], [1])[1]
    expected = torch.tensor([-1.0, -1, 2, -2, 1, 1, 1, -2, 1, -4, 2, 2])
    torch.testing.assert_close(6 * gradient.flatten(), expected)


def test_a_nearly_solved_sample_keeps_its_loss_and_gradient(backend):
    logits = torch.randn(1, 3, 3, 40)
    logits[0, 0, 0, 1] = logits[0, 1, 1, 2] = 15
    logits[0, 0, 1, 0] = logits[0, 1:, 2, 0] = 15
    batch = [[1, 2]], [3], [2]
    (loss, gradient), (true_loss, true_gradient) = (
        run(backend, logits, *batch),
        oracle(logits, batch),
    )
    assert 1e-5 < true_loss < 1e-3
    torch.testing.assert_close(loss.double(), true_loss, rtol=1e-4, atol=0)
    torch.testing.assert_close(gradient.double(), true_gradient, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
@pytest.mark.parametrize("offset", [0.0, 1e4])
@pytest.mark.parametrize("classes", [1, 3, 8, 9, 16, 17, 32, 33, 129, 500, 513, 2049, 5000])
def test_any_number_of_classes_matches_the_reference(backend, classes, offset):
    size, steps, width = (2, 2, 2) if is_interpreted(backend) else (3, 20, 37)
    logits = torch.randn(size, steps, width + 1, classes) * 3 + offset
    targets = torch.randint(0, max(classes - 1, 1), (size, width))
    batch = targets, torch.randint(1, steps + 1, (size,)), torch.randint(0, width + 1, (size,))
    options = {"blank": -1, "validate": classes > 1}  # One class is both blank and label.
    expected = run("reference", logits.double(), *batch, **options)
    assert_accurate(run(backend, logits, *batch, **options), expected)


def test_4000_steps_keep_their_accuracy():
    logits = torch.randn(1, 3400, 601, 3) * 10
    batch = torch.randint(1, 3, (1, 600)), [3400], [600]
    assert_accurate(run("cpu", logits, *batch), run("reference", logits.double(), *batch))


def test_offsets_past_32_bits(backend):
    small = torch.randn(3, 4, 4, 5)

    def spread_out(x, *batch, **options):
        view = torch.empty(2**31 + 128, device=x.device).as_strided(x.shape, (2**30, 20, 5, 1))
        view = view.copy_(x.detach()).requires_grad_()
        return torch.autograd.grad(rnnt_loss(view, *batch, **options).sum(), view)[0]

    found = on(backend, spread_out)(small, *BATCH, blank=0, reduction="none")
    assert torch.equal(found, run(backend, small, *BATCH)[1])


def test_reductions_and_the_module():
    logits = torch.randn(3, 4, 4, 5)
    losses, gradient = run("cpu", logits, *BATCH, clamp=0.1)
    mean = value_and_gradient("cpu", RNNTLoss(0, 0.1), logits, *BATCH)
    torch.testing.assert_close(mean, (losses.mean(), gradient / 3))
    torch.testing.assert_close(RNNTLoss(-5, reduction="sum")(logits, *BATCH), losses.sum())


def test_the_grid_gives_each_nodes_alpha():
    scores = torch.zeros(1, 5, 6)
    alpha = forward_scores(scores, transducer_grid(torch.tensor([2]), 2))[0].exp()
    expected = [[math.comb(step, u) for u in range(3)] for step in range(6)]
    torch.testing.assert_close(alpha, torch.tensor(expected).float())


@pytest.mark.parametrize(
    ("case", "options"),
    [("default", {}), ("clamp", {"clamp": 0.1}), ("unfused", {"fused_log_softmax": False})],
)
def test_matches_torchaudio(backend, data, case, options):
    golden = {k: torch.tensor(v) for k, v in np.load(data / "golden/torchaudio_rnnt.npz").items()}
    arguments = [golden[key] for key in ("logits", "targets", "logit_lengths", "target_lengths")]
    found = run(backend, *arguments, blank=-1, **options)
    torch.testing.assert_close(found, (golden[f"{case}/loss"], golden[f"{case}/grad"]))


@pytest.mark.parametrize("penalty", [0.0, 0.1])
@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_k2(backend, data, variant, penalty):
    golden = {k: torch.tensor(v) for k, v in np.load(data / "golden/k2_rnnt.npz").items()}
    arguments = [golden[key] for key in ("logits", "targets", "logit_lengths", "target_lengths")]
    case = f"full/{variant}/delay{penalty}"
    found = run(backend, *arguments, variant=variant, delay_penalty=penalty)
    torch.testing.assert_close(found, (golden[f"{case}/loss"], golden[f"{case}/grad"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.zeros(1, 2, 3)}, r"logits must have shape \[B, T, U \+ 1, V\]"),
        ({"logits": torch.zeros(1, 2, 0, 3)}, "needs a row for u = 0"),
        ({"logits": torch.zeros(1, 2, 1, 3)}, r"target_lengths\[0\] is 1, but logits has 1 rows"),
        ({"targets": [[2]]}, r"targets\[0, 0\] is 2, but that is the blank"),
        ({"blank": -4}, r"blank is -4, but logits has 3 classes \(-3 to 2\)"),
        ({"variant": "simple"}, "variant is 'simple', but must be one of 'regular'"),
        ({"fastemit": -0.1}, "fastemit is -0.1, but must be a finite number, 0 or more"),
        ({"clamp": math.nan}, "clamp is nan"),
        ({"delay_penalty": "0"}, "delay_penalty is '0'"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {
        "logits": torch.zeros(1, 2, 2, 3),
        "targets": [[1]],
        "logit_lengths": [2],
        "target_lengths": [1],
    }
    with pytest.raises(InputError, match=message):
        rnnt_loss(**{**good, **changes})
