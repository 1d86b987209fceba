"""The tiled loss of a joiner, beside the whole joiner followed by `rnnt_loss`."""

import copy
import math
import multiprocessing
import os
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lattice import InputError
from lattice.losses import JointRNNTLoss, gather_ranges, joint_rnnt_loss, rnnt_loss, tdt_loss
from tests.support.sampling import combinations

LENGTHS, COUNTS = [9, 3, 0, 7, 7], [4, 5, 0, 0, 3]


class Joiner(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.left, self.right = nn.Linear(3, 8), nn.Linear(4, 8)
        self.dropout, self.out = nn.Dropout(dropout), nn.Linear(8, 6)

    def forward(self, encoded, predicted):
        return self.out(self.dropout((self.left(encoded) + self.right(predicted)).tanh()))


def problem(dtype=torch.float32, dropout=0.0):
    inputs = torch.randn(5, 9, 3).to(dtype), torch.randn(5, 6, 4).to(dtype)
    return *inputs, Joiner(dropout).to(dtype), torch.randint(5, (5, 5)), LENGTHS, COUNTS


def plain(encoded, predicted, joiner, *batch, **options):
    loss = tdt_loss if "durations" in options else rnnt_loss
    return loss(joiner(encoded[:, :, None], predicted[:, None]), *batch, **options)


def run(loss, encoded, predicted, joiner, *batch, **options):
    """Return the losses, and the gradients of a weighted sum by the inputs and the parameters."""
    inputs = [each.detach().requires_grad_() for each in (encoded, predicted)]
    losses = loss(*inputs, joiner, *batch, reduction="none", **options)
    upstream = torch.linspace(2, -1, len(losses), dtype=losses.dtype)
    return losses.detach(), *torch.autograd.grad(losses, [*inputs, *joiner.parameters()], upstream)


@combinations(
    variant=("regular", "modified", "constrained"),
    tile_size=(1, 7, 60, None),
    bend=(0.0, 0.3),
    dtype=(torch.float32, torch.float64),
)
def test_it_equals_the_plain_joiner_and_reads_no_padding(variant, tile_size, bend, dtype):
    encoded, predicted, *rest = problem(dtype)
    options = {"variant": variant, "fastemit": bend, "delay_penalty": bend}
    expected = run(plain, encoded, predicted, *rest, **options)
    for at, (length, count) in enumerate(zip(LENGTHS, COUNTS, strict=True)):
        encoded[at, length:] = predicted[at, count + 1 :] = math.nan
    found = run(joint_rnnt_loss, encoded, predicted, *rest, **options, tile_size=tile_size)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@combinations(
    durations=([0, 1, 2], [2, 1], [3]),
    tile_size=(1, 7, None),
    sigma=(0.0, 0.2),
    omega=(0.0, 0.5, 1.0),
)
def test_with_durations_it_equals_tdt_loss(durations, tile_size, sigma, omega):
    encoded, predicted, joiner, targets, *lengths = problem(torch.float64)
    arguments = encoded, predicted, joiner, targets % 2, *lengths
    options = {"durations": durations, "sigma": sigma, "omega": omega, "zero_infinity": True}
    for seed in 0, 1:  # The first draws RNN-T where omega is 0.5, and the second does not.
        torch.manual_seed(seed)
        expected = run(plain, *arguments, **options)
        torch.manual_seed(seed)
        found = run(joint_rnnt_loss, *arguments, **options, tile_size=tile_size)
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


def test_options_that_do_not_go_with_durations_are_named():
    for options, message in [
        ({"durations": [1], "variant": "modified"}, "variant must be left at its default"),
        ({"durations": [1], "hat": True}, "hat must be left"),
        ({"durations": [1], "fastemit": 0.1}, "fastemit must be left"),
        ({"sigma": 0.1}, "durations is not given"),
        ({"durations": [0]}, "a blank needs one of 1 or more"),
        (
            {"durations": range(6)},
            r"joiner\(...\) has 6 classes, but needs one for the blank and 6",
        ),
        ({"durations": range(3), "blank": 3}, r"blank is 3, but joiner\(...\)\[...,:-3\] has 3"),
    ]:
        with pytest.raises(InputError, match=message):
            JointRNNTLoss(**options)(*problem())


@pytest.mark.parametrize(
    "options", [{}, {"variant": "constrained"}, {"durations": [0, 1]}], ids=str
)
def test_one_tile_lives_at_a_time_and_unlikely_ones_have_no_backward_pass(options):
    encoded, predicted, joiner = torch.randn(2, 90, 3) * 5, torch.randn(2, 31, 4) * 5, Joiner()
    joiner.out.weight.data *= 10
    arguments = encoded, predicted, joiner, torch.randint(3, (2, 30)), [90, 50], [30, 20]
    expected = run(plain, *arguments, **options)
    nodes, storages = [], []

    def watch(module, inputs, logits):
        assert all(each() is None for each in storages)
        storages[:] = [weakref.ref(each.untyped_storage()) for each in (*inputs, logits)]
        nodes.append(logits.shape[:3].numel())

    joiner.out.register_forward_hook(watch)
    found = run(joint_rnnt_loss, *arguments, **options, tile_size=100)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert max(nodes) <= 100
    assert 1 < sum(nodes) / (90 * 31 + 50 * 21) < 1.8


def test_dropout_has_the_same_mask_in_both_passes():
    encoded, predicted, joiner, *batch = problem(torch.float64, dropout=0.5)

    def loss(encoded, predicted, _):
        torch.manual_seed(1)
        return joint_rnnt_loss(encoded, predicted, joiner, *batch, tile_size=20)

    inputs = encoded.requires_grad_(), predicted.requires_grad_(), joiner.out.weight
    assert torch.autograd.gradcheck(loss, inputs, fast_mode=True)
    value = loss(*inputs)
    state = torch.get_rng_state()
    value.backward()
    assert torch.equal(torch.get_rng_state(), state)
    assert value != joint_rnnt_loss(encoded, predicted, joiner, *batch, tile_size=20)


def test_a_gradient_penalty_reaches_the_joiner():
    encoded, predicted, joiner, *batch = problem(torch.float64)
    inputs = encoded.requires_grad_(), predicted.requires_grad_(), *joiner.parameters()

    def penalty(loss):
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), inputs)

    torch.testing.assert_close(
        penalty(joint_rnnt_loss(encoded, predicted, joiner, *batch, tile_size=20)),
        penalty(plain(encoded, predicted, joiner, *batch)),
    )


