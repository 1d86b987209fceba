"""Test the Triton kernels on a GPU, then time them beside the peers, and write one table.

It needs torch, Triton, NumPy, SciPy, pytest and Hypothesis, but no network or installing.
`--rehearse` runs a small part of everything on a CPU, under Triton's interpreter, to keep this
script working; those times mean nothing.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import lattice
from benchmarks import workloads
from benchmarks.measure import Work, best_times, header, megabytes, milliseconds, peak_bytes, row
from benchmarks.workloads import Workload, ctc, on_graph, rnnt


def run_tests(rehearse: bool) -> bool:
    """Most of the time goes into compiling, so the tests are shared out among processes."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short"]
    command += ["--ignore=tests/kernels/compiled", "--ignore=tests/project"]
    command += (
        ["tests/losses/test_ctc.py", "-k", "triton and masked"] if rehearse else ["-k", "triton"]
    )
    count = 1 if rehearse else min(max((os.cpu_count() or 1) - 2, 1), 14)

    def run(shard: int) -> subprocess.CompletedProcess[str]:
        environment = {
            **os.environ,
            "LATTICE_TEST_SHARD": f"{shard}/{count}",
            "OMP_NUM_THREADS": "1",
        }
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(run, range(count)))
    for result in results:
        print(
            result.stdout + result.stderr if result.returncode else result.stdout.splitlines()[-1]
        )
    return not any(result.returncode for result in results)


def chosen(rehearse: bool) -> Iterator[Workload]:
    if rehearse:
        yield from (ctc(6, 2, 5, 2), rnnt(1, 3, 2, 5))
        yield on_graph("generated", workloads.generated(20, 99, 5, True), 1, 3, 1e-5)
        return
    for shape in (128, 64, 32, 45), (500, 32, 32, 150), (400, 32, 500, 80), (4000, 4, 32, 1000):
        yield ctc(*shape, device="cuda")
    for shape in (16, 150, 40, 28), (30, 442, 104, 500), (4, 150, 20, 5000):
        yield rnnt(*shape, device="cuda")
    for leak in 1e-5, 0:
        yield on_graph(*workloads.wsj("den"), 128, 700, leak, device="cuda")


def timings(rehearse: bool) -> Iterator[str]:
    device = "cpu" if rehearse else "cuda"
    yield "A rehearsal, under the interpreter" if rehearse else torch.cuda.get_device_name()
    yield f"torch {torch.__version__}; float32, forward plus backward\n"
    yield header("Work", "By", "ms", "Times lattice's", "Peak MB")
    with lattice.use_backend("triton"):
        for work in chosen(rehearse):
            works: dict[str, Work] = {}
            for name, run in {"lattice": work.run, **work.peers}.items():
                try:
                    work.check() if name == "lattice" else run()
                    works[name] = run
                except (AssertionError, RuntimeError) as error:
                    yield row(work.name, name, f"failed: {str(error).splitlines()[0][:60]}", "", "")
            if "lattice" not in works:
                continue
            times = best_times(list(works.values()), 1 if rehearse else 3, 0.1)
            for (name, run), time in zip(works.items(), times, strict=True):
                memory = megabytes(peak_bytes(run, device))
                yield row(work.name, name, milliseconds(time), f"{time / times[0]:.3g}", memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    options = parser.parse_args()
    if options.rehearse:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    elif not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    passed = run_tests(options.rehearse)
    torch.manual_seed(0)
    with options.out.open("w") as file:
        print(f"The tests {'passed' if passed else 'FAILED'}.", file=file)
        for line in timings(options.rehearse):
            print(line, flush=True)
            print(line, file=file)
            passed &= "| lattice | failed" not in line
    sys.exit(0 if passed else "Some checks failed: see above.")


if __name__ == "__main__":
    main()
