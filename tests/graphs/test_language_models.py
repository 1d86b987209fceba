import gzip
import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch

from lattice import Graph, InputError, size_limits
from lattice.graphs import compose, estimate_ngram, read_arpa
from lattice.graphs.io.fields import Fields, WordIndex
from tests.support.arpa import back_off_score, random_arpa, short_sentences
from tests.support.relations import (
    arc_list,
    as_users_save,
    line,
    mutations,
    paths,
    random_transducer,
    read_or_refused,
)


def weights(graph, labels):
    return [weight for _, _, weight in paths(compose(line(labels), graph))]


def windows(labels, order):
    padded = ("<s>",) * (order - 1) + (*labels, "</s>")
    return [padded[at : at + order] for at in range(len(labels) + 1)]


@pytest.fixture(params=["at once", "in groups"])
def _counting(request, monkeypatch):
    if request.param == "in groups":
        monkeypatch.setattr("lattice.graphs.language.ngram._ARCS_AT_ONCE", 2)


@pytest.mark.usefixtures("_counting")
@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_an_ngram_is_the_ratio_of_expected_counts(order):
    rng = np.random.default_rng(order)
    graphs = [random_transducer(rng, acceptor=True, arcs=6) for _ in range(4)]
    graphs = [graph for graph in graphs if paths(graph)]
    graphs[0] = graphs[0].replace(weight=graphs[0].weight - 900)
    sequences = [[2, 0, 2], [], torch.tensor([1, 2]), np.array([2, 0, 2])]
    counts, histories = Counter(), Counter()
    for listed in [paths(graph) for graph in graphs + [line(list(x)) for x in sequences]]:
        total = np.logaddexp.reduce([weight for *_, weight in listed])
        for labels, _, weight in listed:
            for window in windows(labels, order):
                counts[window] += math.exp(weight - total)
                histories[window[:-1]] += math.exp(weight - total)
    found = paths(estimate_ngram(graphs + sequences, order), 4)
    actual = {labels: math.exp(weight) for labels, _, weight in found}
    assert len(actual) == len(found)
    for labels in (x for n in range(5) for x in itertools.product(range(3), repeat=n)):
        if all(histories[w[:-1]] or w not in counts for w in windows(labels, order)):
            ratios = [counts[w] and counts[w] / histories[w[:-1]] for w in windows(labels, order)]
            assert actual.get(labels, 0) == pytest.approx(math.prod(ratios))


@pytest.mark.parametrize(
    ("transcripts", "order", "message"),
    [
        ([], 2, "transcripts is empty"),
        ([[0]], 0, "order is 0"),
        ([[0], [1, -1]], 2, r"transcripts\[1\]\[1\] is -1"),
        (["a b"], 2, r"transcripts\[0\] must hold numbers"),
        ([[0], Graph.from_arcs([(0, 0, 0)], final=0)], 2, r"transcripts\[1\] has a cycle"),
        ([[0], Graph.from_arcs([(0, 1, 0)], final=2)], 2, r"transcripts\[1\] has no path"),
        ([line([0]).replace(weight=torch.zeros(1, requires_grad=True))], 2, "is learned"),
    ],
)
@pytest.mark.usefixtures("_counting")
def test_bad_transcripts_are_named(transcripts, order, message):
    with pytest.raises(InputError, match=message):
        estimate_ngram(transcripts, order)


@pytest.mark.usefixtures("_counting")
def test_an_order_past_the_longest_transcript_costs_nothing_more():
    transcripts = [[0], [0, 1, 0, 1, 1], [], [0, 1], [0, 1]]
    with pytest.raises(InputError, match=r"order is 1,000,000,000, but the limit.*ngram_order="):
        estimate_ngram(transcripts, 10**9)
    with size_limits(ngram_order=math.inf):
        graph = estimate_ngram(transcripts, 10**15)
    found = {labels: math.exp(weight) for labels, _, weight in paths(graph, 9)}
    assert found == pytest.approx({(): 0.2, (0,): 0.2, (0, 1): 0.4, (0, 1, 0, 1, 1): 0.2})
    assert arc_list(graph) == arc_list(estimate_ngram(transcripts, 6))


def test_graphs_with_too_many_ngrams_are_refused_before_they_are_counted():
    choices = Graph.from_arcs([(i, i + 1, y) for i in range(60) for y in range(2)], final=60)
    assert estimate_ngram([choices], 4).num_states == 15
    with size_limits(arcs=10_000), pytest.raises(InputError, match="counting 12-grams may take"):
        estimate_ngram([choices], 12)


