"""`Decoder`, on any graph."""

import copy
import io
import math
import pickle
import warnings

import numpy as np
import pytest
import torch

import lattice
from lattice import Graph, InputError
from lattice.decode import Decoder
from lattice.graphs import Lexicon, read_ark, read_fst, topologies
from tests.support.arpa import random_arpa
from tests.support.decoding import (
    NO_BEAM,
    best_of,
    check_hypotheses,
    lattice_paths,
    model_of,
    word_scores,
)

pytestmark = pytest.mark.filterwarnings("error")
LOOP = Graph.from_arcs([(0, 0, 0), (0, 0, 1)], final=0, symbols=["a", "b"])


def random_graph(rng, states=4, arcs=11, columns=3, cycles=False):
    """Epsilons that write lead to higher states. With `cycles`, none writes, and any may return."""
    rows, outputs = [], []
    for _ in range(arcs):
        src, dst = rng.integers(states, size=2).tolist()
        is_epsilon = rng.random() < 0.3 and (cycles or src < dst)
        weight = -rng.random() if is_epsilon and cycles else rng.normal()
        rows.append((src, dst, -1 if is_epsilon else rng.integers(columns), weight))
        outputs.append(-1 if (is_epsilon and cycles) or rng.random() < 0.5 else rng.integers(3))
    ends = [{at: rng.normal() for at in rng.choice(states, 2).tolist()} for _ in range(2)]
    symbols = ["a", "b", "c"]
    return Graph.from_arcs(
        rows, start=ends[0], final=ends[1], output_labels=outputs, output_symbols=symbols
    )


def every_path(graph, scores, silence=()):
    """Yield the words, score and spans of each path that repeats no state within a step."""
    arcs = list(zip(*(getattr(graph, name).tolist() for name in ("src", "dst", "label", "weight"))))  # noqa: B905
    outputs, final, scores = graph.output_labels.tolist(), graph.final.tolist(), scores.tolist()

    def walk(state, step, score, words, spans, visited):
        if step == len(scores):
            yield words, score + final[state], list(spans)
        for (src, dst, label, weight), output in zip(arcs, outputs, strict=True):
            if src != state or (dst in visited if label < 0 else step == len(scores)):
                continue
            said, places = words, spans
            if output >= 0:
                said, places = (*words, "abc"[output]), (*spans, (step, step))
            if label < 0:
                yield from walk(dst, step, score + weight, said, places, {*visited, dst})
                continue
            if places and label not in silence:
                places = (*places[:-1], (places[-1][0], step + 1))
            yield from walk(
                dst, step + 1, score + weight + scores[step][label], said, places, {dst}
            )

    for state, weight in enumerate(graph.start.tolist()):
        if weight > -math.inf:
            yield from walk(state, 0, weight, (), (), {state})


@pytest.fixture(params=["roomy", "cramped"])
def _memory(request, monkeypatch):
    """Cramped, the search grows its memory and cleans its trace all the time."""
    if request.param == "cramped":
        for name in "_FIRST_CANDIDATES", "_FIRST_EVENTS", "_SPARE_EVENTS":
            monkeypatch.setattr(f"lattice.kernels.cpu.search.launch.{name}", 2)


