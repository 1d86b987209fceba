"""The alignment example, with models that hear a tone for each letter."""

import json
import re
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

for needed in "anyascii", "matplotlib", "num2words", "tqdm":
    pytest.importorskip(needed)
soundfile = pytest.importorskip("soundfile")
transformers = pytest.importorskip("transformers")
EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.insert(0, str(EXAMPLES))

from aligner.model import Model  # noqa: E402

from tests.support.tone_model import RATE, letter_tokenizer, save_model, speak  # noqa: E402

main = runpy.run_path(str(EXAMPLES / "align.py"))["main"]

VOCABULARIES = {
    "upper": ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETONW'"],
    "lower, blank last": [*"eton'w|", "<unk>", "[PAD]"],
    "no gap": [*"et", "<pad>", *"onw'"],
}
TEXT = '“Not” — 2 "née-one",\r\n\r\nwon\u2019t <$to^$>\\ 10.'
WORDS = ["“Not”", "2", '"née-one",', "won\u2019t", "<$to^$>\\", "10."]
SPOKEN = ["not", "two", "nee|one", "won't", "o|to|o", "ten"]  # Of "dollars" the models know "o".


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def make(tokens):
        folder = tmp_path_factory.mktemp("model")
        tokenizer = letter_tokenizer(folder, tokens)
        return save_model(folder, tokenizer, len(tokens), tokenizer.pad_token_id)

    return {name: make(tokens) for name, tokens in VOCABULARIES.items()}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(spoken=SPOKEN, text=TEXT, kind="upper", name="a.wav", rate=RATE, gains=(1,)):
    """Write the audio and a.txt, and return the words' true times."""
    label = {token.lower().strip("<>[]"): at for at, token in enumerate(VOCABULARIES[kind])}
    words = [[label[letter] for letter in word if letter in label] for word in spoken]
    samples, times = speak(words, label["pad"], [label["|"]] if "|" in label else [], rate)
    soundfile.write(name, np.outer(samples, gains), rate)
    Path("a.txt").write_bytes(text.encode("utf-8-sig"))
    return times


def aligned(model, *options, name="a.wav"):
    main([name, "a.txt", "--model", model, "-o", "out.json", *options])
    return json.loads(Path("out.json").read_bytes())["words"]


def require_times(words, times):
    """A frame on the edge of a tone may be heard as anything."""
    np.testing.assert_allclose([(word["start"], word["end"]) for word in words], times, atol=0.041)


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_words_get_their_times(models, kind):
    times = record(kind=kind)
    words = aligned(models[kind])
    assert [word["word"] for word in words] == WORDS
    require_times(words, times)
    assert all(0.5 < word["score"] <= 1 for word in words)


@pytest.mark.parametrize(
    ("name", "rate", "gains", "options"),
    [
        ("a.wav", 8000, (1,), []),
        ("a.flac", 44100, (1.5, 0.5), []),
        ("a.wav", 22050, (-1, 1, 0), ["--channel=2"]),
    ],
)
def test_any_rate_and_channels(models, name, rate, gains, options):
    times = record(name=name, rate=rate, gains=gains)
    require_times(aligned(models["upper"], *options, name=name), times)


def test_times_do_not_drift_over_a_hundred_windows(models):
    times = record(SPOKEN * 15, " ".join([TEXT] * 15), rate=44100)
    require_times(aligned(models["upper"], "--window=1.01"), times)
    assert times[-1][1] > 80


@pytest.mark.parametrize("size", [15_999, 16_000, 16_001, 16_081, 30_400, 50_017])
def test_windows_give_the_frames_of_one_pass(models, size):
    model, samples = Model(models["upper"]), torch.randn(size).numpy()
    whole = transformers.AutoModelForCTC.from_pretrained(models["upper"])
    expected = whole(torch.tensor(samples)[None]).logits[0, :, 4:].detach()
    found = model.scores(samples, list(range(4, 11)), window=1)[:, 2:]
    torch.testing.assert_close(found.log_softmax(1), expected.log_softmax(1), atol=1e-3, rtol=1e-3)


def test_a_word_without_letters_gets_the_speech_between_its_neighbours(models, capsys):
    times = record(["one", "wet|toe", "two"], "one ЩУ two")
    words = aligned(models["upper"])
    require_times(words, times)
    assert (words[1]["word"], words[1]["score"]) == ("ЩУ", 0)
    assert "note: the model cannot spell ЩУ" in capsys.readouterr().err


