"""The recipe as users run it: training, bad data, resuming, transcribing and torchrun."""

import itertools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import torch

from lattice.graphs import Lexicon

soundfile, _, _ = map(pytest.importorskip, ("soundfile", "matplotlib", "tqdm"))
ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "examples/lfmmi"
sys.path.insert(0, str(RECIPE))

import checkpoint  # noqa: E402
import digits  # noqa: E402
import model  # noqa: E402
import run  # noqa: E402
import transcribe  # noqa: E402
from corpus import word_error_rate  # noqa: E402

ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join([str(ROOT), str(RECIPE)]),
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@pytest.fixture(scope="module", autouse=True)
def _one_cpu_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield
    torch.set_num_threads(threads)


def train(out, *arguments):
    run.main([*map(str, arguments), "--out", str(out)])
    return json.loads((out / "results.json").read_text())


def weights(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)["network"]


def torchrun(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command += map(str, arguments)
    result = subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


SHORT = "--epochs", 6, "--width", 64, "--batch-size", 4


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    return out, train(out, *SHORT)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A Kaldi-style folder, and the arguments of a run on it that takes a second."""
    folder = tmp_path_factory.mktemp("tiny")
    utterances = digits.synthetic_digits(1, 11).train(np.random.default_rng(0))
    for name, samples, _ in utterances:
        soundfile.write(folder / f"{name}.wav", samples, 8000)
    (folder / "wav.scp").write_text("".join(f"{u.name} {u.name}.wav\n" for u in utterances))
    (folder / "text").write_text("".join(f"{u.name} {' '.join(u.words)}\n" for u in utterances))
    entries = [*digits.PRONUNCIATIONS.items(), ("zero", "Z IY R OW"), ("unsaid", "AH N S EH D")]
    (folder / "lexicon").write_text("".join(f"{word} {phones}\n" for word, phones in entries))
    sizes = "--width", 16, "--batch-size", 3, "--epochs", 12
    return folder, ("--data", folder, "--lexicon", folder / "lexicon", *sizes)


@pytest.fixture(scope="module")
def uninterrupted(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    return out, train(out, *tiny[1])


def test_the_error_rate_falls_and_the_loss_keeps_its_bound(trained, tmp_path, capsys):
    out, results = trained
    barely = train(tmp_path, "--epochs", 1, "--width", 64, "--batch-size", 99)
    assert "synthetic" in capsys.readouterr().out
    assert barely["wer"] > 60 and results["wer"] < 10
    assert -1e-5 <= results["lowest_loss"] < results["loss"] < barely["loss"] / 3
    assert 0 < results["lattice_share"] < 1
    references, hypotheses = (
        [line.split()[1:] for line in (tmp_path / name).read_text().splitlines()]
        for name in ("references.txt", "hypotheses.txt")
    )
    assert barely["wer"] == word_error_rate(references, hypotheses)
    assert (out / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_ctc_learns_too(tmp_path):
    assert train(tmp_path, *SHORT, "--loss", "ctc")["wer"] < 10


def test_the_ctc_objective_is_torchs():
    lexicon, transcripts = Lexicon(digits.PRONUNCIATIONS), [("nine", "nine"), ("two",)]
    ctc, lengths = model.CTC(lexicon, transcripts), torch.tensor([9, 4])
    scores = torch.randn(2, 9, len(ctc.column_phones))
    targets = torch.tensor(lexicon.phones.encode(["N", "AY", "N"] * 2 + ["T", "UW"]))
    expected = torch.nn.functional.ctc_loss(
        scores.log_softmax(2).transpose(0, 1), targets, lengths, torch.tensor([6, 2]), 19, "none"
    )
    torch.testing.assert_close(ctc(scores, lengths, transcripts), expected)


def test_scores_do_not_depend_on_the_batch():
    tdnn, features = model.TDNN(5, 8), [torch.randn(frames, 40) for frames in (1, 9, 10, 11, 30)]
    scores, lengths = tdnn(features)
    assert lengths.tolist() == [1, 3, 4, 4, 10]
    for row, length, alone in zip(scores, lengths, features, strict=True):
        torch.testing.assert_close(row[:length], tdnn([alone])[0][0])


def test_transcribing_takes_any_audio_and_goes_on_after_a_bad_file(trained, tmp_path, capsys):
    random, words = np.random.default_rng(5), ["four", "nine", "six"]
    said = np.concatenate(
        [digits.speak(digits.PRONUNCIATIONS[w].split(), 1, random) for w in words]
    )
    plain, bad, wide, click = (str(tmp_path / f"{name}.wav") for name in ("a", "b", "c d", "e"))
    soundfile.write(plain, said, 8000)
    soundfile.write(wide, np.stack([scipy.signal.resample_poly(said, 2, 1)] * 2, 1) / 4, 16000)
    soundfile.write(click, said[:1], 8000)
    Path(bad).write_text("not audio")
    assert transcribe.main([str(trained[0]), plain, bad, wide, click]) == 1
    printed = capsys.readouterr()
    assert printed.out == f"{plain}\tfour nine six\n{wide}\tfour nine six\n{click}\t\n"
    assert bad in printed.err


@pytest.mark.parametrize("loss", ["lfmmi", "ctc"])
def test_bad_utterances_are_named_and_the_rest_train(tiny, tmp_path, capsys, loss):
    folder = shutil.copytree(tiny[0], tmp_path / "data")
    (folder / "u-broken.wav").write_bytes(b"RIFF")
    noise = np.random.default_rng(0).normal(0, 0.1, (9000, 2))
    for name in "u-stereo", "u-unknown", "u-silent":
        soundfile.write(folder / f"{name}.wav", noise, 22050)
    soundfile.write(folder / "u-short.wav", noise[:900, 0], 8000)
    soundfile.write(folder / "u-tight.wav", noise[:960, 0], 8000)  # Five steps, until sped up.
    texts = {"broken": "one", "stereo": "two", "unknown": "one ten", "silent": ""}
    with (folder / "wav.scp").open("a") as files, (folder / "text").open("a") as text:
        for name, words in {**texts, "short": "seven", "tight": "seven"}.items():
            print(f"u-{name} u-{name}.wav", file=files)
            print(f"u-{name} {words}", file=text)
    test = shutil.copytree(tiny[0], tmp_path / "test")
    lines = (test / "text").read_text().splitlines()
    lines = [lines[0] + " seven" * 40, *(line + " $\\x$" for line in lines[1:])]
    (test / "text").write_text("\n".join(lines))

    results = train(tmp_path, *tiny[1], "--data", folder, "--test-data", test, "--loss", loss)
    causes = {"u-broken": "not readable", "u-short": "too short", "u-unknown": "lexicon: 'ten'"}
    printed = capsys.readouterr().err
    for line, (name, cause) in zip(results["skipped"], causes.items(), strict=True):
        assert line.startswith(name) and cause in line and line in printed
    assert re.search(rf"Tested, .* {lines[0].split()[0]}: .* too short", printed)
    assert re.search(rf"Tested, .* {lines[1].split()[0]}: not in the lexicon", printed)
    assert results["test_words"] == sum(len(line.split()) - 1 for line in lines)
    assert results["unknown_test_words"] == ["$\\x$"]
    assert sum(epoch["unfit"] for epoch in results["epochs"]) > 0
    assert all(weight.isfinite().all() for weight in weights(tmp_path).values())


@pytest.mark.parametrize("spellings", list(itertools.permutations(["z\xe9ro", "ze\u0301ro"])))
def test_an_accent_may_be_joined_or_apart(tiny, tmp_path, spellings):
    folder = shutil.copytree(tiny[0], tmp_path / "data")
    for name, word in zip(("text", "lexicon"), spellings, strict=True):
        (folder / name).write_text((folder / name).read_text().replace("zero", word), "utf-8")
    files = "--data", folder, "--test-data", folder, "--lexicon", folder / "lexicon"
    results = train(tmp_path, *tiny[1], *files, "--epochs", 1)
    assert results["skipped"] == results["unknown_test_words"] == []


@pytest.mark.filterwarnings("error:.* is not Unicode")
def test_one_encoding_holds_for_all_the_files(tiny, tmp_path):
    folder = shutil.copytree(tiny[0], tmp_path / "data")
    arpa = "\\data\\\nngram 1=2\n\\1-grams:\n-0.1 zero\n-0.7 </s>\n\\end\\\n"
    (folder / "grammar").write_text(arpa)
    for name in "text", "lexicon", "grammar":
        (folder / name).write_text((folder / name).read_text().replace("zero", "да"), "koi8-r")
    files = "--data", folder, "--test-data", folder, "--lexicon", folder / "lexicon"
    options = "--grammar", folder / "grammar", "--encoding", "koi8-r", "--epochs", 1
    assert "да" not in train(tmp_path, *tiny[1], *files, *options)["unknown_test_words"]
    assert "да" in (tmp_path / "references.txt").read_text("utf-8")


def test_a_grammar_limits_the_words(tiny, uninterrupted, tmp_path):
    out = shutil.copytree(uninterrupted[0], tmp_path / "out")
    arpa = "\\data\\\nngram 1=3\n\\1-grams:\n-99 <s>\n-0.1 six\n-0.7 </s>\n\\end\\\n"
    (tmp_path / "six.arpa").write_text(arpa)
    train(out, *tiny[1], "--grammar", tmp_path / "six.arpa")
    lines = (out / "hypotheses.txt").read_text().splitlines()
    assert {word for line in lines for word in line.split()[1:]} == {"six"}
    stored = checkpoint.load(out)
    assert set(stored["graph"]["output_labels"].tolist()) == {-1, stored["words"].index("six")}


def test_wrong_options_are_named(tiny, tmp_path):
    (tmp_path / "lexicon").write_text("ONE W AH N\n")
    for arguments, message in [
        (["--data", tmp_path / "absent"], "absent: no such folder"),
        (["--data", tmp_path], "DIGIT_SPEAKER_TAKE"),
        (["--data", tiny[0]], "needs --lexicon"),
        (["--validation"], "needs the spoken digits"),
        (["--data", tiny[0], "--lexicon", tmp_path / "lexicon"], "no utterance"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(tmp_path / "out", *arguments)


KILLED_IN_THE_FOURTH_SAVE = """
import itertools, os, signal, run
saves = itertools.count(1)
def fsync(file):
    if next(saves) == 4:
        os.ftruncate(file, 999)
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = fsync
run.main()
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tiny, uninterrupted, tmp_path, capsys):
    command = [sys.executable, "-c", KILLED_IN_THE_FOURTH_SAVE, *tiny[1], "--out", tmp_path]
    assert subprocess.call(list(map(str, command)), env=ENVIRONMENT) == -signal.SIGKILL
    before = checkpoint.load(tmp_path)["history"]
    results = train(tmp_path, *tiny[1])
    assert "Resuming after epoch 3 of 12" in capsys.readouterr().out
    assert results["epochs"][:3] == before
    torch.testing.assert_close(weights(tmp_path), weights(uninterrupted[0]), rtol=0, atol=0)


