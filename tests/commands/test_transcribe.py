"""`lattice transcribe` and `lattice lm`, with a model that hears a tone for each letter."""

import json
import os
import random
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.signal

from lattice.__main__ import main
from lattice.decode import LanguageModel

for needed in "anyascii", "av", "num2words", "praatio", "pysubs2", "tqdm", "webvtt":
    pytest.importorskip(needed)
soundfile = pytest.importorskip("soundfile")
transformers = pytest.importorskip("transformers")

from lattice.commands.speech.sound import Recording  # noqa: E402
from lattice.commands.speech.timing import Word  # noqa: E402
from lattice.commands.transcribe import DEFAULT_MODEL  # noqa: E402
from lattice.commands.transcriber.windows import transcribe  # noqa: E402
from tests.support.tone_model import RATE, letter_tokenizer, save_model, speak  # noqa: E402

TOKENS = [*"ETONW|", "<unk>", "<pad>"]
BLANK, GAP = TOKENS.index("<pad>"), TOKENS.index("|")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_model(folder, letter_tokenizer(folder, TOKENS), len(TOKENS), BLANK, edges=True)


@pytest.fixture
def run(model, tmp_path, monkeypatch, capfd):
    """Return a function that runs the command, and returns its status, output and notes."""
    monkeypatch.chdir(tmp_path)
    capfd.readouterr()
    return lambda *given: (main(["transcribe", "--model", model, *given]), *capfd.readouterr())


def record(name, text):
    samples, times = speak([[*map(TOKENS.index, word)] for word in text.split()], BLANK, [GAP])
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(name, samples, RATE)
    return times


def test_an_unreadable_file_stops_no_other(run):
    record("in/a.wav", "NOT TWO")
    record("in/deep/é.FLAC", "TEN")
    for name in "in/b.mp3", "in/notes.txt", "in/._a.wav":
        Path(name).write_text("no sound")
    status, out, notes = run("missing.wav", "in", "in/a.wav")
    assert (status, out) == (1, "a\tNOT TWO\né\tTEN\n")
    assert re.findall(r"error: (\S+):", notes) == ["missing.wav", "in/b.mp3"]
    assert run("in", "-o", "all.json", "-o", "all.ctm")[:2] == (1, "")
    assert [each["text"] for each in json.loads(Path("all.json").read_bytes())] == [
        "NOT TWO",
        "TEN",
    ]
    assert [x.split()[0] for x in Path("all.ctm").read_text().splitlines()] == ["a", "a", "e"]
    assert run("in/b.mp3", "-o", "b.srt")[0] == 1 and not Path("b.srt").exists()


def test_a_folder_gets_a_file_for_each_recording(run):
    record("in/a.wav", "NOT")
    record("in/b/a.wav", "TEN")
    assert "pass -o FOLDER/ --format srt" in run("in", "-o", "all.srt")[2]
    assert run("in", "-o", "out/", "--format=srt") == (0, "", "")
    assert Path("out/a.wav.srt").read_text().split()[-1] == "NOT"
    assert Path("out/b/a.wav.srt").read_text().split()[-1] == "TEN"

    Path("in/a.txt").write_text("Mine")
    assert "--overwrite" in run("in/a.wav", "-o", "in")[2]
    assert Path("in/a.txt").read_text() == "Mine"
    assert run("in/a.wav", "-o", "in", "--overwrite")[0] == 0
    assert Path("in/a.txt").read_text() == "NOT\n"


def test_a_folders_links_are_followed_but_not_in_circles(run):
    record("in/a.wav", "NOT")
    record("far/b.wav", "TEN")
    for link, target in ("in/far", "../far"), ("far/back", "../in"), ("in/up", ".."):
        Path(link).symlink_to(target)
    assert run("in") == (0, "a\tNOT\nb\tTEN\n", "")


@pytest.mark.parametrize("names", [("b c", "b_c"), ("e", "é"), ("是", "事"), ("x/a", "x/A")])
def test_two_recordings_never_share_a_name_in_ctm(run, names):
    for name in names:
        record(f"in/{name}.wav", "TEN")
    for output in ["--format=ctm"], ["-o", "all.ctm"]:
        status, out, notes = run("in", *output)
        assert (status, out) == (1, "") and "would both be" in notes
    assert run("in", "-o", "out/", "--format=ctm")[0] == 0


def test_a_failed_write_stops_no_other(run):
    record("in/a.wav", "NOT")
    record("in/b.wav", "TEN")
    Path("out").mkdir()
    Path("out/a.txt").symlink_to("gone/a.txt")
    status, _, notes = run("in", "-o", "out", "-o", "all.txt")
    assert (status, notes) == (1, "error: out/a.txt: No such file or directory\n")
    assert Path("out/b.txt").read_text() == "TEN\n"
    assert Path("all.txt").read_text() == "a\tNOT\nb\tTEN\n"


