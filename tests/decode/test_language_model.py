import functools
import gzip
import io
import math
import pickle
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from lattice import InputError
from lattice.decode import LanguageModel, ctc_decoder
from tests.support.arpa import back_off_score, random_arpa, short_sentences
from tests.support.decoding import model_of
from tests.support.relations import as_users_save

pytestmark = pytest.mark.filterwarnings("error")
TRIGRAM = random_arpa(np.random.default_rng(0), 3, ["a", "é", "<unk>"])


@pytest.mark.parametrize("order", [1, 2, 3, 6])
def test_scores_are_those_of_the_formats_definition(tmp_path, order):
    for seed in range(3):
        text = random_arpa(np.random.default_rng(seed), order, ["a", "<unk>"])
        lm = model_of(tmp_path, text)
        assert lm.order == order
        for words in short_sentences(["a", "z", "<s>"], 5):
            assert lm.score(words) == pytest.approx(back_off_score(text, words), abs=1e-12)


def test_a_real_model(data):
    path, rng = data / "formats/arpa/test_lm.arpa", np.random.default_rng(0)
    lm, text = LanguageModel(path), path.read_text()
    rows = [row.split()[1:] for row in text.split("3-grams:")[1].splitlines()]
    rows = [[word for word in row if "s>" not in word] for row in rows]
    for i, j in rng.integers(len(rows), size=(99, 2)):
        assert lm.score(rows[i] + rows[j]) == pytest.approx(back_off_score(text, rows[i] + rows[j]))


def test_words_and_those_that_it_lacks(tmp_path):
    lm = model_of(tmp_path, "\\data\\\nngram 1=2\n\\1-grams:\n-1 é\n-2 </s>\n\\end\\\n")
    assert lm.words == ["é", "</s>", "<s>", "<unk>"]
    assert ["é" in lm, "e\u0301" in lm, "e" in lm, 3 in lm] == [True, True, False, False]
    assert lm.score("e\u0301  z") == pytest.approx(-103 * math.log(10))
    with pytest.raises(InputError, match="the word 3 must be a string"):
        lm.score([3])


def test_files_as_users_save_them(tmp_path):
    expected = model_of(tmp_path, TRIGRAM).score("a é z")
    for content in *as_users_save(TRIGRAM), gzip.compress(TRIGRAM.encode()):
        (tmp_path / "lm").write_bytes(content)
        assert LanguageModel(tmp_path / "lm").score("a é z") == expected
    (tmp_path / "lm").write_bytes(TRIGRAM.encode("cp850"))
    assert LanguageModel(tmp_path / "lm", encoding="cp850").score("a é z") == expected


def test_a_kenlm_binary_is_named(tmp_path):
    (tmp_path / "lm.bin").write_bytes(b"mmap lm http://kheafield.com/code format version 5\n\0")
    with pytest.raises(InputError, match=r"lm\.bin: this is KenLM's binary form: use the ARPA"):
        LanguageModel(tmp_path / "lm.bin")


def test_pickles(tmp_path):
    lm, file = model_of(tmp_path, TRIGRAM), io.BytesIO()
    torch.save(lm, file)
    file.seek(0)
    for loaded in torch.load(file, weights_only=True), pickle.loads(pickle.dumps(lm)):
        assert repr(loaded) == repr(lm)
        assert all(loaded.score(each) == lm.score(each) for each in short_sentences("aéz", 3))
    with pytest.raises(InputError, match="language model was saved in format 2"):
        lm.__setstate__({**lm.__getstate__(), "version": 2})


@pytest.mark.parametrize("order", [1, 2, 4])
def test_steps_add_up_to_the_score_and_a_written_file_keeps_it(tmp_path, order):
    for seed in range(3):
        text = random_arpa(np.random.default_rng(seed), order, ["a", "é"])
        lm = model_of(tmp_path, re.sub(r"\t(?=\d)", "\t-", text))  # No back-off may gain.
        lm.write(tmp_path / "again.gz")
        again = LanguageModel(tmp_path / "again.gz")
        for words in short_sentences("aéz", 4):
            total, state = 0.0, lm.start()
            for word in words:
                weight, state = lm.step(state, word)
                total += weight
            assert total + lm.end(state) == pytest.approx(lm.score(words))
            assert again.score(words) == pytest.approx(lm.score(words), abs=1e-5)
    with pytest.raises(InputError, match="state is 99999"):
        lm.step(99999, "a")


def test_a_step_is_the_words_own_probability(tmp_path):
    head = "\\data\\\nngram 1=2\nngram 2=0\n\\1-grams:\n"
    lm = model_of(tmp_path, f"{head}-1 a -0.5\n-2 </s>\n\\2-grams:\n\\end\\\n")
    weight, state = lm.step(lm.start(), "a")
    assert (weight, lm.end(state)) == pytest.approx((-math.log(10), -2.5 * math.log(10)))


