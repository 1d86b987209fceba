"""The transcription example, with a model that hears a tone for each letter."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("tqdm")
soundfile = pytest.importorskip("soundfile")
pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))

from tests.support.tone_model import RATE, letter_tokenizer, save_model, speak  # noqa: E402

main = runpy.run_path(str(EXAMPLES / "transcribe.py"))["main"]
TOKENS = [*"ETONW|", "<unk>", "<pad>"]
BLANK, GAP = TOKENS.index("<pad>"), TOKENS.index("|")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_model(folder, letter_tokenizer(folder, TOKENS), len(TOKENS), BLANK, edges=True)


@pytest.fixture
def run(model, tmp_path, monkeypatch, capfd):
    """Return a function that runs the example, and returns its status, output and notes."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main([*arguments, "--model", model]), *capfd.readouterr())


def record(name, text):
    samples, times = speak([[*map(TOKENS.index, word)] for word in text.split()], BLANK, [GAP])
    soundfile.write(name, samples, RATE)
    return times


def test_each_file_gets_a_line_and_an_unreadable_one_stops_no_other(run):
    record("a.wav", "NOT TWO")
    record("é.flac", "TEN")
    status, out, notes = run("a.wav", "missing.wav", "é.flac")
    assert (status, out) == (1, "a.wav\tNOT TWO\né.flac\tTEN\n")
    assert "missing.wav" in notes


def test_json_has_the_words_times(run):
    times = record("a.wav", "ONE TWO TEN")
    words = json.loads(run("a.wav", "--json")[1])["words"]
    assert [word["word"] for word in words] == ["ONE", "TWO", "TEN"]
    np.testing.assert_allclose([(word["start"], word["end"]) for word in words], times, atol=0.041)


def test_the_language_model_and_hotwords_change_the_words(run):
    record("a.wav", "TEN")
    Path("lm.arpa").write_text(
        "\\data\\\nngram 1=3\n\\1-grams:\n-1 </s>\n-1 TON\n-50 TEN\n\\end\\\n"
    )
    Path("hot.txt").write_bytes("\ufeffwon\r\n\r\n".encode())
    wide = "--beam", "200"
    assert run("a.wav", "--lm", "lm.arpa", "--lm-weight", "1", *wide)[1] == "a.wav\tTON\n"
    for option in ["--hotwords", "won"], ["--hotwords-file", "hot.txt"]:
        assert "WON" in run("a.wav", *option, "--hotword-weight", "150", *wide)[1]


def test_a_missing_language_model_is_named(run):
    with pytest.raises(SystemExit, match=r"error: no\.arpa"):
        run("a.wav", "--lm", "no.arpa")
