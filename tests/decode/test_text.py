"""The text is what the model wrote, and words and hotwords are matched apart from it."""

import itertools
import math
import pickle
import re
import string

import pytest
import torch

from lattice import InputError
from lattice.decode import LanguageModel, ctc_decoder, read_hotwords
from tests.support.decoding import NO_BEAM, first, hears, lattice_paths
from tests.support.relations import as_users_save

pytestmark = pytest.mark.filterwarnings("error")
LETTERS = ["<pad>", " ", *string.ascii_letters, *".,?'\"-#"]
NO_BONUS = {"lm_weight": 1.0, "word_score": 0.0}


@pytest.mark.parametrize(
    "hotword", ["Nadia", "nadia", "NADIA", "ask Nadia", "Nadia, now", "Nadia."]
)
def test_a_hotword_beside_punctuation_and_in_any_case(hotword):
    scores = hears("ask Nadya, now", LETTERS, {7: "i"})
    assert first(ctc_decoder(LETTERS), scores).text == "ask Nadya, now"
    assert first(ctc_decoder(LETTERS), scores, hotwords=[hotword]).text == "ask Nadia, now"


def test_a_list_with_both_cases_tells_them_apart():
    decoder, scores = ctc_decoder(LETTERS), hears("New Yark iphone", LETTERS, {5: "o", 10: "P"})
    assert first(decoder, scores, hotwords=["new york", "iPhone"]).text == "New York iPhone"


def test_a_hotword_leaves_what_is_around_it():
    text, decoder = "ask Thornton's son, Thornton.", ctc_decoder(LETTERS)
    found = first(decoder, hears(text, LETTERS), hotwords={"Thornton": 5, "so": 9, "C#": 9})
    assert (found.text, found.words) == (text, text.split())
    assert found.score - found.acoustic_score == pytest.approx(10)


@pytest.mark.parametrize(
    "text", ["I think so. Do you?", '"I think, so" - do-you ?', "'I think so' Do you"]
)
@pytest.mark.parametrize("case", [str.lower, str.upper, str])
@pytest.mark.parametrize("is_closed", [False, True])
def test_words_are_scored_apart_from_punctuation_and_case(text, case, is_closed):
    words = case("I think so do you").split()
    lm, scores = LanguageModel.estimate([words, words[::-1]]), hears(text, LETTERS)
    decoder = ctc_decoder(LETTERS, lm, lexicon=words if is_closed else None)
    found = first(decoder, scores)
    assert (found.text, found.lm_score) == (text, pytest.approx(lm.score(words)))
    assert found.acoustic_score == pytest.approx(scores.amax(2).sum().item())
    assert found.score == pytest.approx(found.acoustic_score + 0.5 * found.lm_score + 1.5 * 5)
    assert first(ctc_decoder(LETTERS, lexicon=words), scores).text == text


def test_a_word_that_is_listed_with_its_punctuation_is_scored_so():
    lm = LanguageModel.estimate(["'tis U.S. well-known so.", "tis tis U well , known"])
    decoder = ctc_decoder(LETTERS, lm)
    for text, words in [
        ("'tis U.S., well-known so.", "'tis U.S. well-known so."),
        ('"tis U. well , known so?', "tis U well , known so."),
    ]:
        assert first(decoder, hears(text, LETTERS)).lm_score == pytest.approx(lm.score(words))


@pytest.mark.parametrize("marks", [[" "], ["|"], ["▁", "▁今天", "很好"], []])
@pytest.mark.parametrize("has_lm", [False, True])
def test_a_chinese_hotword(marks, has_lm):
    tokens = ["<blk>", *"今天汽气很好", *marks]
    heard = ["▁今天", "天", "汽", "很好"] if "很好" in marks else "今天天汽很好"
    lm = LanguageModel.estimate(["今天天 汽 很好", "今天天 气 很好"]) if has_lm else None
    decoder, scores = ctc_decoder(tokens, lm), hears(heard, tokens, {heard.index("汽"): "气"})
    assert first(decoder, scores).text == "今天天汽很好"
    assert first(decoder, scores, hotwords=["天气"]).text == "今天天气很好"


