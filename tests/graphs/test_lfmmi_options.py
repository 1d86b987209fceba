"""Numerators in batches, smoothed and shortened denominators, unknown words and token tables."""

import io
import itertools
import math
import pickle
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import lattice
from lattice import GraphBatch, InputError
from lattice.graphs import (
    Lexicon,
    LFMMIGraphs,
    SymbolTable,
    Topology,
    compose,
    read_lexicon,
    topologies,
)
from lattice.graphs.language import intersection
from lattice.losses import LFMMILoss, ctc_loss, lfmmi_loss
from tests.support.layouts import compiled_of
from tests.support.relations import arc_list, paths, summed

TOPOLOGIES = [
    topologies.chain(),
    topologies.ctc(),
    topologies.hmm(2, skips=True),
    Topology(labels=[0, 1], arcs=[(0, 1), (1, 1, -math.inf)], enter=[0, 1], blank=3),
]
ONE_FRAME = Topology(labels=[0])
LETTERS = Lexicon({letter: letter for letter in "abcd"})


@pytest.fixture(autouse=True)
def _reference():
    with lattice.use_backend("reference"):
        yield


def random_case(seed):
    """Return the graphs of a few random sentences, and those and some others."""
    rng = np.random.default_rng(seed)

    def phones():
        return tuple(rng.choice(list("ABCD"), rng.integers(1, 4)).tolist())

    words = {f"w{at}": {phones(): rng.random() for _ in range(1 + at % 3)} for at in range(5)}
    silence = [{}, *({"silence": "S", "silence_probability": p} for p in (0.3, 0.5, 1, 0))]
    lexicon = Lexicon(words, **silence[seed % 5])
    texts = [rng.choice(list(words), rng.integers(5)).tolist() for _ in range(12)]
    graphs = LFMMIGraphs(
        lexicon,
        texts[:6],
        order=int(rng.integers(1, 7)),
        topology=TOPOLOGIES[seed % 4],
        smooth=seed % 3 == 1,
        max_states=[None, 16, 40][rng.integers(3)],
    )
    return graphs, texts


def composed(graphs, words):
    """The numerator's definition, by the general algebra."""
    return graphs._expand(compose(graphs.lexicon.spell(words), graphs._ngram))


def tensors_of(batch):
    found = []
    compiled_of(batch).tensors.map(lambda part: found.append(part) or part)
    return found


