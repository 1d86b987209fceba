"""The shared contract, for the joint, simple, pruned, TDT and multi-blank transducers.

The cpu back end runs nearly everything. The reference takes one loss in turn for each test, and
Triton's interpreter only a few tests, unless LATTICE_TEST_FULL is set.
"""

import math

import pytest
import torch

from tests.losses import test_contract, test_torch
from tests.support.backends import BACKENDS
from tests.support.sampling import FULL
from tests.support.transducers import TRANSDUCERS, Joint

SHARED = {name: test for name, test in vars(test_contract).items() if name.startswith("test_")}
globals().update(SHARED)

# These losses have messages of their own, which their own files test.
MISFITS = {
    "test_bad_values_are_named": ("Joint", "TDT", "MultiBlank"),
    "test_bad_shapes_types_and_options_are_named": ("Joint", "Simple", "TDT", "MultiBlank"),
}
INTERPRETED = {
    "test_half_types_compute_in_float32": ("Joint",),
    "test_unnormalised_scores_match_enumerated_paths": ("Simple", "Pruned", "TDT", "MultiBlank"),
}


def pytest_generate_tests(metafunc):
    name = metafunc.function.__name__
    if "loss" not in metafunc.fixturenames:
        return
    losses = [each for each in TRANSDUCERS if repr(each) not in MISFITS.get(name, ())]
    if "backend" not in metafunc.fixturenames:
        metafunc.parametrize("loss", losses, ids=repr)
        return
    in_turn = losses[list(SHARED).index(name) % len(losses)]
    cases = [(backend, loss) for backend in BACKENDS for loss in losses]
    if not FULL and name.endswith("gradcheck"):  # On the cpu back end, these try every element.
        cases = [("reference", loss) for loss in losses]
    elif not FULL:
        cases = [
            (backend, loss)
            for backend, loss in cases
            if backend == "cpu"
            or (backend == "reference" and loss is in_turn)
            or (backend == "triton" and repr(loss) in INTERPRETED.get(name, ()))
        ]
    metafunc.parametrize(("backend", "loss"), cases, ids=str)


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


def test_compiles(loss):
    """The joint loss's tiles depend on the lengths, so it runs between compiled graphs."""
    if not FULL and repr(loss) in ("Simple", "Pruned", "MultiBlank"):
        pytest.skip("the whole pruned step and TDT stand for these without LATTICE_TEST_FULL")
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
