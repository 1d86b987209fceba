"""Transducer search, beside the losses and a plain greedy loop."""

import gc
import itertools
import math
import pickle
import re
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

import lattice
from lattice import InputError
from lattice.align import rnnt_align
from lattice.decode import LanguageModel, TransducerDecoder
from lattice.decode.token_scorer import TokenScorer
from lattice.losses import rnnt_loss, tdt_loss
from tests.support.sampling import combinations

KINDS = {
    "regular": {},
    "modified": {"variant": "modified"},
    "tdt": {"durations": [0, 1, 2]},
    "tdt without 0": {"durations": [3, 1]},
}
every_kind = pytest.mark.parametrize("kind", KINDS)
WORDS = ["▁a", "▁b", "c", "▁d", "e"]


class Model(nn.Module):
    """An LSTM, whose state also has all the tokens so far if it `grows`."""

    def __init__(self, kind="regular", size=5, blank=-1, sharpness=4.0, grows=False):
        super().__init__()
        self.options, self.blank, self.grows = KINDS[kind], blank % (size + 1), grows
        self.tokens = [*WORDS[: self.blank], "<blank>", *WORDS[self.blank : size]]
        self.durations = self.options.get("durations", [])
        self.embedding, self.lstm = nn.Embedding(size + 1, 8), nn.LSTMCell(8, 8)
        self.head = nn.Linear(8, size + 1 + len(self.durations))
        self.double().requires_grad_(False)
        self.head.weight *= sharpness
        self.head.bias[self.blank] += 1
        self.seen = []

    def predict(self, tokens, state):
        pair = self.lstm(self.embedding(tokens), state and state["lstm"])
        history = None
        if self.grows:
            history = torch.cat(
                [state["history"], tokens[:, None]] if state else [tokens[:, None]], 1
            )
            self.seen += map(tuple, history.tolist())
        return 3 * pair[0], {"lstm": pair, "history": history}

    def forward(self, frames, outputs):
        return self.head((frames + outputs).tanh())

    def decoder(self, *lm, **options):
        options = {"blank": self.blank, **self.options, **options}
        return TransducerDecoder(self.predict, self, self.tokens, *lm, **options)

    def grid(self, frames, labels):
        """Return the arguments of a loss."""
        outputs, state = [], None
        for token in self.blank, *labels:
            output, state = self.predict(torch.tensor([token]), state)
            outputs.append(output)
        logits = self(frames[:, None], torch.cat(outputs))[None]
        return logits, torch.tensor([labels]).long(), [len(frames)], [len(labels)]

    def total(self, frames, labels):
        loss = tdt_loss if self.durations else rnnt_loss
        return -loss(*self.grid(frames, labels), blank=self.blank, **self.options).item()

    def greedy(self, frames):
        labels, score, frame, symbols = [], 0.0, 0, 0
        while frame < len(frames):
            logits = self.grid(frames[frame : frame + 1], labels)[0][0, 0, -1]
            best, token = logits[: len(self.tokens)].log_softmax(0).max(0)
            score, step = score + best, int("variant" in self.options)
            if self.durations:
                best, at = logits[len(self.tokens) :].log_softmax(0).max(0)
                score, step = score + best, self.durations[at]
            if token != self.blank:
                labels, symbols = [*labels, int(token)], symbols + 1
            step = max(step, token == self.blank or symbols == 3)
            frame, symbols = frame + int(step), 0 if step else symbols
        return labels, float(score)


def frames_of(*shape):
    return torch.randn(*shape, 8, dtype=torch.float64)


def assert_same(found, expected):
    assert [(h.output_labels, h.spans) for h in found] == [
        (h.output_labels, h.spans) for h in expected
    ]
    for ours, theirs in zip(found, expected, strict=True):
        assert [ours.score, *ours.confidences] == pytest.approx([theirs.score, *theirs.confidences])