@pytest.mark.parametrize("seed", range(30))
def test_numerators_are_the_composition(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(intersection, "_MOST_CELLS", 0)
    graphs, texts = random_case(seed)
    expected = [composed(graphs, words) for words in texts]
    kept = [at for at, graph in enumerate(expected) if graph.num_states]
    assert kept[:6] == list(range(6))
    if len(kept) < len(texts):
        first = min(set(range(len(texts))) - set(kept))
        with pytest.raises(InputError, match=rf"transcripts\[{first}\]: .* no path .*smooth=True"):
            graphs.numerators(texts)
    batch = graphs.numerators(texts[at] for at in kept)
    scores = torch.randn(len(kept), 18, graphs.num_pdfs, dtype=torch.float64)
    lengths = torch.arange(len(kept)) % 4 * 6
    torch.testing.assert_close(
        lattice.total_and_posteriors(scores, batch, lengths),
        lattice.total_and_posteriors(scores, [expected[at] for at in kept], lengths),
    )
    for at, graph in zip(kept, batch, strict=True):
        alone = graphs.numerator(texts[at])
        assert graph.num_states == expected[at].num_states
        assert sorted(arc_list(graph)) == sorted(arc_list(alone))
        assert graph.output_symbols == graphs.lexicon.phones
    torch.testing.assert_close(tensors_of(batch), tensors_of(GraphBatch(batch)), rtol=0, atol=0)
    one, other = batch._batch.structure, GraphBatch(batch)._batch.structure
    assert (one.most_states, one.most_arcs) == (other.most_states, other.most_arcs)
    assert one.most_labels >= other.most_labels
    assert one.facts()[1:] == other.facts()[1:]


def test_a_batch_of_numerators_serves_as_any_other():
    graphs, texts = random_case(1)
    listed = [graphs.numerator(words) for words in texts]
    scores = torch.randn(2, len(texts), 14, graphs.num_pdfs, dtype=torch.float64)
    queries = [
        lambda g: lattice.total_score(scores[0], g, semiring=lattice.Leaky(0.1)),
        lambda g: lattice.best_path(scores[0], g).score,
        lambda g: lattice.forward_scores(scores[0], g),
        lambda g: torch.vmap(lambda x: lattice.total_score(x, g))(scores),
    ]
    for query in queries:
        torch.testing.assert_close(query(graphs.numerators(texts)), query(listed))
    batch = graphs.numerators(texts)
    assert repr(batch) == "GraphBatch(12 graphs, sparse layout, on cpu)"
    assert lattice.best_path(scores[0], batch).output_labels == (
        lattice.best_path(scores[0], listed).output_labels
    )
    assert arc_list(batch[[3, 1]][1]) == arc_list(pickle.loads(pickle.dumps(batch))[1])
    assert len(graphs.numerators([])) == 0
    with torch.device("meta"):
        inside = graphs.numerators(texts)
    torch.testing.assert_close(tensors_of(inside), tensors_of(batch))


@pytest.mark.slow
def test_fresh_numerators_need_no_new_trace():
    graphs, texts = random_case(1)
    scores, den = torch.randn(4, 14, graphs.num_pdfs), graphs.denominator

    def loss(numerators):
        return lfmmi_loss(scores, [14] * 4, numerators, den, validate=False)

    traced = torch.compile(loss, fullgraph=True, backend="eager")
    for at in range(3):
        batch = texts[4 * at : 4 * at + 4]
        with torch.compiler.set_stance("fail_on_recompile" if at > 1 else "default"):
            found = traced(graphs.numerators(batch))
        torch.testing.assert_close(found, loss([graphs.numerator(words) for words in batch]))


def test_numerators_carry_a_learned_topologys_gradient():
    stay = torch.randn(4, dtype=torch.float64, requires_grad=True)
    topology = Topology(labels=[0], arcs=[(0, 0, stay)], leave={0: stay})
    texts = ["a b", "", "c c d"]
    graphs = LFMMIGraphs(LETTERS, texts, topology=topology)
    scores = torch.randn(3, 6, 4, dtype=torch.float64)
    totals = (
        lattice.total_score(scores, each, [6, 0, 5]).sum()
        for each in (graphs.numerators(texts), [composed(graphs, words) for words in texts])
    )
    found, expected = (torch.autograd.grad(total, stay) for total in totals)
    torch.testing.assert_close(found, expected)
    assert found[0].all()


TEXTS = ["a b a b c", "a b", "b b a", "c a b a", "", "a b a"]


def probabilities(graphs, most):
    """Return the probability of each string of up to `most` letters, which must have one path."""
    found = paths(graphs.denominator, most)
    assert len(found) == len(summed(found))
    return {"".join(LETTERS.phones.decode(x)): p for (x, _), p in summed(found).items()}


@pytest.mark.parametrize("order", [1, 2, 3, 4, 9])
def test_smoothing_is_witten_and_bells(order):
    following = defaultdict(Counter)
    for text in TEXTS:
        line = f"^{text.replace(' ', '')}$"
        for end in range(1, len(line)):
            for begin in range(max(0, end - order + 1), end + 1):
                following[line[begin:end]][line[end]] += 1

    def chance(history, letter):
        lower, seen = chance(history[1:], letter) if history else 1 / 5, following[history]
        return (seen[letter] + len(seen) * lower) / (seen.total() + len(seen)) if seen else lower

    expected = {}
    for text in ("".join(x) for size in range(5) for x in itertools.product("abcd", repeat=size)):
        line = f"^{text}$"
        expected[text] = math.prod(chance(line[:at], line[at]) for at in range(1, len(line)))
    graphs = LFMMIGraphs(LETTERS, TEXTS, order=order, topology=ONE_FRAME, smooth=True)
    assert probabilities(graphs, 4) == pytest.approx(expected)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("topology", TOPOLOGIES[:3], ids=["chain", "ctc", "hmm"])
def test_max_states_is_kept_and_used(topology, smooth):
    def made(most):
        return LFMMIGraphs(
            LETTERS, TEXTS, order=4, topology=topology, smooth=smooth, max_states=most
        )

    full, least = made(None), 1 + (3 + smooth) * (1 if topology.blank == 0 else 2)
    with pytest.raises(InputError, match=f"max_states is {least - 1}, but .* need {least} "):
        made(least - 1)
    for most in range(least, full.denominator.num_states + 3, 2):
        graphs = made(most)
        size, ngram = graphs.denominator.num_states, graphs._ngram
        assert size <= most
        assert size >= min(most - 1, full.denominator.num_states) or ngram.num_states == 1
        outgoing = ngram.final.exp().index_add(0, ngram.src, ngram.weight.exp())
        torch.testing.assert_close(outgoing, torch.ones_like(outgoing))
        assert lattice.graphs.connect(ngram).num_states == ngram.num_states
        assert len(graphs.numerators([*TEXTS, *["d d c c a d"] * smooth])) == len(TEXTS) + smooth
    assert summed(paths(graphs._ngram, 4)) == pytest.approx(summed(paths(full._ngram, 4)))


def test_the_histories_that_matter_are_kept():
    """Only after `b` does the letter before matter. Five states hold the bigram."""
    texts = ["a b c", "d b d", "a c", "d c"] * 5
    bigram, found = (
        probabilities(LFMMIGraphs(LETTERS, texts, topology=ONE_FRAME, max_states=most), 3)
        for most in (5, 7)
    )
    assert bigram["abd"] > 0
    assert "abd" not in found and "dbc" not in found
    assert found["abc"] == pytest.approx(1 / 4)


@pytest.mark.parametrize("topology", TOPOLOGIES[:2], ids=["chain", "ctc"])
@pytest.mark.parametrize("options", [{"smooth": True}, {"smooth": True, "max_states": 13}])
def test_the_bound_holds_with_every_option(topology, options):
    lexicon = Lexicon(
        {"a": ["A", "B A"], "bee": "B B"}, silence="S", unknown="?", phones=list("-S?xBA")
    )
    graphs = LFMMIGraphs(lexicon, ["a bee", "a a"], order=4, topology=topology, **options)
    numerators = graphs.numerators(["a bee", "bee wasp a", "", "wasp wasp"])
    scores = torch.randn(4, 7, graphs.num_pdfs, dtype=torch.float64, requires_grad=True)
    loss = LFMMILoss(graphs.denominator, reduction="none", failure_loss=None)
    optimizer, history = torch.optim.Adam([scores], 2), []
    for _ in range(20):
        optimizer.zero_grad()
        history.append(loss(scores, [7] * 4, numerators) / 7)
        history[-1].sum().backward()
        optimizer.step()
    assert torch.stack(history).min() >= -1e-5
    assert history[-1].sum() < history[0].sum() / 2


def test_the_unknown_word_stands_for_any_other():
    listed = Lexicon({"<unk>": ["N", "M M"], "a": "A"}, unknown="<unk>")
    assert list(listed.words) == ["<unk>", "a"]
    assert arc_list(listed.spell("a wasp")) == arc_list(listed.spell("a <unk>"))
    added = Lexicon({"a": "A"}, unknown="SPN")
    assert (list(added.words), list(added.phones)) == (["a", "SPN"], ["A", "SPN"])
    assert summed(paths(added.spell(["wasp", "a"]))) == {((1, 0), (1, 0)): 1}
    assert repr(added) == "Lexicon(2 words, 2 pronunciations, 2 phones, unknown 'SPN')"
    graphs = LFMMIGraphs(added, ["a wasp", "a"], topology=ONE_FRAME)
    assert summed(paths(graphs.numerator("a bee"))) == {((0, 1), (0, 1)): pytest.approx(0.5)}
    with pytest.raises(InputError, match=r"2 of the transcripts' 3 words: the word 'A' .* has 'a'"):
        LFMMIGraphs(added, ["A a", "A"])
    with pytest.warns(UserWarning, match="2 of the transcripts' 3 words: the word 'bee'"):
        LFMMIGraphs(added, ["bee a", "wasp"])


TOKENS = ["<pad>", "<s>", " ", "o", "n", "\u00e9", "<unk>", "z"]


@pytest.mark.parametrize("table", [list, SymbolTable, lambda x: dict(SymbolTable(x))])
def test_a_token_table_keeps_its_columns(table):
    lexicon = Lexicon({"no": "n o", "noon": "n o o n", "ne": "n e\u0301"}, phones=table(TOKENS))
    assert dict(lexicon.phones) == dict(SymbolTable(TOKENS))
    scores = torch.full((1, 8, len(TOKENS)), -9.0, dtype=torch.float64)
    scores[0, range(8), [4, 3, 0, 3, 4, 0, 4, 5]] = 0
    decoder = topologies.ctc().expand(lexicon.graph())
    assert lexicon.words.decode(lattice.best_path(scores, decoder).output_labels[0]) == [
        "noon",
        "ne",
    ]
    graphs = LFMMIGraphs(lexicon, ["noon ne"], order=9, topology=topologies.ctc())
    assert graphs.num_pdfs == len(TOKENS)
    assert LFMMIGraphs(lexicon, ["no"]).num_pdfs == 2 * len(TOKENS)
    torch.testing.assert_close(
        lattice.total_score(scores, graphs.numerators(["noon ne"])),
        -ctc_loss(scores.transpose(0, 1), [[4, 3, 3, 4, 4, 5]], [8], [6], reduction="none"),
    )


def test_the_options_are_read_and_stored(tmp_path):
    (tmp_path / "lexicon.txt").write_text("no n o\non o n\n")
    lexicon = read_lexicon(tmp_path / "lexicon.txt", silence=" ", unknown="<unk>", phones=TOKENS)
    graphs = LFMMIGraphs(lexicon, ["no on"], topology=topologies.ctc(), smooth=True, max_states=12)
    assert set(graphs.denominator.label.tolist()) == {0, 2, 3, 4, 6}
    file = io.BytesIO()
    torch.save(graphs, file)
    file.seek(0)
    for copy in pickle.loads(pickle.dumps(graphs)), torch.load(file, weights_only=True):
        assert (repr(copy), copy.lexicon.phones) == (repr(graphs), lexicon.phones)
        assert arc_list(copy.denominator) == arc_list(graphs.denominator)
        assert arc_list(copy.numerators(["on yes"])[0]) == arc_list(graphs.numerator("on <unk>"))


def test_graphs_that_the_first_release_stored_build_numerators():
    stored = Path(__file__).parents[1] / "releases/3fc1be4/samples.pickle"
    graphs, texts = pickle.loads(stored.read_bytes())["LFMMIGraphs"], ["on", "no on"]
    for words, graph in zip(texts, graphs.numerators(texts), strict=True):
        expected = summed(paths(composed(graphs, words), 5))
        assert expected and summed(paths(graph, 5)) == pytest.approx(expected)


def test_bad_options_are_named():
    graphs, words = LFMMIGraphs(LETTERS, TEXTS), {"no": "n o"}
    for call, message in [
        (lambda: graphs.numerators("a b"), "transcripts must be a list"),
        (lambda: graphs.numerators(["a b", "e"]), r"transcripts\[1\]: the word 'e'"),
        (lambda: graphs.numerators([[3]]), r"transcripts\[0\]: the word 3 must be a string"),
        (lambda: LFMMIGraphs(LETTERS, TEXTS, smooth="yes"), "smooth is 'yes'"),
        (lambda: LFMMIGraphs(LETTERS, TEXTS, max_states=9.5), "max_states is 9.5"),
        (lambda: LFMMIGraphs(LETTERS, [], smooth=True), "transcripts is empty"),
        (lambda: Lexicon(words, unknown=True), "unknown is True"),
        (lambda: Lexicon(words, phones="tokens.txt"), "phones must be a list .* is str"),
        (lambda: Lexicon(words, phones={"n", "o"}), "phones must be a list .* is set"),
        (lambda: Lexicon(words, phones=["n"]), "lacks 'o', a phone of the word 'no'"),
        (lambda: Lexicon(words, phones=["n", "o"], silence="S"), "lacks 'S', the silence"),
        (
            lambda: LFMMIGraphs(Lexicon(words, phones=["n", "o"]), ["no"], topology=TOPOLOGIES[1]),
            "'n', a phone of the word 'no', has label 0 .* blank",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    many = Lexicon({str(at): str(at) for at in range(40)})
    with lattice.size_limits(arcs=1000), pytest.raises(InputError, match="smoothed n-gram"):
        LFMMIGraphs(many, ["1 2"], smooth=True)
