"""The whole contract of `test_contract.py`, for HAT, `am_only_scale` and `omega`."""

from tests.engine import test_vmap
from tests.losses.test_contract import *  # noqa: F403
from tests.losses.test_contract import MISFITS
from tests.support.backends import BACKENDS
from tests.support.sampling import FULL
from tests.support.transducers import HAT, WITH_OPTIONS

ON_EVERY_BACK_END = (
    "test_unnormalised_scores_match_enumerated_paths",
    "test_no_path_gives_infinity_and_no_gradient",
    "test_a_bad_score_shows_and_spoils_no_other_sequence",
)


def pytest_generate_tests(metafunc):
    """Only HAT calls the kernels in a way of its own, so only it samples the other back ends."""
    name = metafunc.function.__name__
    losses = [each for each in WITH_OPTIONS if repr(each) not in MISFITS.get(name, ())]
    if "backend" not in metafunc.fixturenames:
        metafunc.parametrize("loss", losses, ids=lambda loss: type(loss).__name__)
        return
    cases = [
        (backend, loss)
        for backend in BACKENDS
        for loss in losses
        if FULL
        or backend == ("reference" if name.endswith("gradcheck") else "cpu")
        or (isinstance(loss, HAT) and name in ON_EVERY_BACK_END)
    ]
    ids = [f"{backend}-{type(loss).__name__}" for backend, loss in cases]
    metafunc.parametrize(("backend", "loss"), cases, ids=ids)


def test_vmap_and_batched_backward_passes(loss):
    test_vmap.test_losses_map_over_scores(loss)
    test_vmap.test_a_hessian_by_batched_backward_passes(loss)
