import contextlib
import itertools
import math

import pytest

from lattice import InputError
from lattice.graphs import Lexicon, compose, read_lexicon
from tests.support.relations import as_users_save, line, mutations, paths, read_or_refused, summed

WORDS = {"a": {"AH": 3, "EY": 1}, "cat": {"K AE T": 1}, "at": {"AE T": 1, "AH T": 1}}


def spellings(lexicon, words):
    found = summed(paths(lexicon.spell(words)))
    return {" ".join(lexicon.phones.decode(x)): p for (x, _), p in found.items()}


@pytest.mark.parametrize("likely", [None, 0, 0.3, 1])
@pytest.mark.parametrize("words", ["", "a", "cat a a at"])
def test_a_transcript_has_every_choice_and_they_sum_to_one(words, likely):
    options = {} if likely is None else {"silence": "SIL", "silence_probability": likely}
    lexicon = Lexicon(WORDS, **options)
    slots = [pause := [("SIL", likely or 0), ("", 1 - (likely or 0))]]
    for word in words.split():
        slots += [[(x, n / sum(WORDS[word].values())) for x, n in WORDS[word].items()], pause]
    expected = {
        " ".join(x for x, _ in choice if x): p
        for choice in itertools.product(*slots)
        if (p := math.prod(p for _, p in choice))
    }
    assert spellings(lexicon, words) == pytest.approx(expected)
    assert sum(spellings(lexicon, words.split()).values()) == pytest.approx(1)
    labels = tuple(lexicon.words.encode(words.split()))
    by_graph = summed(paths(compose(lexicon.graph(), line(labels))))
    assert by_graph == pytest.approx(
        {(tuple(lexicon.phones.encode(x.split())), labels): p for x, p in expected.items()}
    )


