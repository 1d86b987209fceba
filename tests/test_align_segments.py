"""`align_segments` beside a search of every placement, and on real speech."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch

import lattice
from benchmarks import segments as benchmark
from lattice import GraphBatch, InputError
from lattice.align import align_segments, forced_align, merge_tokens, pieces, segment_graph
from tests.support.backends import running_on


def best_score(log_probs, segments, blank, gap_penalty, skip_penalty, only=None):
    """Return the best score of any placement by the definition, or of `only` that result."""
    x, frames = log_probs.tolist(), len(log_probs)
    gap = [max(row[blank], max(row) - gap_penalty) for row in x]

    @functools.cache
    def rest(t, k, u):
        """The best from frame t on, with u tokens of segment k placed."""
        if k == len(segments):
            return sum(gap[t:])
        tokens, options = segments[k], [-math.inf]
        if u == len(tokens):
            return rest(t, k + 1, 0)
        if u == 0 and not (only and only[k]):
            options.append(rest(t, k + 1, 0) - skip_penalty)
        allowed = itertools.combinations(range(t, frames + 1), 2)
        if only:
            allowed = {(s.start, s.end) for s in (only[k] or [])[u : u + 1]}.intersection(allowed)
        before = [y for each in segments[:k] for y in each] + tokens[:u]
        for start, end in allowed:
            if start > t or before[-1:] != [tokens[u]]:
                score = rest(end, k, u + 1)
                score += sum(x[at][blank] if u else gap[at] for at in range(t, start))
                score += sum(x[at][tokens[u]] for at in range(start, end))
                options.append(score)
        return max(options)

    return rest(0, 0, 0)


def spoken(labels, classes=8):
    return (12 * torch.eye(classes)[labels]).log_softmax(1)


def test_the_best_of_all_placements(backend):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range({"cpu": 60, "reference": 10, "triton": 1}[backend]):
        blank = int(rng.integers(4))
        labels = [each for each in range(4) if each != blank]
        sizes = rng.choice([0, 1, 1, 2, 3, 5, 7], rng.integers(1, 5))
        segments = [rng.choice(labels, size).tolist() for size in sizes]
        log_probs = (3 * torch.randn(rng.integers(14), 4, dtype=torch.float64)).log_softmax(1)
        gap, skip = rng.choice([0.5, 2, math.inf]), rng.choice([0.3, 4, 30])
        with running_on(backend) as device:
            found = align_segments(
                log_probs.to(device), segments, blank, gap_penalty=gap, skip_penalty=skip
            )
        problem = log_probs, segments, blank, gap, skip
        assert best_score(*problem, only=found) == pytest.approx(best_score(*problem), abs=1e-9)
        for spans, tokens in zip(found, segments, strict=True):
            assert spans is None or [span.token for span in spans] == tokens
            outcomes.add((spans is None, len(tokens)))
    assert backend != "cpu" or {(True, 7), (False, 7), (True, 1), (False, 0)} <= outcomes


def test_skips_of_any_number_and_size_take_no_frame_and_stay_on_a_band(monkeypatch):
    layouts, search = [], segment_graph.best_path

    def watched(scores, graph, **options):
        layouts.append(repr(GraphBatch([graph])))
        return search(scores, graph, **options)

    monkeypatch.setattr(segment_graph, "best_path", watched)
    heard, unspoken = [1, 2, 3] * 9, [[4, 5] * size + [6] for size in range(40)]
    segments = [*unspoken, heard[:10], *unspoken, heard[10:], *unspoken]
    for budget in 10**9, 10**5:
        with lattice.memory_budget(budget):
            found = align_segments(spoken(heard), segments)
        assert [at for at, spans in enumerate(found) if spans] == [40, 81]
        assert [(x.start, x.end) for x in found[40] + found[81]] == [(t, t + 1) for t in range(27)]
    assert len(layouts) == 2 and "band layout" in layouts[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_with_infinite_penalties_it_is_forced_align(dtype):
    log_probs = torch.randn(5, 120).log_softmax(0).to(dtype).T.requires_grad_()
    targets = torch.randint(1, 5, (40,), dtype=torch.int32)
    labels, scores = forced_align(log_probs[None], targets[None])
    options = {"gap_penalty": math.inf, "skip_penalty": math.inf}
    found = align_segments(log_probs, targets.split([1, 22, 0, 8, 9]), **options)
    probabilities = (scores[0] - log_probs.double().logsumexp(1)).exp()
    pairs = zip(itertools.chain(*found), merge_tokens(labels[0], probabilities), strict=True)
    for ours, theirs in pairs:
        assert vars(ours) == pytest.approx(vars(theirs))


def test_a_huge_penalty_that_must_be_paid_leaves_the_rest_in_place():
    log_probs, segments = spoken([0, 0, 1, 0, 0, 2, 2, 0]), [[5] * 9, [1, 2]]
    assert align_segments(log_probs, segments, skip_penalty=1e30) == align_segments(
        log_probs, segments
    )


def test_nothing_to_align():
    assert align_segments(spoken([1]), []) == []
    assert align_segments(spoken([1]), iter([[], []])) == [[], []]
    assert align_segments(spoken([1])[:0], [[1], []]) == [None, []]


def test_a_segment_with_a_masked_token_is_skipped():
    log_probs = spoken([1, 2, 3])
    log_probs[:, [0, 2]] = -math.inf
    found = align_segments(log_probs, [[1], [2], [3]])
    assert [spans and spans[0].token for spans in found] == [1, None, 3]


@pytest.mark.parametrize("kind", ["flawed", "a refrain", "one long segment", "nothing spoken"])
def test_pieces_give_what_one_search_does(kind, monkeypatch):
    rng = np.random.default_rng(1)
    lines = [rng.permutation(np.arange(1, 30))[: rng.integers(8, 29)].tolist() for _ in range(170)]
    said, written = lines[:50] + lines[75:], lines[3:100] + lines[125:-2]
    if kind == "a refrain":
        said = written = lines[:20] + [lines[20]] * 100 + lines[21:60]
    elif kind == "one long segment":
        said = written = [*lines[:20], [y for line in lines[20:70] for y in line], *lines[70:110]]
    elif kind == "nothing spoken":
        said, written = lines[:80], lines[80:]
    heard = [label for line in said for token in line for label in (token, 0)]
    log_probs = spoken(heard, 30) + torch.randn(len(heard), 30) / 2
    expected, sizes = align_segments(log_probs, written), []

    def watched(recording, segments, skip_penalty):
        sizes.append(len(segments))
        return segment_graph.token_frames(recording, segments, skip_penalty)

    monkeypatch.setattr(pieces, "token_frames", watched)
    monkeypatch.setattr(pieces, "_MOST_AT_ONCE", 0)
    monkeypatch.setattr(pieces, "_STRIDE", 100)
    assert align_segments(log_probs, written) == expected
    assert [spans is not None for spans in expected] == [line in said for line in written]
    assert len(sizes) > 4 or kind == "nothing spoken"


def test_bad_input_is_named():
    good = spoken([1, 2, 0])
    holed, void = good.clone(), good.clone()
    holed[1, 5], void[2] = math.nan, -math.inf
    for arguments, options, message in [
        ((good[None], [[1]]), {}, r"log_probs must have shape \[T, C\]"),
        ((good, [1, 2]), {}, r"segments\[0\] must be integers of shape \[U\]"),
        ((good, ["ab"]), {}, r"segments\[0\] must be a tensor or"),
        ((good, None), {}, "segments must be a list of lists of tokens"),
        ((good, [[1], [2, 8]]), {}, r"segments\[1\]\[1\] is 8, but log_probs has 8 classes"),
        ((good, [[0]]), {}, r"segments\[0\]\[0\] is 0, but that is the blank"),
        ((good, [[1]], 8), {}, "blank is 8"),
        ((good, [[1]]), {"gap_penalty": -2}, "gap_penalty is -2"),
        ((good, [[1]]), {"skip_penalty": math.nan}, "skip_penalty is nan"),
        ((good, [[1, 2], [2]]), {"skip_penalty": math.inf}, "need 4 frames, and log_probs has 3"),
        ((holed, [[1]]), {}, r"log_probs\[1\] has NaN or \+inf"),
        ((void, [[1]]), {}, "-inf on every path"),
    ]:
        with pytest.raises(InputError, match=message):
            align_segments(*arguments, **options)


@pytest.mark.slow
def test_real_speech_with_each_kind_of_flaw(data):
    corpus = benchmark.read_corpus(data)
    for flaws in [each for each in benchmark.CASES if each.is_judged]:
        problem = benchmark.make_problem(corpus, flaws, seed=7)
        found = align_segments(problem.log_probs, problem.segments)
        assert benchmark.is_good(benchmark.count_errors(problem, found)), flaws.name
    assert not benchmark.is_good(benchmark.count_errors(problem, benchmark.strictly(problem)))
