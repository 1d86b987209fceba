"""`lattice wer`."""

import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from lattice.__main__ import main

SCLITE = ["sclite"] if shutil.which("sclite") else ["sctk", "sclite"]
SUMMARY = (
    "WER 42.86%: 3 errors in 7 words (1 substituted, 1 deleted, 1 inserted); "
    "2 of 3 lines have errors\n"
)


@pytest.fixture
def wer(tmp_path, monkeypatch, capsys):
    """Return a function from two texts to the status, the output and the notes."""
    monkeypatch.chdir(tmp_path)

    def run(references, hypotheses, *options):
        Path("ref").write_bytes(references.encode())
        Path("hyp").write_bytes(hypotheses.encode())
        return main(["wer", "ref", "hyp", *options]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("references", "hypotheses"),
    [
        ("the cat sat\nyes\nit is so\n", "the bat sat down\n\nIT IS SO\n"),
        ("\ufeffthe\tcat sat\r\nyes\r\nit is so", "the bat sat down\n\nit is so\n\n\n"),
        ("u1 the cat sat\n\nu2 yes\nu3 it is so\n", "u3 it is so\nu2\nu1 the bat sat down"),
        ("the cat sat (a)\nyes (b)\nit is so (c)\n", "(b)\nthe bat sat down (a)\nit is so (c)\n"),
        ("a the cat sat\nb yes\nc it is so\n", "a\tthe bat sat down\nb\t\nc\tit is so\n"),
        ("the cat sat (a b)\nyes (b)\nit is so (c)\n", "a b\tthe bat sat down\nc\tit is so\n"),
    ],
)
def test_every_layout(wer, references, hypotheses):
    assert wer(references, hypotheses)[:2] == (0, SUMMARY)


def test_the_alignment_is_shown(wer):
    assert wer("u1 the cat sat on it\n", "u1 the black hat sat it\n", "--align")[1].startswith(
        "u1\nREF: the ***** cat sat on it\nHYP: the black hat sat ** it\n         I     S       D\n"
    )


def test_a_wrapped_text_pairs_with_one_line(wer):
    assert wer("the cat\nsat on\n\nit\n", "the cat sat on it\n")[1].startswith("WER 0.00%")


def test_case_punctuation_and_characters(wer):
    texts = "“Don\u2019t go,” she said.", "don't go she said"
    _, out, notes = wer(*texts)
    assert "3 errors" in out and "--ignore-punctuation" in notes
    assert "0 errors" in wer(*texts, "--ignore-punctuation")[1]
    assert "1 errors" in wer(*texts, "--ignore-punctuation", "--keep-case")[1]
    assert wer("你好 天气", "你好天", "--characters")[1].startswith("CER 25.00%")


@pytest.mark.parametrize(
    ("references", "hypotheses", "message"),
    [
        ("a\nb\nc\n", "a\nb\n", "3 lines of references, but 2"),
        ("u1 a\n", "u2 a\n", "named 'u2'"),
        ("u1 a\nu1 b\n", "u1 a\n", "line 2 is the second"),
        ("1 a\n2 b\n", "1 a\n2 b\n", "--format kaldi"),
        ("{ a / b } c (u1)\n", "a c (u1)\n", "alternatives"),
        ("\n", "a\n", "holds no words"),
        ("a " * 50_000, "b " * 50_000, "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_unclear_is_refused(wer, references, hypotheses, message):
    status, out, notes = wer(references, hypotheses)
    assert (status, out) == (1, "") and message in notes


def test_sclites_costs_favour_matches(wer):
    assert "(2 substituted, 4 deleted, 2 inserted)" in wer("e a a f a d f e", "c d b e c f")[1]


@pytest.mark.skipif(not shutil.which(SCLITE[0]), reason="NIST's sctk is not installed")
def test_it_agrees_with_sclite(wer):
    rng = random.Random(0)
    texts = (
        "".join(
            f"{' '.join(rng.choices('abcD', k=rng.randrange(12)))} (s_{n})\n" for n in range(500)
        )
        for _ in range(2)
    )
    found = re.findall(r"(\d+) (?:substituted|deleted|inserted)", wer(*texts)[1])
    options = "-r ref trn -h hyp trn -i spu_id -o rsum stdout"
    table = subprocess.check_output([*SCLITE, *options.split()], text=True)
    assert found == re.findall(r"\d+", re.search(r"\| *Sum .*", table)[0])[3:6]


def test_a_file_with_times_is_not_scored_as_words(wer, capsys):
    wer("a\n", "1\n00:00:00,000 --> 00:00:01,000\na\n")
    assert main(["wer", "ref", str(Path("hyp").rename("hyp.SRT"))]) == 1
    assert "times would count as words" in capsys.readouterr().err


def test_an_error_names_the_commands_option(wer, capsys):
    Path("old").write_bytes("café".encode("cp1252"))
    assert main(["wer", "old", "old"]) == 1 and "--encoding" in capsys.readouterr().err
