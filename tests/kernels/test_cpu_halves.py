"""The CPU kernels read and round half types as torch does."""

import numpy as np
import pytest
import torch

from lattice.kernels.cpu.arrays import as_array
from lattice.kernels.cpu.jit import kernel
from lattice.kernels.cpu.simd import memory


@kernel
def copy(source, target):
    for at in range(0, len(source), 16):
        memory.store(target, at, memory.load(source, at, 8))
        memory.store_part(target, at + 8, 7, memory.load_part(source, at + 8, 7, 0.0, 8))
        memory.write(target, at + 15, memory.read(source, at + 15))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_number_and_every_tie(dtype):
    every = torch.from_numpy(np.arange(2**16, dtype=np.uint16)).view(dtype)
    wide = torch.empty(2**16)
    copy(as_array(every), as_array(wide))
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)
    ties = (wide / 2 + wide.roll(1) / 2).view(torch.int32)
    others = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32)
    values = torch.cat([wide.view(torch.int32), ties - 1, ties, ties + 1, others]).view(
        torch.float32
    )
    rounded = torch.empty_like(values, dtype=dtype)
    copy(as_array(values), as_array(rounded))
    torch.testing.assert_close(rounded, values.to(dtype), rtol=0, atol=0, equal_nan=True)
