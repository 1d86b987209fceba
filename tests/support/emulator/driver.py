"""A Triton driver that compiles for sm_90, and runs the PTX in machine.c."""

import ctypes
import functools
import struct
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from tests.support.driver import StandIn
from tests.support.emulator import device
from tests.support.emulator.native import library, source_of
from tests.support.emulator.ptx import Program


class KernelFault(AssertionError):
    """A race, an access out of bounds or misaligned, or a barrier that not all threads reach."""


class Launched(NamedTuple):
    """One launch. Instructions count once for each thread, even where their predicate is false."""

    name: str
    programs: int
    instructions: int
    float64_instructions: int  # arithmetic, comparisons and conversions
    ptx: str


class _Buffer(ctypes.Structure):
    """As in machine.c."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("begin", "end", "log_itemsize", "unset"))


class _Launch(ctypes.Structure):
    """As in machine.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("steps", "initial", "buffers")),
        *((name, ctypes.c_int64) for name in ("registers", "count", "warps", "shared_bytes")),
        ("grid", ctypes.c_int64 * 3),
        *((name, ctypes.c_int64) for name in ("is_reversed", "issued", "issued_float64")),
        *((name, ctypes.c_int64) for name in ("fault_line", "fault_buffer")),
        ("fault", ctypes.c_char * 200),
    )


class Emulator(StandIn):
    """Runs what `StandIn` only compiles.

    Attributes:
        edit: a function that changes each kernel's PTX before it runs, for the emulator's tests.
    """

    def __init__(self):
        super().__init__("sm_90")
        self.device, self.edit, self._is_reversed = "emulator", str, False

    def get_active_torch_device(self):
        return device.DEVICE

    def launcher_cls(self, source, metadata):
        super().launcher_cls(source, metadata)
        files = triton.runtime.cache.get_cache_manager(metadata.hash)
        path = Path(files.get_group(f"{metadata.name}.json")[f"{metadata.name}.ptx"])
        return functools.partial(self._launch, source.signature, metadata, path, path.read_text())

    def _launch(self, signature, metadata, path, ptx, *arguments):
        grid, values = arguments[:3], arguments[-len(signature) :]
        program, tensors = _decoded(self.edit(ptx)), {}
        initial = (ctypes.c_uint64 * len(program.initial))(*program.initial)
        parameters = iter(program.parameters)
        for (name, kind), value in zip(signature.items(), values, strict=True):
            if torch.is_tensor(value):
                if value.device != device.DEVICE:
                    raise KernelFault(f"{metadata.name} is given {name} on {value.device}")
                tensors[name] = value
            if kind != "constexpr":
                initial[next(parameters)] = _bits(value, kind)
        names, buffers = _buffers(tensors)
        # A result must not depend on the order of programs and warps, so it changes every time.
        self._is_reversed = not self._is_reversed
        launch = _Launch(
            steps=ctypes.addressof(program.steps),
            initial=ctypes.addressof(initial),
            buffers=ctypes.addressof(buffers),
            registers=len(initial),
            count=len(buffers),
            warps=metadata.num_warps,
            shared_bytes=metadata.shared,
            grid=grid,
            is_reversed=self._is_reversed,
            fault_buffer=-1,
        )
        library(source_of("machine.c")).run_launch(ctypes.byref(launch))
        if launch.fault:
            where = f", in {names[launch.fault_buffer]}" if launch.fault_buffer >= 0 else ""
            raise KernelFault(f"{launch.fault.decode()}{where} ({path}:{launch.fault_line})")
        programs = grid[0] * grid[1] * grid[2]
        device.note_launch(
            Launched(metadata.name, programs, launch.issued, launch.issued_float64, ptx),
            functools.partial(self._launch, signature, metadata, path, ptx, *arguments),
        )


@functools.cache
def emulator():
    """Return the one emulator. The first call adds the second device, and activates the driver."""
    device.register()
    driver = Emulator()
    triton.runtime.driver.set_active(driver)
    return driver


_decoded = functools.cache(Program)


def _bits(value, kind):
    if torch.is_tensor(value):
        return value.data_ptr()
    if kind in ("fp32", "fp64"):
        return int.from_bytes(struct.pack("f" if kind == "fp32" else "d", value), "little")
    return value % 2**64


def _buffers(tensors):
    """Return the names and bounds of the tensors' memory, joined where they overlap."""
    names, buffers = [], []
    for name, tensor in sorted(tensors.items(), key=lambda each: each[1].data_ptr()):
        if tensor.numel() == 0:
            continue
        last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        begin, log_itemsize = tensor.data_ptr(), tensor.itemsize.bit_length() - 1
        end = begin + (last + 1) * tensor.itemsize
        if buffers and begin < buffers[-1].end:
            before, name_before = buffers.pop(), names.pop()
            names.append(f"{name_before} or {name}")
            log_itemsize = min(log_itemsize, before.log_itemsize)
            buffers.append(_Buffer(before.begin, max(end, before.end), log_itemsize))
        else:
            names.append(name)
            buffers.append(_Buffer(begin, end, log_itemsize))
    return names, (_Buffer * len(buffers))(*buffers)
