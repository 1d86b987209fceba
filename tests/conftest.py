import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

_KERNEL_TESTS = ("test_triton", "test_cuda")

# These trace their tensors or choose their own device, which the emulator's does not allow.
_NOT_EMULATED = (
    "test_opcheck",
    "test_a_checkpoint_inside_use_backend_with_its_backward_pass_outside",
)

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The folder of real graphs and other implementations' results. A missing file fails."""
    folder = os.environ.get("LATTICE_TEST_DATA")
    if not folder:
        pytest.skip("LATTICE_TEST_DATA is not set")
    return Path(folder)


def pytest_configure(config):
    config.addinivalue_line("markers", "on_triton: is run on compiled Triton kernels")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    """Mark the tests of the Triton back end, and thin them out unless there is a GPU."""
    from tests.support.backends import IS_EMULATED
    from tests.support.sampling import FULL, needless_on_triton

    for item in items:
        backend = getattr(getattr(item, "callspec", None), "params", {}).get("backend")
        is_compiled = item.path.parent.name == "compiled"
        is_kernel_test = is_compiled or item.path.stem.startswith(_KERNEL_TESTS)
        if backend == "triton" and item.originalname in _NOT_EMULATED:
            item.add_marker(pytest.mark.skipif(IS_EMULATED, reason="left to the interpreter"))
        elif backend == "triton" or is_kernel_test:
            item.add_marker(pytest.mark.on_triton)
        if backend == "triton" and not item.get_closest_marker("core"):
            item.add_marker(pytest.mark.slow)
    if not (FULL or torch.cuda.is_available()):
        needless = set(needless_on_triton(items))
        items[:] = [item for item in items if item not in needless]


@pytest.hookimpl(specname="pytest_collection_modifyitems", trylast=True)
def pytest_keep_one_shard(items):
    """With LATTICE_TEST_SHARD=i/n, keep every n-th of the selected tests."""
    shard, count = map(int, os.environ.get("LATTICE_TEST_SHARD", "0/1").split("/"))
    items[:] = items[shard::count]
