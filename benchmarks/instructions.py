"""The PTX instructions that all threads issue, forward plus backward, counted on the emulator.

    git archive 3fc1be4 --prefix=old/ | tar -x -C build
    python -m benchmarks.instructions build/old

With another checkout, it fails if a share of that checkout's count is above its target. A count is
not a time: it knows nothing of latency, memory or ptxas. It needs Triton and a C compiler.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import gpu_workloads, workloads
from benchmarks.against import ROOT, environment
from benchmarks.measure import header, row
from benchmarks.workloads import Workload


class Case(NamedTuple):
    make: Callable[..., Workload]  # takes `device`
    most: float  # of the other checkout's instructions
    most_float64: float = 1


class Count(NamedTuple):
    name: str
    instructions: int
    float64: int
    programs: int  # of the launch with the most instructions
    widest_load: int  # in bits, as is the next
    widest_store: int


def cases() -> Iterator[Case]:
    yield Case(partial(workloads.ctc, 400, 16, 32, 120), 1, 1 / 4)
    yield Case(partial(gpu_workloads.half_rnnt, 2, 100, 30, 1024), 0.7)
    for den in workloads.wsj("den"), gpu_workloads.labelled_by_arc(2000, 20_000):
        yield Case(partial(workloads.on_graph, *den, 32, 30, 1e-5), 1 / 3)


def widest(ptx: str, opcode: str) -> int:
    found = re.findall(rf"\b{opcode}\.global\S*?(?:\.v(\d))?\.b(\d+)\s", ptx)
    return max(int(count or 1) * int(bits) for count, bits in found)


def serve(only: str) -> None:
    """Print a `Count` for each case whose name matches `only`, after checking its result."""
    driver, device = (import_module(f"tests.support.emulator.{n}") for n in ("driver", "device"))
    name = str(driver.emulator().get_active_torch_device())
    for case in cases():
        torch.manual_seed(0)
        work = case.make(device=name)
        if not re.search(only, work.name):
            print("null", flush=True)
            continue
        with device.recording() as done:
            result = work.run()
        gpu_workloads.check(work, *result)
        ptx = "".join(each.ptx for each in done.launches)
        count = Count(
            work.name,
            instructions=sum(each.instructions for each in done.launches),
            float64=sum(each.float64_instructions for each in done.launches),
            programs=max(done.launches, key=lambda each: each.instructions).programs,
            widest_load=widest(ptx, "ld"),
            widest_store=widest(ptx, "st"),
        )
        print(json.dumps(count), flush=True)


def counts_of(checkout: Path, only: str) -> list[Count | None]:
    """Run `serve` with the checkout's lattice, but with these benchmarks and this emulator."""
    program = f"import lattice, sys; sys.path.insert(0, {str(ROOT)!r}); "
    program += f"from benchmarks.instructions import serve; serve({only!r})"
    settings = environment(checkout, TRITON_INTERPRET="0")
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=checkout, env=settings)
    return [found and Count(*found) for found in map(json.loads, printed.splitlines())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, nargs="?", default=ROOT)
    parser.add_argument("--only", default="", help="a pattern for the names of the rows to count")
    options = parser.parse_args()
    ours, missed = counts_of(ROOT, options.only), []
    theirs = ours if options.other is ROOT else counts_of(options.other.resolve(), options.only)
    names = "Millions", "Of the other's", "float64", "Of the other's", "Programs", "Widest access"
    print(header("Work", *names))
    for case, own, other in zip(cases(), ours, theirs, strict=True):
        if own is None or other is None:
            continue
        share, float64_share = own.instructions / other.instructions, own.float64 / other.float64
        cells = f"{own.instructions / 1e6:,.0f}", f"{share:.3f}", f"{own.float64 / 1e6:,.1f}"
        bits = f"{own.widest_load} and {own.widest_store} bits"
        print(row(own.name, *cells, f"{float64_share:.3f}", own.programs, bits))
        missed += [own.name] * (share > case.most or float64_share > case.most_float64)
    sys.exit(f"Above the target: {'; '.join(missed)}" if missed and ours is not theirs else 0)


if __name__ == "__main__":
    main()
