"""Patched models of transformers, against their unpatched selves."""

import copy
import inspect
import pickle

import pytest
import torch

from lattice import InputError
from lattice.compat.transformers import patch
from lattice.losses import rnnt_loss

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 16, "initializer_range": 0.3}
CONFORMER = {**SMALL, "subsampling_conv_channels": 4, "num_mel_bins": 16}
WAVE = {**SMALL, "conv_dim": (8, 8), "conv_kernel": (10, 8), "conv_stride": (5, 4)}
WAVE |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0}
PARAKEETS = "ParakeetForRNNT", "ParakeetForTDT"
NEMOTRONS = "NemotronAsrStreamingForRNNT", "Nemotron3_5AsrForRNNT"
BLANK, PAD = 11, 2


def make(name, **options):
    """Return a tiny model in training mode, and a padded batch for it."""
    kind, labels = getattr(transformers, name), torch.tensor([[5, 5, 7, 3], [4, 9, -100, -100]])
    if name.startswith(("Parakeet", "Nemotron")):
        options |= {"encoder_config": dict(CONFORMER)}
        batch = {"input_features": torch.randn(2, 90, 16)}
    else:
        options |= WAVE
        batch = {"input_values": torch.randn(2, 400)}
    size = next(iter(batch.values())).shape[1]
    batch["attention_mask"] = (torch.arange(size) < torch.tensor([[size], [size - 25]])).long()
    if not name.endswith("CTC"):
        options |= {"blank_token_id": BLANK, "decoder_hidden_size": 8, "initializer_range": 0.5}
        labels[labels < 0] = BLANK if name == "ParakeetForRNNT" else PAD
        batch["decoder_input_ids"] = torch.nn.functional.pad(labels, (1, 0), value=BLANK)
    model = kind(kind.config_class(vocab_size=12, pad_token_id=PAD, **options))
    return model.train(), {**batch, "labels": labels}


def step(model, batch, **options):
    """Return the loss and all gradients, with the same dropout at every call."""
    torch.manual_seed(1)
    model.zero_grad()
    loss = model(**batch, **options).loss
    loss.sum().backward()
    return loss, {name: each.grad for name, each in model.named_parameters()}


def uses_lattice(model, batch):
    nodes, seen = [model(**batch).loss.grad_fn], ""
    for _ in range(6):
        seen += " ".join(type(node).__module__ + node.name() for node in nodes)
        nodes = [each for node in nodes for each, _ in node.next_functions if each]
    return "lattice" in seen


def needs(name):
    if name == "ParakeetForRNNT":
        pytest.importorskip("torchaudio", reason="transformers' own RNN-T loss needs it")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "HubertForCTC", "ParakeetForCTC", *PARAKEETS])
def test_the_loss_and_gradients_stay(name, training):
    needs(name)
    model, batch = make(name)
    other = copy.deepcopy(model.train(training))
    assert patch(patch(model)) is model
    assert_same(step(model, batch), step(other, batch))
    assert uses_lattice(model, batch) and not uses_lattice(other, batch)
    assert (model(**batch).logits is None) == (training and name in PARAKEETS)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ctcs_options_and_padding(reduction):
    model, batch = make("Wav2Vec2ForCTC", ctc_loss_reduction=reduction, ctc_zero_infinity=True)
    batch["labels"] = torch.tensor([[4, -100, 4, PAD, 7] + [-100] * 15, [3] * 20])
    expected = step(model, batch)
    assert_same(step(patch(model), batch), expected)


@pytest.mark.parametrize("reduction", ["mean_volume", "mean_batch", "mean", "sum", "none"])
@pytest.mark.parametrize("name", PARAKEETS)
def test_a_transducers_options(name, reduction):
    needs(name)
    (model, batch), options = make(name), {"reduction": reduction, "sigma": 0.05}
    expected = step(model, batch, **options)
    assert_same(step(patch(model), batch, **options), expected)


@pytest.mark.parametrize("name", NEMOTRONS)
def test_a_model_without_a_loss_gets_one(name):
    model, batch = make(name)
    labels, inputs = batch["labels"], {k: v for k, v in batch.items() if k != "labels"}
    mask = model.eval().get_audio_features(*[*inputs.values()][:2]).attention_mask
    losses = rnnt_loss(model(**inputs).logits, labels, mask.sum(1), [4, 2], BLANK, reduction="sum")
    torch.testing.assert_close(patch(model)(**batch).loss, losses / 6)
    model.training = True  # Without the dropout of its parts.
    torch.testing.assert_close(model(**batch).loss, losses / 6)


def test_a_transducers_other_calls_stay():
    model, batch = make("ParakeetForTDT")
    other, features, mask = copy.deepcopy(model.eval()), *[*batch.values()][:2]
    patch(model)
    assert inspect.signature(model.forward) == inspect.signature(other.forward)
    arguments = features, mask, batch["decoder_input_ids"], None, None, None, batch["labels"]
    assert_same(*(each(*arguments, return_dict=False) for each in (model, other)))
    assert_same(*(dict(each(*arguments[:3])) for each in (model, other)))
    options = {"attention_mask": mask, "decoder_start_token_id": BLANK, "max_new_tokens": 5}
    assert_same(*(each.generate(features, **options).sequences for each in (model, other)))
    assert model.train()(*arguments[:3]).logits is not None


@pytest.mark.parametrize("name", ["ParakeetForCTC", "ParakeetForTDT"])
def test_copies_stay_patched_and_checkpoints_are_ordinary(name, tmp_path):
    model, batch = make(name)
    expected = step(patch(model), batch)
    for copied in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert uses_lattice(copied, batch)
        assert_same(step(copied, batch), expected)
    model.save_pretrained(tmp_path)
    loaded = getattr(transformers, name).from_pretrained(tmp_path).train()
    assert loaded.config.architectures == [name] and not uses_lattice(loaded, batch)
    assert_same(step(loaded, batch), expected)


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "ParakeetForTDT"])
def test_a_trainer_trains_alike(name, bf16, tmp_path):
    pytest.importorskip("accelerate")
    (model, batch), logs = make(name), []
    rows = [{"unused": "a", **{k: v[at] for k, v in batch.items()}} for at in range(2)]
    options = {"max_steps": 3, "save_steps": 2, "learning_rate": 0.01, "optim": "sgd"}
    options |= {"use_cpu": True, "bf16": bf16, "report_to": []}
    for each in copy.deepcopy(model), patch(model):
        arguments = transformers.TrainingArguments(tmp_path, **options)
        trainer = transformers.Trainer(each, arguments, train_dataset=rows, eval_dataset=rows)
        logs.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert logs[1] == pytest.approx(logs[0], rel=1e-2 if bf16 else 1e-4)
    assert uses_lattice(trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False), batch)


def test_unknown_models_are_refused():
    class MyModelForCTC(transformers.Wav2Vec2ForCTC):
        def forward(self, input_values, labels):
            return input_values.sum()

    model, _ = make("Wav2Vec2ForCTC")
    for other in None, model.wav2vec2, torch.nn.DataParallel(model), MyModelForCTC(model.config):
        with pytest.raises(InputError, match=f"does not know {type(other).__name__}"):
            patch(other)
    model.loss_function = lambda **_: 0
    with pytest.raises(InputError, match="a loss_function of its own"):
        patch(model)
    model, _ = make("ParakeetForTDT")
    model.forward = model.forward
    with pytest.raises(InputError, match="has wrapped the forward"):
        patch(model)