@pytest.mark.parametrize("heard", ["今天天气 很好", ["今", "天天", "气", " ", "很", "好"]])
def test_a_model_cuts_chinese_into_words_but_leaves_its_text(heard):
    tokens, lm = ["<blk>", *" 今天气很好", "天天"], LanguageModel.estimate(["今天 天气 很好"])
    (found, *others) = ctc_decoder(tokens, lm)(hears(heard, tokens), nbest=5)[0]
    assert (found.text, found.words, others) == ("今天天气 很好", ["今天", "天气", "很好"], [])
    assert found.lm_score == pytest.approx(lm.score(found.words))
    assert len(found.spans) == 3 and all(begin < end for begin, end in found.spans)


def test_a_hotword_of_phones():
    tokens = ["<pad>", "dʒ", "ɛ", "ʌ", "s", "t"]
    decoder = ctc_decoder(tokens, word_delimiter=None)
    scores = hears(["dʒ", "ɛ", "s", "t"], tokens, {1: "ʌ"})
    assert first(decoder, scores).text == "dʒ ɛ s t"
    assert first(decoder, scores, hotwords=["dʒ ʌ s t"]).text == "dʒ ʌ s t"


def test_words_and_hotwords_in_bytes():
    tokens = ["<blk>", "▁the", "▁", "<0xE9>", "<0xB1>", "<0xBB>", "<0xBA>"]
    scores = hears([*tokens[1:5], "<0xBA>"], tokens, {4: "<0xBB>"})
    assert first(ctc_decoder(tokens), scores).text == "the 鱺"
    assert first(ctc_decoder(tokens), scores, hotwords=["鱻"]).text == "the 鱻"
    assert first(ctc_decoder(tokens, lexicon=["the", "鱻"]), scores).text == "the 鱻"


@pytest.mark.parametrize("weight", [None, 20, 1e4])
@pytest.mark.parametrize("lm", [None, LanguageModel.estimate(["a cat sat", "a zebra"])])
def test_no_weight_overwrites_sure_speech(weight, lm):
    decoder, scores = ctc_decoder(LETTERS, lm, hotword_weight=weight), hears("a cat saw", LETTERS)
    assert decoder(scores, hotwords=["zebra", "I", "a cat saw it", "cats"]) == decoder(scores)


@pytest.mark.parametrize("has_lm", [False, True])
def test_an_unfinished_phrase_changes_nothing(has_lm):
    tokens, lm = "-|abz", LanguageModel.estimate(["a ab b", "bb a"]) if has_lm else None
    decoder, scores = ctc_decoder(tokens, lm, beam=4), 2 * torch.randn(30, 25, 5).double()
    scores[..., 4] = -math.inf
    for (plain,), row in zip(decoder(scores), scores, strict=True):
        hotwords = {f"{' '.join(plain.words[:end])} z": 50 for end in (1, 2, 9)} | {"bab z": 9}
        found = first(decoder, row[None], hotwords=hotwords)
        assert (found.text, found.score) == (plain.text, pytest.approx(plain.score))


@pytest.mark.parametrize("lexicon", [None, ["a", "A", "aa", "a-a"]])
def test_without_a_beam_the_n_best_are_all_texts(lexicon):
    """Pieces hold spaces and punctuation anywhere, so several words may end in one."""
    tokens, lm = ["<b>", "a", "A", "▁", "-", "a▁a,▁"], LanguageModel.estimate(["a aa", "a-a a"])
    decoder = ctc_decoder(tokens, lm, lexicon=lexicon, unknown_score=0, **NO_BONUS, **NO_BEAM)
    scores, texts = torch.randn(4, 6, dtype=torch.float64), {}
    for path in itertools.product(range(6), repeat=4):
        text = "".join(tokens[at] for at, _ in itertools.groupby(path) if at)
        words, score = tuple(text.replace("▁", " ").split()), scores[range(4), path].sum().item()
        texts[words] = max(score, texts.get(words, -math.inf))
    (found,) = decoder(scores[None], nbest=10**4)
    assert len({each.text for each in found}) == len(found)
    assert len(found) == len(texts) if lexicon is None else 99 < len(found) < len(texts)
    for each in found:
        assert each.acoustic_score == pytest.approx(texts[tuple(each.words)])
        assert len(each.spans) == len(each.words)
        if re.fullmatch(r"(aa?,?( |$))*", each.text):
            assert each.score - each.acoustic_score == pytest.approx(each.lm_score)
            assert each.lm_score == pytest.approx(lm.score(each.text.replace(",", "")))
    paths = lattice_paths(decoder.lattices(scores[None])[0])
    assert paths == pytest.approx({tuple(each.words): each.score for each in found})