def test_ways_to_give_pronunciations():
    for given in "T UW", ["T", "UW"], ["T UW"], [("T", "UW"), "T UW"], {("T", "UW"): 0.2, "T": 0}:
        assert spellings(Lexicon({"to": given}), "to") == pytest.approx({"T UW": 1})
    assert spellings(Lexicon({"a": [["AH"], ["EY"]]}), "a") == pytest.approx({"AH": 0.5, "EY": 0.5})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Lexicon({}), "no words"),
        (lambda: Lexicon("lexicon.txt"), "must be a dict"),
        (lambda: Lexicon({"a": ""}), "'a' has the pronunciation ''"),
        (lambda: Lexicon({"a": [1, 2]}), "strings"),
        (lambda: Lexicon({"a": []}), "'a' has no pronunciation"),
        (lambda: Lexicon({"a": {"AH": -1}}), "probability -1"),
        (lambda: Lexicon({"a": ["AH", "EY"], "to": "T UW"}), "one pronunciation or several"),
        (lambda: Lexicon(WORDS, silence=True), "silence is True"),
        (lambda: Lexicon(WORDS, silence_probability=2), "silence_probability is 2"),
        (lambda: Lexicon(WORDS).spell("a dog"), "'dog' is not in the lexicon$"),
        (lambda: Lexicon(WORDS).spell("a Cat"), "not in the lexicon, which has 'cat'"),
        (lambda: Lexicon(WORDS).spell([0]), "the word 0 must be a string"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def read(folder, content, **options):
    (folder / "lexicon").write_bytes(content.encode() if isinstance(content, str) else content)
    lexicon = read_lexicon(folder / "lexicon", **options)
    return {w: {x: round(p, 9) for x, p in spellings(lexicon, [w]).items()} for w in lexicon.words}


CMU = ";;; a note\n# another one\nA  AH0\nA(1)  EY1 # letter\n#SIGN  S AH0\nSÉ  S EY1\n"
WEIGHTED = "a 1.0 AH\na\t0.25\tEY #1\nto 1 T UW\n"


def test_forms_of_files(tmp_path):
    expected = {"A": {"AH0": 0.5, "EY1": 0.5}, "#SIGN": {"S AH0": 1}, "SÉ": {"S EY1": 1}}
    for content in CMU, *as_users_save(CMU):
        assert read(tmp_path, content) == expected
    assert read(tmp_path, CMU.encode("latin-1"), encoding="latin-1") == expected
    for content in WEIGHTED, WEIGHTED.replace(".", ","), *as_users_save(WEIGHTED):
        assert read(tmp_path, content) == {"a": {"AH": 0.8, "EY": 0.2}, "to": {"T UW": 1}}
    assert read(tmp_path, "a 1 2\nb 7\n") == {"a": {"1 2": 1}, "b": {"7": 1}}
    assert read(tmp_path, "a 1 2\n") == {"a": {"2": 1}}
    assert read(tmp_path, "a 1 2\n", probabilities=False) == {"a": {"1 2": 1}}
    with pytest.warns(UserWarning, match="silence probabilities"):
        assert read(tmp_path, "a 1 0.2 1.1 0.9 AH\n") == {"a": {"AH": 1}}


@pytest.mark.parametrize("gap", [" ", "\t"])
@pytest.mark.parametrize(
    "numbers",
    ["1", "1.0", "1 0.2", "1 0.2 1.5", "1 0.0 0.0 0.0", "1 0.2 2 1", "1 0 1 1", "1 1 1.5"],
)
def test_a_line_has_up_to_four_numbers_whatever_the_others_have(tmp_path, numbers, gap):
    text = f"dom d o m\nkot {numbers} k o t\n".replace(" ", gap)
    with pytest.warns(match="1 lines give") if " " in numbers else contextlib.nullcontext():
        assert read(tmp_path, text) == {"dom": {"d o m": 1}, "kot": {"k o t": 1}}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ys 1 s\nbyk b 1 k\n", {"ys": "1 s", "byk": "b 1 k"}),
        ("ys 0.5 1 s\nbyk 1 b 1 k\n", {"ys": "1 s", "byk": "b 1 k"}),
        ("öl 0.5 2 l\n", {"öl": "2 l"}),
        ("南京 nan jing\n好 hao\n", {"南京": "nan jing", "好": "hao"}),
        ("南京 1.0 nan jing\n南 nan\n", {"南京": "nan jing", "南": "nan"}),
        ("playing play ##ing #1\n##ed ##ed\n", {"playing": "play ##ing", "##ed": "##ed"}),
        ("a x #2 y # z\n#tag t a g\nc# s i#\n", {"a": "x y", "#tag": "t a g", "c#": "s i#"}),
        ("#my own lexicon\n#\n## to do\n#note\na x\n# x\n", {"a": "x", "#": "x"}),
        ("\fa x\vy \f\n\f\n\v x\n", {"a": "x y", "\v": "x"}),
    ],
)
def test_phones_may_look_like_numbers_or_comments(tmp_path, text, expected):
    assert read(tmp_path, text) == {word: {phones: 1} for word, phones in expected.items()}


@pytest.mark.parametrize("phone", ["#noun", "0.5", "\uff10\uff0e\uff15"])
def test_a_phone_that_may_be_something_else_is_named(tmp_path, phone):
    with pytest.raises(InputError, match=f"if '{phone}' is a phone, pass phones="):
        read(tmp_path, f"cat K {phone} T\n")
    assert read(tmp_path, f"cat K {phone} T\n", phones=["K", phone, "T"]) == {
        "cat": {f"K {phone} T": 1}
    }


