"""The PTX instructions that all threads issue, forward plus backward, counted on the emulator.

A count is not a time: it knows nothing of latency, memory or ptxas.
It needs Triton and a C compiler, and `TRITON_INTERPRET` unset.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

import torch

from benchmarks import gpu_workloads, workloads
from benchmarks.measure import header, row
from benchmarks.workloads import Workload


def cases() -> Iterator[Callable[..., Workload]]:
    """Each takes a `device`."""
    yield partial(workloads.ctc, 400, 16, 32, 120)
    yield partial(gpu_workloads.half_rnnt, 2, 100, 30, 1024)
    for den in workloads.wsj("den"), gpu_workloads.labelled_by_arc(2000, 20_000):
        yield partial(workloads.on_graph, *den, 32, 30, 1e-5)


def widest(ptx: str, opcode: str) -> int:
    found = re.findall(rf"\b{opcode}\.global\S*?(?:\.v(\d))?\.b(\d+)\s", ptx)
    return max(int(count or 1) * int(bits) for count, bits in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the names of the rows to count")
    only = parser.parse_args().only
    driver, device = (import_module(f"tests.support.emulator.{n}") for n in ("driver", "device"))
    print(header("Work", "Millions", "Of those, float64", "Programs", "Widest load and store"))
    for make in cases():
        torch.manual_seed(0)
        work = make(device=str(driver.emulator().get_active_torch_device()))
        if not re.search(only, work.name):
            continue
        with device.recording() as done:
            result = work.run()
        gpu_workloads.check(work, *result)
        ptx = "".join(each.ptx for each in done.launches)
        millions = sum(each.instructions for each in done.launches) / 1e6
        wide = sum(each.float64_instructions for each in done.launches) / 1e6
        programs = max(done.launches, key=lambda each: each.instructions).programs
        bits = f"{widest(ptx, 'ld')} and {widest(ptx, 'st')} bits"
        print(row(work.name, f"{millions:,.0f}", f"{wide:,.1f}", programs, bits), flush=True)


if __name__ == "__main__":
    main()