def test_a_joiner_that_cannot_be_replayed_is_refused():
    encoded, predicted, joiner, *batch = problem(dropout=0.5)
    loss = joint_rnnt_loss(encoded, predicted, joiner, *batch, tile_size=20)
    joiner.out.bias.data[0] += 1
    with pytest.raises(InputError, match="other logits in the backward pass"):
        loss.backward()
    loss = joint_rnnt_loss(encoded, predicted, joiner, *batch, tile_size=20)
    joiner.out.bias.detach().add_(1e-5)
    with pytest.raises(InputError, match=r"joiner\.out\.bias was changed in place"):
        loss.backward()


def test_a_replay_that_differs_gives_nan_where_looking_would_be_a_wait():
    arguments = problem()
    found = run(joint_rnnt_loss, *arguments, validate=False, tile_size=20)
    torch.testing.assert_close(found, run(plain, *arguments))
    encoded, predicted, joiner, *batch = problem(dropout=0.5)
    loss = joint_rnnt_loss(encoded, predicted, joiner, *batch, validate=False, tile_size=20)
    joiner.out.bias.data[0] += 1
    loss.backward()
    assert joiner.out.weight.grad.isnan().all()


def test_batch_statistics_and_changing_buffers_are_refused():
    encoded, predicted, joiner, *batch = arguments = problem()
    norm = nn.BatchNorm1d(8)
    joiner.dropout = nn.Sequential(norm)
    joiner.dropout.forward = lambda x: norm(x.flatten(0, 2)).view(x.shape)
    with pytest.raises(InputError, match=r"joiner\.dropout\.0 is a BatchNorm1d"):
        joint_rnnt_loss(*arguments)
    assert norm.num_batches_tracked == 0
    norm.eval()
    torch.testing.assert_close(run(joint_rnnt_loss, *arguments), run(plain, *arguments))
    nn.utils.parametrizations.spectral_norm(joiner.out)
    with pytest.raises(InputError, match=r"changes its buffer out\."):
        joint_rnnt_loss(encoded, predicted, joiner, *batch)