def test_text_from_other_programs(tmp_path):
    pasted = "to\tT\xa0UW\ntwo\xa0T\xa0UW\n\xa0\ntoo\xa0T UW\n10\xa0k T UW\n\u3000 T UW\n"
    words = ["to", "two", "too", "10\xa0k", "\u3000"]
    assert read(tmp_path, pasted) == {word: {"T UW": 1} for word in words}
    assert read(tmp_path, "l\u2019œil O\n".encode("cp1252"), encoding="cp1252") == {
        "l\u2019œil": {"O": 1}
    }
    assert read(tmp_path, "e\u0301 ã\né a\u0303 ã\n") == {"e\u0301": {"ã": 0.5, "ã ã": 0.5}}
    assert spellings(read_lexicon(tmp_path / "lexicon"), "é").keys() == {"ã", "ã ã"}


def test_a_word_before_a_tab_may_hold_spaces(tmp_path):
    expected = {"new york": {"N Y": 1}, "to": {"T UW": 1}, "you": {"Y UW": 1}}
    for content in (
        "new york\tN Y\nto\tT UW\nyou\tY UW\n",
        ";;; a note\r\nnew york \t1.0\tN Y\r\nto\t1\tT UW\t\r\nyou\t0.5\tY UW",
    ):
        assert read(tmp_path, content) == expected
    for mixed in "to T\tUW\nyou\tY\tUW\n", "to T\tUW\nyou Y\tUW\n", "to T UW\t# 2\nyou\tY UW\n":
        assert read(tmp_path, mixed) == {"to": {"T UW": 1}, "you": {"Y UW": 1}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a AH\n\nb\n", "line 3: the word 'b' has no phones"),
        ("a 0.5 AH\nb 0.5\n", "line 2: the word 'b' has no phones"),
        ("a -0.5 AH\n", "line 1: the probability is -0.5"),
        (";;; only this\n", "the lexicon has no words"),
        ("a 0.5 AH\nb NaN B\n", "line 2: the probability is NaN"),
        ("a -inf AH\nb 1 B\n", "line 1: the probability is -inf"),
        ("a 1.0 AH\nb #N/A B\n", "line 2: the probability is #N/A"),
        ("a 1.0 AH\nb n/a B\n", "line 2: the probability is n/a"),
        ("a 1 nan 1.0 1.0 AH\n", "line 1 has nan where a finite number"),
        ("a 1 0.5 1.0 inf AH\n", "line 1 has inf where a finite number"),
        ("a 1 0.5 1.0 1.0 0.5 AH\n", "line 1 has 5 numbers"),
        ('"a"\t"AH"\n"to"\t"T UW"\n', "every line is in quotes"),
        ("at,AE T\nto,T UW\n", "every word has ',' after it"),
        ("at; AE T\nto; T UW\n", "every word has ';' after it"),
        ("a\0 \0b", "line 1 .* not a text file"),
    ],
)
def test_bad_files_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=f"lexicon: {message}"):
        read(tmp_path, content)


def test_real_lexicons(data):
    cmu = read_lexicon(data / "formats/lexicon/cmudict_excerpt.dict")
    assert len(cmu.words) == 15
    assert set(spellings(cmu, "aalborg")) == {"AO1 L B AO0 R G", "AA1 L B AO0 R G"}
    path = data / "formats/lexicon/test_basic.txt"
    kaldi = read_lexicon(path)
    for row in path.read_text(encoding="utf-8").splitlines():
        word, phones = row.split("\t")
        assert spellings(kaldi, [word]) == pytest.approx({phones.strip(): 1})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("text", [CMU, WEIGHTED], ids=["cmu", "weighted"])
def test_damaged_files_are_read_or_refused(tmp_path, text):
    for content in mutations(text.encode(), 200):
        with read_or_refused(tmp_path / "lexicon"):
            for choices in read(tmp_path, content).values():
                assert sum(choices.values()) == pytest.approx(1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_damage_after_a_byte_order_mark_is_named(tmp_path, encoding):
    (tmp_path / "lexicon.txt").write_bytes("cat k a t\ndog d o g".encode(encoding) + b"\xff")
    with pytest.raises(InputError, match=r"line 2: .* is not text in utf"):
        read_lexicon(tmp_path / "lexicon.txt")
