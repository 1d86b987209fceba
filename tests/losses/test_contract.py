"""Every point of the contract, for every loss, on every back end.

The joint, simple, pruned, TDT and multi-blank transducers share their kernels with RNN-T, so
without LATTICE_TEST_FULL only the cpu back end runs nearly every test on them. The reference takes
one of them in turn for each test, and Triton's interpreter only those in `INTERPRETED`.
"""

import math
import zlib

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from lattice import InputError
from tests.support.backends import (
    BACKENDS,
    assert_accurate,
    is_interpreted,
    on,
    running_on,
    value_and_gradient,
)
from tests.support.losses import CLASSES, LFMMI, LOSSES, WIDTH
from tests.support.sampling import FULL
from tests.support.transducers import TRANSDUCERS

# These losses have messages of their own, which their own files test.
MISFITS = {
    "test_bad_values_are_named": ("Joint", "TDT", "MultiBlank"),
    "test_bad_shapes_types_and_options_are_named": ("Joint", "Simple", "TDT", "MultiBlank"),
}
INTERPRETED = {
    "test_half_types_compute_in_float32": ("Joint",),
    "test_unnormalised_scores_match_enumerated_paths": ("Simple", "Pruned", "TDT", "MultiBlank"),
}

TARGETS = [[1, 2], [3, -100], [-100, -100], [2, 2], [-100, -100]]
LENGTHS = [3, 2, 1, 4, 0]
TARGET_LENGTHS = [2, 1, 0, 2, 0]
BATCH = TARGETS, LENGTHS, TARGET_LENGTHS


def pytest_generate_tests(metafunc):
    name = metafunc.function.__name__
    others = [each for each in TRANSDUCERS if repr(each) not in MISFITS.get(name, ())]
    if "backend" not in metafunc.fixturenames:
        metafunc.parametrize("loss", [*LOSSES, *others], ids=repr)
        return
    sampled = {
        "reference": [others[zlib.crc32(name.encode()) % len(others)]],
        "cpu": others,
        "triton": [each for each in others if repr(each) in INTERPRETED.get(name, ())],
    }
    if name.endswith("gradcheck"):  # On the cpu back end, these try every element.
        sampled = {"reference": others, "cpu": [], "triton": []}
    cases = [
        (backend, loss)
        for backend in BACKENDS
        for loss in [*LOSSES, *(others if FULL else sampled[backend])]
    ]
    metafunc.parametrize(("backend", "loss"), cases, ids=str)


def random_scores(loss, dtype=torch.float32):
    return torch.randn(5, 4, *loss.node_shape).to(dtype)


def run(backend, loss, scores, batch=BATCH, **options):
    return value_and_gradient(backend, loss, scores, *batch, **{"reduction": "none", **options})


def oracle(loss, scores, batch=BATCH, upstream=None):
    wide = scores.detach().double().requires_grad_()
    losses = torch.stack([
        loss.oracle(loss.real(x, length, row[:count]), row[:count])
        for x, row, length, count in zip(wide, *batch, strict=True)
    ])  # fmt: skip
    upstream = torch.ones_like(losses) if upstream is None else upstream.double()
    return losses.detach(), torch.autograd.grad(losses, wide, upstream)[0]


def padding_of(loss, scores):
    padding = torch.ones_like(scores, dtype=torch.bool)
    for mask, row, length, count in zip(padding, *BATCH, strict=True):
        loss.real(mask, length, row[:count]).fill_(False)
    return padding


@pytest.mark.core
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unnormalised_scores_match_enumerated_paths(backend, loss, dtype):
    scores, upstream = random_scores(loss, dtype) * 2 + 1, torch.randn(5)
    found = run(backend, loss, scores, upstream=upstream)
    assert found[0].dtype == found[1].dtype == dtype
    assert_accurate(found, oracle(loss, scores, upstream=upstream))


