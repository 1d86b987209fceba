"""`lattice align`, with models that hear a tone for each letter."""

import json
import re
import runpy
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from lattice.__main__ import main

for needed in "anyascii", "av", "matplotlib", "num2words", "praatio", "pysubs2", "tqdm", "webvtt":
    pytest.importorskip(needed)
soundfile = pytest.importorskip("soundfile")
transformers = pytest.importorskip("transformers")

from lattice.commands.speech.model import Model  # noqa: E402
from lattice.commands.speech.sound import Recording  # noqa: E402
from tests.support.tone_model import RATE, letter_tokenizer, save_model, speak  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples/align.py"
VOCABULARIES = {
    "upper": ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETONW'"],
    "lower, blank last": [*"eton'w|", "<unk>", "[PAD]"],
    "no gap": [*"et", "<pad>", *"onw'"],
}
PHONES = ["<pad>", "<unk>", "|", "k\u02b0", "a\u02d0", "t\u0283", "a", "t"]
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
    assert main(["align", name, "a.txt", "--model", model, "-o", "out.json", *options]) == 0
    return json.loads(Path("out.json").read_bytes())["words"]


def refusal(capsys, model, *options, name="a.wav"):
    assert main(["align", name, "a.txt", "--model", model, "-o", "out.json", *options]) == 1
    return capsys.readouterr().err


def require_times(words, times):
    """A frame on the edge of a tone may be heard as anything."""
    np.testing.assert_allclose([(word["start"], word["end"]) for word in words], times, atol=0.041)


@pytest.mark.parametrize("options", [[], ["--strict"]])
@pytest.mark.parametrize("kind", VOCABULARIES)
def test_words_get_their_times(models, kind, options, capsys):
    times = record(kind=kind)
    words = aligned(models[kind], *options)
    assert not re.search("is skipped|has no text", capsys.readouterr().err)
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
    soundfile.write("a.wav", samples, RATE, subtype="FLOAT")
    found = torch.cat([*model.listen(Recording(Path("a.wav")), window=1)])[:, 4:]
    torch.testing.assert_close(found.log_softmax(1), expected.log_softmax(1), atol=1e-3, rtol=1e-3)


def test_the_model_names_its_columns(models):
    model = Model(models["lower, blank last"])
    assert (model.tokens, model.blank, model.delimiter) == (
        VOCABULARIES["lower, blank last"],
        8,
        "|",
    )
    log_probs = model.hear(speak([[2, 3, 0]], blank=8, gap=[])[0])
    assert {model.tokens[at] for at in log_probs.argmax(1)} >= {*"one", "[PAD]"}
    torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(len(log_probs)))


def test_a_word_without_letters_gets_the_speech_between_its_neighbours(models, capsys):
    times = record(["one", "wet|toe", "two"], "one ЩУ two")
    words = aligned(models["upper"])
    require_times(words, times)
    assert (words[1]["word"], words[1]["score"]) == ("ЩУ", 0)
    assert "note: the model cannot spell ЩУ" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--strict"]])
@pytest.mark.parametrize("language", ["zh", "hi", "el-GR"])
def test_a_number_that_its_language_cannot_spell_is_noted(models, capsys, language, options):
    times = record(["wet", "one", "two"], "42 one two")
    require_times(aligned(models["upper"], "--language", language, *options), times)
    assert "note: the model cannot spell 42" in capsys.readouterr().err


def test_unspaced_words_need_no_delimiter(tmp_path):
    tokens = ["<pad>", "<unk>", "|", *"你好天气"]
    model = save_model(tmp_path, letter_tokenizer(tmp_path, tokens), len(tokens), 0)
    samples, times = speak([[3], [4], [5], [6]] * 3, blank=0, gap=[])
    soundfile.write("a.wav", samples, RATE)
    Path("a.txt").write_text("你好天气你好。天气你好天气。", "utf-8")
    words = aligned(model, "--language=zh")
    require_times(words, times)


