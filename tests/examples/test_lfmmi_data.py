"""The recipe's audio, corpora and word error rate."""

import functools
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from lattice import InputError

soundfile = pytest.importorskip("soundfile")
sys.path.insert(0, str(Path(__file__).parents[2] / "examples/lfmmi"))

import audio  # noqa: E402
import augment  # noqa: E402
import corpus  # noqa: E402
import digits  # noqa: E402


def tone(hertz=500, rate=8000, seconds=0.5):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate, dtype="float32")


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [("a.wav", 8000, "PCM_16"), ("a.wav", 44100, "FLOAT"), ("a.flac", 16000, "PCM_24")],
)
def test_any_rate_and_stereo_read_alike(tmp_path, name, rate, subtype):
    left = 2 * tone(rate=rate)
    soundfile.write(tmp_path / name, np.stack([left, 0 * left], 1), rate, subtype)
    samples = audio.read_audio(tmp_path / name)
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[50:-50], tone()[50:-50], atol=2e-3)


def test_unreadable_audio_is_named(tmp_path):
    (tmp_path / "text.raw").write_text("not audio")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(9, np.nan), 8000, "FLOAT")
    causes = {"text.raw": "as audio", "empty.wav": "no samples", "nan.wav": "NaN", "gone": "such"}
    soundfile.write(tmp_path / "huge.wav", 1e30 * tone(), 8000, "FLOAT")
    soundfile.write(tmp_path / "rate.wav", tone(), 1_000_003)
    for name, cause in {**causes, "huge.wav": "huge", "rate.wav": "1000003 Hz"}.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            audio.read_audio(tmp_path / name)


def test_features_follow_the_mel_scale_and_not_the_volume():
    centres = np.linspace(*(2595 * np.log10(1 + np.array([31.25, 4000]) / 700)), 42)[1:-1]
    for band in 5, 20, 38:
        samples = tone(float(700 * (10 ** (centres[band] / 2595) - 1)))
        features = audio.log_mel(samples)
        assert features.shape == (51, 40) and features[25].argmax() == band
        torch.testing.assert_close(audio.log_mel(samples / 128), features)
    assert audio.log_mel(np.zeros(1, np.float32)).isfinite().all()


def test_augmenting_follows_its_generator_and_leaves_the_samples_alone():
    samples = tone(seconds=1)
    first, again, *others = (
        augment.augmented_features(samples, np.random.default_rng(seed)) for seed in (0, *range(9))
    )
    assert torch.equal(first, again) and np.array_equal(samples, tone(seconds=1))
    lengths = {len(features) for features in others}
    assert len(lengths) > 3 and min(lengths) >= 90 and max(lengths) <= 112
    for size in 1, 2, 80:
        silence = np.zeros(size, np.float32)
        assert augment.augmented_features(silence, np.random.default_rng(size)).isfinite().all()


def test_word_errors_are_the_cheapest_of_all_edits():
    @functools.cache
    def cheapest(a, b):
        if not a or not b:
            return len(a + b)
        swap = cheapest(a[1:], b[1:]) + (a[0] != b[0])
        return min(swap, cheapest(a[1:], b) + 1, cheapest(a, b[1:]) + 1)

    random = np.random.default_rng(0)
    for _ in range(100):
        a, b = (tuple(random.choice(list("xyz"), random.integers(6))) for _ in range(2))
        assert corpus.word_errors(a, b) == cheapest(a, b)
    assert corpus.word_error_rate([["a"], ["a", "b", "c"]], [[], ["a", "b", "c"]]) == 25


@pytest.mark.parametrize(
    ("validation", "held_out", "trained"),
    [(False, range(5), range(5, 12)), (True, range(5, 10), range(10, 12))],
)
def test_strings_use_every_recording_on_its_own_side(tmp_path, validation, held_out, trained):
    names = [(d, s, t) for d in (0, 4, 9) for s in ("ann", "bo_b") for t in range(12)]
    for number, (digit, speaker, take) in enumerate(names, 1):
        mark = np.array([number, -number], np.int16)
        soundfile.write(tmp_path / f"{digit}_{speaker}_{take}.wav", mark, 8000)
    (tmp_path / "1_ann_20.wav").write_text("broken")
    (tmp_path / "notes.wav").touch()

    def heard(utterances):
        found = Counter()
        for name, samples, words in utterances:
            parts = [names[round(mark * 32768) - 1] for mark in samples[samples > 0]]
            assert words == tuple(digits.WORDS[digit] for digit, _, _ in parts)
            assert 1 <= len(words) <= 7 and {part[1] for part in parts} == {name.split("-")[1]}
            found.update(parts)
        return found

    read = digits.read_fsdd(tmp_path, validation=validation)
    first, second = (read.train(np.random.default_rng(seed)) for seed in (1, 2))
    assert heard(read.test) == {name: 5 for name in names if name[2] in held_out}
    assert heard(first) == heard(second) == {name: 1 for name in names if name[2] in trained}
    assert [one.words for one in first] == [one.words for one in second]
    assert "1_ann_20.wav" in read.skipped[0] and "notes.wav" in read.skipped[1]
    with pytest.raises(InputError, match="DIGIT_SPEAKER_TAKE"):
        digits.read_fsdd(tmp_path / "absent")


