"""LF-MMI graphs of CMUdict and real sentences."""

import pytest
import torch

import lattice
from lattice.graphs import LFMMIGraphs, compose, read_lexicon
from lattice.losses import lfmmi_loss


@pytest.mark.slow
def test_every_held_out_sentence_has_a_numerator_and_keeps_the_bound(data):
    lexicon = read_lexicon(data / "language/cmudict.dict.gz", silence="SIL", unknown="<unk>")
    sentences = (data / "language/sentences.txt").read_text().lower().splitlines()
    graphs = LFMMIGraphs(lexicon, sentences[:1000], order=4, smooth=True, max_states=1500)
    assert 1498 <= graphs.denominator.num_states <= 1500
    assert len(graphs.numerators(sentences[1000:1500])) == 500
    short = [words for words in sentences[1000:] if len(words) < 60]
    batch = [words for words in short if any(x not in lexicon.words for x in words.split())][:8]
    numerators, scores = graphs.numerators(batch), torch.randn(8, 80, graphs.num_pdfs)
    expected = [graphs.topology.expand(compose(lexicon.spell(x), graphs._ngram)) for x in batch]
    torch.testing.assert_close(*(lattice.total_score(scores, x) for x in (numerators, expected)))
    # Scores that follow one of the numerator's paths bring the loss nearest to its bound.
    path = lattice.best_path(scores, numerators).labels
    sharp = 60.0 * torch.nn.functional.one_hot(path, graphs.num_pdfs) - 30
    losses = lfmmi_loss(sharp, [80] * 8, numerators, graphs.denominator, reduction="none") / 80
    assert losses.min() >= -1e-5
    assert losses.max() < 0.3