@pytest.mark.usefixtures("_memory")
@pytest.mark.parametrize("kind", ["plain", "cycles", "wide", "lm", "hotwords"])
def test_without_a_beam_the_n_best_and_the_lattice_are_those_of_all_paths(tmp_path, kind):
    warnings.filterwarnings("ignore", "the graph cannot write")  # It may lack a word.
    decoded = 0
    for seed in range(12 if kind == "wide" else 25):
        rng = np.random.default_rng(seed)
        sizes = {"states": 2, "arcs": 45, "columns": 9} if kind == "wide" else {}
        graph = random_graph(rng, cycles=kind == "cycles", **sizes)
        scores = torch.tensor(rng.normal(size=(seed % (3 if sizes else 5), 9)))
        scores[torch.tensor(rng.random(scores.shape) < 0.1)] = -math.inf
        arpa = random_arpa(rng, 1 + seed % 4, "abc") if kind in ("lm", "hotwords") else None
        options = {"lm_weight": 0.7, "word_score": rng.normal()}
        hotwords = {"a b": 2.0, "b": -0.5, "a b a c": 7.0, "b a": 1.0} if kind == "hotwords" else {}
        best = best_of(
            (words, score + word_scores(words, arpa, hotwords=hotwords, **options), spans)
            for words, score, spans in every_path(graph, scores, silence=[0])
        )
        lm = model_of(tmp_path, arpa) if arpa else None
        decoder = Decoder(graph, lm, silence=[0], **options, **NO_BEAM)
        if not best:
            assert not any(each.is_final for each in decoder(scores[None], nbest=9)[0])
            continue
        decoded += 1
        for count in 1, 3, 1000:
            (found,) = decoder(scores[None], nbest=count, hotwords=hotwords)
            check_hypotheses(found, best, count, lambda each: each.spans)
            assert [graph.output_symbols.decode(each.output_labels) for each in found] == [
                each.words for each in found
            ]
        (words,) = decoder.lattices(scores[None], hotwords=hotwords)
        assert lattice_paths(words) == pytest.approx({key: best[key][0] for key in best})
    assert decoded > 8


def viterbi_with_pruning(graph, scores, beam, max_active):
    src, dst, label, weight = (
        getattr(graph, each).numpy() for each in ("src", "dst", "label", "weight")
    )
    alpha = graph.start.numpy()
    for frame in [None, *scores.numpy()]:
        if frame is not None:
            before, alpha = alpha, np.full_like(alpha, -np.inf)
            np.maximum.at(alpha, dst, before[src] + weight + frame[label])
        alpha[alpha < max(alpha.max() - beam, np.sort(alpha)[-max_active])] = -np.inf
    return alpha.max()


@pytest.mark.parametrize(("beam", "max_active"), [(1.5, 60), (math.inf, 3), (4, 9), (0.01, 1)])
@pytest.mark.parametrize("degree", [4, 30])
def test_pruning_drops_just_what_the_options_say(beam, max_active, degree):
    rng, size = np.random.default_rng(degree), 60
    graph = Graph(
        src=np.arange(size).repeat(degree),
        dst=rng.integers(size, size=size * degree),
        label=rng.integers(40, size=size * degree),
        weight=rng.normal(size=size * degree),
        start=rng.normal(size=size),
        final=np.zeros(size),
    )
    scores = torch.tensor(rng.normal(size=(6, 25, 40))) * 2
    found = Decoder(graph, beam=beam, max_active=max_active)(scores)
    expected = [viterbi_with_pruning(graph, each, beam, max_active) for each in scores]
    assert [best.score for (best,) in found] == pytest.approx(expected)


def check_against_best_path(graph, steps):
    scores = torch.randn(2, steps, int(graph.label.max()) + 1, dtype=torch.float64)
    with lattice.use_backend("reference"):
        expected = lattice.best_path(scores, graph, [steps, steps - 3])
    found = [best for (best,) in Decoder(graph, **NO_BEAM)(scores, [steps, steps - 3])]
    assert [each.score for each in found] == pytest.approx(expected.score.tolist())
    assert [each.output_labels for each in found] == expected.output_labels


@pytest.mark.parametrize("topology", [topologies.ctc(9), topologies.chain(), topologies.hmm(3)])
def test_topologies_give_the_best_path(topology):
    lexicon = Lexicon({"no": "N O", "on": {"O N": 0.75, "O": 0.25}, "noon": "N O O N"}, silence="S")
    check_against_best_path(topology.expand(lexicon.graph()), 30)


