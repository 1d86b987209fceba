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


def tdt_paths(tokens, skips, targets, durations, t=0, frames=()):
    """Yield each path's frames and score, on [T, U + 1, ...] log-probabilities."""
    u = len(frames)
    if t >= len(tokens):
        yield from [(frames, 0.0)] * (t == len(tokens) and u == len(targets))
        return
    for duration, skip in zip(durations, skips[t, u].tolist(), strict=True):
        arcs = [(0, frames)] * (duration > 0)
        if u < len(targets) and t + duration < len(tokens):
            arcs.append((targets[u], (*frames, t)))
        for token, after in arcs:
            for path, rest in tdt_paths(tokens, skips, targets, durations, t + duration, after):
                yield path, float(tokens[t, u, token]) + skip + rest


@combinations(backend=BACKENDS, durations=([0, 1, 2], [3, 0, 1]), fused=(True, False))
def test_with_durations_it_is_the_best_of_tdts_paths(backend, durations, fused):
    logits = torch.randn(4, 5, 4, 7) * 3
    logits[1, 2:] = logits[1, :, 3] = logits[3] = math.nan
    with running_on(backend) as device:
        found = rnnt_align(
            logits.to(device), *BATCH, 0, fused_log_softmax=fused, durations=durations
        )
    parts = [each.log_softmax(3) if fused else each for each in logits.double().split([4, 3], 3)]
    rows = zip(*(each.tolist() for each in found), *parts, *BATCH, strict=True)
    for frames, score, tokens, skips, targets, length, count in rows:
        paths = tdt_paths(tokens[:length], skips, targets[:count], durations)
        best, expected = max(paths, key=lambda each: each[1])
        assert frames == [*best, *[-1] * (4 - count)]
        assert score == pytest.approx(expected, abs=1e-5)


def test_durations_that_cannot_fit_are_named():
    arguments = torch.zeros(1, 3, 2, 3), [[0]], [3], [1]
    with pytest.raises(InputError, match=r"exactly 3 frames on its 1 tokens .* durations \[2\]"):
        rnnt_align(*arguments, durations=[2])
    with pytest.raises(InputError, match="variant must be left at its default"):
        rnnt_align(*arguments, durations=[1], variant="modified")