def kneser_ney(sentences, order):
    """Return the probability of a word after a history, from the method's definition."""
    padded = [("<s>", *each, "</s>") for each in sentences]
    seen = Counter(
        each[at : at + n]
        for each in padded
        for n in range(1, order + 1)
        for at in range(len(each) - n + 1)
    )
    before = Counter(gram[1:] for gram in seen)
    count = {gram: before[gram] or times for gram, times in seen.items() if gram != ("<s>",)}

    @functools.cache
    def discounts(length):
        n = Counter(times for gram, times in count.items() if len(gram) == length)
        if all(n[k] for k in (1, 2, 3, 4)):
            found = [k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k] for k in (1, 2, 3)]
            if min(found) > 0:
                return found
        return [0.5, 1, 1.5]

    def probability(history, word):
        size = sum(len(gram) == 1 for gram in count) + 1
        lower = probability(history[1:], word) if history else 1 / size
        after = {gram[-1]: times for gram, times in count.items() if gram[:-1] == history}
        taken = {each: discounts(len(history) + 1)[min(after[each], 3) - 1] for each in after}
        own = after.get(word, 0) - taken.get(word, 0)
        return (own + sum(taken.values()) * lower) / sum(after.values()) if after else lower

    return probability


def random_sentences(count):
    rng = np.random.default_rng(count)
    return [[f"w{at % 40}" for at in rng.zipf(1.4, rng.integers(1, 6))] for _ in range(count)]


@pytest.mark.parametrize(("count", "order"), [(1, 9), (3, 1), (150, 1), (150, 2), (150, 4)])
def test_an_estimate_is_kneser_neys_and_adds_up_to_1(tmp_path, count, order):
    sentences = random_sentences(count)
    lm, expected = LanguageModel.estimate(sentences, order), kneser_ney(sentences, order)
    lm.write(tmp_path / "lm.arpa")
    text, again = (tmp_path / "lm.arpa").read_text(), LanguageModel(tmp_path / "lm.arpa")
    assert repr(again) == repr(lm) == repr(pickle.loads(pickle.dumps(lm)))
    for words in sentences[:5] + random_sentences(9):
        state, history = lm.start(), ("<s>",)
        for word in *words, "</s>":
            total = sum(math.exp(lm.step(state, each)[0]) for each in lm.words)
            weight, state = lm.step(state, word)
            wanted = expected(history[max(len(history) - order + 1, 0) :], word)
            assert (total, math.exp(weight)) == pytest.approx((1, wanted), abs=1e-12)
            history += (word,)
        assert back_off_score(text, words) == pytest.approx(lm.score(words), abs=1e-5)


def test_kenlm_reads_an_estimate(tmp_path):
    kenlm = pytest.importorskip("kenlm")
    lm = LanguageModel.estimate(random_sentences(500))
    lm.write(tmp_path / "lm.arpa")
    theirs = kenlm.Model(str(tmp_path / "lm.arpa"))
    for text in map(" ".join, [*random_sentences(99), ["new", "w1"]]):
        assert theirs.score(text) * math.log(10) == pytest.approx(lm.score(text), abs=1e-4)


def test_training_text_as_users_save_it(tmp_path):
    text, path = "a é b\nb a\né\n", tmp_path / "text"
    expected = LanguageModel.estimate(text.splitlines()).score("a é z")
    for content in *as_users_save(text), "<s> a é b </s>\n\nb a\ne\u0301".encode():
        path.write_bytes(content)
        assert LanguageModel.estimate(path).score("a é z") == expected
    for sentences, message in [
        (["", " "], "there are no words"),
        (["a", "a </s> <s> b"], r"sentences\[1\] has <s> or </s>"),
        ([list("a b")], "the word ' ' is empty or holds a space"),
        ([[1, 2]], "the word 1 must be a string"),
    ]:
        with pytest.raises(InputError, match=message):
            LanguageModel.estimate(sentences)


@pytest.mark.slow
def test_the_docs_rescoring_scores_with_a_causal_model():
    transformers = pytest.importorskip("transformers")
    page = (Path(__file__).parents[2] / "docs/decoding.md").read_text(encoding="utf-8")
    names = {"torch": torch}
    exec(re.search(r"def rescored.*?(?=```)", page, re.DOTALL)[0], names)
    torch.manual_seed(0)
    tokenizer = transformers.ByT5Tokenizer(bos_token="<unk>")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 2, "eos_token_id": 1}
    config = transformers.GPT2Config(vocab_size=len(tokenizer), initializer_range=1.0, **sizes)
    model = transformers.GPT2LMHeadModel(config).eval()
    found = ctc_decoder("-|ab")(torch.randn(1, 6, 4).log_softmax(2), nbest=12)[0]

    def score(each):
        ids = torch.tensor([2, *(byte + 3 for byte in each.text.encode()), 1])
        log_probs = model(ids[None]).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]]
        return each.acoustic_score + 0.5 * log_probs.sum().item() + 1.5 * len(each.words)

    expected = sorted(found, key=score, reverse=True)
    assert names["rescored"](found, model, tokenizer) == expected != found
