"""CTC behind a linear layer, beside torch's layer and loss in float64."""

import math

import pytest
import torch
from torch.nn import functional

from lattice import InputError
from lattice.losses import LinearCTCLoss, ctc_loss, linear_ctc_loss
from lattice.losses.linear import logits as blocks
from tests.engine import test_vmap
from tests.losses import test_contract, test_torch
from tests.support.backends import running_on
from tests.support.losses import FusedCTC
from tests.support.sampling import combinations

LENGTHS, COUNTS = [12, 7, 0, 9, 12], [5, 3, 0, 0, 4]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_FEWEST_LOGITS", {True: 0, False: 0})


def problem(classes=700, dtype=torch.float32, blank=0, scale=1.0):
    """The targets repeat, within a sequence and among them."""
    layer = torch.randn(5, 12, 16), torch.randn(classes, 16) * scale / 4, torch.randn(classes)
    some = (torch.randint(1, classes, (4,)) + blank) % classes
    return [each.to(dtype) for each in layer], some[torch.randint(4, (5, 5))]


def plain(hidden, weight, bias, *batch, **options):
    log_probs = functional.linear(hidden, weight, bias).log_softmax(2).transpose(0, 1)
    return functional.ctc_loss(log_probs, *batch, **options)


def run(loss, layer, targets, lengths=LENGTHS, upstream=(2, -1, 1, 0.5, 1), **options):
    layer = [None if each is None else each.detach().requires_grad_() for each in layer]
    losses = loss(*layer, targets, lengths, COUNTS, reduction="none", **options)
    leaves = [each for each in layer if each is not None]
    return losses.detach(), *torch.autograd.grad(losses, leaves, losses.new_tensor(upstream))


def errors(found, expected):
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True)]


@combinations(
    classes=(2, 5, 700), blank=(0, 1), dtype=(torch.float32, torch.float64), has_bias=(True, False)
)
def test_it_equals_the_layer_and_torchs_loss_and_reads_no_padding(classes, blank, dtype, has_bias):
    layer, targets = problem(classes, dtype, blank, scale=4)
    layer = [*layer[:2], layer[2] if has_bias else None]
    wide = [None if each is None else each.double() for each in layer]
    expected = run(plain, wide, targets, blank=blank)
    for at, (length, count) in enumerate(zip(LENGTHS, COUNTS, strict=True)):
        layer[0][at, length:], targets[at, count:] = math.nan, -100
    found = run(linear_ctc_loss, layer, targets, blank=blank)
    assert {each.dtype for each in found} == {dtype}
    assert max(errors(found, expected)) < (2e-6 if dtype == torch.float32 else 1e-13)


@combinations(dtype=(torch.float16, torch.bfloat16), autocast=(False, True))
def test_half_types_and_autocast(dtype, autocast):
    layer, targets = problem(dtype=torch.float32 if autocast else dtype)
    expected = run(plain, [each.double() for each in layer], targets)
    with torch.autocast("cpu", dtype, enabled=autocast):
        found = run(linear_ctc_loss, layer, targets)
    assert [each.dtype for each in found] == [torch.float32, *[layer[0].dtype] * 3]
    assert errors(found, expected)[0] < torch.finfo(dtype).eps / 20
    assert max(errors(found, expected)) < torch.finfo(dtype).eps


def test_a_confident_model_in_a_half_type_keeps_its_small_loss():
    weight = (functional.normalize(torch.randn(700, 64), dim=1) * 5.5).bfloat16()
    arguments = weight[[0, 9, 9, 0, 650]][None], weight, None, [[9, 650]], [5], [2]
    expected = linear_ctc_loss(arguments[0].double(), weight.double(), *arguments[2:])
    assert 0 < expected < 1e-4
    assert linear_ctc_loss(*arguments) == pytest.approx(expected.item(), abs=1e-6)


