import itertools
import math
import pickle

import numpy as np
import pytest
import torch

from lattice import Graph, InputError
from lattice.decode import Decoder, ctc_decoder
from lattice.graphs import Lexicon, topologies
from tests.support.arpa import random_arpa
from tests.support.decoding import model_of

WORDS = ["a", "ab", "bb", "ba"]


@pytest.fixture(params=["letters", "lm", "graph"])
def decoder(request, tmp_path):
    lm = model_of(tmp_path, random_arpa(np.random.default_rng(0), 3, WORDS))
    if request.param != "graph":
        return ctc_decoder("-|ab", lm if request.param == "lm" else None)
    lexicon = Lexicon({word: list(word) for word in WORDS})
    return Decoder(topologies.chain().expand(lexicon.graph()), lm, beam=6)


def test_chunks_of_any_size_give_the_offline_result(decoder):
    """It is long enough for the trace to be cleaned, and to lose its furthest rivals."""
    scores, hotwords = (3 * torch.randn(6000, 4)).log_softmax(1), ["ab bb"]
    (expected,) = decoder(scores[None], nbest=4, hotwords=hotwords)
    assert decoder(scores[None], hotwords=hotwords) == [expected[:1]]
    for sizes in [6000], [1, 0, 7, 300, 2]:
        stream, at = decoder.stream(hotwords), 0
        for size in itertools.cycle(sizes):
            stream.feed(scores[at : (at := at + size)])
            if at >= len(scores):
                break
        assert stream.finish() == expected[:1]
        assert stream.finish(nbest=4) == expected


def test_a_partial_result_is_that_of_a_fresh_stream_and_never_changes(decoder, monkeypatch):
    monkeypatch.setattr("lattice.decode.stream._PASSAGE", 1)
    monkeypatch.setattr("lattice.decode.stream._MOST_MERGED", 6)
    scores, stream = (2 * torch.randn(150, 4)).log_softmax(1), decoder.stream()
    partial = [stream.feed(row[None]) for row in scores]
    for steps, found in enumerate(partial, start=1):
        expected = decoder.stream().feed(scores[:steps])
        for name in "text", "words", "output_labels", "score", "spans", "is_final":
            assert getattr(found, name) == getattr(expected, name)
    assert len(partial[-1].words) > 12
    assert pickle.loads(pickle.dumps(partial[-1])) == partial[-1]


def test_a_stream_goes_back_on_words_however_old():
    arcs = [(0, 0, 0), (1, 1, 0, -0.001), (1, 1, 1)]
    graph = Graph.from_arcs(arcs, start=[0, 1], final=[0, 1], output_labels=[7, 8, 9])
    stream = Decoder(graph).stream()
    for _ in range(20):
        early = stream.feed(torch.tensor([[0, -math.inf]] * 9))
    assert stream.feed(torch.tensor([[-math.inf, 0]])).output_labels == [8] * 180 + [9]
    assert early.output_labels == [7] * 180


def test_a_long_stream_holds_little_but_its_words():
    stream, scores = ctc_decoder("-|ab").stream(), (2 * torch.randn(5000, 4)).log_softmax(1)
    for _ in range(12):
        best = stream.feed(scores)
    assert len(stream._decoding.search.collect()) < len(best.output_labels) + 40_000


def test_a_refused_chunk_leaves_the_stream_as_it_was():
    decoder, scores = ctc_decoder("-|ab"), torch.randn(40_000, 4)
    stream, spoiled = decoder.stream(), scores.clone()
    spoiled[-1, 2] = math.nan
    with pytest.raises(InputError, match=r"chunk\[39999, 2\] is NaN"):
        stream.feed(spoiled)
    stream.feed(scores[:9])
    assert stream.finish() == decoder(scores[None, :9])[0]
    with pytest.raises(InputError, match="this stream is finished"):
        stream.feed(scores)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(stream)


def test_streams_without_steps_or_survivors():
    decoder = ctc_decoder("-|ab")
    assert [each.text for each in decoder.stream().finish()] == [""]
    stream = decoder.stream()
    assert stream.feed(torch.full((2, 4), -math.inf)).score == -math.inf
    assert stream.finish() == []
