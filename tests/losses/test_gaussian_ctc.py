import math

import numpy as np
import pytest
import torch

from lattice import InputError
from lattice.losses import GaussianCTCLoss, ctc_loss, gaussian_ctc_loss
from tests.support.backends import on, running_on


def test_matches_the_ocr_loss(backend, data):
    golden = {k: torch.tensor(v) for k, v in np.load(data / "golden/gaussian_ctc.npz").items()}
    logits, values = golden["logits"].requires_grad_(), golden["values"].requires_grad_()
    module = GaussianCTCLoss(golden["sigma"], 0, golden["valueless_label"], "none")
    rest = [golden[key] for key in ("target_values", "input_lengths", "target_lengths")]
    with running_on(backend):
        loss = on(backend, module)(logits.log_softmax(2), golden["targets"], values, *rest)
        loss.sum().backward()
    expected = golden["loss"], golden["grad_logits"], golden["grad_values"]
    torch.testing.assert_close((loss, logits.grad, values.grad), expected)


@pytest.mark.parametrize("empty", ["none", "some", "all"])
@pytest.mark.parametrize("steps", [50, 150])
def test_gradcheck_through_a_projection(steps, empty):
    size, classes, width = 64, 101, 15
    to_logits = torch.randn(size, steps, classes, 10, dtype=torch.float64)
    to_values = torch.randn(size, steps, 3, 10, dtype=torch.float64)
    targets, wanted = torch.randint(1, classes, (size, width)), torch.randn(size, width, 3).double()
    lengths, counts = (
        torch.randint(steps * 3 // 4, steps + 1, (size,)),
        torch.randint(1, width + 1, (size,)),
    )
    counts[: {"none": 0, "some": size // 3, "all": size}[empty]] = 0

    def loss(parameters):
        log_probs, values = (to_logits @ parameters).log_softmax(2), to_values @ parameters
        return gaussian_ctc_loss(log_probs, targets, values, wanted, lengths, counts, sigma=2.2)

    assert torch.autograd.gradcheck(
        loss, (torch.randn(10, dtype=torch.float64) / 3).requires_grad_()
    )


def test_values_that_do_not_count_are_never_read():
    log_probs, targets = torch.randn(2, 6, 4).log_softmax(2), torch.tensor([[1, 3, 2], [2, 0, 0]])
    values, wanted = torch.randn(2, 6, 2), torch.randn(2, 5, 2)

    def run():
        leaf = values.clone().requires_grad_()
        loss = gaussian_ctc_loss(
            log_probs, targets, leaf, wanted, [6, 3], [3, 1], valueless_label=3
        )
        return loss, *torch.autograd.grad(loss, leaf)

    expected = run()
    values[1, 3:] = wanted[0, 1] = wanted[0, 3:] = wanted[1, 1:] = math.nan
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)


def test_an_infinite_value_rules_out_its_frame_and_a_nan_shows():
    log_probs, values = torch.randn(2, 4, 3).log_softmax(2), torch.randn(2, 4, 1)
    values[0, 1], values[1, 1] = math.inf, math.nan
    batch = [[1], [1]], values.requires_grad_(), torch.zeros(2, 1, 1), [4, 4], [1, 1]
    losses = gaussian_ctc_loss(log_probs, *batch, reduction="none")
    losses[0].backward()
    assert losses[0].isfinite()
    assert losses[1].isnan()
    assert (values.grad[:, :, 0] != 0).tolist() == [[True, False, True, True], [False] * 4]


def test_without_values_it_is_ctc():
    log_probs, batch = torch.randn(2, 6, 4).log_softmax(2), ([6, 3], [3, 1])
    targets, values = torch.tensor([[1, 1, 2], [2, 0, 0]]), torch.zeros(2, 6, 0)
    found = gaussian_ctc_loss(log_probs, targets, values, values, *batch, blank=3)
    torch.testing.assert_close(found, ctc_loss(log_probs.transpose(0, 1), targets, *batch, blank=3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"values": torch.zeros(1, 2, 2)},
            r"values must have shape \[1, 3, R\], but has \[1, 2, 2\]",
        ),
        (
            {"values": torch.zeros(1, 3, 2, device="meta")},
            "values is on meta, but the scores are on cpu",
        ),
        (
            {"target_values": torch.zeros(1, 0, 2)},
            r"target_values must have shape \[1, 1 or more, 2\]",
        ),
        ({"target_values": torch.zeros(1, 1, 3)}, r"target_values must have shape .* \[1, 1, 3\]"),
        ({"target_values": torch.zeros(1, 1, 2).long()}, "target_values must be a dense float32"),
        ({"sigma": 0}, "sigma is 0.0, but must be more than 0"),
        ({"sigma": torch.ones((), requires_grad=True)}, "sigma is tensor"),
        ({"valueless_label": 9}, "valueless_label is 9, but log_probs has 4 classes"),
    ],
)
def test_bad_input_is_named(changes, message):
    good = {
        "log_probs": torch.zeros(1, 3, 4),
        "targets": [[1]],
        "values": torch.zeros(1, 3, 2),
        "target_values": torch.zeros(1, 1, 2),
        "input_lengths": [3],
        "target_lengths": [1],
    }
    with pytest.raises(InputError, match=message):
        gaussian_ctc_loss(**{**good, **changes})