def test_the_replay_has_the_parameters_of_a_functional_call():
    encoded, predicted, joiner, *batch = problem(torch.float64)
    moved = {name: each + torch.randn_like(each) / 1e4 for name, each in joiner.named_parameters()}
    inside = {f"joiner.{name}": each for name, each in moved.items()}
    found = torch.func.functional_call(Model(joiner), inside, (encoded, predicted, *batch))
    expected = plain(
        encoded, predicted, lambda *x: torch.func.functional_call(joiner, moved, x), *batch
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(x, [*moved.values()]) for x in (found, expected))
    )


def test_a_half_type_joiner_with_shared_layers_keeps_its_parameters():
    encoded, predicted, joiner, *batch = problem()
    layer, tied = nn.Linear(8, 8), nn.Linear(8, 8)
    joiner.dropout, tied.weight = nn.Sequential(layer, layer, tied), layer.weight
    arguments = encoded.bfloat16(), predicted.bfloat16(), joiner.bfloat16(), *batch
    before, expected = list(joiner.parameters()), run(plain, *arguments)
    found = run(joint_rnnt_loss, *arguments, tile_size=10)
    assert all(a is b for a, b in zip(joiner.parameters(), before, strict=True))
    for ours, true in zip(found, expected, strict=True):
        assert (ours - true).norm() < 0.03 * true.norm()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_joiner():
    encoded, predicted, joiner, *batch = problem()
    joiner.dropout = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.ReLU())
    found = run(joint_rnnt_loss, encoded, predicted, torch.jit.script(joiner), *batch, tile_size=10)
    expected = run(plain, encoded, predicted, joiner, *batch)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_tile_of_the_whole_batch_keeps_its_order():
    encoded, predicted, joiner, targets, *_ = problem()
    speakers = torch.randn(5, 1, 1, 3)
    joiner.register_forward_pre_hook(lambda _, inputs: (inputs[0] + speakers, inputs[1]))
    arguments = encoded, predicted, joiner, targets, [8, 9, 8, 9, 9], [5] * 5
    torch.testing.assert_close(run(joint_rnnt_loss, *arguments), run(plain, *arguments))


def test_features_with_several_axes():
    encoded, predicted, joiner, *batch = problem()
    joiner.register_forward_pre_hook(lambda _, inputs: tuple(x.flatten(3) for x in inputs))
    arguments = encoded[..., None], predicted.unflatten(2, (2, 1, 2)), joiner, *batch
    torch.testing.assert_close(
        run(joint_rnnt_loss, *arguments, tile_size=7), run(plain, *arguments)
    )
    left, right = gather_ranges(*arguments[:2], torch.arange(6).expand(5, 9, 6))
    assert torch.equal(left, arguments[0][:, :, None].expand(5, 9, 6, 3, 1))
    assert torch.equal(right, arguments[1][:, None].expand(5, 9, 6, 2, 1, 2))


@pytest.mark.parametrize("how", ["autocast", "weights", "function"])
def test_many_tiles_in_bfloat16_lose_no_accuracy(how):
    encoded, predicted = torch.randn(1, 400, 3).bfloat16(), torch.randn(1, 2, 4).bfloat16()
    joiner, batch = Joiner().bfloat16(), ([[1]], [400], [1])
    wide = encoded.float(), predicted.float(), copy.deepcopy(joiner).float()
    expected, types = run(plain, *wide, *batch), set()

    def loss(encoded, predicted, joiner, *batch, **options):
        joiner.out.register_forward_hook(lambda *call: types.add(call[2].dtype))
        joiner = joiner.forward if how == "function" else joiner
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            return joint_rnnt_loss(encoded, predicted, joiner, *batch, **options, tile_size=2)

    found = run(loss, *(wide if how == "autocast" else (encoded, predicted, joiner)), *batch)
    assert types == {torch.bfloat16}
    assert found[0].dtype == torch.float32
    for ours, true in zip(found, expected, strict=True):
        assert (ours - true).norm() < 0.02 * true.norm()