@combinations(kind=tuple(KINDS), blank=(0, -1), grows=(False, True))
def test_without_pruning_each_hypothesis_scores_minus_its_loss(kind, blank, grows):
    model, encoded, lengths = Model(kind, 2, blank, grows=grows), frames_of(3, 3), [3, 2, 0]
    found = model.decoder(max_active=None, max_symbols=3)(encoded, lengths, nbest=10**4)
    labels = set(range(3)) - {model.blank}
    every = [y for count in range(4) for y in itertools.product(labels, repeat=count)]
    for hypotheses, frames, length in zip(found, encoded, lengths, strict=True):
        scores = {tuple(each.output_labels): each.score for each in hypotheses}
        assert list(scores.values()) == sorted(scores.values(), reverse=True)
        expected = [model.total(frames[:length], y) for y in every]
        assert [scores.get(y, -math.inf) for y in every] == pytest.approx(expected, abs=1e-12)


@every_kind
def test_a_pruned_search_scores_no_more_and_predicts_each_sequence_once(kind):
    model, encoded = Model(kind, grows=True), frames_of(1, 20)
    found = model.decoder(exact_end=True, max_active=8)(encoded, nbest=3)[0]
    later = [each for each in model.seen if len(each) > 1]
    assert len(set(later)) == len(later) > 0
    assert len(found) == 3
    for each in found:
        assert -8 < each.score - model.total(encoded[0], each.output_labels) <= 1e-12


def test_by_default_tdt_may_end_with_any_move_that_reaches_the_length():
    def predictor(tokens, _):
        return torch.zeros(len(tokens), 3), None

    arguments, encoded = (predictor, torch.add, ["▁a", "<blank>"]), torch.zeros(1, 3, 3)
    found = TransducerDecoder(*arguments, durations=[2])(encoded, nbest=9)[0]
    assert {each.text: math.exp(each.score) for each in found} == pytest.approx(
        {"a": 0.5, "": 0.25, "a a": 0.25}
    )
    assert {each.text: each.spans for each in found}["a a"] == [(0, 2), (2, 3)]
    assert TransducerDecoder(*arguments, durations=[2], exact_end=True)(encoded) == [[]]


@every_kind
def test_greedy_is_the_plain_loop_and_reads_no_padding(kind):
    model, encoded, lengths = Model(kind), frames_of(4, 12), [12, 0, 7, 1]
    encoded[2, 7:] = math.nan
    found = model.decoder(max_symbols=3).greedy(encoded, lengths)
    for (best,), frames, length in zip(found, encoded, lengths, strict=True):
        labels, score = model.greedy(frames[:length])
        assert (best.output_labels, best.score) == (labels, pytest.approx(score))
    assert model.decoder()(encoded[:0]) == []


@combinations(kind=tuple(KINDS), greedy=(False, True), chunk=(1, 2, 7), fused=(False, True))
def test_a_stream_and_a_batch_give_each_sequences_own_result(kind, greedy, chunk, fused):
    lm = LanguageModel.estimate(["a bc d", "de a", "b a"], order=2) if fused else None
    decoder, encoded, lengths = Model(kind).decoder(lm), frames_of(3, 30), [30, 9, 22]
    lists = [["bc"], [], ["a de", "ae"]] if fused else [[], [], []]
    found = (
        decoder.greedy(encoded, lengths, hotwords=lists)
        if greedy
        else decoder(encoded, lengths, nbest=3, hotwords=lists)
    )
    for expected, frames, length, hotwords in zip(found, encoded, lengths, lists, strict=True):
        stream = decoder.stream(hotwords, greedy=greedy)
        for part in frames[:0], *frames[:length].split(chunk):
            assert not stream.feed(part).is_final
        assert_same(stream.finish(3), expected)