def check_scores(path, sentences):
    exact, compact, text = read_arpa(path), read_arpa(path, exact=False), path.read_text()
    for words in sentences:
        labels, expected = exact.symbols.encode(words), pytest.approx(back_off_score(text, words))
        assert weights(exact, labels) == [expected]
        assert expected in weights(compact, labels)


@pytest.mark.parametrize("name", ["input", "missing_backoffs", "unused_backoffs"])
def test_small_arpa_files(data, name):
    check_scores(data / f"formats/arpa/{name}.arpa", short_sentences("ab", 4))


def test_a_real_arpa_file(data):
    path, rng = data / "formats/arpa/test_lm.arpa", np.random.default_rng(0)
    rows = [row.split()[1:] for row in path.read_text().split("3-grams:")[1].splitlines()]
    rows = [[word for word in row if "s>" not in word] for row in rows]
    check_scores(path, [rows[i] + rows[j] for i, j in rng.integers(len(rows), size=(30, 2))])


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_random_arpa_models(tmp_path, order):
    for seed in range(3):
        (tmp_path / "lm").write_text(random_arpa(np.random.default_rng(seed), order))
        check_scores(tmp_path / "lm", short_sentences("ab", 3))


ARPA = """Written by hand
\\data\\
ngram 1=4
ngram 2=2

\\1-grams:
-99 <s> -0.5
-0.5 a -0.25
-0.75 b
-1 </s>

\\2-grams:
-0.125 <s> a
-inf a </s>

\\end\\
"""


def read(folder, content, *words, **options):
    (folder / "lm").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_arpa(folder / "lm", *words, **options)


def test_forms_of_arpa_files(tmp_path):
    clean = read(tmp_path, ARPA)
    assert weights(clean, [0]) == []
    for content in *as_users_save(ARPA), ARPA.replace("1=4", " 1 =  4"):
        assert arc_list(read(tmp_path, content)) == arc_list(clean)


@pytest.mark.parametrize(
    ("line", "again", "count"),
    [("-1 </s>", "0 </s> -3", "1=4"), ("-0.75 b", "-2 a -1", "1=4"), ("<s> a", "-2 <s> a", "2=2")],
)
def test_the_first_line_of_an_ngram_holds(tmp_path, line, again, count):
    text = ARPA.replace(line, f"{line}\n{again}").replace(count, f"{count[:2]}{int(count[2]) + 1}")
    with pytest.warns(UserWarning, match=r"lm: line 1\d: '.*' is listed twice"):
        graph = read(tmp_path, text)
    clean = read(tmp_path, ARPA)
    assert (arc_list(graph), graph.final.tolist()) == (arc_list(clean), clean.final.tolist())


@pytest.mark.parametrize("word", ["\v", "\f", "b\v-1", "\x1c", "x\x1fy", "\x85", "\u2028", "\0"])
def test_only_spaces_and_tabs_part_an_arpa_files_fields(tmp_path, word):
    text = ARPA.replace("-0.75 b", f"-0.75 {word}").replace("\n\\2-", "\f\n\f\\2-")
    graph = read(tmp_path, text)
    assert list(graph.symbols) == ["a", word]
    assert weights(graph, [0, 1]) == [pytest.approx(back_off_score(ARPA, "ab"))]


def test_a_note_may_mention_irstlm(tmp_path):
    assert read(tmp_path, ARPA.replace("Written by hand", "iARPA file, compiled")).num_arcs


def test_words_choose_the_labels(tmp_path):
    graph = read(tmp_path, ARPA, ["c", "b", "a"])
    assert weights(graph, [2, 1]) == [pytest.approx(back_off_score(ARPA, "ab"))]
    assert weights(graph, [0]) == []
    with pytest.warns(UserWarning, match="left out 1 words .* 'a'"):
        graph = read(tmp_path, ARPA, {"b": 7})
    assert weights(graph, [7]) == [pytest.approx(back_off_score(ARPA, "b"))]
    with pytest.raises(InputError, match="none of the model's words"):
        read(tmp_path, ARPA, ["A", "B"])


def test_words_match_however_their_accents_are_stored(tmp_path):
    text, expected = ARPA.replace("-0.75 b", "-0.75 e\u0301"), back_off_score(ARPA, "b")
    assert weights(read(tmp_path, text, ["a", "é"]), [1]) == [pytest.approx(expected)]
    with pytest.warns(UserWarning, match="left out 1 words"):
        graph = read(tmp_path, text.replace(" a", " é"), ["e\u0301"])
    assert weights(graph, [0]) == [pytest.approx(expected)]


