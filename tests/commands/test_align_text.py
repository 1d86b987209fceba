"""How `lattice align` reads and spells ordinary text."""

import doctest
import io
import string
import sys

import pytest

from lattice import InputError

pytest.importorskip("anyascii")
pytest.importorskip("num2words")

from lattice.commands.speech import numerals, spelling
from lattice.commands.speech.spelling import say, spell
from lattice.commands.speech.transcript import read_transcript, split_segments, split_words

ENGLISH = string.ascii_uppercase + "'"
TEXT = "“Café,” she\nsaid.\n"


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("“Hello,”", "HELLO"),
        ("\u2018don\u2019t\u2019", "DON'T"),
        ("well-known", "WELL KNOWN"),
        ("co\u00adop", "COOP"),
        ("naïve", "NAIVE"),
        ("Straße", "STRASSE"),
        ("Søren", "SOREN"),
        ("ﬁne", "FINE"),
        ("Москва", "MOSKVA"),
        ("42.", "FORTY TWO"),
        ("\uff14\uff12", "FORTY TWO"),
        ("1,200", "ONE THOUSAND TWO HUNDRED"),
        ("1984", "NINETEEN EIGHTY FOUR"),
        ("3.05", "THREE POINT ZERO FIVE"),
        ("21st", "TWENTY FIRST"),
        ("007", "ZERO ZERO SEVEN"),
        ("1" * 5000, " ".join(["ONE"] * 5000)),
        ("$5", "FIVE DOLLARS"),
        ("5%", "FIVE PERCENT"),
        ("R&D", "R AND D"),
        ("B2", "B TWO"),
        ("B52", "B FIFTY TWO"),
        ("EM3985771", "EM THREE NINE EIGHT FIVE SEVEN SEVEN ONE"),
        ("mid-1984", "MID NINETEEN EIGHTY FOUR"),
        ("£13.60,", "THIRTEEN POUNDS SIXTY PENCE"),
        ("$1.01", "ONE DOLLAR ONE CENT"),
        ("€0.50", "FIFTY CENTS"),
        ("$0", "ZERO DOLLARS"),
        ("$2.5", "TWO POINT FIVE DOLLARS"),
        ("-5", "MINUS FIVE"),
        ("(\u22120.5°)", "MINUS ZERO POINT FIVE DEGREES"),
        ("-$3.00", "MINUS THREE DOLLARS"),
        ("3-5", "THREE FIVE"),
        ("1.5.2020", "ONE FIVE TWENTY TWENTY"),
        ("🙂", ""),
    ],
    ids=lambda value: value[:12],
)
def test_english(word, expected):
    assert spell(say(word, "en"), ENGLISH) == expected


def test_a_number_too_large_for_its_language_is_read_as_digits():
    assert say("9" * 12, "kn").split() == say("9", "kn").split() * 12


@pytest.mark.parametrize(
    ("word", "language", "expected"),
    [
        ("3,5", "de", "drei komma fünf"),
        ("0,125", "de", "null komma eins zwei fünf"),
        ("-1.000,5", "de-AT", "minus eintausend komma fünf"),
        ("3,5", "fr", "trois virgule cinq"),
        ("IŞIK", "tr", "\u0131ş\u0131k"),
        ("İZMİR", "tr", "izmir"),
        ("izmir", "tr", "İZMİR"),
        ("ΣΟΦΟΣ", "el", "σοφος"),
        ("42", "zh", "42"),
    ],
)
def test_other_languages(word, language, expected):
    numerals.require_language(language)
    assert spell(say(word, language), {*expected, "i" if expected.islower() else "I"}) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mr. J. Li came. “Why?” he said. So did I. No!", [4, 3, 3, 1]),
        ("A HEADING\nIt runs on\nand on. Next\n\nparagraph.", [2, 5, 1, 1]),
        ("NO MARKS\r\nAT ALL HERE\rSO\n", [2, 3, 1]),
        ("I said\nno marks\nat all", [2, 2, 2]),
        ("all small. with marks.", [2, 2]),
        ("你好。好吗\uff1f", [2, 2]),
        (" \n", []),
    ],
)
def test_segments_are_sentences_or_else_lines(text, expected):
    segments = split_segments(text)
    assert [len(each) for each in segments] == expected
    assert [word.text for each in segments for word in each] == split_words(text)
    by_lines = [[word.text for word in each] for each in split_segments(text, by_lines=True)]
    assert by_lines == [split_words(line) for line in text.splitlines() if line.strip()]


def test_other_languages_and_alphabets():
    assert spell(say("1.005", "de"), string.ascii_lowercase + "ü") == "eintausendfünf"
    assert spell("ÉCOLE-l'été", string.ascii_lowercase + "é") == "école lété"
    assert spell("é", "e\u0301") == "e\u0301"
    assert spell("Да,OK", "да") == "да"
    with pytest.raises(InputError, match="--language is 'xx'"):
        numerals.require_language("xx")
    assert doctest.testmod(spelling).failed == 0


def test_words_keep_their_punctuation():
    text = '"So—no...yes---“a-b!" \u00a0\x1b[1mcafe\u0301\x1b[0m\u2028你好。'
    assert split_words(text) == ['"So—', "no...", "yes---", '“a-b!"', "café", "你", "好。"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\n\n"])
def test_every_way_of_saving_reads_alike(tmp_path, encoding, end):
    (tmp_path / "t").write_bytes(TEXT.replace("\n", end).encode(encoding))
    assert split_words(read_transcript(str(tmp_path / "t"))) == TEXT.split()


def test_no_encoding_is_guessed(tmp_path):
    (tmp_path / "t").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(InputError, match="encoding="):
        read_transcript(str(tmp_path / "t"))
    for content in TEXT.encode("utf-16-le"), TEXT.encode("utf-16")[:-1]:
        (tmp_path / "t").write_bytes(content)
        with pytest.raises(InputError, match=r"t: .*not (a text file|text in utf-)"):
            read_transcript(str(tmp_path / "t"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["gbk", "utf-16-le"])
def test_an_encoding_may_be_given_also_for_standard_input(monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("你好 a".encode(encoding))))
    assert read_transcript("-", encoding) == "你好 a"
