"""A damaged or unwritable kernel cache costs only a compilation."""

import errno
import gc
import os
from pathlib import Path
from types import FunctionType

import numba
import pytest

from lattice.kernels.cpu import jit


def _double(x):
    return x + x


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Calls a small kernel as a new process would, and returns how many signatures it compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def call(*arguments):
        kernel = jit.kernel(FunctionType(_double.__code__, globals()))
        for each in arguments:
            result = kernel(each)
            assert (result, type(result)) == (2 * each, type(each))
        return len(kernel.stats.cache_misses)

    return call


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "one byte short": lambda data: data[:-1],
    "zeros": lambda data: bytes(len(data)),
    "a hole": lambda data: data[:100] + bytes(len(data) - 200) + data[-100:],
    "text": lambda data: b"not a pickle\n",
    "another pickle": lambda data: b"N.",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(load, tmp_path, damage, suffix):
    assert load(3) == 1
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert (load(3), load(3)) == (1, 0)


def test_changed_machine_code_is_never_run(load, tmp_path):
    load(3, 1.5)
    path = min(tmp_path.rglob("*.nbc"))
    for share in 0.1, 0.3, 0.6:
        data = path.read_bytes()
        path.write_bytes(flipped(data, int(share * len(data))))
        assert (load(3, 1.5), load(3, 1.5)) == (1, 0)


def test_data_of_another_signature_is_never_run(load, tmp_path):
    load(3, 1.5)
    one, other = sorted(tmp_path.rglob("*.nbc"))
    other.write_bytes(one.read_bytes())
    assert (load(1.5), load(3, 1.5)) == (1, 0)


def test_a_folder_in_place_of_a_file(load, tmp_path):
    load(3)
    for path in [*tmp_path.rglob("*.nb?")]:
        path.unlink()
        path.mkdir()
    assert load(3) == 1


@pytest.mark.parametrize("full_at", [".nbi", ".nbc"])
@pytest.mark.parametrize("cause", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_loses_nothing_that_was_cached(load, tmp_path, monkeypatch, full_at, cause):
    load(3)
    replace = os.replace

    def fail(source, target):
        if Path(target).suffix == full_at:
            raise OSError(cause, os.strerror(cause))
        replace(source, target)

    with monkeypatch.context() as full:
        full.setattr(os, "replace", fail)
        assert (load(1.5), load(1.5), load(3)) == (1, 1, 0)
    assert not [*tmp_path.rglob("*.tmp*")]
    assert (load(1.5), load(3, 1.5)) == (1, 0)


def test_compiling_is_announced_once_and_loading_never(load, caplog):
    jit._announce.cache_clear()
    assert load(3, 1.5) == 2
    (record,) = caplog.records
    assert record.name == "lattice"
    assert "python -m lattice compile" in record.message
    assert gc.isenabled()
    jit._announce.cache_clear()
    assert load(3, 1.5) == 0
    assert len(caplog.records) == 1


@jit.inline
def _scaled(x, factor=2, offset=None):
    return x * factor if offset is None else x * factor + offset


def test_a_helper_takes_keywords_and_defaults():
    call = numba.njit(lambda x: (_scaled(x), _scaled(x, 3), _scaled(offset=0.5, x=x, factor=4)))
    assert call(5) == (10, 15, 20.5)
