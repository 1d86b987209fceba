"""The scores of a text that grows by one token at a time, against `ctc_decoder`'s."""

import numpy as np
import pytest
import torch

from lattice.decode import LanguageModel, ctc_decoder
from lattice.decode.text import Text
from lattice.decode.token_scorer import TokenScorer

TOKENS = ["<blk>", "<unk>", "▁a", "b", "▁", "Ab", ",", "天", "气", "天气b"]
SENTENCES = ["a ab b", "天气 天 a", "气 天天 abb", "b a"]


def without_commas(span, frames):
    """A word spans its tokens that have letters, or its first token if none has."""
    spoken = [at for at in range(*span) if TOKENS[frames[at]] not in ("<blk>", "<unk>", ",", "▁")]
    return (spoken[0], spoken[-1] + 1) if spoken else (span[0], span[0] + 1)


@pytest.mark.parametrize("kind", ["nothing", "word", "token", "lexicon"])
@pytest.mark.parametrize("hotwords", [[], ["ab", "a bbb", "天气"]])
def test_steps_add_up_to_the_decoders_score(kind, hotwords):
    options = {
        "nothing": {},
        "word": {"lm": LanguageModel.estimate(SENTENCES)},
        "token": {"lm": LanguageModel.estimate([TOKENS[2:], TOKENS[:1:-1]]), "lm_unit": "token"},
        "lexicon": {"lexicon": " ".join(SENTENCES).split()},
    }[kind]
    decoder, scorer = ctc_decoder(TOKENS, **options), TokenScorer(Text(TOKENS, **options), hotwords)
    assert scorer.is_indifferent == (kind == "nothing" and not hotwords)
    labels = np.random.default_rng(0).integers(1, len(TOKENS), (60, 5))
    states, totals = scorer.start(len(labels)), 0.0
    for tokens in labels.T:
        bonus, hope, states = scorer.extend(states, tokens)
        totals = totals + bonus
        assert (hope >= 0).all()
    totals += scorer.end(states)
    assert np.isfinite(totals).any()
    for row, total in zip(labels.tolist(), totals, strict=True):
        frames = [each for label in row for each in (label, 0)]
        (found,) = decoder(torch.eye(len(TOKENS))[None, frames].log(), hotwords=hotwords)
        if not found or not found[0].is_final:
            assert total == -np.inf
            continue
        made = scorer.hypothesis(row, range(0, 10, 2), range(1, 11, 2), [0.5] * 5, -3.0)
        assert (total, made.score + 3) == pytest.approx((found[0].score,) * 2)
        assert (made.acoustic_score, made.lm_score) == pytest.approx((-3, found[0].lm_score))
        assert (made.text, made.output_labels) == (found[0].text, found[0].output_labels)
        if made.words == found[0].words:
            assert made.spans == [without_commas(span, frames) for span in found[0].spans]
        assert made.confidences == [0.5] * len(made.words)
        unfinished = scorer.hypothesis(row, range(5), range(1, 6), [1] * 5, 0.0, is_final=False)
        assert (unfinished.text, unfinished.is_final) == (made.text, False)
