"""HAT, `am_only_scale` and `omega`, beside their definitions."""

import math
import pickle

import pytest
import torch

from lattice import InputError, losses
from lattice.align import rnnt_align
from tests.support.backends import assert_accurate, value_and_gradient
from tests.support.paths import enumerated_transducer
from tests.support.transducers import hat_log_probs

BATCH = [[1, 3], [3, -100], [-100, -100], [1, 1]], [4, 2, 3, 3], [2, 1, 0, 2]


def enumerated(log_probs, blank, **options):
    rows = zip(log_probs, *BATCH, strict=True)
    return -torch.stack(
        [enumerated_transducer(x[:n], y[:u], blank, **options) for x, y, n, u in rows]
    )


def hat_losses(logits, blank, kind, **options):
    options = {"blank": blank, "reduction": "none", "hat": True, **options}
    size, frames, positions, _ = logits.shape
    u = torch.arange(positions, device=logits.device)
    if kind == "pruned":
        ranges = u.expand(size, frames, -1)
        return losses.pruned_rnnt_loss(logits, BATCH[0], ranges, *BATCH[1:], **options)
    if kind == "joint":

        def joiner(frames, rows):
            return frames[:, :, 0].take_along_dim(rows.long(), 2)

        rows = u.float().expand(size, -1)[..., None]
        return losses.joint_rnnt_loss(logits, rows, joiner, *BATCH, tile_size=6, **options)
    return losses.rnnt_loss(logits, *BATCH, **options)


@pytest.mark.parametrize("kind", ["exact", "pruned", "joint"])
@pytest.mark.parametrize(
    ("blank", "variant", "offset"),
    [(0, "regular", 0), (2, "modified", 40), (-1, "constrained", -1000), (2, "regular", 1000)],
)
def test_hat_for_any_blank_however_far_from_the_labels(kind, blank, variant, offset):
    """Shifting all the labels' logits changes nothing, though a full softmax would lose them."""
    logits = torch.randn(4, 4, 3, 11) * 3
    logits[..., torch.arange(11) != blank % 11] -= offset
    logits[0, 1, 1, blank], logits[3, 1, 0, blank] = -math.inf, 60
    options = {"variant": variant, "delay_penalty": 0.1}
    expected = value_and_gradient(
        "cpu", lambda x: enumerated(hat_log_probs(x, blank), blank, **options), logits.double()
    )
    for each in logits, logits.double():
        found = value_and_gradient("cpu", hat_losses, each, blank, kind, **options)
        assert_accurate(found, expected)


def test_hat_with_clamp_fastemit_and_far_more_labels_than_frames():
    logits, batch = torch.randn(1, 3, 301, 4).double(), ([[0, 2, 3] * 100], [3], [300])
    options = {"blank": 1, "fastemit": 0.5, "upstream": torch.tensor(-2.0)}

    def unfused(x, **options):
        return losses.rnnt_loss(hat_log_probs(x, 1), *batch, fused_log_softmax=False, **options)

    value, gradient = value_and_gradient("cpu", unfused, logits, **options)
    found = value_and_gradient(
        "cpu", losses.rnnt_loss, logits, *batch, clamp=0.1, hat=True, **options
    )
    assert (gradient.abs().amax((0, 1, 2)) > 0.2).all()
    torch.testing.assert_close(found, (value, gradient.clamp(-0.2, 0.2)))


def test_hat_with_only_a_blank():
    logits = torch.randn(1, 3, 1, 1)
    expected = -torch.nn.functional.logsigmoid(logits).sum()
    torch.testing.assert_close(losses.rnnt_loss(logits, [[]], [3], [0], hat=True), expected)


def test_hat_aligns():
    logits = torch.randn(4, 4, 3, 5)
    expected = rnnt_align(hat_log_probs(logits, 2), *BATCH, 2, fused_log_softmax=False)
    torch.testing.assert_close(rnnt_align(logits, *BATCH, 2, hat=True), expected)


def smoothed(both, am_scale, lm_scale):
    am, lm = both.split([4, 3], 1)
    q = torch.cat([x[: u + 1] for x, u in zip(lm, BATCH[2], strict=True)]).softmax(1).mean(0)
    log_probs = (
        (1 - am_scale - lm_scale) * (am[:, :, None] + lm[:, None]).log_softmax(3)
        + am_scale * (am + q.log()).log_softmax(2)[:, :, None]
        + lm_scale * lm.log_softmax(2)[:, None]
    )
    return enumerated(log_probs, 0)


def simple(both, am_scale, lm_scale):
    module = losses.SimpleRNNTLoss(0, "none", am_only_scale=am_scale, lm_only_scale=lm_scale)
    return module(*both.split([4, 3], 1), *BATCH)