@pytest.mark.parametrize("kind", ["letters", "phones"])
def test_tokens_of_several_characters(tmp_path, capsys, kind):
    tokenizer = letter_tokenizer(tmp_path, PHONES)
    if kind == "phones":  # This one expects spaces between the phones.
        options = {"do_phonemize": False, "word_delimiter_token": "|"}
        tokenizer = transformers.Wav2Vec2PhonemeCTCTokenizer(tmp_path / "vocab.json", **options)
    words = [[3, 4], [5, 6, 7], [4, 6]]
    samples, times = speak(words, blank=0, gap=[2])
    soundfile.write("a.wav", samples, RATE)
    text = " ".join("".join(PHONES[label] for label in word) for word in words)
    Path("a.txt").write_text(text + "z", "utf-8")
    found = aligned(save_model(tmp_path, tokenizer, len(PHONES), 0))
    require_times(found, times)
    assert all(word["score"] > 0.5 for word in found)
    assert "note: the model cannot spell z: words are aligned without" in capsys.readouterr().err


def test_a_segment_that_is_partly_right_keeps_its_spoken_words(models):
    spoken = ["not", "one", "tent", "ten", "net", "tee", "note"]
    times = record(spoken, f"{'Woo' * 30}: {' '.join(spoken)}")
    require_times(aligned(models["upper"]), times)
    (skipped,) = json.loads(Path("out.json").read_bytes())["skipped"]
    assert skipped["text"] == f"{'Woo' * 30}:"

    times = record([*spoken[:3], *["wow"] * 12, *spoken[3:]], " ".join(spoken))
    require_times(aligned(models["upper"]), times[:3] + times[-4:])


def test_a_flawed_transcript(models, capsys):
    spoken = ["net", "net", "not", "one", "tent", "tee", "ten", "won", "net"]
    text = "Woowoo wow. Not one. Wow, woowoo\nwoowoo! Woowoo ЩУ woowoo.\nTen won\n"
    times = record(spoken, text)
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        words = aligned(models["upper"], "--picture=out.svg")
    assert [word["word"] for word in words] == ["Not", "one.", "Ten", "won"]
    require_times(words, [times[at] for at in (2, 3, 6, 7)])

    result, notes = json.loads(Path("out.json").read_bytes()), capsys.readouterr().err
    assert [tuple(each.values()) for each in result["skipped"]] == [
        ("Woowoo wow.", 1, 0),
        ("Wow, woowoo woowoo!", 1, words[1]["end"]),
        ("Woowoo ЩУ woowoo.", 2, words[1]["end"]),
    ]
    stretches = [(times[first][0], times[last][1]) for first, last in [(0, 1), (4, 5), (8, 8)]]
    found = [(each["start"], each["end"]) for each in result["untranscribed"]]
    # The edges of the delimiter's tone may be heard as letters.
    np.testing.assert_allclose(found, stretches, atol=0.3)
    assert (notes.count("is skipped"), notes.count("has no text")) == (3, 3)
    assert "line 1 is not heard near 0.00 s, and is skipped: Woowoo wow" in notes
    drawn = [text.text.strip() for text in ElementTree.parse("out.svg").findall(".//{*}text")]
    assert {"no text", "skipped: Wow, woowoo woowoo! (and 1 more)"} <= set(drawn)

    assert len(aligned(models["upper"], "--strict")) == len(text.split())
    aligned(models["upper"], "--segments=lines")
    assert json.loads(Path("out.json").read_bytes())["skipped"][0]["text"] == text.split("\n")[0]


def test_a_transcript_of_other_audio(models, capsys):
    record(["ten", "ten"], "Woo woo.\n" * 50)
    assert aligned(models["upper"], "-o", "out.TextGrid", "--picture=out.png") == []
    assert "none of the transcript is heard" in capsys.readouterr().err