@pytest.mark.slow
def test_real_graphs_give_the_best_path(data):
    check_against_best_path(read_fst(data / "formats/openfst/hcl.fst"), 30)
    check_against_best_path(read_fst(data / "wsj/den_fsm_wsj.fst"), 12)
    _, graph = next(iter(read_ark(data / "formats/kaldi/fsts.1.2.ark")))
    scores = torch.randn(1, 1200, int(graph.label.max()) + 1)
    ((best,),) = Decoder(graph, **NO_BEAM)(scores)
    assert best.score == pytest.approx(lattice.best_path(scores, graph).score.item())


def test_a_cycle_of_epsilons_may_write_words_but_not_gain():
    arcs = [(0, 1, -1, -1.0), (1, 0, -1, 0.25), (0, 2, 0)]
    graph = Graph.from_arcs(arcs, final=2, output_labels=[5, -1, -1])
    (found,) = Decoder(graph, **NO_BEAM)(torch.zeros(1, 1, 1), nbest=4)
    assert [(each.text, each.score) for each in found] == [
        (" ".join("5" * count), -0.75 * count) for count in range(4)
    ]
    with pytest.raises(InputError, match="with word_score, the epsilon cycles through state"):
        Decoder(graph, word_score=1)
    with pytest.raises(InputError, match=r"^the epsilon cycles .* no best path"):
        Decoder(graph.replace(weight=[0, 0.1, 0]))


def test_states_that_cannot_go_on_do_not_crowd_out_the_others():
    arcs = [(0, 1, 0), (1, 0, -1, -50.0), (0, 2, 0, 99.0), (0, 3, 0, 99.0)]
    decoder = Decoder(Graph.from_arcs(arcs, final=[0, 2]), beam=1, max_active=1)
    assert decoder(torch.zeros(1, 3, 1))[0][0].score == -1


def test_no_weight_of_a_hotword_overwrites_a_graphs_words():
    lexicon = Lexicon({"no": "N O", "yes": "Y E S"})
    decoder = Decoder(topologies.hmm(1).expand(lexicon.graph()))
    scores = 10 * torch.eye(5)[None, lexicon.phones.encode("NNOONNOO")]
    assert decoder(scores, hotwords={"yes": 1000}) == decoder(scores)


def test_unfinished_and_lost_sequences():
    decoder = Decoder(Graph.from_arcs([(0, 1, 0), (1, 2, 1)], final=2))
    scores = torch.zeros(4, 3, 2)
    found = decoder(scores, [2, 1, 0, 3])
    assert [[(each.text, each.is_final) for each in row] for row in found] == [
        [("0 1", True)],
        [("0", False)],
        [("", False)],
        [],
    ]
    assert "is_final=False" in repr(found[1][0])
    assert [each.num_arcs for each in decoder.lattices(scores, [2, 1, 0, 3])] == [2, 1, 0, 0]
    assert Decoder(LOOP)(torch.full((1, 2, 2), -math.inf)) == [[]]
    assert Decoder(Graph.from_arcs([], start=[], final=[]))(scores[:1]) == [[]]


def test_types_strides_padding_and_threads_change_nothing():
    decoder, lengths = Decoder(LOOP), [300, 0, 170, 299]
    scores = torch.randn(4, 300, 2).bfloat16().half()
    expected = [
        decoder(row[None, :size].double(), nbest=3)[0]
        for row, size in zip(scores, lengths, strict=True)
    ]
    scores[torch.arange(300) >= torch.tensor(lengths)[:, None]] = math.nan
    strided = scores.float().permute(2, 1, 0).contiguous().permute(2, 1, 0).requires_grad_()
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        for given in scores, scores.bfloat16(), strided, scores.numpy():
            assert decoder(given, torch.tensor(lengths).short(), nbest=3) == expected
    finally:
        torch.set_num_threads(threads)
    assert decoder(scores[:0]) == []
    assert decoder(scores[:, :0])[0][0].words == []