@pytest.mark.parametrize("kind", ["regular", "modified"])
def test_times_and_confidences_of_a_sure_model_are_those_of_its_best_path(kind):
    model, frames = Model(kind, 2, sharpness=60), frames_of(9)
    model.head.bias[model.blank] += 15
    (best,) = model.decoder()(frames[None])[0]
    logits, *batch = model.grid(frames, best.output_labels)
    times = rnnt_align(logits, *batch, **model.options)[0][0].tolist()
    assert best.spans == [(each, each + 1) for each in times] != []
    shares = logits[0].softmax(2)[times, range(len(times)), best.output_labels]
    assert best.confidences == pytest.approx(shares.tolist())


def test_a_late_full_stop_does_not_stretch_its_word():
    def predictor(tokens, state):
        return torch.zeros(len(tokens), 4), None

    decoder = TransducerDecoder(predictor, torch.add, ["▁a", "b", ".", "<b>"], variant="modified")
    (best,) = decoder(20 * torch.eye(4)[None, [0, 1, 3, 3, 2, 0]])[0]
    assert (best.text, best.spans) == ("ab. a", [(0, 2), (5, 6)])


@pytest.mark.parametrize("unit", ["word", "token"])
def test_the_score_adds_the_language_models_and_hotwords(unit):
    model, frames = Model("modified", 3), frames_of(4)
    lm = LanguageModel.estimate(["▁a ▁b c", "▁b ▁a"] if unit == "token" else ["a bc", "b a"], 2)
    lodr = LanguageModel.estimate(["▁a c ▁b", "▁b c c"], 2)
    options = {
        "lm_unit": unit,
        "lm_weight": 0.7,
        "word_score": 0.2,
        "lodr": lodr,
        "lodr_weight": 0.4,
    }
    decoder = model.decoder(lm, max_active=None, **options)
    found = decoder(frames[None], nbest=500, hotwords={"bc": 1.5})[0]
    assert [each.score for each in found] == sorted((each.score for each in found), reverse=True)
    known = [each for each in found if set(each.words) <= {"a", "b", "bc"}]
    assert len(known) > 30
    for each in known:
        pieces = [model.tokens[at] for at in each.output_labels]
        units = pieces if unit == "token" else each.words
        assert each.acoustic_score == pytest.approx(model.total(frames, each.output_labels))
        assert each.lm_score == pytest.approx(lm.score(units))
        bonus = 0.2 * len(units) + 1.5 * each.words.count("bc") - 0.4 * lodr.score(pieces)
        assert each.score == pytest.approx(each.acoustic_score + 0.7 * each.lm_score + bonus)
    assert_same(
        pickle.loads(pickle.dumps(decoder))(frames[None], nbest=5, hotwords={"bc": 1.5})[0],
        found[:5],
    )


def by_frame(tokens, **options):
    """Return a decoder whose frames are its logits."""

    def predictor(last, _):
        return torch.zeros(len(last), 1), None

    return TransducerDecoder(
        predictor, torch.add, [*tokens, "<blank>"], **{"variant": "modified", **options}
    )


@pytest.mark.parametrize("weight", [None, 1e4])
def test_a_hotword_is_rescued_from_far_down_but_overwrites_nothing(weight):
    others = [f"▁{first}{second}" for first in "bcdfg" for second in "aeiou"]
    decoder = by_frame(["▁zyx", "wvu", "▁so", *others], hotword_weight=weight)
    encoded = torch.full((1, 7, 29), -30.0)
    encoded[0, 0, 3:28], encoded[0, 0, 0] = torch.linspace(0, -1, 25), -2
    encoded[0, 1, 1] = encoded[0, [2, 3, 4, 6], -1] = encoded[0, 5, 2] = 0
    encoded[0, 2, 4] = -5  # A word here would have the hotword paid sooner.
    for search in decoder, decoder.greedy:
        assert search(encoded)[0][0].text == "bawvu so"
        assert search(encoded, hotwords=["zyxwvu"])[0][0].text == "zyxwvu so"
    assert decoder(encoded, hotwords=["zyxwvuwvu", "so so"])[0][0].text == "bawvu so"


