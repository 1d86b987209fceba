"""Decoding a real model's scores for 50 clips of LibriSpeech."""

import json

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu

from lattice import Graph
from lattice.align import forced_align
from lattice.decode import Decoder, LanguageModel, ctc_decoder
from lattice.graphs import Lexicon, compose, topologies
from tests.support.decoding import edits, first

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tokens(data):
    return data / "librispeech/tokens.txt"


@pytest.fixture(scope="module")
def lm(data):
    return LanguageModel(data / "language/books4.arpa.gz")


@pytest.fixture(scope="module")
def clips(data):
    logits, lines = np.load(data / "librispeech/logits.npz"), data / "librispeech/transcripts.jsonl"
    return [
        {**clip, "scores": torch.tensor(logits[clip["id"]])[None].float().log_softmax(2)}
        for clip in map(json.loads, lines.read_text().splitlines())
    ]


def errors(decoder, clips, hotwords=None):
    found = (first(decoder, clip["scores"], hotwords=clip.get(hotwords)) for clip in clips)
    return sum(edits(a.words, b["text"].split()) for a, b in zip(found, clips, strict=True))


def test_word_errors(data, tokens, lm, clips):
    assert errors(ctc_decoder(tokens, lm), clips) <= 99
    assert errors(ctc_decoder(tokens, lm), clips, "hotwords") <= 76
    assert errors(ctc_decoder(tokens, hotword_weight=50), clips, "rare") <= 106
    assert errors(ctc_decoder(tokens, hotword_weight=100), clips, "rare") <= 123
    sentences = (data / "language/sentences.txt").read_text().splitlines()
    letters = LanguageModel.estimate([list(each.replace(" ", "|")) for each in sentences], 6)
    assert errors(ctc_decoder(tokens, letters, lm_unit="token"), clips) <= 118


def test_confidences_beat_the_mean_probability(tokens, lm, clips):
    decoder, is_right, confidences, means = ctc_decoder(tokens, lm), [], [], []
    for clip in clips:
        best = first(decoder, clip["scores"])
        frames = forced_align(clip["scores"], [best.output_labels])[1][0].exp()
        is_right += [word in clip["text"].split() for word in best.words]
        confidences += best.confidences
        means += [frames[start:end].mean().item() for start, end in best.spans]
    right = np.array(is_right)
    ours, plain = (
        mannwhitneyu(each[right], each[~right])[0] for each in np.array([confidences, means])
    )
    assert ours > plain


@pytest.mark.parametrize("has_lm", [False, True])
def test_unfinished_phrases_and_a_weightless_model_change_nothing(tokens, lm, clips, has_lm):
    decoder = ctc_decoder(tokens, lm if has_lm else None)
    weightless = ctc_decoder(tokens, lm, lm_weight=0, word_score=0)
    for clip in clips:
        plain, words = first(decoder, clip["scores"]), clip["text"].split()
        phrases = [" ".join([*words[at : at + 5], "ZEBRA"]) for at in range(0, len(words), 3)]
        phrases.append("THE STORIES REGARDING JOSEPH THERE ZEBRA")
        for hotwords in phrases, dict.fromkeys(phrases, 20):
            found = first(decoder, clip["scores"], hotwords=hotwords)
            assert (found.text, found.score) == (plain.text, pytest.approx(plain.score))
        assert has_lm or first(weightless, clip["scores"]) == plain


def test_a_grammar_gives_whole_sentences(tokens, clips):
    names = tokens.read_text().split()
    for half in clips[:25], clips[25:]:
        texts = [clip["text"] for clip in half]
        lexicon = Lexicon({word: [*word, "|"] for word in " ".join(texts).split()}, phones=names)
        arcs, finals = [], []
        for text in texts:
            for at, word in enumerate(text.split()):
                arcs.append((len(arcs) if at else 0, len(arcs) + 1, lexicon.words[word]))
            finals.append(len(arcs))
        grammar = Graph.from_arcs(arcs, final=finals, symbols=lexicon.words)
        decoder = Decoder(topologies.ctc().expand(compose(lexicon.graph(), grammar)))
        found = [first(decoder, clip["scores"]) for clip in half]
        assert [(each.text, each.is_final) for each in found] == [(text, True) for text in texts]