@pytest.mark.filterwarnings("always:.*cancel each other")
def test_channels_that_cancel_are_not_mixed(run):
    record("a.wav", "NOT TWO")
    soundfile.write("a.wav", soundfile.read("a.wav")[0][:, None] * [1, -1], RATE)
    status, out, notes = run("a.wav")
    assert (status, out) == (0, "NOT TWO\n") and "cancel each other" in notes


def encode(path, codec, starts, rate=RATE, layout="mono"):
    """Write a second of a tone at each of the `starts`."""
    av = pytest.importorskip("av")
    tone = (9000 * np.sin(np.arange(rate) * 2500 / rate)).astype("int16")
    with av.open(str(path), "w") as media:
        track = media.add_stream(codec, rate, layout=layout)
        for start in starts:
            frame = av.AudioFrame.from_ndarray(tone.repeat(track.channels)[None], "s16", layout)
            frame.rate, frame.pts = rate, start * rate
            media.mux(track.encode(frame))
        media.mux(track.encode())
    return path


def test_sound_that_drops_out_keeps_its_time(tmp_path):
    recording = Recording(encode(tmp_path / "a.mka", "pcm_s16le", [0, 1, 4, 30]))
    seconds = recording.reader(RATE)(0, recording.size_at(RATE)).reshape(31, RATE)
    assert np.flatnonzero(seconds.any(1)).tolist() == [0, 1, 4, 30]


def test_joined_files_may_change_their_rate_and_channels(tmp_path):
    kinds = (RATE, "mono"), (44100, "stereo")
    parts = [encode(tmp_path / "a.mp2", "mp2", [0, 1], *kind).read_bytes() for kind in kinds]
    (tmp_path / "a.mp2").write_bytes(b"".join(parts))
    recording = Recording(tmp_path / "a.mp2")
    assert recording.seconds == pytest.approx(4, abs=0.1)
    second = recording.reader(RATE)(int(2.5 * RATE), int(3.5 * RATE))
    assert abs(np.fft.rfft(second)).argmax() == round(2500 / 2 / np.pi)


def test_a_failed_write_leaves_the_old_file(run, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    record("a.wav", "NOT")
    Path("a.vtt").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert run("a.wav", "-o", "a.vtt") == (1, "", "error: a.vtt: No space left on device\n")
    assert (Path("a.vtt").read_text(), sorted(os.listdir())) == ("old", ["a.vtt", "a.wav"])


@pytest.mark.parametrize("window", ["1.5", "3.33", "20"])
def test_no_word_is_lost_or_doubled_at_a_windows_edge(run, window):
    spoken = random.Random(0).choices(["ONE", "TWO", "TWO", "O", "TENT"], k=100)
    times = record("a.wav", " ".join(spoken))
    words = json.loads(run("a.wav", "--format=json", "--window", window)[1])["words"]
    assert [word["word"] for word in words] == spoken
    np.testing.assert_allclose([(word["start"], word["end"]) for word in words], times, atol=0.041)


def test_a_word_longer_than_a_window_keeps_its_letters(run):
    record("a.wav", "NOTE" * 30)
    assert run("a.wav", "--window=5")[1].replace(" ", "") == "NOTE" * 30 + "\n"


def test_silence_has_no_words(run):
    soundfile.write("a.wav", np.zeros(RATE), RATE)
    assert run("a.wav") == (0, "\n", "")


def test_progress_shows_on_a_terminal(run, monkeypatch):
    record("a.wav", "TEN")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "a.wav:   0%" in run("a.wav")[2]


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 12345])
def test_excerpts_are_those_of_the_whole_recording_resampled(tmp_path, rate):
    samples = np.random.default_rng(0).uniform(-1, 1, 700_001).astype("float32")
    soundfile.write(tmp_path / "a.wav", samples, rate, subtype="FLOAT")
    recording, whole = (
        Recording(tmp_path / "a.wav"),
        scipy.signal.resample_poly(samples, RATE, rate),
    )
    size, read = recording.size_at(RATE), recording.reader(RATE)
    assert size == len(whole)
    for begin, end in (0, 999), (77, 500), (90_001, 200_000), (size - 999, size + 999):
        np.testing.assert_allclose(read(begin, end), whole[begin:end], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "codec", "delay"),
    [("a.mp3", "libmp3lame", 0), ("a.m4a", "aac", 0), ("a.mkv", "flac", 2)],
)
def test_compressed_audio_and_video_keep_their_length_and_times(run, name, codec, delay):
    av = pytest.importorskip("av")
    times = record("a.wav", "ONE TWO TEN")
    with av.open(name, "w", options={"write_xing": "0"}) as media:  # An MP3 then states no length.
        sound = media.add_stream(codec, RATE, layout="mono", options={"abr": "1"})
        if delay:
            picture = media.add_stream("ffv1", 1, width=16, height=16)
            media.mux(picture.encode(av.VideoFrame(16, 16, "yuv420p")) + picture.encode())
        frame = av.AudioFrame.from_ndarray(soundfile.read("a.wav")[0][None], "dbl", "mono")
        frame.rate, frame.pts = RATE, delay * RATE
        media.mux(sound.encode(frame) + sound.encode())
    recording = Recording(Path(name))
    loud = np.flatnonzero(abs(recording.reader(RATE)(0, 10**6)) > 0.1)[[0, -1]] / RATE - delay
    np.testing.assert_allclose(loud, [times[0][0], times[-1][1] + 0.14], atol=0.08)