def test_gradcheck(backend, loss):
    def losses(x):
        return on(backend, loss)(x, *BATCH, reduction="none")

    with running_on(backend):
        scores = random_scores(loss, torch.float64).requires_grad_()
        assert torch.autograd.gradcheck(losses, scores, fast_mode=backend != "cpu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.core
def test_half_types_compute_in_float32(backend, loss, dtype):
    scores = random_scores(loss, dtype)
    value, gradient = run(backend, loss, scores)
    expected = oracle(loss, scores)
    assert (value.dtype, gradient.dtype) == (torch.float32, dtype)
    torch.testing.assert_close(value, expected[0].float())
    torch.testing.assert_close(
        gradient.double(), expected[1], rtol=torch.finfo(dtype).eps * 0.51, atol=1e-6
    )


def test_any_strides_and_inputs_unchanged(backend, loss):
    scores = random_scores(loss)
    expected = run(backend, loss, scores)
    axes = list(reversed(range(scores.dim())))
    reversed_storage = scores.permute(axes).contiguous().permute(axes)
    with_gaps = torch.stack([scores, scores * math.nan], -1)[..., 0]
    batch = [torch.tensor(part).repeat_interleave(2, -1)[..., ::2] for part in BATCH]
    for view in reversed_storage, with_gaps:
        torch.testing.assert_close(run(backend, loss, view, batch), expected)
        assert torch.equal(view, scores)
    assert tuple(part.tolist() for part in batch) == BATCH
    repeated = scores[:1].expand_as(scores)
    torch.testing.assert_close(
        run(backend, loss, repeated), run(backend, loss, repeated.contiguous())
    )


@pytest.mark.parametrize(
    "kind", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32, np.int32]
)
def test_any_integer_type(loss, kind):
    scores = random_scores(loss)
    arrays = [np.array(part).clip(0) for part in BATCH]
    batch = [
        each.astype(kind) if kind is np.int32 else torch.tensor(each).to(kind) for each in arrays
    ]
    torch.testing.assert_close(
        run("cpu", loss, scores, batch), run("cpu", loss, scores), rtol=0, atol=0
    )


@pytest.mark.parametrize("filler", [math.nan, math.inf, -100.0])
def test_padding_is_never_read(backend, loss, filler):
    scores = random_scores(loss)
    padding = padding_of(loss, scores)
    found = run(backend, loss, scores.masked_fill(padding, filler))
    torch.testing.assert_close(found, run(backend, loss, scores), rtol=0, atol=0)
    assert not found[1][padding].any()


def test_a_sequence_does_not_depend_on_the_others(backend, loss):
    scores = random_scores(loss)
    value, gradient = run(backend, loss, scores)
    for order in [3, 0, 4, 2, 1], [1], [4]:
        batch = [[part[at] for at in order] for part in BATCH]
        torch.testing.assert_close(
            run(backend, loss, scores[order], batch), (value[order], gradient[order])
        )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_an_empty_batch(backend, loss, reduction):
    scores = random_scores(loss)[:0]
    value, gradient = run(
        backend, loss, scores, (torch.zeros(0, 2).long(), [], []), reduction=reduction
    )
    assert value.tolist() == ([] if reduction == "none" else 0)
    assert gradient.shape == scores.shape


def test_no_frames_at_all(backend, loss):
    value, gradient = run(backend, loss, random_scores(loss)[:2, :0], ([[1], [1]], [0, 0], [0, 1]))
    assert value.tolist() == [pytest.approx(0, abs=0.011), math.inf]
    assert gradient.numel() == 0


@pytest.mark.parametrize("mask", [-math.inf, -1e4, -1e30, torch.finfo(torch.float32).min])
def test_a_mask_that_likely_paths_avoid_costs_no_accuracy(backend, loss, mask):
    scores = random_scores(loss)
    scores[0, ..., 3] = scores[3, ..., 3] = mask  # A class that the targets lack.
    scores[1, 0, ..., 3] = mask  # A target, in one frame.
    found = run(backend, loss, scores)
    expected = oracle(loss, scores.masked_fill(scores == mask, -math.inf))
    if isinstance(loss, LFMMI) and mask > -math.inf:  # It clamps finite scores.
        expected = oracle(loss, scores.clamp(min=-30))
    assert found[0].isfinite().all()
    assert_accurate(found, expected)
    assert not found[1][scores == -math.inf].any()


