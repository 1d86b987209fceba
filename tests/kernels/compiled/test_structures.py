"""What the distributions and time warping ask of a device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lattice
from lattice.align import dtw
from lattice.distributions import MarkovChain, SemiMarkovChain
from lattice.losses import soft_dtw
from tests.support.backends import emulator_only, running_on
from tests.support.emulator.device import recording

pytestmark = emulator_only


def ask(chain):
    filtered = [chain.filtered] if isinstance(chain, MarkovChain) else []
    drawn = chain.log_prob(torch.stack([chain.sample(), chain.mode]))
    return [chain.log_partition, chain.marginals, chain.entropy(), drawn, *filtered]


def warp(costs, lengths, **options):
    return [soft_dtw(costs, lengths, lengths, **options), *dtw(costs, lengths, lengths, **options)]


CALLS = {  # Of [B, T, 3, 3] weights and [B] lengths
    "shared": lambda x, n, **k: ask(MarkovChain(x[:, :, 0], x[0, 0], x[0, 0, 0], None, n, **k)),
    "by step": lambda x, n, **k: ask(
        MarkovChain(x[:, :, 0], x, lengths=n, previous=x[:, 0, 0].exp(), **k)
    ),
    "segments": lambda x, n, **k: ask(SemiMarkovChain(x, x[0, 0], x[:, 0, 0], None, n, **k)),
    "warping": lambda x, n, **k: warp(x.flatten(2), n, **k),
    "band": lambda x, n, **k: warp(x.flatten(2), n, band=1, **k),
}


def run(name, weights, lengths, **options):
    results = CALLS[name](weights.requires_grad_(), lengths, **options)
    sum(each.float().square().sum() for each in results).backward()
    return [*results, weights.grad]


@pytest.mark.parametrize("name", CALLS)
def test_a_fixed_number_of_operations_and_no_synchronisation(name):
    counts = []
    with running_on("triton") as device:
        for size, steps in [(2, 4), (3, 7)] * 2:  # The first calls make the constants.
            given = torch.randn(size, steps, 3, 3).to(device), torch.full((size,), 3).to(device)
            with recording() as done:
                run(name, *given, validate=False)
            counts.append(len(done.operations))
    assert done.synchronisations == []
    assert counts[2] == counts[3]


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = filter(torch.is_tensor, tree_leaves(result))
        assert all(each.is_cpu or each.dtype != torch.float64 for each in tensors), operator
        return result


@pytest.mark.parametrize("name", CALLS)
def test_a_device_without_kernels_needs_no_float64(name):
    given = torch.randn(2, 4, 3, 3), torch.tensor([4, 3])
    with running_on("triton") as device, lattice.use_backend("cpu"):
        moved = [each.to(device) for each in given]
        torch.manual_seed(0)
        with NoFloat64():
            found = run(name, *moved)
        torch.manual_seed(0)
        assert {each.device for each in found} == {device}
        torch.testing.assert_close([each.cpu() for each in found], run(name, *given))