@pytest.mark.parametrize("in_file", [False, True])
def test_a_closed_list_gives_its_best_whole_entry(tmp_path, in_file):
    tokens, dates = ["<blank>", *"0123456789/"], ["10/10/2019", "11/10/2020"]
    (tmp_path / "dates").write_text("\n".join(dates))
    decoder = ctc_decoder(tokens, lexicon=tmp_path / "dates" if in_file else dates)
    scores, stream = hears("10/10/201", tokens, lead=12), decoder.stream()
    found = first(decoder, scores)
    assert (found.text, found.is_final) == ("10/10/2019", True)
    for frame in scores[0]:
        stream.feed(frame[None])
    assert stream.finish() == [found]
    assert list(lattice_paths(decoder.lattices(scores)[0])) == [("10/10/2019",)]


def test_an_entry_of_several_words():
    decoder = ctc_decoder(LETTERS, lexicon=["new york", "new", "yore"])
    assert first(decoder, hears("New Yark.", LETTERS, {5: "o"})).text == "New York."
    assert first(decoder, hears("new yore york", LETTERS, {12: "e"})).text == "new yore yore"


@pytest.mark.parametrize("space", ["|", "<space>", ""])
@pytest.mark.parametrize("is_nemos", [False, True])
def test_a_model_of_syllables(space, is_nemos):
    tokens = ["<pad>", "|", *"상삼성전자"]
    scores, units = hears("상성|전자", tokens, {0: "삼"}), [*"삼성", space, *"전자"]
    if is_nemos:
        units = [chr(100 + tokens.index(each)) for each in "삼성|전자"]
    lm = LanguageModel.estimate([units := list(filter(None, units))] * 9)
    found = first(ctc_decoder(tokens, lm, lm_unit="token"), scores)
    assert (found.text, found.lm_score) == ("삼성 전자", pytest.approx(lm.score(units)))
    assert found.score == pytest.approx(
        found.acoustic_score + found.lm_score / 2 + 0.75 * len(units)
    )
    if space == "|" and not is_nemos:
        with pytest.raises(InputError, match="pass lm_unit='token'"):
            ctc_decoder(tokens, lm)
    elif not is_nemos:
        assert first(ctc_decoder(tokens, lm), scores).text in ("상성 전자", "삼성 전자")


def test_a_model_of_words_is_none_of_tokens():
    lm = LanguageModel.estimate(["a cat sat on the mat"])
    with pytest.raises(InputError, match="lm_unit is 'token', but lm's words are not the tokens"):
        ctc_decoder(LETTERS, lm, lm_unit="token")
    with pytest.raises(InputError, match="lm_unit is 'letter', but must be one of"):
        ctc_decoder(LETTERS, lm, lm_unit="letter")


def test_a_model_without_weight_changes_nothing():
    lm, scores = LanguageModel.estimate(["a cat"]), 3 * torch.randn(4, 30, len(LETTERS))
    weightless = ctc_decoder(LETTERS, lm, lm_weight=0, word_score=0)
    assert weightless(scores, nbest=3) == ctc_decoder(LETTERS)(scores, nbest=3)