@combinations(blank=(-20.0, -1e30, -math.inf), durations=(None, [0, 1]), max_active=(1, 4))
def test_a_model_that_never_emits_a_blank_still_ends(blank, durations, max_active):
    decoder = by_frame(["▁a", "▁b"], variant="regular", durations=durations, max_active=max_active)
    encoded = torch.tensor([0, 0, blank, *[0, blank] * bool(durations)]).expand(1, 6, -1)
    assert decoder.greedy(encoded)[0][0].output_labels == [0] * 60
    assert len(decoder(encoded)[0][0].output_labels) <= 60


def test_a_path_that_falls_silent_does_not_crowd_out_doubtful_speech():
    """After a blank at the start, this model says nothing more, which costs nothing."""

    def predictor(last, _):
        return (last == 2).float()[:, None], None

    def joiner(frames, is_first):
        return frames[:, 1:] + 99 * is_first * frames[:, :1] * torch.tensor([0, 0, 1])

    encoded = torch.tensor([[0, 0.36, 0.34, 0.3], *[[1, 0.5, 0.45, 0.05]] * 20])[None]
    encoded[..., 1:] = encoded[..., 1:].log()
    arguments = predictor, joiner, ["▁a", "▁b", "<blank>"]
    for options, count in ({}, 21), ({"token_credit": 0}, 0):
        decoder = TransducerDecoder(*arguments, variant="modified", **options)
        assert len(decoder(encoded)[0][0].words) == count


@combinations(dtype=(torch.float32, torch.bfloat16), size=(16, 333), mask=(-1e30, -math.inf))
def test_the_best_of_many_classes_in_any_type(dtype, size, mask):
    encoded = (torch.randn(20, 1, size) * 2).to(dtype)
    encoded[::2, :, 3:9] = mask
    encoded[1, 0, [5, 4, -1]] = 20  # A tie, which the first wins.
    decoder = by_frame([f"▁w{at}" for at in range(size - 1)], beam=50)
    log_probs = encoded[:, 0].double().log_softmax(1)
    for found, (best,), row in zip(
        decoder(encoded, nbest=4), decoder.greedy(encoded), log_probs, strict=True
    ):
        assert [each.score for each in found] == pytest.approx(row.topk(4)[0].tolist(), abs=1e-5)
        assert [*best.output_labels, size - 1][0] == row.argmax()


def test_a_long_stream_lets_go_of_the_predictors_states():
    def count():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    stream, sizes = Model("tdt").decoder().stream(), []
    for _ in range(2):
        assert stream.feed(frames_of(400)).output_labels
        sizes.append(count())
    assert sizes[1] - sizes[0] < 200


@combinations(kind=("regular", "tdt"), greedy=(False, True), unit=(None, "word", "token"))
def test_a_streams_text_and_score_so_far_are_those_of_all_its_tokens(kind, greedy, unit):
    units = LanguageModel.estimate(["▁a ▁b c", "▁d e ▁a"], 2)
    lm = units if unit == "token" else LanguageModel.estimate(["a bc d", "de a"], 2)
    options = {"lm": lm, "lm_unit": unit, "lodr": units} if unit else {}
    stream = Model(kind).decoder(**options).stream(["a de"] * bool(unit), greedy=greedy)
    found = [stream.feed(part) for part in frames_of(40).split(2)]
    assert found[-1].words
    for each in found:  # Later chunks have changed none.
        whole, stored = each._whole, pickle.loads(pickle.dumps(each))
        assert (each.text, each.score) == (whole.text, pytest.approx(whole.score))
        assert (type(stored), stored, stored.lm_score) == (type(whole), each, whole.lm_score)
        assert each.words == each.text.split()
        assert len(each.spans) == len(each.confidences) == len(each.words)


