"""What a decoder must find, by enumerating every path."""

import functools
import math

import pytest
import torch

from lattice.decode import LanguageModel
from tests.support.arpa import back_off_score
from tests.support.relations import paths

NO_BEAM = {"beam": math.inf, "max_active": None}


def hears(heard, tokens, rivals=None, blank=0, lead=10.0):
    """Return [1, T, C] scores that give the blank and then each token a `lead` over the rest.

    `rivals` maps places in `heard` to tokens that are 1 behind. Tokens are names or columns.
    """
    column = {name: at for at, name in enumerate(tokens)}
    scores = torch.zeros(2 * len(heard) + 1, len(tokens), dtype=torch.float64)
    scores[::2, blank] = lead
    for at, token in enumerate(heard):
        scores[2 * at + 1, column.get(token, token)] = lead
    for at, token in (rivals or {}).items():
        scores[2 * at + 1, column[token]] = lead - 1
    return scores[None].log_softmax(2)


def first(decoder, scores, **options):
    return decoder(scores, **options)[0][0]


def model_of(folder, text):
    (folder / "lm.arpa").write_text(text, encoding="utf-8")
    return LanguageModel(folder / "lm.arpa")


def word_scores(words, arpa=None, lm_weight=1.0, word_score=0.0, hotwords=None):
    """Return all that a hypothesis scores besides its path."""
    score = word_score * len(words) + (lm_weight * back_off_score(arpa, words) if arpa else 0)
    for text, bonus in (hotwords or {}).items():
        phrase = tuple(text.split())
        score += bonus * sum(words[at : at + len(phrase)] == phrase for at in range(len(words)))
    return score


def best_of(ways):
    """`ways` are words, a score and any details. Return the best's score and details, by words."""
    best = {}
    for words, score, details in ways:
        if score > best.get(words, (-math.inf,))[0] + 1e-9:
            best[words] = score, [details]
        elif words in best and score > best[words][0] - 1e-9:
            best[words][1].append(details)
    return best


def check_hypotheses(found, best, count, details):
    """`details` returns those of a hypothesis."""
    scores = sorted((score for score, _ in best.values()), reverse=True)[:count]
    assert [each.score for each in found] == pytest.approx(scores, abs=1e-8)
    assert len({each.text for each in found}) == len(found)
    for each in found:
        score, allowed = best[tuple(each.words)]
        assert (each.score, each.is_final) == (pytest.approx(score, abs=1e-8), True)
        assert details(each) in allowed
        assert len(each.confidences) == len(each.words)
        assert all(0 <= confidence <= 1 for confidence in each.confidences)


def lattice_paths(graph):
    """Return each path's score by its words."""
    assert (graph.src < graph.dst).all()
    listed = paths(graph, graph.num_states)
    found = {tuple(graph.symbols.decode(labels)): weight for labels, _, weight in listed}
    assert len(found) == len(listed)
    return found


def edits(words, truth):
    """Return the edit distance, from its definition."""

    @functools.cache
    def rest(i, j):
        if i == len(words) or j == len(truth):
            return len(words) - i + len(truth) - j
        return min(
            rest(i + 1, j + 1) + (words[i] != truth[j]), rest(i + 1, j) + 1, rest(i, j + 1) + 1
        )

    return rest(0, 0)
