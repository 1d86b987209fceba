"""Subtitles and TextGrids, read back by parsers that did not write them."""

import html
import itertools
import random
import re
import shutil
import subprocess
import unicodedata

import pytest

for needed in "anyascii", "av", "num2words", "praatio":
    pytest.importorskip(needed)
pysubs2, webvtt = pytest.importorskip("pysubs2"), pytest.importorskip("webvtt")

from lattice.commands.speech.formats import FORMATS, Result  # noqa: E402
from lattice.commands.speech.subtitles import make_cues  # noqa: E402
from lattice.commands.speech.timing import Timing, Word  # noqa: E402

MARKUP = r'<i>a</i> <b> {\an8} {y:i} R&D &amp; --> C:\new \N "q" 1<2'


def spoken(text, start=0.0, space=" "):
    """Each word takes 0.3 s. Each `_` is a pause of 0.5 s."""
    words = []
    for word in text.split():
        words += [Word(word, start, start + 0.25, 1.0, space + word)] * (word != "_")
        start = round(start + (0.5 if word == "_" else 0.3), 3)
    return words


def written(kind, words):
    return FORMATS[kind](
        Result("a", words[-1].end + 5 if words else 5, Timing(words), 1, "en", False)
    )


def lines_of(text):
    return [cue.lines for cue in make_cues(spoken(text), 999)]


def test_cues_end_at_sentences_and_pauses():
    assert lines_of("Hello, Mr. Hale. Is it 3.5? yes _ _ no _ never") == [
        ["Hello, Mr. Hale."],
        ["Is it 3.5? yes"],
        ["no never"],
    ]


def test_long_sentences_break_at_commas_and_short_pauses():
    text = "When the rain had stopped at last, we went out to the garden _ and there we found"
    assert lines_of(f"{text} that the old apple tree had fallen down") == [
        ["When the rain had stopped at last,", "we went out to the garden"],
        ["and there we found that the", "old apple tree had fallen down"],
    ]


@pytest.mark.parametrize("seed", range(5))
def test_cues_keep_every_word_and_the_limits(seed):
    rng = random.Random(seed)
    choices = ["a", "of", "word", "longer", "extraordinarily", "And,", "End.", "_"]
    words = spoken(" ".join(rng.choices(choices, [rng.random() ** 3 for _ in choices], k=3000)))
    cues = make_cues(words, words[-1].end)
    assert " ".join(line for cue in cues for line in cue.lines).split() == [w.word for w in words]
    assert all(len(cue.lines) <= 2 and max(map(len, cue.lines)) <= 42 for cue in cues)
    assert all(0 < cue.end - cue.start <= 7.001 for cue in cues)
    assert all(a.end <= b.start for a, b in itertools.pairwise(cues))
    assert cues[-1].end == words[-1].end


def test_chinese_gets_no_spaces_and_half_the_characters():
    cues = make_cues(spoken("你 好 " * 15, space=""), 99)
    assert "".join(line for cue in cues for line in cue.lines) == "你好" * 15
    assert max(len(line) for cue in cues for line in cue.lines) <= 21


def test_each_library_reads_the_others_file(tmp_path):
    words = spoken("One two. _ _ Café", start=3599.5)
    (tmp_path / "a.srt").write_text(written("srt", words), "utf-8")
    assert [(c.start, c.end, c.text) for c in webvtt.from_srt(str(tmp_path / "a.srt"))] == [
        ("00:59:59.500", "01:00:00.500", "One two."),
        ("01:00:01.100", "01:00:02.100", "Café"),
    ]
    found = pysubs2.SSAFile.from_string(written("vtt", words))
    assert [(c.start, c.end, c.text) for c in found] == [
        (3599500, 3600500, "One two."),
        (3601100, 3602100, "Café"),
    ]


def test_markup_stays_text(tmp_path):
    words = spoken(MARKUP)
    (tmp_path / "a.vtt").write_text(written("vtt", words), "utf-8")
    shown = " ".join(html.unescape(each.text) for each in webvtt.read(str(tmp_path / "a.vtt")))
    assert shown.split() == MARKUP.split()
    srt = written("srt", words)
    assert re.findall(r"</?\w+>|\{\\|\{\w:|&\w+;|\\[Nn]|-->", srt) == ["-->"]
    assert unicodedata.normalize("NFKC", srt.replace("\u2060", "")).split()[4:] == MARKUP.split()
    assert [each.plaintext for each in pysubs2.SSAFile.from_string(srt)] == [
        srt.split("\n", 2)[2].strip()
    ]
    labels = re.findall(r'text = "((?:[^"]|"")+)" *\n', written("textgrid", words))
    assert [each.replace('""', '"') for each in labels] == MARKUP.split()


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")
@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_ffmpeg_finds_no_markup(tmp_path, kind):
    (path := tmp_path / f"a.{kind}").write_text(written(kind, spoken("<i>a</i> <3> 1<2")), "utf-8")
    found = subprocess.check_output(["ffmpeg", "-v", "error", "-i", path, "-f", "ass", "-"])
    assert found.decode().replace("\u2060", "").strip().endswith(",,<i>a</i> <3> 1<2")


def test_a_recording_without_words():
    assert [written(kind, []).strip() for kind in ("txt", "ctm", "srt", "vtt")] == [""] * 3 + [
        "WEBVTT"
    ]
    assert "intervals: size = 1" in written("textgrid", [])
