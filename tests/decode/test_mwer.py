import math

import pytest
import torch

from lattice import Graph, InputError
from lattice.decode import Decoder, ctc_decoder, mwer_loss
from tests.support.decoding import edits

DECODER = ctc_decoder("|abc-", blank=4)
REFERENCES, LENGTHS = ["ab c", ["a"], "", "c a b"], [7, 5, 3, 0]


def batch(nbest=5):
    log_probs = torch.randn(4, 7, 5, dtype=torch.float64).log_softmax(2)
    return log_probs.requires_grad_(), DECODER(log_probs, LENGTHS, nbest=nbest)


def test_it_is_the_expected_errors_by_torchs_ctc():
    log_probs, found = batch()
    expected = []
    for row, own, truth, size in zip(log_probs, found, REFERENCES, LENGTHS, strict=True):
        losses = [
            torch.nn.functional.ctc_loss(
                row, torch.tensor(each.output_labels), [size], [len(each.output_labels)], 4, "sum"
            )
            for each in own
        ]
        words = truth.split() if isinstance(truth, str) else truth
        errors = torch.tensor([edits(each.words, words) for each in own])
        expected.append(((-torch.stack(losses)).softmax(0) * errors).sum())
    expected = torch.stack(expected)
    for reduction, value in ("none", expected), ("sum", expected.sum()), ("mean", expected.mean()):
        loss = mwer_loss(log_probs, found, REFERENCES, LENGTHS, reduction=reduction)
        torch.testing.assert_close(loss, value)


def test_gradcheck_for_fixed_hypotheses():
    log_probs, found = batch()
    assert torch.autograd.gradcheck(
        lambda x: mwer_loss(x, found, REFERENCES, LENGTHS, reduction="none"), log_probs
    )


def test_a_few_steps_lower_the_expected_errors():
    logits = torch.randn(4, 7, 5, dtype=torch.float64, requires_grad=True)
    optimiser, losses = torch.optim.Adam([logits], 0.3), []
    for _ in range(12):
        log_probs = logits.log_softmax(2)
        loss = mwer_loss(log_probs, DECODER(log_probs, LENGTHS, nbest=20), REFERENCES, LENGTHS)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]


def test_padding_types_and_sequences_without_a_path():
    log_probs, found = batch()
    expected = mwer_loss(log_probs, found, REFERENCES, LENGTHS, reduction="none")
    scores = log_probs.detach().half()
    scores[1, 5:], scores[2], found[3] = math.nan, -math.inf, []
    losses = mwer_loss(scores.requires_grad_(), found, REFERENCES, LENGTHS, reduction="none")
    losses.sum().backward()
    assert (losses.dtype, scores.grad.dtype) == (torch.float32, torch.float16)
    assert losses.tolist() == pytest.approx([*expected[:2].tolist(), 0, 3], abs=0.01)
    assert scores.grad[0].any()
    assert not scores.grad[1, 5:].any()
    assert not scores.grad[2:].any()
    assert mwer_loss(log_probs[:0], [], []) == 0
    assert mwer_loss(log_probs[:1], [[]], ["a b"]) == 2


def test_bad_arguments_are_named():
    log_probs, found = batch()
    other = Decoder(Graph.from_arcs([(0, 0, 0)], final=0))(log_probs)
    for arguments, message in [
        ((log_probs, found[:3], REFERENCES), "hypotheses must be a list of 4"),
        ((log_probs, found, "ab c"), "references must be a list of 4"),
        ((log_probs, found, [[1], *REFERENCES[1:]]), r"references\[0\] is \[1\]"),
        ((log_probs, other, REFERENCES), "needs what a ctc_decoder returned"),
        ((log_probs[:, :, :4], found, REFERENCES), "has token 4, but log_probs has 4 classes"),
        ((log_probs, found, REFERENCES, [8, 0, 0, 0]), r"lengths\[0\] is 8"),
    ]:
        with pytest.raises(InputError, match=message):
            mwer_loss(*arguments)
