"""Compiling C for this machine. The libraries are kept in Triton's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

COMPILER = shutil.which(os.environ.get("CC", "cc"))

# Only what the PTX fuses may be fused, and its integers wrap around.
_FLAGS = ["-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fwrapv"]


def source_of(name):
    return Path(__file__).with_name(name).read_text()


@functools.cache
def library(source):
    """Return `source`, compiled and loaded."""
    from triton.runtime.cache import get_cache_manager

    key = hashlib.sha256(repr((source, _FLAGS, platform.node())).encode()).hexdigest()
    cache = get_cache_manager(key)
    path = cache.get_file("emulator.so")
    if path is None:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "emulator.so")
            command = [COMPILER, *_FLAGS, "-shared", "-fPIC", "-xc", "-", "-o", out, "-lm"]
            subprocess.run(command, input=source.encode(), check=True)
            path = cache.put(out.read_bytes(), "emulator.so")
    return ctypes.CDLL(path)
