"""The host's time for a call on a GPU, forward plus backward. It needs a C compiler, but no GPU.

The kernels are compiled for sm_90 and go through Triton's own launcher, to a driver library that
does nothing. The tensors are tiny and on the CPU, but say that they are on a GPU, so lattice takes
a GPU's road. What a real driver takes, to launch a kernel and to name a stream, is not counted.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from benchmarks.measure import Work, best_times, header, limit, row
from benchmarks.small import C, T, U, ctc_beside_torch, trained
from lattice import losses
from lattice.compat.torchcrf import CRF


def stand_in_for_a_gpu(folder: str) -> None:
    """Last for the rest of this process."""
    library, source = f"{folder}/libcuda.so.1", Path(__file__).with_name("libcuda.c")
    options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
    subprocess.run([os.environ.get("CC", "cc"), *options, source, "-o", library], check=True)
    ctypes.CDLL(library)
    triton.knobs.nvidia.libcuda_path = folder
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: 0
    driver.get_device_capability = lambda _: (9, 0)
    driver.get_active_torch_device = lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)
    torch.Tensor.is_cpu, torch.Tensor.is_cuda = False, True


def works() -> Iterator[tuple[str, Work, float | None]]:
    """Yield each call, with its bound in torch's tiny CTC calls if it has one."""
    size, window = 2, 5
    batch = torch.randint(1, C, (size, U)), torch.full((size,), T), torch.full((size,), U)

    def ctc(logits: torch.Tensor) -> torch.Tensor:
        return losses.ctc_loss(logits, *batch, fused_log_softmax=True, validate=False)

    yield "CTC from logits", trained(ctc, torch.randn(T, size, C)), 2
    grid = torch.randn(size, T, U + 1, C)
    yield "`rnnt_loss`", trained(lambda x: losses.rnnt_loss(x, *batch, validate=False), grid), 2.5

    def pruned_step(am: torch.Tensor, lm: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        simple, ranges = losses.simple_rnnt_loss(
            am, lm, *batch, window=window, widen=False, lm_only_scale=0.25, validate=False
        )
        logits = torch.add(*losses.gather_ranges(rest[0], rest[1], ranges, validate=False))
        pruned = losses.pruned_rnnt_loss(logits, batch[0], ranges, *batch[1:], validate=False)
        return simple + pruned

    pairs = (torch.randn(size, each, C) for each in (T, U + 1) * 2)
    yield "The pruned step, with a sum for its joiner", trained(pruned_step, *pairs), 10
    crf, tags, mask = CRF(9), torch.randint(9, (T, size)), torch.ones(T, size, dtype=torch.bool)
    inputs = torch.randn(T, size, 9), *crf.parameters()
    yield "A CRF's loss", trained(lambda x, *_: crf(x, tags, mask, validate=False), *inputs), 4
    tdt = trained(lambda x: losses.tdt_loss(x, *batch, [0, 1, 2, 3, 4], validate=False), grid)
    yield "TDT", tdt, None


def main(rounds: int = 8) -> None:
    torch.set_num_threads(1)
    _, yardstick = ctc_beside_torch(torch.randn(T, 1, C), U)
    print(header(f"Triton {triton.__version__}", "Times torch's tiny CTC on a CPU", "At most"))
    with tempfile.TemporaryDirectory() as folder:
        stand_in_for_a_gpu(folder)
        for name, work, most in works():
            work()
            ours, theirs = best_times([work, yardstick], rounds)
            label = f"{name}: {ours * 1e6:.0f} and {theirs * 1e6:.0f} µs"
            if most is None:
                print(row(label, f"{ours / theirs:.3g}", ""))
            else:
                limit(label, ours / theirs, most)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
