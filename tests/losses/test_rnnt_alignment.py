import itertools
import math

import pytest
import torch

from lattice import InputError
from lattice.align import rnnt_align
from tests.support.backends import BACKENDS, running_on
from tests.support.sampling import combinations

VARIANTS = ("regular", "modified", "constrained")
TARGETS = [[1, 2, 2, -100], [3, 1, -100, -100], [-100] * 4, [-100] * 4]
BATCH = TARGETS, [5, 2, 3, 0], [3, 2, 0, 0]


def path_score(log_probs, targets, frames, variant):
    """Return the score of emitting the `targets` at `frames`, on [T, U + 1, V]."""
    score = log_probs[:0].sum()
    for u, (t, target) in enumerate(zip(frames, targets, strict=True)):
        score = score + log_probs[t, u, target]
    for t in range(len(log_probs)):
        if variant != "modified" or t not in frames:
            score = score + log_probs[t, sum(frame <= t for frame in frames), 0]
    return score


def all_frames(length, count, variant):
    several = variant == "regular"
    choose = itertools.combinations_with_replacement if several else itertools.combinations
    return list(choose(range(length), count))


@combinations(backend=BACKENDS, variant=VARIANTS, ties=(False, True))
def test_it_is_the_best_of_all_alignments(backend, variant, ties):
    logits = torch.randint(-1, 1, (4, 5, 4, 4)).float() if ties else torch.randn(4, 5, 4, 4) * 3
    logits[0, 1, 0, 1] = -math.inf
    logits[1, 2:] = logits[1, :, 3] = logits[3] = math.nan
    with running_on(backend) as device:
        found = rnnt_align(
            logits.to(device), *BATCH, 0, fused_log_softmax=not ties, variant=variant
        )
    log_probs = logits.double() if ties else logits.double().log_softmax(3)
    assert (found[0].shape, found[1].dtype) == ((4, 4), torch.float32)
    rows = zip(*(each.tolist() for each in found), log_probs, *BATCH, strict=True)
    for frames, score, scores, targets, length, count in rows:
        every = {
            each: float(path_score(scores[:length], targets[:count], each, variant))
            for each in all_frames(length, count, variant)
        }
        assert score == pytest.approx(max(every.values()))
        assert score == pytest.approx(every[tuple(frames[:count])])
        assert frames[count:] == [-1] * (4 - count)


def test_more_tokens_than_frames_in_half_precision_and_the_scores_gradient():
    logits = torch.randn(1, 2, 6, 4).half().requires_grad_()
    targets = [1, 2, 3, 2, 1]
    frames, score = rnnt_align(logits, [targets], [2], [5], 0)
    expected = path_score(logits[0].float().log_softmax(2), targets, frames[0].tolist(), "regular")
    torch.testing.assert_close(score[0], expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (score, expected)))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("size", "frames", "width"), [(0, 3, 2), (2, 0, 2), (2, 0, 0), (2, 3, 0)])
def test_nothing_to_align(variant, size, frames, width):
    logits, targets = torch.zeros(size, frames, width + 1, 2), torch.zeros(size, width).long()
    found, score = rnnt_align(logits, targets, [frames] * size, [0] * size, variant=variant)
    assert torch.equal(found, targets - 1)
    assert score.tolist() == pytest.approx([-frames * math.log(2)] * size)


def test_a_sequence_without_a_path_is_named_or_left_as_padding():
    logits = torch.randn(4, 5, 4, 4)
    good = rnnt_align(logits, *BATCH, 0, variant="modified")
    for filler, length, message in [
        (0.0, 1, r"targets\[1\] cannot fit: its 2 tokens need 2 or more frames, .* has 1"),
        (-math.inf, 2, r"logits\[1\] has -inf on every path"),
        (math.nan, 2, r"logits\[1\] has NaN"),
    ]:
        logits[1, :, :, 3] = filler
        arguments = logits, TARGETS, [5, length, 3, 0], BATCH[2], 0
        with pytest.raises(InputError, match=message):
            rnnt_align(*arguments, variant="modified")
        frames, score = rnnt_align(*arguments, variant="modified", validate=False)
        assert frames[:2].tolist() == [good[0][0].tolist(), [-1] * 4]
        assert score.isfinite().tolist() == [True, False, True, True]
    with pytest.raises(InputError, match=r"targets\[1, 0\] is 3, but that is the blank"):
        rnnt_align(logits, *BATCH)
