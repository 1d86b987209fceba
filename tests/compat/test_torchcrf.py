"""The CRF beside pytorch-crf in float64, and the manual's Baum-Welch beside hmmlearn."""

import math
import re
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from lattice import InputError
from lattice.compat.torchcrf import CRF
from tests.support.backends import emulator_only, running_on
from tests.support.sampling import combinations

pytestmark = pytest.mark.filterwarnings("ignore:where received a uint8")


def pair(num_tags, batch_first):
    """Return our module, loaded from pytorch-crf's, and that one in float64."""
    theirs = pytest.importorskip("torchcrf").CRF(num_tags, batch_first)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = CRF(num_tags, batch_first)
    ours.load_state_dict(theirs.state_dict())
    assert repr(ours) == repr(theirs) and list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs.double()


def batch(num_tags, batch_first=True):
    mask = torch.arange(6) < torch.tensor([[6], [1], [4]])
    parts = torch.randn(3, 6, num_tags), torch.randint(num_tags, (3, 6)), mask
    return [each if batch_first else each.transpose(0, 1).contiguous() for each in parts]


def with_gradients(module, function, emissions, *rest):
    emissions = emissions.detach().requires_grad_()
    value = function(emissions, *rest)
    return value, *torch.autograd.grad(value.sum(), [emissions, *module.parameters()])


@combinations(
    num_tags=(1, 5, 30),
    batch_first=(False, True),
    reduction=("none", "sum", "mean", "token_mean"),
    mask_type=(None, torch.bool, torch.uint8, torch.int64),
)
def test_agrees_with_pytorch_crf(num_tags, batch_first, reduction, mask_type):
    (ours, theirs), (emissions, tags, mask) = (
        pair(num_tags, batch_first),
        batch(num_tags, batch_first),
    )
    mask = None if mask_type is None else mask
    expected = with_gradients(theirs, theirs, emissions.double(), tags, mask, reduction)
    best = theirs.decode(emissions.double(), mask)
    if mask is not None:  # Padding is never read.
        emissions[~mask], tags[~mask], mask = math.nan, -100, mask.to(mask_type)
    found = with_gradients(ours, ours, emissions, tags, mask, reduction)
    torch.testing.assert_close(found, tuple(each.float() for each in expected))
    assert ours.decode(emissions, mask) == best


def test_forbidden_moves_and_half_types_on_every_back_end(backend):
    (ours, theirs), (emissions, tags, mask) = pair(4, True), batch(4)
    emissions, tags = emissions.bfloat16(), tags.clamp(min=1)
    for module, never in (ours, -math.inf), (theirs, -1e4):
        module.transitions.detach()[:, 0] = module.end_transitions.detach()[0] = never
    expected = with_gradients(theirs, theirs, emissions.double(), tags, mask)
    with running_on(backend) as device:
        found = with_gradients(ours.to(device), ours, emissions.to(device), tags, mask)
        assert ours.decode(emissions.to(device), mask) == theirs.decode(emissions.double(), mask)
    assert found[0].dtype == torch.float32 and found[1].dtype == torch.bfloat16
    for own, true in zip(found, expected, strict=True):
        torch.testing.assert_close(own.cpu(), true.to(own.dtype))