def test_a_model_with_scores_of_its_own_is_refused():
    class Neural(LanguageModel):
        def score(self, words):
            return 0.0

    with pytest.raises(InputError, match="lm has a `score` of its own"):
        ctc_decoder(LETTERS, Neural.estimate(["a cat"]))


def test_scores_apart_survive_streams_and_pickles():
    lm, scores = LanguageModel.estimate(["a ab b", "bb a"]), 3 * torch.randn(400, 4).double()
    decoder = pickle.loads(pickle.dumps(ctc_decoder("-|ab", lm, unknown_score=-math.inf)))
    stream = decoder.stream()
    for chunk in scores.split(7):
        partial = stream.feed(chunk)
    for each in pickle.loads(pickle.dumps(stream.finish(nbest=3))):
        assert each.lm_score == pytest.approx(lm.score(each.words))
        assert each.score == pytest.approx(
            each.acoustic_score + each.lm_score / 2 + 1.5 * len(each.words)
        )
    whole = decoder.stream().feed(scores)
    assert (partial.acoustic_score, partial.lm_score) == pytest.approx(
        (whole.acoustic_score, whole.lm_score)
    )


HOTWORDS = 'new york\nNadia:20\nZoë :3.5\n# names\nBoeing 747\n"Apollo 11"\n天气:-2\nat 10:30\n'
READ = [
    "new york",
    ("Nadia", 20),
    ("Zoë", 3.5),
    "Boeing 747",
    "Apollo 11",
    ("天气", -2),
    "at 10:30",
]


def test_lists_of_hotwords_as_users_keep_them(tmp_path):
    path = tmp_path / "hotwords"
    for content in as_users_save(
        HOTWORDS.replace("new york", "york")
        .replace(" 747", "")
        .replace(" 11", "")
        .replace("at 10", "10")
    ):
        path.write_bytes(content)
        assert read_hotwords(path) == ["york", *READ[1:3], "Boeing", "Apollo", READ[5], "10:30"]
    for text, expected in [
        (HOTWORDS, READ),
        ("a b\t200\nc,2\nApollo 11 :4", [("a b", 200), ("c", 2), ("Apollo 11", 4)]),
    ]:
        path.write_text(text, encoding="utf-8")
        assert read_hotwords(path) == expected
    for text, message in ("a\nb 3,5", "line 2 .* decimal point"), ("a :1e999", "line 1's weight"):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            read_hotwords(path)


@pytest.mark.parametrize(
    ("text", "weights", "expected"),
    [
        ("Nadia 20\nNadia :3.5", None, [("Nadia", 20), ("Nadia", 3.5)]),
        ("Apollo 11 5\nnew york 2", None, [("Apollo 11", 5), ("new york", 2)]),
        ("Nadia 200\nnew york", True, [("Nadia", 200), "new york"]),
        ("Apollo 11\nWindows 10", False, ["Apollo 11", "Windows 10"]),
        ("Paris, 2024\nJohn 3:16\nR2D2,5", None, ["Paris, 2024", "John 3:16", ("R2D2", 5)]),
        ('"a,b" 3\n"the ""Ritz"""', None, [("a,b", 3), 'the "Ritz"']),
        ("Nadia 20", None, [("Nadia", 20)]),
        ("Ann\nNadia 20\nBob :2", None, ["Ann", ("Nadia", 20), ("Bob", 2)]),
        ("Nadia\nPython 3.11", None, "line 2 .* may be a weight or not"),
        ("Apollo 11\nApollo 13", None, "may be a weight or not"),
        ("Apollo 11\nNadia\t3", None, "may be a weight or not"),
        ("Nadia 200\nBob 20", None, "may be a weight or not"),
        ("Nadia,3,name", None, "only a weight may follow"),
        ('["Nadia", "Bob"]', None, "only a weight may follow"),
    ],
)
def test_a_hotwords_number_is_read_rightly_or_refused(tmp_path, text, weights, expected):
    (path := tmp_path / "hotwords").write_text(text)
    if isinstance(expected, list):
        assert read_hotwords(path, weights=weights) == expected
    else:
        with pytest.raises(InputError, match=expected):
            read_hotwords(path)


