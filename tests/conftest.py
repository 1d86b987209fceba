import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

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


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
def pytest_collection_modifyitems(items):
    """Mark and thin out the interpreted tests. With LATTICE_TEST_SHARD=i/n, keep every n-th."""
    from tests.support.sampling import FULL, needless_interpreted

    for item in items:
        backend = getattr(getattr(item, "callspec", None), "params", {}).get("backend")
        if backend == "triton" and not item.get_closest_marker("core"):
            item.add_marker(pytest.mark.slow)
    if not (FULL or torch.cuda.is_available()):
        needless = set(needless_interpreted(items))
        items[:] = [item for item in items if item not in needless]
    shard, count = map(int, os.environ.get("LATTICE_TEST_SHARD", "0/1").split("/"))
    items[:] = items[shard::count]