@pytest.mark.parametrize("cause", ["emissions", "move", "start", "end"])
def test_impossible_tags_give_minus_infinity_and_no_gradient(backend, cause):
    crf, (emissions, tags, mask) = CRF(4, True), batch(4)
    tags = tags.clamp(min=1)
    tags[0] = 0
    forbidden = {
        "emissions": emissions[0, 2],
        "move": crf.transitions[0, 0],
        "start": crf.start_transitions[0],
        "end": crf.end_transitions[0],
    }
    forbidden[cause].detach().fill_(-math.inf)
    expected = with_gradients(crf, crf, emissions[1:], tags[1:], mask[1:], "none")
    with running_on(backend) as device:
        found = with_gradients(crf.to(device), crf, emissions.to(device), tags, mask, "none")
        value, by_emissions, *by_weights = (each.cpu() for each in found)
        emissions[0, 1, 1] = math.nan
        spoilt = crf(emissions.to(device), tags, mask, "none").cpu()[0]
    assert spoilt.isnan() or cause == "emissions"  # Then no path at all reads the NaN.
    assert value[0] == -math.inf and not by_emissions[0].any()
    torch.testing.assert_close((value[1:], by_emissions[1:], *by_weights), expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_mask_with_holes_scores_only_the_steps_that_count(backend, batch_first):
    (ours, theirs), emissions = pair(4, True), torch.randn(4, 70, 4)
    tags, mask = (
        torch.randint(4, (4, 70)),
        torch.rand(4, 70) < torch.tensor([[0.95, 0.5, 0.1, 0]]).T,
    )
    mask[0, 0], mask[2, 5] = False, True

    def one_by_one(emissions):
        rows = zip(emissions[:3], tags, mask, strict=False)
        return torch.stack([theirs(x[on][None], y[on][None]) for x, y, on in rows])

    likelihood, by_emissions, *by_weights = with_gradients(theirs, one_by_one, emissions.double())
    marginals = torch.eye(4)[tags] * mask[..., None] - by_emissions
    best = [
        theirs.decode(x[on][None].double())[0] for x, on in zip(emissions[:3], mask, strict=False)
    ]
    emissions[~mask], tags[~mask], ours.batch_first = math.nan, -100, batch_first
    with running_on(backend) as device:
        given = [each.transpose(0, 1 - batch_first).to(device) for each in (emissions, tags, mask)]
        found = [each.cpu() for each in with_gradients(ours.to(device), ours, *given, "none")]
        found.append(ours.marginals(given[0], given[2]).detach().cpu())
        assert ours.decode(given[0], given[2]) == [*best, []]
    by_emissions, marginals = (
        each.transpose(0, 1 - batch_first) for each in (by_emissions, marginals)
    )
    expected = [torch.cat([likelihood, torch.zeros(1)]), by_emissions, *by_weights, marginals]
    torch.testing.assert_close(found, [each.float() for each in expected])


def test_second_derivatives_and_the_gradient_of_marginals():
    crf, (emissions, tags, mask) = CRF(3, True).double(), batch(3)
    mask[0, 2], emissions = False, emissions.double().requires_grad_()

    def likelihood(emissions, transitions):
        return torch.func.functional_call(
            crf, {"transitions": transitions}, (emissions, tags, mask)
        )

    assert torch.autograd.gradgradcheck(likelihood, (emissions, crf.transitions))
    assert torch.autograd.gradcheck(lambda x: crf.marginals(x, mask), emissions)


def test_impossible_tags_have_no_second_derivative_either(backend):
    def slope(x):
        return torch.func.grad(lambda y: crf(y, tags))(x)[0, 1, 0]

    with running_on(backend) as device:
        crf, tags = CRF(3, True).to(device), torch.tensor([[0, 1, 2]])
        crf.forbid(torch.arange(9).view(3, 3) == 1)
        emissions = torch.randn(1, 3, 3).to(device).requires_grad_()
        (first,) = torch.autograd.grad(crf(emissions, tags), emissions, create_graph=True)
        assert not torch.autograd.grad(first[0, 1, 0], emissions)[0].cpu().any()
        assert backend == "triton" or not torch.func.grad(slope)(emissions).any()


def test_very_many_tags_are_counted_a_few_sequences_at_a_time(monkeypatch):
    from lattice.engine.queries import totals

    crf, given = CRF(60, True), batch(60)
    expected = with_gradients(crf, crf, *given)
    monkeypatch.setattr(totals, "_MOST_COUNTS", 100)
    monkeypatch.setattr(totals, "gradients", Mock(wraps=totals.gradients))
    torch.testing.assert_close(with_gradients(crf, crf, *given), expected)
    assert totals.gradients.call_args.args[1].counts is None


def test_unchecked_tags_out_of_range_give_nan(backend):
    crf, (emissions, tags, mask) = CRF(4, True), batch(4)
    tags[0, 1], tags[1, 0] = 10**12, -100
    with running_on(backend) as device:
        found = crf.to(device)(emissions.to(device), tags, mask, "none", validate=False)
    assert found.cpu().isnan().tolist() == [True, True, False]


@emulator_only
@pytest.mark.parametrize("backend", ["triton"])
def test_a_step_synchronises_a_device_once(backend):
    from tests.support.emulator.device import recording

    with running_on(backend) as device:
        crf, given = CRF(4, True).to(device), [each.to(device) for each in batch(4)]
        with recording() as done:
            with_gradients(crf, crf, *given)
    assert len(done.synchronisations) == 1
    assert "dense_backward" in [each.name for each in done.launches]


@pytest.mark.parametrize("reduction", ["sum", "mean", "token_mean"])
def test_an_empty_batch_gives_0(reduction):
    assert CRF(4, True)(*(each[:0] for each in batch(4)), reduction) == 0


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_wrong_values_are_named(is_compiled):
    crf, (emissions, tags, mask) = CRF(4), batch(4, batch_first=False)
    torch.compiler.reset()
    call = torch.compile(crf, backend="aot_eager", fullgraph=True) if is_compiled else crf
    additive, unknown = (~mask) * -1e4, tags.clone()
    unknown[3, 2] = 4
    for given, message in (
        ((tags, additive), r"mask\[1, 1\] is -10000"),
        ((unknown, mask), r"tags\[3, 2\] is 4, but there are 4 tags"),
    ):
        with pytest.raises(InputError, match=message):
            call(emissions, *given)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y, mask: CRF(0), "num_tags is 0"),
        (lambda x, y, mask: CRF(5)(x, y), r"\[3, 6, 4\].*5 tags"),
        (lambda x, y, mask: CRF(4)(x[:0], y[:0]), "one step or more"),
        (lambda x, y, mask: CRF(4)(x, y.T), r"tags has shape \[6, 3\]"),
        (lambda x, y, mask: CRF(4)(x, y.float()), "tags must hold integers"),
        (lambda x, y, mask: CRF(4).decode(x, mask[1:]), r"mask has shape \[2, 6\]"),
        (lambda x, y, mask: CRF(4, True).decode(x, mask * 2), r"mask\[0, 0\] is 2"),
        (lambda x, y, mask: CRF(4)(x, y, reduction="all"), "reduction is 'all'"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call(*batch(4))


@pytest.mark.slow
def test_a_compiled_hugging_face_tagger_loads_pytorch_crfs_checkpoint(tmp_path):
    transformers, torchcrf = map(pytest.importorskip, ("transformers", "torchcrf"))

    def tagger(head):
        class Tagger(transformers.BertPreTrainedModel):
            def __init__(self, config):
                super().__init__(config)
                self.bert = transformers.BertModel(config, add_pooling_layer=False)
                self.classifier = torch.nn.Linear(config.hidden_size, 5)
                self.crf = head(5, batch_first=True)
                self.post_init()

            def forward(self, words, tags, mask):
                emissions = self.classifier(self.bert(words, mask).last_hidden_state)
                return -self.crf(emissions, tags, mask.bool(), reduction="token_mean")

        return Tagger

    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 9}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    theirs = tagger(torchcrf.CRF)(config).eval()
    theirs.save_pretrained(tmp_path)
    ours = tagger(CRF).from_pretrained(tmp_path)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths in [7, 2, 4], [3, 11, 11, 6]:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        inputs = torch.randint(9, mask.shape), torch.randint(5, mask.shape), mask
        found, expected = compiled(*inputs), theirs.double()(*inputs)
        found = found, *torch.autograd.grad(found, list(ours.parameters()))
        expected = expected, *torch.autograd.grad(expected, list(theirs.parameters()))
        torch.testing.assert_close(found, tuple(each.float() for each in expected))


