"""`ctc_decoder`."""

import itertools
import math
import pickle
import re

import numpy as np
import pytest
import torch

from lattice import InputError
from lattice.decode import ctc_decoder, mwer_loss
from lattice.graphs import Lexicon
from tests.support.arpa import random_arpa
from tests.support.decoding import (
    NO_BEAM,
    best_of,
    check_hypotheses,
    lattice_paths,
    model_of,
    word_scores,
)

pytestmark = pytest.mark.filterwarnings("error")
WORDS = ["a", "ab", "bb", "aba"]
TOKENS = {
    "letters": ["<pad>", "|", "a", "b", "<s>"],
    "spaces": ["", "a", " ", "b"],
    "sentencepiece": ["<blk>", "▁a", "b", "▁", "ab", "▁bb"],
    "wordpiece": ["[PAD]", "a", "##b", "##ba", "bb"],
}
WEIGHTS = {"lm_weight": 0.6, "word_score": 0.4}


def alignments(scores):
    """Yield the score of each, and each run of a token but the blank: its column, start and end."""
    table = scores.tolist()
    for path in itertools.product(range(scores.shape[1]), repeat=len(table)):
        starts = [at for at in range(len(path)) if at == 0 or path[at] != path[at - 1]]
        runs = [(path[at], at, end) for at, end in itertools.pairwise([*starts, len(path)])]
        score = sum(row[column] for row, column in zip(table, path, strict=True))
        yield score, [run for run in runs if run[0]]


def read_runs(runs, tokens):
    """Return the words and their spans, by joining the tokens into a text."""
    text, steps = "", []
    for column, start, end in runs:
        piece = re.sub("<.*>", "", tokens[column]).replace("|", " ").replace("▁", " ")
        piece = f" {piece}".replace(" ##", "") if "##b" in tokens else piece
        text, steps = text + piece, steps + [(start, end)] * len(piece)
    words = list(re.finditer(r"\S+", text))
    spans = [(steps[each.start()][0], steps[each.end() - 1][1]) for each in words]
    return tuple(each[0] for each in words), spans


def unigram_arpa(words):
    """Every word is as likely as `<unk>`, which so needs no scaling. The longer n-grams differ."""
    text = random_arpa(np.random.default_rng(len(words)), 3, [*words, "<unk>"])
    head, tail = text.split("\\2-grams:")
    head = re.sub(r"(?m)^-\S+(\t\S+).*$", r"-0.5\1\t-0.25", head)
    return f"{head}\\2-grams:{tail}"


def check(decoder, scores, best, hotwords=(), details=lambda each: each.spans):
    for count in 1, 30:
        (found,) = decoder(scores[None], nbest=count, hotwords=hotwords)
        check_hypotheses(found, best, count, details)
    (words,) = decoder.lattices(scores[None], hotwords=hotwords)
    assert lattice_paths(words) == pytest.approx({key: best[key][0] for key in best})


@pytest.mark.parametrize("kind", TOKENS)
@pytest.mark.parametrize("knows", ["nothing", "lm", "list", "lm and hotwords", "list and hotwords"])
def test_without_a_beam_the_n_best_are_those_of_all_alignments(tmp_path, kind, knows):
    tokens, arpa = TOKENS[kind], unigram_arpa(WORDS) if "lm" in knows else None
    hotwords = {"abb": 3.0, "a a": 1.0, "ab": -0.5, "bb abb": 2.0} if "hot" in knows else {}
    named = {*WORDS, *" ".join(hotwords).split()}
    decoder = ctc_decoder(
        tokens,
        model_of(tmp_path, arpa) if arpa else None,
        lexicon=WORDS if "list" in knows else None,
        unknown_score=-0.3,
        **WEIGHTS,
        **NO_BEAM,
    )
    penalty = -math.inf if "list" in knows else -0.3 if arpa else 0
    for steps in 0, 1, 3, 9 - len(tokens) + (len(tokens) > 4):
        scores, ways = torch.randn(steps, len(tokens), dtype=torch.float64), []
        for score, runs in alignments(scores):
            words, spans = read_runs(runs, tokens)
            others = sum(penalty * len(word) for word in words if word not in named)
            total = score + others + word_scores(words, arpa, hotwords=hotwords, **WEIGHTS)
            labels = [column for column, *_ in runs if tokens[column] != "<s>"]
            ways.append((words, total, (spans, labels)))
        check(decoder, scores, best_of(ways), hotwords, lambda h: (h.spans, h.output_labels))