def test_functions_frozen_inputs_hooks_and_joiners_that_work_in_place():
    encoded, predicted, _, *batch = problem()
    weight, seen = torch.randn(3, 6, requires_grad=True), []
    weight.register_hook(seen.append)

    def joiner(left, right):
        return (left.relu_() * right[..., :3]) @ weight

    before = encoded.clone()
    JointRNNTLoss(tile_size=10)(encoded, predicted, joiner, *batch).backward()
    assert torch.equal(encoded, before)
    plain(encoded, predicted, joiner, *batch).backward()
    tiled, whole = seen
    torch.testing.assert_close(tiled, whole)


def test_a_batch_without_nodes_gives_every_parameter_a_gradient():
    encoded, predicted, joiner, targets, *_ = problem()
    found = run(joint_rnnt_loss, encoded * math.nan, predicted, joiner, targets, [0] * 5, [0] * 5)
    assert not any(each.any() for each in found)


class Model(nn.Module):
    def __init__(self, joiner):
        super().__init__()
        self.joiner = joiner

    def forward(self, encoded, predicted, *batch):
        return joint_rnnt_loss(encoded, predicted, self.joiner, *batch, tile_size=10)


def train_as_rank(rank, store):
    """The ranks have different numbers of tiles, and in the last step one has none."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    encoded, predicted, joiner, targets, *_ = problem()
    steps = [[(LENGTHS, COUNTS), ([2] * 5, [1] * 5)], [([0] * 5, [0] * 5), (LENGTHS, COUNTS)]]
    for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        whole = DistributedDataParallel(Model(copy.deepcopy(joiner)), **options)
        alone = Model(DistributedDataParallel(copy.deepcopy(joiner), **options))
        for model in whole, alone:
            for lengths in steps:
                model.zero_grad()
                model(encoded, predicted, targets, *lengths[rank]).backward()
                mean = sum(plain(encoded, predicted, joiner, targets, *x) for x in lengths) / 2
                expected = torch.autograd.grad(mean, list(joiner.parameters()))
                torch.testing.assert_close([each.grad for each in model.parameters()], expected)


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs fork and gloo"
)
@pytest.mark.skipif(torch.cuda.is_available(), reason="autograd's GPU threads forbid a fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_distributed_data_parallel_around_the_model_or_the_joiner(tmp_path):
    run(joint_rnnt_loss, *problem())  # The children inherit the kernels.
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=train_as_rank, args=(rank, tmp_path / "store"), daemon=True)
        for rank in range(2)
    ]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(120)
    assert [each.exitcode for each in ranks] == [0, 0]


def test_bad_input_is_named():
    good = problem()
    encoded, predicted, joiner, targets, *_ = good
    for at, value, options, message in [
        (0, encoded[:, :8], {}, r"logit_lengths\[0\] is 9, but encoded has 8 frames"),
        (0, encoded[0], {}, r"encoded must have shape \[B, T, E\]"),
        (1, predicted[:, :5], {}, r"target_lengths\[1\] is 5, but predicted has 5 rows"),
        (1, predicted[:4], {}, "the 5 sequences of encoded"),
        (2, None, {}, "joiner must be a module or a function, but is NoneType"),
        (2, lambda *x: (joiner(*x),), {}, r"joiner\(...\) must be a tensor, but is tuple"),
        (2, lambda x, _: x, {}, r"joiner\(...\) must have shape \[.*\] for inputs of"),
        (3, targets * 0 + 6, {}, r"targets\[0, 0\] is 6, but joiner\(...\) has 6 classes"),
        (3, targets * 0 + 5, {}, r"targets\[0, 0\] is 5, but that is the blank"),
        (3, targets[:, :4], {}, r"target_lengths\[1\] is 5, but targets has room for 4"),
        (4, [9, 3, -1, 7, 7], {}, r"logit_lengths\[2\] is -1"),
        (4, LENGTHS[:4], {}, r"logit_lengths must have shape \[5\]"),
        (4, LENGTHS, {"blank": 6}, r"blank is 6, but joiner\(...\) has 6 classes"),
        (4, LENGTHS, {"tile_size": 0}, "tile_size is 0"),
    ]:
        with pytest.raises(InputError, match=message):
            joint_rnnt_loss(*good[:at], value, *good[at + 1 :], **options)
