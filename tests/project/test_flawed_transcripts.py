"""The losses of docs/flawed-transcripts.md and boosted MMI, beside their definitions."""

import functools
import itertools
import math
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import lattice
from tests.engine import test_vmap
from tests.losses import test_contract, test_torch
from tests.support.backends import BACKENDS
from tests.support.losses import CLASSES, LFMMI, Loss, ctc_alignments
from tests.support.paths import all_paths, enumerated_total, sum_paths

BYPASS, LOOP = -1.5, -0.5


@functools.cache
def page(name="flawed-transcripts"):
    names, text = {}, (Path(__file__).parents[2] / f"docs/{name}.md").read_text()
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    return SimpleNamespace(**names)


def with_star(scores):
    words = scores[:, 1:].clamp(min=-1e300)
    return torch.cat([scores, words.logsumexp(1, True) - math.log(words.shape[1])], 1)


def edits(words, star, most_stars):
    """Yield each way to read the words, as (unit, token) pairs, with its weight."""
    for replaced in itertools.product([False, True], repeat=len(words)):
        for stars in itertools.product(range(most_stars + 1), repeat=len(words) + 1):
            read = [(0, star)] * stars[0]
            for unit, (word, is_star) in enumerate(zip(words, replaced, strict=True), start=1):
                read += [(unit, y) for y in ([star] if is_star else word) + [star] * stars[unit]]
            yield read, BYPASS * sum(replaced) + LOOP * sum(stars)


def spreads(tokens, needs_blank, frames):
    """Yield the frame labels of every way to give each token a run, with blanks around."""
    if not tokens:
        yield (0,) * frames
        return
    for start, end in itertools.combinations(range(needs_blank[0], frames + 1), 2):
        for rest in spreads(tokens[1:], needs_blank[1:], frames - end):
            yield (0,) * start + (tokens[0],) * (end - start) + rest


class Tutorial(Loss):
    """A loss of the page, which takes tensors and does not reduce, with the suite's signature."""

    def __call__(self, scores, *batch, reduction="mean", **options):
        batch = (torch.as_tensor(each, device=scores.device).long() for each in batch)
        losses = self.function(scores, *batch, **options)
        if reduction == "none":
            return losses
        return losses.sum() / (max(len(losses), 1) if reduction == "mean" else 1)


class WildCard(Tutorial):
    function = functools.cached_property(lambda _: page().wild_card_ctc)

    def oracle(self, scores, targets):
        stretches = itertools.combinations_with_replacement(range(len(scores) + 1), 2)
        paths = [
            ((CLASSES,) * begin + labels + (CLASSES,) * (len(scores) - end), 0.0)
            for begin, end in stretches
            for labels in ctc_alignments(end - begin, targets)
        ]
        return -sum_paths(torch.nn.functional.pad(scores, (0, 1)), paths)


class OTC(Tutorial):
    function = functools.cached_property(lambda _: page().otc(CLASSES, BYPASS, LOOP)[0])

    def oracle(self, scores, targets):
        paths, words = [], [None, *targets]
        for read, weight in edits([[y] for y in targets], CLASSES, 2):
            needs_blank = [
                a == b if unit == other else words[unit] == words[other]
                for (unit, a), (other, b) in itertools.pairwise([(0, None), *read])
            ]
            each = spreads([token for _, token in read], needs_blank, len(scores))
            paths += [(labels, weight) for labels in each]
        return -sum_paths(with_star(scores), paths)


every_loss = pytest.mark.parametrize("loss", [WildCard(), OTC()], ids=repr)


@every_loss
@pytest.mark.parametrize("backend", BACKENDS)
def test_enumerated_paths(backend, loss):
    page()  # Its own calls are on the CPU, whatever the back end.
    test_contract.test_unnormalised_scores_match_enumerated_paths(backend, loss, torch.float64)