@pytest.mark.parametrize("scales", [(0.1, 0), (0.1, 0.25), (1, 0), (0.7, 0.3)])
def test_am_only_scale_leaves_padding_out_of_its_mean(scales):
    both, upstream = torch.randn(4, 7, 5) * 3, torch.randn(4)
    expected = value_and_gradient("cpu", smoothed, both.double(), *scales, upstream=upstream)
    both[1, 2:4] = both[1, 6] = both[2, 5:] = math.nan
    for each in both, both.double():
        assert_accurate(
            value_and_gradient("cpu", simple, each, *scales, upstream=upstream), expected
        )


def test_am_only_scale_has_two_derivatives_beside_a_masked_class():
    both = torch.randn(4, 7, 5, dtype=torch.float64, requires_grad=True)

    def masked(x):
        return simple(x.masked_fill(torch.arange(5) == 2, -math.inf), 0.3, 0.2)

    assert torch.autograd.gradcheck(masked, both, fast_mode=True)
    assert torch.autograd.gradgradcheck(masked, both, fast_mode=True)


@pytest.mark.parametrize("row", [1, 5], ids=["am", "lm"])
def test_a_nan_does_not_spread_through_the_mean(row):
    both = torch.randn(4, 7, 5)
    both[0, row, 3] = math.nan
    value, gradient = value_and_gradient("cpu", simple, both, 0.3, 0.2)
    assert value.isnan().tolist() == [True, False, False, False]
    assert gradient[1:].isfinite().all()


@pytest.mark.parametrize("durations", [[0, 1, 2], [1, 2], [0, 2], [1, 1, 0, 0]])
def test_omega_draws_once_a_call_from_torchs_generator(durations):
    logits = torch.randn(4, 4, 3, 5 + len(durations))
    module = losses.TDTLoss(durations, reduction="none", sigma=0.05)

    def run():
        return value_and_gradient("cpu", module, logits, *BATCH)

    state = torch.get_rng_state()
    tdt = run()
    assert torch.equal(torch.get_rng_state(), state)
    plain = value_and_gradient(
        "cpu", lambda x: enumerated(x[..., :5].log_softmax(3), -1), logits.double()
    )
    module.omega, drawn = 0.25, []
    for _ in range(60):
        found = run()
        drawn.append(not found[1][..., 5:].any())
        assert_accurate(found, plain if drawn[-1] else tdt)
    assert 6 < sum(drawn) < 26
    torch.set_rng_state(state)
    assert [not run()[1][..., 5:].any() for _ in range(20)] == drawn[:20]


@pytest.mark.slow
def test_omega_draws_anew_in_a_compiled_graph():
    torch.compiler.reset()
    module, logits = losses.TDTLoss([0, 1, 2], omega=0.5), torch.randn(4, 4, 3, 8)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    batch = [torch.tensor(each) for each in BATCH]
    found = sorted({compiled(logits, *batch).item() for _ in range(20)})
    expected = losses.tdt_loss(logits, *BATCH, [0, 1, 2]), losses.rnnt_loss(logits[..., :5], *BATCH)
    assert found == pytest.approx(sorted(each.item() for each in expected))


def test_a_module_that_was_stored_without_an_option_takes_it():
    module, logits = losses.RNNTLoss(), torch.randn(4, 4, 3, 5)
    del module.hat
    module = pickle.loads(pickle.dumps(module))
    assert module(logits, *BATCH) == losses.rnnt_loss(logits, *BATCH)
    module.hat = True
    assert module(logits, *BATCH) == losses.rnnt_loss(logits, *BATCH, hat=True)
    assert "hat=True" in repr(module)


def test_modules_pass_hat_on():
    logits, ranges = torch.randn(4, 4, 3, 5), torch.arange(3).expand(4, 4, 3)
    encoded, predicted = logits[:, :, 0], logits[:, 0]
    logits = encoded[:, :, None] + predicted[:, None]
    for found in (
        losses.RNNTLoss(hat=True)(logits, *BATCH),
        losses.PrunedRNNTLoss(hat=True)(logits, BATCH[0], ranges, *BATCH[1:]),
        losses.JointRNNTLoss(hat=True)(encoded, predicted, torch.add, *BATCH),
    ):
        torch.testing.assert_close(found, enumerated(hat_log_probs(logits, -1), -1).mean())


def test_bad_options_are_named():
    logits, both = torch.randn(4, 4, 3, 7), torch.randn(4, 7, 5)
    for call, message in [
        (lambda: losses.rnnt_loss(logits, *BATCH, hat="yes"), "hat is 'yes'"),
        (lambda: losses.rnnt_loss(logits, *BATCH, hat=True, fused_log_softmax=False), "needs logi"),
        (lambda: losses.tdt_loss(logits, *BATCH, [1], omega=1.5), "omega is 1.5, but must be from"),
        (lambda: losses.tdt_loss(logits, *BATCH, [1], omega=math.nan), "omega is nan"),
        (lambda: simple(both, -0.1, 0), "am_only_scale is -0.1"),
        (lambda: simple(both, 0.6, 0.5), "together they must be at most 1"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