def test_a_playlist_leads_nowhere(run):
    record("a.wav", "ONE")
    Path("list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    assert run("list.wav")[:2] == (1, "")


def stub_words(tmp_path, search, window):
    """Transcribe 40 words, each a frame-long pulse of its own height, and 0.4 s apart."""
    samples = np.zeros((40, 5, 1280))
    samples[:, 2:4] = np.arange(1, 41)[:, None, None] / 64 * (-1) ** np.arange(1280)
    soundfile.write(tmp_path / "a.wav", samples.flatten(), RATE)
    model = SimpleNamespace(rate=RATE, hop=1280, is_transducer=True, hear=lambda x: x[::1280] * 64)

    def heard(frames):
        starts = np.flatnonzero(np.diff(frames, prepend=0) > 0)
        return search([Word(f"w{frames[t]:.0f}", t, t + 2, 1, "") for t in starts], len(frames))

    return [
        w.word for w in transcribe(Recording(tmp_path / "a.wav"), model, heard, window, "").words
    ]


@pytest.mark.parametrize(
    "flaw",
    [
        lambda words, frames: words if frames < 75 else [],
        lambda words, frames: words if frames < 60 else words[:2] + words[9:],
        lambda words, frames: words[words[0].word != "w1" :],
        lambda words, frames: [Word("uh", 0, 1, 1, "")] * (words[0].word != "w1") + words,
    ],
    ids=["nothing", "a sentence missed", "the first word missed", "a word too many"],
)
def test_what_a_transducer_gets_wrong_in_a_window_is_mended(tmp_path, flaw):
    assert stub_words(tmp_path, flaw, 8) == [f"w{n}" for n in range(1, 41)]


def test_the_language_model_and_hotwords_change_the_words(run):
    record("a.wav", "TEN")
    Path("lm.arpa").write_text(
        "\\data\\\nngram 1=3\n\\1-grams:\n-1 </s>\n-1 TON\n-50 TEN\n\\end\\\n"
    )
    Path("hot.txt").write_bytes("\ufeffton\r\n\r\n".encode())
    wide = "--beam", "200"
    assert run("a.wav", "--lm", "lm.arpa", "--lm-weight", "1", *wide)[1] == "TON\n"
    for option in ["--hotwords", "ton"], ["--hotwords-file", "hot.txt"]:
        assert run("a.wav", *option, "--hotword-weight", "25", *wide)[1].startswith("TON")
    assert run("a.wav", "--lm", "no.arpa")[2].startswith("error: no.arpa")


def test_lm_writes_the_estimated_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_bytes("\ufeffthe cat\tsat\r\n\r\nthe dog sat\r\n".encode())
    assert main(["lm", "a.txt", "-o", "a.arpa.gz", "--order", "2"]) == 0
    found, expected = (
        LanguageModel("a.arpa.gz"),
        LanguageModel.estimate(["the cat sat", "the dog sat"], 2),
    )
    assert found.order == 2 and found.score("the dog") == pytest.approx(expected.score("the dog"))
    assert main(["lm", "a.txt", "-o", "a.txt"]) == 1
    assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["transcribe", "a.wav"], ["align", "a.wav", "a.txt"]])
def test_a_missing_extra_is_named(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in [each for each in sys.modules if each.startswith("lattice.commands.")]:
        monkeypatch.delitem(sys.modules, name)
    assert main(command) == 1
    assert f"pip install 'lattice-fb[{command[0]}]'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_default_model_on_real_speech(data, run):
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(
        weights := hub.try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors"), str
    ):
        pytest.skip(f"{DEFAULT_MODEL} has not been downloaded")
    given = (
        str(data / "librispeech/audio/1688-142285-0002.flac"),
        "--model",
        str(Path(weights).parent),
    )
    assert run(*given)[:2] == (0, "You don't mean that you thought me so silly.\n")