@every_loss
def test_the_contract(loss):
    """Left out is what takes a masked target or frame to leave no path, and the errors' words."""
    suite = test_contract
    suite.test_unnormalised_scores_match_enumerated_paths("cpu", loss, torch.float32)
    suite.test_gradcheck("cpu", loss)
    suite.test_gradgradcheck("cpu", loss)
    suite.test_any_strides_and_inputs_unchanged("cpu", loss)
    suite.test_padding_is_never_read("cpu", loss, math.nan)
    suite.test_a_sequence_does_not_depend_on_the_others("cpu", loss)
    suite.test_an_empty_batch("cpu", loss, "mean")
    suite.test_no_frames_at_all("cpu", loss)
    suite.test_same_bits_at_every_call_and_without_a_gradient("cpu", loss)
    suite.test_garbage_without_validation_stays_inside_the_buffers("cpu", loss)
    suite.test_a_second_derivative_skips_padding_and_a_third_raises(loss)
    suite.test_forward_mode_raises(loss)
    for value in -math.inf, -1e30:
        suite.test_a_mask_that_likely_paths_avoid_costs_no_accuracy("cpu", loss, value)
    for value in math.nan, math.inf:
        suite.test_a_bad_score_shows_and_spoils_no_other_sequence("cpu", loss, value)
    for dtype in torch.float16, torch.bfloat16:
        suite.test_half_types_compute_in_float32("cpu", loss, dtype)
    test_torch.test_modes_change_nothing(loss)
    test_torch.test_activation_checkpointing(loss)
    test_vmap.test_losses_map_over_scores(loss)


@every_loss
@pytest.mark.slow
def test_compiles_whole(loss):
    torch.compiler.reset()
    function, arguments = loss.function, test_torch.problem(loss)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(test_torch.run(each, *arguments) for each in (compiled, function)))


def test_otc_without_stars_is_ctc():
    scores, *batch = test_torch.problem(OTC())
    expected = lattice.losses.ctc_loss(scores.transpose(0, 1), *batch, reduction="none")
    loss, _ = page().otc(CLASSES, -math.inf, -math.inf)
    torch.testing.assert_close(loss(scores, *batch), expected)


def test_otc_with_words_of_several_tokens():
    scores = torch.randn(5, CLASSES, dtype=torch.float64, requires_grad=True)
    words, paths = [[1, 1], [1, 2]], []
    for read, weight in edits(words, CLASSES, 3):
        tokens = [token for _, token in read]
        repeats = [a == b for a, b in itertools.pairwise([None, *tokens])]
        paths += [(labels, weight) for labels in spreads(tokens, repeats, len(scores))]
    _, starred = page().otc(CLASSES, BYPASS, LOOP)
    graph = page().otc_graph(words, CLASSES, BYPASS, LOOP)
    both = lattice.total_score(starred(scores[None]), graph)[0], sum_paths(with_star(scores), paths)
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each, scores) for each in both))


def test_boosted_mmi():
    scores = torch.randn(2, 5, CLASSES, dtype=torch.float64, requires_grad=True)
    numerators, lengths = [LFMMI.numerator([1, 3]), LFMMI.numerator([2])], [5, 3]

    def ours(x):
        return page("expectations").boosted_mmi(x, numerators, LFMMI.den, lengths, boost=0.3)

    def enumerated(x, num):
        walks = [(y, w) for y, end, w in all_paths(num, len(x)) if num.final[end] == 0]
        best, _ = max(walks, key=lambda walk: sum_paths(x, [walk]))
        boosted = [
            (y, weight - 0.3 * sum(a == b for a, b in zip(y, best, strict=True)))
            for y, _, weight in all_paths(LFMMI.den, len(x))
        ]
        return sum_paths(x, boosted) - enumerated_total(x, num)

    rows = zip(scores, numerators, lengths, strict=True)
    both = ours(scores), torch.stack([enumerated(x[:length], num) for x, num, length in rows])
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), scores) for each in both))
    assert torch.autograd.gradcheck(ours, scores)

    lengths[0] = 1  # Its two targets cannot fit.
    value = ours(scores.masked_fill(torch.arange(5)[:, None] >= 3, math.nan))
    (gradient,) = torch.autograd.grad(value.sum(), scores)
    assert value.tolist() == [math.inf, pytest.approx(both[1][1].item())]
    assert not gradient[0].any() and gradient.isfinite().all()