def test_ten_iterations_of_the_manuals_baum_welch_agree_with_hmmlearn():
    hmm = pytest.importorskip("hmmlearn.hmm")
    page, names = (Path(__file__).parents[2] / "docs/hmm.md").read_text(), {}
    blocks = iter(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    while "baum_welch" not in names:
        exec(next(blocks), names)
    transitions = torch.rand(3, 3, dtype=torch.float64) + torch.eye(3)
    transitions[0, 1] = 0
    start, means, deviations = torch.tensor([[0.5, 0.25, 0.25], [0, 0.5, 3], [1, 2, 1]]).double()
    model = start, transitions / transitions.sum(1, keepdim=True), means, deviations

    theirs = hmm.GaussianHMM(3, n_iter=10, tol=-np.inf, init_params="", covars_prior=0)
    theirs.startprob_, theirs.transmat_ = start.numpy(), model[1].numpy()
    theirs.means_, theirs.covars_ = means.numpy()[:, None], deviations.numpy()[:, None] ** 2
    theirs.fit(names["signal"].numpy())
    for expected in theirs.monitor_.history:
        likelihood, _, model = names["baum_welch"](names["signal"], *model)
        assert likelihood == pytest.approx(expected, rel=1e-10)
    assert len(theirs.monitor_.history) == 10
    fitted = (
        theirs.startprob_,
        theirs.transmat_,
        theirs.means_[:, 0],
        theirs.covars_[:, 0, 0] ** 0.5,
    )
    for found, expected in zip(model, fitted, strict=True):
        np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=1e-9)


def test_parameters_of_the_wrong_size_are_refused():
    crf = CRF(3)
    crf.start_transitions.data, crf.end_transitions.data = torch.zeros(4), torch.zeros(2)
    with pytest.raises(InputError, match="sizes"):
        crf(torch.zeros(2, 1, 3), torch.zeros(2, 1, dtype=torch.int64))