def test_a_stream_does_not_read_its_earlier_tokens_again(monkeypatch):
    stream = by_frame(["▁a", "<0xC3>", "<0xA9>"]).stream()
    monkeypatch.delattr(TokenScorer, "hypothesis")
    texts = [stream.feed(20 * torch.eye(4)[[at]]).text for at in [0, 1, 3, 2] * 2]
    assert texts[3::4] == ["aé", "aé aé"]


def test_a_states_keys_may_come_in_any_order():
    def decoded(is_shuffled):
        orders = itertools.cycle([1, -1] if is_shuffled else [1])

        def predictor(tokens, state):
            pair = state and {"lstm": (state["h"], state["c"])}
            output, state = model.predict(tokens, pair)
            return output, dict(list(zip("hc", state["lstm"], strict=True))[:: next(orders)])

        return TransducerDecoder(predictor, model, model.tokens)(encoded, nbest=3)

    model, encoded = Model(), frames_of(3, 20)
    for found, expected in zip(decoded(True), decoded(False), strict=True):
        assert_same(found, expected)


def test_bad_input_is_named():
    model, encoded = Model(), frames_of(2, 5)
    lstm = nn.LSTM(8, 8, 2).double()

    def decode(predictor=model.predict, joiner=model, frames=encoded, lengths=None, **options):
        TransducerDecoder(predictor, joiner, model.tokens, **options)(frames, lengths)

    def layers_first(tokens, state):
        output, state = lstm(model.embedding(tokens)[None], state)
        return output[0], state

    for options, message in [
        (
            {"joiner": lambda *x: model(*x)[:, 1:]},
            r"joiner\(...\) has 5 columns, but there are 6 tokens",
        ),
        ({"durations": [0, 1]}, r"joiner\(...\)\[:, :-2\] has 4 columns"),
        ({"joiner": lambda *x: model(*x)[:, None]}, r"joiner\(...\) must have shape \[N, V\]"),
        ({"joiner": lambda *x: model(*x)[:1]}, r"shape \[1, 6\], but was given"),
        (
            {"joiner": lambda *x: model(*x).log()},
            r"joiner\(...\) has NaN .* at frame 0 of sequence 0",
        ),
        (
            {"joiner": lambda *x: pad(model(*x), (0, 1), value=math.nan), "durations": [1]},
            "has NaN",
        ),
        ({"joiner": None}, "joiner must be a module or a function"),
        (
            {"predictor": layers_first},
            r"state has a tensor of shape \[2, 7, 8\] .* transpose an LSTM's",
        ),
        ({"predictor": lambda x, _: (model.embedding(x), 3)}, "state holds a int"),
        ({"predictor": lambda x, _: model.embedding(x)}, "predictor must return a pair"),
        (
            {"predictor": lambda x, _: (model.embedding(x).log(), None)},
            "predictor's output has NaN",
        ),
        ({"frames": encoded.index_fill(1, torch.tensor(3), math.nan)}, r"encoded\[0, 3\] has NaN"),
        ({"frames": encoded[0]}, r"encoded must have shape \[B, T, H\]"),
        ({"lengths": [5, 6]}, r"lengths\[1\] is 6, but encoded has 5 frames"),
        ({"durations": [1], "variant": "modified"}, "variant must be left at its default"),
        ({"max_active": 0}, "max_active is 0"),
        ({"lodr_weight": -1}, "lodr_weight is -1"),
    ]:
        with pytest.raises(InputError, match=message):
            decode(**options)
    with lattice.size_limits(candidates=10**4), pytest.raises(InputError, match="candidates"):
        decode(max_active=None)

    stream = model.decoder().stream()
    with pytest.raises(InputError, match=r"chunk\[0\] has NaN"):
        stream.feed(encoded[0] * math.nan)
    stream.feed(encoded[0])
    assert stream.finish() == model.decoder()(encoded[:1])[0]
    with pytest.raises(InputError, match="this stream is finished"):
        stream.feed(encoded[0])