def test_ctm_has_only_what_nists_tools_allow(models):
    record(name="my café.v2.wav")
    aligned(models["upper"], "-o", "out.ctm", name="my café.v2.wav")
    lines = [line.split() for line in Path("out.ctm").read_text("utf-8").splitlines()]
    assert {line[0] for line in lines} == {"my_cafe_v2"}
    expected = ["Not", "two", "née-one", "won't", "dollars-to-dollars", "ten"]
    assert [line[4] for line in lines] == expected


def test_the_short_example(models, capsys, monkeypatch):
    times = record(["not", "two"])
    monkeypatch.setattr("sys.argv", ["", "a.wav", "a.txt", "--model", models["upper"]])
    with pytest.raises(SystemExit):  # A file's name must not be aligned as if it were the text.
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "lattice align" in capsys.readouterr().err
    monkeypatch.setattr("sys.argv", ["", "a.wav", "--text=not two", "--model", models["upper"]])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[2] for line in lines] == ["NOT", "TWO"]
    require_times([{"start": float(a), "end": float(b)} for a, b, _ in lines], times)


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
    options += ("--verbatim",)
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        words = [tuple(word.values()) for word in aligned(models["upper"], *options, name=name)]

    lines = [line.split(" ") for line in Path("out.ctm").read_text("utf-8").splitlines()]
    assert {tuple(line[:2]) for line in lines} == {("_;_my_talk", "1")}
    assert words == [
        (word, float(start), round(float(start) + float(length), 3), float(score))
        for _, _, start, length, word, score in lines
    ]

    grid = Path("out.TextGrid").read_text("utf-8")
    intervals = re.findall(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "((?:[^"]|"")*)" *\n', grid)
    assert f"intervals: size = {len(intervals)} \n" in grid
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
    main(["align", name, "a.txt", "--model", models["upper"], "--verbatim"])
    printed = capsys.readouterr()
    assert printed.out == Path("out.ctm").read_text("utf-8") and "%" not in printed.err


def test_subtitles_and_text_keep_the_transcripts_signs_and_lines(models):
    record(["not", "two", "one", "ten", "won"], "* Not—two < <one> -->\nTen won\n")
    aligned(models["upper"], "-o", "out.txt", "-o", "out.vtt")
    assert Path("out.txt").read_text("utf-8") == "* Not—two < <one> -->\nTen won\n"
    cues = re.findall(r"\d --> .*\n(.*)", Path("out.vtt").read_text("utf-8"))
    assert cues == ["* Not—two &lt; &lt;one&gt; --&gt;", "Ten won"]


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
        ("one", ["-o", "out.doc"], r"out\.doc: the name must end in .*\.ctm"),
        ("one", ["-o", "absent/out.ctm"], "a folder that exists"),
        ("one", ["-o", "a.txt", "--format=ctm"], r"a\.txt: this is an input"),
        ("one", ["--picture-from=9"], "--picture-from is 9"),
        ("one", ["--channel=2"], r"a\.wav has channels 1 to 1"),
        ("one", ["--encoding=klingon"], "encoding is 'klingon'"),
        ("one", ["--window=nan"], "--window is nan"),
        ("one", ["--device=abacus"], "--device is 'abacus'"),
        ("one", ["--model=./absent"], "no such folder"),
        ("one", ["--model=."], "not loadable as a CTC model"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mistakes_are_named(models, text, options, message, capsys):
    record(["one"], text)
    assert re.search(f"^error: .*{message}", refusal(capsys, models["upper"], *options), re.M)
    assert sorted(path.name for path in Path().iterdir()) == ["a.txt", "a.wav"]


def test_bad_audio_is_named(models, capsys):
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
        assert re.match(f"error: {name}: .*{message}", refusal(capsys, models["upper"], name=name))


def test_a_model_without_a_ctc_head_is_refused(models, capsys):
    record()
    transformers.AutoProcessor.from_pretrained(models["upper"]).save_pretrained("bare")
    transformers.AutoModel.from_pretrained(models["upper"]).save_pretrained("bare")
    assert "has no CTC head" in refusal(capsys, "bare")