def test_a_large_model_is_refused_until_the_caller_chooses(tmp_path, monkeypatch):
    monkeypatch.setattr("lattice.graphs.language.arpa._MOST_EXACT_ARCS", 5)
    with pytest.raises(InputError, match=r"LanguageModel.*exact=False"):
        read(tmp_path, ARPA)
    assert -1 in read(tmp_path, ARPA, exact=False).label
    assert -1 not in read(tmp_path, ARPA, exact=True).label


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1=4", "1=4000000000000", "line 6: 4 1-grams follow, but the header says 4000000000000"),
        ("2=2", "2=1", "line 12: 2 2-grams follow, but the header says 1"),
        ("ngram 2=2", "", r"line 12 is \\2-grams:, but .* \\end"),
        ("ngram 2=2", "ngram 3=2", "line 4 .* 'ngram 2=COUNT'"),
        ("\\end\\", "", "the file ends at line 14 .* truncated"),
        ("\\data\\", "", "no line .* not an ARPA file"),
        ("-0.75", "nan", "line 9 has 'nan'"),
        ("-0.75", "0.75", "line 9 has '0.75' where a log-probability"),
        ("-0.75 b", "-0.75 b c", "line 9 has 'c' where a back-off weight"),
        ("Written by hand", "iARPA", "line 1: iARPA .*compile-lm"),
        ("Written by hand", "\nqARPA 2 256 256", "line 2: qARPA .*compile-lm"),
        ("Written by hand", "blmt 2 4 2", "this is IRSTLM's binary form.*compile-lm"),
        ("Written by hand", "mmap lm http", "this is KenLM's binary form"),
        ("<s> a", "<s> c", "line 13: 'c' is not among the 1-grams"),
        ("<s> a", "a", "line 13 has 2 fields"),
        ("</s>", "c", "</s> is not among the 1-grams"),
    ],
)
def test_bad_arpa_files_are_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"lm: {message}"):
        read(tmp_path, ARPA.replace(old, new))


@pytest.mark.filterwarnings("ignore:.* is (not Unicode|listed twice)")
def test_damaged_arpa_files_are_read_or_refused(tmp_path):
    trigram = random_arpa(np.random.default_rng(0), 3).encode()
    for clean in ARPA.encode(), trigram, gzip.compress(trigram, mtime=0), ARPA.encode("utf-16"):
        for content in mutations(clean, 250):
            with read_or_refused(tmp_path / "lm"):
                read(tmp_path, content)
    for end in range(len(ARPA) - 1):
        with pytest.raises(InputError):
            read(tmp_path, ARPA[:end])


@pytest.mark.parametrize("block", [1, 64])
def test_lines_are_named_in_any_block(tmp_path, monkeypatch, block):
    text = random_arpa(np.random.default_rng(0), 3)
    clean, lines = read(tmp_path, text), text.split("\n")
    monkeypatch.setattr("lattice.graphs.language.arpa_text._BLOCK", block)
    assert arc_list(read(tmp_path, text)) == arc_list(clean)
    with pytest.raises(InputError, match=f"line {len(lines) - 3} has 'x-"):
        read(tmp_path, "\n".join([*lines[:-4], f"x{lines[-4]}", *lines[-3:]]))
    with pytest.warns(UserWarning, match=f"line {len(lines) - 3}: .* twice"):
        read(tmp_path, "\n".join([*lines[:-4], lines[-9], *lines[-3:]]))


def test_fields_are_converted_as_python_converts_them():
    rng = np.random.default_rng(0)
    texts = [
        "".join(rng.choice(list("0123456789..--+e_x"), rng.integers(1, 6))) for _ in range(3000)
    ]
    texts += [f"{rng.normal() * 10.0 ** rng.integers(-9, 9):.{at % 19}f}" for at in range(3000)]
    texts += ["-inf", "nan", "1\0", "999999999999999", "9999999999999999", "-.5", "5.", "-"]
    fields = Fields(" \t".join(texts).encode())

    def number(text):
        try:
            return float(text)
        except ValueError:
            return math.nan

    np.testing.assert_array_equal(fields.numbers(np.arange(len(texts))), list(map(number, texts)))


def test_words_of_any_length_are_told_apart():
    words = [b"a" * size + end for size in range(100) for end in (b"a", b"b", b"\0")]
    fields, index = Fields(b"\n".join(words[::-1])), WordIndex(words[:250])
    assert index.find(fields, fields.first).tolist() == [-1] * 50 + list(range(250))[::-1]