def segmentations(columns, spellings):
    """Yield the words and the weight of each way to cut `columns` into `spellings`."""
    if not columns:
        yield (), 0.0
    for word, spelling, weight in spellings:
        if columns[: len(spelling)] == spelling:
            for words, rest in segmentations(columns[len(spelling) :], spellings):
                yield ((word, *words) if word else words), weight + rest


@pytest.mark.parametrize("silence", [None, "S"])
def test_a_lexicon_of_phones_with_homophones(tmp_path, silence):
    tokens, arpa = ["<blk>", "X", "Y", "S"], unigram_arpa(WORDS)
    lexicon = Lexicon(
        {"a": "X", "ab": {"X Y": 3, "Y": 1}, "bb": "X Y", "aba": "X X"}, silence=silence
    )
    spellings = [("a", [1], 0), ("ab", [1, 2], math.log(0.75)), ("ab", [2], math.log(0.25))]
    spellings += [("bb", [1, 2], 0), ("aba", [1, 1], 0), *[("", [3], 0)] * bool(silence)]
    decoder = ctc_decoder(tokens, model_of(tmp_path, arpa), lexicon=lexicon, **WEIGHTS, **NO_BEAM)
    scores, hotwords = torch.randn(5, 4, dtype=torch.float64), {"bb": 1.0, "a ab": 2.0}
    best = best_of(
        (words, score + weight + word_scores(words, arpa, hotwords=hotwords, **WEIGHTS), None)
        for score, runs in alignments(scores)
        for words, weight in segmentations([run[0] for run in runs], spellings)
    )
    check(decoder, scores, best, hotwords, lambda _: None)


def said(text, tokens, doubt=-9.0):
    """Return [1, T, C] scores that favour one token of `text` at each step."""
    columns = torch.tensor([list(tokens).index(each) for each in text])
    return (doubt * (1 - torch.eye(len(tokens))[columns]))[None].log_softmax(2)


def test_a_flashlight_lexicon_file(tmp_path):
    (tmp_path / "lexicon").write_text("ab\ta b |\nB\tb |\nc\tc |\n")
    with pytest.warns(UserWarning, match="1 words of lexicon, such as 'c', for want of 'c'"):
        decoder = ctc_decoder("-|ab", lexicon=tmp_path / "lexicon")
    assert decoder(said("ab|b", "-|ab"))[0][0].text == "ab B"
    assert decoder(said("ba|b", "-|ab"), hotwords="ba")[0][0].text == "ba B"
    ((best,),) = ctc_decoder("-|ab", lexicon=["abab"])(torch.eye(4)[None, 2:].log())
    assert (best.text, best.is_final) == ("ab", False)


def test_text_without_spaces(tmp_path):
    tokens, scores = "-你好吗", said("你好-吗", "-你好吗")
    with pytest.raises(InputError, match=r"word_delimiter is '.', which is not among the tokens"):
        ctc_decoder("-abc")
    decoder = ctc_decoder(tokens)
    ((best,),) = decoder(scores, hotwords={"好吗": 2})
    assert (best.words, best.spans) == (["你", "好", "吗"], [(0, 1), (1, 2), (3, 4)])
    assert best.score == pytest.approx(decoder(scores)[0][0].score + 2)
    lm = model_of(tmp_path, unigram_arpa(["你好", "吗"]))
    assert ctc_decoder(tokens, lm, word_delimiter=None)(scores)[0][0].words == ["你好", "吗"]


@pytest.mark.parametrize("delimiter", ["|", None])
@pytest.mark.parametrize("mark", ["|", "▁", " "])
def test_text_without_spaces_among_tokens_that_mark_words(tmp_path, mark, delimiter):
    tokens, lm = (
        ["-", mark, *"你好北京背ok"],
        model_of(tmp_path, unigram_arpa(["你好", "北京", "ok"])),
    )
    scores = said(["你", "好", "背", "京", mark, "o", "k"], tokens)
    scores[0, 2, tokens.index("北")] = -0.5
    decoder = ctc_decoder(tokens, lm, word_delimiter=delimiter, word_score=0)
    assert decoder(scores)[0][0].words == ["你好", "北京", "ok"]
    plain = ctc_decoder(tokens, word_delimiter=None)
    assert plain(scores, hotwords=["北京"])[0][0].words == [*"你好北京", "ok"]


def test_bytes_are_decoded():
    tokens = ["<blk>", "▁caf", "<0xC3>", "<0xA9>", "<0x21>", "<0x20>"]
    decoder, scores = ctc_decoder(tokens), said([*tokens[1:], "<0xC3>"], tokens, -30)
    assert decoder(scores)[0][0].words == ["café!", "\ufffd"]
    assert list(lattice_paths(decoder.lattices(scores)[0])) == [("café!", "\ufffd")]