def test_masked_classes_no_path_and_a_nan():
    layer, targets = problem()
    targets[0, 0], targets[1:] = 300, targets[1:].clamp(max=255)
    good = run(linear_ctc_loss, layer, targets, upstream=(0, 1, 1, 1, 1))
    spoiled = [
        layer[0].index_put((torch.tensor(0), torch.tensor(3)), torch.tensor(math.nan)),
        *layer[1:],
    ]
    found = run(linear_ctc_loss, spoiled, targets, upstream=(0, 1, 1, 1, 1))
    assert found[0][0].isnan()
    torch.testing.assert_close((found[0][1:], *found[1:]), (good[0][1:], *good[1:]))
    assert run(linear_ctc_loss, spoiled, targets)[2].isnan().any()

    layer[2][256:] = -math.inf  # Whole blocks, and a target of the first sequence.
    found = run(linear_ctc_loss, layer, targets)
    expected = run(
        plain,
        [layer[0], layer[1][:256], layer[2][:256]],
        targets % 256,
        upstream=(0, -1, 1, 0.5, 1),
    )
    assert found[0][0] == math.inf
    assert not found[2][256:].any()
    assert (
        max(errors([found[0][1:], found[1], found[2][:256]], [expected[0][1:], *expected[1:3]]))
        < 1e-5
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("row", [0, 1, 650], ids=["blank", "target", "other"])
@pytest.mark.parametrize("part", range(3), ids=["hidden", "weight", "bias"])
def test_nan_and_infinities_count_as_in_the_logits(part, row, value):
    (hidden, weight, bias), targets = problem()
    layer, targets[0, 0] = [hidden.abs(), weight.abs(), bias + 100], 1  # So `-inf` stays so.
    layer[part][[(0, 3, 2), (row, 2), row][part]] = value
    logits = functional.linear(*layer).transpose(0, 1).requires_grad_()
    expected = ctc_loss(logits, targets, LENGTHS, COUNTS, reduction="none", fused_log_softmax=True)
    upstream = (~expected.isnan()).float()
    (by_logits,) = torch.autograd.grad(expected, logits, upstream)
    finite = [each.nan_to_num(0, 0, 0).requires_grad_() for each in layer]
    gradients = torch.autograd.grad(functional.linear(*finite), finite, by_logits.transpose(0, 1))
    found = run(linear_ctc_loss, layer, targets, upstream=upstream.tolist())
    torch.testing.assert_close(found, (expected, *gradients), atol=1e-3, rtol=1e-4, equal_nan=True)
    by_hidden = run(linear_ctc_loss, layer, targets)[1]
    assert torch.equal(by_hidden.isnan().flatten(1).any(1), expected.isnan())


def test_a_sequence_that_overflows_under_autocast_can_be_ignored():
    layer, targets = problem()
    with torch.autocast("cpu", torch.float16):
        good = run(linear_ctc_loss, layer, targets, upstream=(0, 1, 1, 1, 1))
        layer[0][0, 3, 2] = 1e6
        found = run(linear_ctc_loss, layer, targets, upstream=(0, 1, 1, 1, 1))
    assert found[0][0].isnan()
    torch.testing.assert_close((found[0][1:], *found[1:]), (good[0][1:], *good[1:]))


def test_the_options_are_those_of_ctc_loss(backend):
    layer, targets = problem()
    flat = torch.cat([row[:count] for row, count in zip(targets, COUNTS, strict=True)])
    batch, options = (
        (flat, [2, *LENGTHS[1:]], COUNTS),
        {"zero_infinity": True, "delay_penalty": 0.1},
    )
    expected = ctc_loss(functional.linear(*layer).log_softmax(2).transpose(0, 1), *batch, **options)
    with running_on(backend) as device:
        found = LinearCTCLoss(**options)(*[each.to(device) for each in layer], *batch)
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize("trained", [(0, 1, 2), (0,), (1,)])
def test_first_and_second_derivatives(trained):
    layer, targets = problem(classes=300, dtype=torch.float64)
    inputs = [each.requires_grad_(at in trained) for at, each in enumerate(layer)]

    def losses(*layer):
        return linear_ctc_loss(*layer, targets, LENGTHS, COUNTS, reduction="none")

    assert torch.autograd.gradcheck(losses, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(losses, inputs, fast_mode=True)


class Identity(FusedCTC):
    """The layer doubles half the scores. It makes `-inf` by overflow, since `0 * -inf` is NaN."""

    def __call__(self, scores, *batch, **options):
        weight = 2 * torch.eye(scores.shape[2], dtype=scores.dtype, device=scores.device)
        hidden = (scores / 2).masked_fill(scores == -math.inf, torch.finfo(scores.dtype).min)
        return linear_ctc_loss(hidden, weight, None, *batch, **options)


def test_the_shared_contract():
    loss = Identity()
    for test, *arguments in [
        (test_contract.test_unnormalised_scores_match_enumerated_paths, torch.float32),
        (test_contract.test_any_strides_and_inputs_unchanged,),
        (test_contract.test_padding_is_never_read, math.inf),
        (test_contract.test_a_sequence_does_not_depend_on_the_others,),
        (test_contract.test_an_empty_batch, "mean"),
        (test_contract.test_no_frames_at_all,),
        (test_contract.test_a_mask_that_likely_paths_avoid_costs_no_accuracy, -1e30),
        (test_contract.test_a_mask_that_likely_paths_avoid_costs_no_accuracy, -math.inf),
        (test_contract.test_no_path_gives_infinity_and_no_gradient,),
        (test_contract.test_padding_is_never_read, math.nan),
        (test_contract.test_a_bad_score_shows_and_spoils_no_other_sequence, math.nan),
        (test_contract.test_a_bad_score_shows_and_spoils_no_other_sequence, math.inf),
        (test_contract.test_a_mask_on_every_path_still_gives_the_total,),
        (test_contract.test_same_bits_at_every_call_and_without_a_gradient,),
        (test_contract.test_gradgradcheck,),
        (test_contract.test_garbage_without_validation_stays_inside_the_buffers,),
        (test_contract.test_bad_values_are_named,),
    ]:
        test("cpu", loss, *arguments)
    test_contract.test_any_integer_type(loss, torch.uint8)
    test_contract.test_a_second_derivative_skips_padding_and_a_third_raises(loss)
    test_contract.test_forward_mode_raises(loss)
    test_torch.test_activation_checkpointing(loss)
    test_torch.test_torch_func_grad(loss)
    test_vmap.test_losses_map_over_scores(loss)
    test_vmap.test_a_hessian_by_batched_backward_passes(loss)


@pytest.mark.slow
def test_it_compiles_whole():
    torch.compiler.reset()
    function = torch.compile(linear_ctc_loss, fullgraph=True, backend="aot_eager", dynamic=True)
    for classes, autocast in (700, False), (300, False), (300, True):
        arguments = *problem(classes), torch.tensor(LENGTHS)
        with torch.autocast("cpu", enabled=autocast):
            found, expected = run(function, *arguments), run(linear_ctc_loss, *arguments)
        torch.testing.assert_close(found, expected)


def test_bad_input_is_named():
    (hidden, weight, bias), targets = problem(classes=9)
    for layer, options, message in [
        ((hidden[0], weight, bias), {}, r"hidden must have shape \[B, T, H\]"),
        ((hidden, weight.T, bias), {}, r"weight has shape \[16, 9\], but hidden has 16 features"),
        ((hidden, torch.nn.Linear(16, 9), bias), {}, "weight must be a tensor, but is Linear"),
        ((hidden, weight, bias[1:]), {}, r"bias has shape \[8\], but weight has 9 classes"),
        ((hidden, weight, bias), {"blank": 9}, "blank is 9, but weight has 9 classes"),
        ((hidden[:, :9], weight, bias), {}, r"lengths\[0\] is 12, but hidden has 9 frames"),
    ]:
        with pytest.raises(InputError, match=message):
            linear_ctc_loss(*layer, targets, LENGTHS, COUNTS, **options)