def test_no_path_gives_infinity_and_no_gradient(backend, loss):
    scores = random_scores(loss)
    good = run(backend, loss, scores)
    scores[0, ..., 2] = -math.inf  # A target that can never be emitted.
    scores[1, 1] = -math.inf  # A frame without any class.
    value, gradient = run(backend, loss, scores)
    assert value[:2].tolist() == [math.inf, math.inf]
    assert not gradient[:2].any()
    assert torch.equal(value[2:], good[0][2:])
    assert torch.equal(gradient[2:], good[1][2:])
    if loss.takes_zero_infinity:
        zeroed, same = run(backend, loss, scores, zero_infinity=True)
        assert zeroed.tolist() == [0, 0, *value[2:].tolist()]
        assert torch.equal(same, gradient)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_score_shows_and_spoils_no_other_sequence(backend, loss, poison):
    scores = random_scores(loss)
    options = {"zero_infinity": True} if loss.takes_zero_infinity else {}
    good = run(backend, loss, scores, **options)
    scores[0, 0, ..., 1] = poison
    value, gradient = run(backend, loss, scores, **options)
    assert value[0].isnan()
    assert torch.equal(value[1:], good[0][1:])
    assert torch.equal(gradient[1:], good[1][1:])
    ignored = run(backend, loss, scores, upstream=torch.tensor([0.0, 1, 1, 1, 1]), **options)[1]
    assert not ignored[0].any()


def test_a_mask_on_every_path_still_gives_the_total(backend, loss):
    scores = random_scores(loss)
    scores[0, ..., 1] = -1e30
    value, gradient = run(backend, loss, scores)
    assert value[0] == pytest.approx(
        30 if isinstance(loss, LFMMI) else 1e30, rel=0.3 if isinstance(loss, LFMMI) else 1e-6
    )
    nodes = WIDTH + 1 if repr(loss) == "Simple" else 1  # Its score serves all nodes of a frame.
    assert gradient.abs().max() <= 2 * nodes  # Two posteriors of a node, each at most 1.


def test_same_bits_at_every_call_and_without_a_gradient(backend, loss):
    scores = random_scores(loss).requires_grad_()
    with running_on(backend):
        value = on(backend, loss)(scores, *BATCH, reduction="sum")
        first = torch.autograd.grad(value, scores, retain_graph=True)[0]
        kept = first.clone()
        first.mul_(3)
        assert torch.equal(torch.autograd.grad(value, scores)[0], kept)
    assert torch.equal(run(backend, loss, scores, reduction="sum")[1], kept)
    assert torch.equal(on(backend, loss)(scores.detach(), *BATCH, reduction="sum"), value)


def test_gradgradcheck(backend, loss):
    def losses(scores):
        return on(backend, loss)(scores, *BATCH, reduction="none").clamp(max=1e3)

    scores = random_scores(loss).double().requires_grad_()
    with running_on(backend):
        if is_interpreted(backend):  # One difference along one direction, as a full check is slow.
            direction = torch.randn_like(scores)
            ahead, behind = (
                value_and_gradient(backend, losses, scores + step * direction)[1]
                for step in (1e-5, -1e-5)
            )
            found = torch.autograd.functional.vhp(lambda x: losses(x).sum(), scores, direction)[1]
            torch.testing.assert_close(found, (ahead - behind) / 2e-5)
        else:
            assert torch.autograd.gradgradcheck(losses, scores, fast_mode=backend != "cpu")


def test_a_second_derivative_skips_padding_and_a_third_raises(loss):
    scores = random_scores(loss)
    for row, length in zip(scores, BATCH[1], strict=True):
        row[length:] = math.nan
    value = loss(scores.requires_grad_(), *BATCH, reduction="sum")
    (gradient,) = torch.autograd.grad(value, scores, create_graph=True)
    (second,) = torch.autograd.grad(gradient.square().sum(), scores, create_graph=True)
    assert second.isfinite().all()
    assert not second[scores.isnan()].any()
    with pytest.raises(NotImplementedError, match="third derivative"):
        second.square().sum().backward()


