"""Inputs on which a default could easily give a wrong result. Each is right, or raises."""

import copy
import json
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lattice
from lattice import Graph, InputError, Leaky, Log, Tropical
from lattice.align import align_segments, maximum_path
from lattice.compat.torchcrf import CRF
from lattice.decode import Decoder, LanguageModel, ctc_decoder, stream
from lattice.graphs import (
    Lexicon,
    LFMMIGraphs,
    SymbolTable,
    leak_distribution,
    markov_chain,
    read_ark,
    read_arpa,
    read_fst,
    read_symbols,
    remove_epsilon,
    write_symbols,
)
from lattice.graphs.epsilon import folding
from lattice.losses import LFMMILoss, ctc_loss
from tests.support.backends import on

ROOT = Path(__file__).parents[1]


def saved(folder, text, name="f"):
    (folder / name).write_text(text, "utf-8")
    return folder / name


def arpa(unigrams, bigrams):
    lines = [f"ngram 1={len(unigrams)}", f"ngram 2={len(bigrams)}", "\\1-grams:", *unigrams]
    return "\n".join(["\\data\\", *lines, "\\2-grams:", *bigrams, "\\end\\"])


def sentence_score(graph, words):
    scores = torch.eye(len(graph.symbols), dtype=torch.float64)[graph.symbols.encode(words)].log()
    return lattice.total_score(scores[None], graph).item()


def test_a_number_may_have_several_symbols(tmp_path):
    table = read_symbols(saved(tmp_path, "<eps> 0\n<blk> 0\na 1\nb 2\nA 1\n"))
    write_symbols(table, tmp_path / "again")
    for each in (
        table,
        pickle.loads(pickle.dumps(SymbolTable(table))),
        read_symbols(tmp_path / "again"),
    ):
        assert (dict(each), each["A"], each.encode("Ab")) == ({"a": 0, "b": 1}, 0, [0, 1])
        graph = read_fst(saved(tmp_path, "0 1 A\n1 2 <blk>\n2 3 a\n3\n", "g"), symbols=each)
        assert graph.label.tolist() == [0, -1, 0]
    with pytest.raises(InputError, match="one label for the model's 'a' and 'A'"):
        read_arpa(saved(tmp_path, arpa(["-1 a", "-1 A", "-1 </s>"], [])), table)


def test_unk_may_be_in_a_bigram_alone(tmp_path):
    path = saved(tmp_path, arpa(["-1 <s> -0.5", "-1 a -0.25", "-1 </s>"], ["-2 a <unk>"]))
    for words, log10 in (["a", "<unk>"], -1.5 - 2 - 1), (["<unk>"], -100.5 - 1):
        assert LanguageModel(path).score(words) == pytest.approx(log10 * math.log(10))
        assert sentence_score(read_arpa(path), words) == pytest.approx(log10 * math.log(10))


def test_words_in_another_case_than_the_models_are_refused(tmp_path):
    path = saved(tmp_path, arpa(["-1 no", "-1 on", "-1 1", "-1 </s>"], []))
    with pytest.raises(InputError, match="letter case, as in 'no'"):
        read_arpa(path, ["NO", "ON", "1"])


def test_joined_files_may_be_empty_or_begin_with_a_blank_line(tmp_path):
    path = saved(tmp_path, "\ufeff".join(["", "a \n0\n\n", "", "\nb \n0\n\n", ""]))
    assert [key for key, _ in read_ark(path)] == ["a", "b"]
    path.write_bytes(b"a \n0\n\ncaf\xe9 \n0\n\n")
    with pytest.raises(InputError, match=r"line 4: .*encoding="):
        list(read_ark(path))
    path.write_bytes("é 1\n".encode("cp1252") + "è 2\n".encode("utf-8-sig"))
    with pytest.raises(InputError, match="UTF-8 was joined"):
        read_symbols(path, encoding="cp1252")


def test_a_bigram_of_1500_words_is_exact(tmp_path):
    unigrams = ["-1 <s> -0.1", "-1 </s>", *(f"-3 w{at} -0.1" for at in range(1500))]
    path = saved(tmp_path, arpa(unigrams, [f"-2.5 w{at} w{at + 1}" for at in range(1499)]))
    words = ["w7", "w8", "w9", "w3"]
    assert sentence_score(read_arpa(path), words) == pytest.approx(LanguageModel(path).score(words))


@pytest.mark.parametrize(("steps", "period"), [(240, 1), (700, 1), (700, 3), (4000, 1)])
def test_leaky_keeps_the_contract_where_frames_repeat(data, steps, period):
    den, semiring = read_fst(data / "wsj/den_fsm_wsj.fst"), Leaky(1e-5)
    scores = (3 * torch.randn(16, period, 84)).repeat(1, steps, 1)[:, :steps]
    found, exact = (
        lattice.posteriors(x, den, semiring=semiring) for x in (scores, scores.double())
    )
    assert (found - exact).abs().max() < 1e-5


