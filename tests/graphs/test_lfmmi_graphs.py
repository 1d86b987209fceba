import io
import math
import pickle

import pytest
import torch

import lattice
from lattice import Graph, InputError
from lattice.graphs import Lexicon, LFMMIGraphs, Topology, estimate_ngram, topologies
from lattice.losses import LFMMILoss
from tests.support.relations import arc_list, line, paths, summed

LEXICON = Lexicon({"a": ["A", "B A"], "bee": "B B"}, silence="S", silence_probability=0.25)
TRANSCRIPTS = ["a bee", ["bee"], "a a", ""]
TOPOLOGIES = {
    "chain": (None, 6, [0, 1, 2]),
    "hmm": (topologies.hmm(2), 6, [0, 1, 2]),
    "ctc": (topologies.ctc(), 4, [1, 2, 3]),
    "blank inside": (Topology(labels=[0, 1], arcs=[(0, 1)], leave=[0, 1], blank=3), 8, [0, 2, 3]),
    "blank after": (topologies.ctc(5), 6, [0, 1, 2]),
}


@pytest.fixture(autouse=True)
def _reference():
    with lattice.use_backend("reference"):
        yield


@pytest.mark.parametrize(("topology", "pdfs", "units"), TOPOLOGIES.values(), ids=TOPOLOGIES)
def test_graphs_sum_over_their_phone_sequences(topology, pdfs, units):
    graphs = LFMMIGraphs(LEXICON, TRANSCRIPTS, order=2, topology=topology)
    assert graphs.num_pdfs == pdfs
    ngram = summed(paths(estimate_ngram(map(LEXICON.spell, TRANSCRIPTS), 2), 4))
    spelled = summed(paths(LEXICON.spell("a")))
    scores = torch.randn(1, 4, pdfs, dtype=torch.float64)
    targets = [[units[y] for y in (*x, 0, 0, 0, 0)][:4] for x, _ in ngram]
    each = graphs.topology.expand(targets, [len(x) for x, _ in ngram])
    totals = lattice.total_score(scores.expand(len(ngram), -1, -1), each).exp().tolist()
    shares = {key: ngram[key] * total for key, total in zip(ngram, totals, strict=True)}
    numerator = sum(shares[key] * p for key, p in spelled.items())
    for graph, mass in (
        (graphs.denominator, sum(shares.values())),
        (graphs.numerator("a"), numerator),
    ):
        assert lattice.total_score(scores, graph).item() == pytest.approx(math.log(mass))
    assert {y for _, y, _ in paths(graphs.numerator("a"), 4)} <= {x for x, _ in spelled}


@pytest.mark.parametrize("name", ["chain", "ctc"])
def test_training_cannot_push_the_loss_below_its_bound(name):
    graphs = LFMMIGraphs(LEXICON, TRANSCRIPTS, topology=TOPOLOGIES[name][0])
    numerators = lattice.GraphBatch([graphs.numerator(words) for words in TRANSCRIPTS])
    scores = torch.randn(4, 7, graphs.num_pdfs, dtype=torch.float64, requires_grad=True)
    loss, optimizer = LFMMILoss(graphs.denominator, reduction="none"), torch.optim.Adam([scores], 1)
    history = []
    for _ in range(25):
        optimizer.zero_grad()
        history.append(loss(scores, [7] * 4, numerators) / 7)
        history[-1].sum().backward()
        optimizer.step()
    assert torch.stack(history).min() >= -1e-5
    assert history[-1].sum() < history[0].sum() / 2


def test_without_choices_the_bound_is_reached():
    graphs = LFMMIGraphs(Lexicon({"a": "A", "bee": "B B"}), ["a bee", "bee a a"], order=2)
    scores = torch.full((1, 5, graphs.num_pdfs), -15.0, dtype=torch.float64)
    scores[0, range(5), [0, 1, 2, 2, 3]] = 15
    assert -1e-5 <= LFMMILoss(graphs.denominator)(scores, [5], [graphs.numerator("a bee")]) < 1e-4


def test_decoding_graphs_write_words():
    graphs = LFMMIGraphs(LEXICON, TRANSCRIPTS, topology=topologies.ctc())
    columns = (2, 0, 2, 3, 1)  # B, blank, B, S, A

    def readings(graph):
        return {y: p for (x, y), p in summed(paths(graph, 5)).items() if x == columns}

    choices = 0.75 * 0.25 * 0.5 * 0.75
    assert readings(graphs.decoding_graph()) == pytest.approx({(1, 0): choices / 4})
    assert readings(graphs.decoding_graph(line([1, -1, 0]))) == pytest.approx({(1, 0): choices})
    assert readings(graphs.decoding_graph(line([0, 1]))) == {}
    assert graphs.decoding_graph().output_symbols == LEXICON.words


def test_a_learned_topology_is_assigned_anew_at_each_step():
    stay = torch.zeros((), requires_grad=True)
    graphs = LFMMIGraphs(LEXICON, TRANSCRIPTS, topology=Topology(labels=[0], arcs=[(0, 0, stay)]))
    before = graphs.denominator.weight.detach()
    with torch.no_grad():
        stay -= 1
    with pytest.raises(InputError, match="has changed since"):
        graphs.numerator(TRANSCRIPTS[0])
    graphs.topology = Topology(labels=[0], arcs=[(0, 0, stay)])
    assert graphs.denominator.weight.requires_grad
    assert (graphs.denominator.weight - before).min() == -1


def test_storing():
    graphs, file = LFMMIGraphs(LEXICON, TRANSCRIPTS, topology=topologies.ctc()), io.BytesIO()
    torch.save(graphs, file)
    file.seek(0)
    for copy in pickle.loads(pickle.dumps(graphs)), torch.load(file, weights_only=True):
        assert arc_list(copy.denominator) == arc_list(graphs.denominator)
        assert arc_list(copy.numerator("a bee")) == arc_list(graphs.numerator("a bee"))
        assert copy.lexicon.words == LEXICON.words


def test_bad_input_is_named():
    graphs = LFMMIGraphs(LEXICON, ["bee"])
    other = Graph.from_arcs([(0, 1, 0)], final=1, symbols=["bee", "a"])
    for call, message in [
        (lambda: LFMMIGraphs(LEXICON, ["a", "a wasp"]), r"transcripts\[1\]: the word 'wasp'"),
        (lambda: LFMMIGraphs(LEXICON, "a bee"), "transcripts must be a list"),
        (lambda: LFMMIGraphs({"a": "A"}, ["a"]), "lexicon must be a Lexicon"),
        (lambda: graphs.numerator("a"), "no path for 'a'"),
        (lambda: graphs.decoding_graph(line([2])), "grammar has label 2"),
        (lambda: graphs.decoding_graph(other), "'bee' is label 1 in lexicon.words"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
