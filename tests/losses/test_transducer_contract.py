"""Second derivatives and torch's tools, for the transducers other than plain RNN-T."""

import math

import pytest
import torch

from tests.losses import test_contract, test_torch
from tests.support.sampling import FULL
from tests.support.transducers import TRANSDUCERS, WITH_OPTIONS, Joint

pytestmark = pytest.mark.parametrize(
    "loss", [*TRANSDUCERS, *WITH_OPTIONS], ids=lambda loss: type(loss).__name__
)


@pytest.mark.parametrize("hole", [-math.inf, -1e30])
def test_a_second_derivative_beside_masks_and_padded_rows(loss, hole):
    def total(x):
        return loss(x, *test_contract.BATCH, reduction="sum")

    scores = test_contract.random_scores(loss, torch.float64)
    direction = torch.randn_like(scores)
    scores[0, ..., 3] = scores[3, 1, ..., 2] = -200
    holed = scores.masked_fill(scores == -200, hole)
    holed[test_contract.padding_of(loss, scores)] = math.nan
    ahead, behind = (test_torch.run(total, scores + step * direction)[1] for step in (1e-5, -1e-5))
    found = torch.autograd.functional.vhp(total, holed, direction)[1]
    torch.testing.assert_close(found, (ahead - behind) / 2e-5)


def test_within_torch(loss):
    test_torch.test_modes_change_nothing(loss)
    test_torch.test_activation_checkpointing(loss)
    test_torch.test_torch_func_grad(loss)


@pytest.mark.slow
def test_compiles(loss):
    """The joint loss's tiles depend on the lengths, so it runs between compiled graphs."""
    if not FULL and type(loss).__name__ not in ("Joint", "TDT", "HAT", "AmOnly"):
        pytest.skip("the whole pruned step, TDT and HAT stand for these without LATTICE_TEST_FULL")
    torch.compiler.reset()
    function = torch.compile(
        lambda *arguments: loss(*arguments),  # noqa: PLW0108
        fullgraph=not isinstance(loss, Joint),
        backend="inductor" if FULL else "aot_eager",
        dynamic=True,
    )
    for at, shape in enumerate([(5, 6), (7, 9)]):
        arguments = test_torch.problem(loss, *shape)
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            found = test_torch.run(function, *arguments)
        torch.testing.assert_close(found, test_torch.run(loss, *arguments))
    arguments[1][1, 0], arguments[3][1] = 9, 1
    with pytest.raises(RuntimeError, match=r"\[1, 0\] is 9"):
        test_torch.run(function, *arguments)
