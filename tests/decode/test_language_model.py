import gzip
import io
import math
import pickle

import numpy as np
import pytest
import torch

from lattice import InputError
from lattice.decode import LanguageModel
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