def test_float64_logs_filter_a_long_chain():
    scores, matrix = torch.randn(1, 100_000, 4), torch.randn(4, 4)
    chain = markov_chain(matrix)
    for query in lattice.forward_scores, lattice.backward_scores:
        found, exact = query(scores, chain, dtype=torch.float64), query(scores.double(), chain)
        assert (found.softmax(2) - exact.softmax(2)).abs().max() < 2e-5


def test_a_strict_load_misses_no_learned_weight():
    den = Graph.from_arcs([(0, 0, 0)], final=0).replace(weight=torch.nn.Parameter(torch.zeros(1)))
    with pytest.raises(RuntimeError, match=r"Missing key.*weights"):
        LFMMILoss(den).load_state_dict({})


def test_lengths_that_change_before_the_backward_pass():
    logits, lengths = torch.randn(9, 2, 4, requires_grad=True), torch.tensor([9, 7])
    loss = ctc_loss(logits, [[1], [2]], lengths, [1, 1], fused_log_softmax=True)
    (expected,) = torch.autograd.grad(loss, logits, retain_graph=True)
    lengths -= 3
    assert torch.equal(torch.autograd.grad(loss, logits, retain_graph=True)[0], expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, logits, create_graph=True)


@pytest.mark.parametrize("offset", [0, 30, -15, -100])
def test_align_segments_takes_logits_but_no_probabilities(offset):
    logits = 9 * torch.eye(5)[[0, 1, 1, 0, 2, 4, 4, 3, 0]] + torch.randn(9, 5) + offset
    found, expected = (align_segments(x, [[1, 2], [3]]) for x in (logits, logits.log_softmax(1)))
    for ours, theirs in zip(found[0] + found[1], expected[0] + expected[1], strict=True):
        assert vars(ours) == pytest.approx(vars(theirs), abs=1e-5)
    with pytest.raises(InputError, match="holds probabilities"):
        align_segments(logits.softmax(1).half(), [[1, 2]])


@pytest.mark.slow
def test_a_long_transcript_loses_no_spoken_sentence(data):
    clips = [
        json.loads(x) for x in (data / "librispeech/transcripts.jsonl").read_text().splitlines()
    ]
    logits, tokens = (
        np.load(data / "librispeech/logits.npz"),
        (data / "librispeech/tokens.txt").read_text().split(),
    )
    spoken, others = (
        [x["text"] for x in clips],
        (data / "language/sentences.txt").read_text().splitlines(),
    )
    texts = spoken[:25] + others[:250] + spoken[25:]
    segments = [[tokens.index(x) for x in text.upper().replace(" ", "|")] for text in texts]
    found = align_segments(torch.cat([torch.from_numpy(logits[x["id"]]) for x in clips]), segments)
    assert None not in found[:25] + found[-25:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bool])
def test_maximum_path_reads_the_whole_mask(dtype):
    value, mask = torch.zeros(2, 5, 9), torch.ones(2, 5, 9, dtype=dtype)
    mask[1, 4:] = 0
    holed, stray = mask.clone(), mask.clone()
    holed[0, 1, 7], stray[1, 4, 3] = 0, 1
    for wrong in holed, stray, mask.float().log(), mask[:1].float().log().expand(2, -1, -1):
        with pytest.raises(InputError, match="must be a rectangle of ones"):
            maximum_path(value, wrong)


def test_a_crfs_forbidden_moves_survive_weight_decay():
    emissions, tags = torch.randn(6, 4, 3), torch.zeros(6, 4, dtype=torch.int64)
    masked, infinite = CRF(3), CRF(3)
    masked.forbid(torch.eye(3).roll(1, 1).bool())
    masked.forbid(end=[False, False, True])
    infinite.transitions.data[0, 1] = -math.inf
    for crf in masked, infinite:
        optimiser = torch.optim.Adam(crf.parameters(), weight_decay=0.1)
        (-crf(emissions, tags)).backward()
        optimiser.step()
    wanted = 20 * torch.eye(3)[[0, 1, 2], None]
    assert masked(emissions, tags).isfinite()
    assert masked(wanted, torch.tensor([[0], [1], [1]])) == -math.inf
    assert copy.deepcopy(masked).decode(wanted) == masked.decode(wanted) != [[0, 1, 2]]
    assert lattice.posteriors(wanted.transpose(0, 1), masked.chain())[0, 2, 2] == 0
    assert masked.state_dict().keys() == infinite.state_dict().keys()
    for call in (lambda: infinite(emissions, tags)), (lambda: infinite.decode(emissions)):
        with pytest.raises(InputError, match=r"transitions has NaN.*`forbid`"):
            call()