def test_a_hotword_outside_the_lexicon_has_its_own_probability(tmp_path):
    lm = model_of(tmp_path, random_arpa(np.random.default_rng(0), 2, [*WORDS, "<unk>"]))
    scores = said("a|aba|ab", "-|ab")
    whole, less = (ctc_decoder("-|ab", lm, lexicon=words) for words in (WORDS, WORDS[:-1]))
    (expected,), (found,) = (each(scores, hotwords={"aba": 3})[0] for each in (whole, less))
    assert (found.text, found.score) == ("a aba ab", pytest.approx(expected.score))


def test_a_short_hotword_gets_a_small_bonus():
    decoder, scores = ctc_decoder("-|ab"), said("a|ababa-ab", "-|ab")
    plain = decoder(scores)[0][0].score
    for hotword, bonus in ("a", 2), ("ababaab", 12):
        assert decoder(scores, hotwords=[hotword])[0][0].score == pytest.approx(plain + bonus)
    flat = ctc_decoder("-|ab", hotword_weight=3)
    assert flat(scores, hotwords=["a"])[0][0].score == pytest.approx(plain + 3)


@pytest.mark.parametrize("lists", [[["aa", "b"], [], ["bb"]], [{"aa": 5}, [("a", 1), "b"], ()]])
def test_each_sequence_may_have_its_own_hotwords(lists):
    decoder, scores = ctc_decoder("-|ab"), torch.randn(3, 9, 4)
    alone = [decoder(row[None], hotwords=own)[0] for row, own in zip(scores, lists, strict=True)]
    assert decoder(scores, hotwords=lists) == alone != decoder(scores)
    with pytest.raises(InputError, match="hotwords has 3 lists, but the batch has 2"):
        decoder(scores[:2], hotwords=lists)


@pytest.mark.parametrize("scale", [0, 1])
def test_a_vast_lattice_is_narrowed_with_a_warning(monkeypatch, scale):
    """With a scale of 0, all hypotheses tie."""
    monkeypatch.setattr("lattice.decode.decoding._LATTICE_WORK", 300)
    monkeypatch.setattr("lattice.decode.decoding._LATTICE_WORK_FOR_EACH_STEP", 0)
    decoder, scores = ctc_decoder("-|ab", **NO_BEAM), scale * torch.randn(1, 9, 4).double()
    every = {tuple(each.words): each.score for each in decoder(scores, nbest=10**6)[0]}
    with pytest.warns(UserWarning, match="narrower one, down to") as caught:
        found = lattice_paths(decoder.lattices(scores)[0])
    beam = float(re.search(r"down to ([\d.]+)", str(caught[0].message))[1])
    with pytest.raises(InputError, match="would be vast: pass beam="):
        decoder.lattices(scores, beam=100)
    assert 1 < len(found) < len(every)
    assert all(score <= every[words] + 1e-9 for words, score in found.items())
    near = {key: score for key, score in every.items() if score > max(every.values()) - beam}
    assert {words: found[words] for words in near} == pytest.approx(near)
    if scale:
        assert lattice_paths(decoder.lattices(scores, beam=beam)[0]) == found


@pytest.mark.parametrize("tokens", [["-", "|", "é"], ["-", "|", "e", "\u0301"]])
@pytest.mark.parametrize("word", ["é", "e\u0301"])
def test_accents_match_however_they_are_stored(tmp_path, tokens, word):
    decoder = ctc_decoder(tokens, model_of(tmp_path, unigram_arpa([word])), unknown_score=-math.inf)
    scores = said(tokens[2:], tokens)
    ((best,),) = decoder(scores)
    assert best.words == [word]
    assert decoder(scores, hotwords={"é": 1})[0][0].score == pytest.approx(best.score + 1)


def test_a_word_that_the_model_lacks_is_spelled_even_without_unk(tmp_path):
    lm = model_of(tmp_path, random_arpa(np.random.default_rng(0), 2))
    assert "<unk>" not in (tmp_path / "lm.arpa").read_text()
    assert ctc_decoder("-|ab", lm)(said("a|bab|b", "-|ab", -20))[0][0].text == "a bab b"


def test_a_hotword_survives_a_little_outside_the_beam():
    tokens, scores = "-|abcd", said("abab|ab", "-|abcd", -1)
    decoder = ctc_decoder(tokens, beam=3)
    assert decoder(scores, hotwords={"cdcd": 20})[0][0].text == "cdcd ab"
    unfinished = ctc_decoder(tokens)(scores, hotwords=["ababcdcd", "abab cdcdcd"])
    assert unfinished[0][0].score == pytest.approx(decoder(scores)[0][0].score)