@pytest.fixture(scope="module")
def adapters():
    page, names = Path(__file__).parents[2] / "docs/transducer-decoding.md", {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    return types.SimpleNamespace(**names)


def assert_scores_as_trained(decoder, encoded, logits_of, loss=rnnt_loss, **options):
    """`logits_of` gives the model's own [1, T, U + 1, V], given the blank and then the labels."""
    (found,) = decoder(encoded, nbest=40)
    blank = options["blank"]
    for each in [each for each in found if len(each.output_labels) <= 2][:4]:
        logits, count = (
            logits_of(torch.tensor([[blank, *each.output_labels]])),
            len(each.output_labels),
        )
        expected = loss(logits, [each.output_labels], [encoded.shape[1]], [count], **options)
        assert each.score == pytest.approx(-expected.item(), abs=1e-4)


def test_the_manuals_adapter_for_transformers(adapters):
    transformers = pytest.importorskip("transformers")
    encoder = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = transformers.ParakeetTDTConfig(
        vocab_size=3,
        blank_token_id=2,
        decoder_hidden_size=8,
        durations=[0, 1],
        encoder_config=encoder,
    )
    model, encoded = transformers.ParakeetForTDT(config).eval(), torch.randn(1, 3, 8)
    for each in [*model.decoder.parameters(), *model.joint.parameters()]:
        each.data.normal_(0, 0.5)
    decoder = adapters.for_transformers(
        model, ["▁a", "b", "<blank>"], max_active=None, max_symbols=2
    )

    def logits_of(tokens):
        return model.joint(model.decoder(tokens)[:, None], encoded[:, :, None])

    assert_scores_as_trained(decoder, encoded, logits_of, tdt_loss, blank=2, durations=[0, 1])


def test_the_manuals_adapter_for_torchaudio(adapters):
    rnnt = pytest.importorskip("torchaudio.models.rnnt")
    model = rnnt.RNNT(None, rnnt._Predictor(3, 8, 8, 2, 8), rnnt._Joiner(8, 3)).eval()
    encoded = torch.randn(1, 3, 8)

    def logits_of(tokens):
        return model.join(encoded, None, model.predict(tokens, None, None)[0], None)[0]

    decoder = adapters.for_torchaudio(model, ["▁a", "b"], max_active=None, max_symbols=2)
    assert_scores_as_trained(decoder, encoded, logits_of, blank=2)


def test_the_manuals_adapters_for_stand_ins_of_nemo_and_icefall(adapters):
    embedding, lstm, head = nn.Embedding(3, 8), nn.LSTM(8, 8, 2, batch_first=True), nn.Linear(8, 3)
    encoded, convolution, space = torch.randn(1, 3, 8), nn.Conv1d(8, 8, 2), types.SimpleNamespace

    def join(frames, outputs):
        return head((frames[:, :, None] + outputs[:, None]).tanh())

    joint = space(project_prednet=torch.sin, joint_after_projection=join, vocabulary=["▁a", "b"])
    model = space(
        decoder=space(predict=lambda y, state, add_sos: lstm(embedding(y), state)), joint=joint
    )
    decoder = adapters.for_nemo(model, max_active=None, max_symbols=2)
    assert_scores_as_trained(
        decoder, encoded, lambda y: join(encoded, lstm(embedding(y))[0].sin()), blank=2
    )

    def stateless(y, need_pad=True):
        embedded = (embedding(y.clamp(min=0)) * (y >= 0)[..., None]).mT
        return convolution(nn.functional.pad(embedded, (int(need_pad), 0))).mT

    def joiner(frames, outputs, project_input):
        return head((frames + outputs).tanh())

    stateless.context_size, joiner.decoder_proj = 2, torch.sin
    decoder = adapters.for_icefall(
        space(decoder=stateless, joiner=joiner), ["<blk>", "▁a", "b"], max_active=None
    )
    assert_scores_as_trained(
        decoder, encoded, lambda y: join(encoded, stateless(y).sin()), blank=0, variant="modified"
    )
