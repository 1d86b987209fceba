"""The Triton kernels at every change of block and path."""

import pytest
import torch

from lattice import InputError, Leaky, Log, Tropical, total_score
from lattice.semirings import Expectation, Semiring
from tests.support.backends import (
    HAS_GPU,
    assert_accurate,
    running_on,
    value_and_gradient,
)
from tests.support.random_graphs import random_batch
from tests.support.sampling import combinations

pytest.importorskip("triton")

SIZES = (1, 2, 127, 128, 129, 256, 257, 512, 513, 1023, 1024, 1025, 4097)


@pytest.mark.slow
@combinations(
    states=SIZES, layout=("neighbours", "band", "sparse"), by_state=(True, False), leak=(0.0, 0.1)
)
def test_triton_at_both_sides_of_every_boundary(states, layout, by_state, leak):
    graphs = random_batch(layout, 2, states, 11, by_state=by_state)
    graphs = [
        g.replace(start=torch.randn(g.num_states), final=torch.randn(g.num_states)) for g in graphs
    ]
    scores, options = torch.randn(2, 3, 11), {"lengths": [3, 2], "semiring": Leaky(leak)}
    expected = value_and_gradient("reference", total_score, scores.double(), graphs, **options)
    assert_accurate(value_and_gradient("triton", total_score, scores, graphs, **options), expected)


def test_triton_sums_very_many_small_posteriors():
    graph = random_batch("shared", 1, 3000, 2, by_state=False, degree=4)[0]
    graph = graph.replace(start=torch.zeros(3000), final=torch.zeros(3000))
    scores = torch.randn(1, 1, 2)
    expected = value_and_gradient("reference", total_score, scores.double(), graph)
    assert_accurate(value_and_gradient("triton", total_score, scores, graph), expected, scale=0.01)


@pytest.mark.parametrize("precise", [False, True])
def test_one_triton_format_serves_each_semiring(precise):
    from lattice.kernels.triton.formats import FORMATS, format_for

    for semiring in Log(), Leaky(0.1), Tropical(), Expectation(0.0):
        assert sum(numbers.serves(semiring, precise) for numbers in FORMATS.values()) == 1
    with pytest.raises(InputError, match="no number format"):
        format_for(Semiring(), precise)


@pytest.mark.skipif(HAS_GPU, reason="a GPU's fresh memory holds anything")
def test_fresh_buffers_are_poisoned_by_nan():
    with running_on("triton") as device:
        assert torch.zeros(1, device=device).new_empty(100).isnan().all()


def test_a_constant_first_made_under_torch_func_serves_a_later_kernel():
    from lattice._tensors import constant

    arguments = (271, 828, 182), torch.int32, torch.device("cpu")
    torch.func.grad(lambda x: (x * constant(*arguments)).sum())(torch.zeros(()))
    assert constant(*arguments).data_ptr() == constant(*arguments).data_ptr()
