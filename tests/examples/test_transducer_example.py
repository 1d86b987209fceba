"""The transducer example, and the transducers' benchmark."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import transducers as benchmark

pytest.importorskip("soundfile")
pytest.importorskip("tqdm")
sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import transducer


@pytest.mark.parametrize("loss", ["exact", "pruned", "tdt"])
def test_each_loss_learns_to_transcribe_a_few_strings(loss, monkeypatch):
    monkeypatch.setattr(transducer, "WIDTH", 32)
    monkeypatch.setattr(transducer, "LEARNING_RATE", 2e-2)
    monkeypatch.setattr(transducer, "augmented_features", lambda x, _: transducer.log_mel(x))
    random = np.random.default_rng(0)
    strings = [("two", "two", "nine"), ("one",), ("six", "zero", "one", "two")]
    pitches = {"zero": 0.3, "one": 0.7, "two": 1.2, "six": 1.8, "nine": 2.5}

    def spoken(words):
        tones = [np.hanning(1500) * np.sin(pitches[word] * np.arange(1500)) for word in words]
        return (np.concatenate(tones) + random.normal(0, 0.01, 1500 * len(words))).astype("f4")

    utterances = [transducer.Utterance("", spoken(words), words) for words in strings]
    model = transducer.Transducer(loss)
    transducer.train(model, transducer.Corpus("", lambda _: utterances, [], []), 120, random)
    heard = list(map(tuple, model.decode([transducer.log_mel(one.samples) for one in utterances])))
    # So short a training leaves one string to the luck of rounding.
    assert sum(a == b for a, b in zip(heard, strings, strict=True)) >= 2, heard


def test_an_utterance_is_encoded_alike_in_any_batch():
    encoder, features = transducer.Encoder(), [torch.randn(size, 40) for size in (50, 19, 1)]
    for frames, encoded, length in zip(features, *encoder(features), strict=True):
        torch.testing.assert_close(encoder([frames])[0][0], encoded[:length], rtol=0, atol=1e-4)


def test_the_program_reports_on_held_out_takes_and_names_bad_input(tmp_path, capsys):
    import soundfile

    with pytest.raises(SystemExit, match="DIGIT_SPEAKER_TAKE"):
        transducer.main(["--data", str(tmp_path)])
    for name in "1_a_0", "2_a_5", "3_a_6":
        soundfile.write(tmp_path / f"{name}.wav", np.sin(np.arange(2000) * int(name[0])), 8000)
    (tmp_path / "4_a_7.wav").write_text("not audio")
    transducer.main(["--data", str(tmp_path), "--steps", "2", "--loss", "tdt"])
    printed = capsys.readouterr()
    assert re.search(r"with the tdt loss: [\d.]+% of 5 words, after 2 steps", printed.out)
    assert "4_a_7.wav" in printed.err
    with pytest.raises(SystemExit):
        transducer.main(["--steps", "0"])
    assert "--steps must be 1 or more" in capsys.readouterr().err


def test_the_benchmark_runs_and_notices_a_wrong_joint_loss(monkeypatch):
    step = benchmark.Step([2, 9, 6, 7, 4], 0.5)
    assert all(seconds > 0 for seconds, _ in benchmark.compare(step, 1).values())
    joint = step.joint
    monkeypatch.setattr(step, "joint", lambda *given: joint(*given) * 1.001)
    with pytest.raises(AssertionError, match="not the plain one"):
        benchmark.compare(step, 1)