def test_only_the_language_model_weighs_the_words_of_the_default_loop(tmp_path):
    graphs = LFMMIGraphs(Lexicon({"no": "N OW", "on": "AA N", "oh": "OW"}), ["no on oh"])
    lm = saved(tmp_path, arpa(["-1 no", "-1 on", "-0.5 oh", "-1 </s>"], []))
    free = graphs.decoding_graph(Graph.from_arcs([(0, 0, word) for word in range(3)], final=0))
    loop, scores = graphs.decoding_graph(), torch.randn(1, 12, graphs.num_pdfs).double()
    ((expected,),) = Decoder(free, lm)(scores)
    for graph in loop, pickle.loads(pickle.dumps(loop.to("cpu"))):
        ((found,),) = Decoder(graph, lm)(scores)
        assert (found.words, found.score) == (expected.words, pytest.approx(expected.score))
    assert Decoder(loop)(scores)[0][0].score == pytest.approx(
        lattice.best_path(scores, loop).score.item()
    )


@pytest.mark.parametrize("signal", [torch.zeros(50), torch.randn(50).clamp(min=0)])
def test_the_manuals_baum_welch_with_a_constant_run_and_a_state_that_is_never_visited(signal):
    names = {"torch": torch, "lattice": lattice, "markov_chain": markov_chain}
    exec(
        re.search(r"def baum_welch.*?\n\n", (ROOT / "docs/hmm.md").read_text(), re.DOTALL)[0], names
    )
    ones, likelihoods = torch.ones(3, dtype=torch.float64), []
    model = ones / 3, ones.outer(ones) / 3, torch.tensor([0, 1, 1e6]).double(), ones
    for _ in range(20):
        likelihood, _, model = names["baum_welch"](signal.double()[:, None], *model)
        likelihoods.append(likelihood)
    assert all(each.isfinite().all() for each in model)
    assert np.diff(likelihoods).min() > -1e-6


def word_loop(words):
    """Each word is one arc, between two epsilons. One more state is never entered."""
    rng, ends = np.random.default_rng(0), range(2, 2 * words + 2, 2)
    arcs = [(1, 0, -1, -1.0)] + [(at, at + 1, at % 5, -rng.random()) for at in ends]
    arcs += [
        arc
        for at in ends
        for arc in [(0, at, -1, -9 * rng.random()), (at + 1, 0, -1, 2 - rng.random())]
    ]
    return Graph.from_arcs(arcs, final={0: -1.0})


@pytest.mark.parametrize("semiring", [Log(), Tropical(), Leaky(0.1)], ids=repr)
def test_hubs_change_no_states_scores(backend, semiring, monkeypatch):
    monkeypatch.setattr(folding, "_SMALL", 0)
    graphs, scores = (
        [word_loop(40), word_loop(30).replace(leak=np.full(62, 1 / 62))],
        torch.randn(2, 3, 5).double(),
    )
    queries = [
        lattice.forward_scores,
        lattice.backward_scores,
        lattice.total_score,
        lattice.posteriors,
    ]
    queries = queries[:3] if semiring == Tropical() else queries
    with lattice.size_limits(folded_arcs=800):
        found = [on(backend, each)(scores, graphs, [3, 2], semiring=semiring) for each in queries]
        leak = leak_distribution(graphs[0])
    with pytest.raises(InputError, match="folded_arcs="), lattice.size_limits(folded_arcs=800):
        remove_epsilon(graphs[0])
    monkeypatch.undo()
    plain = pickle.loads(pickle.dumps(graphs))
    expected = [on("reference", each)(scores, plain, [3, 2], semiring=semiring) for each in queries]
    torch.testing.assert_close([*found, leak], [*expected, leak_distribution(plain[0])])


CAPPED = """
import resource, torch, lattice
from tests.test_right_by_default import word_loop

def ask(graph):
    for semiring in lattice.Log(), lattice.Leaky(1e-5):
        for query in lattice.forward_scores, lattice.backward_scores, lattice.posteriors:
            query(torch.randn(1, 20, 5), graph, semiring=semiring)

ask(word_loop(400))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 200_000_000,) * 2)
ask(word_loop(3000))
try:
    lattice.graphs.remove_epsilon(word_loop(5000))
except lattice.InputError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory as Linux does")
def test_a_hub_of_3000_words_takes_little_memory():
    printed = subprocess.check_output([sys.executable, "-c", CAPPED], cwd=ROOT, text=True)
    assert "the limit is 20,000,000" in printed


def test_a_stream_rereads_little_of_an_endless_word(monkeypatch):
    tokens, most, read = "-|你好吗", [0], stream.read
    monkeypatch.setattr(
        stream, "read", lambda events, *a, **k: most.append(len(events)) or read(events, *a, **k)
    )
    scores = 9 * torch.eye(5)[torch.tensor([0, 2, 3, 4])[torch.randint(4, (2000,))]] + torch.randn(
        2000, 5
    )
    decoder = ctc_decoder(tokens)
    running = decoder.stream()
    for chunk in scores.log_softmax(1).split(10):
        so_far = running.feed(chunk)
    ((whole,),) = decoder(scores.log_softmax(1)[None])
    assert (so_far.text, so_far.spans, so_far.output_labels) == (
        whole.text,
        whole.spans,
        whole.output_labels,
    )
    assert len(whole.words) == 1
    assert max(most) < 100