@pytest.mark.parametrize(
    ("heard", "at", "rival", "hotword"),
    [
        ("$Nadya", 4, "i", "Nadia"),
        ("hi Nadya😀", 6, "i", "Nadia"),
        ("use C+t now", 6, "+", "C++"),
        ("bu İzmer", 6, "i", "izmir"),
        ("삼상전자는 좋다", 1, "성", "삼성전자"),
    ],
)
def test_a_hotword_beside_signs_and_in_other_scripts(heard, at, rival, hotword):
    tokens = ["<blank>", *sorted({" ", *heard, rival})]
    found = first(ctc_decoder(tokens), hears(heard, tokens, {at: rival}), hotwords=[hotword])
    assert found.text == heard[:at] + rival + heard[at + 1 :]


def test_a_hotword_is_not_cut_down_to_what_the_tokens_spell():
    tokens = ["<blank>", *" abc"]
    decoder, scores = ctc_decoder(tokens), hears("a b", tokens, {2: "c"})
    with pytest.warns(UserWarning, match="cannot spell the hotword 'c#'"):
        assert first(decoder, scores, hotwords=["c#"]).text == "a b"
    assert first(decoder, scores, hotwords=["a-c"]).text == "a c"
    with pytest.raises(InputError, match="pass read_hotwords"):
        decoder(scores, hotwords="names.txt")


def test_a_model_of_words_deletes_no_sign():
    tokens, lm = ["<blank>", *" ab+=$"], LanguageModel.estimate(["a b a"] * 9, 2)
    scores = hears("a + b = $a", tokens, lead=3.0)
    found = first(ctc_decoder(tokens, lm), scores)
    assert found.text == "a + b = $a" and found.lm_score == pytest.approx(lm.score("a b a"))


def test_a_model_mends_a_letter_anywhere_within_the_beam():
    scores = hears("the cot", LETTERS, lead=20.0)
    scores[0, 11, LETTERS.index("a")] = -7.0
    lm = LanguageModel.estimate(["the cat"] * 9 + ["a dog"], 2)
    assert first(ctc_decoder(LETTERS, lm, unknown_score=-3), scores).text == "the cat"


def test_a_beam_that_was_given_is_kept():
    tokens, lm = ["<blank>", *" abcd"], LanguageModel.estimate(["ab c", "dab cab ad"], 2)
    scores = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)).log_softmax(2)

    def found(**options):
        return pickle.loads(pickle.dumps(ctc_decoder(tokens, lm, **options)))(scores, nbest=500)

    assert found(beam=8, max_active=200) == found(beam=8, max_active=None) != found(max_active=200)


def test_a_file_of_phrases_is_no_lexicon_of_spellings(tmp_path):
    (path := tmp_path / "places").write_text("New York\nSan Jose\nGate C\n")
    with pytest.raises(InputError, match="'New York' is not a word and then its tokens"):
        ctc_decoder(LETTERS, lexicon=path)
    decoder = ctc_decoder(LETTERS, lexicon=path.read_text().split("\n"))
    assert first(decoder, hears("Gate C", LETTERS)).text == "Gate C"


def test_a_model_whose_words_are_all_whole_pieces():
    tokens, lm = ["[PAD]", "yes", "no", "##w"], LanguageModel.estimate(["yes no"] * 9, 2)
    assert first(ctc_decoder(tokens, lm), hears(["yes", "yes"], tokens, {1: "no"})).text == "yes no"


def test_a_string_of_lines_is_split():
    decoder, scores = ctc_decoder(LETTERS), hears("ask Nadya", LETTERS, {7: "i"})
    expected = decoder(scores, hotwords={"ask": 6, "Nadia": 20})
    assert decoder(scores, hotwords="ask\r\nNadia :20\r\n") == expected
    assert decoder(scores, hotwords=["ask\n", ("Nadia\n", 20)]) == expected
    with pytest.raises(InputError, match="has several lines"):
        decoder(scores, hotwords=["ask\nNadia"])