def test_a_model_of_word_pieces(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    pieces = ["<unk>", "▁", *"notwe", "▁no", "▁t", "wo", "<pad>"]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram([(each, -1.0) for each in pieces], 0))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>")
    samples, times = speak([[7, 4], [8, 9], [8, 6, 2]], blank=10, gap=[])
    soundfile.write("a.wav", samples, RATE)
    Path("a.txt").write_text("Not 2, TEN!")
    require_times(aligned(save_model(tmp_path / "model", tokenizer, len(pieces), 10)), times)


def test_all_formats_hold_the_same_words(models, capsys):
    name = ";; my talk.wav"
    record(name=name)
    options = "-o", "out.TextGrid", "-o", "out.ctm", "--picture", "out.svg", "--picture-from=3"
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        words = [tuple(word.values()) for word in aligned(models["upper"], *options, name=name)]

    lines = [line.split(" ") for line in Path("out.ctm").read_text("utf-8").splitlines()]
    assert {tuple(line[:2]) for line in lines} == {("_;_my_talk", "1")}
    assert words == [
        (word, float(start), round(float(start) + float(length), 3), float(score))
        for _, _, start, length, word, score in lines
    ]

    grid = Path("out.TextGrid").read_text("utf-8")
    intervals = re.findall(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "((?:[^"]|"")*)"\n', grid)
    assert f"intervals: size = {len(intervals)}\n" in grid
    starts, ends = ([float(interval[at]) for interval in intervals] for at in (0, 1))
    assert [*starts, soundfile.info(name).duration] == [0, *ends]
    assert [word[:3] for word in words] == [
        (text.replace('""', '"'), float(start), float(end))
        for start, end, text in intervals
        if text
    ]

    drawn = {text.text for text in ElementTree.parse("out.svg").findall(".//{*}text")}
    assert drawn & set(WORDS) == set(WORDS[3:])

    assert capsys.readouterr().out == ""
    main([name, "a.txt", "--model", models["upper"]])
    printed = capsys.readouterr()
    assert printed.out == Path("out.ctm").read_text("utf-8") and "100%" in printed.err


def test_a_very_short_recording(models):
    soundfile.write("a.wav", np.full(700, 0.1), RATE)
    Path("a.txt").write_text("O!")
    (word,) = aligned(models["upper"], "--picture=out.png")
    assert 0 <= word["start"] < word["end"] <= 700 / RATE


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("one " * 100, [], r"too long for the audio: .* 8\.00 s, but the audio has 0\.92 s"),
        ("— ...\n", [], "the transcript has no words"),
        ("ЩУ", [], r"can spell no word of the transcript \(ЩУ\).*--model"),
        ("one", ["-o", "out.srt"], r"out\.srt: the name must end in \.ctm"),
        ("one", ["-o", "absent/out.ctm"], "a folder that exists"),
        ("one", ["-o", "a.txt", "--format=ctm"], r"a\.txt: this is an input"),
        ("one", ["--picture-from=9"], "--picture-from is 9"),
        ("one", ["--channel=2"], r"a\.wav has channels 1 to 1"),
        ("one", ["--encoding=ascii"], r"a\.txt: line 1: .* is not text in ascii"),
        ("one", ["--window=nan"], "--window is nan"),
        ("one", ["--device=abacus"], "--device is 'abacus'"),
        ("one", ["--model=./absent"], "no such folder"),
        ("one", ["--model=."], "not loadable as a CTC model"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(models, text, options, message):
    record(["one"], text)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        aligned(models["upper"], *options)
    assert sorted(path.name for path in Path().iterdir()) == ["a.txt", "a.wav"]


def test_bad_audio_is_named(models):
    record()
    soundfile.write("empty.wav", [], RATE)
    soundfile.write("nan.wav", [0.1, np.nan], RATE, subtype="FLOAT")
    faults = {
        "absent": "No such",
        "a.txt": "not readable",
        "empty.wav": "no sound",
        "nan.wav": "NaN",
    }
    for name, message in faults.items():
        with pytest.raises(SystemExit, match=f"error: {name}: .*{message}"):
            aligned(models["upper"], name=name)


def test_a_model_without_a_ctc_head_is_refused(models):
    record()
    transformers.AutoProcessor.from_pretrained(models["upper"]).save_pretrained("bare")
    transformers.AutoModel.from_pretrained(models["upper"]).save_pretrained("bare")
    with pytest.raises(SystemExit, match="has no CTC head"):
        aligned("bare")