def test_varying_changes_only_the_training_recordings(tmp_path):
    for take in range(25):
        soundfile.write(tmp_path / f"6_ann_{take}.wav", np.tile([0.25, -0.25], 2000), 8000)
    plain, varied = digits.read_fsdd(tmp_path), digits.read_fsdd(tmp_path, vary=True)
    for one, other in zip(plain.test, varied.test, strict=True):
        np.testing.assert_array_equal(one.samples, other.samples)
    said = np.concatenate([one.samples for one in varied.train(np.random.default_rng(0))])
    volumes, sizes = np.unique(abs(said[said != 0]), return_counts=True)
    assert said.dtype == np.float32 and len(volumes) == 20
    assert 0.125 <= volumes.min() < 0.25 < volumes.max() <= 0.5
    assert 1600 <= sizes.min() < sizes.max() == 4000


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", " \r\n\r\n")])
def test_a_kaldi_folder_names_what_it_skips_and_runs_no_command(tmp_path, encoding, end):
    soundfile.write(tmp_path / "a b.wav", tone(), 8000)
    ran = tmp_path / "ran"
    files = ["a a b.wav", f"b\t{tmp_path}/a b.wav", f"c touch {ran} |", "d gone.wav", "e a b.wav"]
    texts = ["a one  zwölf", "b", "c two", "d two", "f two"]
    for name, lines in ("wav.scp", files), ("text", texts):
        (tmp_path / name).write_bytes(end.join(lines).encode(encoding))
    read = corpus.read_kaldi(tmp_path)
    assert [one.words for one in read.test + read.train(None)] == [("one", "zwölf"), ()]
    causes = {"c": "never run", "d": "gone.wav", "e": "text", "f": "wav.scp"}
    for line, (name, cause) in zip(read.skipped, causes.items(), strict=True):
        assert line.startswith(f"{name}: ") and cause in line
    assert not ran.exists()
    (tmp_path / "text").write_text("a one\nb two\na three\n")
    with pytest.raises(InputError, match="line 3: a is listed twice"):
        corpus.read_kaldi(tmp_path)


def test_segments_cut_a_recording(tmp_path):
    soundfile.write(tmp_path / "all.wav", tone(), 8000)
    (tmp_path / "wav.scp").write_text("all all.wav")
    (tmp_path / "segments").write_text("a all 0 0.1\nb all .2 -1\nc all 3 4\nd all 1\ne x 0 1")
    (tmp_path / "text").write_text("".join(f"{name} one\n" for name in "abcde"))
    read = corpus.read_kaldi(tmp_path)
    assert [len(one.samples) for one in read.test + read.train(None)] == [800, 2400]
    assert [line[0] for line in read.skipped] == ["c", "d", "e"]


def segmented(folder, segments, samples):
    soundfile.write(folder / "r.wav", samples, 8000, "FLOAT")
    (folder / "wav.scp").write_text("r r.wav")
    (folder / "segments").write_text(segments)
    (folder / "text").write_text("".join(f"{x.split()[0]} one\n" for x in segments.splitlines()))
    read = corpus.read_kaldi(folder)
    return read.test + read.train(None), read.skipped


def test_segments_as_kaldi_takes_them(tmp_path, data):
    text = (data / "formats/awkward/segments").read_text()
    utterances, _ = segmented(tmp_path, text, tone(seconds=2))
    assert {x.name: len(x.samples) for x in utterances} == {"u1": 8000, "u2": 12000, "u3": 8000}


def test_a_segment_may_name_a_channel(tmp_path):
    good = ["a r 0 -1 1", "b r +0.0 -1e0 0", "c r 0E0 5.E-1"]
    bad = ["d r 0 1 2", "e r 0 1 -1", "f r 0 1 A", "g r nan 1", "h r 0 inf", "i r -0.1 0.2"]
    bad += ["j r 0 -2", "k r 0 0.1 0 0"]
    sides = np.stack([tone(), tone(1000)], 1)
    utterances, skipped = segmented(tmp_path, "\n".join(good + bad), sides)
    for one, expected in zip(utterances, [tone(1000), tone(), sides.mean(1)], strict=True):
        np.testing.assert_allclose(one.samples, expected, atol=1e-5)
    assert [line[0] for line in skipped] == list("defghijk") and "no channel 2" in skipped[0]


def test_a_folder_may_be_in_any_encoding(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(), 8000)
    (tmp_path / "wav.scp").write_text("a a.wav\nb a.wav")
    (tmp_path / "text").write_bytes("a 你好\nb 好".encode("gbk"))
    assert corpus.read_kaldi(tmp_path, tmp_path, "gbk").test[0].words == ("你好",)
    with pytest.raises(InputError, match="encoding="):
        corpus.read_kaldi(tmp_path)