def test_forward_mode_raises(loss):
    scores = random_scores(loss)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: loss(x, *BATCH), (scores,), (scores,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        loss(forward_ad.make_dual(scores, scores), *BATCH)
    with pytest.raises(RuntimeError):
        torch.func.hessian(lambda x: loss(x, *BATCH, reduction="sum"))(scores)


def test_garbage_without_validation_stays_inside_the_buffers(backend, loss):
    """Triton's checker watches this, and `test_cpu.py` reruns it with Numba's checks on."""
    scores, rng = random_scores(loss), np.random.default_rng(0)
    good = run(backend, loss, scores)
    wild = [-(2**63), -(2**31), -100, -2, -1, 0, 1, 2, 3, CLASSES, 5, 2**31, 2**32 + 1, 2**63 - 1]
    for _ in range(3 if is_interpreted(backend) else 40):
        batch = [torch.tensor(rng.choice(wild, np.shape(part))) for part in BATCH]
        if isinstance(loss, LFMMI):  # Its graphs cannot hold such labels.
            batch[0], batch[2] = batch[0].clamp(0, 2**20), batch[2].clamp(0, 2)
        for garbage, part in zip(batch, BATCH, strict=True):
            garbage[0] = torch.tensor(part[0])
        value, gradient = run(backend, loss, scores, batch, validate=False)
        torch.testing.assert_close((value[0], gradient[0]), (good[0][0], good[1][0]))


def changed(part, at, value):
    batch = [torch.tensor(each) for each in BATCH]
    batch[part][at] = value
    return batch


def test_bad_values_are_named(backend, loss):
    faults = [
        (changed(1, 3, 5), r"lengths\[3\] is 5, but \w+ has 4 frames"),
        (changed(1, 2, -1), r"lengths\[2\] is -1, but a length cannot be negative"),
        (
            changed(0, (3, 1), CLASSES),
            r"(\[3, 1\] is|num_graphs\[3\] has label) 4, but \w+ has 4 c",
        ),
    ]
    if not isinstance(loss, LFMMI):
        faults += [
            (changed(0, (1, 0), -1), r"\[1, 0\] is -1, but \w+ has 4 classes \(0 to 3\)"),
            (changed(0, (1, 0), 0), r"\[1, 0\] is 0, but that is the blank"),
            (changed(2, 1, 3), r"_lengths\[1\] is 3, but \w+ has room for 2"),
            (changed(2, 1, -1), r"_lengths\[1\] is -1"),
        ]
    for batch, message in faults:
        with pytest.raises(InputError, match=message):
            run(backend, loss, random_scores(loss), batch)


def test_bad_shapes_types_and_options_are_named(loss):
    scores = random_scores(loss)
    name = "(log_probs|logits|scores)"
    faults = [
        ((scores.long(), *BATCH), {}, f"{name} must be a dense float32.*int64"),
        ((scores.cfloat(), *BATCH), {}, f"{name} must be a dense float32.*complex64"),
        ((scores[..., :0], *BATCH), {}, f"{name} has shape .* at least one class"),
        (
            (scores, TARGETS, LENGTHS[:4], TARGET_LENGTHS),
            {},
            r"lengths must have shape \[5\].*\[4\]",
        ),
        (
            (scores, TARGETS, torch.ones(5), TARGET_LENGTHS),
            {},
            "lengths must hold integers.*float32",
        ),
        ((scores, TARGETS, torch.ones(5).bool(), TARGET_LENGTHS), {}, "lengths must hold integers"),
        ((scores, TARGETS, None, TARGET_LENGTHS), {}, "lengths must be a tensor or"),
        (
            (scores, TARGETS, torch.ones(5).long().to("meta"), TARGET_LENGTHS),
            {},
            "lengths is on .*meta",
        ),
        ((scores, *BATCH), {"reduction": "avg"}, "reduction is 'avg', but must be one of"),
        ((scores, *BATCH), {"validate": "no"}, "validate is 'no'"),
    ]
    if not isinstance(loss, LFMMI):
        faults += [
            ((scores, TARGETS[:4], LENGTHS, TARGET_LENGTHS), {}, r"must have shape \[5, U\]"),
            ((scores, [[1], [1, 2]], LENGTHS, TARGET_LENGTHS), {}, "rectangular"),
            ((scores, TARGETS, LENGTHS, [1]), {}, r"_lengths must have shape \[5\]"),
            ((scores, *BATCH), {"blank": 4}, f"blank is 4, but {name} has 4 classes"),
            ((scores, *BATCH), {"blank": 0.5}, "blank is 0.5, but must be an integer"),
        ]
    for arguments, options, message in faults:
        with pytest.raises(InputError, match=message):
            loss(*arguments, **options)