def test_a_close_rival_lowers_only_its_own_words_confidence():
    tokens, scores = "-|ab", said("ab|a-|b", "-|ab", -30)
    scores[0, 3, 2:] = torch.tensor([0.55, 0.45]).log()
    first, second = ctc_decoder(tokens)(scores, nbest=2)[0]
    assert (first.text, second.text) == ("ab a b", "ab b b")
    assert first.confidences[::2] == second.confidences[::2] == pytest.approx([1, 1])
    assert 0 < second.confidences[1] < first.confidences[1] < 0.55


def test_thousands_of_pieces_give_the_greedy_result():
    tokens = ["<blk>", *(f"{'▁' * (at % 2)}{at:x}." for at in range(3000))]
    scores = torch.randn(2, 40, len(tokens)).log_softmax(2)
    for (best,), row in zip(ctc_decoder(tokens)(scores), scores, strict=True):
        assert best.output_labels == [c for c in row.argmax(1).unique_consecutive().tolist() if c]
        assert best.score == pytest.approx(row.amax(1).sum().item())
    assert ctc_decoder(tokens).lattices(scores[:1], beam=0.1)[0].num_arcs


def test_ways_to_name_the_tokens_and_the_blank():
    scores = said("a-a|b", "|ab-")
    decoders = [ctc_decoder("|ab-", blank=blank) for blank in (3, -1)]
    decoders += [ctc_decoder("|ab", blank=3), ctc_decoder({"b": 2, "|": 0, "a": 1}, blank=3)]
    for decoder in *decoders, pickle.loads(pickle.dumps(decoders[2])):
        assert decoder(scores)[0][0].text == "aa b"


def test_mistakes_are_named(tmp_path):
    lm, decoder = model_of(tmp_path, unigram_arpa(WORDS)), ctc_decoder("-|ab")
    of_letters = model_of(tmp_path, unigram_arpa(["|", "a", "b"]))
    with pytest.raises(AttributeError, match="beam"):
        decoder.beam = 5
    for call, message in [
        (lambda: decoder(torch.zeros(1, 2, 5)), "scores has 5 columns, but there are 4 tokens"),
        (lambda: decoder.stream().feed(torch.zeros(2, 3)), "chunk has 3 columns, but there are 4"),
        (lambda: ctc_decoder("-|xy", lm), "the tokens cannot spell any word of lm"),
        (lambda: ctc_decoder("-|ab", blank=5), "blank is 5"),
        (lambda: ctc_decoder("-|ab", beam=0), "beam is 0, but must be positive"),
        (lambda: ctc_decoder("-|ab", unknown_score=math.inf), "unknown_score is inf"),
        (lambda: ctc_decoder("-|ab", lexicon=[]), r"lexicon is \[\]"),
        (lambda: ctc_decoder("facebook/wav2vec2-base"), "which is no file"),
        (lambda: ctc_decoder({"a": 0, "b": 2}), "none has column 1"),
        (lambda: ctc_decoder(["a", 3]), r"tokens\[1\] is 3"),
        (lambda: ctc_decoder([]), "tokens is empty"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    scores, two = said("ab", "-|ab"), said("a|b", "-|ab")
    for call, message in [
        (lambda: decoder(scores.exp()), "scores holds probabilities"),
        (lambda: decoder(scores.exp().half()), "scores holds probabilities"),
        (lambda: decoder.stream().feed(scores[0, :1].exp().bfloat16()), "chunk holds probab"),
        (lambda: mwer_loss(scores.exp(), decoder(scores), ["ab"]), "log_probs holds probab"),
        (lambda: ctc_decoder(["a", "|", "<pad>"], blank=0), "pass blank=2"),
        (lambda: ctc_decoder(["'", "|", "a", ""], blank=0), "pass blank=3"),
        (lambda: mwer_loss(two, decoder(two), ["A B"]), "differ in letter case"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    for call, message in [
        (lambda: decoder(scores, hotwords=["a", "a c"]), "spell the hotword 'a c'; left out: 1"),
        (lambda: ctc_decoder(["-", "▁a", "bb"])(scores[..., :3], hotwords=["ab"]), "hotword 'ab'"),
        (lambda: ctc_decoder("-|a", lm), "cannot spell 3 words of lm"),
    ]:
        with pytest.warns(UserWarning, match=message):
            call()
    with pytest.raises(InputError, match="lm is a model of tokens"):
        ctc_decoder("-|ab", of_letters)