@pytest.mark.slow
def test_flat_scores_stay_within_bounds():
    graph = Graph.from_arcs(
        [(0, 0, label) for label in range(40)], final=0, symbols=map(str, range(40))
    )
    decoder, scores = Decoder(graph), torch.zeros(1, 600, 40)
    assert len({each.text for each in decoder(scores, nbest=5)[0]}) == 5
    with pytest.warns(UserWarning, match="would be vast"):
        (words,) = decoder.lattices(scores)
    with lattice.use_backend("reference"):
        assert lattice.best_path(scores, words).score == 0
    with lattice.size_limits(candidates=9000), pytest.raises(InputError, match="candidates="):
        Decoder(graph, **NO_BEAM)(scores, nbest=2)


def test_decoders_and_hypotheses_pickle(tmp_path):
    lm = model_of(tmp_path, random_arpa(np.random.default_rng(0), 3))
    decoder, scores = Decoder(LOOP, lm, word_score=0.5, beam=3, silence=[1]), torch.randn(2, 9, 2)
    found, file = decoder(scores, nbest=3), io.BytesIO()
    torch.save([decoder, found], file)
    file.seek(0)
    loaded, stored = torch.load(file, weights_only=True)
    for each in loaded, pickle.loads(pickle.dumps(decoder)), copy.deepcopy(decoder):
        assert each(scores, nbest=3) == found == stored
    with pytest.raises(InputError, match="saved in format 2"):
        loaded.__setstate__({**decoder.__getstate__(), "version": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 0}, "beam is 0, but must be positive"),
        ({"beam": -1.0}, "beam is -1.0, but must be positive"),
        ({"beam": math.nan}, "beam is nan"),
        ({"beam": False}, "beam is False"),
        ({"max_active": 0}, "max_active is 0"),
        ({"lm_weight": -1}, "lm_weight is -1"),
        ({"word_score": math.inf}, "word_score is inf"),
        ({"silence": 0}, "silence is 0, but must be a list"),
        ({"lm": LOOP}, "lm must be a LanguageModel"),
        ({"graph": [LOOP]}, "graph must be a Graph"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        Decoder(**{"graph": LOOP, **options})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scores": torch.zeros(3, 2)}, r"scores must have shape \[B, T, C\]"),
        ({"scores": torch.zeros(1, 3, 1)}, "graph has label 1, but scores has 1 columns"),
        ({"scores": torch.tensor([[[0, 0]], [[0, math.nan]]])}, r"scores\[1, 0, 1\] is NaN"),
        ({"scores": torch.tensor([[[0, 0], [math.inf, 0]]])}, r"scores\[0, 1, 0\] is \+inf"),
        ({"scores": torch.zeros(1, 3, 2, device="meta")}, "meta"),
        ({"lengths": [4]}, r"lengths\[0\] is 4, but scores has 3 steps"),
        ({"nbest": 0}, "nbest is 0"),
        ({"hotwords": [3]}, "the hotword 3 must be a string"),
        ({"hotwords": {"a": math.nan}}, "the weight of the hotword 'a' is nan"),
    ],
)
def test_bad_calls_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        Decoder(LOOP)(**{"scores": torch.zeros(1, 3, 2), **arguments})


def test_words_that_do_not_suit_the_language_model_are_named(tmp_path):
    lm = model_of(tmp_path, random_arpa(np.random.default_rng(0), 2))
    scores = torch.randn(1, 5, 2)
    ((capitals,),) = Decoder(LOOP.replace(symbols=["A", "B"]), lm)(scores, hotwords=["a b"])
    assert capitals.score == Decoder(LOOP, lm)(scores, hotwords=["A B"])[0][0].score
    with pytest.raises(InputError, match="none of the words of graph, which has no output_symbols"):
        Decoder(LOOP.replace(symbols=None), lm)
    with pytest.warns(UserWarning, match="lm lacks 1 words of graph, such as 'z'"):
        decoder = Decoder(LOOP.replace(symbols=["a", "z"]), lm)
    assert decoder(torch.tensor([[[-math.inf, 0]]]))[0][0].score == pytest.approx(lm.score("z"))
    with pytest.warns(UserWarning, match="cannot write the hotword 'a y'"):
        decoder(torch.zeros(1, 1, 2), hotwords=["a y"])
