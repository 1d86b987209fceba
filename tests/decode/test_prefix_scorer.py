"""CTC's prefix scores, beside enumerating all paths."""

import collections
import itertools
import math

import pytest
import torch

from lattice import InputError
from lattice.decode import CTCPrefixScorer
from tests.support.backends import BACKENDS, running_on
from tests.support.sampling import combinations


def enumerated(logits, blank, eos):
    """Return the log-probability of each next token, by prefix, for [T, C] `logits`."""
    classes, rows = logits.shape[1], logits.double().tolist()
    paths = collections.defaultdict(lambda: [[-math.inf] for _ in range(classes)])
    usable = [each for each in range(classes) if each != eos or each == blank]
    for path in itertools.product(usable, repeat=len(rows)):
        tokens = [*(token for token, _ in itertools.groupby(path) if token != blank), eos]
        for count, token in enumerate(tokens):
            paths[tuple(tokens[:count])][token].append(sum(map(list.__getitem__, rows, path)))

    def after(prefix):
        totals = [torch.tensor(each, dtype=torch.float64).logsumexp(0) for each in paths[prefix]]
        return torch.stack(totals).log_softmax(0).nan_to_num(-math.inf, neginf=-math.inf)

    return after


@combinations(
    backend=BACKENDS,
    classes=((0, 3), (0, 0), (3, 1)),
    scale=(1, 30, 2000),
    dtype=(torch.float32, torch.float64),
    hole=(None, -math.inf),
)
def test_it_agrees_with_enumerating_paths(backend, classes, scale, dtype, hole):
    (blank, eos), lengths = classes, [5, 3, 0]
    logits = torch.randn(3, 6, 4, dtype=dtype) * scale
    if hole:
        logits[0, 1, 2] = logits[0, 3, blank] = logits[1, :, 2] = hole
    logits[0, 5:] = logits[1, 3:] = logits[2] = math.nan
    oracles = [enumerated(x[:n], blank, eos) for x, n in zip(logits, lengths, strict=True)]
    tolerance = (1e-6 if dtype == torch.float32 else 1e-13) * max(scale, 5)
    with running_on(backend) as device:
        scorer = CTCPrefixScorer(logits.to(device), lengths, blank=blank, eos=eos)
        # Some calls extend the last, and some do not.
        for count in (0, 1, 2) if backend == "triton" else (0, 1, 2, 2, 4, 3):
            every = list(itertools.product(set(range(4)) - {blank, eos}, repeat=count))
            rows = [[every[at] for at in torch.randperm(len(every))[:9]] for _ in lengths]
            expected = [[*map(after, own)] for after, own in zip(oracles, rows, strict=True)]
            expected = torch.stack([torch.stack(each) for each in expected]).to(dtype)
            torch.testing.assert_close(scorer(rows).cpu(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_steps_of_a_long_transcript_add_up_to_minus_its_loss(dtype):
    logits, targets = (torch.randn(1, 400, 50) * 6).to(dtype), torch.randint(1, 5, (1, 120))
    with torch.autocast("cpu"), torch.inference_mode():
        scorer = CTCPrefixScorer(logits, eos=0)
        steps = [scorer(targets[None, :, :count])[0, 0] for count in range(121)]
    total = sum(float(each[token]) for each, token in zip(steps, [*targets[0], 0], strict=True))
    log_probs = logits.double().log_softmax(2).transpose(0, 1)
    loss = torch.nn.functional.ctc_loss(log_probs, targets, [400], [120], reduction="sum")
    assert total == pytest.approx(-loss.item(), rel=1e-6)


def test_ended_and_impossible_prefixes_and_nothing_to_score():
    logits = torch.randn(1, 2, 4, requires_grad=True)
    scorer, never = CTCPrefixScorer(logits, eos=3), -math.inf
    found = scorer([[[1, 3, -100], [3, 0, 9], [1, 1, 2], [0, 1, 1]]])
    assert found[0].tolist() == [[never, never, never, 0]] * 2 + [[never] * 4] * 2
    assert scorer(torch.zeros(1, 0, 2).long()).shape == (1, 0, 4)
    assert CTCPrefixScorer(logits[:0], eos=3)(torch.zeros(0, 2, 1).long()).shape == (0, 2, 4)
    assert CTCPrefixScorer(logits[:, :0], eos=3)([[[]]]).tolist() == [[[never, never, never, 0]]]


def test_bad_input_is_named():
    logits = torch.randn(2, 5, 4)
    spoiled = logits.clone()
    spoiled[1, 2, 1] = math.nan
    for scores, options, prefixes, message in [
        (spoiled, {}, None, r"log_probs\[1, 2\] has NaN"),
        (logits.softmax(2), {}, None, "holds probabilities"),
        (logits, {"eos": 4}, None, "eos is 4, but log_probs has 4 classes"),
        (logits, {"lengths": [5, 6]}, None, r"lengths\[1\] is 6, but log_probs has 5 frames"),
        (logits, {}, [[1], [2]], r"prefixes must be integers of shape \[B, K, L\]"),
        (logits, {}, [[[1]]], "log_probs has 2 sequences"),
        (logits, {}, [[[1]], [[4]]], r"prefixes\[1, 0, 0\] is 4, but log_probs has 4 classes"),
    ]:
        with pytest.raises(InputError, match=message):
            CTCPrefixScorer(scores, **{"eos": 3, **options})(prefixes)
