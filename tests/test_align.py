import math
import tracemalloc

import pytest
import torch

import lattice
from lattice import InputError
from lattice.align import TokenSpan, forced_align, merge_tokens
from tests.support.backends import running_on
from tests.support.losses import ctc_alignments


def aligned(backend, log_probs, *args, **options):
    with running_on(backend) as device:
        return [each.cpu() for each in forced_align(log_probs.to(device), *args, **options)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_a_ragged_batch_full_of_ties_is_aligned_best(backend, dtype):
    targets, lengths, counts = (
        [[1, 1], [2, -100], [9, 9], [1, 2], [0, 0]],
        [5, 3, 2, 4, 0],
        [2, 1, 0, 2, 0],
    )
    log_probs = torch.randint(-1, 1, (5, 5, 3)).to(dtype)
    for row, length in zip(log_probs, lengths, strict=True):
        row[length:] = math.nan
    labels, scores = aligned(backend, log_probs, targets, lengths, counts)
    assert scores.dtype == dtype
    for at, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        paths = ctc_alignments(length, targets[at][:count], 3)
        totals = {path: log_probs[at, range(length), list(path)].sum() for path in paths}
        assert totals[tuple(labels[at, :length].tolist())] == max(totals.values())
        assert torch.equal(scores[at, :length], log_probs[at, range(length), labels[at, :length]])
        assert not labels[at, length:].any()
        assert not scores[at, length:].any()
        assert [span.token for span in merge_tokens(labels[at], scores[at])] == targets[at][:count]


def test_a_tie_does_not_pick_the_worst_path(backend):
    log_probs = torch.tensor([[[-1.0, 0, -1], [0, 0, -1], [-1, -1, 0]]])
    assert aligned(backend, log_probs, [[1, 2]])[1].sum() == 0


def test_another_blank_and_the_type_of_the_targets():
    log_probs = torch.tensor([[[0.0, -9, -9], [-9, -9, 0], [0, -9, -9], [0, 0, 0]]])
    labels, _ = forced_align(log_probs, torch.tensor([[0, 0]], dtype=torch.int32), [3], blank=2)
    assert labels.dtype == torch.int32
    assert labels.tolist() == [[0, 2, 0, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"input_lengths": [4, 3]},
            r"targets\[1\] cannot fit: its 3 tokens, 1 of them .* 4 .* has 3",
        ),
        ({"poison": math.nan}, r"log_probs\[1\] has NaN"),
        ({"poison": -math.inf}, r"log_probs\[1\] has -inf on every path"),
        ({"blank": 1}, r"targets\[0, 0\] is 1, but that is the blank"),
        ({"target_lengths": [3, 4]}, r"target_lengths\[1\] is 4"),
    ],
)
def test_what_cannot_be_aligned_is_named(change, message):
    log_probs, options = torch.zeros(2, 4, 3), dict(change)
    log_probs[1, 2] = options.pop("poison", 0)
    with pytest.raises(InputError, match=message):
        forced_align(log_probs, [[1, 2, 1], [2, 2, 1]], **options)


def test_without_validation_a_transcript_that_cannot_fit_is_like_padding():
    labels, scores = forced_align(torch.ones(2, 2, 3), [[1, 2], [1, 1]], validate=False)
    assert (labels.tolist(), scores.tolist()) == ([[1, 2], [0, 0]], [[1, 1], [0, 0]])


def test_a_long_recording_takes_bounded_memory_and_the_same_path():
    log_probs, targets = torch.randn(2, 4000, 8), torch.randint(1, 8, (2, 1000))
    arguments = log_probs, targets, [4000, 2500], [1000, 700]
    with lattice.memory_budget(math.inf):
        expected = forced_align(*arguments)
    tracemalloc.start()
    with lattice.memory_budget(5e5):
        found = forced_align(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert peak < 2e6


def test_it_compiles_whole():
    log_probs, targets = torch.randn(2, 7, 4), torch.randint(1, 4, (2, 3))
    compiled = torch.compile(forced_align, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(log_probs, targets), forced_align(log_probs, targets))


def test_merge_tokens():
    tokens, scores = torch.tensor([1, 1, 0, 1, 2, 2, -1]), torch.arange(7.0)
    spans = merge_tokens(tokens, scores)
    assert spans == [TokenSpan(1, 0, 2, 0.5), TokenSpan(1, 3, 4, 3.0), TokenSpan(2, 4, 6, 4.5)]
    assert [len(span) for span in spans] == [2, 1, 2]
    assert [span.token for span in merge_tokens(tokens, scores, blank=1)] == [0, 2]
    assert merge_tokens(tokens[:0], scores[:0]) == []
    with pytest.raises(InputError, match="tokens must be one row"):
        merge_tokens(tokens[None], scores)