def test_a_run_with_other_settings_is_refused(tiny, uninterrupted, tmp_path):
    folder, out = shutil.copytree(tiny[0], tmp_path / "moved"), uninterrupted[0]
    assert train(out, *tiny[1], "--data", folder) == uninterrupted[1]
    stored = (out / "checkpoint.pt").read_bytes()
    (folder / "lexicon").write_text((folder / "lexicon").read_text().replace("T UW", "UW T"))
    (folder / "text").write_text((folder / "text").read_text().replace("one", "two"))
    for arguments, message in [
        (["--seed", 1], "seed was 0, and is now 1"),
        (["--loss", "ctc"], "loss was lfmmi"),
        (["--data", folder], "data was"),
        (["--lexicon", folder / "lexicon"], "data was"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train(out, *tiny[1], *arguments)
    assert (out / "checkpoint.pt").read_bytes() == stored


def test_a_checkpoint_is_whole_and_versioned(uninterrupted, tmp_path, monkeypatch):
    def full(_):
        raise OSError("the disk is full")

    state, path = checkpoint.load(uninterrupted[0]), tmp_path / "checkpoint.pt"
    checkpoint.save(tmp_path, state)
    whole = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError):
        checkpoint.save(tmp_path, {**state, "history": []})
    assert path.read_bytes() == whole
    for stored, message in [
        ({"format_version": 2}, "format version 2, but 1"),
        ({"format_version": 1}, "not a checkpoint of this recipe"),
        (state["network"], "not a checkpoint of this recipe"),
    ]:
        torch.save(stored, path)
        with pytest.raises(SystemExit, match=message):
            transcribe.main([str(tmp_path), "a.wav"])
    bias = state["network"]["last.bias"].numpy().tobytes()
    for damaged in whole[:99], whole.replace(bias, bytes(len(bias))):
        path.write_bytes(damaged)
        with pytest.raises(SystemExit, match="damaged"):
            transcribe.main([str(tmp_path), "a.wav"])


# The ranks get 3 and 2 utterances, and 45 and 16 steps. One transcript does not fit.
BATCH = """
import sys, torch, digits, model, training
from lattice.graphs import Lexicon
torch.manual_seed(0)
transcripts = [("one", "two"), ("six",), ("nine",), ("seven", "seven"), ("zero", "two")]
features = [torch.randn(frames, 40) for frames in (60, 36, 30, 12, 45)]
lfmmi = model.LFMMI(Lexicon(digits.PRONUNCIATIONS, silence="SIL"), transcripts)
tdnn = model.TDNN(len(lfmmi.column_phones), 16)
"""
SHARED = """
with training.joined():
    own, replica = slice(training.RANK, None, 2), training.replicated(tdnn)
    step = training.backward(replica, lfmmi, features[own], transcripts[own])
    gradients = [parameter.grad for parameter in tdnn.parameters()]
    torch.save((step.loss / step.frames, gradients), f"{sys.argv[1]}/{training.RANK}.pt")
"""


@pytest.mark.slow
def test_two_gloo_processes_give_the_gradients_of_one(tmp_path):
    (tmp_path / "share.py").write_text(BATCH + SHARED)
    torchrun(tmp_path / "share.py", tmp_path)
    exec(BATCH, one := {})
    del one["features"][3], one["transcripts"][3]
    scores, lengths = one["tdnn"](one["features"])
    loss = one["lfmmi"](scores, lengths, one["transcripts"]).sum() / lengths.sum()
    expected = loss.item(), list(torch.autograd.grad(loss, one["tdnn"].parameters()))
    for rank in 0, 1:
        found = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_torchrun_trains_as_one_process_does(tiny, uninterrupted, tmp_path):
    printed = torchrun(RECIPE / "run.py", *tiny[1], "--out", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["processes"] == 2 and printed.count("Word error rate") == 1
    assert results["loss"] == pytest.approx(uninterrupted[1]["loss"], rel=1e-3)
    torch.testing.assert_close(weights(tmp_path), weights(uninterrupted[0]), rtol=0, atol=1e-3)
