"""A stand-in GPU driver: Triton really compiles each launch for a target, and nothing runs.

Triton must not be in interpreter mode, so this needs a process of its own.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 166_912),
    "sm_89": (GPUTarget("cuda", 89, 32), 101_376),
    "sm_90": (GPUTarget("cuda", 90, 32), 232_448),
    "sm_100": (GPUTarget("cuda", 100, 32), 232_448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 65_536),
}
"""Each target, and the shared memory that a program may use on it."""


class Variant(NamedTuple):
    """One compiled kernel."""

    name: str
    constants: dict
    score_type: str
    warps: int
    shared: int
    binary: bytes


class StandIn:
    def __init__(self, target):
        self.target, shared = TARGETS[target]
        self.device = list(TARGETS).index(target)  # Triton keeps its kernels by device.
        self.variants, self.launches = [], []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared},
            load_binary=self._load,
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")

    def launcher_cls(self, source, metadata):
        names = source.fn.arg_names
        constants = {names[at[0]]: value for at, value in source.constants.items()}
        # Every kernel's first parameter is its main input, such as the scores or the logits.
        score_type = source.signature[names[0]].lstrip("*")
        self._pending = metadata.name, constants, score_type, metadata.num_warps, metadata.shared
        return lambda *arguments: self.launches.append(metadata.name)

    def _load(self, name, binary, shared, device):
        self.variants.append(Variant(*self._pending, binary))
        return object(), object(), 0, 0, 1024


_stand_in = functools.cache(StandIn)  # A compiled kernel keeps the launcher of its first driver.


@contextlib.contextmanager
def compiling_for(target):
    """Send launches to a stand-in for `target`, and yield it. It lists only new variants."""
    driver = _stand_in(target)
    driver.variants, driver.launches = [], []
    before = triton.runtime.driver._active
    triton.runtime.driver.set_active(driver)
    try:
        yield driver
    finally:
        triton.runtime.driver.set_active(before)


def _dumped(variant, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(variant.binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True)


def usage(variant):
    """Return an NVIDIA kernel's registers, and its bytes of local memory, where spills go."""
    found = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", _dumped(variant, "-res-usage")))
    return {"registers": int(found["REG"]), "spilled": int(found["STACK"]) + int(found["LOCAL"])}


def inner_loops(variant):
    """Return (instructions, barriers) for each inner loop of an NVIDIA kernel's machine code."""
    code = _dumped(variant, "-sass")
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code)]
    jumps = [
        (int(to[1], 16), at) for at, text in lines if (to := re.search(r"\bBRA\b.*0x(\w+)", text))
    ]
    loops = [(begin, end) for begin, end in jumps if begin < end]
    inner = [a for a in loops if not any(a != b and a[0] <= b[0] and b[1] <= a[1] for b in loops)]
    bodies = [[text for at, text in lines if begin <= at <= end] for begin, end in inner]
    return [(len(body), sum("BAR." in text for text in body)) for body in bodies]
